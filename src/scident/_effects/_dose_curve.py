"""The mean at each dose, free of the blocks, and the variance between wells about a curve through them."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy import special

from scident._stats._hill import Curves, hill_curves
from scident._stats._moderation import likelihoods, posterior

from ._dose_wells import TINY, Series

_SCALING_STEPS = 4
_N_PARAMETERS = 3


class Means(NamedTuple):
    """Features by doses: the ``mean`` rate, and its ``precision`` matrix. ``floor`` is half a count."""

    mean: np.ndarray
    precision: np.ndarray
    floor: np.ndarray

    def log_ratios(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each dose's log fold change from the controls, and its standard error."""
        mean = np.maximum(self.mean, self.floor)
        covariance = np.linalg.inv(self.precision) / (mean[:, :, None] * mean[:, None])
        variance = np.einsum("gii->gi", covariance) + covariance[:, :1, 0] - 2 * covariance[:, 0]
        return np.log(mean / mean[:, :1])[:, 1:], np.sqrt(np.maximum(variance, 0))[:, 1:]


def _levels(series: Series) -> np.ndarray:
    return np.eye(len(series.doses))[series.level]


def _floor(series: Series) -> np.ndarray:
    return 0.5 / (_levels(series).T @ (1 / (series.count_step + TINY)))


def _expected(series: Series, by_dose: np.ndarray, alpha: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each well's mean, given its dose's, and the variance of its rate over that mean."""
    expected = np.maximum(by_dose, _floor(series))[series.level]
    for _ in range(2):
        weight = 1 / (series.count_step / expected + series.spread + alpha)
        ratio = series.rate / expected
        scale = (series.nuisance.blocks @ (weight * ratio) + 0.01) / (series.nuisance.blocks @ weight + 0.01)
        expected = expected * scale[series.nuisance.block]
    return expected, series.count_step / expected + series.spread


def dose_means(series: Series, alpha: np.ndarray, around: np.ndarray | None = None) -> Means:
    """Fit a mean for each dose beside a factor for each block, in a series that is ``relative``.

    The wells are weighted as if the means were ``around``, which is doses by features. By default that is
    the fit itself.
    """
    if around is None:
        around = np.ones((len(series.doses), series.rate.shape[1]))
        for _ in range(_SCALING_STEPS):
            around = dose_means(series, alpha, around).mean.T
    floor = _floor(series)
    around = np.maximum(around, floor)
    expected, noise = _expected(series, around, alpha)
    weight = 1 / (noise + alpha)
    ratio = series.rate / expected
    levels = np.array([series.nuisance.residuals(x[:, None], weight) for x in _levels(series).T])
    # The blocks take up a factor common to all doses. It is put back, as the mean of all wells gives it.
    totals = _levels(series).T @ weight
    gram = np.einsum("iwg,wj->ijg", levels * weight, _levels(series))
    gram = (gram + totals[:, None] * totals / totals.sum(axis=0)).T
    gram += 1e-9 * totals.T[:, :, None] * np.eye(len(totals))
    common = (weight * (ratio - 1)).sum(axis=0) / totals.sum(axis=0)
    products = np.einsum("iwg,wg->ig", levels, weight * ratio) + totals * common
    step = np.linalg.solve(gram, products.T[:, :, None])[:, :, 0]
    return Means(around.T * (1 + step), gram / (around.T[:, :, None] * around.T[:, None]), floor.T)


def without_blocks(series: Series, means: Means, alpha: np.ndarray) -> Series:
    """Return the series with each block's factor divided out."""
    by_dose = np.maximum(means.mean, means.floor).T
    factor = _expected(series, by_dose, alpha)[0] / by_dose[series.level]
    return series.divided(factor)


def fit_curves(
    series: Series, grid: np.ndarray, prior: np.ndarray, alpha: np.ndarray, scaled: np.ndarray
) -> tuple[Curves, np.ndarray]:
    """Fit Hill curves by reweighted least squares. Return them, and the variance between wells about them.

    ``prior`` is features by ``grid``, for that variance, and ``alpha`` is a first guess at it. ``scaled`` is
    wells by features: the part of each rate that an error in the size factors would scale.
    """
    means = dose_means(series, alpha)
    fitted = hill_curves(series.doses, means.mean, means.precision, np.zeros(len(alpha))).fitted
    for _ in range(2):
        alpha, df = _well_variance(series, fitted.T, alpha, grid, prior)
    means = dose_means(series, alpha, fitted.T)
    # All wells of a dose share one correction of their sizes, so its error does not average out.
    error = scaled.T * series.size_error @ _levels(series) / np.bincount(series.level)
    covariance = np.linalg.inv(means.precision) + error[:, None] ** 2 * np.eye(len(series.doses))
    precision = np.linalg.inv(covariance)
    curves = hill_curves(series.doses, means.mean, precision, special.stdtrit(df, 0.975) ** 2)
    return curves._replace(
        bottom=np.maximum(curves.bottom, means.floor[:, 0]),
        top=np.maximum(curves.top, means.floor[:, -1]),
        fitted=np.maximum(curves.fitted, means.floor),
    ), alpha


def _well_variance(
    series: Series, fitted: np.ndarray, alpha: np.ndarray, grid: np.ndarray, prior: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the variance between wells, and the degrees of freedom of a typical well's whole variance."""
    expected, noise = _expected(series, fitted, alpha)
    squares = series.nuisance.residuals(series.rate / expected, 1 / (noise + alpha)) ** 2
    free = max(series.df - _N_PARAMETERS, 0) / len(noise)
    logs = [-(free * np.log(noise + x) + (free > 0) * squares / (noise + x)).sum(axis=0) / 2 for x in grid]
    weights = posterior(likelihoods(np.transpose(logs)), prior)
    typical = np.median(noise, axis=0)
    precisions = 1 / (typical[:, None] + grid)
    mean = (weights * precisions).sum(axis=1)
    variance = (weights * (precisions / mean[:, None] - 1) ** 2).sum(axis=1)
    return np.maximum(1 / mean - typical, 0), np.clip(2 / (variance + TINY), 1, 1e6)
