"""A frame's programmes: the genes of each, and how far each label switches it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from scident._effects import Engine
from scident._screen import CellTable, Whitening
from scident._workers import each

from ._changes import ChangeTable
from ._overfit import Covariances, Overfit
from ._search import SURE, factorise
from ._sparse import Estimates, Factorisation
from ._tables import rounded, rows_of, table_of, take_axes

# The weights are fitted to this many labels at most: those with the most evidence.
MAX_LABELS = 500
_LABELS_AT_ONCE = 200
_SAMPLE_CELLS = 10_000
# A target switches a programme if its activity is this many standard errors from zero.
MIN_ERRORS = 3
# A programme's activities must differ from any mix of the stronger ones' by this share.
_MIN_NOVELTY = 0.05
_TABLES = "weights", "probabilities", "activities", "standard_errors"


@dataclass(frozen=True, eq=False)
class Factors:
    """A target's log2 fold changes are its ``activities`` times the programmes' ``weights``.

    Attributes
    ----------
    weights
        Genes by programmes: the log2 fold change at an activity of 1, which is about that of the strongest
        target. It has every gene that was looked at.
    probabilities
        Genes by programmes: the probability that the gene moves with the programme, and in that direction.
    activities, standard_errors
        Labels by programmes, for the labels that could be tested. A model of over 500 labels tests only those
        that shifted expression.
    overfit
        What is taken out of the activities of the cells that the weights were fitted to.
    """

    weights: pd.DataFrame
    probabilities: pd.DataFrame
    activities: pd.DataFrame
    standard_errors: pd.DataFrame
    overfit: Overfit | None = None

    @property
    def genes(self) -> pd.Index:
        """The genes that are in a programme, from the largest weight."""
        sizes = self.weights.abs().where(self.probabilities >= SURE).max(axis=1)
        return sizes.dropna().sort_values(ascending=False, kind="stable").index

    def take(self, programmes: np.ndarray) -> Factors:
        """Keep the programmes at these positions, and number them anew."""
        tables = {name: take_axes(getattr(self, name), programmes) for name in _TABLES}
        return Factors(**tables, overfit=self.overfit and self.overfit.take(programmes))

    def to_dict(self) -> dict[str, Any]:
        """Return the tables as plain data."""
        tables = {name: rows_of(getattr(self, name)) for name in _TABLES}
        return tables if self.overfit is None else tables | {"overfit": self.overfit.to_dict()}

    @classmethod
    def from_dict(cls, data: dict[str, Any], names: list[str]) -> Factors:
        """Undo :meth:`to_dict`."""
        tables = {name: table_of(data[name], names) for name in _TABLES}
        return cls(**tables, overfit=Overfit.from_dict(data["overfit"], names) if "overfit" in data else None)

    @classmethod
    def none(cls) -> Factors:
        """Return no programmes."""
        return cls(**{name: pd.DataFrame(dtype=float) for name in _TABLES})


def find_factors(
    engine: Engine, axes: pd.DataFrame, whiten: Whitening, max_programmes: int
) -> tuple[Factors, pd.DataFrame]:
    """Return the programmes, and the labels' activities with zero for each that is in doubt.

    ``axes`` places the labels that have an effect in some space, which the search starts from.
    ``whiten`` is that of the common genes.
    """
    labels = engine.table.index[engine.tested]
    table = ChangeTable(engine, whiten)
    start = axes.reindex(labels, fill_value=0.0).to_numpy()
    used = _most_evident(table, start)
    fit = factorise(table.rows(used), start[used], max_programmes)

    genes = engine.screen.var.index[table.columns].astype(str)
    overfit = Overfit.in_screen(engine.settled, fit, genes, labels[used])
    activities, errors = _estimates(fit, table, overfit.covariances(engine, genes, shares=(1, 1)))
    sure = np.where(
        start.any(axis=1, keepdims=True) & (np.abs(activities) > MIN_ERRORS * errors), activities, 0
    )
    sure[used] = fit.activities.mean * (fit.activities.probability >= SURE)

    factors = replace(_factors(fit, Estimates(activities, errors), genes, labels), overfit=overfit)
    return factors, pd.DataFrame(sure + 0.0, labels)


def regress(engine: Engine, factors: Factors) -> list[pd.DataFrame]:
    """Return the tested targets' activities and their standard errors, given the programmes' weights."""
    weights = factors.weights
    targets = engine.table.index[engine.tested]
    if not len(targets) or weights.empty:
        return [pd.DataFrame(np.nan, targets, weights.columns)] * 2
    screen = engine.screen
    sample = screen.expression(screen.common).take(np.arange(len(screen.rows)) < _SAMPLE_CELLS)
    table = ChangeTable(engine, Whitening(sample, to_edge=False))
    genes = screen.var.index[table.columns].astype(str)
    given = weights.reindex(genes, fill_value=0.0).to_numpy() * np.log(2)
    nobody = table.rows(np.zeros(0, int))
    fit = Factorisation(nobody, np.zeros((0, given.shape[1])), weights=given)
    overfit = factors.overfit
    with_noise = overfit.covariances(engine, genes, overfit.shares(engine.settled)) if overfit else None
    estimates = _estimates(fit, table, with_noise)
    # The targets that respond show how far genes stray from the programmes, which widens the errors.
    sure = np.where(np.abs(estimates.mean) > MIN_ERRORS * estimates.error, estimates.mean, 0)
    if len(used := _most_evident(table, sure)):
        straying = Factorisation(table.rows(used), sure[used], weights=given).run()
        estimates = _estimates(straying, table, with_noise)
    activities, errors = estimates
    if engine.settled.plan.adjust_for_guides and (controls := engine.test.of_control_guides()):
        activities, errors = _centred_on(fit.estimate(table.of_others(*controls)), activities, errors)
    return [pd.DataFrame(x, targets, weights.columns) for x in (activities, errors)]


def _centred_on(controls: Estimates, activities: np.ndarray, errors: np.ndarray) -> Estimates:
    """Take out the control guides' mean activity, as far as it exceeds its error.

    The adjustment for the number of guides takes from every target what many do too weakly to see in a gene.
    """
    mean = controls.mean.mean(axis=0)
    if len(controls.mean) == 1:
        # One guide may have an effect of its own, so its activity only widens the intervals.
        return Estimates(activities, np.sqrt(errors**2 + np.maximum(mean**2 - controls.error[0] ** 2, 0)))
    between = controls.mean.var(axis=0, ddof=1)
    variance = np.maximum(between, np.square(controls.error).mean(axis=0)) / len(controls.mean)
    share = np.maximum(1 - variance / (mean**2 + 1e-30), 0)
    return Estimates(activities - share * mean, np.sqrt(errors**2 + share * variance))


def _most_evident(table: ChangeTable, places: np.ndarray) -> np.ndarray:
    """Return the positions of the labels to fit the weights to."""
    evidence = pd.Series(table.n_cells * np.square(places).sum(axis=1))
    return np.flatnonzero((evidence > 0) & (evidence.rank(ascending=False, method="first") <= MAX_LABELS))


def _estimates(fit: Factorisation, table: ChangeTable, with_noise: Covariances | None) -> Estimates:
    def estimate(block: np.ndarray) -> Estimates:
        return fit.estimate(table.rows(block), map(with_noise, block) if with_noise else ())

    blocks = CellTable.blocks(np.arange(len(table.n_cells)), _LABELS_AT_ONCE)
    parts = each(estimate, [*blocks], "Finding activities", here=True)
    return Estimates(*map(np.vstack, zip(*parts, strict=True)))


def state_factors(fit: Factorisation, genes: pd.Index) -> Factors:
    """Return the programmes of a mixture, in which each state has its own at an activity of 1."""
    activities = fit.activities.mean
    states = pd.Index([f"state_{k + 1}" for k in range(len(activities))])
    return _factors(fit, Estimates(activities, 0 * activities), genes, states)


def _factors(fit: Factorisation, estimates: Estimates, genes: pd.Index, labels: pd.Index) -> Factors:
    return Factors(
        weights=rounded(fit.weights.mean / np.log(2), genes),
        probabilities=rounded(fit.weights.probability, genes),
        activities=rounded(estimates.mean, labels),
        standard_errors=rounded(estimates.error, labels),
    )


def distinct(means: np.ndarray) -> np.ndarray:
    """Return the columns, strongest first, without any that is zero or a mix of stronger ones."""
    kept: list[int] = []
    lengths = np.linalg.norm(means, axis=0)
    for column in np.argsort(-lengths, kind="stable"):
        fitted = means[:, kept] @ np.linalg.lstsq(means[:, kept], means[:, column], rcond=None)[0]
        if np.linalg.norm(means[:, column] - fitted) > _MIN_NOVELTY * lengths[column]:
            kept.append(int(column))
    return np.array(kept, int)
