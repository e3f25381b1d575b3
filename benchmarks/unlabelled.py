"""Without target labels, do the perturbed cells fall into their programmes? Five unlike screens.

Usage: python benchmarks/unlabelled.py [--seeds N ...] [--models NAME ...]
"""

import argparse
from functools import partial

import compare
import numpy as np
import pandas as pd
import planted
import store
from screens import Screen, kang

from scident import datasets, metrics
from scident.model import Frame

# The defaults were developed on seeds under 100.
SEEDS = [100, 101, 102]
# ContrastiveVI's time grows with the genes.
N_GENES = 1000
MODELS = ["ContrastiveVI", "default", "mixture"]


def detected(adata):
    return adata[:, np.sort(np.argsort(-adata.X.getnnz(axis=0), kind="stable")[:N_GENES])].copy()


def five_strong(seed):
    """Blood, with five programmes of 60 genes that change fourfold."""
    return datasets.spike_in_screen(
        detected(kang()), n_programmes=5, genes_per_programme=60, log2_fold_change=2, seed=seed
    )


def twelve_small(seed):
    """Untreated blood, with twelve programmes of 15 genes that change sixfold."""
    options = {"genes_per_programme": 15, "log2_fold_change": np.log2(6), "targets_per_programme": 2}
    return datasets.spike_in_screen(detected(planted.blood()), n_programmes=12, seed=seed, **options)


def three_broad(seed):
    """Monocytes, with three programmes of 300 genes that change by a third."""
    cells = detected(planted.blood(True, "CD14 Mono"))
    return datasets.spike_in_screen(
        cells, n_programmes=3, genes_per_programme=300, log2_fold_change=np.log2(4 / 3), seed=seed
    )


def six_unequal(seed):
    """THP-1 cells on a panel, with six programmes that differ in their genes, strength and cells."""
    rng = np.random.default_rng(seed)
    adata = planted.inert()
    truth = np.zeros((6, adata.n_vars))
    for row, n_genes, size in zip(truth, [8, 12, 20, 30, 45, 60], [3, 2.5, 2, 1.5, 1.2, 1], strict=True):
        row[planted.pick(adata, rng, n_genes, 0.2, 50)] = rng.choice([-size, size], n_genes, p=[0.7, 0.3])
    shares = np.append(0.7 * rng.permutation([1, 1, 2, 2, 3, 3]) / 12, 0.3)
    code = rng.choice(7, adata.n_obs, p=shares)
    planted.plant(adata, rng, truth, code)
    adata.varm["true_log2_fold_change"] = truth.T
    adata.obs["perturbation"] = adata.obs["programme"] = np.array([*"ABCDEF", "control"])[code]
    return adata


def knock_outs(seed):
    """Papalexi's real responses: the interferon-gamma pathway, IRF1 and SMAD4. Only the fit has a seed."""
    adata = planted.read("papalexi2021_sceptre")
    classes = adata.obs["perturbation"].astype(str).map(planted.RESPONSE_CLASSES)
    adata = adata[classes.notna()].copy()
    adata.obs["programme"] = classes.dropna()
    return adata


SCREENS = {make.__name__: make for make in (five_strong, twelve_small, three_broad, six_unequal, knock_outs)}


def blinded(key, seed):
    """Return a screen with its targets' labels hidden, and the key of its depth."""
    adata = SCREENS[key](seed)
    adata.obs["perturbation"] = np.where(adata.obs["perturbation"] == "control", "control", "perturbed")
    # On a panel, the depth is that of the whole transcriptome. ContrastiveVI learns each cell's own.
    return adata, "total_counts" if "total_counts" in adata.obs else None


def states(key, seed):
    """Count the states, and their sure genes against the true programme that each is most like."""
    adata, depth = blinded(key, seed)
    found = Frame.fit(adata, planted.design(size_factor_key=depth), use_labels=False).programmes
    weights = found.weights.to_numpy()
    truth = adata[:, found.weights.index].varm["true_log2_fold_change"]
    nearest = truth[:, metrics.correlations(weights, truth).argmax(axis=1)]
    is_right = (weights * nearest > 0)[found.probabilities.to_numpy() >= 0.9]
    return {
        "true": truth.shape[1],
        "found": weights.shape[1],
        "sure genes": len(is_right),
        "false": (~is_right).sum(),
    }


def stimulated():
    """Return the share of each cell type's stimulated cells that are in a state. Nearly all respond."""
    adata, rows = kang(), {}
    for name, cells in adata.obs.groupby("cell_type", observed=True).indices.items():
        n_cells = Frame.fit(adata[cells].copy(), planted.design(), use_labels=False).n_cells
        rows[name] = {"states": len(n_cells) - 1, "share": f"{1 - n_cells['no state'] / n_cells.sum():.2f}"}
    return pd.DataFrame(rows).T.rename_axis("cell type")


def scores(key, name, seed):
    adata, depth = blinded(key, seed)
    treated = (adata.obs["perturbation"] != "control").to_numpy()
    screen = Screen(SCREENS[key], size_factor_key=depth)
    fit = partial(compare.fit, screen, adata, name, seed)
    salient = store.cached(f"unlabelled/{key}", f"{name}-{seed}", fit)["salient"]
    cells = salient[treated], adata.obs["programme"][treated]
    return {"ARI": metrics.ari(*cells), "accuracy": metrics.label_leakage(*cells)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, nargs="+", default=SEEDS)
    parser.add_argument("--models", nargs="+", choices=compare.MODELS, default=MODELS)
    arguments = parser.parse_args()
    store.report("stimulated", stimulated())
    counts = {(key, seed): states(key, seed) for key in list(SCREENS)[:-1] for seed in arguments.seeds}
    store.report("states", pd.DataFrame(counts).T)
    rows = {key.replace("_", " "): {} for key in SCREENS}
    for key, row in zip(SCREENS, rows.values(), strict=True):
        for name in arguments.models:
            runs = pd.DataFrame([scores(key, name, seed) for seed in arguments.seeds])
            row[name] = "; ".join(runs.apply(store.mean_and_spread, digits=2))
    store.report("unlabelled", pd.DataFrame(rows).T.rename_axis("ARI; accuracy"))
