"""Whether a response differs between groups of cells, such as cell types or days, and how large it is."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import special, stats

from scident._keys import OK
from scident._stats._fdr import MIN_PVALUE, qvalues, simes, two_sided

from ._contrasts import Term, common_columns, contrast, scaled, status_of
from ._effects import Effects

# A variance between cells has about these degrees of freedom.
_MAX_DF = 60
_RESPONDING_LEVEL = 0.05
# No gene weighs more in a strength than one with this variance.
_WEIGHT_FLOOR = 0.05


class Differences(NamedTuple):
    """For each feature, and for all together: the p-value for one fold change in all groups."""

    by_gene: np.ndarray
    pvalue: float


def differences(groups: Iterable[Sequence[Term]], n_features: int) -> Differences:
    """Contrast each group's terms with those of the largest group, and join the p-values by Simes' rule."""
    # The copies hold their samples only as long as this takes.
    tested = [[Term(x, replace(change)) for x, change in terms] for terms in groups if status_of(terms) == OK]
    tested.sort(key=lambda terms: -min(term.change.group.size for term in terms))
    pvalues, weights = np.full((2, max(len(tested), 1), n_features), np.nan)
    for row, terms in enumerate(tested[1:]):
        terms = [*terms, *scaled(tested[0], -1)]
        if len(columns := common_columns(terms)):
            pvalues[row, columns] = contrast(terms, columns).pvalue
            weights[row, columns] = np.min([x.each(x.fitted.weights, columns) for _, x in terms], axis=0)
    if np.isnan(pvalues).all():
        return Differences(pvalues[0], np.nan)
    return Differences(simes(pvalues.T), float(simes((pvalues * np.nanmean(weights) / weights).ravel())))


def _changes(groups: Sequence[Effects | None], name: str) -> tuple[list[int], np.ndarray]:
    """Return the groups that test a comparison, and its change, variance and p-value in each."""
    tested = {k: x for k, x in enumerate(groups) if x is not None and name in x.rows}
    values = np.full((3, len(tested), max((len(x.names) for x in tested.values()), default=0)), np.nan)
    for row, effects in enumerate(tested.values()):
        tests = effects.genes.rows(effects.rows[name])
        values[:, row, effects.columns] = tests.change, tests.variance, tests.pvalue
    values[:, :, np.isnan(values[0]).any(axis=0)] = np.nan
    return [*tested], values


def root_mean_square(change: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """Return that of each row of log changes, less their noise. A feature has one weight in all rows."""
    weight = 1 / (variance.max(axis=0) + _WEIGHT_FLOOR)
    return np.sqrt(np.maximum((np.square(change) - variance) @ weight, 0) / max(weight.sum(), 1e-30))


def strengths(groups: Sequence[Effects | None], name: str, without: np.ndarray) -> np.ndarray:
    """Return each group's root mean square log change, in the responding features but ``without``."""
    found = np.full(len(groups), np.nan)
    tested, (change, variance, pvalue) = _changes(groups, name)
    if tested:
        responding = np.any([qvalues(row) <= _RESPONDING_LEVEL for row in pvalue], axis=0)
        responding[without] = False
        found[tested] = root_mean_square(change[:, responding], variance[:, responding])
    return found


def agreement(groups: Sequence[Effects | None], name: str) -> np.ndarray:
    """Regress each group's changes on the others' mean, in the features that lead in those others."""
    found = np.full(len(groups), np.nan)
    tested, values = _changes(groups, name)
    change, variance, _ = values[:, :, np.isfinite(values[0]).all(axis=0)]
    weight = 1 / (variance + _WEIGHT_FLOOR)
    sums = np.array([weight, weight * change, weight**2 * variance])
    for row, (total, weighted, noise) in enumerate(
        sums.sum(axis=1) - sums.transpose(1, 0, 2) if len(tested) > 1 else ()
    ):
        pvalue = two_sided(weighted / np.sqrt(noise))
        leading = np.argsort(pvalue)[: max((pvalue * len(pvalue) <= _RESPONDING_LEVEL).sum(), 1)]
        others = (weighted / total)[leading]
        found[tested[row]] = (weighted[leading] @ change[row, leading]) / (weighted[leading] @ others + 1e-30)
    return found


def heterogeneity(change: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """Return the p-value of Cochran's Q for each column of groups' estimates. NaN is left out.

    Variances are estimates, so each deviation is first turned from Student's t into the normal deviate that
    is as rare.

    >>> heterogeneity(np.array([[0.0, 0.0], [0.0, np.nan]]), np.ones((2, 2))).tolist()
    [1.0, nan]
    """
    weight = np.nan_to_num(np.isfinite(change) / variance)
    total = np.maximum(weight.sum(axis=0), 1e-30)
    # A group is part of the mean that it deviates from.
    own = np.maximum(1 - weight / total, 1e-12)
    deviation = np.nan_to_num(
        np.abs(change - np.nansum(weight * change, axis=0) / total) * np.sqrt(weight / own)
    )
    normal = special.ndtri(np.maximum(special.stdtr(_MAX_DF, -deviation), MIN_PVALUE))
    q = (own * np.square(normal)).sum(axis=0)
    return np.maximum(stats.chi2.sf(q, np.count_nonzero(weight, axis=0) - 1), MIN_PVALUE)
