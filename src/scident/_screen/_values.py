"""What setup reads from the matrix: its checked values, and their sizes or moments."""

from __future__ import annotations

import numpy as np
from anndata import AnnData

from scident._counts import checked_counts, checked_values
from scident._labels import numeric_column
from scident._rows import Matrix, row_blocks

from ._design import Design


def checked_matrix(adata: AnnData, design: Design) -> Matrix:
    """Return the counts, or the continuous values, after looking at every entry."""
    if design.continuous:
        return checked_values(adata, design.layer)
    return checked_counts(adata, design.layer, allow_fractional=design.allow_fractional_counts)


def feature_moments(matrix: Matrix, columns: np.ndarray | None) -> list[list[float]]:
    """Return the means and standard deviations of the values that are not NaN; 1 for a constant feature."""
    sums = np.zeros((3, matrix.shape[1]))
    for _, block in row_blocks(matrix):
        values = block.toarray().astype(float)
        sums += (~np.isnan(values)).sum(axis=0), np.nansum(values, axis=0), np.nansum(values**2, axis=0)
    mean, square = (sums[1:] / np.maximum(sums[0], 1))[:, slice(None) if columns is None else columns]
    variance = square - mean**2
    return [mean.tolist(), np.sqrt(np.where(variance > 1e-12 * square, variance, 1)).tolist()]


def cell_sizes(adata: AnnData, matrix: Matrix, columns: np.ndarray | None, key: str | None) -> np.ndarray:
    """Return the size factors: the given column, else each cell's total over the model's genes."""
    kept = np.ones(matrix.shape[1]) if columns is None else np.bincount(columns, minlength=matrix.shape[1])
    totals = np.concatenate([block @ kept.astype(float) for _, block in row_blocks(matrix)])
    if key is None:
        return totals
    sizes = numeric_column(adata, "size_factor_key", key)
    if (bad := (sizes < 0) | ((sizes == 0) & (totals > 0))).any():
        raise ValueError(
            f"size_factor_key={key!r} has {sizes[bad][0]:g} for cell {adata.obs_names[bad.argmax()]!r}. "
            "Size factors are positive and on the scale of counts, not of their logarithm."
        )
    return sizes
