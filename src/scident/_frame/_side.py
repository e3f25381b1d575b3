"""One factor of a sparse factorisation, with the adaptive priors of Stephens 2017 (Biostatistics 18:275)."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from copy import copy
from itertools import product

import numpy as np
from scipy import special

_SWEEPS = 2
# Among thousands of unchanged genes, the share of zeros rises slowly. Until it has, they take up the
# controls' noise, which all labels share, and draw the programmes together.
_PRIOR_STEPS = 30
_SETTLED_ROWS = 0.002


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

    def update(self, gram: np.ndarray, products: np.ndarray, *, learn: bool = True) -> None:
        """Take each programme in turn, given every row's normal equations. Its prior may ``learn``."""
        for sweep, k in product(range(_SWEEPS), range(self.mean.shape[1])):
            precision = np.maximum(gram[:, k, k], 1e-12)
            pull = products[:, k] - np.einsum("ij,ij->i", gram[:, k], self.mean) + precision * self.mean[:, k]
            # These are components by rows, since sums over a short last axis are slow.
            narrowing = 1 + np.outer(self._variances, precision)
            variances = self._variances[:, None] / narrowing
            exponent = pull**2 / 2 * variances
            top = exponent.max(axis=0)
            likelihood = np.exp(exponent - top) / np.sqrt(narrowing)
            if learn:
                self._shares[k] = self._learned(self._shares[k], likelihood)
            total = self._shares[k] @ likelihood
            weights = likelihood * self._shares[k][:, None]
            mean = pull * np.einsum("ci,ci->i", weights, variances) / total
            self.mean[:, k] = mean
            if sweep < _SWEEPS - 1:
                continue
            square = np.einsum("ci,ci,ci->i", weights, variances, 1 + 2 * exponent) / total
            self.variance[:, k] = np.maximum(square - mean**2, 0)
            has_sign = special.ndtr(np.sqrt(2 * exponent[1:]))
            self.probability[:, k] = np.einsum("ci,ci->i", weights[1:], has_sign) / total
            self.divergence[:, k] = pull * mean - precision * square / 2 - top - np.log(total)

    def _learned(self, shares: np.ndarray, likelihood: np.ndarray) -> np.ndarray:
        """Return a prior's likeliest shares, by expectation maximisation."""
        for _ in range(_PRIOR_STEPS):
            counts = shares * (likelihood @ (1 / (shares @ likelihood))) + self._zeros
            before, shares = shares, counts / counts.sum()
            if np.abs(shares - before).max() * likelihood.shape[1] < _SETTLED_ROWS:
                break
        return shares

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
        own = self.optimum(gram, products, self.mean)[1]
        for start in starts:
            rows = np.flatnonzero((np.einsum("ikk->ik", gram) * (start - self.mean) ** 2 > 1).any(axis=1))
            other, evidence = self.optimum(gram[rows], products[rows], start[rows])
            yield rows, other, evidence - own[rows]

    def optimum(self, gram: np.ndarray, products: np.ndarray, start: np.ndarray) -> tuple[Side, np.ndarray]:
        """Return the posterior that a start leads to under these priors, and each row's log evidence."""
        side = copy(self)
        side._begin(start)
        side.update(gram, products, learn=False)
        squares = np.einsum("ikl,il->ik", gram, side.mean) * side.mean
        squares += np.einsum("ikk->ik", gram) * side.variance
        return side, (products * side.mean - squares / 2 - side.divergence).sum(axis=1)

    def rescale(self, factors: np.ndarray) -> None:
        """Multiply each programme by a factor."""
        self.mean *= factors
        self.variance *= factors**2
