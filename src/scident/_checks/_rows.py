"""Reading rows of a count matrix, whatever holds it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import sparse

# A dense or sparse matrix, in memory or backed by a file.
Matrix = Any

_BLOCK_ENTRIES = 2**23


def row_blocks(matrix: Matrix) -> Iterator[tuple[int, sparse.csr_matrix]]:
    """Yield ``(first row, rows as CSR)`` in blocks of bounded size."""
    if getattr(matrix, "format", None) == "csc":
        matrix = matrix[:].tocsr()
    step = max(1, _BLOCK_ENTRIES // matrix.shape[1])
    for start in range(0, matrix.shape[0], step):
        yield start, _as_csr(matrix[start : start + step])


def by_row(matrix: Matrix) -> Matrix:
    """Return the matrix in a form whose rows are quick to read. CSR and rows on disk are not copied."""
    if getattr(matrix, "format", None) == "csc":
        return matrix[:].tocsr()
    if isinstance(matrix, np.ndarray):
        return sparse.vstack([block for _, block in row_blocks(matrix)], format="csr")
    return matrix


def read_rows(matrix: Matrix, rows: np.ndarray, columns: np.ndarray | None = None) -> sparse.csr_matrix:
    """Copy rows, in the order asked, as float32 CSR with sorted entries and no repeated or zero one."""
    if sparse.issparse(matrix):
        block = _as_csr(matrix[rows])
    else:  # files return their rows sorted
        unique, inverse = np.unique(rows, return_inverse=True)
        block = _as_csr(matrix[unique])[inverse]
    block = block if columns is None else block[:, columns]
    block.sum_duplicates()
    block.eliminate_zeros()
    return block


def _as_csr(block: Matrix) -> sparse.csr_matrix:
    if isinstance(block, sparse.csr_matrix) and block.dtype == np.float32:
        return block
    return sparse.csr_matrix(
        block if sparse.issparse(block) else np.asarray(block, np.float32), dtype=np.float32
    )
