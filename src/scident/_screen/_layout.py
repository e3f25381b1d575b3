"""Who is in a screen, and who is compared with whom. Only ``obs`` is read."""

from __future__ import annotations

from functools import cached_property

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from scident._keys import FEW_CELLS, MIN_TARGET_CELLS, NOT_ESTIMABLE, OK
from scident._labels import complete_labels, guide_codes, numeric_column
from scident._selection import Cells, cell_positions

from ._design import Design
from ._indicators import combinations, membership
from ._matching import Matching


def labelled_rows(adata: AnnData, labels: pd.Categorical, indices: Cells) -> np.ndarray:
    """Return the chosen cells that have a label, in the order of the file."""
    rows = np.unique(cell_positions(adata.obs_names, indices))
    return rows[labels.codes[rows] >= 0]


def factor(adata: AnnData, design: Design, key: str, rows: np.ndarray) -> pd.Categorical:
    """Return every cell's batch or categorical covariate, which the given rows must have."""
    argument = "batch_key" if key == design.batch_key else "categorical_covariate_keys"
    return complete_labels(adata, argument, key, rows)


def covariates(adata: AnnData, design: Design, rows: np.ndarray) -> np.ndarray:
    """Return all cells by the continuous covariates, which the given rows must have."""
    values = np.zeros((adata.n_obs, len(design.continuous_covariate_keys)))
    for column, key in zip(values.T, design.continuous_covariate_keys, strict=True):
        column[:] = numeric_column(adata, "continuous_covariate_keys", key, rows)
    return values


class Layout:
    """The labelled cells of a screen, by target, guide and stratum.

    Attributes
    ----------
    labels
        The perturbation of every cell of the AnnData.
    rows
        Where the screen's cells are in the AnnData. The arrays below follow their order.
    control
        Whether each cell is a control.
    targets, assignment
        The names of what is tested, and the cells by targets that say which cells carry each.
    target
        Each cell's position among the targets, or -1 for a control.
    guides, guide
        A table of the guides' ``perturbation`` and ``guide``, and each cell's row in it.
    stratum
        Each cell's combination of batch and categorical covariates.
    """

    def __init__(self, adata: AnnData, design: Design, indices: Cells = None):
        if not isinstance(adata, AnnData):
            raise TypeError(f"adata is a {type(adata).__name__}; pass an AnnData.")
        self.design = design
        self.labels = design.read_labels(adata)
        rows = labelled_rows(adata, self.labels, indices)
        n_controls = self.labels[rows].isin(design.control).sum()
        if n_controls in (0, len(rows)):
            fix = "Check the labels named in control." if n_controls else "Add the controls to the selection."
            raise ValueError(
                f"adata.obs[{design.perturbation_key!r}] gives {n_controls} control and "
                f"{len(rows) - n_controls} perturbed cells, and both are needed. {fix}"
            )
        self.rows = self._order(adata, rows)
        present = self.labels[self.rows].remove_unused_categories()
        self.control = np.asarray(present.isin(design.control))
        self.targets = present.categories.difference(design.control).rename("perturbation")
        self.target = present.set_categories(self.targets).codes.astype(int)
        self.assignment = membership(self.target, len(self.targets)).T.tocsr()
        self.guides, self.guide = guide_codes(adata, design.guide_key, self.labels, self.rows)
        codes = [factor(adata, design, key, rows).codes[self.rows] for key in design.factor_keys]
        self.stratum = combinations(np.reshape(codes, (len(codes), len(rows))).T)

    def _order(self, adata: AnnData, rows: np.ndarray) -> np.ndarray:
        return rows

    @cached_property
    def matching(self) -> Matching:
        """Each target against its controls."""
        return self.compare(self.assignment.T.tocsr())

    def compare(self, member: sparse.csr_matrix) -> Matching:
        """Match any groups, given as groups by cells, with the controls of their own strata."""
        return Matching.of(member, self.control, self.stratum)

    def status(self, matching: Matching) -> np.ndarray:
        """Say for each group whether it can be tested, or why not. This is the only rule for that."""
        few = np.minimum(matching.n_cells, matching.n_controls) < MIN_TARGET_CELLS
        return np.select([matching.n_cells == 0, few], [NOT_ESTIMABLE, FEW_CELLS], OK).astype(object)

    def target_table(self) -> pd.DataFrame:
        """Return each target's ``n_cells``, ``n_matched`` and ``status``."""
        columns = {
            "n_cells": self.assignment.getnnz(axis=0).astype(int),
            "n_matched": self.matching.n_cells,
            "status": self.status(self.matching),
        }
        return pd.DataFrame(columns, self.targets)

    def shifts(self, values: np.ndarray) -> np.ndarray:
        """Return each target's mean difference from its controls, or NaN where that is not estimable."""
        estimable = self.status(self.matching) != NOT_ESTIMABLE
        return np.where(estimable[:, None], self.matching.shift(values), np.nan)
