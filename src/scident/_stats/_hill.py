"""The Hill curve through the means at each dose, with a profile interval for its EC50."""

from __future__ import annotations

import math
from typing import NamedTuple

import numba
import numpy as np
from scipy import special

_MIN_LOG_SLOPE = math.log(0.5)
_MAX_LOG_SLOPE = math.log(8)
_SLOPE_STEPS = 4
# The EC50 is sought this far beyond the doses, and first in steps of this size. Both are natural logs.
_BEYOND = math.log(100)
_STEP = 0.35
_REFINEMENTS = 10
_GOLDEN = (3 - math.sqrt(5)) / 2


def hill(doses: np.ndarray, log_ec50: np.ndarray | float, slope: np.ndarray | float) -> np.ndarray:
    """Return the share of the full response that the Hill equation gives.

    >>> hill(np.array([0, 1, 3]), 0.0, 2).round(2).tolist()
    [0.0, 0.5, 0.9]
    """
    return np.where(doses > 0, special.expit(slope * (np.log(np.where(doses > 0, doses, 1)) - log_ec50)), 0)


class Curves(NamedTuple):
    """For each feature, a curve from ``bottom`` to ``top``. An open interval ends at 0 or at infinity.

    ``fitted`` is features by doses.
    """

    ec50: np.ndarray
    low: np.ndarray
    high: np.ndarray
    slope: np.ndarray
    bottom: np.ndarray
    top: np.ndarray
    fitted: np.ndarray


def hill_curves(doses: np.ndarray, mean: np.ndarray, precision: np.ndarray, limit: np.ndarray) -> Curves:
    """Fit by generalised least squares, which rise by ``limit`` at the ends of the interval.

    ``doses`` rise from 0, ``mean`` is features by doses, and ``precision`` has each feature's matrix.
    """
    logs = np.r_[-np.inf, np.log(doses[1:])]
    start = logs[1] - _BEYOND
    stop = logs[-1] + _BEYOND
    grid = np.linspace(start, stop, round((stop - start) / _STEP) + 1)
    found = _fit_all(logs, grid, np.ascontiguousarray(mean), np.ascontiguousarray(precision), limit)
    ec50, low, high, slope = np.exp(found[:4])
    bottom, span = found[4:]
    fitted = bottom[:, None] + span[:, None] * hill(doses, found[0, :, None], slope[:, None])
    return Curves(ec50, low, high, slope, bottom, bottom + span, fitted)


class _Feature(NamedTuple):
    """What every curve of one feature shares. ``of_one`` and ``of_mean`` are products with the precision."""

    logs: np.ndarray
    precision: np.ndarray
    of_one: np.ndarray
    of_mean: np.ndarray
    total: float
    centre: float
    rise: np.ndarray


@numba.njit(cache=True, nogil=True)
def _linear_fit(feature: _Feature, log_ec50: float, log_slope: float) -> tuple[float, float, float]:
    """Return the squares, less those of a flat line; the bottom; and the span. No curve falls below zero."""
    logs, precision, of_one, of_mean, total, centre, rise = feature
    slope = math.exp(log_slope)
    mean_rise = 0.0
    for i in range(len(logs)):
        rise[i] = 1 / (1 + math.exp(min(slope * (log_ec50 - logs[i]), 700)))
        mean_rise += of_one[i] * rise[i] / total
    product = 0.0
    variance = 1e-200
    for i in range(len(logs)):
        rise[i] -= mean_rise
        product += of_mean[i] * rise[i]
        variance += precision[i, i] * rise[i] ** 2
        for j in range(i):
            variance += 2 * precision[i, j] * rise[i] * rise[j]
    span = product / variance
    level = centre
    rest = 1 - mean_rise
    if level + span * rest < 0:
        span = (product - total * rest * centre) / (variance + total * rest**2)
        level = -span * rest
    squares = span * (span * variance - 2 * product) + total * (level - centre) ** 2
    return squares, level - span * mean_rise, span


@numba.njit(cache=True, nogil=True)
def _probe(left: float, best: float, right: float) -> float:
    """Return the next point of a golden-section search."""
    return best + _GOLDEN * (right - best if right - best > best - left else left - best)


@numba.njit(cache=True, nogil=True)
def _narrowed(
    left: float, best: float, right: float, probe: float, better: bool
) -> tuple[float, float, float]:
    """Return the bracket and its best point after that."""
    if better:
        return (best, probe, right) if probe > best else (left, probe, best)
    return (left, best, probe) if probe > best else (probe, best, right)


@numba.njit(cache=True, nogil=True)
def _profile(feature: _Feature, log_ec50: float) -> tuple[float, float]:
    """Return the least squares at this EC50, and the log slope that gives them."""
    step = (_MAX_LOG_SLOPE - _MIN_LOG_SLOPE) / _SLOPE_STEPS
    least = np.inf
    best = 0.0
    for k in range(_SLOPE_STEPS + 1):
        squares = _linear_fit(feature, log_ec50, _MIN_LOG_SLOPE + k * step)[0]
        if squares < least:
            least = squares
            best = _MIN_LOG_SLOPE + k * step
    left = max(best - step, _MIN_LOG_SLOPE)
    right = min(best + step, _MAX_LOG_SLOPE)
    for _ in range(_REFINEMENTS):
        probe = _probe(left, best, right)
        squares = _linear_fit(feature, log_ec50, probe)[0]
        left, best, right = _narrowed(left, best, right, probe, squares < least)
        least = min(least, squares)
    return least, best


@numba.njit(cache=True, nogil=True)
def _end(feature: _Feature, best: float, outward: np.ndarray, profile: np.ndarray, most: float) -> float:
    """Return where the profile last passes ``most``, given its values on a grid that leads from ``best``."""
    last = len(outward) - 1
    while last >= 0 and profile[last] > most:
        last -= 1
    if last == len(outward) - 1:
        return np.inf
    inside = best if last < 0 else outward[last]
    outside = outward[last + 1]
    for _ in range(_REFINEMENTS):
        middle = (inside + outside) / 2
        if _profile(feature, middle)[0] > most:
            outside = middle
        else:
            inside = middle
    return outside


@numba.njit(cache=True, nogil=True)
def _fit_all(
    logs: np.ndarray, grid: np.ndarray, means: np.ndarray, precisions: np.ndarray, limits: np.ndarray
) -> np.ndarray:
    """Return, by features, the logs of the EC50, its ends and the slope; the bottom; and the span."""
    found = np.zeros((6, len(means)))
    profile = np.zeros(len(grid))
    for k in range(len(means)):
        feature = _prepared(logs, means[k], precisions[k])
        place = 0
        for i in range(len(grid)):
            profile[i] = _profile(feature, grid[i])[0]
            place = i if profile[i] < profile[place] else place
        least = profile[place]
        left, best, right = grid[max(place - 1, 0)], grid[place], grid[min(place + 1, len(grid) - 1)]
        for _ in range(_REFINEMENTS):
            probe = _probe(left, best, right)
            squares = _profile(feature, probe)[0]
            left, best, right = _narrowed(left, best, right, probe, squares < least)
            least = min(least, squares)
        above = place + (best > grid[place])
        low = _end(feature, best, grid[:above][::-1].copy(), profile[:above][::-1].copy(), least + limits[k])
        found[0, k] = best
        found[1, k] = -np.inf if low == np.inf else low
        found[2, k] = _end(feature, best, grid[above:], profile[above:], least + limits[k])
        found[3, k] = _profile(feature, best)[1]
        _, found[4, k], found[5, k] = _linear_fit(feature, best, found[3, k])
    return found


@numba.njit(cache=True, nogil=True)
def _prepared(logs: np.ndarray, mean: np.ndarray, precision: np.ndarray) -> _Feature:
    of_one = np.zeros(len(logs))
    of_mean = np.zeros(len(logs))
    total = 0.0
    weighted = 0.0
    for i in range(len(logs)):
        for j in range(len(logs)):
            of_one[i] += precision[i, j]
            total += precision[i, j]
            weighted += precision[i, j] * mean[j]
    for i in range(len(logs)):
        for j in range(len(logs)):
            of_mean[i] += precision[i, j] * (mean[j] - weighted / total)
    return _Feature(logs, precision, of_one, of_mean, total, weighted / total, np.zeros(len(logs)))
