"""The tail of a permutation test, without permuting."""

from __future__ import annotations

import math

import numba
import numpy as np

# So much of the variance is taken as normal at the least, which keeps every value of the score possible.
_MIN_NORMAL = 0.01
_STEPS = 60
# In standard deviations. The deviance is wrong by only the square of this.
_TOLERANCE = 3e-3


@numba.njit(cache=True, nogil=True, error_model="numpy")
def normal_score(z: float, value: np.ndarray, count: np.ndarray, chance: np.ndarray) -> float:
    r"""Return the normal deviate that is as extreme as ``z`` is among random draws of cells.

    There are ``count`` cells with each ``value``, in standard deviations of the score, and each is drawn with
    its ``chance``. The variance :math:`v` that they leave is normal, so the cumulant generating function is

    .. math:: K(t) = v t^2 / 2 + \sum_j n_j \left(\log(1 - f_j + f_j e^{t x_j}) - f_j t x_j\right).

    The tail is the saddlepoint approximation (Barndorff-Nielsen 1986), or the signed root of the deviance
    where that is less extreme.
    """
    normal = 1.0
    skew = 0.0
    for j in range(len(value)):
        variance = count[j] * chance[j] * (1 - chance[j]) * value[j] ** 2
        normal -= variance
        skew += variance * (1 - 2 * chance[j]) * value[j]
    normal = max(normal, _MIN_NORMAL)
    sign = math.copysign(1, z)
    low = 0.0
    high = abs(z) / normal
    t = min(abs(z) / (1 + max(z * skew, 0) / 2), 3.0)
    curvature = 1.0
    for _ in range(_STEPS):
        slope = normal * t
        curvature = normal
        for j in range(len(value)):
            x = sign * value[j]
            drawn = chance[j] / (chance[j] + (1 - chance[j]) * math.exp(min(-t * x, 700)))
            slope += count[j] * x * (drawn - chance[j])
            curvature += count[j] * x * x * drawn * (1 - drawn)
        if abs(slope - abs(z)) < _TOLERANCE * math.sqrt(curvature):
            break
        if slope > abs(z):
            high = t
        else:
            low = t
        t += (abs(z) - slope) / curvature
        if not low < t < high:
            t = (low + high) / 2
    cumulant = normal * t * t / 2
    for j in range(len(value)):
        tilt = t * sign * value[j]
        top = max(tilt, 0.0)
        unlikely = chance[j] if tilt < 0 else 1 - chance[j]
        cumulant += count[j] * (top + math.log1p(unlikely * math.expm1(-abs(tilt))) - chance[j] * tilt)
    root = math.sqrt(max(2 * (t * abs(z) - cumulant), 1e-12))
    corrected = root + math.log(t * math.sqrt(curvature) / root) / root
    return sign * min(root, max(corrected, root / 2))
