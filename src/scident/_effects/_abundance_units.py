"""How much the odds of a cell type vary between control guides, and between replicates."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from scipy import sparse, special

from scident._screen import Layout, Replicates, dense
from scident._stats._guide_variance import GuideVariance
from scident._stats._moderation import VARIANCES, implied_variance, likelihoods, posterior, typical
from scident._stats._regression import Regression, log_odds
from scident._stats._units import with_unit

from ._abundance_cells import Odds
from ._procedure import NO_INFORMATION

# Before any data are seen, the variance of a log odds is about this, give or take a factor of e**2.
_BETWEEN_GUIDES = 0.003
_WITHIN_PAIRS = 0.02
_BETWEEN_REPLICATES = 0.1
_PRIOR_SPREAD = 2
# The standard deviation of its log between types, and again between the groups within a type.
_SPREAD = 0.8
# Groups share their controls, so that together they count as this many at most.
_PRIOR_GROUPS = 20


def _log_normal(centre: np.ndarray | float, spread: float) -> np.ndarray:
    logs = np.log(np.maximum(VARIANCES, VARIANCES[1] / 2) / np.maximum(centre, VARIANCES[1] / 2))
    return special.softmax(-(logs**2) / (2 * spread**2), axis=-1)


def _priors(likelihood: np.ndarray, usual: float, counted: float = 1.0) -> np.ndarray:
    """Return groups by types by grid: what the other types and groups say of each variance.

    Genes are many, and set their own prior. Types are few, and need this one. Each group is ``counted`` as
    this much of an independent one.
    """
    step = _log_normal(VARIANCES[:, None], _SPREAD)
    of_groups = np.log(likelihood @ step.T) * counted
    of_types = np.log(likelihoods(of_groups.sum(axis=0)) @ step.T)
    # Shares sum to one, so the second of two types adds nothing to the first.
    n_others = max(len(of_types) - 1, 1)
    others = (of_types.sum(axis=0) - of_types) * (n_others - 1) / n_others
    of_type = posterior(likelihoods(others), _log_normal(usual, _PRIOR_SPREAD)) @ step
    return posterior(likelihoods(of_groups.sum(axis=0) - of_groups), of_type) @ step


def guide_posterior(guides: Odds, share: np.ndarray) -> np.ndarray:
    """Return types by grid: the variance between control guides, which hold these shares of the reference."""
    likelihood = GuideVariance(guides.score, guides.null_variance, share).likelihood()
    return posterior(likelihood, _priors(likelihood[None], _BETWEEN_GUIDES)[0])


def between_units(odds: Odds, load: np.ndarray, weights: np.ndarray) -> Odds:
    """Add ``load`` times a variance between units, whose posterior on the grid is ``weights``."""
    shape = odds.score.shape
    flat = np.broadcast_to(weights, (*shape, len(VARIANCES))).reshape(-1, len(VARIANCES)).copy()
    relative = load / implied_variance(odds.change, odds.null_variance, odds.score)
    found = with_unit(odds.change, odds.variance, odds.score.ravel(), relative.ravel(), flat)
    added = load * (weights @ VARIANCES)
    return Odds(odds.change, odds.variance + added, found.score.reshape(shape), odds.null_variance + added)


class ReplicateCounts:
    """The cells of each type in every sample that compares a group with its reference.

    ``types`` and ``predicted`` are cells by types, and ``tilt`` is groups by types, as in ``TypeCounts``.
    """

    def __init__(
        self,
        layout: Layout,
        replicates: Replicates,
        member: sparse.csr_matrix,
        types: sparse.csr_matrix,
        predicted: np.ndarray,
        tilt: np.ndarray,
    ):
        self._replicates = replicates
        samples = replicates.samples(member, layout.reference)
        self._paired = samples.paired
        self._held = np.c_[samples.rest, samples.own]
        matched = np.isin(layout.stratum, layout.stratum[layout.reference])
        group, cell = sparse.csr_matrix(member.multiply(matched)).nonzero()
        n_replicates = len(replicates.block)
        places = group.astype(np.int64) * n_replicates + replicates.code[cell], cell
        shape = member.shape[0] * n_replicates, len(matched)
        self._own = sparse.csr_matrix((np.ones(len(cell)), places), shape)
        self._values = sparse.hstack([types, sparse.csr_matrix(predicted)], "csr")
        self._reference = dense(replicates.cells.T.multiply(layout.reference).tocsr() @ self._values)
        self._inside = member @ layout.reference > 0
        self._tilt = tilt
        self._priors: np.ndarray | None = None

    def _fits(self, groups: np.ndarray, unchanged: np.ndarray) -> Iterator[tuple]:
        """Yield the positions of groups with the same samples, their regression, and its response and noise.

        Those have a column for each group and type. The last array marks the odds ratios that are finite.
        """
        replicates = self._replicates
        designs = np.c_[self._held, self._paired][groups]
        design = np.unique(designs, axis=0, return_inverse=True)[1].ravel()
        for rows in np.split(np.argsort(design, kind="stable"), np.cumsum(np.bincount(design))[:-1]):
            some = groups[rows]
            side, replicate = np.divmod(np.flatnonzero(self._held[some[0]]), len(replicates.block))
            treated = side[:, None, None] > 0
            own = dense(self._own[(replicate[:, None] + len(replicates.block) * some).ravel()] @ self._values)
            own = own.reshape(len(side), len(some), -1)
            sums = np.where(treated, own, self._reference[replicate, None] - own * self._inside[some, None])
            cells, expected = np.split(sums, 2, axis=2)
            expected = np.maximum(expected, 1e-9) * np.where(treated, self._tilt[some], 1)
            kept = np.array([cells, expected]) * unchanged[rows]
            others, of_others = kept.sum(axis=3, keepdims=True) - kept
            offset = np.log(expected / np.maximum(of_others, 1e-9))
            regression = Regression(*replicates.design(replicate, self._paired[some[0]], side))
            cells, others, offset = (x.reshape(len(side), -1) for x in (cells, others, offset))
            sides = regression.blocks * side, regression.blocks * (1 - side)
            rise, fall = ((a @ cells * (b @ others)).sum(axis=0) for a, b in (sides, sides[::-1]))
            finite = np.minimum(rise, fall) > 0
            yield rows, regression, *log_odds(regression, cells, others, offset, _BETWEEN_REPLICATES), finite

    def odds(self, cells: Odds, groups: np.ndarray, unchanged: np.ndarray) -> Odds:
        """Make replicates the unit of these groups' odds. The first call, on all groups, fits the prior."""
        fits = [*self._fits(groups, unchanged)]
        likelihood = np.zeros((*unchanged.shape, len(VARIANCES)))
        for rows, regression, response, noise, _ in fits:
            logs = regression.log_likelihood(response, noise, VARIANCES)
            likelihood[rows] = likelihoods(logs).reshape(len(rows), -1, len(VARIANCES))
        if self._priors is None:
            self._priors = np.zeros(likelihood.shape)
            for paired in np.unique(self._paired):
                alike = self._paired == paired
                usual = _WITHIN_PAIRS if paired else _BETWEEN_REPLICATES
                # Unpaired groups all see the same scatter between the controls' replicates.
                n_groups = _PRIOR_GROUPS if paired else 2
                self._priors[alike] = _priors(likelihood[alike], usual, min(n_groups / alike.sum(), 1))
        weights = posterior(likelihood, self._priors[groups])
        found = np.zeros((5, *unchanged.shape))
        for rows, regression, response, noise, finite in fits:
            fit = regression.coefficient(response, noise, typical(weights[rows]).ravel())
            least = regression.coefficient(response, noise, 0).sampling
            found[:, rows] = np.reshape([*fit, least, finite], (5, len(rows), -1))
        change, sampling, load, least, finite = found
        change = np.where((finite > 0) & (cells.variance < NO_INFORMATION), change, cells.change)
        reweighting = np.maximum(sampling / np.maximum(least, 1e-30), 1)
        sampling = implied_variance(cells.change, cells.null_variance, cells.score) * reweighting
        score = np.sign(change) * np.minimum(np.abs(change) / np.sqrt(sampling), np.abs(cells.score))
        return between_units(Odds(change, cells.variance * reweighting, score, sampling), load, weights)
