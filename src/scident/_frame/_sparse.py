"""A table of log fold changes as a product of two sparse factors, by empirical Bayes.

This is the matrix factorisation of Wang and Stephens 2021 (JMLR 22:120), with a likelihood for counts,
and noise that genes share.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ._changes import Changes
from ._side import Side
from ._summed import Summed

# Standard deviations of the priors' components: for a weight in natural logs, and for an activity.
_WEIGHTS = np.array([0, 0.15, 0.4, 1, 2.5])
_ACTIVITIES = np.array([0, 0.15, 0.4, 1])
# So many imagined zeros make the share of true zeros err on the high side.
WEIGHT_ZEROS = 10
_ACTIVITY_ZEROS = 1
_ROUNDS = 60
FIRST_ROUNDS = 10
_SETTLING_ROUNDS = 5
_MIN_OFFSET_GENES = 50
# The prior standard deviation of a cell's log size factor, which is so wide that it decides nothing.
_SIZE_ERROR = 10.0
_SETTLED = 2e-3
# A search lets labels stray by the smallest weight at most. More would hide real programmes of few genes.
_MAX_SEARCH_MISFIT = _WEIGHTS[1] ** 2
# An entry that a fit follows exactly still counts as this much of a degree of freedom.
_MIN_LEFT = 0.01
# Past this many standard deviations, a rise is measured on the log scale, where an outlier counts for less.
_LINEAR_RANGE = 4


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
    weights
        Genes by programmes. If given, both factors are kept, and only the noise and the offsets are fitted.
    about
        Another fit's log changes, about which the first rounds are :func:`linearised`.
    summing
        Fit the activities and the weights' priors to the :class:`Summed` weights. That is slower, and right
        where only a few controls tell a rise in some labels from a fall in the others.

    Attributes
    ----------
    activities, weights
        The two factors. Unless the weights are given, a programme's strongest activity is 1.
    centre
        Genes by programmes: the mean activity of the rows, weighted by their precision in that gene.
    equations
        The normal equations of each gene's weights at their last update, with its intercept integrated out.
    errors
        Once finished: the weights' :meth:`Summed.errors`.
    """

    def __init__(
        self,
        table: Changes,
        start: np.ndarray,
        *,
        fixed: bool = False,
        weights: np.ndarray | None = None,
        about: np.ndarray | None = None,
        summing: bool = False,
    ):
        self._table = table
        self._summing = summing
        self._about = about
        self._given = weights is not None
        self._fixed = fixed or self._given
        self._is_final = False
        n_genes = table.change.shape[1]
        if weights is None:
            start = start / _strongest(start)
            weights = np.zeros((n_genes, start.shape[1]))
        self.activities = Side(start, _ACTIVITIES, _ACTIVITY_ZEROS, np.ones(start.shape[1]))
        self.weights = Side(weights, _WEIGHTS, WEIGHT_ZEROS, self.least_units)
        self._has_offsets = table.relative and n_genes >= _MIN_OFFSET_GENES
        # A row's size factors may also be off by chance, which moves all of its genes alike.
        self._slopes = np.c_[table.slopes, np.full((n_genes, int(self._has_offsets)), _SIZE_ERROR)]
        self._background = np.zeros((len(table.change), self._slopes.shape[1]))
        # Given a gene's weights, its intercept is a mean change less the weights times its centre.
        # So the intercept's error follows that of the weights.
        self._intercept = np.zeros(n_genes)
        self._intercept_precision = np.zeros(n_genes)
        self.centre = np.zeros(weights.shape)
        # What each programme does to all genes alike, by way of the size factors.
        self._offset = np.zeros(start.shape[1])
        # What single labels do to a gene beyond the programmes, as a variance.
        self._misfit = np.zeros(n_genes)
        self.equations: tuple[np.ndarray, np.ndarray]
        self._summed: Summed
        self.errors = np.zeros(weights.shape), np.zeros(weights.shape)
        self._n_rounds = 0

    def run(self, n_rounds: int = _ROUNDS) -> Factorisation:
        """Alternate between the factors until they settle."""
        for _ in range(n_rounds):
            before = self.activities.mean.copy()
            early = self._n_rounds < FIRST_ROUNDS
            response, precision = self._linearise(self._table, self._about if early else self.fitted())
            self._update_genes(response, precision)
            self._update_labels(response, precision)
            if not early and self._has_misfit:
                self._update_misfit(response, precision)
            self._n_rounds += 1
            if (
                self._n_rounds > FIRST_ROUNDS + _SETTLING_ROUNDS
                and np.abs(self.activities.mean - before).max() < _SETTLED
            ):
                break
        return self

    @property
    def least_units(self) -> np.ndarray:
        """For each programme, the narrowest that its prior may be: the weight that sets two rows 1 apart.

        The data show that difference far better than they show where few controls lie between the two. But a
        prior that competes with a misfit stays wide, so that spare programmes fade.
        """
        spans = np.ptp(self._padded(self.activities.mean), axis=0).clip(min=1)
        return np.ones_like(spans) if self._has_misfit and not self._is_final else 1 / spans

    @property
    def _has_misfit(self) -> bool:
        """Straying from a weight can be told from the weight only with labels to spare.

        In a search it serves to weed out programmes, and one that is alone has been tested already.
        """
        n_labels, n_programmes = self.activities.mean.shape
        if self._given:
            return n_labels > n_programmes
        return n_labels > n_programmes + 1 and (self._is_final or n_programmes > 1)

    def finish(self) -> Factorisation:
        """Fit the programmes that a search has kept, with a misfit of only what no weights could fit.

        During the search a misfit competes with the weights, so that spare programmes fade. But it then
        follows the controls' noise, in a way that :class:`Overfit` cannot allow for.
        """
        self._is_final = True
        self._summing = self.weights.mean.shape[1] > 1
        self._misfit[:] = 0
        self._n_rounds = FIRST_ROUNDS
        self.run()
        # Until now the weights were each gene's best explanation. No update may follow this.
        summed = self.summed(self.weights)
        mean = summed.average(summed.mean)
        self._intercept += (self.centre * (self.weights.mean - mean)).sum(axis=1)
        self.weights.mean = mean
        self.weights.probability = summed.sign_probability(mean)
        self.errors = summed.errors()
        self.weights.variance = np.square(self.errors).sum(axis=0)
        return self

    def summed(self, weights: Side) -> Summed:
        """Return the posterior of weights like these, summed over each gene's intercept."""
        return Summed(weights, *self.equations, self.centre * np.sqrt(self._intercept_precision)[:, None])

    def bound(self, response: np.ndarray, variance: np.ndarray) -> float:
        """Return the lower bound on the log evidence of a working response, up to a constant."""
        squares = np.square(response - self.fitted()) + self._uncertainty()
        of_background = self._table.n_cells @ np.square(self._background).sum(axis=1)
        divergence = self.weights.divergence.sum() + self.activities.divergence.sum()
        return float(-((squares / variance).sum() + of_background) / 2 - divergence)

    def estimate(self, table: Changes, with_noise: Iterable[np.ndarray] = ()) -> Estimates:
        """Regress any labels' changes on the weights.

        ``with_noise`` gives the weights' covariance with each label's noise, as genes by programmes. What a
        regression owes to that is taken out, and adds to its error.
        """
        n_programmes = self.weights.mean.shape[1]
        design, precision, covariance, solved = self._regress(table)
        variance = np.einsum("taa->ta", covariance)[:, :n_programmes].copy()
        # What the mixing adds to a single gene's variance is in its precision already.
        counted = np.square(table.mixing).sum(axis=1)
        chance = 1 / table.n_cells[:-1] + 1 / table.n_cells[-1]
        for row, inverse in enumerate(covariance):
            influence = inverse[:n_programmes] @ design.T * precision[row]
            shared = np.square(influence @ table.mixing).sum(axis=1) - influence**2 @ counted
            variance[row] += np.maximum(shared, 0) * chance[row]
            # A guide or a replicate that responds more does so in all of a programme's genes at once.
            variance[row] += np.square(
                (influence * np.sign(self.weights.mean.T)) @ np.sqrt(table.between[row])
            )
        mean = solved[:, :n_programmes]
        for row, of_weights in enumerate(with_noise):
            owed = covariance[row, :n_programmes, :n_programmes] @ of_weights.T * precision[row]
            mean[row] -= owed.sum(axis=1)
            variance[row] += np.square(owed).sum(axis=1)
        return Estimates(mean, np.sqrt(variance))

    def _regress(self, table: Changes) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Return the design, and for each label less the controls: the precision, covariance and slopes."""
        design = np.c_[self.weights.mean + self._offset, self._slopes]
        ridge = np.arange(design.shape[1]) >= self.weights.mean.shape[1]

        def solve(response: np.ndarray, precision: np.ndarray, n_cells: np.ndarray) -> tuple[np.ndarray, ...]:
            prior = np.eye(len(ridge)) * (n_cells[:, None, None] * ridge + 1e-9)
            covariance = np.linalg.inv(grams(precision, design) + prior)
            return covariance, np.einsum("tab,tb->ta", covariance, precision * response @ design)

        response, precision = self._linearise(table, None)
        for _ in range(2):
            solved = solve(response - self._intercept, precision, table.n_cells)[1]
            response, precision = self._linearise(table, solved @ design.T + self._intercept)
        # The intercepts hold noise of the fit, which cancels only in a difference that is taken gene by gene.
        precision, n_cells = (1 / (1 / x[:-1] + 1 / x[-1]) for x in (precision, table.n_cells))
        covariance, solved = solve(response[:-1] - response[-1], precision, n_cells)
        return design, precision, covariance, solved

    def _padded(self, values: np.ndarray) -> np.ndarray:
        """Add the controls' row."""
        return np.pad(values, ((0, 1), (0, 0)))

    def fitted(self) -> np.ndarray:
        """Return the fit's log changes, as rows by genes."""
        shared = self._background @ self._slopes.T + self._intercept
        return self._padded(self.activities.mean) @ (self.weights.mean + self._offset).T + shared

    def _uncertainty(self) -> np.ndarray:
        """Return the posterior variance of the weights times the activities less each gene's centre."""
        weights, centre = self.weights, self.centre
        mean, variance = map(self._padded, (self.activities.mean, self.activities.variance))
        pull = weights.variance * centre
        of_weights = mean**2 @ weights.variance.T - 2 * mean @ pull.T + (pull * centre).sum(axis=1)
        return of_weights + variance @ (weights.mean**2 + weights.variance).T

    def _linearise(self, table: Changes, fitted: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        """Return the working response and its precision, given the misfit."""
        response, variance = linearised(table, fitted)
        # The controls do not stray. If they could, a gene's whole weight could pass for their error.
        misfit = self._padded(np.tile(self._misfit, (len(table.change) - 1, 1)))
        return response, 1 / (variance + misfit)

    def _update_genes(self, response: np.ndarray, precision: np.ndarray) -> None:
        activities = self._padded(self.activities.mean)
        response = response - self._background @ self._slopes.T
        about_zero = grams(precision.T, activities, self._padded(self.activities.variance))
        # Each gene's intercept, which is the controls' noise, is integrated out.
        self._intercept_precision = total = precision.sum(axis=0)
        self.centre = centre = precision.T @ activities / total[:, None]
        level = (precision * response).sum(axis=0) / total
        gram = about_zero - total[:, None, None] * centre[:, :, None] * centre[:, None, :]
        products = (precision * (response - level)).T @ activities
        if not self._given:
            if self._has_offsets:
                self._update_offset(gram, products)
            self.equations = gram, products - gram @ self._offset
            if self._n_rounds in (0, FIRST_ROUNDS):
                # From zero, a gene that all labels change would stay in its intercept.
                exact = _solved(about_zero, (precision * response).T @ activities) - self._offset
                self.weights.restart(*self.equations, [exact, *self._rivals()])
            self.weights.update(*self.equations, learn=not (self._summing and self._n_rounds))
            if self._summing:
                self._follow_sum()
        self._intercept = level - (centre * (self.weights.mean + self._offset)).sum(axis=1)

    def _follow_sum(self) -> None:
        """Give the weights the priors that the sum learns, and each gene its best explanation under them."""
        self._summed = self.summed(self.weights)
        self.weights.shares = self._summed.shares
        self.weights.restart(*self.equations, self._rivals())
        self.weights.update(*self.equations, learn=False)

    def _rivals(self) -> list[np.ndarray]:
        """Return the weights for each programme, had the controls erred by just enough to make its own zero.

        With few controls, a rise in some labels looks much like a fall in the others. No update of one
        weight at a time gets from the one to the other.
        """
        weights = self.weights.mean
        slopes = _solved(self.equations[0], self.centre)
        errors = np.divide(weights, slopes, out=np.zeros_like(weights), where=np.abs(slopes) > 1e-9)
        return [weights - slopes * error[:, None] for error in errors.T if error.any()]

    def _update_offset(self, gram: np.ndarray, products: np.ndarray) -> None:
        """Take the median gene to be unchanged at first, and then the genes that seem to be.

        The likeliest offset will not do. Where many genes rise, it centres them all, as the prior is.
        """
        precision = np.einsum("gkk->gk", gram).clip(1e-12)
        if self._n_rounds:
            mean = self.weights.mean
            left = mean + (products - np.einsum("gkl,gl->gk", gram, mean + self._offset)) / precision
        else:
            left = np.linalg.solve(gram + 1e-6 * np.eye(gram.shape[1]), products[..., None])[..., 0]
        trust = np.sqrt(precision) * (1.01 - self.weights.probability)
        self._offset += np.array(list(map(weighted_median, left.T, trust.T)))

    def _update_labels(self, response: np.ndarray, precision: np.ndarray) -> None:
        table, k = self._table, self.weights.mean.shape[1]
        mean, covariance, pull = self._moments(precision)
        design = np.c_[mean + self._offset, self._slopes]
        gram = grams(precision, design)
        gram[:, :k, :k] += covariance
        intercept = self._intercept + (self.centre * (self.weights.mean - mean)).sum(axis=1)
        products = precision * (response - intercept) @ design
        products[:, :k] += precision @ pull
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
            # Under a fixed prior, the weaker activities would drift to give the weights a size that suits it.
            self.weights.stretch(strongest, self.least_units)
            self._offset *= strongest
            self.centre /= strongest
            gram, products = self.equations
            self.equations = gram / np.outer(strongest, strongest), products / strongest

    def _moments(self, precision: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the weights' mean, and their covariance: summed for each row, and times the centre."""
        if self._summing:
            mean, covariance = self._summed.moments()
            return (
                mean,
                np.tensordot(precision, covariance, 1),
                np.einsum("gkl,gl->gk", covariance, self.centre),
            )
        mean, variance = self.weights.mean, self.weights.variance
        return mean, (precision @ variance)[:, None] * np.eye(mean.shape[1]), variance * self.centre

    def _update_misfit(self, response: np.ndarray, precision: np.ndarray) -> None:
        residual = (response - self.fitted())[:-1]
        if self._is_final:
            activities = self.activities
            doubt = activities.variance @ self.weights.mean.T**2
            step = _excess_variance(residual.T, precision[:-1].T, activities.mean, doubt.T)
        else:
            excess = residual**2 + self._uncertainty()[:-1] + 1 / precision.sum(axis=0)
            step = np.average(excess - 1 / precision[:-1], axis=0, weights=precision[:-1] ** 2)
        is_search = not (self._given or self._is_final)
        self._misfit = np.clip(self._misfit + step, 0, _MAX_SEARCH_MISFIT if is_search else None)


def linearised(table: Changes, about: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """Return the working response near some fitted log changes, and its variance.

    With none, it is the observed log changes, which are biased where there are only a few counts.
    """
    if about is None:
        return table.change, noise(table, table.change)
    about = np.clip(about, -10, 10)
    variance = noise(table, about)
    relative = table.ratio * np.exp(-about)
    bound = 1 + _LINEAR_RANGE * np.sqrt(variance)
    residual = np.minimum(relative, bound) - 1 + np.log(np.maximum(relative / bound, 1))
    return about + residual, variance


def _solved(gram: np.ndarray, products: np.ndarray) -> np.ndarray:
    """Solve each gene's normal equations, under a standard normal prior."""
    return np.linalg.solve(gram + np.eye(gram.shape[1]), products[..., None])[..., 0]


def _excess_variance(
    values: np.ndarray, precision: np.ndarray, activities: np.ndarray, doubt: np.ndarray
) -> np.ndarray:
    """Return how far each row varies beyond its noise, about its least-squares fit to the activities.

    ``doubt`` is what each entry's variance owes to the activities' errors.
    """
    design = np.c_[np.ones(len(activities)), activities]
    gram = grams(precision, design)
    inverse = np.linalg.inv(gram + 1e-6 * gram[:, :1, :1] * np.eye(design.shape[1]))
    residual = values - np.einsum("gab,gb->ga", inverse, precision * values @ design) @ design.T
    pairs = (design[:, :, None] * design[:, None]).reshape(len(design), -1)
    left = 1 - precision * (inverse.reshape(len(inverse), -1) @ pairs.T)
    excess = precision**2 * (residual**2 + left * (doubt - 1 / precision))
    return excess.sum(axis=1) / (precision**2 * np.maximum(left, _MIN_LEFT)).sum(axis=1)


def weighted_median(values: np.ndarray, weights: np.ndarray) -> float:
    """Return the value that has half of the weight on either side."""
    order = np.argsort(values, kind="stable")
    return float(values[order][np.searchsorted(weights[order].cumsum(), weights.sum() / 2)])


def noise(table: Changes, change: np.ndarray) -> np.ndarray:
    """Return the variance of each entry, if its true log change is this."""
    return table.counting * np.exp(-change) + table.cells + table.between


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
