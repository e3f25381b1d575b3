"""One factor of a sparse factorisation, with the adaptive priors of Stephens 2017 (Biostatistics 18:275)."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from copy import copy

import numpy as np
from scipy import special

_SWEEPS = 2
_PRIOR_STEPS = 3


class Side:
    """The posterior of one factor, as rows by programmes. Each programme has a prior of its own.

    Attributes
    ----------
    mean, variance, probability
        Of each entry. The probability is that of the likelier sign, so of not being zero too.
    divergence
        Of each entry's posterior from the prior.
    """

    def __init__(self, mean: np.ndarray, scales: np.ndarray, n_zeros: float):
        self._begin(mean)
        self._variances = scales**2
        self._zeros = n_zeros * (scales == 0) + 1e-3
        self._shares = np.full((mean.shape[1], len(scales)), 1 / len(scales))

    def _begin(self, mean: np.ndarray) -> None:
        self.mean = mean.copy()
        self.variance = np.zeros_like(mean)
        self.probability = np.zeros_like(mean)
        self.divergence = np.zeros_like(mean)

    def update(self, gram: np.ndarray, products: np.ndarray, prior_steps: int = _PRIOR_STEPS) -> None:
        """Take each programme in turn, given every row's normal equations."""
        for k in [*range(self.mean.shape[1])] * _SWEEPS:
            precision = np.maximum(gram[:, k, k], 1e-12)
            pull = products[:, k] - np.einsum("ij,ij->i", gram[:, k], self.mean) + precision * self.mean[:, k]
            variances = self._variances / (1 + precision[:, None] * self._variances)
            means = pull[:, None] * variances
            evidence = (pull[:, None] * means - np.log1p(precision[:, None] * self._variances)) / 2
            top = evidence.max(axis=1, keepdims=True)
            likelihood = np.exp(evidence - top)
            for _ in range(prior_steps):
                counts = self._shares[k] * (likelihood.T @ (1 / (likelihood @ self._shares[k]))) + self._zeros
                self._shares[k] = counts / counts.sum()
            total = likelihood @ self._shares[k]
            weights = likelihood * self._shares[k] / total[:, None]
            mean = np.einsum("ij,ij->i", weights, means)
            square = np.einsum("ij,ij->i", weights, means**2 + variances)
            self.mean[:, k] = mean
            self.variance[:, k] = np.maximum(square - mean**2, 0)
            positive = special.ndtr(pull[:, None] * np.sqrt(variances[:, 1:]))
            self.probability[:, k] = (weights[:, 1:] * np.maximum(positive, 1 - positive)).sum(axis=1)
            self.divergence[:, k] = pull * mean - precision * square / 2 - top[:, 0] - np.log(total)

    def restart(self, gram: np.ndarray, products: np.ndarray, starts: Iterable[np.ndarray]) -> None:
        """Move each row's mean to the optimum with most evidence, of those that the starts lead to."""
        mean, best = self.mean.copy(), np.zeros(len(self.mean))
        for rows, other, gain in self._optima(gram, products, starts):
            mean[rows] = np.where((gain > best[rows])[:, None], other.mean, mean[rows])
            best[rows] = np.maximum(best[rows], gain)
        self.mean = mean

    def doubt(self, gram: np.ndarray, products: np.ndarray, starts: Iterable[np.ndarray]) -> None:
        """Lower each probability by the odds of the rival optimum that speaks most against it."""
        least = self.probability.copy()
        for rows, other, gain in self._optima(gram, products, starts):
            own, agrees = self.probability[rows], other.probability * (other.mean * self.mean[rows] > 0)
            least[rows] = np.minimum(least[rows], own + special.expit(gain)[:, None] * (agrees - own))
        self.probability = least

    def _optima(
        self, gram: np.ndarray, products: np.ndarray, starts: Iterable[np.ndarray]
    ) -> Iterator[tuple[np.ndarray, Side, np.ndarray]]:
        """Yield the rows that each start moves by over a standard error, their optimum, and its log odds."""
        own = self._optimum(gram, products, self.mean)[1]
        for start in starts:
            rows = np.flatnonzero((np.einsum("ikk->ik", gram) * (start - self.mean) ** 2 > 1).any(axis=1))
            other, evidence = self._optimum(gram[rows], products[rows], start[rows])
            yield rows, other, evidence - own[rows]

    def _optimum(self, gram: np.ndarray, products: np.ndarray, start: np.ndarray) -> tuple[Side, np.ndarray]:
        """Return the posterior that a start leads to under these priors, and each row's log evidence."""
        side = copy(self)
        side._begin(start)
        side.update(gram, products, prior_steps=0)
        squares = np.einsum("ikl,il->ik", gram, side.mean) * side.mean
        squares += np.einsum("ikk->ik", gram) * side.variance
        return side, (products * side.mean - squares / 2 - side.divergence).sum(axis=1)

    def rescale(self, factors: np.ndarray) -> None:
        """Multiply each programme by a factor."""
        self.mean *= factors
        self.variance *= factors**2
