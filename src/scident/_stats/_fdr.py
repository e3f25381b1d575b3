"""From several p-values to one, and to q-values."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from scipy import special

from scident._workers import runs

MIN_PVALUE = 1e-300
# A 95% interval reaches so many standard errors each way.
Z = float(special.ndtri(0.975))
_RUN = 2**18
# A twofold change first stands out among thousands of genes at about so many counts on each side.
_ENOUGH_COUNTS = 30


def two_sided(score: np.ndarray) -> np.ndarray:
    """Return the p-values of normal deviates. None is zero."""
    return np.maximum(2 * special.ndtr(-np.abs(score, dtype=float)), MIN_PVALUE)


def deviate(pvalue: np.ndarray) -> np.ndarray:
    """Return the positive normal deviates that have these two-sided p-values."""
    return -special.ndtri(pvalue / 2)


def power_weights(n_counts: np.ndarray) -> np.ndarray:
    """Share the error rate among genes by the counts that each expects. Divide their p-values by the result.

    The weights average 1, so the error rate holds if the labels had no say in them (Genovese et al. 2006).
    """
    weights = (n_counts + 1) / (n_counts + _ENOUGH_COUNTS)
    return weights / weights.mean()


def simes(pvalues: np.ndarray) -> np.ndarray:
    """Return, along the last axis, Simes' p-value for no test having an effect: the smallest q-value.

    NaN is left out.

    >>> simes(np.array([[0.01, 0.5, np.nan], [0.04, 0.03, 0.045]])).round(3).tolist()
    [0.02, 0.045]
    """
    ranks = np.arange(1, pvalues.shape[-1] + 1)
    smallest = np.fmin.reduce(np.sort(pvalues) / ranks, axis=-1)
    return np.clip(smallest * (~np.isnan(pvalues)).sum(axis=-1), MIN_PVALUE, 1)


def qvalues(pvalues: np.ndarray) -> np.ndarray:
    """Adjust p-values by Benjamini and Hochberg's rule, leaving out NaN."""
    pvalues = np.asarray(pvalues, float)
    return adjustment(pvalues[~np.isnan(pvalues)])(pvalues)


def among_families(within: np.ndarray, own: float, families: np.ndarray) -> np.ndarray:
    """Return the q-values of one family's tests, by Benjamini and Bogomolov's (2014) rule.

    At the FDR at which a share of the families shows anything, each of those is tested at that share of the
    FDR. ``within`` is adjusted within the family, whose q-value among the sorted ``families`` is ``own``.

    >>> among_families(np.array([0.001, 0.02]), 0.002, np.array([0.002, 0.9])).tolist()
    [0.002, 0.04]
    """
    shares = np.arange(1, len(families) + 1) / len(families)
    last = np.searchsorted(families * shares, within)
    places = np.clip([last - 1, last], 0, len(families) - 1)
    return np.clip(np.maximum(families[places], within / shares[places]).min(axis=0), own, 1)


def adjustment(pvalues: np.ndarray, n_tests: int | None = None) -> Callable[[np.ndarray], np.ndarray]:
    """Return Benjamini and Hochberg's q-value as a function of any of these p-values, which it sorts.

    That is a step function, and only its steps are kept. Of ``n_tests``, those not given count as 1.
    """
    pvalues.sort()
    steps = [np.array([[np.nan, np.inf], [np.nan, 1.0]])]
    for run in reversed(runs(len(pvalues), _RUN)):
        own = pvalues[run][::-1]
        ratios = own * (n_tests or len(pvalues)) / np.arange(run.stop, run.start, -1)
        lower = ratios < np.minimum.accumulate(np.r_[steps[-1][1, -1], ratios[:-1]])
        if lower.any():
            steps.append(np.array([own[lower], ratios[lower]]))
    ends, adjusted = np.hstack(steps)[:, ::-1].copy()
    return lambda pvalue: adjusted[np.searchsorted(ends, pvalue)]
