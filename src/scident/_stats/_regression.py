"""The test between samples: a weighted regression with blocks, and a variance between samples."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy import special

from ._moderation import VARIANCES, likelihoods

_FITTING_STEPS = 6
_SCALING_STEPS = 8
_MAX_STEP = 2
# Residuals are linear below this many counts, and logarithmic above.
_LINEAR_COUNTS = 3
_TINY = 1e-30


class Coefficient(NamedTuple):
    r"""An estimate for each feature, whose variance is ``sampling + load * alpha``."""

    change: np.ndarray
    sampling: np.ndarray
    load: np.ndarray


class Errors(NamedTuple):
    """Each sample's degrees of freedom, and samples by features.

    These are its weight in a coefficient, its residual corrected for leverage, and the variance that its
    cells give it.
    """

    df: np.ndarray
    weight: np.ndarray
    residual: np.ndarray
    noise: np.ndarray


class Regression(NamedTuple):
    """A design matrix: an intercept for each ``block`` of samples, and ``columns``, the last one tested.

    Responses and weights are samples by features.
    """

    block: np.ndarray
    columns: np.ndarray

    @property
    def blocks(self) -> np.ndarray:
        """Blocks by samples."""
        return np.eye(self.block.max() + 1)[:, self.block]

    def testing(self, column: np.ndarray) -> Regression:
        """Return the design matrix with one more column."""
        return Regression(self.block, np.c_[self.columns, column])

    def residualise(self, weight: np.ndarray, *responses: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
        """Free each column of those before it, and each response of all columns, by Gram and Schmidt's rule.

        Return them all, and the log determinant of the normal equations.
        """
        blocks = self.blocks
        totals = blocks @ weight + _TINY
        log_determinant = np.log(totals).sum(axis=0)
        vectors = [*self.columns.T[:, :, None], *responses]
        vectors = [x - (blocks @ (weight * x) / totals)[self.block] for x in vectors]
        for j in range(self.columns.shape[1]):
            weighted = weight * vectors[j]
            length = np.maximum((weighted * vectors[j]).sum(axis=0), 1e-12 * totals.sum(axis=0))
            log_determinant += np.log(length)
            for later in vectors[j + 1 :]:
                later -= vectors[j] * ((weighted * later).sum(axis=0) / length)
        return vectors, log_determinant

    def residuals(self, response: np.ndarray, weight: np.ndarray) -> np.ndarray:
        """Return what the regression leaves."""
        return self.residualise(weight, response)[0][-1]

    def contrast(self, weight: np.ndarray) -> np.ndarray:
        """Return what each sample's response is multiplied by, in the last column's coefficient."""
        tested = self.residualise(weight)[0][-1]
        return weight * tested / np.maximum((weight * tested**2).sum(axis=0), _TINY)

    def coefficient(self, response: np.ndarray, noise: np.ndarray, alpha: np.ndarray | float) -> Coefficient:
        """Estimate the last column's effect. The variance is ``noise`` in samples and ``alpha`` between."""
        contrast = self.contrast(1 / (noise + alpha))
        squares = contrast**2
        change = (contrast * response).sum(axis=0)
        return Coefficient(change, (squares * noise).sum(axis=0), squares.sum(axis=0))

    def log_likelihood(self, response: np.ndarray, noise: np.ndarray, grid: np.ndarray) -> np.ndarray:
        """Return features by ``grid``: the restricted log likelihood of the variance between samples."""
        logs = []
        for alpha in grid:
            weight = 1 / (noise + alpha)
            vectors, log_determinant = self.residualise(weight, response)
            logs.append((np.log(weight) - weight * vectors[-1] ** 2).sum(axis=0) - log_determinant)
        return np.transpose(logs) / 2


class Pseudobulk(NamedTuple):
    r"""Samples by features. A ``mean`` that should be :math:`\mu` has the variance

    .. math:: c \mu + (\kappa + \alpha) \mu^2.

    The Poisson coefficient :math:`c`, or ``step``, and the ``spread`` :math:`\kappa` are known from the
    cells. :math:`\alpha` is the variance between samples. DESeq2 has the same model, and must estimate
    :math:`\kappa + \alpha` from the samples. Values that are no ``counts`` have the variance
    :math:`\kappa + \alpha`, and effects on them add. ``own_noise`` is the variance of each mean as the
    sample's own cells show it, with no model.
    """

    mean: np.ndarray
    step: np.ndarray
    spread: np.ndarray
    own_noise: np.ndarray
    counts: bool = True

    def likelihood(self, regression: Regression) -> np.ndarray:
        """Return features by ``VARIANCES``: the likelihood of the variance between samples."""
        return likelihoods(regression.log_likelihood(*self.logs(regression, np.median(VARIANCES)), VARIANCES))

    def logs(self, regression: Regression, alpha: np.ndarray | float) -> tuple[np.ndarray, np.ndarray]:
        """Return the means on the log scale, and their variance within samples.

        On that scale, one high sample shows in the others' residuals as much as it should.
        """
        if not self.counts:
            return self.mean, self.spread
        mean, fitted = self._fit(regression, alpha)
        start = _LINEAR_COUNTS * self.step
        response = np.log(fitted) + np.log((mean + start) / (fitted + start)) * (1 + start / fitted)
        return response, self.step / fitted + self.spread

    def coefficient(self, regression: Regression, alpha: np.ndarray | float) -> Coefficient:
        """Fit each feature at its variance between samples."""
        if not self.counts:
            return regression.coefficient(self.mean, self.spread, alpha)
        mean, fitted = self._fit(regression, alpha)
        response = np.log(fitted) + mean / fitted - 1
        return regression.coefficient(response, self.step / fitted + self.spread, alpha)

    def errors(self, regression: Regression, alpha: np.ndarray, paired: bool) -> Errors:
        """Return what each sample adds to the error of the coefficient."""
        response, noise = self.logs(regression, alpha)
        weight = regression.contrast(1 / (noise + alpha))
        # A sample's leverage is its weight in its side's mean, scaled to the degrees of freedom left.
        left = np.maximum(1 - np.abs(weight), 0)
        df = len(weight) - np.linalg.matrix_rank(np.c_[regression.blocks.T, regression.columns])
        left *= df * (1 + paired) / (left.sum(axis=0) + _TINY)
        residual = regression.residuals(response, 1 / (noise + alpha)) / np.sqrt(np.maximum(left, 1e-6))
        return Errors(left.mean(axis=1), weight, residual, noise)

    def _fit(self, regression: Regression, alpha: np.ndarray | float) -> tuple[np.ndarray, np.ndarray]:
        """Return the means raised by half a count of the lower side, and their fitted values."""
        n_counts = 1 / (self.step + _TINY)
        sides = np.array([regression.columns[:, -1] > 0, regression.columns[:, -1] <= 0])
        totals = sides @ n_counts
        lower = (sides @ (n_counts * self.mean) / totals).argmin(axis=0)
        mean = self.mean + 0.5 / np.choose(lower, totals)
        logs = np.log(mean + self.step / 2)
        for _ in range(_FITTING_STEPS):
            fitted = np.exp(logs)
            response = logs + mean / fitted - 1
            residuals = regression.residuals(response, 1 / (self.step / fitted + self.spread + alpha))
            logs += np.clip(response - residuals - logs, -_MAX_STEP, _MAX_STEP)
        return mean, np.exp(logs)


def log_odds(
    regression: Regression, cells: np.ndarray, others: np.ndarray, offset: np.ndarray, alpha: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the working response of a logistic regression, and its variance within samples.

    Each sample has a random term of variance ``alpha`` too, and the fit is by penalised quasi-likelihood.
    """
    total = cells + others
    logs = np.log((cells + 0.5) / (others + 0.5))
    for _ in range(_FITTING_STEPS):
        share = special.expit(logs)
        noise = 1 / np.maximum(total * share * (1 - share), 1e-9)
        response = logs - offset + (cells - total * share) * noise
        weight = 1 / (noise + alpha)
        fitted = response - regression.residuals(response, weight) * noise * weight
        logs = logs + np.clip(fitted + offset - logs, -_MAX_STEP, _MAX_STEP)
    return response, noise


def stratum_levels(
    observed: np.ndarray, expected: np.ndarray, sample: np.ndarray, stratum: np.ndarray
) -> np.ndarray:
    """Return each row's factor for its stratum, given rows of one sample and stratum by features.

    Strata are fitted beside samples, by iterative proportional fitting, so that neither takes up the other.
    """
    samples, strata = (np.unique(codes)[:, None] == codes for codes in (sample, stratum))
    levels = np.ones_like(observed)
    observed = observed + 1e-6 * expected
    for _ in range(_SCALING_STEPS if len(samples) < len(sample) else 0):
        of_samples = samples.T @ (samples @ observed / (samples @ (expected * levels) + _TINY))
        levels = strata.T @ (strata @ observed / (strata @ (expected * of_samples) + _TINY))
    return levels
