"""The labelled cells of a screen, ready to be compared."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from scident._checks import Cells, by_row, cell_positions, count_matrix, guide_codes
from scident._keys import FEW_CELLS, MIN_TARGET_CELLS, NOT_ESTIMABLE
from scident._shifts import Stream
from scident.model import Design
from scident.train import CellTable

from ._matching import Matching, membership


class Screen:
    """Cells in an order that their counts set, so that no result depends on the order of the file.

    Attributes
    ----------
    rows
        Where the cells are in the AnnData.
    targets, target
        The labels that are not controls, and each cell's position among them, or -1 for a control.
    guides, guide
        A table of the guides' ``perturbation`` and ``guide``, and each cell's row in it.
    stratum
        Each cell's combination of batch and categorical covariates.
    """

    def __init__(self, adata: AnnData, design: Design, indices: Cells = None):
        self._matrix = count_matrix(adata, design.layer)
        labels = design.read_labels(adata)
        rows = np.unique(cell_positions(adata.obs_names, indices))
        rows = rows[labels.codes[rows] >= 0]
        self.cells = design.read(adata, rows)
        if len(np.unique(self.cells.control[rows])) < 2:
            raise ValueError(
                f"There must be controls and perturbed cells in adata.obs[{design.perturbation_key!r}]. "
                "Add the controls to the selection."
            )
        self.rows = rows[np.argsort(self.cells.fingerprints(rows), kind="stable")]
        self.control = self.cells.control[self.rows]
        self.stratum = np.unique(self.cells.categories[self.rows], axis=0, return_inverse=True)[1].ravel()
        present = labels[self.rows].remove_unused_categories()
        self.targets = present.categories.difference(design.control).rename("perturbation")
        self.target = present.set_categories(self.targets).codes.astype(int)
        self.guides, self.guide = guide_codes(adata, design.guide_key, labels, self.rows)

    @cached_property
    def expression(self) -> Stream:
        """``log1p(count / size)`` of the model's genes."""
        return Stream(self.cells, self.rows)

    @cached_property
    def matching(self) -> Matching:
        """Each target against its controls."""
        return self.match(self.target, len(self.targets))

    def match(self, codes: np.ndarray, n_groups: int) -> Matching:
        """Match other groups of these cells."""
        return Matching.of(membership(codes, n_groups), self.control, self.stratum)

    def rates(self, columns: np.ndarray) -> Stream:
        """Return ``count / size`` for any columns of the AnnData."""
        return Stream(replace(self.cells, matrix=by_row(self._matrix), columns=columns), self.rows, _rates)

    @staticmethod
    def obstacles(matching: Matching) -> np.ndarray:
        """Say why each group cannot be tested, or give an empty string."""
        few = np.minimum(matching.n_cells, matching.n_controls) < MIN_TARGET_CELLS
        return np.select([matching.n_cells == 0, few], [NOT_ESTIMABLE, FEW_CELLS], "").astype(object)

    def n_cells(self) -> pd.Series:
        """Count each target's cells."""
        return pd.Series(np.bincount(self.target[~self.control]), self.targets, name="n_cells")


def _rates(cells: CellTable, rows: np.ndarray) -> sparse.csr_matrix:
    counts = cells.counts(rows)
    counts.data /= np.repeat(cells.size[rows], np.diff(counts.indptr))
    return counts
