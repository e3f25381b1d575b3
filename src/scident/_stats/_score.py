r"""The test between cells: a stratified score test, with the variance and the tail of a permutation test.

In one stratum, let each side have observed :math:`A` and expect :math:`E`, summed over its cells with the
weights of the null model. The group's share is :math:`f = E_g / (E_g + E_r)`, and its score is

.. math:: U = \sum_k (1 - f_k) A_{gk} - f_k A_{rk}.

The ratio of the two terms is Mantel and Haenszel's estimate of the fold change. Only sums over cells are
needed: six moments, and a histogram of the residuals for the genes whose score is large.
"""

from __future__ import annotations

from typing import NamedTuple

import numba
import numpy as np

from ._saddlepoint import normal_score

# The sums of a, e, a a, a e, e e and w e, for what a cell observed and expects, and its weight.
A, E, AA, AE, EE, WE = range(6)
N_MOMENTS = 6
# A bin spans half an octave of one plus the size of a standardised residual. It has a count, A and E.
N_BINS = 20
_NEGATIVE_BINS = 5
# Up to this score, the normal distribution serves as the tail.
NORMAL_LIMIT = 2
# A side's own dispersion is averaged with the null model's, which counts as this many counts.
_PRIOR_COUNTS = 30
_MAX_DISPERSION = 1e4

_loop = numba.njit(cache=True, nogil=True, error_model="numpy", fastmath={"arcp", "contract"})


@_loop
def add_moments(
    observed: np.ndarray, expected: np.ndarray, weight: np.ndarray, row: np.ndarray, sums: np.ndarray
) -> None:
    """Add each cell to its ``row`` of ``sums``, which is rows by moments by genes."""
    for cell in range(len(row)):
        own = sums[row[cell]]
        for gene in range(observed.shape[1]):
            a = np.float64(observed[cell, gene])
            own[A, gene] += a
            own[AA, gene] += a * a
            own[AE, gene] += a * expected[cell, gene]
        for gene in range(observed.shape[1]):
            e = np.float64(expected[cell, gene])
            own[E, gene] += e
            own[EE, gene] += e * e
            own[WE, gene] += e * weight[cell, gene]


def resized(sums: np.ndarray, factor: np.ndarray, exponent: np.ndarray) -> np.ndarray:
    """Return rows by the leading moments by genes, as they are with all size factors times ``factor``."""
    weight = factor ** (exponent - 1.0)
    of_expected = weight * factor
    scale = [weight, of_expected, weight**2, weight * of_expected, of_expected**2, weight * of_expected]
    return sums * np.array(scale[: sums.shape[1]], sums.dtype)


def lowered(sums: np.ndarray, shift: np.ndarray) -> np.ndarray:
    """Return the same for continuous values that are all lower by ``shift``."""
    sums = sums.copy()
    if sums.shape[1] > AA:
        sums[:, AA] += shift * (shift * sums[:, EE] - 2 * sums[:, AE])
        sums[:, AE] -= shift * sums[:, EE]
    sums[:, A] -= shift * sums[:, E]
    return sums


@_loop
def add_totals(
    observed: np.ndarray, expected: np.ndarray, genes: np.ndarray, row: np.ndarray, sums: np.ndarray
) -> None:
    """Do the same for only the first two moments of some genes."""
    for cell in range(len(row)):
        own = sums[row[cell]]
        for j in range(len(genes)):
            own[A, j] += observed[cell, np.uint64(genes[j])]
            own[E, j] += expected[cell, np.uint64(genes[j])]


@_loop
def add_bins(
    observed: np.ndarray,
    expected: np.ndarray,
    genes: np.ndarray,
    row: np.ndarray,
    scale: np.ndarray,
    bins: np.ndarray,
) -> None:
    """Add each cell to its ``row`` of ``bins``. ``scale`` standardises residuals, as rows by these genes."""
    for cell in range(len(row)):
        for j in range(len(genes)):
            a = observed[cell, genes[j]]
            e = expected[cell, genes[j]]
            # The leading bits of a float count its half octaves.
            step = int(np.float32(1 + abs(a - e) * scale[row[cell], j]).view(np.int32) >> 22) - 254
            place = _NEGATIVE_BINS + step if a >= e else _NEGATIVE_BINS - 1 - step
            own = bins[row[cell], j, min(max(place, 0), N_BINS - 1)]
            own[0] += 1
            own[1] += a
            own[2] += e


@_loop
def add_fold_scores(own: np.ndarray, rest: np.ndarray, fold: np.ndarray, found: np.ndarray) -> None:
    """Add the score and its precision, as folds by genes, given both sides' totals in rows of one fold."""
    for k in range(len(fold)):
        scores = found[0, fold[k]]
        precision = found[1, fold[k]]
        for j in range(own.shape[2]):
            f = own[k, E, j] / (own[k, E, j] + rest[k, E, j] + np.float32(1e-30))
            scores[j] += own[k, A, j] - f * (own[k, A, j] + rest[k, A, j])
            precision[j] += f * rest[k, E, j]


class Side(NamedTuple):
    r"""One side's mean, over what the null model expects. Its variance is ``step * mean + spread * mean**2``.

    ``step`` is what one count adds to the mean, and ``spread`` is due to the cells differing.
    """

    mean: np.ndarray
    step: np.ndarray
    spread: np.ndarray


class Score(NamedTuple):
    """Both sides, and the ``variance`` of the difference of their means among shuffled labels.

    ``precision`` turns that difference into :math:`U`, and ``pooled`` is the mean of both sides together.
    """

    own: Side
    rest: Side
    variance: np.ndarray
    precision: np.ndarray
    pooled: np.ndarray


def score(own: np.ndarray, rest: np.ndarray, dispersion: np.ndarray, counts: bool = True) -> Score:
    """Compare two sides, each given as strata by moments by genes."""
    terms = np.zeros((9, own.shape[2]))
    _add_terms(own, rest, dispersion, terms)
    precision = np.maximum(terms[0], 1e-150)
    sides = []
    for moments, (total, counting, squares) in (own, terms[3:6]), (rest, terms[6:]):
        spread = side_dispersion(moments, dispersion, counts) * squares
        sides.append(Side(total / precision, counting / precision**2, spread / precision**2))
    return Score(sides[0], sides[1], terms[1] / precision**2, precision, terms[2] / precision)


@_loop
def _add_terms(own: np.ndarray, rest: np.ndarray, dispersion: np.ndarray, terms: np.ndarray) -> None:
    for k in range(len(own)):
        g = own[k]
        r = rest[k]
        for j in range(own.shape[2]):
            expected = g[E, j] + r[E, j] + 1e-150
            f = g[E, j] / expected
            mean = (g[A, j] + r[A, j]) / expected
            squares = g[EE, j] + r[EE, j]
            residual = g[AA, j] + r[AA, j] - mean * (2 * (g[AE, j] + r[AE, j]) - mean * squares)
            residual *= residual > 1e-10 * (g[AA, j] + r[AA, j])
            # Shallow cells are noisier, so the variance is split between the sides as the model has it.
            of_own = g[WE, j] + dispersion[j] * mean * g[EE, j]
            of_rest = r[WE, j] + dispersion[j] * mean * r[EE, j]
            split = ((1 - f) ** 2 * of_own + f**2 * of_rest) / (of_own + of_rest + 1e-150)
            terms[0, j] += f * r[E, j]
            terms[1, j] += residual * max(split, f * (1 - f)) / max(1 - squares / expected**2, 1e-3)
            terms[2, j] += f * r[E, j] * mean
            terms[3, j] += (1 - f) * g[A, j]
            terms[4, j] += (1 - f) ** 2 * g[WE, j]
            terms[5, j] += (1 - f) ** 2 * g[EE, j]
            terms[6, j] += f * r[A, j]
            terms[7, j] += f**2 * r[WE, j]
            terms[8, j] += f**2 * r[EE, j]


def side_dispersion(moments: np.ndarray, prior: np.ndarray, counts: bool) -> np.ndarray:
    """Return the dispersion between the cells of each row of ``moments``, pooled over the rows.

    With few counts it is that of the null model, whose ratio of variance to mean is kept. For values that
    are no ``counts``, it is their variance.
    """
    if not counts:
        squares = moments[:, AA] - moments[:, A] ** 2 / np.maximum(moments[:, E], 1)
        return (squares.sum(axis=0) + prior) / (np.maximum(moments[:, E] - 1, 0).sum(axis=0) + 1)
    sums = np.zeros((6, moments.shape[2]))
    _add_scatter(moments, sums)
    squares, products, n_cells, observed, expected, counting = sums
    own = np.clip(squares / np.maximum(products, 1e-150) - 1, 0, _MAX_DISPERSION)
    step = counting / (expected**2 + 1e-150)
    mean = observed / (expected + 1e-150)
    n_counts = mean / (step + 1e-150) * n_cells / (expected + 1e-150)
    seen = n_counts / (n_counts + _PRIOR_COUNTS) * (products > 0)
    return seen * own + (1 - seen) * prior / (mean + step / 2 + 1e-150)


@_loop
def _add_scatter(moments: np.ndarray, sums: np.ndarray) -> None:
    """The ratio of the first two sums, which are unbiased, is one plus the dispersion."""
    for k in range(len(moments)):
        m = moments[k]
        for j in range(moments.shape[2]):
            inverse = 1 / (m[E, j] + 1e-150)
            repeated = min(m[EE, j] * inverse**2, 1.0)
            products = m[A, j] ** 2 - m[AA, j]
            sums[0, j] += (1 - repeated) * (m[AA, j] - m[A, j] * inverse * m[WE, j])
            sums[1, j] += repeated * products * (products > 1e-9 * m[AA, j])
            sums[2, j] += (1 - repeated) * m[E, j]
            sums[3, j] += m[A, j]
            sums[4, j] += m[E, j]
            sums[5, j] += m[WE, j]


def tails(z: np.ndarray, error: np.ndarray, own: np.ndarray, rest: np.ndarray) -> np.ndarray:
    """Return the normal deviates of scores with these standard errors, given both sides' histograms."""
    found = np.empty(len(z))
    _tails(z, error, own, rest, *np.empty((3, 2 * len(own) * N_BINS)), found)
    return found


@_loop
def _tails(
    z: np.ndarray,
    error: np.ndarray,
    own: np.ndarray,
    rest: np.ndarray,
    value: np.ndarray,
    count: np.ndarray,
    chance: np.ndarray,
    found: np.ndarray,
) -> None:
    for j in range(len(z)):
        n = 0
        for k in range(len(own)):
            observed = 0.0
            of_own = 0.0
            of_rest = 0.0
            for b in range(N_BINS):
                observed += own[k, j, b, 1] + rest[k, j, b, 1]
                of_own += own[k, j, b, 2]
                of_rest += rest[k, j, b, 2]
            if of_own <= 0 or of_rest <= 0 or observed == 0:
                continue
            for b in range(2 * N_BINS):
                sums = own[k, j, b] if b < N_BINS else rest[k, j, b - N_BINS]
                if sums[0] > 0.5:
                    value[n] = (sums[1] - observed / (of_own + of_rest) * sums[2]) / sums[0] / error[j]
                    count[n] = sums[0]
                    chance[n] = min(of_own / (of_own + of_rest), 1 - 1e-9)
                    n += 1
        found[j] = normal_score(z[j], value[:n], count[:n], chance[:n])
