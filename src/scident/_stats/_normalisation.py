"""What a response does to the size factors, which makes every other gene seem to move the opposite way."""

from __future__ import annotations

import numpy as np

# Where many genes respond, size factors are known no better than this, in natural logs.
RESOLUTION = 0.03
# A gene has no say in a shift that is this many standard deviations from its own change.
_REACH = 4
# The spread between unchanged genes is one of these, in natural logs.
_SPREADS = np.geomspace(0.02, 1, 18)
# Half of the genes lie this many standard deviations from their centre, and half as many are asked for.
_QUARTILE = 0.6745
# Only so many genes take part, since the log ratio of a few counts is biased. The most precise find the mode.
_GENES = 2000
_PRECISE_GENES = 200
_CANDIDATES = np.linspace(0.02, 0.98, 49)
_STEPS = 10
# A change of so many standard errors is clear enough to be kept out of a shift.
_CLEAR = 4
# Unclear changes are taken to lie in genes with this share of the counts, all in one direction.
_UNCLEAR_SHARE = 0.25


def size_shift(change: np.ndarray, variance: np.ndarray, abundance: np.ndarray) -> tuple[float, float]:
    """Return the log fold change that the unchanged genes show, and its variance.

    The unchanged genes are those around the most common fold change, as Tukey's biweight finds it. They weigh
    by their precision. The more they spread, the more equally they weigh, as in a median of ratios.

    >>> change = np.r_[np.full(55, 0.25), np.full(45, -0.44)]
    >>> round(size_shift(change, np.full(100, 1e-3), np.ones(100))[0], 2)
    0.25
    """
    used = abundance >= np.sort(abundance)[-_GENES:][0]
    change, variance = change[used], variance[used]
    precise = variance <= np.sort(variance)[:_PRECISE_GENES][-1]
    candidates = np.quantile(change[precise], _CANDIDATES)[:, None]
    for spread in _SPREADS:
        error = np.sqrt(variance[precise] + spread**2)
        deviations = (change[precise] - candidates) / error
        best = _biweight(deviations).sum(axis=1).argmax()
        if np.average(np.abs(deviations[best]) < _QUARTILE, weights=1 / error) >= 0.25:
            break
    shift = candidates[best, 0]
    # If all genes spread, and not just half of them, that found half of their spread.
    spread = 2 * spread - _SPREADS[0]
    for _ in range(_STEPS):
        weight = _biweight((change - shift) / np.sqrt(variance + spread**2)) / (variance + spread**2)
        weight /= max(weight.sum(), 1e-30)
        shift = weight @ change
    return float(shift), float(weight**2 @ (variance + spread**2))


def hidden_shift(score: np.ndarray, variance: np.ndarray) -> float:
    r"""Return the square of the shift that changes too weak to tell from the unchanged genes may cause.

    If the share :math:`f` of the counts changes by :math:`c`, the sizes shift by :math:`f c`, and the genes
    spread with the variance :math:`f (1 - f) c^2` beyond their noise. That is measured, and one standard
    error is taken off.
    """
    precision = (np.abs(score) < _CLEAR) / variance.astype(float)
    total = max(precision @ precision, 1e-30)
    spread = precision @ (np.square(score) - 1) / total - np.sqrt(2 / total)
    return float(np.clip(spread * _UNCLEAR_SHARE / (1 - _UNCLEAR_SHARE), 0, RESOLUTION**2))


def _biweight(deviation: np.ndarray) -> np.ndarray:
    return np.square(np.maximum(1 - np.square(deviation / _REACH), 0))
