"""What a response does to the size factors, which makes every other gene seem to move the opposite way."""

from __future__ import annotations

import numpy as np

# A gene has no say in a shift that is this many standard errors from its own change.
_REACH = 4
# Fold changes that are this close, in natural logs, are never told apart.
_RESOLUTION = 0.02
_CANDIDATES = np.linspace(0.02, 0.98, 49)
_VOTERS = 2000
_STEPS = 10


def size_shift(change: np.ndarray, variance: np.ndarray, share: np.ndarray) -> float:
    """Return the log fold change that the unchanged genes show, given each gene's ``share`` of the size.

    The unchanged genes are those around the most common fold change, as Tukey's biweight finds it. The shift
    is that of their summed counts, so it is zero, and has no noise, unless some gene stands apart.

    >>> change = np.r_[np.full(55, 0.25), np.full(45, -0.44)]
    >>> round(size_shift(change, np.full(100, 1e-3), np.ones(100)), 2)
    0.25
    """
    reach = _REACH * np.sqrt(variance + _RESOLUTION**2)
    voters = reach <= np.sort(reach)[:_VOTERS][-1]
    candidates = np.quantile(change[voters], _CANDIDATES)
    shift = candidates[_biweight((change[voters] - candidates[:, None]) / reach[voters]).sum(axis=1).argmax()]
    for _ in range(_STEPS):
        weight = share * _biweight((change - shift) / reach)
        if not weight.any():
            return 0.0
        shift = np.log(weight @ np.exp(change) / weight.sum())
    return float(shift)


def _biweight(x: np.ndarray) -> np.ndarray:
    return np.square(np.maximum(1 - x * x, 0))
