"""Are the programmes the true ones, and do they repeat in other cells? No model is trained here.

Usage: python benchmarks/programmes.py [SECTION ...]. ``SCIDENT_PEER_PYTHON`` names the Python of an
environment with cnmf and perturbvi.
"""

import os
import subprocess
import sys
import tempfile
from functools import partial
from itertools import product
from pathlib import Path

import held_out
import numpy as np
import pandas as pd
import planted
import store
from planted import design
from programme_screens import SCREENS
from scipy.optimize import linear_sum_assignment
from screens import kang

from scident import metrics, tl
from scident._frame import MIN_ERRORS, MIN_SHARE
from scident.model import Frame

N_SEEDS = 3
IDLE_SEEDS = 20
# The peers get the genes that effects are planted in and as many again, and ten factors for the background.
PEER_GENES = 1000
SPARE_FACTORS = 10


def against_truth(weights, truth):
    """Pair each true programme with a factor. Return the factors, the programmes and the scores."""
    alike = np.abs(np.nan_to_num(metrics.correlations(weights, truth)))
    found, true = linear_sum_assignment(-alike)
    shares = np.square(np.linalg.lstsq(truth, weights[:, found])[0])
    purity = np.mean(shares.max(axis=0) / np.maximum(shares.sum(axis=0), 1e-30))
    return found, true, {"purity": purity, "correlation": alike[found, true].sum() / truth.shape[1]}


def recovered(adata):
    """Score the frame of 70% of the cells."""
    factors = Frame.fit(adata, design(), indices=held_out.split(adata)[0]).programmes
    truth = adata.varm["true_log2_fold_change"]
    weights, probabilities = (
        table.reindex(adata.var_names, fill_value=0.0).to_numpy()
        for table in (factors.weights, factors.probabilities)
    )
    found, true, scores = against_truth(weights, truth)
    listed = probabilities[:, found] >= 0.9
    right = (listed & (weights[:, found] * truth[:, true] > 0)).sum()
    labels = adata.obs["perturbation"].to_numpy()
    activities = pd.DataFrame(adata.obsm["true_salient"]).groupby(labels).mean().loc[factors.activities.index]
    real = activities.to_numpy() @ truth.T
    implied = factors.activities.to_numpy() @ weights.T
    return {
        "programmes": weights.shape[1],
        **scores,
        "recall": right / np.count_nonzero(truth),
        "realised FDR": 1 - right / listed.sum(),
        "implied over true fall": implied[real < -0.5].sum() / real[real < -0.5].sum(),
    }


def recovery():
    rows = {}
    for name, make in SCREENS.items():
        runs = pd.DataFrame([recovered(make(seed)) for seed in range(N_SEEDS)])
        sizes = ", ".join(map(str, runs.pop("programmes")))
        rows[name] = {"programmes found": sizes, **runs.apply(store.mean_and_spread, digits=2)}
    store.report("programmes", pd.DataFrame(rows).T.rename_axis("screen"))


def few_controls():
    """Three targets switch a broad programme, and ten do nothing. Their activities should be zero."""
    rows = {}
    for n_controls in 60, 300, 3000:
        found, idle = 0, []
        for seed in range(IDLE_SEEDS):
            rng = np.random.default_rng(seed)
            adata = kang()[rng.permutation(kang().n_obs)[: 13 * 300 + n_controls]].copy()
            effects, code = planted.deal(adata, rng, 13, 300)
            genes = np.argsort(-adata.X.getnnz(axis=0), kind="stable")[:300]
            effects.iloc[:3, genes] = np.outer([1, 0.7, 0.4], rng.normal(0, 0.6, len(genes)))
            planted.plant(adata, rng, effects, code)
            result = tl.programmes(adata, design(), halves=False)
            found += result.frame.n_axes > 0
            idle.append(result.activities.query("perturbation > 'T02' and programme == 'salient_1'"))
        idle = pd.concat(idle)
        misses = idle["activity_low"] * idle["activity_high"] > 0
        rows[n_controls] = {
            "screens with a programme": f"{found} of {IDLE_SEEDS}",
            "mean idle activity": f"{idle['activity'].mean():.3f}",
            "idle intervals that miss zero": f"{misses.mean():.2f}",
        }
    store.report("programmes-few-controls", pd.DataFrame(rows).T.rename_axis("controls"))


def _kinds_of_screen(rng):
    """Yield each kind's name, its number of programmes, and the targets' log2 fold changes in some genes."""
    weights = rng.choice([-1, 1], 30) * rng.uniform(0.4, 1.2, 30)
    yield "two targets, each with genes of its own", 2, weights * (np.arange(30) % 2 == [[0], [1]])
    yield "two opposite targets", 1, np.outer([1, -1], weights)
    uneven = rng.lognormal(0, 0.2, (4, 30))
    yield "four uneven targets of one pathway", 1, np.outer([1, 0.9, 0.7, 0.6], weights) * uneven
    faint = rng.choice([-1, 1], 300) * rng.uniform(0.15, 0.45, 300)
    yield "two targets, each with many faint genes", 2, faint * (np.arange(300) % 2 == [[0], [1]])
    yield "a weaker opposite target, with many faint genes", 1, np.outer([1, -0.5], faint)


def how_many():
    """Is the number of programmes right, and is a target called the reverse of another only if it is?"""
    cells, rows = planted.blood(cell_type="CD14 Mono"), []
    for n_controls, seed in product((30, 100, 1000), range(100, 110)):
        rng = np.random.default_rng(seed)
        for name, n_true, changes in _kinds_of_screen(rng):
            adata = cells[rng.permutation(cells.n_obs)[: len(changes) * 400 + n_controls]].copy()
            effects, code = planted.deal(adata, rng, len(changes), 400)
            effects.iloc[:, planted.pick(adata, rng, changes.shape[1])] = changes
            planted.plant(adata, rng, effects, code)
            result = tl.programmes(adata, design(), halves=False)
            found = result.activities
            is_reversed = found["activity"] < -np.maximum(MIN_ERRORS * found["standard_error"], MIN_SHARE)
            extra = result.frame.n_axes - n_true
            rows.append([name, n_controls, extra < 0, extra == 0, extra > 0, is_reversed.any()])
    columns = ["screen", "controls", "too few", "right", "too many", "with a reversed target"]
    store.report(
        "programmes-how-many",
        pd.DataFrame(rows, columns=columns).groupby(columns[:2]).sum().reset_index("controls"),
    )


def peer(method, adata):
    with tempfile.TemporaryDirectory() as folder:
        adata.write_h5ad(source := Path(folder) / "cells.h5ad")
        script, result = Path(__file__).with_name("programme_peers.py"), Path(folder) / "result.npz"
        command = [os.environ["SCIDENT_PEER_PYTHON"], "-W", "ignore", script, method, source, result]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return dict(np.load(result))


def peers():
    """The peers' factors are chosen by the truth, which favours them. One screen of each kind."""
    rows = {}
    for name in "spike-in", "5 programmes", "16 programmes":
        adata = SCREENS[name](0)
        fitted, _, perturbed = held_out.split(adata)
        frame = Frame.fit(adata, design(), indices=fitted)
        common = adata[:, np.sort(np.argsort(-adata.X.getnnz(axis=0), kind="stable")[:PEER_GENES])].copy()
        truth = common.varm["true_log2_fold_change"]
        common.obs["fitted"] = np.isin(np.arange(adata.n_obs), fitted)
        common.uns = {"n_factors": truth.shape[1] + SPARE_FACTORS}
        weights = frame.programmes.weights.reindex(common.var_names, fill_value=0.0).to_numpy()
        fits = {"scident's frame": {"weights": weights, "scores": frame.transform(adata)}}
        for method in "cNMF", "perturbvi":
            fits[method] = store.cached("programmes", f"{name}-{method}", partial(peer, method, common))
        for method, fit in fits.items():
            found, _, scores = against_truth(fit["weights"], truth)
            cells = fit["scores"][perturbed][:, found]
            scores["ARI"] = metrics.ari(
                cells / (cells.std(axis=0) + 1e-12), adata.obs["programme"].iloc[perturbed]
            )
            rows[f"{name} | {method}"] = {key: f"{value:.2f}" for key, value in scores.items()}
    store.report("programme-peers", pd.DataFrame(rows).T.rename_axis("screen | method"))


def apart():
    """Frames of two parts of a screen that share no cell, with their programmes matched."""

    def halves(adata, seed=0):
        first = np.random.default_rng(seed).random(adata.n_obs) < 0.5
        return adata, first, design()

    papalexi = planted.read("papalexi2021_sceptre")
    cases = {f"spike-in {seed}, halves": halves(SCREENS["spike-in"](seed)) for seed in range(N_SEEDS)}
    for replicate in sorted(papalexi.obs["replicate"].unique()):
        own = (papalexi.obs["replicate"] == replicate).to_numpy()
        cases[f"Papalexi, {replicate} against the others"] = papalexi, own, design(batch_key="replicate")
    cases["Ishikawa, halves"] = halves(planted.read("ishikawa2023_ipsc_timecourse"))
    rows = {}
    for name, (adata, first, own) in cases.items():
        frames = [Frame.fit(adata, own, indices=part) for part in (first, ~first)]
        shared = tl.compare_programmes(*frames).matches.query("status == 'shared'")
        rows[name] = {
            "programmes": " and ".join(str(frame.n_axes) for frame in frames),
            "shared": len(shared),
            "correlations of their weights": ", ".join(
                f"{r:.2f}" for r in sorted(shared["correlation"].abs())[::-1]
            ),
        }
    store.report("programmes-apart", pd.DataFrame(rows).T.rename_axis("parts"))


SECTIONS = {section.__name__: section for section in (recovery, few_controls, how_many, apart, peers)}

if __name__ == "__main__":
    for section in sys.argv[1:] or SECTIONS:
        SECTIONS[section]()
