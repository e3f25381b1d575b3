"""Reading rows of a count matrix, whatever holds it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from anndata.abc import CSRDataset
from scipy import sparse

# A dense or sparse matrix, in memory or backed by a file.
Matrix = Any

_BLOCK_ENTRIES = 2**23
# A file is read in slices of up to this many rows. Asking it for single rows costs far more than the waste.
_PAGE = 1024


def on_disk(matrix: Matrix) -> bool:
    """Say whether a matrix is backed by a file."""
    return not (sparse.issparse(matrix) or isinstance(matrix, np.ndarray))


def row_slices(shape: tuple[int, int]) -> Iterator[slice]:
    """Cut a matrix into runs of rows of bounded size."""
    step = max(1, _BLOCK_ENTRIES // shape[1])
    return (slice(start, min(start + step, shape[0])) for start in range(0, shape[0], step))


def row_blocks(matrix: Matrix) -> Iterator[tuple[int, sparse.csr_matrix]]:
    """Yield ``(first row, rows as CSR)`` in blocks of bounded size."""
    read = _slicer(sliceable(matrix))
    return ((rows.start, _as_csr(read(rows.start, rows.stop))) for rows in row_slices(matrix.shape))


def by_row(matrix: Matrix) -> Matrix:
    """Return the matrix in a form whose rows are quick to read. CSR and rows on disk are not copied."""
    if isinstance(matrix, np.ndarray):
        return sparse.vstack([block for _, block in row_blocks(matrix)], format="csr")
    return sliceable(matrix)


def sliceable(matrix: Matrix) -> Matrix:
    """Return the matrix in a form whose runs of rows are quick to cut. Dense values stay dense."""
    if getattr(matrix, "format", None) == "csc":
        return matrix[:].tocsr()
    if (
        isinstance(matrix, sparse.csr_matrix | sparse.csr_array)
        and matrix.indices.dtype != matrix.indptr.dtype
    ):
        # anndata leaves the index types as a file has them, and SciPy then casts all indices for each read.
        return sparse.csr_matrix((matrix.data, matrix.indices, matrix.indptr), matrix.shape)
    return matrix


def read_rows(matrix: Matrix, rows: np.ndarray, columns: np.ndarray | None = None) -> sparse.csr_matrix:
    """Copy rows, in the order asked, as float32 CSR with sorted entries and no repeated or zero one."""
    if on_disk(matrix):
        unique, inverse = np.unique(rows, return_inverse=True)
        runs = np.split(unique, np.flatnonzero(np.diff((unique - unique[0]) // _PAGE)) + 1)
        read = _slicer(matrix)
        parts = [_pick(read(int(run[0]), int(run[-1]) + 1), run - run[0], columns) for run in runs]
        block = parts[0] if len(parts) == 1 else sparse.vstack(parts, "csr")
        block = block if np.array_equal(unique, rows) else block[inverse]
    else:
        block = _as_csr(matrix[rows])
        block = block if columns is None else block[:, columns]
    block.sum_duplicates()
    block.eliminate_zeros()
    return block


def _slicer(matrix: Matrix) -> Callable[[int, int], Matrix]:
    """Return a reader of runs of rows. anndata's own takes milliseconds a call, and a buffer has hundreds."""
    if not isinstance(matrix, CSRDataset):
        return lambda start, stop: matrix[start:stop]
    (values, genes, offsets), n_genes = (
        (matrix.group[key] for key in ("data", "indices", "indptr")),
        matrix.shape[1],
    )

    def read(start: int, stop: int) -> sparse.csr_matrix:
        ends = offsets[start : stop + 1]
        entries = slice(int(ends[0]), int(ends[-1]))
        return sparse.csr_matrix((values[entries], genes[entries], ends - ends[0]), (stop - start, n_genes))

    return read


def _pick(block: Matrix, rows: np.ndarray, columns: np.ndarray | None) -> sparse.csr_matrix:
    block = block if block.shape[0] == len(rows) else block[rows]
    return _as_csr(block if columns is None else block[:, columns])


def _as_csr(block: Matrix) -> sparse.csr_matrix:
    if isinstance(block, sparse.csr_matrix) and block.dtype == np.float32:
        return block
    return sparse.csr_matrix(
        block if sparse.issparse(block) else np.asarray(block, np.float32), dtype=np.float32
    )
