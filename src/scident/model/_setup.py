"""Checking that a screen can be trained on, and telling the user what it lacks."""

from __future__ import annotations

import logging
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from scident._arguments import listing
from scident._labels import clean_labels, obs_column
from scident._screen import CellTable, Design, FittedDesign, Layout, labelled_rows, warn_if_confounded
from scident._selection import Cells
from scident.train import MIN_GROUP

logger = logging.getLogger(__name__)

# Every step takes a batch of each group, and MGDA compares all pairs of them.
_MAX_GROUPS = 50


def fit_design(adata: AnnData, design: Design, genes: list[str] | None = None) -> FittedDesign:
    """Check a screen with controls, and learn its genes, labels and levels."""
    layout = Layout(adata, design)
    _require_groups(layout.labels[layout.rows], design.control, f"adata.obs[{design.perturbation_key!r}]")
    fitted = FittedDesign.learn(adata, design, genes)
    _count_unlabelled(adata, fitted)
    warn_if_confounded(design, layout.not_estimable())
    return fitted


def fit_groups(adata: AnnData, design: Design) -> FittedDesign:
    """Do the same for groups, none of which is a control."""
    labels = clean_labels(obs_column(adata, "group_key", design.perturbation_key))
    _require_groups(labels.dropna(), [], f"adata.obs[{design.perturbation_key!r}]")
    fitted = FittedDesign.learn(adata, design)
    alone = pd.Index([])
    for key in design.factor_keys:
        shared = pd.Series(labels).groupby(clean_labels(adata.obs[key]).codes).transform("nunique") > 1
        alone = alone.union(labels.categories.difference(labels[shared.to_numpy()].dropna()))
    _count_unlabelled(adata, fitted)
    warn_if_confounded(design, alone)
    return fitted


def label_table(adata: AnnData, design: Design) -> dict[str, Any]:
    """Return, as plain data, each label's ``n_cells`` and ``status``."""
    layout = Layout(adata, design)
    controls = layout.labels[layout.rows[layout.control]].remove_unused_categories().value_counts()
    table = pd.DataFrame({"n_cells": controls, "status": "control"}).rename(index=str)
    return pd.concat([table, layout.target_table()[table.columns]]).sort_index().to_dict()


def training_cells(adata: AnnData, design: FittedDesign, indices: Cells) -> tuple[CellTable, np.ndarray]:
    """Read the chosen cells that have a label, to fit on, and return them with their shuffled rows."""
    labels = design.read_labels(adata)
    rows = labelled_rows(adata, labels, indices)
    cells = design.read(adata, rows)
    if len(new := labels[rows][cells.labels[rows] < 0].unique()):
        raise ValueError(f"The labels {listing(new)} were not there at setup. Set up a new model for them.")
    known = labels[rows].set_categories(list(design.labels))
    _require_groups(known, design.control, "The selection of cells")
    return cells, cells.shuffled(rows)


def _count_unlabelled(adata: AnnData, design: FittedDesign) -> None:
    if n_unlabelled := adata.n_obs - sum(design.labels.values()):
        logger.warning(
            "%d of %d cells have no label in %r. They are left out of training, and still embedded.",
            n_unlabelled,
            adata.n_obs,
            design.perturbation_key,
        )


def _require_groups(labels: pd.Categorical, controls: list[str], where: str) -> None:
    """Refuse groups with too few cells to train and validate on."""
    if not controls:
        counts = labels.value_counts()
        if not 2 <= len(counts) <= _MAX_GROUPS:
            raise ValueError(f"{where} gives {len(counts)} groups. Name a column with 2 to {_MAX_GROUPS}.")
        if len(small := counts.index[counts < MIN_GROUP]):
            raise ValueError(
                f"{where} gives under {MIN_GROUP} cells of {listing(small)}. Merge or drop them."
            )
        return
    is_control = labels.isin(controls)
    n_control = int(is_control.sum())
    n_perturbed = int((~is_control).sum())
    if min(n_control, n_perturbed) < MIN_GROUP:
        raise ValueError(
            f"{where} gives {n_control} control and {n_perturbed} perturbed cells; each group needs "
            f"{MIN_GROUP} or more. Check the labels named in control."
        )
