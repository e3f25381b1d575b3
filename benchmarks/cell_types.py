"""Effects by cell type beside DESeq2, and changes of composition.

Usage: python benchmarks/cell_types.py [SECTION ...]. R needs DESeq2.
"""

import sys
import time

import numpy as np
import pandas as pd
import planted
import store
from gene_tests import FDR, peer
from planted import Experiment, design

from scident import tl


def both_tables(adata, layout, **options):
    engine = tl.prepare(adata, layout)
    return tl.hits(adata, engine, **options), tl.genes(adata, engine, key_added=None, **options)


def kang():
    """Each cell type, with donors paired. The peer's time is that of its ten runs, one after the other."""
    adata = planted.blood(treated=True)
    layout = design(replicate_key="donor")
    both_tables(adata[::6, :2000].copy(), layout, groupby="cell_type")  # compiles the loops
    start = time.perf_counter()
    hits, genes = both_tables(adata, layout, groupby="cell_type")
    seconds = time.perf_counter() - start
    rows = {}
    for name, ours in genes[genes["qvalue"] <= FDR].groupby("group", observed=True):
        for path in (store.RESULTS / "genes").glob(f"kang-{name}-*"):
            path.unlink()
        cells = Experiment(planted.blood(True, name), layout)
        start = time.perf_counter()
        theirs = peer("DESeq2", f"kang-{name}", cells).query("qvalue <= @FDR")
        rows[name] = {
            "scident": len(ours),
            "DESeq2": len(theirs),
            "both": theirs["gene"].isin(ours["gene"]).sum(),
            "peer's seconds": time.perf_counter() - start,
        }
    table = pd.DataFrame(rows).T
    table.loc["all"] = table.sum()
    print(table.join(hits.loc["IFNB", ["strength", "qvalue_differs"]]), f"\nscident: {seconds:.1f} s")


def differs(n_seeds=10):
    """Kang's controls, with one thinned effect in all cell types, or twice that in the monocytes."""
    rows = []
    for name, n_targets, n_cells, keys in [
        ("cells", 8, 500, {}),
        ("donors", 2, 2000, {"replicate_key": "donor"}),
    ]:
        for factor, seed in [(1, seed) for seed in range(n_seeds)] + [(2, 0), (2, 1)]:
            rng = np.random.default_rng(seed)
            adata = planted.blood()
            adata = adata[:, adata.X.getnnz(axis=0) > 0.1 * adata.n_obs].copy()
            types = adata.obs["cell_type"].str.extract("(Mono|^B|CD4)")[0]
            adata.obs["type"] = types.fillna("other")
            truth, code = planted.deal(adata, rng, n_targets, n_cells)
            for row in truth.to_numpy():
                row[rng.choice(adata.n_vars, 100, replace=False)] = -0.7
            effects = np.vstack([truth, np.zeros(adata.n_vars)])
            planted.thin(
                adata, rng, np.vstack([effects, factor * effects]), code + (types == "Mono") * len(effects)
            )
            hits, genes = both_tables(adata, design(**keys), groupby="type")
            by_target = hits.groupby("perturbation")
            rows += [
                {
                    "unit": name,
                    "factor in monocytes": factor,
                    "targets with p under 0.05": (part["pvalue_differs"].iloc[0] < 0.05) * 1.0,
                    "monocytes strongest": (part["strength"].idxmax()[1] == "Mono") * 1.0,
                    "gene tests with p under 0.05": (genes["pvalue_differs"].dropna() < 0.05).mean(),
                }
                for _, part in by_target
            ]
    groups = pd.DataFrame(rows).groupby(["unit", "factor in monocytes"])
    print(groups.mean().assign(targets=groups.size()))


def cell_lines(n_shuffles=40):
    """McFaline's three lines, where nothing is known to respond."""
    adata = planted.read("mcfaline2024_gbm_500genes")
    for groupby in None, "cell_line":
        hits, genes = both_tables(adata, design(size_factor_key="total_counts"), groupby=groupby)
        print(groupby, hits["status"].value_counts().to_dict(), (genes["qvalue"] <= FDR).sum(), "genes")
    print("targets that differ between lines:", (hits["qvalue_differs"] <= FDR).sum() // 3)
    n_with_hits = 0
    for seed in range(n_shuffles):
        shuffled = adata.copy()
        labels = shuffled.obs.groupby("cell_line", observed=True)["perturbation"]
        shuffled.obs["perturbation"] = labels.transform(np.random.default_rng(seed).permutation)
        hits = tl.hits(shuffled, design(size_factor_key="total_counts"), groupby="cell_line")
        n_with_hits += (hits["status"] != "no effect found").any()
    print(f"labels shuffled within lines: a call in {n_with_hits} of {n_shuffles}")


def more_monocytes(rng, treated=False):
    """3,000 controls, and 500 other cells of which 70% are CD14 monocytes."""
    adata = planted.blood(treated)
    order = rng.permutation(adata.n_obs)
    is_control = (adata.obs["perturbation"] == "control").to_numpy()[order]
    controls = order[is_control][:3000]
    rest = order[~is_control] if treated else order[3000:]
    is_monocyte = (adata.obs["cell_type"] == "CD14 Mono").to_numpy()[rest]
    adata = adata[np.r_[controls, rest[is_monocyte][:350], rest[~is_monocyte][:150]]].copy()
    adata.obs["perturbation"] = np.repeat(["control", "T"], [3000, 500])
    return adata


def mix(n_seeds=5):
    """Monocytes raised from 35% to 70%, in untreated cells and then in treated ones."""
    rows = []
    for treated, seed in [(False, seed) for seed in range(n_seeds)] + [(True, 0)]:
        adata = more_monocytes(np.random.default_rng(seed), treated)
        for annotation in None, "cell_type":
            hits, genes = both_tables(adata, design(cell_type_key=annotation))
            found = hits.loc["T", ["status", "change", "mix_share"]]
            n_genes = (genes.filter(["qvalue", "qvalue_within"]) <= FDR).sum()
            rows.append({"treated": treated, "annotation": annotation, **found, **n_genes})
    print(pd.DataFrame(rows))


if __name__ == "__main__":
    pd.set_option("display.width", 200, "display.max_columns", None, "display.precision", 3)
    for section in [kang, differs, cell_lines, mix]:
        if section.__name__ in sys.argv[1:] or not sys.argv[1:]:
            print(f"\n{section.__doc__}", flush=True)
            section()
