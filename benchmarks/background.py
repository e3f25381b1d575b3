"""Where a target acts, and whether it moved cells, on planted screens and on Kang's.

Usage: python benchmarks/background.py [SECTION ...]. ``SCIDENT_PEER_PYTHON`` names the Python of an
environment with pylemur, pertpy and rpy2.
"""

import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import anndata
import background_screens
import held_out
import numpy as np
import pandas as pd
import planted
import random_experiments
import repeatability
import store
from screens import SCREENS

from scident import pp, tl

FDR = 0.05
# Seeds under 100 were used in development.
FIRST_SEED = 100
CASES = {
    "one type in blood": {"cells": "blood", "region": "type", "n_cells": 1200, "unit": "cell"},
    "a gradient in monocytes": {"cells": "monocytes", "n_cells": 700, "unit": "replicate"},
    "a gradient in THP-1": {"cells": "THP-1", "n_cells": 600, "unit": "guide"},
}


def trained(adata, design, seed):
    from scident.model import MOCOcVAE

    pp.select_genes(adata, n_top_genes=2000)
    MOCOcVAE.setup_anndata(adata, design)
    model = MOCOcVAE(adata, seed=seed)
    model.train(accelerator="cpu", enable_progress_bar=False)
    return model


def peer(method, screens):
    """Run a peer on the targets of some screens, which are given by their seeds."""
    with tempfile.TemporaryDirectory() as folder:
        for seed, screen in screens.items():
            cells = anndata.AnnData(
                screen.adata.X, screen.adata.obs[["perturbation", "sample"]], screen.adata.var[[]]
            )
            cells.uns["targets"] = [*screen.kinds.index]
            cells.write_h5ad(Path(folder) / f"{seed}.h5ad")
        script = Path(__file__).with_name("background_peers.py")
        command = [os.environ["SCIDENT_PEER_PYTHON"], "-W", "ignore", script, method, folder]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return {seed: pd.read_csv(Path(folder) / f"{seed}.csv") for seed in screens}


def make(kinds, n_seeds, **case):
    seeds = range(FIRST_SEED, FIRST_SEED + n_seeds)
    return {
        seed: background_screens.screen(np.random.default_rng(seed), kinds=kinds, **case) for seed in seeds
    }


def called(table, screen):
    """Count the true and the false genes of the first target."""
    genes = table["gene"][(table["perturbation"] == "T00") & (table["qvalue"] <= FDR)]
    is_true = screen.truth.loc["T00", genes] != 0
    return is_true.sum(), (~is_true).sum()


def located(screen, model):
    found = tl.heterogeneity(screen.adata, model)
    there = found.genes[found.genes["group"] == "responding"]
    return {"found": found.targets["qvalue"]["T00"] <= FDR, "genes": np.array(called(there, screen))}


def genes_text(counts):
    true, false = np.mean([*counts], axis=0)
    return f"{true:.1f}, {false:.1f}"


def regions(n_seeds=10, n_models=3):
    """Each cell has the true and the false genes. A target that is not found lists none."""
    rows = {}
    for name, case in CASES.items():
        screens = make(["in some cells"], n_seeds, **case)
        linear = [located(x, x.design) for x in screens.values()]
        learned = [
            store.cached(
                "regions",
                f"{name}-{seed}",
                lambda x=x, seed=seed: located(x, trained(x.adata, x.design, seed)),
            )
            for seed, x in [*screens.items()][:n_models]
        ]
        lemur = peer("LEMUR", screens)
        rows[name] = {
            "found": f"{sum(x['found'] for x in linear)} of {n_seeds}",
            "pooled test": genes_text(
                called(tl.genes(x.adata, x.design, key_added=None), x) for x in screens.values()
            ),
            "in the region": genes_text(x["genes"] for x in linear),
            "LEMUR": genes_text(called(lemur[seed], x) for seed, x in screens.items()),
            f"first {n_models}, no model": genes_text(x["genes"] for x in linear[:n_models]),
            f"first {n_models}, with it": genes_text(x["genes"] for x in learned),
        }
        store.report("background-regions", pd.DataFrame(rows).T.rename_axis("effect in"))


def nulls(n_seeds=12):
    """The share of targets with a p-value under 0.05, among those whose response is the same in all cells."""
    rows = []
    for case in CASES.values():
        kinds = ["none", "in all cells", "dense", "half escape", "shift"] + ["mix"] * (
            case["cells"] == "blood"
        )
        for screen in make(
            kinds, n_seeds, **case | {"n_cells": int(0.3 * case["n_cells"]), "region": "gradient"}
        ).values():
            engine = tl.prepare(screen.adata, screen.design)
            pvalues = {
                "heterogeneous": tl.heterogeneity(screen.adata, engine, fdr=1e-9).targets["pvalue"],
                "shift": tl.shifts(screen.adata, engine)["pvalue"],
            }
            rows.append((pd.DataFrame(pvalues) < 0.05).assign(target=screen.kinds))
    table = pd.concat(rows).groupby("target", sort=False).agg(lambda x: f"{x.sum()} of {len(x)}")
    store.report("background-nulls", table)


def shifts(n_seeds=6):
    """A call is a q-value under 0.05 for the target alone: for Milo, in any neighbourhood."""
    rows = {}
    for case in CASES.values():
        for tilt in 0.3, 0.6:
            kinds = ["shift", "in all cells" if tilt == 0.3 else "none"]
            screens = make(kinds, n_seeds, **case | {"n_cells": 400, "region": "gradient", "tilt": tilt})
            milo = peer("Milo", screens)
            ours = np.sum(
                [tl.shifts(x.adata, x.design)["pvalue"].sort_index() <= FDR for x in screens.values()], axis=0
            )
            theirs = np.sum([x["qvalue"] <= FDR for x in milo.values()], axis=0)
            for k, kind in enumerate([f"shift of {tilt}", kinds[1]]):
                rows.setdefault(kind, {})[case["cells"]] = f"{ours[k]}; {theirs[k]}"
    store.report("background-shifts", pd.DataFrame(rows).T.rename_axis(f"scident; Milo, of {n_seeds}"))


def any_design(n_seeds=100):
    """Experiments drawn at random, with a planted response that is the same in all cells, or with none."""
    rows = []
    for seed in range(800 * FIRST_SEED, 800 * FIRST_SEED + n_seeds):
        draft, rng = random_experiments.draw(seed)
        if seed % 2:
            random_experiments.plant(rng, draft)
        adata = draft.adata()
        engine = tl.prepare(adata, draft.design)
        some = [*tl.hits(adata, engine).sort_index().index[:5]]
        tables = {
            "heterogeneous": tl.heterogeneity(adata, engine, perturbations=some).targets,
            "shift": tl.shifts(adata, engine),
        }
        for name, table in tables.items():
            if n_tested := table["pvalue"].count():
                is_called = (table["qvalue"] <= FDR).any()
                rows.append((name, 1, is_called, n_tested, (table["pvalue"] < 0.05).sum()))
                if is_called:
                    print(f"seed {seed}: {name}, q = {table['qvalue'].min():.2g} ({', '.join(draft.tags)})")
    table = pd.DataFrame(rows, columns=["test", "experiments", "with a call", "targets", "with p under 0.05"])
    store.report("background-any-design", table.groupby("test").sum())


def kang(n_seeds=3):
    """The cell types are not given to the analysis. They only name what it found."""
    adata = planted.blood(treated=True)
    design = planted.design(replicate_key="donor")
    rows = {}
    for name, model in {
        "no model": lambda: design,
        **{f"model {k}": partial(trained, adata, design, k) for k in range(n_seeds)},
    }.items():
        found = tl.heterogeneity(adata, model())
        by_type = (
            found.cells["response"].groupby(adata.obs["cell_type"][found.cells["cell"]].to_numpy()).mean()
        )
        row = found.targets.iloc[0]
        rows[name] = {
            "p": f"{row.pvalue:.0e}",
            "markers": row.markers,
            "largest predicted responses": ", ".join(f"{k} {x:.2f}" for k, x in by_type.nlargest(4).items()),
        }
    store.report("background-kang", pd.DataFrame(rows).T.rename_axis("Kang"))


def own_responses():
    """Kang's cells as five patients. A drug moves 60 genes in all, and 60 others of each patient's own."""
    rng = np.random.default_rng(FIRST_SEED)
    adata = SCREENS["kang"].load()
    adata = adata[adata.obs["donor"].isin(adata.obs["donor"].value_counts().index[:5])].copy()
    donor = adata.obs["donor"].cat.codes.to_numpy()
    treated = rng.random(adata.n_obs) < 0.5
    effects = np.zeros((3, 5, adata.n_vars))
    for row in *effects[0], *effects[1], effects[2, 0]:
        row[planted.pick(adata, rng, 60)] = rng.choice([-1.5, 1.5], 60)
    effects = np.vstack([effects[0] / 2, effects[0] / 2 + effects[1] + effects[2, 0]])
    planted.thin(adata, rng, effects - effects.max(axis=0), 5 * treated + donor)
    adata.obs["perturbation"] = np.where(treated, "drug", "control")
    return adata


def alignment(n_seeds=3):
    """Held-out cells, by a model that is told the donors and by one that is not."""
    screen = SCREENS["kang"]
    table = {}
    for key, adata in {"Kang": screen.load(), "own responses": own_responses()}.items():
        rows, test, perturbed = held_out.split(adata)
        for name, setup in {"pooled": {}, "within donors": {"replicate_key": "donor"}}.items():
            fit = partial(held_out.fit, screen, adata, rows, test, setup=setup)
            fits = [
                store.cached(f"alignment/{key}", f"{name}-{k}", partial(fit, seed=k)) for k in range(n_seeds)
            ]
            table[f"{key} | {name}"] = repeatability.quality(screen, adata, fits, "salient", test, perturbed)
    store.report("background-alignment", pd.DataFrame(table).T.rename_axis("screen | alignment"))


SECTIONS = {section.__name__: section for section in (regions, nulls, any_design, shifts, kang, alignment)}

if __name__ == "__main__":
    for section in sys.argv[1:] or SECTIONS:
        SECTIONS[section]()
