"""What cells would express with no programme, and how a state of unlabelled cells differs from that."""

from __future__ import annotations

import numpy as np
from sklearn.neighbors import NearestNeighbors
from sklearn.utils.extmath import randomized_svd

from ._changes import Changes
from ._shared_noise import BACKGROUND_AXES, GENES_PER_AXIS
from ._sparse import grams, noise

# A component of the background must be this many times as long as the longest of noise.
_ABOVE_NOISE = 1.05
_MAX_RESIDUAL = 4
_MAX_STEP = 1.5
_MIN_MEAN = 1e-6
_MIN_WEIGHT = 0.05
_NEIGHBOURS = 10
# A state's genes also help to place its cells. So its mean place is only as sure as that of so many cells.
_PLACED_CELLS = 100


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
        chance = randomized_svd(np.random.default_rng(0).permuted(values[rows], axis=0), 1, random_state=0)[1]
        scores = values @ axes[lengths > _ABOVE_NOISE * chance][:n_axes].T
        # A state's weights and its cells' places could offset each other, as in the genes of the cell cycle.
        # So the states are moved, as little as will do, until both groups have one mean place.
        sides = (control - control.mean())[None]
        scores -= member[:, :-1] @ np.linalg.lstsq(sides @ member[:, :-1], sides @ scores)[0]
        self._places = scores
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
        """Return the table of states, given as cells by states with the controls last."""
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
            slopes=self._slopes,
            mixing=np.zeros((seen.shape[1], 0)),
            n_cells=np.full(len(member), _PLACED_CELLS),
            relative=self._relative,
        )

    def matched_changes(self, member: np.ndarray) -> Changes:
        """Return that table, less the misfit in the controls that lie nearest to each state's cells.

        A state may hold only one kind of cell, and the regression may fit that kind's markers badly.
        """
        own = self.changes(member)
        if not self._places.size:
            return own
        control = member[:, -1] > 0
        search = NearestNeighbors(n_neighbors=min(_NEIGHBOURS, control.sum())).fit(self._places[control])
        votes = np.zeros_like(member)
        votes[control] = search.kneighbors_graph(self._places).T @ member
        votes[:, -1] = control
        # A state's votes then add up to the effective number of its controls.
        matched = self.changes(votes * votes.sum(axis=0) / (np.square(votes).sum(axis=0) + 1e-30))
        misfit = matched.change - matched.change[-1]
        variance = noise(matched, matched.change)
        return own._replace(
            change=own.change - misfit,
            ratio=own.ratio * np.exp(-misfit),
            counting=own.counting * np.exp(-misfit),
            between=np.maximum(variance - variance[-1], 0),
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
