"""Short ways to get a model and its latents."""

import warnings
from pathlib import Path

import numpy as np

from scident.model import MOCOcVAE

ROOT = Path(__file__).resolve().parents[1]
SHARED = ROOT.parent / "shared" / "data"


def set_up(adata, **arguments):
    MOCOcVAE.setup_anndata(adata, **{"perturbation_key": "perturbation", "control": "control", **arguments})


def train(model, **arguments):
    """Train on the CPU, without the warnings that a short run earns."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "There is no salient signal|The .* constraint is not met")
        model.train(enable_progress_bar=False, accelerator="cpu", **arguments)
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
