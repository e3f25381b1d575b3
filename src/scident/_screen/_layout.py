"""Who is in a screen, and who is compared with whom. Only ``obs`` is read."""

from __future__ import annotations

import warnings
from copy import copy
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse, special, stats

from scident._arguments import listing
from scident._counts import load_annotations
from scident._keys import FEW_CELLS, FEW_REPLICATES, MIN_TARGET_CELLS, NOT_ESTIMABLE, OK
from scident._labels import as_list, clean_labels, complete_labels, numeric_column, obs_column
from scident._selection import Cells, cell_positions

from ._assignment import by_label, by_part, choose_moi, unmixing
from ._design import Design
from ._indicators import combinations, membership, one_hot
from ._matching import Matching, Reference
from ._replicates import Replicates, is_paired

# A target cannot be told from a covariate, or from another target, that raises its variance this many times.
MAX_INFLATION = 50
# A covariate with more values than this is entered by rank too, unless the two correlate this well.
_MANY_VALUES = 50
_ALIKE = 0.99
_MAX_GROUPS = 200


def labelled_rows(adata: AnnData, labels: pd.Categorical, indices: Cells) -> np.ndarray:
    """Return the chosen cells that have a label, in the order of the file."""
    rows = np.unique(cell_positions(adata.obs_names, indices))
    return rows[labels.codes[rows] >= 0]


def factor(adata: AnnData, design: Design, key: str, rows: np.ndarray) -> pd.Categorical:
    """Return every cell's batch or categorical covariate, which the given rows must have."""
    argument = "batch_key" if key == design.batch_key else "categorical_covariate_keys"
    return complete_labels(adata, argument, key, rows)


def group_labels(adata: AnnData, design: Design, key: str) -> pd.Categorical:
    """Return every cell's group, such as its cell type, in the column's own order. A cell may have none."""
    if not isinstance(key, str):
        raise TypeError(f"groupby={key!r} is not the name of one column. Join several into one first.")
    column = obs_column(adata, "groupby", key)
    if key in (design.perturbation_key, design.guide_key):
        raise ValueError(
            f"groupby={key!r} says what each cell got, so no group would hold both controls and perturbed "
            "cells. Name a column such as the cell type or the day."
        )
    labels = clean_labels(column)
    if not 0 < len(labels.categories) <= _MAX_GROUPS:
        raise ValueError(
            f"groupby={key!r} has {len(labels.categories):,} different values. Name a column with up to "
            f"{_MAX_GROUPS} groups, such as the cell type or the day."
        )
    ordered = clean_labels(column.drop_duplicates().sort_values(key=_natural)).dropna().unique()
    return labels.reorder_categories(list(ordered))


def _natural(column: pd.Series) -> pd.Series:
    """Keep the order of categories and of numbers. Text is sorted so that day 2 comes before day 10."""
    if column.dtype != object:
        return column
    return column.astype(str).str.replace(r"\d+", lambda digits: digits[0].zfill(12), regex=True)


def covariates(adata: AnnData, design: Design, rows: np.ndarray) -> np.ndarray:
    """Return all cells by the continuous covariates, which the given rows must have."""
    values = np.zeros((adata.n_obs, len(design.continuous_covariate_keys)))
    for column, key in zip(values.T, design.continuous_covariate_keys, strict=True):
        column[:] = numeric_column(adata, "continuous_covariate_keys", key, rows)
    return values


def flexible(values: np.ndarray) -> np.ndarray:
    """Standardise covariates, and add the normal scores of those that are skewed, as raw counts are."""
    scores = special.ndtri((stats.rankdata(values, axis=0) - 0.5) / len(values))
    skewed = [
        len(np.unique(column)) > _MANY_VALUES and np.corrcoef(column, score)[0, 1] < _ALIKE
        for column, score in zip(values.T, scores.T, strict=True)
    ]
    values = np.c_[values, scores[:, skewed]]
    return (values - values.mean(axis=0)) / np.maximum(values.std(axis=0), 1e-30)


def warn_if_confounded(design: Design, labels: pd.Index) -> None:
    """Warn, before a fit, of labels that are not estimable."""
    if len(labels):
        keys = [*design.factor_keys, *design.continuous_covariate_keys, *as_list(design.replicate_key)]
        warnings.warn(
            f"Confounded design: nothing that they could be compared with shares the values of "
            f"{listing(keys or [design.perturbation_key])} with {listing(labels)}. These effects are not "
            "estimable. Add matched cells, or leave the covariate out and accept its part in the effects.",
            stacklevel=4,
        )


class Layout:
    """The labelled cells of a screen, by target, guide, replicate and stratum.

    Attributes
    ----------
    labels
        The perturbation of every cell of the AnnData.
    rows
        Where the screen's cells are in the AnnData. The arrays below follow their order.
    moi
        ``"low"`` if each label is a target, and ``"high"`` if labels are split into their targets.
    targets, assignment
        The names of what is tested, and the cells by targets that say which cells carry each.
    guides, guide_assignment
        The same for the guides, as a table with ``perturbation``, ``guide``, ``n_cells`` and ``is_control``.
    control
        Marks the cells that carry no target.
    reference
        Marks what a target is compared with: the controls or, at high MOI, all cells, less the target's own.
    factors
        The batch and the categorical covariates, by their columns.
    stratum
        Each cell's combination of batch, categorical covariates and, in a paired design, replicate.
        ``kinds``, which has a number for every cell of the AnnData, parts them further.
    covariates
        Cells by continuous covariates, as :func:`flexible` gives them.
    replicates
        The donors, animals or wells; ``None`` if there are none.
    """

    def __init__(
        self, adata: AnnData, design: Design, indices: Cells = None, kinds: np.ndarray | None = None
    ):
        if not isinstance(adata, AnnData):
            raise TypeError(f"adata is a {type(adata).__name__}; pass an AnnData.")
        load_annotations(adata)
        self.design = design
        self.cell_names = adata.obs_names
        self.labels = design.read_labels(adata)
        rows = labelled_rows(adata, self.labels, indices)
        self.moi = design.moi or choose_moi(self.labels[rows].remove_unused_categories(), design)
        n_controls = self.labels[rows].isin(design.control).sum()
        if n_controls == len(rows) or (n_controls == 0 and self.moi == "low"):
            fix = "Check the labels named in control." if n_controls else "Add the controls to the selection."
            if len(uncalled := design.typed_labels(adata)[self.labels.isna()].dropna().unique()):
                fix += f" {listing(uncalled)} is read as no call; rename it if it is a perturbation."
            raise ValueError(
                f"adata.obs[{design.perturbation_key!r}] gives {n_controls} control and "
                f"{len(rows) - n_controls} perturbed cells, and both are needed. {fix}"
            )
        self.rows = self._order(adata, rows)
        self._has_counts = np.ones(len(self.rows), bool)
        self._assign(adata)
        self._stratify(adata, kinds)

    def _order(self, adata: AnnData, rows: np.ndarray) -> np.ndarray:
        return rows

    def _assign(self, adata: AnnData) -> None:
        labels = self.labels[self.rows].remove_unused_categories()
        # Without a column of guides, each spelling of a label is one.
        guides = self.design.typed_labels(adata)[self.rows].remove_unused_categories()
        if self.design.guide_key is not None:
            guides = clean_labels(obs_column(adata, "guide_key", self.design.guide_key).iloc[self.rows])
        assign = by_label if self.moi == "low" else by_part
        self.targets, self.assignment, table, self.guide_assignment = assign(labels, guides, self.design)
        self.guides = table.assign(is_control=~table["perturbation"].isin(self.targets))
        self.control = self.assignment.getnnz(axis=1) == 0
        self.reference = self.control | (self.moi == "high")

    def _stratify(self, adata: AnnData, kinds: np.ndarray | None) -> None:
        design = self.design
        values = covariates(adata, design, self.rows)[self.rows]
        self.covariates = flexible(values)
        self.factors = {
            key: factor(adata, design, key, self.rows)[self.rows].remove_unused_categories()
            for key in design.factor_keys
        }
        self._further = [] if kinds is None else [kinds[self.rows]]
        self.stratum = self._strata()
        self.replicates: Replicates | None = None
        if (replicate := self._replicate_codes(adata)) is not None:
            paired = self.moi == "high" or is_paired(replicate, self.assignment, self.control)
            self._add_replicates(replicate, paired)

    def _add_replicates(self, replicate: np.ndarray, paired: bool) -> None:
        if paired:
            self.stratum = combinations(len(self.rows), self.stratum, replicate)
        self.replicates = Replicates(replicate, paired, self.stratum, self.covariates)

    @property
    def batch(self) -> np.ndarray:
        """Each cell's batch, as a number."""
        key = self.design.batch_key
        return 0 * self.stratum if key is None else self.factors[key].codes.astype(int)

    @property
    def replicate(self) -> np.ndarray:
        """Each cell's replicate, as a number."""
        return 0 * self.stratum if self.replicates is None else self.replicates.code

    def regrouped(self, *, by: np.ndarray | None = None, without: str | None = None) -> Self:
        """Return the same cells, in strata that are parted ``by`` some codes, or ``without`` a covariate."""
        other = copy(self)
        for name in vars(self):
            if isinstance(getattr(type(self), name, None), cached_property):
                delattr(other, name)
        other.factors = {key: labels for key, labels in self.factors.items() if key != without}
        other._further = self._further + ([] if by is None else [by])
        other.stratum = other._strata()
        if self.replicates is not None:
            other._add_replicates(self.replicates.code, self.replicates.paired)
        return other

    def _strata(self) -> np.ndarray:
        return combinations(len(self.rows), *(x.codes for x in self.factors.values()), *self._further)

    def _replicate_codes(self, adata: AnnData) -> np.ndarray | None:
        if (key := self.design.replicate_key) is not None:
            codes = complete_labels(adata, "replicate_key", key, self.rows).codes[self.rows]
            return combinations(len(self.rows), codes)
        # Control guides of which no two share a stratum are not mixed in a pool. They are samples.
        is_control = self.guides["is_control"].to_numpy()
        by_stratum = self.guide_assignment[:, is_control].T @ one_hot(self.stratum, self.stratum.max() + 1)
        apart = is_control.sum() > 1 and by_stratum.getnnz(axis=0).max() == 1
        if apart and self.design.guide_key is not None and self.moi == "low":
            return self.guide_assignment.indices
        return None

    @cached_property
    def target(self) -> np.ndarray:
        """Each cell's position among the targets; -1 if it has none, or several."""
        single = self.assignment.getnnz(axis=1) == 1
        return np.where(single, self.assignment @ np.arange(len(self.targets)), -1).astype(int)

    def terms(self, weight: np.ndarray | None = None) -> Reference:
        """Return the reference, with these weights on the cells or with equal ones."""
        label = self.target if self.moi == "low" else 0 * self.stratum
        sample = combinations(len(self.rows), label, self.stratum)
        weight = self._has_counts * 1.0 if weight is None else weight
        return Reference(self.reference, self.stratum, weight, self.covariates, sample)

    @cached_property
    def unmixing(self) -> sparse.csr_matrix:
        """Targets by targets: what separates those that share cells more than by chance."""
        if self.moi == "low":
            return sparse.identity(len(self.targets), format="csr")
        return unmixing(Matching.of(self.assignment.T.tocsr(), self.terms()), self.assignment)

    def unmixing_of(self, parts: sparse.csr_matrix, target: np.ndarray) -> sparse.csr_matrix:
        """Return the same for parts of the targets' cells, given as parts by cells, with each one's target.

        A target's parts are fitted jointly, so each is compared with the cells that lack the whole target.
        """
        if self.moi == "low":
            return sparse.identity(len(target), format="csr")
        # A few cells move no reference, and two such parts may be the same cells.
        family = membership(
            np.where(parts.getnnz(axis=1) >= MIN_TARGET_CELLS, target, -1), len(self.targets)
        ).T
        related = family @ (abs(self.unmixing) + abs(self.unmixing.T)) @ family.T
        return unmixing(Matching.of(parts, self.terms()), parts.T.tocsr(), related.tocsr())

    def match_targets(self, reference: Reference) -> Matching:
        """Match each target with the reference, free of the other targets in its cells."""
        return Matching.of(self.assignment.T.tocsr(), reference).combine(self.unmixing)

    def compare(self, member: sparse.csr_matrix, inflation: np.ndarray | float = 1.0) -> pd.DataFrame:
        """Return ``n_cells``, ``n_matched`` and ``status`` for any groups, given as groups by cells.

        This is the only rule for what can be tested. ``inflation`` is what other groups add to the variance.
        """
        matching = Matching.of(member, self.terms())
        obstacles = {
            NOT_ESTIMABLE: matching.n_cells == 0,
            FEW_CELLS: np.minimum(matching.n_cells, matching.n_controls) < MIN_TARGET_CELLS,
        }
        entangled = np.abs(matching.inflation * inflation) > MAX_INFLATION
        obstacles[NOT_ESTIMABLE] |= entangled & ~obstacles[FEW_CELLS]
        if self.replicates is not None:
            obstacles[FEW_REPLICATES] = self.replicates.samples(member, self.reference).df == 0
        status = np.select(list(obstacles.values()), list(obstacles), OK).astype(object)
        n_cells = member.getnnz(axis=1).astype(int)
        return pd.DataFrame({"n_cells": n_cells, "n_matched": matching.n_cells, "status": status})

    def target_table(self) -> pd.DataFrame:
        """Return :meth:`compare` for the targets."""
        return self.compare(self.assignment.T.tocsr(), self.unmixing.diagonal()).set_axis(self.targets)

    def not_estimable(self) -> pd.Index:
        """Return the targets that cannot be told from a stratum, a covariate or another target."""
        return self.targets[self.target_table()["status"] == NOT_ESTIMABLE]

    def shifts(self, values: np.ndarray) -> np.ndarray:
        """Return each target's mean difference from its reference, or NaN where that is not estimable."""
        estimable = ~self.targets.isin(self.not_estimable())
        return np.where(estimable[:, None], self.match_targets(self.terms()).shift(values), np.nan)
