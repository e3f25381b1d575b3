"""Groups of cells as sparse matrices of zeros and ones."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import sparse


def dense(values: Any) -> np.ndarray:
    """Return a matrix as an array."""
    return values.toarray() if sparse.issparse(values) else values


def membership(codes: np.ndarray, n_groups: int) -> sparse.csr_matrix:
    """Return groups by cells. A cell with code -1 is in none."""
    cells = np.flatnonzero(codes >= 0)
    return sparse.csr_matrix((np.ones(len(cells)), (codes[cells], cells)), (n_groups, len(codes)))


def one_hot(codes: np.ndarray, n_levels: int) -> sparse.csr_matrix:
    """Return cells by levels."""
    return sparse.csr_matrix((np.ones(len(codes)), codes, np.arange(len(codes) + 1)), (len(codes), n_levels))


def combinations(n_cells: int, *columns: np.ndarray) -> np.ndarray:
    """Number the distinct combinations of some codes, in sorted order.

    >>> combinations(3, np.array([1, 0, 1]), np.array([0, 2, 0]))
    array([1, 0, 1])
    """
    codes = np.zeros(n_cells, np.int64)
    for column in columns:
        codes = codes * (int(column.max()) + 2) + column
        if (codes := codes - codes.min()).max() < 4 * n_cells:  # counting is then quicker than sorting
            codes = (np.cumsum(np.bincount(codes) > 0) - 1)[codes]
        else:
            codes = np.unique(codes, return_inverse=True)[1]
    return codes
