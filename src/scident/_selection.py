"""The one way to select cells, and to give values for them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import pandas as pd
from anndata import AnnData
from numpy.typing import ArrayLike

from scident._arguments import closest, listing

Cells: TypeAlias = (
    Sequence[int] | Sequence[bool] | Sequence[str] | np.ndarray | pd.Series | pd.Index | slice | None
)


def cell_positions(names: pd.Index, indices: Cells) -> np.ndarray:
    """Turn positions, a boolean mask, cell names or a slice into positions, in the order asked.

    >>> cell_positions(pd.Index(["a", "b", "c"]), ["c", "a"])
    array([2, 0])
    """
    everything = np.arange(len(names))
    if indices is None:
        return everything
    positions = everything[indices] if isinstance(indices, slice) else _resolve(names, indices)
    if not len(positions):
        raise ValueError("indices selects no cell. Pass None for all cells.")
    return positions


def _resolve(names: pd.Index, indices: Cells) -> np.ndarray:
    values = np.atleast_1d(np.asarray(indices, dtype=None if hasattr(indices, "dtype") else object))
    if values.ndim != 1:
        raise ValueError(f"indices has shape {values.shape}; pass one dimension.")
    kind = pd.api.types.infer_dtype(values, skipna=False)
    if not len(values):
        return np.zeros(0, int)
    if kind == "boolean":
        if len(values) != len(names):
            raise ValueError(f"indices is a mask of {len(values)} values for {len(names)} cells.")
        if isinstance(indices, pd.Series) and not _in_order(indices.index, names):
            raise ValueError("indices is a mask whose index differs from adata.obs_names. Reindex it first.")
        return np.flatnonzero(values.astype(bool))
    if kind == "integer":
        return _from_integers(values.astype(np.int64), len(names))
    if kind == "string":
        return _from_names(pd.Index(values), names)
    raise ValueError(
        f"indices holds {kind} values. Pass positions, a boolean mask or cell names, with no gaps."
    )


def _in_order(index: pd.Index, names: pd.Index) -> bool:
    return index.equals(names) or index.equals(pd.RangeIndex(len(names)))


def _from_integers(positions: np.ndarray, n_cells: int) -> np.ndarray:
    outside = (positions < -n_cells) | (positions >= n_cells)
    if outside.any():
        raise ValueError(f"indices has position {positions[outside][0]}, but there are {n_cells} cells.")
    if len(positions) == n_cells > 2 and np.isin(positions, (0, 1)).all():
        raise ValueError("indices is a 0 or 1 for every cell, which is ambiguous. Pass a mask as booleans.")
    return positions % n_cells


def _from_names(wanted: pd.Index, names: pd.Index) -> np.ndarray:
    if len(unknown := wanted.difference(names)):
        raise ValueError(f"indices names cells that are not in adata.obs_names: {listing(unknown)}.")
    single = ~names.duplicated(keep=False)
    if len(repeated := wanted.intersection(names[~single])):
        raise ValueError(
            f"indices is ambiguous: several cells are named {listing(repeated)}. Pass positions."
        )
    return np.flatnonzero(single)[names[single].get_indexer(wanted)]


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
