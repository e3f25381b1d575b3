"""Power and false calls of the gene and hit tests, beside pysceptre, DESeq2, edgeR and Wilcoxon's test.

Usage: python benchmarks/gene_tests.py [SECTION ...]. ``SCIDENT_PEER_PYTHON`` names the Python of an
environment with pysceptre, and R needs DESeq2 and edgeR. Only the peers' results are kept.
"""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import planted
import store
from planted import Experiment, design
from scipy import stats

from scident import tl

FDR = 0.05
KEYS = ["perturbation", "gene"]


def ours(experiment):
    """Return the gene table, and the engine that made it, so that further tests need no second pass."""
    engine = tl.prepare(experiment.adata, experiment.design)
    genes = tl.genes(experiment.adata, engine, key_added=None)
    return genes.dropna(subset="gene").astype(dict.fromkeys(KEYS, str)), engine


def wilcoxon(adata):
    """Rank sums of counts over the cell's total, against the controls or, with several guides, the rest."""
    labels = adata.obs["perturbation"].astype(str)
    several = labels.str.count(r"\+").max() > 1
    carried = (labels.str.get_dummies("+") if several else pd.get_dummies(labels)).astype(bool)
    control = carried.pop("control").to_numpy()
    rates = adata.X.multiply(1 / np.maximum(adata.X.sum(axis=1), 1)).tocsc().astype(np.float32)
    for genes in np.array_split(np.arange(adata.n_vars), -(-adata.n_vars // 1000)):
        values = rates[:, genes].toarray()
        for label, own in carried.items():
            sides = values[own], values[~own if several else control]
            change = np.log2((sides[0].mean(axis=0) + 1e-9) / (sides[1].mean(axis=0) + 1e-9))
            columns = {"pvalue": stats.mannwhitneyu(*sides).pvalue, "log2_fold_change": change}
            yield pd.DataFrame({"perturbation": label, "gene": adata.var_names[genes], **columns})


def run_in_r(method, adata, batch_key, folder, path):
    """Sum by sample and label. Samples are paired where they hold both, and lanes are a factor otherwise."""
    obs = adata.obs.astype({"perturbation": str, "sample": str})
    paired = obs.groupby("sample")["perturbation"].nunique().min() > 1
    obs["block"] = obs["sample"] if paired else obs.get(batch_key, "all")
    groups = obs.groupby(["sample", "perturbation"])
    counts = [np.ravel(adata.X[groups.indices[key]].sum(axis=0)) for key in groups.size().index]
    pd.DataFrame(np.array(counts, int).T, adata.var_names).to_csv(folder / "counts.csv")
    groups[["block"]].first().to_csv(folder / "samples.csv")
    script = Path(__file__).with_name("gene_peers.R")
    subprocess.run(["Rscript", script, method, folder, path], check=True)


def peer(method, name, experiment):
    """Return a peer's table for the genes that are detected in 10 cells, with an FDR over the screen."""
    path = store.RESULTS / "genes" / f"{name}-{method}.csv.gz"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        expressed = experiment.adata[:, experiment.adata.X.getnnz(axis=0) >= 10]
        uns = {"design": json.dumps(experiment.design.to_dict())}
        cells = anndata.AnnData(expressed.X.copy(), expressed.obs.copy(), expressed.var[[]], uns=uns)
        with tempfile.TemporaryDirectory() as folder:
            if method == "Wilcoxon":
                pd.concat(wilcoxon(cells)).to_csv(path, index=False)
            elif method == "pysceptre":
                cells.write_h5ad(source := Path(folder) / "cells.h5ad")
                script = Path(__file__).with_name("gene_peers.py")
                python = os.environ["SCIDENT_PEER_PYTHON"]
                subprocess.run([python, "-W", "ignore", script, source, path], check=True)
            else:
                run_in_r(method, cells, experiment.design.batch_key, Path(folder), path)
    table = pd.read_csv(path, dtype=dict.fromkeys(KEYS, str)).dropna(subset="pvalue")
    kept = table["pvalue"][table["filtered_in"]] if "filtered_in" in table else table["pvalue"]
    return table.assign(qvalue=pd.Series(stats.false_discovery_control(kept), kept.index))


def scores(table, truth, hits=None):
    """Count true and false calls. A peer's p-value for a target is Simes' over its genes."""
    real = truth.to_numpy()[
        truth.index.get_indexer(table["perturbation"]), truth.columns.get_indexer(table["gene"])
    ]
    called = table["qvalue"] <= FDR
    by_target = table.groupby("perturbation")["pvalue"]
    pvalues = (
        by_target.agg(lambda p: stats.false_discovery_control(p).min()) if hits is None else hits["pvalue"]
    )
    pvalues = pvalues.dropna()  # a target that could not be tested
    return {
        "true genes": (called & (real != 0)).sum(),
        "false genes": (called & (real == 0)).sum(),
        "hits": (stats.false_discovery_control(pvalues) <= FDR).sum(),
        "targets with p under 0.05": (pvalues < 0.05).mean(),
        "gene tests with p under 0.05": (table["pvalue"] < 0.05).mean(),
        "error in log2": (table["log2_fold_change"] - real)[real != 0].median(),
    }


def run(name, make, n_seeds, peers, n_peer_seeds=3):
    """Return a row of scores for each method and seed. The peers, which are slower, get the first seeds."""
    rows = []
    for seed in range(n_seeds):
        experiment = make(np.random.default_rng(seed))
        genes, engine = ours(experiment)
        hits = tl.hits(experiment.adata, engine)
        rows.append({"method": "scident", **scores(genes, experiment.truth, hits)})
        for method in peers * (seed < n_peer_seeds):
            table = peer(method, f"{name}-{seed}", experiment)
            rows.append({"method": method, **scores(table, experiment.truth)})
    return pd.DataFrame(rows).groupby("method", sort=False)


CELLS = ["pysceptre", "Wilcoxon"]
SAMPLES = ["DESeq2", "edgeR"]
ALL = ["pysceptre", *SAMPLES, "Wilcoxon"]


def power():
    """Planted effects. DESeq2 and edgeR sum by replicate or donor. pysceptre is too slow for Kang."""
    cases = {
        "three abundant genes rise four-fold (9)": (planted.abundant_genes, 3, SAMPLES, 1),
        "40 steady genes fall by 30%, 16 targets (640)": (planted.steady_genes, 3, SAMPLES, 1),
        "one gene falls by 80%, 15 targets (15)": (planted.one_gene, 3, SAMPLES, 1),
        "guides of efficacy 1, 0.7 and 0, 10 targets (30)": (planted.uneven_guides, 10, ALL, 10),
        "three guides a cell, 20 of 50 targets (60)": (planted.three_guides_a_cell, 10, CELLS, 3),
        "three paired donors (100)": (
            partial(planted.paired_donors, n_donors=3),
            5,
            SAMPLES,
            5,
        ),
        "five paired donors (100)": (
            partial(planted.paired_donors, n_donors=5),
            5,
            SAMPLES,
            5,
        ),
    }
    rows = {}
    for case, arguments in cases.items():
        for method, runs in run(case.split(" (")[0].replace("%", ""), *arguments):
            row = runs[["true genes", "false genes", "hits"]].apply(store.mean_and_spread, digits=1)
            error = store.mean_and_spread(runs["error in log2"], 2)
            rows[f"{case * (method == 'scident')} | {method}" + " " * len(rows)] = {
                "seeds": len(runs),
                **row,
                "error in log2": error,
            }
    store.report("gene-power", pd.DataFrame(rows).T.rename_axis("design (true genes) | test"))


def nulls():
    """Designs in which nothing happened."""
    cases = {
        "donors, 4 v 4": (partial(planted.donors_in_arms, n_each=4), 40, SAMPLES, 4),
        "donors, 2 v 2": (partial(planted.donors_in_arms, n_each=2), 60, SAMPLES, 4),
        "donors, one of each in a lane": (
            partial(planted.donors_in_arms, n_each=4, lanes=True),
            40,
            SAMPLES,
            4,
        ),
        "paired donors, half swapped": (planted.half_swapped, 25, SAMPLES, 4),
        "half depth, Kang": (partial(planted.half_depth, cells=planted.blood), 8, ["Wilcoxon"], 1),
        "half depth, Papalexi": (partial(planted.half_depth, cells=planted.inert), 30, ALL, 3),
        "tied to a covariate": (planted.tied_to_a_covariate, 40, CELLS, 3),
        "tied to a skewed covariate": (partial(planted.tied_to_a_covariate, skewed=True), 40, CELLS, 3),
    }
    rows = {}
    for case, arguments in cases.items():
        for method, runs in run(case, *arguments):
            shares = runs[["targets with p under 0.05", "gene tests with p under 0.05"]].mean()
            row = {
                "seeds": len(runs),
                **shares.map("{:.1%}".format),
                "false genes": f"{runs['false genes'].mean():.1f}",
            }
            rows[f"{case * (method == 'scident')} | {method}" + " " * len(rows)] = row
    store.report("gene-nulls", pd.DataFrame(rows).T.rename_axis("design | test"))


def intervals():
    """How often the fold change, give or take 1.96 standard errors, holds the truth."""
    cases = {
        "Kang, 300 cells a target": partial(planted.many_changes, cells=planted.blood, n_cells=300),
        "Papalexi, 50 cells a target": partial(planted.many_changes, cells=planted.inert, n_cells=50),
        "Papalexi, 500 cells a target": partial(planted.many_changes, cells=planted.inert, n_cells=500),
        "three guides a cell": planted.three_guides_a_cell,
        "five paired donors": partial(planted.paired_donors, n_donors=5),
    }
    rows = {}
    for case, make in cases.items():
        tables = []
        for seed in range(3):
            experiment = make(np.random.default_rng(seed))
            table = tl.genes(*experiment[:2], key_added=None).set_index(KEYS)
            tables.append(table.assign(truth=experiment.truth.stack().rename_axis(KEYS)))
        table = pd.concat(tables)
        errors = table[["log2_fold_change", "log2_fold_change_shrunk"]].sub(table["truth"], axis=0)
        covered = errors["log2_fold_change"].abs() <= 1.96 * table["standard_error"]
        rows[case] = {
            "all genes": f"{covered.mean():.1%}",
            "changed genes": f"{covered[table['truth'] != 0].mean():.1%}",
            "RMS error": f"{np.sqrt(np.mean(errors.iloc[:, 0] ** 2)):.2f}",
            "shrunk": f"{np.sqrt(np.mean(errors.iloc[:, 1] ** 2)):.2f}",
        }
    store.report("gene-intervals", pd.DataFrame(rows).T.rename_axis("coverage"))


def kang():
    """Interferon in each cell type of 900 cells or more, with paired donors."""
    rows = {}
    for cell_type, n_cells in planted.blood(True).obs["cell_type"].value_counts().items():
        if n_cells < 900:
            continue
        experiment = Experiment(planted.blood(True, cell_type), design(replicate_key="donor"))
        own = tl.genes(*experiment[:2], key_added=None).astype({"gene": str}).set_index("gene")
        theirs = peer("DESeq2", f"kang-{cell_type}", experiment).set_index("gene")
        signs = pd.DataFrame(
            {
                name: np.sign(t["log2_fold_change"]) * (t["qvalue"] <= FDR)
                for name, t in {"a": own, "b": theirs}.items()
            }
        )
        called = theirs.index[theirs["qvalue"] <= FDR]
        counted = experiment.adata.var_names[np.ravel(experiment.adata.X.mean(axis=0)) > 0.1]
        difference = (own["log2_fold_change"] - theirs["log2_fold_change"])[counted]
        rows[cell_type] = {
            "scident, up / down": f"{(signs['a'] > 0).sum()} / {(signs['a'] < 0).sum()}",
            "DESeq2": f"{(signs['b'] > 0).sum()} / {(signs['b'] < 0).sum()}",
            "its calls found": f"{(signs['a'] == signs['b'])[called].mean():.0%}",
            "with the other sign": (own["log2_fold_change"] * theirs["log2_fold_change"] < 0)[called].sum(),
            "log2 fold change less DESeq2's": f"{difference.median():.3f}",
        }
    store.report("kang-deseq2", pd.DataFrame(rows).T.rename_axis("Kang"))


def over_pairs(table, pairs):
    """Return the calls at an FDR over these pairs. A pair that was not tested is no call."""
    pvalues = table.set_index(KEYS)["pvalue"].reindex(pairs).fillna(1)
    return pd.Series(stats.false_discovery_control(pvalues) <= FDR, pairs)


def calibration(adata, engine):
    check = tl.self_check(adata, engine).query("kind == 'control guide'")
    share = check["share_under_0.05"].mean()
    return f"{(check['pvalue'] < 0.05).sum()} of {len(check)}, and {share:.1%} of their gene tests"


def sceptre_calls():
    """Return the calls of R sceptre's stored results on Papalexi, for the genes that the file has."""
    stored = pd.read_csv(planted.DATA / "peers" / "sceptre_papalexi_discovery.csv.gz")
    stored = stored.rename(columns={"grna_group": "perturbation", "response_id": "gene", "p_value": "pvalue"})
    stored = stored.dropna(subset="pvalue")
    calls = over_pairs(stored, pd.MultiIndex.from_frame(stored[KEYS]))
    return calls[stored["gene"].isin(planted.read("papalexi2021_guides").var_names).to_numpy()]


def with_sceptres_covariates():
    """Return Papalexi's screen, adjusted as sceptre is: for depth, genes detected and mitochondrial share."""
    adata = planted.read("papalexi2021_guides").copy()
    adata.obs[["depth", "detected"]] = np.log(adata.obs[["total_counts", "n_genes_total"]].astype(float))
    keywords = {"batch_key": "replicate", "guide_key": "guide", "size_factor_key": "total_counts"}
    return Experiment(adata, design(continuous_covariate_keys=["depth", "detected", "frac_mito"], **keywords))


def screens():
    """Papalexi against R sceptre's stored results, the TAP-seq screen, and Gasperini's listed pairs."""
    rows = {}
    theirs = sceptre_calls()
    pairs = theirs.index
    plain = design(batch_key="replicate", guide_key="guide")
    for name, experiment in {
        "Papalexi": Experiment(planted.read("papalexi2021_guides"), plain),
        "with sceptre's covariates": with_sceptres_covariates(),
    }.items():
        genes, engine = ours(experiment)
        called = over_pairs(genes, pairs)
        found = f"{called.sum()} calls, with {(called & theirs).sum()} of R sceptre's {theirs.sum()}"
        rows[name] = found, calibration(experiment.adata, engine)
    experiment = Experiment(
        planted.read("papalexi2021_guides"), replace(plain, size_factor_key="total_counts")
    )
    called = over_pairs(peer("pysceptre", "papalexi", experiment), pairs)
    rows["pysceptre, on the same cells"] = f"{called.sum()} calls, with {(called & theirs).sum()} of them", ""

    adata = planted.read("schraivogel2020_tapseq")
    adata = adata[~adata.obs["perturbation"].isin(["multiple", "unassigned"])]
    genes, engine = ours(Experiment(adata, design(batch_key="lane", guide_key="guide")))
    called = genes.query("perturbation == 'HS2' and qvalue <= @FDR")["log2_fold_change"]
    excluded = ", ".join(tl.self_check(adata, engine).query("excluded").index.str[-19:])
    rows["TAP-seq, HS2"] = (
        f"{(called > 0).sum()} up, {(called < 0).sum()} down",
        f"{calibration(adata, engine)}; out: {excluded}",
    )

    experiment, listed = planted.gasperini()
    pairs = pd.MultiIndex.from_frame(listed[KEYS])
    deep = experiment._replace(design=replace(experiment.design, size_factor_key="total_counts"))
    for name, own in {"Gasperini": experiment, "with the whole depth ": deep, "pysceptre": None}.items():
        genes, engine = (peer(name, "gasperini", deep), None) if own is None else ours(own)
        called = over_pairs(genes, pairs).groupby(listed["kind"].to_numpy()).agg(["sum", "size"])
        found = ", ".join(f"{n} of {size} {kind} pairs" for kind, n, size in called.itertuples())
        rows[name] = found, "" if engine is None else calibration(own.adata, engine)
    store.report(
        "screens", pd.DataFrame(rows, ["calls", "control guides with p under 0.05"]).T.rename_axis("screen")
    )


def pairs():
    rows = {}
    for magnitude, n_seeds in (1, 40), (1.5, 5), (0.7, 5):
        runs = (planted.pairs(np.random.default_rng(seed), magnitude) for seed in range(n_seeds))
        table = pd.concat(tl.interactions(*experiment[:2]) for experiment in runs)
        rows[magnitude] = {
            "pairs": len(table),
            "p under 0.05": f"{(table['pvalue'] < 0.05).mean():.1%}",
            "magnitude": store.mean_and_spread(table["magnitude"], 2),
        }
    store.report("pairs", pd.DataFrame(rows).T.rename_axis("true magnitude"))


SECTIONS = {section.__name__: section for section in (kang, screens, power, nulls, intervals, pairs)}

if __name__ == "__main__":
    for section in sys.argv[1:] or SECTIONS:
        SECTIONS[section]()
