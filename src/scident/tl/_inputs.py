"""Reading the arguments that analyses share."""

from __future__ import annotations

import numpy as np
import pandas as pd
from anndata import AnnData

from scident._checks import Labels, control_labels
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
