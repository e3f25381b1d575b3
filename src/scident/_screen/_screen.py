"""A design bound to an AnnData, checked once."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property

import numpy as np
from anndata import AnnData
from scipy import sparse

from scident._counts import count_matrix
from scident._rows import by_row

from ._cells import CellTable
from ._fitted import FittedDesign
from ._layout import Layout
from ._stream import Stream


class Screen(Layout):
    """A layout with its counts. Users change an AnnData in place, so a screen serves one call only.

    The cells are in an order that their counts set, so that no result depends on the order of the file.
    """

    def _order(self, adata: AnnData, rows: np.ndarray) -> np.ndarray:
        design = self.design
        fitted = design if isinstance(design, FittedDesign) else FittedDesign.learn(adata, design)
        self._matrix = count_matrix(adata, design.layer)
        self.genes = fitted.genes
        self.cells = fitted.read(adata, rows)
        return self.cells.shuffled(rows)

    @cached_property
    def expression(self) -> Stream:
        """``log1p(count / size)`` of the selected genes."""
        return Stream(self.cells, self.rows)

    def rates(self, columns: np.ndarray) -> Stream:
        """Return ``count / size`` for any columns of the AnnData."""
        return Stream(replace(self.cells, matrix=by_row(self._matrix), columns=columns), self.rows, _rates)


def _rates(cells: CellTable, rows: np.ndarray) -> sparse.csr_matrix:
    counts = cells.counts(rows)
    counts.data /= np.repeat(cells.size[rows], np.diff(counts.indptr))
    return counts
