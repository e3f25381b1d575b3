"""False calls and power of ``tl.abundance``, beside Milo and scCODA, on real cells with dealt-out labels.

Usage: python benchmarks/abundance.py [SECTION ...]. ``SCIDENT_PERTPY_PYTHON`` names the Python of an
environment with pertpy, as abundance_peers.py describes. Without it, only the peers' kept results are shown.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import anndata
import numpy as np
import pandas as pd
import planted
import store
from planted import design
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA
from sklearn.pipeline import make_pipeline

from scident import tl

N_SEEDS = 100


class Case(NamedTuple):
    """A way to deal out the labels, the fold change of one type, and each peer's number of runs."""

    deal: Callable
    fold: float
    n_seeds: dict


@cache
def blood():
    """Kang's untreated cells, in ten annotated types and eight donors."""
    obs = planted.read("kang2018_ifnb").obs.query("is_control")
    return pd.DataFrame({"donor": obs["donor"], "group": obs["cell_type"]}).astype(str)


def arms(cells, treated, sample, block="all"):
    return cells.assign(perturbation=np.where(treated, "treated", "control"), sample=sample, block=block)


def split_donors(rng, n_each):
    """Each donor is in one arm."""
    donors = rng.permutation(blood()["donor"].unique())[: 2 * n_each]
    cells = blood()[blood()["donor"].isin(donors)]
    return arms(cells, cells["donor"].isin(donors[:n_each]), cells["donor"]), design(replicate_key="donor")


def paired_donors(rng):
    """Four donors' cells from Kang's two runs, with the runs swapped in two of the donors."""
    obs = planted.read("kang2018_ifnb").obs
    cells = pd.DataFrame({"donor": obs["donor"], "group": obs["cell_type"]}).astype(str)
    donors = rng.permutation(cells["donor"].unique())[:4]
    treated = obs["is_control"] ^ cells["donor"].isin(donors[:2])
    cells = arms(cells, treated, cells["donor"] + "-" + treated.astype(str), "d" + cells["donor"])
    return cells[cells["donor"].isin(donors)], design(replicate_key="donor")


def split_controls(rng, n_cells):
    """Random cells against 3,000 others. The peers need samples, so each arm is dealt into three."""
    cells = blood().iloc[rng.permutation(len(blood()))[: 3000 + n_cells]]
    treated = np.arange(len(cells)) < n_cells
    return arms(cells, treated, np.arange(len(cells)) % 3 + 3 * treated), design()


def experiment(make, fold, seed):
    """Change one group's abundance in the treated arm, up or down by turns, by dropping cells."""
    rng = np.random.default_rng(seed)
    cells, layout = make(rng)
    changed = rng.choice(np.unique(cells["group"]))
    dropped = (cells["group"] == changed) == bool(seed % 2)
    kept = (cells["perturbation"] == "control") | ~dropped | (rng.random(len(cells)) < 1 / fold)
    return cells[kept].assign(seed=seed), layout, changed if fold > 1 else None


def ours(cells, layout):
    table = tl.abundance(anndata.AnnData(obs=cells), layout, groupby="group")
    return table.assign(called=table["status"].isin(["up", "down"]))


def peer(method, title, cases):
    """Return a peer's calls on the first seeds of each case, or ``None`` if it cannot be run."""
    path = store.RESULTS / "abundance" / f"{title}-{method}.csv"
    if not path.exists():
        runs = [
            experiment(case.deal, case.fold, seed)[0].assign(case=name)
            for name, case in cases.items()
            for seed in range(case.n_seeds.get(method, 0))
        ]
        if not runs or "SCIDENT_PERTPY_PYTHON" not in os.environ:
            return None
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory() as folder:
            pd.concat(runs).to_csv(source := Path(folder) / "cells.csv", index=False)
            script = Path(__file__).with_name("abundance_peers.py")
            command = [os.environ["SCIDENT_PERTPY_PYTHON"], "-W", "ignore", script, method, source, path]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return pd.read_csv(path)


def scores(table, truth):
    changed = table["group"] == table["seed"].map(truth)
    false = (table["called"] & ~changed).groupby(table["seed"]).sum()
    calls = table["called"].groupby(table["seed"]).sum()
    pvalues = table.loc[~changed, "pvalue"].dropna() if "pvalue" in table else []
    # Methods are compared fairly only at one rate of false calls.
    strict = table["pvalue"][changed] <= np.quantile(pvalues, 0.01) if len(pvalues) else []
    return {
        "runs": len(calls),
        "power": f"{table['called'][changed].sum() / len(calls):.0%}" if changed.any() else "",
        "false discovery rate": f"{(false / np.maximum(calls, 1)).mean():.1%}",
        "unchanged types with p under 0.05": f"{(pvalues < 0.05).mean():.1%}" if len(pvalues) else "",
        "power when 1% of those pass": f"{strict.sum() / len(calls):.0%}" if len(strict) else "",
    }


def compare(title, cases):
    peers = {method: peer(method, title, cases) for method in ("Milo", "scCODA")}
    rows = {}
    for name, case in cases.items():
        runs = [experiment(case.deal, case.fold, seed) for seed in range(N_SEEDS)]
        truth = {seed: run[2] for seed, run in enumerate(runs)}
        own = pd.concat(ours(*run[:2]).assign(seed=seed) for seed, run in enumerate(runs))
        rows[f"{name} | scident"] = scores(own, truth)
        for method, n_seeds in case.n_seeds.items():
            if (table := peers[method]) is not None:
                if n_seeds < N_SEEDS:
                    rows[" | scident" + " " * len(rows)] = scores(own[own["seed"] < n_seeds], truth)
                rows[f" | {method}" + " " * len(rows)] = scores(table[table["case"] == name], truth)
    store.report(title, pd.DataFrame(rows).T.rename_axis("design | test"))


def nulls():
    """Nothing changed, so the false discovery rate is the share of runs with any call."""
    cases = {
        "donors, 4 v 4": Case(partial(split_donors, n_each=4), 1, {}),
        "donors, 2 v 2": Case(partial(split_donors, n_each=2), 1, {}),
        "four paired donors": Case(paired_donors, 1, {}),
        "300 controls": Case(partial(split_controls, n_cells=300), 1, {}),
        "10 controls": Case(partial(split_controls, n_cells=10), 1, {}),
    }
    compare("abundance-nulls", cases)


def power():
    """One of the ten types rises or falls."""
    milo = {"Milo": 60}
    both = milo | {"scCODA": 6}
    cases = {
        "donors, 4 v 4, four-fold": Case(partial(split_donors, n_each=4), 4, both),
        "donors, 2 v 2, four-fold": Case(partial(split_donors, n_each=2), 4, milo),
        "four paired donors, two-fold": Case(paired_donors, 2, milo),
        "600 controls, two-fold": Case(partial(split_controls, n_cells=600), 2, both),
    }
    compare("abundance-power", cases)


def lineages(rng):
    """Split controls in three groups only, of which two are large."""
    cells, layout = split_controls(rng, n_cells=300)
    lineage = np.select([cells["group"].str.contains(x) for x in ("Mono|DC", "T")], ["myeloid", "T"], "other")
    return cells.assign(group=lineage), layout


def few_groups():
    """With three groups, the rise of one is hard to tell from the fall of another."""
    compare("abundance-few-groups", {"three lineages, two-fold": Case(lineages, 2, {})})


def screens():
    """Real screens, with groups that their inert targets and control guides should leave alone."""
    adata = planted.read("papalexi2021_sceptre")
    obs = adata.obs.astype({"perturbation": str, "guide": str})
    control = obs["is_control"].to_numpy()
    values = np.log1p(adata.X.toarray() / obs[["total_counts"]].to_numpy() * 1e4)
    states = make_pipeline(PCA(10, random_state=0), KMeans(5, n_init=1, random_state=0))
    obs["group"] = states.fit(values[control]).predict(values)
    layout = design(batch_key="replicate", guide_key="guide")
    table = ours(obs, layout)
    controls = obs[control]
    held_out = [
        ours(controls.assign(perturbation=controls["guide"].where(controls["guide"] == x, "control")), layout)
        for x in controls["guide"].unique()
    ]
    strong = ["STAT1", "JAK2", "IFNGR1", "IFNGR2", "SMAD4", "IRF1"]
    tables = {
        "Papalexi, five clusters: each control guide": pd.concat(held_out),
        "its inert targets": table[table["perturbation"].isin(planted.INERT)],
        "its strong targets": table[table["perturbation"].isin(strong)],
    }
    adata, layout, _ = planted.gasperini()[0]
    tables["Gasperini, high MOI, thirds by depth"] = ours(
        adata.obs.assign(group=pd.qcut(adata.obs["total_counts"], 3, labels=False)), layout
    )
    rows = {
        name: {
            "tests": table["pvalue"].count(),
            "p under 0.05": f"{(table['pvalue'].dropna() < 0.05).mean():.1%}",
            "targets with a call": f"{table.groupby('perturbation')['called'].any().sum()}"
            f" of {table.dropna(subset='pvalue')['perturbation'].nunique()}",
        }
        for name, table in tables.items()
    }
    store.report("abundance-screens", pd.DataFrame(rows).T.rename_axis("screen"))


def speed():
    """A million simulated cells in ten groups, with 10,000 targets of two guides each."""
    rng = np.random.default_rng(0)
    guide = rng.integers(21_000, size=10**6)
    labels = np.array([f"T{k}" for k in range(10_000)] + ["control"] * 500)
    columns = {"perturbation": labels[guide // 2], "guide": guide, "group": rng.integers(10, size=len(guide))}
    obs = pd.DataFrame(columns | {"lane": rng.integers(4, size=len(guide))}).astype("category")
    adata = anndata.AnnData(obs=obs.rename(index=str))
    rows = {}
    for name, layout in {
        "four lanes, guides": design(batch_key="lane", guide_key="guide"),
        "four paired replicates": design(replicate_key="lane"),
    }.items():
        start = time.process_time()
        table = tl.abundance(adata, layout, groupby="group")
        rows[name] = {
            "CPU seconds": f"{time.process_time() - start:.0f}",
            "p under 0.05": f"{(table['pvalue'] < 0.05).mean():.1%}",
            "calls": table["status"].isin(["up", "down"]).sum(),
        }
    store.report("abundance-speed", pd.DataFrame(rows).T.rename_axis("design"))


SECTIONS = {section.__name__: section for section in (nulls, power, few_groups, screens, speed)}

if __name__ == "__main__":
    for section in sys.argv[1:] or SECTIONS:
        SECTIONS[section]()
