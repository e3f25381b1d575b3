"""Programmes where the targets are not known: each perturbed cell has one of them, or none.

Cells are compared with a log-linear background. Directions in which they leave it are the candidates, and a
mixture is fitted by expectation maximisation. A state that controls have too is a mere misfit.
"""

from __future__ import annotations

import numpy as np
import pandas as pd
from scipy import special, stats
from sklearn.utils.extmath import randomized_svd

from ._changes import Changes
from ._shared_noise import BACKGROUND_AXES, GENES_PER_AXIS
from ._sparse import Factorisation, grams
from ._varimax import varimax

# A component of the background must be this many times as long as the longest of noise.
_ABOVE_NOISE = 1.05
_CANDIDATES = 30
_LEVEL = 0.01
# A state is looked for among each of these shares of the cells, so that a rare one is not diluted.
_TOPS = np.array([0.3, 0.1, 0.03])
_MAX_RESIDUAL = 4
_OUTLYING = 1.3
_MAX_STEP = 1.5
_MIN_MEAN = 1e-6
# One cell in so many has no say in the search, and is kept to confirm each state.
_HELD_OUT = 5
_ROUNDS = 5
_SEARCHES = 4
_STEPS = 4
# A state must hold this share of the perturbed cells, and be this many times as common as in the controls.
_MIN_SHARE = 0.01
_MIN_EXCESS = 2
# A state repeats a commoner one if they have this cosine.
_ALIKE = 0.7
_MIN_WEIGHT = 0.05


class Background:
    """Each cell's expected counts with no programme: a negative binomial regression on principal components.

    Parameters
    ----------
    counts, size
        Cells by genes, and the size factors.
    covariates
        Cells by columns of a design matrix, which spans the intercept.
    relative
        As in :class:`Changes`.
    """

    def __init__(self, counts: np.ndarray, size: np.ndarray, covariates: np.ndarray, relative: bool):
        self._relative = relative
        self.counts = counts
        self._size = size[:, None].astype(np.float32)
        self._covariates = covariates
        self._slopes = np.zeros((counts.shape[1], 0))
        self.mean = self._size * (counts.sum(axis=0) + 0.5) / size.sum(dtype=np.float32)
        self.dispersion = np.ones(counts.shape[1], np.float32)

    def fit(
        self, member: np.ndarray, weights: np.ndarray, control: np.ndarray, seen: np.ndarray, n_steps: int
    ) -> None:
        """Fit, given cells by states, with none last, and genes by states. Seen controls set the axes."""
        rows = control & seen
        factor = self._factor = (member @ np.exp(np.c_[weights, np.zeros(len(weights))].T)).astype(np.float32)
        values = np.log1p(self.counts / (self._size * factor))
        values = (values - values[rows].mean(axis=0)) / np.sqrt(values[rows].std(axis=0) + 0.05)
        n_axes = min(BACKGROUND_AXES, values.shape[1] // GENES_PER_AXIS)
        _, lengths, axes = randomized_svd(values[rows], max(n_axes, 1), random_state=0)
        # Components of mere noise would still take up a programme, since they hold its genes.
        noise = randomized_svd(np.random.default_rng(0).permuted(values[rows], axis=0), 1, random_state=0)[1]
        scores = values @ axes[lengths > _ABOVE_NOISE * noise][:n_axes].T
        # A state's weights and its cells' places could offset each other, as in the genes of the cell cycle.
        # So the states are moved, as little as will do, until both groups have one mean place.
        sides = (control - control.mean())[None]
        scores -= member[:, :-1] @ np.linalg.lstsq(sides @ member[:, :-1], sides @ scores)[0]
        design = np.c_[self._covariates, scores / (scores.std(axis=0) + 1e-6)].astype(np.float32)
        ridge = np.diag(np.where(np.arange(design.shape[1]) < self._covariates.shape[1], 1e-2, 10))
        for _ in range(n_steps):
            self._step(design, ridge)
        mean = self.mean * factor
        weight = (1 + self.dispersion * mean) ** -2
        excess = (weight * (np.square(self.counts - mean) - mean)).sum(axis=0)
        self.dispersion = np.clip(excess / (weight * mean**2).sum(axis=0), 1e-3, 10)

    def _step(self, design: np.ndarray, ridge: np.ndarray) -> None:
        """Take one of Newton's steps for every gene."""
        counts, mean = self.counts, self.mean * self._factor
        damping = 1 / (1 + self.dispersion * mean)
        weight = mean * damping**2 * (1 + self.dispersion * counts)
        before = np.log(self.mean / self._size)
        products = (weight * before + (counts - mean) * damping).T @ design
        slopes = np.linalg.solve(grams(weight.T, design) + ridge, products[..., None])[..., 0]
        self._slopes = slopes[:, self._covariates.shape[1] :]
        self.mean *= np.exp(np.clip(design @ slopes.T.astype(np.float32) - before, -_MAX_STEP, _MAX_STEP))
        np.maximum(self.mean, _MIN_MEAN, out=self.mean)

    def residuals(self) -> np.ndarray:
        """Return the score residuals that the states leave, standardised for each gene and clipped."""
        mean = self.mean * self._factor
        scores = (self.counts - mean) / (1 + self.dispersion * mean)
        return np.clip(scores / (scores.std(axis=0) + 1e-6), -_MAX_RESIDUAL, _MAX_RESIDUAL)

    def overlaps(self, weights: np.ndarray, member: np.ndarray, control: np.ndarray) -> np.ndarray:
        """Return the cosines between states, by how far each one's cells lie along the other's weights.

        If those cells had no say in the weights, the noise of the weights does not lower them.
        """
        along = (self.counts - self.mean) / (1 + self.dispersion * self.mean) @ weights.astype(np.float32)
        moved = np.maximum(member.T @ (along - along[control].mean(axis=0)), 1e-9)
        return np.sqrt(moved * moved.T / np.outer(np.diag(moved), np.diag(moved)))

    def changes(self, member: np.ndarray) -> Changes:
        """Return the table of states, given as cells by states with the controls last.

        A state's genes also help to place its cells on the background's axes. That error does not fall with
        more cells, so the mean and the variance of their places are left as uncertain as a single cell's.
        """
        damping = 1 / (1 + self.dispersion * self.mean)
        member = member.T.astype(np.float32)
        seen = member @ (damping * self.counts)
        expected = member @ (damping * self.mean) + 1e-6
        counted = member @ (damping**2 * self.mean)
        return Changes(
            change=np.log((seen + 0.5) / (expected + 0.5)),
            ratio=seen / expected,
            counting=(counted + 1e-6) / expected**2,
            cells=np.maximum(expected - counted, 0) / expected**2 + 1e-12,
            between=0 * seen,
            slopes=np.c_[self._slopes, self._slopes**2 / 2],
            mixing=np.zeros((seen.shape[1], 0)),
            n_cells=np.ones(len(member)),
            relative=self._relative,
        )

    def log_ratios(self, weights: np.ndarray) -> np.ndarray:
        """Return cells by states: the log likelihood of each column of weights, over that of none."""
        ratios = np.zeros((len(self.counts), weights.shape[1] + 1))
        for state, column in enumerate(weights.T.astype(np.float32)):
            genes = np.flatnonzero(np.abs(column) > _MIN_WEIGHT)
            counts, dispersion = self.counts[:, genes], self.dispersion[genes]
            load = self.mean[:, genes] * dispersion
            gain = np.log1p(load * np.expm1(column[genes]) / (1 + load))
            ratios[:, state] = counts @ column[genes] - ((counts + 1 / dispersion) * gain).sum(axis=1)
        return ratios


def find_states(
    background: Background, control: np.ndarray, replicate: np.ndarray | None, max_states: int
) -> tuple[Factorisation, np.ndarray] | None:
    """Return the states' weights, and cells by states with that of no response last; or ``None`` if none."""
    held_out = np.arange(len(control)) % _HELD_OUT == 0
    member = np.ones((len(control), 1))
    background.fit(member, np.zeros((background.counts.shape[1], 0)), control, ~held_out, 5)
    for n_done in range(_ROUNDS):
        if n_done < _SEARCHES:
            found = _candidates(background.residuals(), control, ~held_out)
            member = np.c_[found[:, :-1], found[:, -1:] * member]
        if member.shape[1] == 1:
            return None
        for _ in range(_STEPS):
            fit = _weights(background, member, control, ~held_out)
            fitted = fit.fitted()
            # The background was fitted to all cells, but the states are measured from the controls.
            background.mean *= np.exp(fitted[-1])
            ratios = background.log_ratios((fitted[:-1] - fitted[-1]).T)
            member, shares = _expectation(ratios, control)
        confirmed = _in_excess(ratios[held_out, :-1], control[held_out])
        if replicate is not None:
            confirmed &= _in_most_replicates(ratios[:, :-1], control, replicate)
        weights = fit.weights.mean
        overlaps = background.overlaps(weights, member[:, :-1] * (held_out & ~control)[:, None], control)
        kept = _real(overlaps, shares, confirmed)[:max_states]
        ratios = ratios[:, [*kept, -1]]
        member, shares = _expectation(ratios, control)
        # The background must not know a cell's group, or it could make a difference between the groups.
        blind = special.softmax(
            ratios + np.log(np.array([control.mean(), 1 - control.mean()]) @ shares + 1e-30), axis=1
        )
        background.fit(blind, weights[:, kept], control, ~held_out, 1)
    if member.shape[1] == 1:
        return None
    return _weights(background, member, control, np.ones_like(control)), member


def _weights(
    background: Background, member: np.ndarray, control: np.ndarray, used: np.ndarray
) -> Factorisation:
    """Compare each state with the controls alone. Other cells may be in a state that was not found."""
    member = np.c_[member[:, :-1] * ~control[:, None], control] * used[:, None]
    return Factorisation(background.changes(member), np.eye(member.shape[1] - 1), fixed=True).run(12)


def _candidates(residuals: np.ndarray, control: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """Give a state to each sparse direction in which perturbed cells lie out more often than controls."""
    residuals = residuals - residuals.mean(axis=0)
    directions = randomized_svd(residuals, min(_CANDIDATES, *residuals.shape), random_state=0)[2].T
    directions = directions @ varimax(directions)
    # A programme that no component has caught still shifts the perturbed cells' mean.
    shifts = residuals[seen & ~control].mean(axis=0) - residuals[seen & control].mean(axis=0)
    shifts /= (residuals.std(axis=0) + 1e-6) * np.sqrt(
        1 / (seen & control).sum() + 1 / (seen & ~control).sum()
    )
    directions = np.c_[directions, shifts * (np.abs(shifts) > 2)]
    scores = residuals @ directions.astype(np.float32)
    scores = (scores - np.median(scores[control], axis=0)) / (scores[control].std(axis=0) + 1e-9)
    scores = np.c_[scores, -scores]
    scores = np.c_[scores[:, _in_excess(scores[seen], control[seen])], np.full(len(scores), _OUTLYING)]
    state = scores.argmax(axis=1)
    return np.eye(scores.shape[1])[state]


def _in_excess(scores: np.ndarray, control: np.ndarray) -> np.ndarray:
    """Mark the columns whose top holds more perturbed cells than chance gives, by Fisher's test."""
    far = scores[:, None] > np.quantile(scores, 1 - _TOPS, axis=0)
    pvalues = stats.hypergeom.sf(far[~control].sum(axis=0) - 1, len(far), far.sum(axis=0), (~control).sum())
    return pvalues.min(axis=0) < _LEVEL / pvalues.size


def _in_most_replicates(scores: np.ndarray, control: np.ndarray, replicate: np.ndarray) -> np.ndarray:
    """Mark the columns whose top tenth holds more of the perturbed samples, by a t-test between samples."""
    far = pd.DataFrame(scores > np.quantile(scores, 0.9, axis=0)).groupby([control, replicate]).mean()
    sides = [np.sqrt(far.loc[side].to_numpy()) for side in (False, True)]
    if min(map(len, sides)) < 2:
        return np.zeros(scores.shape[1], bool)
    moments = [(side.mean(axis=0), side.std(axis=0, ddof=1) + 1e-6, len(side)) for side in sides]
    return (
        stats.ttest_ind_from_stats(*moments[0], *moments[1], alternative="greater").pvalue
        < _LEVEL / scores.shape[1]
    )


def _expectation(ratios: np.ndarray, control: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each cell's states, and their shares in the controls, and in the rest."""
    likelihood = special.softmax(ratios, axis=1) + 1e-30
    shares = np.full((2, ratios.shape[1]), 1 / ratios.shape[1])
    for share, cells in zip(shares, (control, ~control), strict=True):
        own = likelihood[cells]
        for _ in range(30):
            share *= own.T @ (1 / (own @ share)) / len(own)
    member = likelihood * np.where(control[:, None], *shares)
    return member / member.sum(axis=1, keepdims=True), shares


def _real(overlaps: np.ndarray, shares: np.ndarray, confirmed: np.ndarray) -> list[int]:
    """Return the states that controls lack and that repeat no other, from the most common."""
    kept: list[int] = []
    for state in np.argsort(shares[0, :-1] - shares[1, :-1], kind="stable"):
        is_new = (overlaps[state, kept] < _ALIKE).all()
        if is_new and confirmed[state] and shares[1, state] > max(_MIN_SHARE, _MIN_EXCESS * shares[0, state]):
            kept.append(int(state))
    return kept
