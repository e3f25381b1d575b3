"""Loops over rows of CSR that SciPy lacks, or that it takes several copies for."""

from __future__ import annotations

import numba
import numpy as np
from scipy import sparse

# Indices are made unsigned, which spares a test for a negative one at every entry.
loop = numba.njit(cache=True, nogil=True, error_model="numpy", fastmath={"contract"})


def arrays(block: sparse.csr_matrix) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the offsets, genes and values, in the types that the loops are compiled for."""
    return (
        block.indptr.astype(np.uint64),
        block.indices.astype(np.int32, copy=False).view(np.uint32),
        block.data,
    )


def column_moments(block: sparse.csr_matrix, weight: np.ndarray | None = None) -> np.ndarray:
    """Return three rows: each column's entries, and its sums of ``weight * x`` and of the square of that."""
    weight = np.ones(block.shape[0]) if weight is None else weight
    sums = np.zeros((block.shape[1], 3))
    _add_moments(*arrays(block), weight, sums)
    return sums.T


@loop
def _add_moments(
    offsets: np.ndarray, genes: np.ndarray, values: np.ndarray, weight: np.ndarray, sums: np.ndarray
) -> None:
    for row in range(len(weight)):
        w = weight[row]
        for entry in range(offsets[row], offsets[row + 1]):
            gene = genes[entry]
            x = w * values[entry]
            sums[gene, 0] += 1
            sums[gene, 1] += x
            sums[gene, 2] += x * x


def row_sums(block: sparse.csr_matrix, weights: np.ndarray) -> np.ndarray:
    """Return each row's sum with a weight for each column, leaving out NaN."""
    sums = np.empty(block.shape[0])
    _row_sums(*arrays(block), weights, sums)
    return sums


# Fingerprints are made of these sums, so every machine must round them alike.
@numba.njit(cache=True, nogil=True)
def _row_sums(
    offsets: np.ndarray, genes: np.ndarray, values: np.ndarray, weights: np.ndarray, sums: np.ndarray
) -> None:
    for row in range(len(sums)):
        total = 0.0
        for entry in range(offsets[row], offsets[row + 1]):
            if not np.isnan(values[entry]):
                total += values[entry] * weights[genes[entry]]
        sums[row] = total


@loop
def add_rows(
    offsets: np.ndarray,
    genes: np.ndarray,
    values: np.ndarray,
    starts: np.ndarray,
    groups: np.ndarray,
    weights: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Add each row to its groups, which a second CSR gives. SciPy's sparse product is ten times slower."""
    for row in range(len(offsets) - 1):
        for link in range(starts[row], starts[row + 1]):
            group = groups[link]
            weight = weights[link]
            for entry in range(offsets[row], offsets[row + 1]):
                sums[group, genes[entry]] += weight * values[entry]


@loop
def add_quadratic(
    offsets: np.ndarray,
    genes: np.ndarray,
    values: np.ndarray,
    squared: np.ndarray,
    linear: np.ndarray,
    batch: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Add each row's sum of ``squared * x**2 + linear[batch] * x``."""
    for row in range(len(batch)):
        own = linear[batch[row]]
        total = 0.0
        for entry in range(offsets[row], offsets[row + 1]):
            total += values[entry] * (values[entry] * squared[genes[entry]] + own[genes[entry]])
        sums[row] += total
