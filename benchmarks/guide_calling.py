"""Guide calling: simulated guides beside crispat, geomux and pertpy, three real screens, time and memory.

Usage: python benchmarks/guide_calling.py {simulated,real,downstream,time,scale} [--data FOLDER]
           [--crispat PYTHON] [--pertpy PYTHON]

The two interpreters are those of the peers' environments; the second has geomux too. Times are CPU times.
"""

import argparse
import resource
import subprocess
import time
from pathlib import Path
from typing import NamedTuple

import anndata
import numpy as np
import pandas as pd
import store
from scipy import sparse

import scident

SEEDS = (0, 1, 2)
# crispat's mixture takes seconds for each guide and fits each alone, so it gets a few guides of one seed.
N_FITTED = 8
SLOW_PEER = "crispat-poisson-gauss"
PEERS = {SLOW_PEER: "crispat", "crispat-gauss": "crispat", "geomux": "pertpy", "pertpy": "pertpy"}
SCREENS = {
    "TAP-seq": ("schraivogel2020_tapseq", "lane"),
    "Papalexi": ("papalexi2021_guides", "replicate"),
    "Gasperini": ("gasperini2019_highmoi", "batch"),
}
NO_CALL = ["multiple", "unassigned"]


class Regime(NamedTuple):
    n_cells: int
    n_guides: int
    extra_guides: float  # the mean number of guides in a cell, beyond the first
    umis: float  # of a typical guide in a typical cell
    shape: float  # of the gamma distribution of a guide's expression in a cell
    ambient: float  # the mean number of stray UMIs in a cell


REGIMES = {
    "CROP-seq": Regime(6000, 86, 0.12, 50, 4, 1.2),
    "Papalexi": Regime(6000, 110, 0.1, 130, 1.2, 8),
    "direct capture": Regime(6000, 90, 0.3, 2400, 2, 40),
    "high MOI": Regime(3000, 300, 24, 18, 3, 32),
}


def simulate(regime, seed):
    """Return cells with guide UMIs from two unlike lanes, and which guides each cell carries.

    The noise is not of the form that scident fits: expression is gamma, and stray UMIs come from the
    droplet, from chimeras, and in bursts from the debris of other cells.
    """
    rng = np.random.default_rng(seed)
    shape = (regime.n_cells, regime.n_guides)
    lane = np.arange(regime.n_cells) % 2
    abundance = rng.lognormal(0, 0.5, regime.n_guides)
    strength = rng.lognormal(0, 0.5, regime.n_guides)
    n_carried = (1 + rng.poisson(regime.extra_guides * rng.gamma(4, 1 / 4, shape[0]))) * (
        rng.random(shape[0]) > 0.03
    )
    rank = np.argsort(np.argsort(rng.exponential(size=shape) / abundance, axis=1), axis=1)
    truth = rank < n_carried[:, None]
    depth = rng.lognormal(0, 0.4, shape[0])
    level = regime.umis * np.outer(
        depth * rng.lognormal(0, 0.3, shape[0]) * np.array([1.3, 0.7])[lane], strength
    )
    expressed = truth * level * rng.gamma(regime.shape, 1 / regime.shape, shape)

    pool = abundance * strength * rng.lognormal(0, 0.5, (2, regime.n_guides))
    pool = (pool / pool.sum(axis=1, keepdims=True))[lane]
    droplet = np.array([0.5, 1.5])[lane] * rng.lognormal(-0.125, 0.5, shape[0])
    chimeras = expressed.sum(axis=1) / expressed.sum(axis=1).mean()
    stray = regime.ambient * pool * (0.75 * droplet + 0.25 * chimeras)[:, None]
    debris = (
        (rng.random(shape) < 0.05 * (1 + regime.extra_guides) * pool) * level * rng.exponential(0.02, shape)
    )
    umis = rng.poisson(expressed + stray + debris)

    adata = anndata.AnnData(rng.poisson(1000 * depth[:, None], (shape[0], 3)).astype(np.float32))
    adata.obs["batch"] = lane
    adata.obsm["guide_counts"] = sparse.csr_matrix(umis, dtype=np.float32)
    adata.uns["guide_names"] = [f"T{guide // 2}g{guide % 2 + 1}" for guide in range(regime.n_guides)]
    return adata, truth


def f1(called, truth):
    return 2 * (called & truth).sum() / (called.sum() + truth.sum())


def call(adata, batch_key="batch", **keywords):
    """Return scident's summary, its calls and its CPU time."""
    start = time.process_time()
    found = scident.pp.assign_guides(adata, batch_key=batch_key, **keywords)
    seconds = time.process_time() - start
    return found, (adata.obsm["guide_probabilities"] > 0.5).toarray(), seconds


def for_peers(adata, name, batch_key="batch"):
    """Write the guide counts as the peers read them."""
    path = store.RESULTS / "guides" / f"{name}.h5ad"
    path.parent.mkdir(parents=True, exist_ok=True)
    guides = anndata.AnnData(adata.obsm["guide_counts"].astype(np.float32), uns={"n_fitted": N_FITTED})
    guides.obs_names = "cell" + guides.obs_names
    guides.var_names = "guide" + guides.var_names
    guides.obs["batch"] = pd.factorize(adata.obs[batch_key])[0]
    guides.write_h5ad(path)
    return path


def run_peer(name, paths, options):
    """Return a peer's result for each file, or nothing if its environment is not given."""
    results = [path.with_suffix(f".{name}.npz") for path in paths]
    python = getattr(options, PEERS[name])
    if not all(result.exists() for result in results):
        if python is None:
            print(f"{name} is not run: --{PEERS[name]} is not given.")
            return []
        script = Path(__file__).with_name("guide_peers.py")
        subprocess.run([python, script, name, *paths], check=True, stdout=subprocess.DEVNULL)
    return [np.load(result) for result in results]


def simulated(options):
    cases = {(name, seed): simulate(regime, seed) for name, regime in REGIMES.items() for seed in SEEDS}
    paths = [for_peers(adata, f"{name}-{seed}") for (name, seed), (adata, _) in cases.items()]
    calls = {"scident": [call(adata)[1] for adata, _ in cases.values()]}
    for name in PEERS:
        if name != SLOW_PEER and (results := run_peer(name, paths, options)):
            calls[name] = [result["called"] for result in results]
    calls["5 UMIs or more"] = [adata.obsm["guide_counts"].toarray() >= 5 for adata, _ in cases.values()]
    truths = [truth for _, truth in cases.values()]
    scores = pd.DataFrame({method: map(f1, called, truths) for method, called in calls.items()})
    by_regime = scores.set_axis([name for name, _ in cases]).groupby(level=0, sort=False)
    store.report("guide_f1", by_regime.agg(lambda f1s: store.mean_and_spread(f1s, 4)).T.rename_axis("F1"))

    first_seed = slice(None, None, len(SEEDS))
    calls = {method: called[first_seed] for method, called in calls.items()}
    if results := run_peer(SLOW_PEER, paths[first_seed], options):
        calls[SLOW_PEER] = [result["called"] for result in results]
    truths = [truth[:, :N_FITTED] for truth in truths[first_seed]]
    scores = {
        method: [f"{f1(one[:, :N_FITTED], truth):.4f}" for one, truth in zip(called, truths, strict=True)]
        for method, called in calls.items()
    }
    store.report("guide_f1_first_guides", pd.DataFrame(scores, list(REGIMES)).T.rename_axis("F1"))

    umis = [adata.obsm["guide_counts"] for adata, _ in cases.values()]
    facts = {
        "median UMIs of the top guide": [np.median(one.max(axis=1).toarray()) for one in umis],
        "non-zero guides in a cell": [one.getnnz(axis=1).mean() for one in umis],
        "cells with several guides": [np.mean(truth.sum(axis=1) > 1) for _, truth in cases.values()],
    }
    table = pd.DataFrame(facts, [name for name, _ in cases]).groupby(level=0, sort=False).mean()
    store.report("guide_regimes", table.map("{:.2f}".format).rename_axis("regime"))


def read(options, screen):
    name, batch_key = SCREENS[screen]
    return anndata.read_h5ad(options.data / f"{name}.h5ad"), batch_key


def real(options):
    rows = {}
    for screen in SCREENS:
        adata, batch_key = read(options, screen)
        key = "guide" if "guide" in adata.obs else "perturbation"
        stored = adata.obs[key].astype(str)
        found, _, seconds = call(adata, batch_key, moi="high" if screen == "Gasperini" else None)
        same = (adata.obs[key].astype(str) == stored)[~stored.isin(NO_CALL)]
        rows[screen] = {
            "MOI": found.moi,
            "cells kept": f"{adata.obs['perturbation'].notna().sum():,} of {adata.n_obs:,}",
            "left out": ", ".join(f"{n:,} {cause}" for cause, n in found.excluded.sum(axis=1).items()),
            "constructs": len(found.constructs),
            "same as stored": f"{same.mean():.2%} of {len(same):,}",
            "seconds": f"{seconds:.2f}",
        }
    store.report("guide_real", pd.DataFrame(rows).T.rename_axis("screen"))


def gene_calls(adata, **design):
    table = scident.tl.genes(
        adata, scident.Design(control="control", batch_key="lane", **design), key_added=None
    )
    own = table[table["perturbation"].astype(str) == table["gene"].astype(str)]
    return {
        "cells": f"{adata.obs[design['perturbation_key']].notna().sum():,}",
        "knock-downs": f"{((own['qvalue'] < 0.05) & (own['log2_fold_change'] < 0)).sum()} of {len(own)}",
        "median log2 change": f"{own['log2_fold_change'].median():.2f}",
        "gene calls": str((table["qvalue"] < 0.05).sum()),
        "gene calls, screen-wide": str((table["qvalue_screen"] < 0.05).sum()),
    }


def downstream(options):
    """Run one gene test on each method's calls in TAP-seq."""
    adata, batch_key = read(options, "TAP-seq")
    target_of = dict(zip(adata.uns["guide_names"], adata.uns["guide_targets"], strict=True))
    rows = {}
    n_kept = {}
    for moi in (None, "high"):
        found = call(adata, batch_key, moi=moi)[0]
        n_kept[found.moi] = adata.obs["perturbation"].notna().sum()
        design = {"perturbation_key": "perturbation", "guide_key": "guide", "moi": found.moi}
        rows[f"scident, {found.moi} MOI"] = gene_calls(adata, **design)
    for method in adata.obs.columns[adata.obs.columns.str.startswith("crispat_")]:
        adata.obs["called"] = adata.obs[method].astype(object).mask(lambda guides: guides.isin(NO_CALL))
        adata.obs["target"] = adata.obs["called"].map(target_of)
        rows[method] = gene_calls(adata, perturbation_key="target", guide_key="called")
    # How much of the difference is the number of cells? Thin the most generous calls to scident's number.
    n_dropped = (~adata.obs["crispat_maximum"].isin(NO_CALL)).sum() - n_kept["low"]
    for seed in SEEDS:
        guides = adata.obs["crispat_maximum"].astype(object).mask(lambda guides: guides.isin(NO_CALL))
        adata.obs["called"] = guides.drop(guides.dropna().sample(n_dropped, random_state=seed).index)
        adata.obs["target"] = adata.obs["called"].map(target_of)
        rows[f"crispat_maximum, thinned {seed}"] = gene_calls(
            adata, perturbation_key="target", guide_key="called"
        )
    store.report("guide_downstream", pd.DataFrame(rows).T.rename_axis("calls"))


def timing(options):
    adata, batch_key = read(options, "TAP-seq")
    n_guides = len(adata.uns["guide_names"])
    path = for_peers(adata, "TAP-seq", batch_key)
    rows = {"scident": (n_guides, call(adata, batch_key)[2])}
    for name in PEERS:
        for result in run_peer(name, [path], options):
            rows[name] = (N_FITTED if name == SLOW_PEER else n_guides, float(result["seconds"]))
    table = pd.DataFrame(rows.values(), list(rows), ["guides", "seconds"])
    store.report("guide_time", table.round(2).rename_axis("method"))


def large_screen(rng, n_cells, n_guides, n_carried, n_stray, umis):
    """Return guide UMIs with a fixed number of draws in each cell. The first draws are carried."""
    blocks = []
    carried = []
    for _ in range(n_cells // 10_000):
        guides = rng.integers(n_guides, size=(10_000, n_carried + n_stray))
        values = 1 + rng.poisson(0.1, guides.shape).astype(np.float32)
        values[:, :n_carried] += rng.poisson(rng.gamma(3, umis / 3, (10_000, n_carried)))
        offsets = np.arange(10_001) * guides.shape[1]
        carried.append(guides[:, 0].copy())
        blocks.append(sparse.csr_matrix((values.ravel(), guides.ravel(), offsets), (10_000, n_guides)))
        blocks[-1].sum_duplicates()
    return sparse.vstack(blocks, format="csr"), np.concatenate(carried)


def scale(_):
    """Peak memory is that of the whole process, input included, so the smaller case comes first."""
    rng = np.random.default_rng(0)
    rows = {}
    for name, (n_carried, n_stray, umis) in {"low MOI": (1, 20, 500), "high MOI": (25, 25, 20)}.items():
        adata = anndata.AnnData(rng.poisson(100, (1_000_000, 3)).astype(np.float32))
        adata.obs["batch"] = np.arange(adata.n_obs) // 20_000
        adata.obsm["guide_counts"], carried = large_screen(rng, adata.n_obs, 20_000, n_carried, n_stray, umis)
        adata.uns["guide_names"] = [f"T{guide // 4}g{guide % 4 + 1}" for guide in range(20_000)]
        start = time.process_time()
        found = scident.pp.assign_guides(adata, batch_key="batch")
        seconds = time.process_time() - start
        recalled = adata.obsm["guide_probabilities"][np.arange(adata.n_obs), carried] > 0.5
        rows[name] = {
            "non-zero counts": f"{adata.obsm['guide_counts'].nnz:,}",
            "seconds": f"{seconds:.0f}",
            "peak GB": f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.2f}",
            "MOI chosen": found.moi,
            "recall": f"{recalled.mean():.4f}",
        }
    store.report("guide_scale", pd.DataFrame(rows).T.rename_axis("1,000,000 cells x 20,000 guides"))


if __name__ == "__main__":
    parts = {"simulated": simulated, "real": real, "downstream": downstream, "time": timing, "scale": scale}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--data", type=Path, default=Path("../shared/data"))
    parser.add_argument("--crispat")
    parser.add_argument("--pertpy")
    arguments = parser.parse_args()
    parts[arguments.part](arguments)
