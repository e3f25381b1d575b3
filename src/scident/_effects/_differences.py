"""Whether a response differs between groups of cells, such as cell types or days."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from scipy import special, stats

from scident._stats._fdr import MIN_PVALUE, any_part, qvalues, simes
from scident._stats._normalisation import RESOLUTION

if TYPE_CHECKING:
    from ._engine import Engine

# A gene is compared in the groups where a common fold change would leave each side this many counts.
_MIN_COUNTS = 5
# A variance between cells has about these degrees of freedom. Other genes add the second to replicates'.
_MAX_DF = 60
_PRIOR_DF = 10
_POOLING_STEPS = 3
_RESPONDING_LEVEL = 0.05
# No gene weighs more in a strength than one with this variance.
_WEIGHT_FLOOR = 0.05


class Differences(NamedTuple):
    """One target's response across the groups.

    Attributes
    ----------
    by_gene, pvalue
        For each gene of the screen, and for all together: the p-value for one fold change in all groups.
    strength
        For each group, the root mean square log change of the genes that respond in any.
    """

    by_gene: np.ndarray
    pvalue: float
    strength: np.ndarray


def heterogeneity(change: np.ndarray, variance: np.ndarray, df: np.ndarray | float = np.inf) -> np.ndarray:
    """Return the p-value of Cochran's Q for each column of groups' estimates. NaN is left out.

    Variances are estimates, with ``df`` degrees of freedom. So each deviation is first turned from Student's
    t into the normal deviate that is as rare.

    >>> heterogeneity(np.array([[0.0, 0.0], [0.0, np.nan]]), np.ones((2, 2))).tolist()
    [1.0, nan]
    """
    weight = np.nan_to_num(np.isfinite(change) / variance)
    # A group is part of the mean that it deviates from.
    own = np.maximum(1 - weight / np.maximum(weight.sum(axis=0), 1e-30), 1e-12)
    deviation = np.nan_to_num(np.abs(change - _pooled(change, variance)) * np.sqrt(weight / own))
    normal = special.ndtri(np.maximum(special.stdtr(np.minimum(df, _MAX_DF), -deviation), MIN_PVALUE))
    q = (own * np.square(normal)).sum(axis=0)
    return np.maximum(stats.chi2.sf(q, np.count_nonzero(weight, axis=0) - 1), MIN_PVALUE)


def _pooled(change: np.ndarray, variance: np.ndarray) -> np.ndarray:
    weight = np.nan_to_num(np.isfinite(change) / variance)
    return np.nansum(weight * change, axis=0) / np.maximum(weight.sum(axis=0), 1e-30)


def differences(engines: list[Engine | None], targets: Iterable[str], n_genes: int) -> Iterator[Differences]:
    """Compare each target's fold changes between the groups that these engines test."""
    for target in targets:
        values = np.full((8, len(engines), n_genes), np.nan)
        df = np.full((len(engines), 1), np.inf)
        for group, engine in enumerate(engines):
            if engine is not None and (row := engine.rows.get(target)) is not None:
                df[group] = engine.df[engine.table.index.get_loc(target)] + _PRIOR_DF
                tests = engine.genes.rows(row)
                values[:, group, engine.columns] = [
                    tests.change,
                    tests.variance,
                    tests.score,
                    qvalues(tests.pvalue),
                    tests.mean,
                    tests.baseline,
                    tests.count_step,
                    tests.reference_variance,
                ]
        yield _compare(df, *values)


def _deviance_factor(log_ratio: np.ndarray) -> np.ndarray:
    """Return what scales a count's variance so that its squared log ratio gives Poisson's deviance."""
    x = np.where(np.abs(log_ratio) < 1e-3, 1e-3, np.clip(log_ratio, -30, 30))
    return x**2 / (2 * (x * np.exp(x) - np.expm1(x)))


def _compare(
    df: np.ndarray,
    change: np.ndarray,
    variance: np.ndarray,
    score: np.ndarray,
    qvalue: np.ndarray,
    mean: np.ndarray,
    baseline: np.ndarray,
    step: np.ndarray,
    reference_variance: np.ndarray,
) -> Differences:
    variance = variance + RESOLUTION**2
    apart_from_counting = np.maximum(variance - step / (mean + step / 2 + 1e-30), RESOLUTION**2)
    under_null = variance
    for _ in range(_POOLING_STEPS):
        common = _pooled(change, under_null)
        n_expected = baseline * np.exp(common) / (step + 1e-30) + 1e-30
        under_null = apart_from_counting + _deviance_factor(change - common) / n_expected
    measured = (n_expected >= _MIN_COUNTS) & (reference_variance <= 1 / _MIN_COUNTS)
    by_gene = heterogeneity(np.where(measured, change, np.nan), under_null, df)
    by_gene = np.maximum(by_gene, any_part(score))

    tested = np.isfinite(change).any(axis=1)
    strength = np.full(len(change), np.nan)
    if tested.any():
        responding = (qvalue <= _RESPONDING_LEVEL).any(axis=0) & np.isfinite(change[tested]).all(axis=0)
        weight = 1 / (variance[tested][:, responding].max(axis=0) + _WEIGHT_FLOOR)
        squares = (np.square(change) - variance)[tested][:, responding] @ weight
        strength[tested] = np.sqrt(np.maximum(squares, 0) / max(weight.sum(), 1e-30))
    return Differences(by_gene, float(simes(by_gene)) if np.isfinite(by_gene).any() else np.nan, strength)
