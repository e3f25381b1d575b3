"""A table of log fold changes as a product of two sparse factors, by empirical Bayes.

This is the matrix factorisation of Wang and Stephens 2021 (JMLR 22:120), with the priors of Stephens 2017
(Biostatistics 18:275), a likelihood for counts, and noise that genes share.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy import linalg, special

from ._changes import Changes

# Standard deviations of the priors' components: for a weight in natural logs, and for an activity.
_WEIGHTS = np.array([0, 0.15, 0.4, 1, 2.5])
_ACTIVITIES = np.array([0, 0.15, 0.4, 1])
# So many imagined zeros make the share of true zeros err on the high side.
_WEIGHT_ZEROS = 10
_ACTIVITY_ZEROS = 1
_ROUNDS = 60
_FIRST_ROUNDS = 10
_SWEEPS = 2
_SETTLED = 2e-3
_VARIMAX_STEPS = 50
# A programme must add this much to the log evidence.
_MIN_GAIN = 5
# Two programmes are one if their weights have the second cosine, or the first and the evidence is no worse.
_ALIKE = 0.5
_SAME = 0.85
# Past this many standard deviations, a rise is measured on the log scale, where an outlier counts for less.
_LINEAR_RANGE = 4


class Side:
    """The posterior of one factor, as rows by programmes. Each programme has a prior of its own.

    Attributes
    ----------
    mean, variance, probability
        Of each entry. The probability is that of the likelier sign, so of not being zero too.
    divergence
        Of the posterior from the prior.
    """

    def __init__(self, mean: np.ndarray, scales: np.ndarray, n_zeros: float):
        self.mean = mean.copy()
        self.variance = np.zeros_like(mean)
        self.probability = np.zeros_like(mean)
        self.divergence = np.zeros(mean.shape[1])
        self._variances = scales**2
        self._zeros = n_zeros * (scales == 0) + 1e-3
        self._shares = np.full((mean.shape[1], len(scales)), 1 / len(scales))

    def update(self, gram: np.ndarray, products: np.ndarray) -> None:
        """Take each programme in turn, given every row's normal equations."""
        for k in [*range(self.mean.shape[1])] * _SWEEPS:
            precision = np.maximum(gram[:, k, k], 1e-12)
            pull = products[:, k] - np.einsum("ij,ij->i", gram[:, k], self.mean) + precision * self.mean[:, k]
            variances = self._variances / (1 + precision[:, None] * self._variances)
            means = pull[:, None] * variances
            evidence = (pull[:, None] * means - np.log1p(precision[:, None] * self._variances)) / 2
            top = evidence.max(axis=1, keepdims=True)
            likelihood = np.exp(evidence - top)
            for _ in range(3):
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
            self.divergence[k] = (pull * mean - precision * square / 2 - top[:, 0] - np.log(total)).sum()

    def rescale(self, factors: np.ndarray) -> None:
        """Multiply each programme by a factor."""
        self.mean *= factors
        self.variance *= factors**2


class Estimates(NamedTuple):
    """Each label's activities, not shrunk, and their standard errors."""

    mean: np.ndarray
    error: np.ndarray


class Factorisation:
    """``change[label, gene]`` is ``activities[label] @ weights[gene]``, and noise.

    Parameters
    ----------
    table
        The labels that have an effect, and the controls.
    start
        Labels by programmes.
    fixed
        Keep the activities at their start.

    Attributes
    ----------
    activities, weights
        The two factors. A programme's strongest activity is 1.
    """

    def __init__(self, table: Changes, start: np.ndarray, *, fixed: bool = False):
        self._table = table
        self._fixed = fixed
        n_genes = table.change.shape[1]
        self.activities = Side(start / _strongest(start), _ACTIVITIES, _ACTIVITY_ZEROS)
        self.weights = Side(np.zeros((n_genes, start.shape[1])), _WEIGHTS, _WEIGHT_ZEROS)
        self._background = np.zeros((len(table.change), table.slopes.shape[1]))
        self._intercept = np.zeros(n_genes)
        # What single labels do to a gene beyond the programmes, as a variance.
        self._misfit = np.zeros(n_genes)
        self._n_rounds = 0

    def run(self, n_rounds: int = _ROUNDS) -> Factorisation:
        """Alternate between the factors until they settle."""
        for _ in range(n_rounds):
            before = self.activities.mean.copy()
            early = self._n_rounds < _FIRST_ROUNDS
            response, precision = self._linearise(self._table, None if early else self._fitted())
            self._update_genes(response, precision)
            self._update_labels(response, precision)
            if not early:
                self._update_misfit(response, precision)
            self._n_rounds += 1
            if self._n_rounds > _FIRST_ROUNDS + 5 and np.abs(self.activities.mean - before).max() < _SETTLED:
                break
        return self

    @property
    def evidence(self) -> float:
        """The lower bound on the log evidence, with the noise of the first rounds. It ranks two starts."""
        precision = 1 / _variance(self._table, self._table.change)
        squares = np.square(self._table.change - self._fitted()) + self._uncertainty()
        of_background = self._table.n_cells @ np.square(self._background).sum(axis=1)
        divergence = self.weights.divergence.sum() + self.activities.divergence.sum()
        return float(-((precision * squares).sum() + of_background) / 2 - divergence)

    def estimate(self, table: Changes) -> Estimates:
        """Regress any labels' changes on the weights."""
        n_programmes = self.weights.mean.shape[1]
        design = np.c_[self.weights.mean, table.slopes]
        ridge = np.arange(design.shape[1]) >= n_programmes
        fitted = None
        for _ in range(3):
            response, precision = self._linearise(table, fitted)
            gram = grams(precision, design) + np.eye(len(ridge)) * (
                table.n_cells[:, None, None] * ridge + 1e-9
            )
            covariance = np.linalg.inv(gram)
            solved = np.einsum("tab,tb->ta", covariance, precision * (response - self._intercept) @ design)
            fitted = solved @ design.T + self._intercept
        variance = np.einsum("taa->ta", covariance)[:, :n_programmes].copy()
        # A guide or a replicate that responds more does so in all of a programme's genes at once.
        for row, inverse in enumerate(covariance):
            influence = inverse[:n_programmes] @ design.T * precision[row]
            variance[row] += np.square((influence * np.sign(self.weights.mean.T)) @ np.sqrt(table.units[row]))
        activities = solved[:, :n_programmes]
        return Estimates(activities[:-1] - activities[-1], np.sqrt(variance[:-1] + variance[-1]))

    def _padded(self, values: np.ndarray) -> np.ndarray:
        """Add the controls' row."""
        return np.pad(values, ((0, 1), (0, 0)))

    def _fitted(self) -> np.ndarray:
        shared = self._background @ self._table.slopes.T + self._intercept
        return self._padded(self.activities.mean) @ self.weights.mean.T + shared

    def _uncertainty(self) -> np.ndarray:
        """Return the posterior variance of the factors' product."""
        activities, weights = self.activities, self.weights
        squares = (activities.mean**2 + activities.variance) @ weights.variance.T
        return self._padded(squares + activities.variance @ weights.mean.T**2)

    def _linearise(self, table: Changes, fitted: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        """Return the working response and its precision. Logs of a few counts would be biased."""
        if fitted is None:
            return table.change, 1 / (_variance(table, table.change) + self._misfit)
        fitted = np.clip(fitted, -10, 10)
        variance = _variance(table, fitted)
        relative = table.ratio * np.exp(-fitted)
        bound = 1 + _LINEAR_RANGE * np.sqrt(variance)
        residual = np.minimum(relative, bound) - 1 + np.log(np.maximum(relative / bound, 1))
        return fitted + residual, 1 / (variance + self._misfit)

    def _update_genes(self, response: np.ndarray, precision: np.ndarray) -> None:
        activities = self._padded(self.activities.mean)
        response = response - self._background @ self._table.slopes.T
        gram = grams(precision.T, activities, self._padded(self.activities.variance))
        # Each gene's intercept, which is the controls' noise, is integrated out.
        total = precision.sum(axis=0)
        centre = precision.T @ activities / total[:, None]
        level = (precision * response).sum(axis=0) / total
        gram -= total[:, None, None] * centre[:, :, None] * centre[:, None, :]
        self.weights.update(gram, (precision * (response - level)).T @ activities)
        self._intercept = level - (centre * self.weights.mean).sum(axis=1)

    def _update_labels(self, response: np.ndarray, precision: np.ndarray) -> None:
        table, k = self._table, self.weights.mean.shape[1]
        design = np.c_[self.weights.mean, table.slopes]
        gram = grams(precision, design, np.c_[self.weights.variance, 0 * table.slopes])
        products = precision * (response - self._intercept) @ design
        # Each label's background is integrated out.
        own = gram[:, k:, k:] + table.n_cells[:, None, None] * np.eye(design.shape[1] - k)
        solved = np.linalg.solve(own, np.concatenate([gram[:, k:, :k], products[:, k:, None]], axis=2))
        taken = gram[:, :k, k:] @ solved
        if not self._fixed:
            self.activities.update(
                (gram[:, :k, :k] - taken[..., :k])[:-1], (products[:, :k] - taken[..., k])[:-1]
            )
        self._background = solved[..., k] - np.einsum(
            "tbk,tk->tb", solved[..., :k], self._padded(self.activities.mean)
        )
        if not self._fixed:
            strongest = _strongest(self.activities.mean)
            self.activities.rescale(1 / strongest)
            self.weights.rescale(strongest)

    def _update_misfit(self, response: np.ndarray, precision: np.ndarray) -> None:
        excess = np.square(response - self._fitted()) + self._uncertainty() - 1 / precision
        step = (precision**2 * excess).sum(axis=0) / (precision**2).sum(axis=0)
        self._misfit = np.maximum(self._misfit + step, 0)


def factorise(table: Changes, axes: np.ndarray) -> Factorisation:
    """Start from the labels' places on some axes, turned to make one factor sparse or the other."""
    root = np.sqrt(table.n_cells[:-1, None])
    patterns = linalg.orth(root * axes)
    scores = (table.change / np.sqrt(_variance(table, table.change)))[:-1].T @ patterns
    rotations = varimax(np.arcsinh(scores / 3) * 3), varimax(patterns)
    fits = [Factorisation(table, patterns @ rotation / root).run(_FIRST_ROUNDS) for rotation in rotations]
    fit = max(fits, key=lambda fit: fit.evidence).run(2 * _FIRST_ROUNDS)
    while (smaller := _simplified(table, fit)) is not None:
        if not smaller.activities.mean.size:
            return smaller
        fit = smaller
    return fit.run()


def _simplified(table: Changes, fit: Factorisation) -> Factorisation | None:
    """Return a fit without a programme that explains too little, or with the two most alike made one.

    There are more axes than causes where a response is curved, or where targets lower their own genes.
    """
    activities, weights = fit.activities.mean, fit.weights.mean
    precision = 1 / _variance(table, table.change)[:-1]
    explained = ((activities.T**2 @ precision) * weights.T**2).sum(axis=1) / 2
    gain = explained - fit.weights.divergence - fit.activities.divergence
    alive = np.arange(len(gain)) != np.where(gain.min() < _MIN_GAIN, gain.argmin(), -1)
    if not alive.all():
        smaller = Factorisation(table, activities[:, alive])
        return smaller.run(2 * _FIRST_ROUNDS) if alive.any() else smaller
    gram = weights.T * precision.mean(axis=0) @ weights
    cosines = np.abs(np.triu(gram / np.sqrt(np.outer(np.diag(gram), np.diag(gram))), 1))
    first, second = np.unravel_index(cosines.argmax(), cosines.shape)
    if cosines.max() < _ALIKE:
        return None
    start = activities.copy()
    start[:, first] += gram[first, second] / gram[first, first] * start[:, second]
    merged = Factorisation(table, np.delete(start, second, axis=1)).run(2 * _FIRST_ROUNDS)
    return merged if cosines.max() > _SAME or merged.evidence > fit.evidence else None


def varimax(loadings: np.ndarray) -> np.ndarray:
    """Return the rotation after which each row follows few columns (Kaiser 1958)."""
    rotation = np.eye(loadings.shape[1])
    for _ in range(_VARIMAX_STEPS):
        turned = loadings @ rotation
        rotation = linalg.polar(loadings.T @ (turned**3 - turned * np.square(turned).mean(axis=0)))[0]
    return rotation


def _variance(table: Changes, change: np.ndarray) -> np.ndarray:
    return table.counting * np.exp(-change) + table.cells + table.units


def _strongest(values: np.ndarray) -> np.ndarray:
    """Return each column's entry that is furthest from zero, or 1 for a column of zeros."""
    found = values[np.abs(values).argmax(axis=0), np.arange(values.shape[1])]
    return np.where(np.abs(found) > 1e-6, found, 1)


def grams(weights: np.ndarray, design: np.ndarray, variances: np.ndarray | None = None) -> np.ndarray:
    """Return the expected ``design.T * w @ design`` for each row ``w`` of the weights."""
    n = design.shape[1]
    first, second = np.triu_indices(n)
    grams = np.empty((len(weights), n, n))
    grams[:, first, second] = grams[:, second, first] = weights @ (design[:, first] * design[:, second])
    if variances is not None:
        grams[:, np.arange(n), np.arange(n)] += weights @ variances
    return grams
