"""The probability that a cell carries a guide, from a mixture of ambient, debris and expressed UMIs.

``docs/methods/guide-calling.md`` gives the model. A count is judged against the *other* counts of its cell
and of its guide, so that it never supports its own explanation.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy import optimize, sparse
from scipy.special import expit, gammaln, softmax

# One UMI can be a sequencing error, and is never a call.
_MIN_UMIS = 2
# A larger screen is fitted in runs of cells with about this many non-zero counts, which bounds the memory.
_RUN_ENTRIES = 4_000_000
_MAX_ITERATIONS = 30
# The fit ends when the probabilities change by less than this, for each call.
_TOLERANCE = 1e-3
_SMALLEST_KEPT = 0.01
_DISPERSION_SAMPLE = 20_000
# Without these bounds, the ambient part of a clean screen widens until it takes in the weak guides.
_DISPERSION_BOUNDS = ((0.02, 0.2), (0.02, 1.0))
# How many ambient UMIs, and how many cells, the prior of one guide is worth.
_PRIOR_UMIS = 5.0
_PRIOR_CELLS = 3.0
# Debris of another cell holds up to about this share of the UMIs of a guide that is carried.
_DEBRIS_LIMIT = 0.1
_MIN_VARIANCE = 0.05
_TINY = 1e-9


class _Entries(NamedTuple):
    """Non-zero counts in order of cell, with the cell, guide and lane of each."""

    umis: np.ndarray
    cell: np.ndarray
    guide: np.ndarray
    lane: np.ndarray

    def take(self, which: np.ndarray | slice) -> _Entries:
        return _Entries(*(column[which] for column in self))


def guide_probabilities(counts: sparse.csr_matrix, lanes: np.ndarray, depth: np.ndarray) -> sparse.csr_matrix:
    """Return cells by guides, with the posterior probabilities from 0.01 up. ``depth`` is of the RNA."""
    order = np.argsort(lanes, kind="stable")
    n_runs = -(-max(counts.nnz, 1) // _RUN_ENTRIES)
    runs = [
        _Mixture(counts[rows], lanes[rows], depth[rows]).fit()
        for rows in np.array_split(order, min(n_runs, len(order)))
    ]
    stacked = sparse.vstack(runs, format="csr")
    runs.clear()
    return stacked[np.argsort(order)]


def log_negative_binomial(umis: np.ndarray, mean: np.ndarray, excess: np.ndarray) -> np.ndarray:
    """Return the log probability of counts whose variance is ``mean * (1 + excess)``."""
    size = mean / excess
    ways = gammaln(umis + size) - gammaln(size) - gammaln(umis + 1)
    return ways + umis * np.log(excess) - (umis + size) * np.log1p(excess)


def log_log_logistic(umis: np.ndarray, centre: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """Return the log probability of rounded counts whose logarithm is logistic, with these moments."""
    scale = np.sqrt(3 * variance) / np.pi
    lower = (np.log(umis - 0.5) - centre) / scale
    upper = (np.log(umis + 0.5) - centre) / scale
    return np.log(expit(upper) * expit(-lower) * -np.expm1(lower - upper) + 1e-300)


def log_debris_size(umis: np.ndarray, centre: np.ndarray) -> np.ndarray:
    """Return the log probability of counts from 2 up that are uniform in log, and end below ``exp(centre)``.

    The density of :math:`x = \\log y` is proportional to :math:`1 / (1 + (y / u)^2)`, with limit :math:`u`.
    """
    limit = np.square(_DEBRIS_LIMIT * np.exp(centre))
    lower = np.square(umis - 0.5)
    upper = np.square(umis + 0.5)
    mass = np.log1p(limit * 2 * umis / (lower * (upper + limit)))
    return np.log(mass / np.log1p(limit / (_MIN_UMIS - 0.5) ** 2))


def posterior(
    log_ratio: np.ndarray, share: np.ndarray, cell: np.ndarray, weights: np.ndarray, rate: float
) -> tuple[np.ndarray, np.ndarray]:
    """Sum over every set of guides that a cell may carry.

    Parameters
    ----------
    log_ratio, share, cell
        For each count: the log likelihood ratio of carried to ambient, its guide's share of the library, and
        its cell, numbered from 0.
    weights
        Cells by the prior weights of three cases: no guide, one guide, and independent guides.
    rate
        An independent guide has the prior odds ``rate * share``.

    Returns
    -------
    The probability of each count, and cells by the probabilities of the three cases.
    """
    evidence = share * np.exp(np.clip(log_ratio, -200, 200))
    total = np.bincount(cell, evidence)
    odds = rate * evidence
    log_cases = [np.zeros(len(total)), np.log(total), np.bincount(cell, np.log1p(odds))]
    cases = softmax(np.array(log_cases) + np.log(weights).T, axis=0)
    probability = (cases[1] / total)[cell] * evidence + cases[2][cell] * odds / (1 + odds)
    return np.minimum(probability, 1), cases.T


class _Mixture:
    """The fit to one run of cells, by expectation maximisation."""

    def __init__(self, counts: sparse.csr_matrix, lanes: np.ndarray, depth: np.ndarray) -> None:
        self.n_cells, self.n_guides = counts.shape
        self.lanes = np.unique(lanes, return_inverse=True)[1]
        self.n_lanes = int(self.lanes.max()) + 1
        self.by_lane = sparse.csr_matrix((np.ones(self.n_cells), (self.lanes, np.arange(self.n_cells))))
        log_depth = np.log1p(depth)
        self.log_depth = (
            log_depth - (np.bincount(self.lanes, log_depth) / np.bincount(self.lanes))[self.lanes]
        )
        cell = np.repeat(np.arange(self.n_cells), np.diff(counts.indptr))
        entries = _Entries(
            np.rint(counts.data).astype(float), cell, counts.indices.astype(int), self.lanes[cell]
        )
        self.cell_umis = self._by_cell(entries, entries.umis)
        self.guide_umis = self._by_lane_and_guide(entries, entries.umis)
        is_candidate = entries.umis >= _MIN_UMIS
        self.candidates = entries.take(is_candidate)
        self.strays = entries.take(_evenly(np.flatnonzero(~is_candidate)))
        self.n_strays = int((~is_candidate).sum())
        self.occupied, self.position = np.unique(self.candidates.cell, return_inverse=True)
        self.source_weights = np.ones((self.n_lanes, 3))
        self.dispersion = np.log([0.05, 0.1])
        self.weights = np.tile([0.1, 0.45, 0.45], (self.n_lanes, 1))
        self.rate = 1.0
        self.debris_rate = 0.01
        self.debris = np.zeros(len(self.position))

    def fit(self) -> sparse.csr_matrix:
        """Return the probabilities, as cells by guides."""
        entries = self.candidates
        probability = self._first_guess()
        for _ in range(_MAX_ITERATIONS):
            if probability.sum() < 0.5:
                break
            previous = probability
            probability = self._step(previous)
            if np.abs(probability - previous).sum() < _TOLERANCE * probability.sum():
                break
        kept = probability >= _SMALLEST_KEPT
        where = (entries.cell[kept], entries.guide[kept])
        return sparse.csr_matrix((probability[kept], where), (self.n_cells, self.n_guides), np.float32)

    def _step(self, probability: np.ndarray) -> np.ndarray:
        """Refit every part of the model, and return the new probabilities."""
        entries = self.candidates
        centre, variance = self._fit_expressed(probability)
        library = self._fit_library(probability)
        share = library[entries.lane, entries.guide]
        log_debris = np.log(self.debris_rate * share) + log_debris_size(entries.umis, centre)
        log_background = np.logaddexp(self._log_ambient(probability), log_debris)
        log_ratio = log_log_logistic(entries.umis, centre, variance) - log_background
        probability = self._update(log_ratio, share, library.mean(axis=0))
        self.debris = (1 - probability) * np.exp(log_debris - log_background)
        self.debris_rate = (self.debris.sum() + 1) / self.n_cells
        return probability

    def _first_guess(self) -> np.ndarray:
        """Start from the counts that are large both for their cell and for their lane."""
        entries = self.candidates
        top = np.zeros(self.n_cells)
        np.maximum.at(top, entries.cell, entries.umis)
        log_top = np.bincount(self.lanes, top**0.5 * np.log1p(top))
        typical = np.expm1(log_top / (np.bincount(self.lanes, top**0.5) + _TINY))
        bound = np.maximum(0.1 * top, 0.05 * typical[self.lanes])
        return (entries.umis > np.maximum(bound[entries.cell], _MIN_UMIS)).astype(float)

    def _fit_expressed(self, probability: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and variance of log UMIs if carried, by lane, RNA depth, guide and cell."""
        entries = self.candidates
        log_umis = np.log(entries.umis)
        residual = log_umis - np.average(log_umis, weights=probability)
        n_in_lane = np.bincount(entries.lane, probability) + 1
        residual -= (np.bincount(entries.lane, probability * residual) / n_in_lane)[entries.lane]
        depth = self.log_depth[entries.cell]
        residual -= depth * (probability * depth @ residual) / (probability @ depth**2 + 1)
        residual, _ = _without_group_effect(residual, probability, entries.guide)
        residual, variance = _without_group_effect(residual, probability, entries.cell)
        return log_umis - residual, variance

    def _log_ambient(self, probability: np.ndarray) -> np.ndarray:
        """Fit the UMIs of guides that are not carried. Return each likelihood."""
        entries = self.candidates
        probability = np.minimum(probability + self.debris, 1)
        carried = probability * entries.umis
        cell_carried = self._by_cell(entries, carried)
        cell_ambient = np.maximum(self.cell_umis - cell_carried, 0)
        guide_carried = self._by_lane_and_guide(entries, carried)
        guide_ambient = np.maximum(self.guide_umis - guide_carried, 0)

        # A guide's share of the ambient UMIs of its lane. The prior is its share in all lanes.
        expressed = guide_carried.sum(axis=0) + guide_carried.sum() / self.n_guides * 0.1
        pooled = guide_ambient.sum(axis=0) + _PRIOR_UMIS * self.n_guides * expressed / expressed.sum()
        profile = guide_ambient + _PRIOR_UMIS * self.n_guides * pooled / pooled.sum()
        # The ambient UMIs of a guide cannot be seen in the cells that carry it.
        n_carriers = self._by_lane_and_guide(entries, probability)
        n_in_lane = np.bincount(self.lanes)[:, None] + 1
        profile *= n_in_lane / (n_in_lane - n_carriers)
        profile /= profile.sum(axis=1, keepdims=True)
        visible = np.maximum(
            1 - self._by_cell(entries, probability * profile[entries.lane, entries.guide]), 0.01
        )

        # A cell's ambient UMIs come with the droplet, with its RNA, and as chimeras of its own guides.
        sources = np.column_stack([np.ones(self.n_cells), np.exp(self.log_depth), cell_carried])
        weights = self._fit_sources(sources * visible[:, None], cell_ambient)
        expected = (weights * sources).sum(axis=1)
        spread = _extra_variance(cell_ambient, expected * visible)

        def moments(some: _Entries, carries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            """Return the mean of each count, and its squared coefficient of variation, given the others."""
            share = profile[some.lane, some.guide]
            level = np.maximum(expected[some.cell] - weights[some.cell, 2] * carries * some.umis, _TINY)
            seen = 1 / spread + np.maximum(cell_ambient[some.cell] - (1 - carries) * some.umis, 0)
            foreseen = 1 / spread + level * np.maximum(visible[some.cell] - (1 - carries) * share, 0)
            return np.maximum(share * level * seen / foreseen, _TINY), 1 / seen

        mean, uncertainty = moments(entries, probability)
        stray_mean, stray_uncertainty = moments(self.strays, np.zeros(len(self.strays.umis)))
        possible = np.flatnonzero(probability < 0.999)
        sample = _evenly(possible)
        stray_weight = np.full(len(stray_mean), self.n_strays / max(len(stray_mean), 1))
        burst, overdispersion = self._fit_dispersion(
            np.concatenate([entries.umis[sample], self.strays.umis]),
            np.concatenate([mean[sample], stray_mean]),
            np.concatenate([uncertainty[sample], stray_uncertainty]),
            np.concatenate([(1 - probability[sample]) * len(possible) / max(len(sample), 1), stray_weight]),
        )
        return log_negative_binomial(entries.umis, mean, burst + (overdispersion + uncertainty) * mean)

    def _fit_sources(self, sources: np.ndarray, ambient: np.ndarray) -> np.ndarray:
        """Improve each lane's additive Poisson regression, and return its coefficients for each cell."""
        totals = self.by_lane @ sources + 1
        for _ in range(5):
            parts = sources * self.source_weights[self.lanes]
            explained = self.by_lane @ (parts * (ambient / parts.sum(axis=1))[:, None])
            self.source_weights = (explained + 0.1) / totals
        return self.source_weights[self.lanes]

    def _fit_dispersion(
        self, umis: np.ndarray, mean: np.ndarray, uncertainty: np.ndarray, weight: np.ndarray
    ) -> np.ndarray:
        """Return the two terms of the ambient variance that fit the non-zero counts best."""
        weight = weight / (weight.sum() + 1)

        def loss(log_terms: np.ndarray) -> float:
            burst, overdispersion = np.exp(log_terms)
            excess = burst + (overdispersion + uncertainty) * mean
            log_non_zero = np.log(-np.expm1(-mean / excess * np.log1p(excess)))
            return -weight @ (log_negative_binomial(umis, mean, excess) - log_non_zero)

        bounds = np.log(_DISPERSION_BOUNDS)
        fit = optimize.minimize(
            loss, self.dispersion, method="L-BFGS-B", bounds=bounds, options={"maxiter": 3}
        )
        self.dispersion = fit.x
        return np.exp(fit.x)

    def _fit_library(self, probability: np.ndarray) -> np.ndarray:
        """Return lanes by guides, with each guide's share of the guides that cells carry."""
        n_carriers = self._by_lane_and_guide(self.candidates, probability)
        pooled = n_carriers.sum(axis=0) + 1
        library = n_carriers + _PRIOR_CELLS * self.n_guides * pooled / pooled.sum()
        return library / library.sum(axis=1, keepdims=True)

    def _update(self, log_ratio: np.ndarray, share: np.ndarray, library: np.ndarray) -> np.ndarray:
        """Return the new probabilities, and refit the prior on the number of guides in a cell."""
        log_normaliser = np.log1p(self.rate * library).sum()
        weights = self.weights * [1, 1, np.exp(-min(log_normaliser, 500))]
        lanes = self.lanes[self.occupied]
        probability, cases = posterior(log_ratio, share, self.position, weights[lanes], self.rate)

        empty = weights * [1, 0, 1]
        by_cell = (empty / empty.sum(axis=1, keepdims=True))[self.lanes]
        by_cell[self.occupied] = cases
        n_by_case = self.by_lane @ by_cell
        self.weights = (n_by_case + 1) / (n_by_case + 1).sum(axis=1, keepdims=True)
        _, n_single, n_independent = n_by_case.sum(axis=0)
        mean_guides = (max(probability.sum() - n_single, 0) + 1) / (n_independent + 1)
        self.rate = mean_guides / np.sum(library / (1 + self.rate * library))
        return probability

    def _by_cell(self, entries: _Entries, values: np.ndarray) -> np.ndarray:
        return np.bincount(entries.cell, values, self.n_cells)

    def _by_lane_and_guide(self, entries: _Entries, values: np.ndarray) -> np.ndarray:
        sums = np.bincount(entries.lane * self.n_guides + entries.guide, values, self.n_lanes * self.n_guides)
        return sums.reshape(self.n_lanes, self.n_guides)


def _without_group_effect(
    residual: np.ndarray, weight: np.ndarray, group: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Take off the random effect that the rest of each group predicts. Return the residuals and variances."""
    weighted = weight * residual
    n_others = np.bincount(group, weight)[group] - weight
    sum_others = np.bincount(group, weighted)[group] - weighted
    total = max((weighted @ residual + 1) / (weight.sum() + 1), _MIN_VARIANCE)
    between = np.clip(weighted @ sum_others / (weight @ n_others + 10), 0, 0.8 * total)
    within = total - between
    gain = between / (within + between * n_others)
    return residual - gain * sum_others, within * (1 + gain)


def _extra_variance(observed: np.ndarray, expected: np.ndarray) -> float:
    """Estimate the squared coefficient of variation of Poisson rates, by moments."""
    weight = 1 / (1 + expected) ** 2
    excess = weight @ ((observed - expected) ** 2 - observed)
    return float(np.clip(excess / (weight @ expected**2 + _TINY), 0.01, 2))


def _evenly(positions: np.ndarray) -> np.ndarray:
    return positions[:: len(positions) // _DISPERSION_SAMPLE + 1]
