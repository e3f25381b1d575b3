"""Reading the arguments that analyses share. A model is known by its design, so torch need not be loaded."""

from __future__ import annotations

from typing import TYPE_CHECKING, TypeAlias, TypeGuard

import numpy as np
import pandas as pd
from anndata import AnnData

from scident._effects import Engine
from scident._labels import Labels
from scident._screen import Design, FittedDesign, Screen, control_labels
from scident._selection import Cells

if TYPE_CHECKING:
    from scident.model import MOCOcVAE

# A whole run passes its one engine, so that the counts are checked once and each test is made once.
DesignOrModel: TypeAlias = "Design | MOCOcVAE | Engine"


def is_model(value: object) -> TypeGuard[MOCOcVAE]:
    """Say whether this is a model of a screen with controls."""
    design = getattr(value, "design", None)
    return hasattr(value, "module") and isinstance(design, FittedDesign) and bool(design.control)


def design_of(model: object) -> FittedDesign:
    """Return the design of a model, for an analysis that reads its weights."""
    if not is_model(model):
        raise TypeError(f"model is a {type(model).__name__}. Pass the trained MOCOcVAE of this screen.")
    return model.design


def given_design(model: DesignOrModel) -> Design:
    """Return a design as it is, or a model's."""
    if isinstance(model, Design):
        return model
    if not isinstance(model, Engine) and not is_model(model):
        raise TypeError(f"model is a {type(model).__name__}. Pass a scident.Design, or a MOCOcVAE.")
    return model.design


def engine_of(adata: AnnData, model: DesignOrModel, indices: Cells = None) -> Engine:
    """Bind a design, or a model's, to the cells."""
    return model if isinstance(model, Engine) else Engine(Screen(adata, given_design(model), indices))


def read_roles(
    adata: AnnData, model: object, perturbation_key: str | None, control: Labels | None
) -> tuple[str, pd.Categorical, np.ndarray]:
    """Return the perturbation column's name, its labels, and which cells are controls."""
    if is_model(model):
        if perturbation_key is not None or control is not None:
            raise ValueError("A model knows its perturbation_key and control. Leave them out.")
        labels = model.design.read_labels(adata)
        return model.design.perturbation_key, labels, labels.isin(model.design.control)
    if perturbation_key is None or control is None:
        raise ValueError("Embeddings do not say which cells are controls. Pass perturbation_key and control.")
    labels, controls = control_labels(adata, perturbation_key, control)
    return perturbation_key, labels, labels.isin(controls)
