"""Who is in a screen, and who is compared with whom. Only ``obs`` is read."""

from __future__ import annotations

import warnings
from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse, special, stats

from scident._arguments import listing
from scident._counts import load_annotations
from scident._keys import FEW_CELLS, FEW_REPLICATES, MIN_TARGET_CELLS, NOT_ESTIMABLE, OK
from scident._labels import (
    as_list,
    clean_labels,
    complete_labels,
    match_labels,
    numeric_column,
    obs_column,
    uncalled_levels,
)
from scident._selection import Cells, cell_positions

from ._assignment import by_label, by_part, choose_moi, unmixing, usual_overlap
from ._design import Design
from ._indicators import combinations, membership, one_hot
from ._matching import Matching, Reference
from ._plan import Plan
from ._replicates import Replicates, donors_of, is_paired
from ._times import Times, read_times

# A target cannot be told from a covariate, or from another target, that raises its variance this many times.
MAX_INFLATION = 50
# A covariate with more values than this is entered by rank too, unless the two correlate this well.
_MANY_VALUES = 50
_ALIKE = 0.99
MAX_GROUPS = 200
# The name of the covariate that is the log of each cell's size.
DEPTH = "scident_depth"
# So many control guides can show how much guides differ.
MIN_CONTROL_GUIDES = 3
# With fewer guides than this, their number in a cell says more about which they are than about the cell.
_MANY_GUIDES = 8
# At high MOI, cells count as treated alike if they agree in the guides of so many of the strongest targets.
_STRONGEST_TARGETS = 8


def labelled_rows(adata: AnnData, labels: pd.Categorical, indices: Cells) -> np.ndarray:
    """Return the chosen cells that have a label, in the order of the file."""
    rows = np.unique(cell_positions(adata.obs_names, indices))
    return rows[labels.codes[rows] >= 0]


def factor(adata: AnnData, design: Design, key: str, rows: np.ndarray) -> pd.Categorical:
    """Return every cell's batch or categorical covariate, which the given rows must have."""
    argument = "batch_key" if key == design.batch_key else "categorical_covariate_keys"
    return complete_labels(adata, argument, key, rows)


def group_labels(adata: AnnData, design: Design, key: str, argument: str = "groupby") -> pd.Categorical:
    """Return every cell's group, such as its cell type, in the column's own order. A cell may have none."""
    if not isinstance(key, str):
        raise TypeError(f"{argument}={key!r} is not the name of one column. Join several into one first.")
    column = obs_column(adata, argument, key)
    if key in (design.perturbation_key, design.guide_key):
        raise ValueError(
            f"{argument}={key!r} says what each cell got, so no group would hold both controls and perturbed "
            "cells. Name a column such as the cell type or the day."
        )
    labels = clean_labels(column)
    labels = labels.remove_categories(uncalled_levels(labels.categories, of_samples=False))
    if not 0 < len(labels.categories) <= MAX_GROUPS:
        raise ValueError(
            f"{argument}={key!r} has {len(labels.categories):,} different values. Name a column with up to "
            f"{MAX_GROUPS} groups, such as the cell type or the day."
        )
    ordered = clean_labels(column.drop_duplicates().sort_values(key=_natural)).dropna().unique()
    return labels.reorder_categories([name for name in ordered if name in labels.categories])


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


class CellLabels(NamedTuple):
    """The columns whose meaning depends on all their values, as they are read for every cell of an AnnData.

    ``typed`` has the perturbations as they were spelled.
    """

    perturbation: pd.Categorical
    typed: pd.Categorical
    cell_types: pd.Categorical | None
    times: Times | None

    @classmethod
    def read(cls, adata: AnnData, design: Design) -> CellLabels:
        """Read the columns that the design names."""
        labels = design.read_labels(adata)
        cell_types = times = None
        if (key := design.cell_type_key) is not None:
            cell_types = group_labels(adata, design, key, "cell_type_key")
        if (key := design.time_key) is not None:
            times = read_times(obs_column(adata, "time_key", key).where(labels.notna()), design.control)
        return cls(labels, design.typed_labels(adata), cell_types, times)

    def take(self, rows: np.ndarray) -> CellLabels:
        """Select cells."""
        cell_types = None if self.cell_types is None else self.cell_types[rows]
        times = None if self.times is None else self.times._replace(labels=self.times.labels[rows])
        return CellLabels(self.perturbation[rows], self.typed[rows], cell_types, times)


class Layout:
    """The labelled cells of a screen, by target, guide, replicate and stratum.

    Attributes
    ----------
    all_labels, labels
        Those of every cell of the AnnData, which are read unless they are given; and its perturbation.
    rows
        Where the screen's cells are in the AnnData. The arrays below follow their order.
    plan, moi
        The choices that were made, unless a ``plan`` was given. At high MOI, labels are split into targets.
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
        ``further``, which has a number for every cell of the AnnData, parts them further.
    covariates
        Cells by the plan's continuous covariates, as :func:`flexible` gives them.
    cell_types
        Those that the design names; ``None`` if it names none.
    replicates, replicate, replicate_names
        The donors, animals or wells, or ``None`` if there are none; each cell's, as a number; and their
        names.
    times
        Each cell's time point; ``None`` if the design has none.
    """

    def __init__(
        self,
        adata: AnnData,
        design: Design,
        indices: Cells = None,
        further: np.ndarray | None = None,
        plan: Plan | None = None,
        all_labels: CellLabels | None = None,
    ):
        if not isinstance(adata, AnnData):
            raise TypeError(f"adata is a {type(adata).__name__}; pass an AnnData.")
        load_annotations(adata)
        self.design = design
        self.cell_names = adata.obs_names
        self.all_labels = all_labels or CellLabels.read(adata, design)
        self.labels = self.all_labels.perturbation
        rows = labelled_rows(adata, self.labels, indices)
        self.moi = (plan or design).moi or choose_moi(self.labels[rows].remove_unused_categories(), design)
        self._controls = design.control if plan is None or plan.reference is None else [plan.reference]
        n_controls = self.labels[rows].isin(self._controls).sum()
        if n_controls == len(rows) or (n_controls == 0 and self.moi == "low"):
            fix = "Check the labels named in control." if n_controls else "Add the controls to the selection."
            if len(uncalled := self.all_labels.typed[self.labels.isna()].dropna().unique()):
                fix += f" {listing(uncalled)} is read as no call; rename it if it is a perturbation."
            raise ValueError(
                f"adata.obs[{design.perturbation_key!r}] gives {n_controls} control and "
                f"{len(rows) - n_controls} perturbed cells, and both are needed. {fix}"
            )
        self.rows = self._order(adata, rows)
        self._has_counts = np.ones(len(self.rows), bool)
        self._assign(adata)
        numbers = covariates(adata, design, self.rows)[self.rows].T
        self._numbers = dict(zip(design.continuous_covariate_keys, numbers, strict=True))
        self.factors = {
            key: factor(adata, design, key, self.rows)[self.rows].remove_unused_categories()
            for key in design.factor_keys
        }
        self._further = [] if further is None else [further[self.rows]]
        _, _, self.cell_types, self.times = self.all_labels.take(self.rows)
        self._require_times(adata)
        if self.times is not None and (
            self._has_own_controls() if plan is None else design.time_key in plan.strata
        ):
            self.factors[str(design.time_key)] = self.times.labels
        self.plan = plan or self._chosen(adata)
        replicates = self._replicates(adata, self.plan.replicate_key)
        self.replicate = replicates.codes.astype(int)
        self.replicate_names = replicates.categories
        self._follow_plan()
        if plan is None and self.plan.unit == "guide" and len(self.control_guides) < MIN_CONTROL_GUIDES:
            if design.unit == "guide":
                raise ValueError(
                    f"unit='guide' needs {MIN_CONTROL_GUIDES} control guides with {MIN_TARGET_CELLS} cells "
                    "each. Name the column of guides as guide_key, or leave unit out."
                )
            self.plan = replace(self.plan, unit="cell")

    def _order(self, adata: AnnData, rows: np.ndarray) -> np.ndarray:
        return rows

    def _assign(self, adata: AnnData) -> None:
        labels = self.labels[self.rows].remove_unused_categories()
        # Without a column of guides, each spelling of a label is one.
        guides = self.all_labels.typed[self.rows].remove_unused_categories()
        if self.design.guide_key is not None:
            guides = clean_labels(obs_column(adata, "guide_key", self.design.guide_key).iloc[self.rows])
            words = uncalled_levels(guides.categories, of_samples=True)
            guides = guides.remove_categories([word for word in words if word not in self.design.control])
        self.targets, self.assignment, table, self.guide_assignment = (
            by_label(labels, guides, self._controls)
            if self.moi == "low"
            else by_part(labels, guides, self.design)
        )
        self.guides = table.assign(is_control=~table["perturbation"].isin(self.targets))
        self.control = self.assignment.getnnz(axis=1) == 0

    def _require_times(self, adata: AnnData) -> None:
        if self.times is not None and (missing := self.times.labels.isna() & ~self.control).any():
            key = self.design.time_key
            cell = self.rows[missing].min()
            raise ValueError(
                f"time_key={key!r} has {adata.obs[key].iloc[cell]!s} for the perturbed cell "
                f"{adata.obs_names[cell]!r}, and needs a time. Fill in the value or drop the cell."
            )

    def _has_own_controls(self) -> bool:
        """Say whether times have their own controls, and not one baseline from before the treatment."""
        assert self.times is not None
        time = np.r_[self.times.values, -np.inf][self.times.labels.codes]
        latest = time[self.control].max(initial=-np.inf)
        return bool(self.moi == "high" or (latest != 0 and latest >= time[~self.control].min()))

    def _chosen(self, adata: AnnData) -> Plan:
        """Make the choices that need no counts."""
        design = self.design
        key, reasons = self._replicate_key(adata)
        if design.time_key not in (None, *self.factors):
            reasons["time_key"] = (
                "All controls are from before the treatment, so every time is compared with them, and what "
                "time alone does counts as an effect."
            )
        paired = None if key is None else design.paired
        if key is not None and paired is None:
            codes = self._replicates(adata, key).codes.astype(int)
            paired = self.moi == "high" or is_paired(codes, self.assignment, self.control)
        counts_guides = design.adjust_for_guides
        if counts_guides is None:
            counts_guides = self.moi == "high" and len(self.guides) >= _MANY_GUIDES
        excluded = design.excluded_guides
        if excluded:
            names = self.guides["guide"].astype(str)
            # Where each label is taken whole, a control guide may occur only beside others.
            parts = names.str.split(design.pair_separator, regex=False)
            beside = parts[parts.str.len() > 1].explode()
            controls = pd.concat([names[self.guides["is_control"]], beside]).unique()
            excluded = match_labels("excluded_guides", excluded, controls, "the control guides")
        return Plan(
            moi=self.moi,
            unit=design.unit or ("guide" if key is None else "replicate"),
            replicate_key=key,
            paired=paired,
            strata=[*self.factors, *as_list(key if paired else None)],
            covariates=design.continuous_covariate_keys,
            size_factor_key=design.size_factor_key,
            adjust_for_guides=counts_guides,
            cell_type_key=design.cell_type_key,
            excluded_guides=excluded,
            reasons=reasons,
        )

    def _replicate_key(self, adata: AnnData) -> tuple[str | None, dict[str, str]]:
        """Return the column of the replicates and, if it is not the design's, the reason."""
        design = self.design
        key = design.replicate_key
        if design.unit is not None or self.moi == "high":
            return key, {}
        if key is not None:
            # Wells of one label and time are still replicates.
            obs = adata.obs.iloc[self.rows].drop(columns=as_list(design.time_key))
            donors = donors_of(obs, self._replicates(adata, key).codes.astype(int), self.target)
            reason = (
                f"The replicates in {key!r} are nested in {donors!r}, which is therefore the unit. To keep "
                f"{key!r}, set unit='replicate'."
            )
            return (key, {}) if donors is None else (donors, {"replicate_key": reason})
        is_control = self.guides["is_control"].to_numpy()
        stratum = self._strata()
        by_stratum = self.guide_assignment[:, is_control].T @ one_hot(stratum, stratum.max() + 1)
        if design.guide_key is None or is_control.sum() < 2 or by_stratum.getnnz(axis=0).max() > 1:
            return None, {}
        reason = "No two control guides share a batch, so the guides were not pooled, and are the replicates."
        return design.guide_key, {"replicate_key": reason}

    def _replicates(self, adata: AnnData, key: str | None) -> pd.Categorical:
        if key is None:
            return pd.Categorical.from_codes(np.zeros(len(self.rows), int), ["all"])
        if self.design.replicate_key is None:
            names = self.guides["guide"].astype(str)
            names = names.mask(names.duplicated(keep=False), self.guides["perturbation"] + ": " + names)
            return pd.Categorical.from_codes(self.guide_assignment.argmax(axis=1).A1, names)
        return complete_labels(adata, "replicate_key", key, self.rows)[self.rows].remove_unused_categories()

    def _strata(self) -> np.ndarray:
        return combinations(len(self.rows), *(x.codes for x in self.factors.values()), *self._further)

    def _follow_plan(self) -> None:
        plan = self.plan
        excluded = self.guides["is_control"] & self.guides["guide"].isin(plan.excluded_guides or ())
        # At high MOI a guide is in too few of the reference's cells to matter there.
        is_kept = self.guide_assignment @ excluded.to_numpy() == 0
        self.reference = (self.control & is_kept) | (self.moi == "high")
        shifts = pd.Series(plan.active_targets, dtype=float).reindex(self.targets, fill_value=0)
        responses = self.assignment @ shifts
        numbers = [values + responses * (key == DEPTH) for key, values in self._numbers.items()]
        self.covariates = np.c_[flexible(np.reshape(numbers, (-1, len(self.rows))).T), self._guide_counts()]
        self.stratum = combinations(len(self.rows), self._strata(), self.replicate * bool(plan.paired))
        self.replicates: Replicates | None = None
        if plan.replicate_key is not None:
            may_pair = self.design.paired is not False
            paired = bool(plan.paired)
            self.replicates = Replicates(self.replicate, paired, self.stratum, self.covariates, may_pair)

    def _guide_counts(self) -> np.ndarray:
        """A cell that takes up more guides is more likely to hold any one target, and may differ for that."""
        if not self.plan.adjust_for_guides:
            return np.zeros((len(self.rows), 0))
        n = self.guide_assignment.getnnz(axis=1)
        counts = np.c_[n, np.log1p(n)]
        return (counts - counts.mean(axis=0)) / np.where(np.ptp(n), counts.std(axis=0), np.inf)

    @property
    def batch(self) -> np.ndarray:
        """Each cell's batch, as a number."""
        key = self.design.batch_key
        return 0 * self.stratum if key is None else self.factors[key].codes.astype(int)

    @property
    def further(self) -> np.ndarray:
        """For every cell of the AnnData, the code by which the strata were parted beyond the design's."""
        codes = np.zeros(len(self.cell_names), int)
        codes[self.rows] = combinations(len(self.rows), *self._further)
        return codes

    def revised(self, *, by: np.ndarray | None = None, without: str | None = None, **choices: Any) -> Self:
        """Return the same cells with other choices, in strata split ``by`` codes or ``without`` a column."""
        other = copy(self)
        for name in vars(self):
            if isinstance(getattr(type(self), name, None), cached_property):
                delattr(other, name)
        other.plan = replace(self.plan, **choices)
        other.factors = {key: labels for key, labels in self.factors.items() if key != without}
        other._numbers = {key: values for key, values in self._numbers.items() if key != without}
        other._further = self._further + ([] if by is None else [by])
        other._follow_plan()
        return other

    @cached_property
    def control_guides(self) -> np.ndarray:
        """The rows of ``guides`` that can show how much guides differ: controls with enough cells."""
        rows = np.flatnonzero(self.guides["is_control"])
        if self.plan.reference is not None:
            return rows[:0]
        member = self.guide_assignment.T.tocsr()[rows]
        matching = Matching.of(member, self.terms())
        enough = np.minimum(matching.n_cells, matching.n_controls) >= MIN_TARGET_CELLS
        # Where each guide is a replicate too, the replicates carry the variance between them.
        if self.replicates is not None and not self.replicates.paired:
            enough &= (member @ self.replicates.cells).getnnz(axis=1) > 1
        return rows[enough]

    @property
    def kept_guides(self) -> np.ndarray:
        """The ``control_guides`` that the plan does not exclude."""
        rows = self.control_guides
        return rows[~self.guides["guide"].iloc[rows].isin(self.plan.excluded_guides or ())]

    @cached_property
    def target(self) -> np.ndarray:
        """Each cell's position among the targets; -1 if it has none, or several."""
        single = self.assignment.getnnz(axis=1) == 1
        return np.where(single, self.assignment @ np.arange(len(self.targets)), -1).astype(int)

    def groups(self, adata: AnnData, key: str) -> pd.Categorical:
        """Return each cell's group. There may be any number of replicates, and only so many other groups."""
        if self.times is not None and key == self.design.time_key:
            return self.times.labels.remove_unused_categories()
        if key == self.plan.replicate_key and (
            key == self.design.guide_key or len(self.replicate_names) > MAX_GROUPS
        ):
            return pd.Categorical.from_codes(self.replicate, self.replicate_names)
        return group_labels(adata, self.design, key)[self.rows].remove_unused_categories()

    def are_replicates(self, groups: pd.Categorical) -> bool:
        """Say whether each of these groups of the cells is one replicate."""
        pairs = combinations(len(groups), groups.codes, self.replicate).max() + 1
        return self.replicates is not None and pairs == len(self.replicate_names) == len(
            np.unique(groups.codes)
        )

    def terms(self, weight: np.ndarray | None = None) -> Reference:
        """Return the reference, with these weights on the cells or with equal ones."""
        weight = self._has_counts * 1.0 if weight is None else weight
        return Reference(self.reference, self.stratum, weight, self.covariates, self.alike)

    @cached_property
    def alike(self) -> np.ndarray:
        """Each cell's stratum and treatment, as one number. Slopes fitted within these take up no effect."""
        treatment = self.target
        if self.moi == "high":
            strongest = [*(self.plan.active_targets or ())][:_STRONGEST_TARGETS]
            strong = self.guides["perturbation"].isin(strongest)
            # A set of guides is known by the sum of their random numbers.
            numbers = np.random.default_rng(0).integers(2**40, size=len(strong))
            treatment = pd.factorize(self.guide_assignment @ (numbers * strong.to_numpy()))[0]
        return combinations(len(self.rows), treatment, self.stratum)

    @cached_property
    def unmixing(self) -> sparse.csr_matrix:
        """Targets by targets: what separates those that share cells more than by chance."""
        if self.moi == "low":
            return sparse.identity(len(self.targets), format="csr")
        return unmixing(Matching.of(self.assignment.T.tocsr(), self.terms()), self.assignment, self._overlap)

    @property
    def _overlap(self) -> float:
        is_adjusted = self.plan.adjust_for_guides and len(self.targets) >= _MANY_GUIDES
        return usual_overlap(self.terms(), self.assignment) if is_adjusted else 1

    def unmixing_of(self, parts: sparse.csr_matrix, target: np.ndarray) -> sparse.csr_matrix:
        """Return the same for parts of the targets' cells, given as parts by cells, with each one's target.

        A target's parts are fitted jointly, so each is compared with the cells that lack the whole target.
        """
        if self.moi == "low":
            return sparse.identity(len(target), format="csr")
        # A few cells move no reference, and two such parts may be the same cells.
        owner = np.where(parts.getnnz(axis=1) >= MIN_TARGET_CELLS, target, -1)
        family = membership(owner, len(self.targets)).T
        related = family @ (abs(self.unmixing) + abs(self.unmixing.T)) @ family.T
        return unmixing(Matching.of(parts, self.terms()), parts.T.tocsr(), self._overlap, related.tocsr())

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
