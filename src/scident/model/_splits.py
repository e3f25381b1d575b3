"""A model's record of the cells that it trained on, and where those cells are now."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING, Any

import numpy as np
from anndata import AnnData

from scident._screen import CellTable
from scident._selection import Cells

from . import _format_1
from ._identity import TRAINING, Identities
from ._outputs import select_cells

if TYPE_CHECKING:
    from ._base import ScreenModel

logger = logging.getLogger(__name__)


def with_split(
    model: ScreenModel, cells: CellTable, training: np.ndarray, validation: np.ndarray
) -> list[dict[str, Any]]:
    """Return the model's splits followed by this one, without those that it repeats."""
    is_query = model.design.reference_width is not None
    split = Identities.of(model.adata, model.design, cells).record(training, validation) | {"query": is_query}
    earlier = [old for old in model.splits_ if not _same(old, split)]
    if earlier and not is_query and (n_seen := trained_on(model, model.adata, cells)[validation].sum()):
        logger.warning(
            "The model has already trained on %d of the %d cells that are now held out, so its validation "
            "scores are too good. Train a new model for these cells.",
            n_seen,
            len(validation),
        )
    return [*earlier, split]


def was_trained_on(model: ScreenModel, adata: AnnData | None, indices: Cells) -> np.ndarray:
    """Mark the chosen cells that the encoders were fitted to."""
    cells, rows = select_cells(model, adata, indices, labelled=False)
    return trained_on(model, model._data(adata), cells)[rows]


def positions(model: ScreenModel, role: int, recorded: np.ndarray | None) -> np.ndarray | None:
    """Return where the cells that had a role in the last split are in ``model.adata``, if there is one."""
    if recorded is None or model.adata is None:
        return recorded
    cells, _ = select_cells(model, None, None, labelled=False)
    split = model.splits_[-1]
    if _format_1.is_its_split(split):
        _format_1.require_same_order(split, model.adata, model.design, cells)
        return recorded
    return np.flatnonzero(Identities.of(model.adata, model.design, cells).roles(split) == role)


def _same(first: dict[str, Any], second: dict[str, Any]) -> bool:
    return first.keys() == second.keys() and all(np.array_equal(first[key], second[key]) for key in first)


def trained_on(model: ScreenModel, adata: AnnData, cells: CellTable) -> np.ndarray:
    """Mark all cells that the encoders were fitted to."""
    identities = Identities.of(adata, model.design, cells)
    trained = np.zeros(adata.n_obs, bool)
    for split in model.splits_:
        if _format_1.is_its_split(split):
            trained |= _format_1.trained_on(split, adata, model.design, cells)
        elif not split["query"]:  # a query's training moves no encoder
            trained |= identities.roles(split) == TRAINING
    return trained
