"""Reading the arguments that analyses share."""

from __future__ import annotations

import numpy as np
import pandas as pd
from anndata import AnnData
from numpy.typing import ArrayLike

from scident._checks import Labels, closest, control_labels
from scident.model import Design, MOCOcVAE


def design_of(model: object) -> Design:
    """Return a model's setup, or say what should have been passed."""
    if not isinstance(model, MOCOcVAE):
        raise TypeError(f"model is a {type(model).__name__}. Pass the MOCOcVAE of this screen.")
    return model.design


def read_roles(
    adata: AnnData, model: object, perturbation_key: str | None, control: Labels | None
) -> tuple[str, pd.Categorical, np.ndarray]:
    """Return the perturbation column's name, its labels, and which cells are controls."""
    if isinstance(model, MOCOcVAE):
        if perturbation_key is not None or control is not None:
            raise ValueError("A model knows its perturbation_key and control. Leave them out.")
        labels = model.design.read_labels(adata)
        return model.design.perturbation_key, labels, labels.isin(model.design.control)
    if perturbation_key is None or control is None:
        raise ValueError("Embeddings do not say which cells are controls. Pass perturbation_key and control.")
    labels, controls = control_labels(adata, perturbation_key, control)
    return perturbation_key, labels, labels.isin(controls)


def embedding(adata: AnnData, values: ArrayLike | str) -> np.ndarray:
    """Return an array, or an ``obsm`` entry, with one row for each cell."""
    if isinstance(values, str):
        if values not in adata.obsm:
            raise ValueError(f"{values!r} is not in adata.obsm, which has: {closest(values, adata.obsm)}.")
        values = adata.obsm[values]
    if isinstance(values, pd.DataFrame) and not (
        values.index.equals(adata.obs_names) or isinstance(values.index, pd.RangeIndex)
    ):
        raise ValueError("An embedding's index differs from adata.obs_names. Reindex it first.")
    array = np.asarray(values, float)
    if array.ndim != 2 or len(array) != adata.n_obs:
        raise ValueError(
            f"An embedding has shape {array.shape}. Pass cells by axes, for {adata.n_obs} cells."
        )
    return array
