"""Short ways to get a model and its latents."""

import warnings
from dataclasses import fields, is_dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from anndata import AnnData

from scident import Design
from scident.model import MOCOcVAE

ROOT = Path(__file__).resolve().parents[1]
SHARED = ROOT.parent / "shared" / "data"
SHORT_RUN = "There is no salient signal|The .* constraint is not met|The perturbations differ in more"
DESIGN = partial(Design, perturbation_key="perturbation", control="control")


def set_up(adata, **arguments):
    MOCOcVAE.setup_anndata(adata, **{"perturbation_key": "perturbation", "control": "control", **arguments})


def train(model, **arguments):
    """Train, by default on the CPU, without the warnings that a short run earns."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", SHORT_RUN)
        model.train(enable_progress_bar=False, **{"accelerator": "cpu", **arguments})
    return model


def quick_model(adata, *, max_steps=10, setup=None, training=None, **options):
    set_up(adata, **(setup or {}))
    small = {"n_background_latent": 4, "n_salient_latent": 3, "n_hidden": 32, "seed": 0}
    return train(MOCOcVAE(adata, **(small | options)), max_steps=max_steps, **(training or {}))


def latents(model, *args, **kwargs):
    blocks = ("background", "salient")
    return np.hstack(
        [model.get_latent_representation(*args, representation_kind=b, **kwargs) for b in blocks]
    )


def untrained(adata, **setup):
    set_up(adata, **setup)
    return MOCOcVAE(adata, n_background_latent=2, n_salient_latent=2, n_hidden=8)


def poisson_screen(labels, log_fold=0.0, n_genes=40, seed=0, **obs):
    """Independent genes with a mean of 5 counts, times exp(log_fold), which is cells by genes."""
    shape = len(labels), n_genes
    counts = np.random.default_rng(seed).poisson(5 * np.exp(np.broadcast_to(log_fold, shape)))
    obs = pd.DataFrame({"perturbation": labels, "size": 1.0, **obs}).rename(index=lambda i: f"cell{i}")
    return AnnData(counts.astype(np.float32), obs, pd.DataFrame(index=[f"gene{j}" for j in range(n_genes)]))


def assert_same(found, expected, name="results"):
    """Compare two results exactly, but for their cells, their model and the record of their run."""
    if isinstance(expected, pd.Series):
        assert found.name == expected.name, name
        assert_same(found.to_frame(), expected.to_frame(), name)
    elif isinstance(expected, pd.DataFrame):
        missing = dict.fromkeys(expected.select_dtypes(object), np.nan)  # None and NaN are both missing
        with pd.option_context("future.no_silent_downcasting", True):
            pd.testing.assert_frame_equal(
                *(x.fillna(missing) for x in (found, expected)), check_exact=True, obj=name
            )
        assert found.attrs == expected.attrs, name
    elif is_dataclass(expected):
        assert type(found) is type(expected), name
        for field in fields(expected):
            if field.name not in ("adata", "model", "record", "pseudobulk"):
                assert_same(getattr(found, field.name), getattr(expected, field.name), f"{name}.{field.name}")
    else:
        assert found == expected, name
