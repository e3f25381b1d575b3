"""The score of ``seurat_v3`` (Stuart et al. 2019), in two passes. scanpy's own needs the counts in memory."""

from __future__ import annotations

import numpy as np
from scipy import sparse
from skmisc.loess import loess

from scident._passes import of_blocks
from scident._rows import Matrix
from scident._screen import arrays, loop

_SPAN = 0.3


def standardised_variances(counts: Matrix, batch: np.ndarray, genes: np.ndarray) -> np.ndarray:
    """Return batches by features: the variance of clipped counts, over that of ``genes`` with a like mean."""
    _, batch, sizes = np.unique(batch, return_inverse=True, return_counts=True)
    n = sizes[:, None]
    total, squares = _sums(counts, batch, np.full((len(n), counts.shape[1]), np.inf))
    mean = total / n
    variance, expected = (squares - n * mean**2) / np.maximum(n - 1, 1), np.ones_like(mean)
    for row, varies in enumerate((variance > 0) & genes):
        if varies.any():
            curve = loess(np.log10(mean[row, varies]), np.log10(variance[row, varies]), span=_SPAN, degree=2)
            curve.fit()
            expected[row, varies] = 10**curve.outputs.fitted_values
    total, squares = _sums(counts, batch, mean + np.sqrt(n * expected))
    return ((n * mean**2 + squares - 2 * total * mean) / (np.maximum(n - 1, 1) * expected))[n[:, 0] > 1]


def _sums(counts: Matrix, batch: np.ndarray, ceiling: np.ndarray) -> np.ndarray:
    """Return the sums of the counts under a ceiling, and of their squares, as batches by genes."""

    def sums(rows: np.ndarray, block: sparse.csr_matrix) -> np.ndarray:
        block.sum_duplicates()
        found = np.zeros((*ceiling.shape, 2))
        _add_clipped(*arrays(block), batch[rows], ceiling, found)
        return found

    return np.moveaxis(sum(of_blocks(sums, counts, "Selecting genes"), np.zeros(2)), -1, 0)


@loop
def _add_clipped(
    offsets: np.ndarray,
    genes: np.ndarray,
    values: np.ndarray,
    batch: np.ndarray,
    ceiling: np.ndarray,
    sums: np.ndarray,
) -> None:
    for row in range(len(batch)):
        k = batch[row]
        for entry in range(offsets[row], offsets[row + 1]):
            gene = genes[entry]
            value = ceiling[k, gene] if values[entry] > ceiling[k, gene] else values[entry]
            sums[k, gene, 0] += value
            sums[k, gene, 1] += value * value
