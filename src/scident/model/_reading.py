"""A trained model's reading of one AnnData, which several analyses can share."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import torch
from anndata import AnnData

from scident._effects import Engine
from scident._screen import CellTable
from scident.nn import DenseRows

from ._outputs import posterior_means, select_cells
from ._splits import trained_on

if TYPE_CHECKING:
    from ._base import ScreenModel


class Reading:
    """Each result takes passes over all the counts, so it is computed on first need, and kept.

    Attributes
    ----------
    engine
        The tests of these cells, if the caller has made them.
    """

    def __init__(self, model: ScreenModel, adata: AnnData, engine: Engine | None = None):
        self.adata = adata
        self.engine = engine
        self._model = model
        self._checked = np.zeros(adata.n_obs, bool)
        self._cells: CellTable | None = None
        self._means: list[np.ndarray] | None = None
        self._trained: np.ndarray | None = None

    def cells(self, rows: np.ndarray) -> CellTable:
        """Return the table of cells, without their labels, for use of these rows."""
        if self._cells is None or not self._checked[rows].all():
            self._cells = select_cells(self._model, self.adata, rows, labelled=False)[0]
            self._checked = np.isin(np.arange(self.adata.n_obs), rows)
        return self._cells

    def means(self, rows: np.ndarray) -> list[np.ndarray]:
        """Return the posterior means of the two blocks."""
        if self._means is not None:
            return [block[rows] for block in self._means]
        means = posterior_means(self._model.module, self.cells(rows), rows)
        if np.array_equal(rows, np.arange(self.adata.n_obs)):
            self._means = means
            return self.means(rows)
        return means

    @torch.no_grad()
    def background(self, expression: np.ndarray, log_size: np.ndarray) -> np.ndarray:
        """Return the background means of any ``log1p(count / size)``, in the order of the model's genes."""
        module = self._model.module
        rows, depth = (torch.from_numpy(x).to(module.multipliers) for x in (expression, log_size))
        return module.background_encoder(DenseRows(rows), depth).mean.cpu().numpy()

    def trained_on(self, rows: np.ndarray) -> np.ndarray:
        """Mark the rows that the encoders were fitted to."""
        if self._trained is None:
            self._trained = trained_on(self._model, self.adata, self.cells(rows))
        return self._trained[rows]
