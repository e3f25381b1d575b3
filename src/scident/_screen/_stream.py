"""A cells-by-genes matrix that is read block by block, and so may be larger than memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from copy import copy
from typing import Any, TypeVar

import numpy as np
from scipy import sparse

from scident._rows import on_disk
from scident._workers import each, runs

from . import _cells
from ._cells import CellTable
from ._loops import add_rows, arrays
from ._store import Store

Reader = Callable[[CellTable, np.ndarray], sparse.csr_matrix]
Result = TypeVar("Result")

# A block of a store is this share of a buffer, within these numbers of cells.
_BLOCK_SHARE = 1 / 16
_BLOCK_CELLS = (256, 8192)
_TASK = "Reading the cells"


def expression(cells: CellTable, rows: np.ndarray) -> sparse.csr_matrix:
    """Return ``log1p(count / size)``."""
    counts, values = cells.read(rows)
    return sparse.csr_matrix((values, counts.indices, counts.indptr), counts.shape)


class Stream:
    """What ``read`` gives for these rows. Each product with it is one pass, which all cores share.

    Rows that are not in a screen's store are read only once if they fit in a buffer.

    Attributes
    ----------
    block_cells
        How many cells to read at once.
    """

    def __init__(self, cells: CellTable, rows: np.ndarray, read: Reader = expression):
        self._cells = cells
        self._rows = rows
        self._read = read
        self.shape = len(rows), cells.n_genes
        self._stored = isinstance(cells.matrix, Store)
        self._kept: sparse.csr_matrix | None = None
        self._held = np.zeros(0, int)
        if self._stored:
            fitting = _BLOCK_SHARE * _cells.BUFFER_ENTRIES / cells.matrix.entries_per_row
            self.block_cells = int(np.clip(fitting, *_BLOCK_CELLS))
            return
        self.block_cells = _cells.BLOCK_CELLS
        if len(rows) <= cells.capacity:
            self._kept = self.take_as_read(np.ones(len(rows), bool))
            self._held = np.arange(len(rows))

    def read(self, positions: np.ndarray) -> sparse.csr_matrix:
        """Return these rows."""
        if self._kept is not None:
            places = np.minimum(self._held.searchsorted(positions), len(self._held) - 1)
            if (self._held[places] == positions).all():
                return self._kept[places]
        return self._read(self._cells, self._rows[positions])

    def holding(self, positions: np.ndarray) -> Stream:
        """Return this stream with these rows in memory, if they fit a block. That spares many reads."""
        if len(positions) > self.block_cells:
            return self
        other = copy(self)
        other._held = np.unique(positions)
        other._kept = self.read(other._held)
        return other

    def _parts(self, wanted: np.ndarray | None) -> list[np.ndarray]:
        """Cut into blocks all cells or those of a mask, in the quickest order, or positions as given."""
        if wanted is None or wanted.dtype == bool:
            wanted = self._quickest(np.arange(len(self._rows)) if wanted is None else np.flatnonzero(wanted))
        return [wanted[run] for run in runs(len(wanted), self.block_cells)]

    def _quickest(self, positions: np.ndarray) -> np.ndarray:
        rows = self._rows[positions]
        return positions[np.argsort(self._cells.matrix.rank[rows] if self._stored else rows)]

    def each(
        self,
        compute: Callable[[np.ndarray, sparse.csr_matrix], Result],
        wanted: np.ndarray | None = None,
        task: str = _TASK,
    ) -> Iterator[tuple[np.ndarray, Result]]:
        """Yield positions and ``compute(positions, block)``, which is run as ``_workers.each`` says."""
        parts = self._parts(wanted)
        results = each(lambda part: compute(part, self.read(part)), parts, task, here=not self._stored)
        for result, part in zip(results, parts, strict=True):
            yield part, result

    def take_as_read(self, wanted: np.ndarray) -> sparse.csr_matrix:
        """Return the rows that a mask marks, in the precision in which they are read."""
        if self._stored or self._kept is not None or not on_disk(self._cells.matrix):
            return self.read(np.flatnonzero(wanted))
        parts, blocks = zip(*self.each(lambda _, block: block, wanted), strict=True)
        return sparse.vstack(blocks, "csr")[np.argsort(np.concatenate(parts))]

    def take(self, wanted: np.ndarray) -> sparse.csr_matrix:
        """Return the rows that a mask marks, in double precision."""
        rows = self.take_as_read(wanted)
        return sparse.csr_matrix((rows.data.astype(float), rows.indices, rows.indptr), rows.shape)

    def map(
        self,
        compute: Callable[[np.ndarray, sparse.csr_matrix], np.ndarray],
        wanted: np.ndarray | None = None,
        task: str = _TASK,
    ) -> np.ndarray:
        """Return ``compute(positions, block)``, which gives a row for each cell, with zeros if not wanted."""
        result = np.zeros(0)
        for part, values in self.each(compute, wanted, task):
            if not len(result):
                result = np.zeros((len(self._rows), *values.shape[1:]))
            result[part] = values
        return result

    def sum(
        self,
        compute: Callable[[np.ndarray, sparse.csr_matrix], np.ndarray],
        wanted: np.ndarray | None = None,
        task: str = _TASK,
    ) -> Any:
        """Return the sum of ``compute(positions, block)`` over the blocks."""
        return sum(values for _, values in self.each(compute, wanted, task))

    def __rmatmul__(self, weights: sparse.spmatrix) -> np.ndarray:
        sums = np.zeros((weights.shape[0], self.shape[1]))
        # Only the cells with a weight are indexed, so a few groups cost little in a screen of any size.
        weights = sparse.csr_matrix(weights, dtype=float)
        cells, column = np.unique(weights.indices, return_inverse=True)
        by_cell = sparse.csr_matrix((weights.data, column, weights.indptr), (len(sums), len(cells))).T.tocsr()

        def summed(part: np.ndarray, block: sparse.csr_matrix) -> tuple[np.ndarray, Any]:
            links = by_cell[np.searchsorted(cells, part)]
            groups, place = np.unique(links.indices, return_inverse=True)
            if len(groups) * block.shape[1] > block.nnz:  # the sums would be larger than the block
                return groups, (links, block)
            found = np.zeros((len(groups), block.shape[1]))
            add_rows(*arrays(block), links.indptr.astype(np.int64), place, links.data, found)
            return groups, found

        for _, (groups, found) in self.each(summed, self._quickest(cells)):
            if isinstance(found, np.ndarray):
                sums[groups] += found
            else:
                links, block = found
                places = links.indptr.astype(np.int64), links.indices.astype(np.int64)
                add_rows(*arrays(block), *places, links.data, sums)
        return sums
