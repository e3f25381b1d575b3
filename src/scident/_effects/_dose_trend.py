"""Does a feature rise or fall with the dose? Wells are the unit."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy import special, stats

from ._dose_hill import hill
from ._dose_wells import TINY, Series
from ._mixtures import any_gene_pvalue, averaged_pvalues, likelihoods, posterior
from ._tails import simes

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


def typical(weights: np.ndarray, grid: np.ndarray) -> np.ndarray:
    """Return each feature's variance between wells, given its posterior: the geometric mean."""
    return np.exp(weights @ np.log(grid + grid[1])) - grid[1] / 2


def relative(series: Series) -> Series:
    """Return the series in units of each block's mean rate, which is its fit if the dose does nothing."""
    information = 1 / (series.count_step + series.spread * series.rate.mean(axis=0) + TINY)
    blocks = series.blocks
    mean = (blocks @ (information * series.rate) / (blocks @ information))[series.block]
    # A block with no counts says nothing.
    scale = np.where(mean > 0, mean, 1e-6 * series.count_step + TINY)
    return series._replace(
        rate=np.where(mean > 0, series.rate / scale, 1),
        count_step=series.count_step / scale,
        own_noise=series.own_noise / scale**2,
    )


def shape_likelihoods(series: Series, grid: np.ndarray) -> np.ndarray:
    """Return shapes by features by grid: the restricted likelihood of the variance between wells.

    The series is :func:`relative`.
    """
    columns = shapes(series.doses)[series.level]
    noise = series.count_step + series.spread
    logs = []
    for alpha in grid:
        weight = 1 / (noise + alpha)
        fit = series.equations(series.rate, weight, columns)
        length = np.maximum(np.einsum("iig->ig", fit.gram), TINY)
        residual = fit.squares - fit.products**2 / length
        logs.append(np.log(weight).sum(axis=0) - fit.log_determinant - np.log(length) - residual)
    return np.stack(logs, axis=-1) / 2


def best_shape(log_likelihoods: np.ndarray) -> np.ndarray:
    """Return features by grid: the likelihood with the shape unknown, and all equally likely."""
    return likelihoods(special.logsumexp(log_likelihoods, axis=0))


def trend_test(series: Series, grid: np.ndarray, prior: np.ndarray, prior_df: float) -> Trend:
    """Test the contrast of each candidate curve in a :func:`relative` series, and join their p-values.

    ``prior`` is that of the variance between wells, and was fitted with ``prior_df`` degrees of freedom.
    """
    noise = series.count_step + series.spread
    logs = shape_likelihoods(series, grid)
    pvalues = []
    overall = []
    for shape, log_likelihood in zip(shapes(series.doses).T, logs, strict=True):
        weights = posterior(likelihoods(log_likelihood), prior)
        weight = 1 / (noise + typical(weights, grid))
        contrast = weight * series.centred(shape[series.level, None], weight)
        squares = contrast**2
        # The wells' own cells know of an outlying cell, and of the long tail of few counts.
        sampling = np.maximum(*(np.einsum("wg,wg->g", squares, x) for x in (noise, series.own_noise))) + TINY
        inputs = (
            np.einsum("wg,wg->g", contrast, series.rate - 1) / np.sqrt(sampling),
            squares.sum(axis=0) / sampling,
            weights,
            grid,
        )
        pvalues.append(averaged_pvalues(*inputs))
        overall.append(any_gene_pvalue(pvalues[-1], *inputs, prior_df))
    return Trend(
        _cauchy(np.array(pvalues)), posterior(best_shape(logs), prior), float(simes(np.array(overall)))
    )


def _cauchy(pvalues: np.ndarray) -> np.ndarray:
    """Join the rows by Cauchy's rule, which loses little when they are correlated (Liu and Xie 2020)."""
    # Without the cap, one contrast that happens to be zero would cancel all the others.
    return stats.cauchy.sf(stats.cauchy.isf(np.minimum(pvalues, 0.99)).mean(axis=0))
