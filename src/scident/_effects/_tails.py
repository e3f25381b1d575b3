"""From statistics to p-values, and from several p-values to one."""

from __future__ import annotations

import math

import numba
import numpy as np
from scipy import special, stats

MIN_PVALUE = 1e-300
# The jumps may hold this share of the variance at most, which keeps every value of the statistic possible.
_MAX_JUMP_SHARE = 0.9


@numba.vectorize(cache=True)
def normal_score(z: float, third: float, fourth: float, share: float) -> float:
    r"""Return the normal deviate that is as extreme as ``z`` is among random draws of cells.

    Each cell is drawn with chance :math:`f`, the ``share``. ``third`` and ``fourth`` are the cells' summed
    cumulants times :math:`f (1 - f)`, in the units of ``z``. The cells are taken as a normal bulk, with a
    share :math:`\rho` of the variance in :math:`m` jumps of size :math:`a`, which match those cumulants:

    .. math:: K(t) = (1 - \rho) t^2 / 2 + m (\log(1 - f + f e^{a t}) - f a t).

    That fits rare counts, and one outlying cell. On the side of the long tail the jumps are Poisson, with the
    same skew, so that ``z`` cannot outrun them. The tail is the saddlepoint approximation (Barndorff-Nielsen
    1986), or the signed root of the deviance where that is less extreme.
    """
    jump = fourth / max(abs(third), 1e-30)
    if z * third * (1 - 2 * share) > 0:
        third *= 1 - 2 * share
        share = 1e-6
    if abs(third) < 1e-6 or abs(z) < 1e-3:
        return z
    jump = math.copysign(max(jump, abs(third) / _MAX_JUMP_SHARE), third)
    in_jumps = third / jump
    n_jumps = in_jumps / (share * (1 - share) * jump**2)
    odds = math.log(share / (1 - share))
    low = min(z / (1 - in_jumps), 0.0)
    high = max(z / (1 - in_jumps), 0.0)
    t = z / (1 + abs(z * third) / 2)
    for _ in range(100):
        drawn = 1 / (1 + math.exp(min(-odds - jump * t, 700)))
        excess = (1 - in_jumps) * t + n_jumps * jump * (drawn - share) - z
        curvature = 1 - in_jumps + n_jumps * jump**2 * drawn * (1 - drawn)
        if abs(excess) < 1e-6 * abs(z):
            break
        if excess > 0:
            high = t
        else:
            low = t
        t -= excess / curvature
        if not low < t < high:
            t = (low + high) / 2
    tilt = odds + jump * t
    of_jump = math.log1p(-share) + max(tilt, 0.0) + math.log1p(math.exp(-abs(tilt))) - share * jump * t
    root = math.sqrt(max(2 * (t * z - (1 - in_jumps) * t * t / 2 - n_jumps * of_jump), 1e-30))
    corrected = root + math.log(abs(t) * math.sqrt(curvature) / root) / root
    return math.copysign(min(root, max(corrected, 1e-6 * root)), z)


def two_sided(score: np.ndarray) -> np.ndarray:
    """Return the p-values of normal deviates. None is zero."""
    return np.maximum(2 * special.ndtr(-np.abs(score, dtype=float)), MIN_PVALUE)


def simes(pvalues: np.ndarray, n_tests: int | None = None) -> np.ndarray:
    """Return, along the last axis, Simes' p-value for no test having an effect: the smallest q-value.

    NaN is left out. If these are the smallest of more tests, ``n_tests`` says of how many.

    >>> simes(np.array([[0.01, 0.5, np.nan], [0.04, 0.03, 0.045]])).round(3).tolist()
    [0.02, 0.045]
    """
    ranks = np.arange(1, pvalues.shape[-1] + 1)
    smallest = np.nanmin(np.sort(pvalues) / ranks, axis=-1)
    return np.clip(smallest * (n_tests or (~np.isnan(pvalues)).sum(axis=-1)), MIN_PVALUE, 1)


def qvalues(pvalues: np.ndarray) -> np.ndarray:
    """Adjust p-values by Benjamini and Hochberg's rule, leaving out NaN."""
    tested = ~np.isnan(pvalues)
    adjusted = np.full(len(pvalues), np.nan)
    adjusted[tested] = stats.false_discovery_control(pvalues[tested])
    return adjusted
