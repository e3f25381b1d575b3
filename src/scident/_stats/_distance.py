"""Tests of a shift in all genes together, which find a response that is broad and weak."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import optimize, special

from ._fdr import MIN_PVALUE
from ._regression import Regression

_TINY = 1e-30


class Distance(NamedTuple):
    """An unbiased estimate of a shift's squared length, and its p-value.

    The estimate has the variance ``error**2 + 4 * along * truth``.
    """

    square: float
    error: float
    along: float
    pvalue: float

    def interval(self, z: float) -> list[float]:
        """Return the estimate, and the truths from which it lies ``z`` standard deviations."""
        square = max(self.square, 0)
        half = z * np.sqrt(self.error**2 + 4 * self.along * (square + z * z * self.along))
        centre = square + 2 * z * z * self.along
        return [square, centre - half, centre + half]


class Spectrum(NamedTuple):
    """The traces of the first three powers of the covariance between cells."""

    first: float
    second: float
    third: float

    @classmethod
    def of(cls, cells: np.ndarray) -> Spectrum:
        """Estimate them from the inner products of different cells."""
        n = max(len(cells), 3)
        # The cells' Gram matrix has the traces of their covariance, so the smaller of the two serves.
        if cells.shape[1] < len(cells):
            cells = cells.astype(float)
            matrix = cells.T @ cells
            own = np.square(cells).sum(axis=1)
            with_all = (cells @ matrix * cells).sum(axis=1)
        else:
            matrix = (cells @ cells.T).astype(float)
            own = matrix.diagonal()
            with_all = np.square(matrix).sum(axis=1)
        second = max(with_all.sum() - own @ own, 0)
        third = _cubed(matrix) - own @ (3 * with_all - 2 * own**2)
        return cls(own.sum() / n, second / (n * (n - 1)), third / (n * (n - 1) * (n - 2)))


def _cubed(matrix: np.ndarray) -> float:
    return float((matrix @ matrix * matrix).sum())


def gamma_tail(z: float, skew: float) -> float:
    """Return the chance of exceeding ``z`` standard deviations in a gamma distribution with this skewness."""
    shape = 4 / max(skew, 1e-2) ** 2
    return max(float(special.gammaincc(shape, max(shape + z * np.sqrt(shape), 0))), MIN_PVALUE)


def cross_products(folds: np.ndarray, shares: np.ndarray) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    """Return the inner product of weighted sums of shifts, without the noise of any fold.

    The shifts are given as groups by folds by genes, with each fold's share. The function takes two tables of
    weights on the groups, and multiplies them row by row.
    """

    def between_different_folds(values: np.ndarray) -> np.ndarray:
        total = values.sum(axis=1, dtype=float)
        flat = values.reshape(len(values), -1).astype(float)
        return total @ total.T - flat @ flat.T

    products = between_different_folds(folds)
    weights = between_different_folds(shares[:, :, None])
    return lambda x, y: (x @ products * y).sum(axis=1) / np.maximum((x @ weights * y).sum(axis=1), _TINY)


def between_folds(
    folds: np.ndarray, share: np.ndarray, noise: float, bias: float, cells: Spectrum
) -> Distance:
    """Test a shift that is the sum of independent ``folds``, each of which measures its ``share`` of it.

    This is Chen and Qin's (2010) statistic, which multiplies only different folds. The shift has ``noise``
    times the covariance of one cell, and all folds share a further ``bias`` times that. The variance and the
    skewness are those of all cells or of these folds, whichever is larger, so a few rare cells make no hit.
    """
    gram = (folds @ folds.T).astype(float)
    shares = np.outer(share, share)
    np.fill_diagonal(gram, 0)
    np.fill_diagonal(shares, 0)
    total = shares.sum()
    if total < _TINY or cells.second <= 0:
        return Distance(0, np.inf, 0, 1)
    square = gram.sum() / total
    scatter = gram - square * shares
    own = 2 * np.square(scatter).sum() / total**2
    pooled = 2 * cells.second * (noise**2 / total + bias * (bias + 2 * noise))
    error = np.sqrt(max(own, pooled))
    skew = 8 * max(cells.third / (2 * cells.second) ** 1.5, _cubed(scatter) / (total * error) ** 3)
    square -= bias * cells.first
    return Distance(square, error, noise * cells.second / cells.first, gamma_tail(square / error, skew))


def between_guides(shift: Distance, load: float, guides: np.ndarray) -> Distance:
    """Allow for guides having shifts of their own, whose mean square weighs ``load`` in this one.

    ``guides`` has a row for each control guide: its ``square``, its ``error`` and its ``load``.
    """
    guides = guides[np.isfinite(guides[:, 1])]
    if len(guides) < 2 or not np.isfinite(shift.error):
        return shift
    values = guides[:, 0] / guides[:, 2]
    weight = (guides[:, 2] / guides[:, 1]) ** 2
    mean = max(np.average(values, weights=weight), 0)
    # DerSimonian and Laird's variance, up to that of shifts that all lie along one direction.
    excess = weight @ (values - mean) ** 2 - (len(values) - 1)
    scatter = np.clip(excess / (weight.sum() - weight @ weight / weight.sum()), 0, 2 * mean**2)
    added = load**2 * (scatter + 1 / (1 / (1 / weight + scatter)).sum()) + 4 * shift.along * load * mean
    error = np.sqrt(shift.error**2 + added)
    square = shift.square - load * mean
    skew = 2 * scatter**2 * load**3 / max(mean, _TINY) / error**3
    pvalue = max(shift.pvalue, gamma_tail(square / error, skew))
    return Distance(square, error, shift.along, pvalue)


def between_samples(values: np.ndarray, weight: np.ndarray, regression: Regression) -> Distance:
    """Test the regression's last column in all genes together, by rotation (Langsrud 2005), as limma's roast.

    With no effect, the estimate and the residuals are alike, so any rotation of them is as likely as the one
    seen. That holds however the genes are correlated. ``values`` is samples by genes.
    """
    root = np.sqrt(weight)[:, None]
    matrix = root * np.c_[regression.blocks.T, regression.columns]
    tested = root[:, 0] * regression.residualise(weight[:, None])[0][-1][:, 0]
    length = np.linalg.norm(tested)
    basis = np.linalg.svd(matrix)[0][:, np.linalg.matrix_rank(matrix) :]
    if not basis.shape[1] or length < 1e-8:
        return Distance(0, np.inf, 0, 1)
    rotation = np.c_[tested / length, basis].T
    effects = rotation @ (root * values) / length

    def squares(gram: np.ndarray) -> tuple[float, float]:
        """Return the noise in the estimate: by all residuals, and by those of the samples behind it."""
        leverage = np.maximum(np.square(basis).sum(axis=1), 1e-9)
        of_samples = (basis @ gram[1:, 1:] * basis).sum(axis=1) / leverage
        return gram.diagonal()[1:].mean(), rotation[0] ** 2 @ of_samples

    # Genes are scaled by their whole variance, which no rotation changes.
    variance = np.square(effects).mean(axis=0)
    scaled = effects / np.sqrt(variance + np.median(variance) + _TINY)
    gram = scaled @ scaled.T
    pooled, own = squares(gram)
    pvalue = _positive_chance(np.linalg.eigvalsh(gram) - gram[0, 0] + max(own - pooled, 0))

    gram = effects @ effects.T
    overlap = np.square(gram[1:, 1:][~np.eye(len(gram) - 1, dtype=bool)])
    error = np.sqrt(2 * (1 + 1 / basis.shape[1]) * (overlap.mean() if overlap.size else gram[1, 1] ** 2))
    along = np.square(gram[0, 1:]).mean() / max(gram[0, 0], _TINY)
    return Distance(gram[0, 0] - max(squares(gram)), error, along, pvalue)


def _positive_chance(weights: np.ndarray) -> float:
    """Return the chance that a weighted sum of chi-squares is positive, by its saddlepoint (Kuonen 1999)."""
    largest = np.abs(weights).max()
    if weights.min() >= -1e-9 * largest:
        return 1.0
    # Single precision in the counts cannot tell a smaller weight from zero.
    weights = weights / largest
    weights[-1] = max(weights[-1], 1e-6)
    ends = (1 - 1e-12) / (2 * weights[[0, -1]])
    t = optimize.brentq(lambda t: (weights / (1 - 2 * t * weights)).sum(), *ends)
    root = np.sign(t) * np.sqrt(max(np.log1p(-2 * t * weights).sum(), 0))
    if abs(root) < 1e-3:
        return 0.5
    wald = t * np.sqrt(2 * np.square(weights / (1 - 2 * t * weights)).sum())
    return max(float(special.ndtr(-root - np.log(wald / root) / root)), MIN_PVALUE)
