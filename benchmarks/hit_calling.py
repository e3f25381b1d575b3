"""Are hits called at the stated error rate, and are weak ones found?

Usage: python benchmarks/hit_calling.py [SECTION ...]
"""

import sys

import numpy as np
import pandas as pd
import scanpy as sc
import screens
import store
from scipy import stats
from screens import SCREENS
from sklearn.metrics import pairwise_distances

from scident import tl

FDR = 0.05
PAPALEXI = {"batch_key": "replicate", "guide_key": "guide"}
STRONG = ["STAT1", "JAK2", "IFNGR1", "IFNGR2", "SMAD4", "IRF1"]


def hits(key, adata, **setup):
    """The test reads no weights, so a model that is set up gives what a trained one would."""
    return tl.hits(adata, SCREENS[key].model(adata, setup), fdr=FDR)


def splits():
    """Real controls, of which a quarter stay controls and the rest are dealt to 200 targets."""
    rows = {}
    for key, adata, setup in [
        ("norman-23", screens.norman_23_whole(), {"batch_key": "gemgroup"}),
        ("kang", screens.kang(), {}),
    ]:
        adata = adata[adata.obs["perturbation"] == "control"].copy()
        number = np.arange(adata.n_obs)
        labels = np.where(number % 4 == 0, "control", (number // 4 % 200).astype(str))
        tables, genes = [], []
        for seed in range(20):
            adata.obs["perturbation"] = np.random.default_rng(seed).permutation(labels)
            tables.append(hits(key, adata, **setup))
            table = tl.genes(adata, SCREENS[key].model(adata, setup), key_added=None)
            genes.append((table["qvalue"] <= FDR).groupby(table["perturbation"], observed=True).any().mean())
        pooled = pd.concat(tables)
        rows[key] = {
            "cells per target": f"{pooled['n_cells'].mean():.0f}",
            "p under 0.05": f"{(pooled['pvalue'] < 0.05).mean():.1%}",
            "p under 0.005": f"{(pooled['pvalue'] < 0.005).mean():.2%}",
            "splits with a hit, of 20": sum((table["status"] == "hit").any() for table in tables),
            "targets with a gene at FDR 0.05": f"{np.mean(genes):.1%}",
        }
    store.report("null-splits", pd.DataFrame(rows).T.rename_axis("controls of"))


def papalexi():
    """The hits and their clusters; then each non-targeting guide, relabelled as a target."""
    adata = screens.papalexi()
    model = SCREENS["papalexi"].model(adata, PAPALEXI, seed=0)
    model.train(accelerator="cpu", enable_progress_bar=False)
    table = tl.hits(adata, model, fdr=FDR)
    clusters, found = tl.programmes(adata, model, hits=table).clusters, table.index[table["status"] == "hit"]
    labels, guides = adata.obs["perturbation"].astype(str), adata.obs["guide"].astype(str)
    alone = []
    for guide in guides[labels == "control"].unique():
        adata.obs["perturbation"] = labels.mask(guides == guide, guide)
        alone.append(hits("papalexi", adata, **PAPALEXI).loc[guide])
    alone = pd.DataFrame(alone)
    rows = {
        "hits": f"{len(found)} of {len(table)}: {', '.join(found)}",
        "strong targets among them": f"{found.isin(STRONG).sum()} of {len(STRONG)}",
        "clusters": "; ".join(" ".join(part.index) for _, part in clusters.groupby(clusters)),
        "non-targeting guides that are hits": f"{(alone['status'] == 'hit').sum()} of {len(alone)}",
        "their smallest p-value": f"{alone['pvalue'].min():.2g}",
    }
    store.report("papalexi-hits", pd.Series(rows, name="result").rename_axis("Papalexi").to_frame())


def energy_test(adata, rng, n_permutations=999):
    """Return each target's permutation p-value for its energy distance from the controls, on 50 PCs."""
    scaled = sc.pp.log1p(sc.pp.normalize_total(adata, copy=True), copy=True)
    sc.pp.pca(scaled, n_comps=50)
    labels, pvalues = adata.obs["perturbation"].to_numpy(), {}
    for label in sorted(set(labels) - {"control"}):
        own, controls = (scaled.obsm["X_pca"][labels == name] for name in (label, "control"))
        n, m, distances = len(own), len(controls), pairwise_distances(np.r_[own, controls])
        totals = distances.sum(axis=1, dtype=float)
        groups = [
            np.arange(n),
            *(np.sort(rng.choice(n + m, n, replace=False)) for _ in range(n_permutations)),
        ]
        within = np.array([distances[np.ix_(group, group)].sum(dtype=float) for group in groups])
        across = totals[groups].sum(axis=1) - within
        energy = 2 * across / (n * m) - within / n**2 - (totals.sum() - 2 * across - within) / m**2
        pvalues[label] = np.mean(energy >= energy[0])
    return pd.Series(pvalues)


def weak():
    """Twenty spike-in screens with a third of the usual effect: 24 real targets and 24 that do nothing."""
    rows = {"scident": [], "energy distance": []}
    for seed in range(20):
        adata = screens.spike_in(seed, log2_fold_change=0.5, n_null_targets=24)
        table = hits("spike-in", adata).sort_index()

        def energy(adata=adata, seed=seed):
            return {"pvalue": energy_test(adata, np.random.default_rng(seed))}

        peer = stats.false_discovery_control(store.cached("weak", f"energy-{seed}", energy)["pvalue"])
        null = table.index.str.startswith("null")
        for name, called in ("scident", table["status"] == "hit"), ("energy distance", peer <= FDR):
            rows[name].append([(called & ~null).sum(), (called & null).sum() / max(called.sum(), 1)])
    table = {
        name: {
            "true hits, of 24": store.mean_and_spread(np.array(runs)[:, 0], 1),
            "realised FDR": f"{np.mean(runs, axis=0)[1]:.3f}",
            "its standard error": f"{stats.sem(runs)[1]:.3f}",
        }
        for name, runs in rows.items()
    }
    store.report("weak", pd.DataFrame(table).T.rename_axis("test"))


SECTIONS = {section.__name__: section for section in (splits, papalexi, weak)}

if __name__ == "__main__":
    for section in sys.argv[1:] or SECTIONS:
        SECTIONS[section]()
