"""MultiGroupVAE on three simulated groups, and on Kang's two conditions. Scored on cells that no fit saw.

Usage: python benchmarks/groups.py
"""

from functools import partial

import numpy as np
import pandas as pd
import screens
import store

from scident import datasets, metrics
from scident.model import MultiGroupVAE

SEEDS = range(5)


def fit(adata, rows, setup, **options):
    MultiGroupVAE.setup_anndata(adata, **setup)
    model = MultiGroupVAE(adata, **options)
    model.train(indices=rows, accelerator="cpu", enable_progress_bar=False)
    return {block: model.get_latent_representation(representation_kind=block) for block in model.blocks}


def runs(name, adata, setup, **options):
    """Return the held-out 30% of the cells, and each seed's blocks for them."""
    test = np.random.default_rng(0).random(adata.n_obs) < 0.3
    fits = [
        store.cached("groups", f"{name}-{seed}", partial(fit, adata, ~test, setup, seed=seed, **options))
        for seed in SEEDS
    ]
    return adata[test], [(run["shared"][test], run["private"][test]) for run in fits]


def simulated():
    setup = {"group_key": "group", "size_factor_key": "size_factor"}
    cells, fits = runs("simulated", datasets.simulate_groups(), setup, n_shared_latent=5, n_private_latent=3)
    rows = {}
    for g, name in enumerate(cells.obs["group"].cat.categories):
        own = (cells.obs["group"] == name).to_numpy()
        scores = [
            {
                f"{found} to true {true}": metrics.linear_mcc(values, cells.obsm[f"true_{true}"][own])
                for found, values in (("shared", shared[own]), ("private", private[own, 3 * g : 3 * g + 3]))
                for true in ("shared", "private")
            }
            for shared, private in fits
        ]
        rows[name] = pd.DataFrame(scores).apply(store.mean_and_spread)
    store.report("groups-simulated", pd.DataFrame(rows).T.rename_axis("linear MCC"))


def kang():
    cells, fits = runs("kang", screens.kang(), {"group_key": "perturbation"})
    row = {
        f"{name} in shared": store.mean_and_spread(
            [metrics.label_leakage(z, cells.obs[key]) for z, _ in fits]
        )
        for name, key in (("cell type", "cell_type"), ("treatment", "perturbation"))
    }
    store.report("groups-kang", pd.DataFrame([row], ["MultiGroupVAE"]).rename_axis("Kang"))


if __name__ == "__main__":
    simulated()
    kang()
