"""Reading the arguments that analyses share. A model is known by its design, so torch need not be loaded."""

from __future__ import annotations

from typing import TYPE_CHECKING, TypeAlias, TypeGuard

import numpy as np
import pandas as pd
from anndata import AnnData

from scident._effects import Engine
from scident._labels import Labels
from scident._screen import Design, FittedDesign, Layout, Plan, Screen, control_labels
from scident._selection import Cells

if TYPE_CHECKING:
    from scident.model import MOCOcVAE

# An engine is what ``prepare`` returns. With it, the counts are read once and each test is made once.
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


def prepare(adata: AnnData, model: DesignOrModel, *, indices: Cells = None) -> Engine:
    """Read a screen once, for several analyses to share. That halves the time of hits and genes together.

    Pass the result in place of the design to :func:`hits`, :func:`genes`, :func:`guides`, :func:`responders`
    and the other tests. If the cells, the genes, the counts or a column of the design have changed since, the
    tests refuse it, so prepare the screen again.

    Parameters
    ----------
    adata, model, indices
        As in :func:`hits`.

    Examples
    --------
    >>> import scident
    >>> adata = scident.datasets.demo_screen(n_cells=1000)
    >>> screen = prepare(adata, scident.Design(perturbation_key="perturbation", control="control"))
    >>> scident.tl.hits(adata, screen).loc["P1T1", "status"]
    'hit'
    """
    return Engine(Screen(adata, given_design(model), indices))


def plan(adata: AnnData, model: DesignOrModel, *, indices: Cells = None) -> Plan:
    """Return every choice that the tests make for these cells. The arguments are those of :func:`hits`.

    Examples
    --------
    >>> import scident
    >>> adata = scident.datasets.demo_screen(n_cells=1000)
    >>> plan(adata, scident.Design(perturbation_key="perturbation", control="control")).unit
    'cell'
    """
    return engine_of(adata, model, indices).plan


def engine_of(adata: AnnData, model: DesignOrModel, indices: Cells = None) -> Engine:
    """Bind a design, or a model's, to the cells."""
    if is_model(model) and indices is None and (held := model._reading(adata).engine) is not None:
        return held
    if not isinstance(model, Engine):
        return prepare(adata, model, indices=indices)
    if indices is not None:
        raise ValueError("A prepared screen keeps its cells. Pass indices to scident.tl.prepare.")
    model.screen.require_made_from(adata)
    return model


def layout_of(adata: AnnData, model: DesignOrModel, indices: Cells = None) -> Layout:
    """Do the same without reading the counts."""
    if isinstance(model, Engine):
        return engine_of(adata, model, indices).screen
    return Layout(adata, given_design(model), indices)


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
