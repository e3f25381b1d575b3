"""One factor of a sparse factorisation, with the adaptive priors of Stephens 2017 (Biostatistics 18:275)."""

from __future__ import annotations

from collections.abc import Iterable
from copy import copy
from functools import cached_property
from itertools import product

import numpy as np
from scipy import special

_SWEEPS = 2
_PRIOR_STEPS = 30
# A prior is settled once a step adds about this much to the log evidence.
_SETTLED = 0.01
# No share falls by more than this fraction in a step.
_MAX_FALL = 0.95
# Each width has so many imagined rows, which keep its share above zero.
_EVERY_WIDTH = 0.01
# A prior stretches by up to the ratio of neighbouring widths, so that one of them can lie anywhere.
_MAX_STRETCH = 2.5


class Side:
    """The posterior of one factor, as rows by programmes. Each programme has a prior of its own.

    Attributes
    ----------
    mean, variance
        Of each entry.
    divergence
        Of each entry's posterior from the prior.
    shares
        Programmes by the priors' components, which are normal with the standard deviations ``scales``.
    units
        For each programme, a factor on those standard deviations.
    """

    def __init__(self, mean: np.ndarray, scales: np.ndarray, n_zeros: float, units: np.ndarray):
        self._begin(mean)
        self.scales = scales
        self.n_zeros = n_zeros
        self.units = units
        self.shares = np.full((mean.shape[-1], len(scales)), 1 / len(scales))

    def _begin(self, mean: np.ndarray) -> None:
        self.mean = mean.copy()
        self.variance = np.zeros_like(mean)
        self.divergence = np.zeros_like(mean)
        self._seen: dict[int, tuple[np.ndarray, np.ndarray, np.ndarray]] = {}

    def update(self, gram: np.ndarray, products: np.ndarray, *, learn: bool = True) -> None:
        """Take each programme in turn, given every row's normal equations. Its prior may ``learn``."""
        self.__dict__.pop("probability", None)
        for sweep, k in product(range(_SWEEPS), range(len(self.shares))):
            precision = np.maximum(gram[:, k, k], 1e-12)
            of_all = np.einsum("il,...il->...i", gram[:, k], self.mean)
            pull = products[..., k] - of_all + precision * self.mean[..., k]
            self._seen[k] = pull, precision, self.scales * self.units[k]
            variances, exponent, likelihood = self._components(*self._seen[k])
            if learn:
                self.shares[k] = self._learned(self.shares[k], likelihood)
            total = self.shares[k] @ likelihood
            likelihood *= variances
            variance = self.shares[k] @ likelihood / total
            self.mean[..., k] = mean = pull * variance
            if sweep < _SWEEPS - 1:
                continue
            square = variance + pull**2 * (self.shares[k] @ (likelihood * variances)) / total
            self.variance[..., k] = np.maximum(square - mean**2, 0)
            self.divergence[..., k] = (
                pull * mean - precision * square / 2 - exponent[..., -1, :] - np.log(total)
            )

    def _components(
        self, pull: np.ndarray, precision: np.ndarray, scales: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each component's posterior variance, half its squared z-score, and its relative likelihood.

        They are components by rows, since sums over a short last axis are slow.
        """
        narrowing = 1 + np.outer(scales**2, precision)
        variances = scales[:, None] ** 2 / narrowing
        exponent = pull[..., None, :] ** 2 / 2 * variances
        likelihood = exponent - exponent[..., -1:, :]
        np.exp(likelihood, out=likelihood)
        likelihood /= np.sqrt(narrowing)
        return variances, exponent, likelihood

    @cached_property
    def probability(self) -> np.ndarray:
        """The probability of each entry's likelier sign, and so of its not being zero."""
        found = np.zeros_like(self.mean)
        for k, seen in self._seen.items():
            _, exponent, likelihood = self._components(*seen)
            signed = likelihood[..., 1:, :] * special.ndtr(np.sqrt(2 * exponent[..., 1:, :]))
            found[..., k] = self.shares[k, 1:] @ signed / (self.shares[k] @ likelihood)
        return found

    def _learned(self, shares: np.ndarray, likelihood: np.ndarray) -> np.ndarray:
        """Return a prior's likeliest shares, by Newton's method.

        Expectation maximisation would take thousands of steps, since neighbouring widths fit much alike.
        """
        zeros = self.n_zeros * (self.scales == 0) + _EVERY_WIDTH
        n_rows = likelihood.shape[1] + zeros.sum()
        for _ in range(_PRIOR_STEPS):
            members = shares[:, None] * likelihood / (shares @ likelihood)
            surplus = members.sum(axis=1) + zeros - n_rows * shares
            # A width that is too common is slowed as it nears zero, as in an interior point method.
            step = np.linalg.solve(members @ members.T + np.diag(zeros - surplus.clip(max=0)), surplus)
            shares = shares * (1 + step * _MAX_FALL / max(-step.min(), _MAX_FALL))
            shares /= shares.sum()
            if step @ surplus < _SETTLED:
                break
        return shares

    def bound(self, gram: np.ndarray, products: np.ndarray) -> np.ndarray:
        """Return the lower bound on each row's log evidence, over that of zeros."""
        squares = np.einsum("ikl,...il->...ik", gram, self.mean) * self.mean
        squares += np.einsum("ikk->ik", gram) * self.variance
        return (products * self.mean - squares / 2 - self.divergence).sum(axis=-1)

    def optimum(
        self, gram: np.ndarray, products: np.ndarray, start: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean that a start leads to under these priors, and each row's log evidence."""
        side = copy(self)
        side._begin(start)
        side.update(gram, products, learn=False)
        return side.mean, side.bound(gram, products)

    def restart(self, gram: np.ndarray, products: np.ndarray, starts: Iterable[np.ndarray]) -> None:
        """Move each row's mean to the optimum with most evidence, of those that the starts lead to."""
        mean, best = self.mean.copy(), self.optimum(gram, products, self.mean)[1]
        for start in starts:
            rows = np.flatnonzero((np.einsum("ikk->ik", gram) * (start - self.mean) ** 2 > 1).any(axis=1))
            other, evidence = self.optimum(gram[rows], products[rows], start[rows])
            mean[rows] = np.where((evidence > best[rows])[:, None], other, mean[rows])
            best[rows] = np.maximum(best[rows], evidence)
        self.mean = mean

    def rescale(self, factors: np.ndarray) -> None:
        """Multiply each programme by a factor."""
        self.mean *= factors
        self.variance *= factors**2

    def stretch(self, factors: np.ndarray, least: np.ndarray) -> None:
        """Multiply each programme by a factor, and its prior with it, but not to under the least units."""
        self.rescale(factors)
        self.units = np.clip(self.units * np.abs(factors), least, _MAX_STRETCH * least)
