"""How much the odds of a kind of cell vary between control guides, and between replicates."""

from __future__ import annotations

import numpy as np
from scipy import sparse, special

from scident._screen import Layout, Replicates, combinations, dense, one_hot

from ._abundance_cells import NO_INFORMATION, Odds
from ._mixtures import VARIANCES, averaged_pvalues, likelihoods, posterior

GRID = VARIANCES[1:]
# Before any data are seen, the variance of a log odds is about this, give or take a factor of e**2.
_BETWEEN_GUIDES = 0.003
_WITHIN_PAIRS = 0.02
_BETWEEN_REPLICATES = 0.1
_PRIOR_SPREAD = 2
# The standard deviation of its log between kinds, and again between the groups within a kind.
_SPREAD = 0.8
# Groups share their controls, so that together they count as this many at most.
_PRIOR_GROUPS = 20
_FITTING_STEPS = 5
_MAX_STEP = 2


def _log_normal(centre: np.ndarray | float, spread: float) -> np.ndarray:
    return special.softmax(-(np.log(GRID / centre) ** 2) / (2 * spread**2), axis=-1)


def _priors(likelihood: np.ndarray, usual: float, counted: float = 1.0) -> np.ndarray:
    """Return groups by kinds by grid: what the other kinds and groups say of each variance.

    Each group is ``counted`` as this much of an independent one.
    """
    step = _log_normal(GRID[:, None], _SPREAD)
    of_groups = np.log(likelihood @ step.T) * counted
    of_kinds = np.log(likelihoods(of_groups.sum(axis=0)) @ step.T)
    # Shares sum to one, so the second of two kinds adds nothing to the first.
    n_others = max(len(of_kinds) - 1, 1)
    others = (of_kinds.sum(axis=0) - of_kinds) * (n_others - 1) / n_others
    of_kind = posterior(likelihoods(others), _log_normal(usual, _PRIOR_SPREAD)) @ step
    return posterior(likelihoods(of_groups.sum(axis=0) - of_groups), of_kind) @ step


def guide_posterior(guides: Odds, share: np.ndarray) -> np.ndarray:
    """Return kinds by grid: the variance between control guides, which hold these shares of the reference."""
    rest = 1 - share[:, None, None]
    deviation = (guides.score * np.sqrt(guides.null_variance))[:, :, None] * rest
    weight = 1 / (guides.null_variance[:, :, None] * rest + GRID)
    residual = deviation - (weight * deviation).sum(axis=0) / weight.sum(axis=0)
    logs = (np.log(weight) - weight * residual**2).sum(axis=0) - np.log(weight.sum(axis=0))
    likelihood = likelihoods(logs / 2)
    return posterior(likelihood, _priors(likelihood[None], _BETWEEN_GUIDES)[0])


def widen(odds: Odds, load: np.ndarray, weights: np.ndarray) -> Odds:
    """Add ``load`` times a variance between units, whose posterior on the grid is ``weights``."""
    shape = odds.score.shape
    flat = np.broadcast_to(weights, (*shape, len(GRID))).reshape(-1, len(GRID)).copy()
    pvalue = averaged_pvalues(odds.score.ravel(), (load / odds.implied).ravel(), flat, GRID).reshape(shape)
    added = load * (weights @ GRID)
    score = -special.ndtri(pvalue / 2) * np.sign(odds.score)
    return Odds(odds.change, odds.variance + added, score, odds.null_variance + added)


class ReplicateCounts:
    """The cells of each kind in every sample that compares a group with its reference.

    ``kinds`` and ``predicted`` are cells by kinds, and ``tilt`` is groups by kinds, as in ``KindCounts``.
    """

    def __init__(
        self,
        layout: Layout,
        replicates: Replicates,
        member: sparse.csr_matrix,
        kinds: sparse.csr_matrix,
        predicted: np.ndarray,
        tilt: np.ndarray,
    ):
        samples = replicates.samples(member, layout.reference)
        self._paired = samples.paired
        self._group, side, replicate = np.nonzero(np.stack([samples.rest, samples.own], axis=1))
        treated = side[:, None] > 0
        paired = samples.paired[self._group]
        self._block = np.where(paired, replicate, replicates.block[replicate])
        self._columns = np.c_[replicates.covariates[replicate] * ~paired[:, None], side]

        matched = np.isin(layout.stratum, layout.stratum[layout.reference])
        group, cell = sparse.csr_matrix(member.multiply(matched)).nonzero()
        n_replicates = len(replicates.block)
        places = group.astype(np.int64) * n_replicates + replicates.code[cell], cell
        own = sparse.csr_matrix((np.ones(len(cell)), places), (member.shape[0] * n_replicates, len(matched)))
        own = own[self._group * n_replicates + replicate]
        reference = sparse.csr_matrix(replicates.cells.T.multiply(layout.reference))
        inside = (member @ layout.reference > 0)[self._group, None]

        def sums(values: sparse.csr_matrix | np.ndarray) -> np.ndarray:
            of_own = dense(own @ values)
            return np.where(treated, of_own, dense(reference @ values)[replicate] - of_own * inside)

        self._observed = sums(kinds)
        self._expected = np.maximum(sums(predicted), 1e-9) * np.where(treated, tilt[self._group], 1)
        self._priors: np.ndarray | None = None

    def widen(self, cells: Odds, groups: np.ndarray, steady: np.ndarray) -> Odds:
        """Make replicates the unit of these groups' odds. The first call, on all groups, fits the prior."""
        rows = np.flatnonzero(np.isin(self._group, groups))
        group = np.searchsorted(groups, self._group[rows])
        others, expected_others = (
            (x * steady[group]).sum(axis=1, keepdims=True) - x * steady[group]
            for x in (self._observed[rows], self._expected[rows])
        )
        regression = _Logistic(
            self._observed[rows],
            others,
            np.log(self._expected[rows] / np.maximum(expected_others, 1e-9)),
            group,
            combinations(len(rows), group, self._block[rows]),
            self._columns[rows],
        )
        likelihood = regression.likelihood()
        if self._priors is None:
            self._priors = np.zeros(likelihood.shape)
            for paired in np.unique(self._paired):
                alike = self._paired == paired
                usual = _WITHIN_PAIRS if paired else _BETWEEN_REPLICATES
                # Unpaired groups all see the same scatter between the controls' replicates.
                n_groups = _PRIOR_GROUPS if paired else 2
                self._priors[alike] = _priors(likelihood[alike], usual, min(n_groups / alike.sum(), 1))
        weights = posterior(likelihood, self._priors[groups])
        change, load, reweighting, finite = regression.estimate(np.exp(weights @ np.log(GRID)))
        change = np.where(finite & (cells.variance < NO_INFORMATION), change, cells.change)
        sampling = cells.implied * reweighting
        score = np.sign(change) * np.minimum(np.abs(change) / np.sqrt(sampling), np.abs(cells.score))
        return widen(Odds(change, cells.variance * reweighting, score, sampling), load, weights)


class _Logistic:
    """One logistic regression for each group and kind, with an intercept for each block of samples.

    Each sample has a random term as well, and the fit is by penalised quasi-likelihood. Arrays are samples by
    kinds, and the last of the ``columns`` is tested.
    """

    def __init__(
        self,
        cells: np.ndarray,
        others: np.ndarray,
        offset: np.ndarray,
        group: np.ndarray,
        block: np.ndarray,
        columns: np.ndarray,
    ):
        self._group = group
        self._block = block
        self._columns = columns
        self._by_group = one_hot(group, group.max() + 1).T.tocsr()
        self._by_block = one_hot(block, block.max() + 1).T.tocsr()
        self._blocks_by_group = (self._by_group @ self._by_block.T).sign()
        treated = columns[:, -1:] > 0
        pairs = (cells * treated, others * ~treated), (others * treated, cells * ~treated)
        crossed = [self._blocks_by_group @ (self._by_block @ x * (self._by_block @ y)) for x, y in pairs]
        self._finite = np.minimum(*crossed) > 0

        total = cells + others
        log_odds = np.log((cells + 0.5) / (others + 0.5))
        for _ in range(_FITTING_STEPS):
            share = special.expit(log_odds)
            self._noise = 1 / np.maximum(total * share * (1 - share), 1e-9)
            self._response = log_odds - offset + (cells - total * share) * self._noise
            weight = 1 / (self._noise + _BETWEEN_REPLICATES)
            fitted = self._response - self._residualise(weight)[0] * self._noise * weight
            log_odds = log_odds + np.clip(fitted + offset - log_odds, -_MAX_STEP, _MAX_STEP)

    def likelihood(self) -> np.ndarray:
        """Return groups by kinds by grid: the restricted likelihood of the variance between replicates."""
        logs = []
        for variance in GRID:
            weight = 1 / (self._noise + variance)
            residual, _, log_determinant = self._residualise(weight)
            logs.append(self._by_group @ (np.log(weight) - weight * residual**2) - log_determinant)
        return likelihoods(np.stack(logs, axis=-1) / 2)

    def estimate(self, variance: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Fit at a variance between replicates.

        Return the log odds ratio, the weight of that variance in it, the factor by which weighting for that
        variance raises the noise of sampling cells, and whether the ratio is finite.
        """
        coefficients = self._coefficients(1 / (self._noise + variance[self._group]))
        sampling, least = (
            self._by_group @ (x**2 * self._noise) for x in (coefficients, self._coefficients(1 / self._noise))
        )
        return (
            self._by_group @ (coefficients * self._response),
            self._by_group @ coefficients**2,
            np.maximum(sampling / np.maximum(least, 1e-30), 1),
            self._finite,
        )

    def _coefficients(self, weight: np.ndarray) -> np.ndarray:
        tested = self._residualise(weight)[1]
        return weight * tested / np.maximum(self._by_group @ (weight * tested**2), 1e-30)[self._group]

    def _residualise(self, weight: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the residuals, the tested column's own, and the log determinant of the normal equations."""
        totals = self._by_block @ weight
        log_determinant = self._blocks_by_group @ np.log(totals)
        vectors = [*self._columns.T[:, :, None], self._response]
        vectors = [x - (self._by_block @ (weight * x) / totals)[self._block] for x in vectors]
        for j, vector in enumerate(vectors[:-1]):
            length = np.maximum(self._by_group @ (weight * vector**2), 1e-20)
            log_determinant += np.log(length)
            for later in vectors[j + 1 :]:
                later -= vector * (self._by_group @ (weight * vector * later) / length)[self._group]
        return vectors[-1], vectors[-2], log_determinant
