"""A group's difference from the controls of its own strata, as weights on cells."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse

from ._indicators import dense, membership, one_hot


@dataclass(frozen=True)
class Matching:
    """Within each stratum, a group's mean less the controls'; strata are averaged by their precision.

    Attributes
    ----------
    own, own_squares
        Groups by cells: what a group's own cells add to its weights, and to their squares.
    reference
        Groups by strata: the weight taken from each control.
    controls
        Strata by cells, marking the controls.
    n_cells, n_controls
        How many of each group's cells have a control in their stratum, and how many controls those are.
    """

    own: sparse.csr_matrix
    own_squares: sparse.csr_matrix
    reference: np.ndarray
    controls: sparse.csr_matrix
    n_cells: np.ndarray
    n_controls: np.ndarray

    @classmethod
    def of(cls, member: sparse.csr_matrix, control: np.ndarray, stratum: np.ndarray) -> Matching:
        """Match groups, given as groups by cells. A group of controls is compared with the other controls."""
        strata = one_hot(stratum, stratum.max() + 1)
        controls = membership(np.where(control, stratum, -1), strata.shape[1])
        n = dense(member @ strata)
        rest = controls.getnnz(axis=1) - dense(member @ controls.T)
        precision = n * rest / np.maximum(n + rest, 1)
        share = precision / np.maximum(precision.sum(axis=1, keepdims=True), 1e-12)
        reference = share / np.maximum(rest, 1)
        group, cell = member.nonzero()
        weight = (share / np.maximum(n, 1))[group, stratum[cell]]
        given_back = reference[group, stratum[cell]] * control[cell]
        return cls(
            own=sparse.csr_matrix((weight + given_back, (group, cell)), member.shape),
            own_squares=sparse.csr_matrix((weight**2 - given_back**2, (group, cell)), member.shape),
            reference=reference,
            controls=controls,
            n_cells=(n * (rest > 0)).sum(axis=1).astype(int),
            n_controls=(rest * (n > 0)).sum(axis=1).astype(int),
        )

    def combine(self, coefficients: sparse.csr_matrix) -> Matching:
        """Return linear combinations, one a row, of groups that share no cell."""
        used = np.split(coefficients.indices, coefficients.indptr[1:-1])[: coefficients.shape[0]]
        return replace(
            self,
            own=coefficients @ self.own,
            own_squares=coefficients.power(2) @ self.own_squares,
            reference=coefficients @ self.reference,
            n_cells=np.array([self.n_cells[groups].min() for groups in used], int),
            n_controls=np.array([self.n_controls[groups].min() for groups in used], int),
        )

    def baseline(self, values: Any) -> np.ndarray:
        """Return the matched controls' mean of each column."""
        return self.reference @ dense(self.controls @ values)

    def shift(self, values: Any) -> np.ndarray:
        """Return each group's difference from its controls in each column."""
        sums = dense(sparse.vstack([self.own, self.controls], "csr") @ values)
        return sums[: len(self.reference)] - self.reference @ sums[len(self.reference) :]

    def noise(self, variances: np.ndarray) -> np.ndarray:
        """Return the variance of that difference, given each cell's."""
        return self.own_squares @ variances + self.reference**2 @ (self.controls @ variances)

    @property
    def size(self) -> np.ndarray:
        """The number of cells whose plain mean would be as precise."""
        factor = self.noise(np.ones(self.own.shape[1]))
        return np.divide(1, factor, out=np.zeros_like(factor), where=factor > 0)

    def load(self, unit: np.ndarray) -> np.ndarray:
        """Return the weight in the difference of variance between units, over that between cells."""
        units = one_hot(unit, unit.max() + 1)
        totals = self.own @ units - sparse.csr_matrix(self.reference) @ (self.controls @ units)
        return np.asarray(totals.power(2).sum(axis=1)).ravel() * self.size
