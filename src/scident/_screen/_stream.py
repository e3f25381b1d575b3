"""A cells-by-genes matrix that is read block by block, and so may be larger than memory."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import h5py
import numba
import numpy as np
from scipy import sparse

from ._cells import CellTable

Reader = Callable[[CellTable, np.ndarray], sparse.csr_matrix]

# What is done with a run of columns takes several copies of it.
_COLUMN_ENTRIES = 2**24


def expression(cells: CellTable, rows: np.ndarray) -> sparse.csr_matrix:
    """Return ``log1p(count / size)``."""
    counts, values = cells.read(rows)
    return sparse.csr_matrix((values, counts.indices, counts.indptr), counts.shape)


class Stream:
    """What ``read`` gives for these rows. Each product with it is one pass, in the order of the file.

    If the rows fit in a buffer, they are read only once.
    """

    def __init__(self, cells: CellTable, rows: np.ndarray, read: Reader = expression):
        self._cells, self._rows, self._read = cells, rows, read
        self.shape = len(rows), cells.n_genes
        self._kept = None
        if len(rows) <= cells.capacity:
            self._kept = list(self.blocks())

    def blocks(self, wanted: np.ndarray | None = None) -> Iterator[tuple[np.ndarray, sparse.csr_matrix]]:
        """Yield positions and their rows: all of them, or those that a mask marks."""
        if self._kept is None:
            positions = np.arange(len(self._rows)) if wanted is None else np.flatnonzero(wanted)
            for part in self._cells.in_file_order(self._rows[positions]):
                yield positions[part], self._read(self._cells, self._rows[positions[part]])
            return
        for part, block in self._kept:
            marked = None if wanted is None else wanted[part]
            if marked is None or marked.all():
                yield part, block
            elif marked.any():
                yield part[marked], block[marked]

    def take(self, wanted: np.ndarray) -> sparse.csr_matrix:
        """Return the rows that a mask marks, in double precision."""
        parts, blocks = zip(*self.blocks(wanted), strict=True)
        return sparse.vstack(blocks, "csr")[np.argsort(np.concatenate(parts))].astype(float)

    def map(self, compute: Callable[[np.ndarray, sparse.csr_matrix], np.ndarray]) -> np.ndarray:
        """Return ``compute(positions, block)``, which gives a row for each cell, for all the cells."""
        result = np.zeros(0)
        for part, block in self.blocks():
            values = compute(part, block)
            if not len(result):
                result = np.empty((len(self._rows), *values.shape[1:]))
            result[part] = values
        return result

    def __rmatmul__(self, weights: sparse.spmatrix) -> np.ndarray:
        by_cell = sparse.csr_matrix(weights.T, dtype=float)
        sums = np.zeros((weights.shape[0], self.shape[1]))
        for part, block in self.blocks(np.diff(by_cell.indptr) > 0):
            rows = block.indptr, block.indices, block.data
            _add_cells(part, by_cell.indptr, by_cell.indices, by_cell.data, *rows, sums)
        return sums

    def column_blocks(self, most: int) -> Iterator[sparse.csr_matrix]:
        """Yield runs of at most this many columns. Rows that fit in no buffer go through a scratch file."""
        with ExitStack() as stack:
            if self._kept is None:
                file = stack.enter_context(h5py.File(stack.enter_context(tempfile.TemporaryFile()), "w"))
            parts: list[np.ndarray] = []
            pieces: list[Any] = []
            ends = np.zeros(self.shape[1] + 1, np.int64)
            for part, block in self.blocks():
                piece = block.tocsc()
                arrays, ends = [piece.data, piece.indices], ends + piece.indptr
                if self._kept is None:
                    arrays = [file.create_dataset(None, data=array) for array in arrays]
                parts.append(part)
                pieces.append((*arrays, piece.indptr, len(part)))
            order, start = np.argsort(np.concatenate(parts)), 0
            while start < self.shape[1]:
                fitting = int(np.searchsorted(ends, ends[start] + _COLUMN_ENTRIES, "right")) - 1
                stop = min(max(fitting, start + 1), start + most)
                yield sparse.vstack([_columns(start, stop, *x) for x in pieces], "csr")[order].astype(float)
                start = stop


def _columns(
    start: int, stop: int, values: Any, cells: Any, ends: np.ndarray, n_cells: int
) -> sparse.csr_matrix:
    """Cut a run out of the three arrays of CSC, which may be on disk."""
    entries, offsets = slice(int(ends[start]), int(ends[stop])), ends[start : stop + 1] - ends[start]
    return sparse.csc_matrix((values[entries], cells[entries], offsets), (n_cells, stop - start)).tocsr()


@numba.njit(cache=True, nogil=True)
def _add_cells(
    cells: np.ndarray,
    starts: np.ndarray,
    groups: np.ndarray,
    weights: np.ndarray,
    offsets: np.ndarray,
    genes: np.ndarray,
    values: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Add each row to its cell's groups. SciPy would build a sparse product, which is ten times slower."""
    for row, cell in enumerate(cells):
        for link in range(starts[cell], starts[cell + 1]):
            target, weight = sums[groups[link]], weights[link]
            for entry in range(offsets[row], offsets[row + 1]):
                target[genes[entry]] += weight * values[entry]
