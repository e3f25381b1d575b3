"""Does a feature rise or fall with the dose? Wells are the unit."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy import special, stats

from scident._stats._fdr import simes
from scident._stats._hill import hill
from scident._stats._moderation import averaged_pvalues, likelihoods, posterior, typical

from ._dose_wells import TINY, Series

_MAX_SHAPES = 6
_SHAPE_SLOPE = 1.5


class Trend(NamedTuple):
    """Each feature's ``pvalue``, and the posterior of its variance between wells, as features by grid."""

    pvalue: np.ndarray
    weights: np.ndarray
    any_feature: float


def shapes(doses: np.ndarray) -> np.ndarray:
    """Return doses by candidate curves, from one that the lowest dose saturates to one that none does."""
    logs = np.log(doses[1:])
    margin = (logs[-1] - logs[0]) / max(len(logs) - 1, 1) / 2
    midpoints = np.linspace(logs[0] - margin, logs[-1] + margin, min(len(logs) + 1, _MAX_SHAPES))
    return hill(doses[:, None], midpoints, _SHAPE_SLOPE)


def relative(series: Series) -> Series:
    """Return the series in units of each block's mean rate, which is its fit if the dose does nothing."""
    information = 1 / (series.count_step + series.spread * series.rate.mean(axis=0) + TINY)
    blocks = series.nuisance.blocks
    mean = (blocks @ (information * series.rate) / (blocks @ information))[series.nuisance.block]
    # A block with no counts says nothing.
    scale = np.where(mean > 0, mean, 1e-6 * series.count_step + TINY)
    return series.divided(scale)._replace(rate=np.where(mean > 0, series.rate / scale, 1))


def shape_likelihoods(series: Series, grid: np.ndarray) -> np.ndarray:
    """Return shapes by features by grid: the restricted likelihood of the variance between wells.

    The series is :func:`relative`.
    """
    noise = series.count_step + series.spread
    regressions = map(series.nuisance.testing, shapes(series.doses)[series.level].T)
    return np.array([regression.log_likelihood(series.rate, noise, grid) for regression in regressions])


def best_shape(log_likelihoods: np.ndarray) -> np.ndarray:
    """Return features by grid: the likelihood with the shape unknown, and all equally likely."""
    return likelihoods(special.logsumexp(log_likelihoods, axis=0))


def trend_test(series: Series, grid: np.ndarray, prior: np.ndarray) -> Trend:
    """Test the contrast of each candidate curve in a :func:`relative` series, and join their p-values.

    ``prior`` is that of the variance between wells.
    """
    noise = series.count_step + series.spread
    logs = shape_likelihoods(series, grid)
    pvalues = []
    for shape, log_likelihood in zip(shapes(series.doses).T, logs, strict=True):
        weights = posterior(likelihoods(log_likelihood), prior)
        regression = series.nuisance.testing(shape[series.level])
        alpha = typical(weights, grid)
        change, sampling, load = regression.coefficient(series.rate, noise, alpha)
        # The wells' own cells know of an outlying cell, and of the long tail of few counts.
        own = np.square(regression.contrast(1 / (noise + alpha))) * series.own_noise
        sampling = np.maximum(sampling, own.sum(axis=0)) + TINY
        pvalues.append(averaged_pvalues(change / np.sqrt(sampling), load / sampling, weights, grid))
    joined = _cauchy(np.array(pvalues))
    return Trend(joined, posterior(best_shape(logs), prior), float(simes(joined)))


def _cauchy(pvalues: np.ndarray) -> np.ndarray:
    """Join the rows by Cauchy's rule, which loses little when they are correlated (Liu and Xie 2020)."""
    # Without the cap, one contrast that happens to be zero would cancel all the others.
    return stats.cauchy.sf(stats.cauchy.isf(np.minimum(pvalues, 0.99)).mean(axis=0))
