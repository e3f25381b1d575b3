"""A group's difference from the reference cells of its own strata, as weights on cells."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from ._indicators import dense, membership, one_hot

# Keeps the slopes finite for a covariate that does not vary within labels, or that repeats another.
_RIDGE = 1e-8


class Reference:
    """What groups are compared with, and on which terms.

    Parameters
    ----------
    cells
        Marks the reference cells.
    stratum, weight
        Each cell's stratum, and its weight in a mean.
    covariates, sample
        Cells by continuous covariates. Their slopes are fitted within each ``sample``, such as a label in a
        stratum, so that they cannot take up a perturbation's effect.

    Attributes
    ----------
    by_stratum
        Strata by cells: the weights of the reference cells.
    slopes, gram
        ``slopes @ values`` are the least-squares slopes on the covariates, whose Gram matrix is ``gram``.
    """

    def __init__(
        self,
        cells: np.ndarray,
        stratum: np.ndarray,
        weight: np.ndarray,
        covariates: np.ndarray,
        sample: np.ndarray,
    ):
        self.cells = cells & (weight > 0)
        self.stratum = stratum
        self.weight = weight
        self.covariates = covariates
        self.strata = one_hot(stratum, stratum.max() + 1)
        self.by_stratum = self.weighted(membership(np.where(cells, stratum, -1), self.strata.shape[1]))
        samples = self.weighted(membership(sample, sample.max() + 1))
        means = samples @ covariates / np.maximum(samples @ np.ones(len(weight)), 1e-30)[:, None]
        centred = covariates - means[sample]
        ridge = _RIDGE * weight.sum() * np.eye(covariates.shape[1])
        self.gram = centred.T * weight @ centred + ridge
        self.slopes = np.linalg.solve(self.gram, centred.T * weight)

    def weighted(self, member: sparse.csr_matrix) -> sparse.csr_matrix:
        """Give each cell of some groups, as groups by cells, its weight."""
        member = sparse.csr_matrix(member)
        weights = member.data * self.weight[member.indices]
        weighted = sparse.csr_matrix((weights, member.indices.copy(), member.indptr.copy()), member.shape)
        weighted.eliminate_zeros()
        return weighted


@dataclass(frozen=True)
class Matching:
    r"""Within each stratum, a group's mean less the reference's; strata are averaged by their precision.

    With :math:`\bar v` for weighted means, a group's shift is

    .. math:: \sum_k h_k (\bar v_{gk} - \bar v_{rk}) / \sum_k h_k - \Delta x^\top b,
        \qquad h_k = n_{gk} n_{rk} / (n_{gk} + n_{rk}),

    where :math:`\Delta x` is the same difference of the covariates, and :math:`b` their slopes. This is the
    group's coefficient in an analysis of covariance.

    Attributes
    ----------
    own
        Groups by cells: what a group's own cells add to its weights.
    taken
        Groups by strata: the weight that is taken from the reference cells.
    imbalance
        Groups by covariates: :math:`\Delta x`.
    n_cells, n_controls
        How many of each group's cells have a reference in their stratum, and how many cells that is.
    """

    reference: Reference
    own: sparse.csr_matrix
    taken: np.ndarray
    imbalance: np.ndarray
    n_cells: np.ndarray
    n_controls: np.ndarray

    @classmethod
    def of(cls, member: sparse.csr_matrix, reference: Reference) -> Matching:
        """Match groups, given as groups by cells. A group of reference cells is compared with the others."""
        group, cell = reference.weighted(member).nonzero()
        place = group, reference.stratum[cell]
        shape = member.shape[0], reference.strata.shape[1]
        slot = np.ravel_multi_index(place, shape)
        inside = reference.cells[cell]
        n_own, n_inside, mass, of_inside = (
            np.bincount(slot, terms, shape[0] * shape[1]).reshape(shape).astype(float)
            for terms in (None, inside, reference.weight[cell], inside * reference.weight[cell])
        )
        n_rest = reference.by_stratum.getnnz(axis=1) - n_inside
        rest = (reference.by_stratum @ np.ones(member.shape[1]) - of_inside) * (n_rest > 0)
        precision = mass * rest / np.maximum(mass + rest, 1e-30)
        share = precision / np.maximum(precision.sum(axis=1, keepdims=True), 1e-30)
        taken = share / np.maximum(rest, 1e-30)

        given_back = taken[place] * inside
        weights = (share[place] / mass[place] + given_back) * reference.weight[cell]
        own = sparse.csr_matrix((weights, (group, cell)), member.shape)
        return cls(
            reference=reference,
            own=own,
            taken=taken,
            imbalance=own @ reference.covariates - taken @ (reference.by_stratum @ reference.covariates),
            n_cells=(n_own * (n_rest > 0)).sum(axis=1).astype(int),
            n_controls=(n_rest * (n_own > 0)).sum(axis=1).astype(int),
        )

    def combine(self, coefficients: sparse.csr_matrix) -> Matching:
        """Return a linear combination of the groups for each group, which keeps its numbers of cells."""
        return replace(
            self,
            own=sparse.csr_matrix(coefficients @ self.own),
            taken=coefficients @ self.taken,
            imbalance=coefficients @ self.imbalance,
        )

    def unadjusted(self) -> Matching:
        """Return the same differences with no adjustment for the covariates."""
        return replace(self, imbalance=0 * self.imbalance)

    def rows(self, rows: np.ndarray | slice) -> Matching:
        """Select groups."""
        parts = self.own, self.taken, self.imbalance, self.n_cells, self.n_controls
        return Matching(self.reference, *(part[rows] for part in parts))

    def shift(self, values: Any, of_reference: np.ndarray | None = None) -> np.ndarray:
        """Return each group's difference from its reference in each column.

        Given the reference's sums by stratum, with the slopes below them, it reads only the groups' cells.
        """
        if of_reference is None:
            parts = [self.reference.by_stratum, sparse.csr_matrix(self.reference.slopes)]
            of_reference = dense(sparse.vstack(parts, "csr") @ values)
        shift = dense(self.own @ values)
        shift -= np.hstack([self.taken, self.imbalance]) @ of_reference
        return shift

    @cached_property
    def _own_squares(self) -> sparse.csr_matrix:
        """What a group's own cells add to the squares of its weights."""
        reference = self.reference
        own = self.own.tocoo()
        taken = (
            self.taken[own.row, reference.stratum[own.col]] * (reference.cells * reference.weight)[own.col]
        )
        return sparse.csr_matrix((own.data * (own.data - 2 * taken), (own.row, own.col)), own.shape)

    def noise(self, variances: np.ndarray) -> np.ndarray:
        """Return the variance of that difference, given each cell's, in one column or several."""
        reference = self.reference
        of_means = self._own_squares @ variances + self.taken**2 @ (reference.by_stratum.power(2) @ variances)
        of_slopes = np.array([row * reference.slopes @ variances for row in reference.slopes])
        of_slopes = of_slopes.reshape(len(of_slopes), len(of_slopes), *variances.shape[1:])
        return of_means + np.einsum("ga,gb,ab...->g...", self.imbalance, self.imbalance, of_slopes)

    @cached_property
    def size(self) -> np.ndarray:
        """The number of cells whose plain mean would be as precise."""
        factor = self.noise(np.ones(self.own.shape[1]))
        return np.divide(1, factor, out=np.zeros_like(factor), where=factor > 0)

    @property
    def inflation(self) -> np.ndarray:
        """The factor by which adjusting for the covariates raises the variance of each group's shift."""
        reference = self.reference
        per_weight = np.divide(1, reference.weight, out=0 * reference.weight, where=reference.weight > 0)
        plain = self.unadjusted().noise(per_weight)
        added = (self.imbalance * np.linalg.solve(reference.gram, self.imbalance.T).T).sum(axis=1)
        return 1 + added / np.maximum(plain, 1e-30)

    def concentration(self, units: sparse.csr_matrix) -> np.ndarray:
        """Return the weight in each shift of the variance between units, given as cells by units."""
        totals = self.own @ units - sparse.csr_matrix(self.taken) @ (self.reference.by_stratum @ units)
        return np.asarray(totals.power(2).sum(axis=1)).ravel()
