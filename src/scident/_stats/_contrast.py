"""A weighted sum of the logs of several means, which holds for few counts and for none."""

from __future__ import annotations

import numpy as np

_STEPS = 12
_TINY = 1e-9
# The multiplier stays under its bound by at least e to the minus this.
_CLOSEST = 25


def signed_deviance(weight: np.ndarray, mean: np.ndarray, step: np.ndarray, spread: np.ndarray) -> np.ndarray:
    r"""Return the signed root of the likelihood ratio statistic for :math:`\sum_j w_j \log \mu_j = 0`.

    The arrays are means by features, and the weights sum to zero. A mean is ``step`` times a negative
    binomial count :math:`y`, whose dispersion :math:`\phi` is ``spread``. With Lagrange's multiplier
    :math:`\lambda`, the nearest counts that meet the constraint are
    :math:`(y - \lambda w) / (1 + \lambda w \phi)`.

    >>> counts = np.array([[40.0], [10.0]])
    >>> signed_deviance(np.array([[1.0], [-1.0]]), counts, 1 + 0 * counts, 0 * counts).round(2).tolist()
    [4.39]
    """
    step = np.maximum(step, 1e-30)
    counts = mean / step + _TINY
    spread = spread + _TINY
    sign = np.sign((weight * np.log(counts * step)).sum(axis=0))
    weight = weight * np.where(sign < 0, -1, 1)
    bound = (np.where(weight > 0, counts, 1 / spread) / (np.abs(weight) + _TINY**2)).min(axis=0)
    # The constraint is nearly linear in the log of the distance from that bound.
    low, distance, high = np.outer([0, 0.3, _CLOSEST], np.ones_like(bound))
    for _ in range(_STEPS):
        pull = -bound * np.expm1(-distance) * weight
        fitted = (counts - pull) / (1 + pull * spread)
        left = (weight * np.log(fitted * step)).sum(axis=0)
        slope = (weight**2 * (1 / (counts - pull) + spread / (1 + pull * spread))).sum(axis=0)
        low, high = np.where(left > 0, [distance, high], [low, distance])
        distance = distance + left / (slope * bound * np.exp(-distance))
        distance = np.where((low <= distance) & (distance <= high), distance, (low + high) / 2)
    ratio = np.log1p(spread * (counts - fitted) / (1 + spread * fitted))
    deviance = counts * np.log(counts / fitted) - (counts + 1 / spread) * ratio
    # With this term, an inexact multiplier can only lower the statistic.
    deviance += pull * np.log(fitted * step)
    return sign * np.sqrt(np.maximum(2 * deviance.sum(axis=0), 0))
