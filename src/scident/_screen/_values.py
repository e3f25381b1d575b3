"""What setup reads from the matrix: its checked values, and their sizes or moments."""

from __future__ import annotations

import numpy as np
from anndata import AnnData
from scipy import sparse

from scident._counts import checked_counts, checked_values
from scident._features import are_proteins, gene_mask
from scident._labels import numeric_column
from scident._passes import of_blocks, shared
from scident._rows import Matrix, read_rows, row_slices

from ._design import Design
from ._sizes import response_free_weights


def checked_matrix(adata: AnnData, design: Design) -> Matrix:
    """Return the counts, or the continuous values, after looking at every entry."""
    if design.continuous:
        return checked_values(adata, design.layer)
    return checked_counts(adata, design.layer, allow_fractional=design.allow_fractional_counts)


def feature_moments(matrix: Matrix, columns: np.ndarray | None, rows: np.ndarray) -> list[list[float]]:
    """Return the means and standard deviations of the values that are not NaN; 1 for a constant feature."""
    sums = np.zeros((3, matrix.shape[1]))
    for run in row_slices((len(rows), matrix.shape[1])):
        values = read_rows(matrix, rows[run]).toarray().astype(float)
        sums += (~np.isnan(values)).sum(axis=0), np.nansum(values, axis=0), np.nansum(values**2, axis=0)
    mean, square = (sums[1:] / np.maximum(sums[0], 1))[:, slice(None) if columns is None else columns]
    variance = square - mean**2
    return [mean.tolist(), np.sqrt(np.where(variance > 1e-12 * square, variance, 1)).tolist()]


def size_weights(
    adata: AnnData, matrix: Matrix, columns: np.ndarray | None, roles: np.ndarray
) -> dict[str, list[float]]:
    """Return, by gene, its weight in a cell's size and its share of all sizes.

    ``roles`` marks the controls and the perturbed cells, in two columns. On average, a size is the total over
    the modelled ``columns``.
    """
    totals = _totals(matrix, roles)
    modelled = totals.sum() if columns is None else totals[:, columns].sum()
    genes = gene_mask(adata)
    weights = response_free_weights(*totals[:, genes], are_proteins=are_proteins(adata))
    total = totals[:, genes].sum(axis=0)
    if not modelled:
        raise ValueError("Every cell has a count of zero for every modelled gene. Select other genes.")
    table = np.c_[weights * modelled, weights * total] / (weights @ total)
    return dict(zip(adata.var_names[genes].astype(str), table.tolist(), strict=True))


@shared
def _totals(matrix: Matrix, roles: np.ndarray) -> np.ndarray:
    def totals(rows: np.ndarray, block: sparse.csr_matrix) -> np.ndarray:
        return roles[rows].T.astype(float) @ block

    return sum(of_blocks(totals, matrix, "Counting the genes"), np.zeros((2, matrix.shape[1])))


@shared
def weighted_totals(matrix: Matrix, weights: np.ndarray) -> np.ndarray:
    """Return each cell's counts, summed with a weight for each gene."""
    totals = np.zeros(matrix.shape[0])
    for rows, found in of_blocks(lambda rows, block: (rows, block @ weights), matrix, "Measuring depth"):
        totals[rows] = found
    return totals


def given_sizes(adata: AnnData, key: str, rows: np.ndarray, has_counts: np.ndarray) -> np.ndarray:
    """Return the size factors of these rows from a column of ``obs``."""
    sizes = numeric_column(adata, "size_factor_key", key, rows)[rows]
    if (bad := (sizes < 0) | ((sizes == 0) & has_counts)).any():
        first = np.flatnonzero(bad)[rows[bad].argmin()]
        raise ValueError(
            f"size_factor_key={key!r} has {sizes[first]:g} for cell {adata.obs_names[rows[first]]!r}. "
            "Size factors are positive and on the scale of counts, not of their logarithm."
        )
    return sizes
