"""Choosing axes from the labels' contrasts, and the linear map from genes to them."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy import linalg, stats

from scident._effects import leading, read_out
from scident._workers import each

from ._summary import Summary
from ._varimax import varimax

# An axis must beat them all, so null data give one in 2.5% of screens.
_PERMUTATIONS = 39
# In a table of this many labels by genes each is slow, and they differ little. An axis must then beat a few
# by their range. Null data do so in 1 of 90 screens if the tail is exponential; Tracy and Widom's is lighter.
_LARGE_TABLE = 2**23
_FEW_PERMUTATIONS = 9
# A label whose shift is not significant at this level gets a mean of zero, and so nothing to memorise.
_LABEL_LEVEL = 1e-3
# In a map to given means, a squared score of a gene on a programme is shrunk by this much.
_ENTRY_NOISE = 5


class Axes(NamedTuple):
    """``expression @ weights - origin`` centres controls at zero, and each label at its row of ``means``."""

    means: np.ndarray
    weights: np.ndarray
    origin: np.ndarray


def find_axes(summary: Summary, max_axes: int) -> tuple[Axes, int]:
    """Return the directions in which labels differ more than shuffled labels do, and how many there are.

    Cells have unit covariance about their label. Axes are ordered by the spread of the labels, weighted by
    their sizes, and signed so that the label with the most evidence on an axis is positive. The number
    found is counted up to one more than ``max_axes``, to show whether some were cut.
    """
    sums = summary.contrasts.sums
    n_possible = min(int(np.count_nonzero(summary.sizes)) - 1, sums.shape[1])
    values, patterns = leading(summary.contrasts, min(max_axes + 1, n_possible))
    n_found = int((values > _threshold(summary, values.max(initial=0))).sum())
    if not n_found:
        return Axes(np.zeros((summary.n_groups - 1, 0)), np.zeros((sums.shape[1], 0)), np.zeros(0)), 0

    weights = summary.whiten.weights(read_out(sums, patterns[:, : min(n_found, max_axes)]))
    shifts, within, origin = summary.project(weights)
    sizes = summary.sizes[:-1]
    within += 1e-9 * np.trace(within) * np.eye(len(within))
    rotation = linalg.eigh(shifts.T * sizes @ shifts, within)[1][:, ::-1]
    evidence = shifts @ rotation * np.sqrt(sizes)[:, None]
    rotation = rotation * np.sign(evidence[np.abs(evidence).argmax(axis=0), np.arange(len(within))])
    means = shifts @ rotation
    statistic = np.square(means).sum(axis=1) / (1 / np.maximum(sizes, 1) + 1 / summary.sizes[-1])
    kept = statistic > stats.chi2.isf(_LABEL_LEVEL, len(within))
    means *= (kept * (1 - len(within) / np.maximum(statistic, 1e-9)))[:, None]
    return Axes(means + 0.0, weights @ rotation, origin @ rotation), n_found


def _threshold(summary: Summary, largest: float) -> float:
    """Return the eigenvalue that an axis must beat, or one that shows the ``largest`` to be chance."""
    rng = np.random.default_rng(0)
    is_large = summary.contrasts.sums.size > _LARGE_TABLE
    shuffles = [summary.shuffled(rng) for _ in range(_FEW_PERMUTATIONS if is_large else _PERMUTATIONS)]

    def top(labels: np.ndarray) -> float:
        return leading(summary.relabelled(labels), 1)[0][0] * (1 + 1e-6)

    draws = [0.0]
    # A large table is held once, and its products use all cores by themselves.
    for draw in map(top, shuffles) if is_large else each(top, shuffles, "Shuffling", here=True):
        draws.append(draw)
        if largest <= max(draws):
            break
    return max(draws) + (np.ptp(draws[1:]) if is_large else 0)


def map_to_means(summary: Summary, means: np.ndarray, *, rescale: bool = False) -> Axes:
    """Return the linear map that best takes each label to a given mean. Rows with a NaN are not used.

    To ``rescale`` is to put each axis of the means in units of the noise between cells first.
    """
    known = ~np.isnan(means).any(axis=1)
    targets, root = (
        np.where(known[:, None], means, 0),
        np.sqrt(summary.sizes * np.append(known, True))[:, None],
    )
    padded = np.vstack([targets, np.zeros(means.shape[1])])
    patterns = linalg.orth(root * (padded - np.average(padded, axis=0, weights=root[:, 0] ** 2)))
    if not patterns.size:
        return Axes(
            means, np.zeros((summary.contrasts.sums.shape[1], means.shape[1])), np.zeros(means.shape[1])
        )
    weights = summary.whiten.weights(_sparse_read_out(summary.contrasts.sums, patterns))
    shifts, within, origin = summary.project(weights)
    # Regress the shifts on the means and invert that, with a ridge for the directions that do not respond.
    slope = np.linalg.lstsq(root[:-1] * targets, root[:-1] * shifts, rcond=None)[0]
    precise = np.linalg.pinv(within) @ slope.T
    if rescale:
        units = np.sqrt(np.maximum(np.diag(slope @ precise), 0)) + 1e-12
        means, slope, precise = means * units, slope / units[:, None], precise / units
    mixing = precise @ np.linalg.inv(slope @ precise + 0.05 * np.eye(len(slope)))
    return Axes(means, weights @ mixing, origin @ mixing)


def _sparse_read_out(sums: np.ndarray, patterns: np.ndarray) -> np.ndarray:
    """Turn the patterns by varimax so that each gene follows few of them, and shrink each score alone.

    Less of one sample's noise is left than by :func:`read_out`, so two labs' maps agree better.
    """
    rotation = varimax(read_out(sums, patterns).T)
    scores = ((patterns @ rotation).T.astype(sums.dtype) @ sums).astype(float)
    return scores * np.clip(1 - _ENTRY_NOISE / np.maximum(scores**2, 1e-12), 0.02, None)
