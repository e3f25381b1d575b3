"""Fits on 70% of a screen's cells, for models whose prior uses the labels."""

from functools import partial

import compare
import numpy as np
import store
from screens import SCREENS
from sklearn.model_selection import train_test_split

OPTIONS = {
    "fixed": {},
    "fixed, random start": {"linear_start": False},
    "mixture": {"salient_prior": "mixture"},
    "learned": {"salient_prior": "learned"},
    "standard": {"salient_prior": "standard"},
}


def split(adata):
    """Return the rows to fit on, the other 30%, and the perturbed cells among those."""
    labels = adata.obs["perturbation"]
    fitted, test = train_test_split(np.arange(adata.n_obs), test_size=0.3, random_state=0, stratify=labels)
    return fitted, test, test[labels.iloc[test] != "control"]


def fit(screen, adata, rows, test, **options):
    model = screen.model(adata, **options)
    model.train(indices=rows, accelerator="cpu", enable_progress_bar=False)
    arrays = store.latents(model) | {
        "elbo": model.get_elbo(indices=test, seed=0),
        "training": model.train_indices,
        "exact": (model.identifiability().axes["status"] == "exact").to_numpy(),
    }
    if model.frame is not None:
        arrays["linear"] = model.frame.transform(adata, size_factor_key=screen.size_factor_key)
    return arrays


def runs(key, adata, name, n_seeds, **options):
    """Return each seed's arrays. The peer sees no perturbation labels, and trains on every cell."""
    screen, (rows, test, _) = SCREENS[key], split(adata)
    if name in compare.PEERS:
        one, prefix = partial(compare.fit, screen, adata, name), name
    else:
        one, prefix = partial(fit, screen, adata, rows, test, **OPTIONS[name] | options), f"held out, {name}"
    return [store.cached(key, f"{prefix}-{seed}", partial(one, seed=seed)) for seed in range(n_seeds)]
