"""Whitened expression, and the axes in which some of the targets differ."""

from __future__ import annotations

import numpy as np
from scipy import linalg, sparse

from scident._shifts import Contrasts, Whitening, leading, one_hot, read_out

from ._matching import Matching, dense, membership

_SAMPLE_CELLS = 30_000
_GRAM_CELLS = 500
_MAX_AXES = 20
_MIN_CONTROLS = 10
# An axis must clear the largest eigenvalue expected of noise by this factor.
_EDGE = 1.1


class Space:
    """Expression, centred within strata, and whitened with no use of the labels. It stays sparse.

    Attributes
    ----------
    norms
        Each cell's squared length.
    overlap
        The mean squared inner product of two cells.
    """

    def __init__(self, values: sparse.csr_matrix, stratum: np.ndarray, control: np.ndarray):
        self.values, self.stratum = values, stratum
        sample = np.arange(len(stratum)) < _SAMPLE_CELLS
        strata = one_hot(stratum, stratum.max() + 1)
        self.whiten = Whitening(values[sample], strata[sample], self.centres(sample))
        # Lengths are taken from the controls' mean, which is where a cell with no effect belongs.
        anchor = control | (np.bincount(stratum, control) < _MIN_CONTROLS)[stratum]
        self._centres = self.centres(anchor)
        # That mean is drawn toward the cells that it is made of, and adds its own noise to the others.
        sizes = np.bincount(stratum, anchor)[stratum]
        self._unbias = sizes / np.maximum(np.where(anchor, sizes - 1, sizes + 1), 1)
        self.norms = self._unbias * self.whiten.squared_norms(values, self._centres, stratum)
        some = self.whiten(dense(values[:_GRAM_CELLS]) - self._centres[stratum[:_GRAM_CELLS]])
        self.overlap = np.square((some @ some.T)[np.triu_indices(len(some), 1)]).mean()

    def centres(self, cells: np.ndarray) -> np.ndarray:
        """Return each stratum's mean over the marked cells, before whitening."""
        member = membership(np.where(cells, self.stratum, -1), self.stratum.max() + 1)
        return dense(member @ self.values) / np.maximum(member.getnnz(axis=1), 1)[:, None]

    def shift(self, matching: Matching) -> np.ndarray:
        """Return each group's whitened difference from its controls."""
        return self.whiten(matching.shift(self.values))

    def norms_along(self, basis: np.ndarray) -> np.ndarray:
        """Return each cell's squared length within the span of orthonormal rows."""
        weights = self.whiten.weights(basis)
        return self._unbias * np.square(self.values @ weights - (self._centres @ weights)[self.stratum]).sum(
            1
        )

    def axes(self, group: np.ndarray) -> np.ndarray:
        """Return, as orthonormal rows, the directions in which groups differ. Cells with -1 have no say."""
        member = membership(group, group.max() + 1)
        member = member[member.getnnz(axis=1) > 1]
        sizes, n_groups = member.getnnz(axis=1), member.shape[0]
        if n_groups < 2 or not self.overlap > 0:
            return np.zeros((0, self.values.shape[1]))
        table = member @ one_hot(self.stratum, len(self._centres))
        sums = dense(member @ self.values) - table @ self.centres(member.getnnz(axis=0) > 0)
        sums = self.whiten(sums) / np.sqrt(sizes)[:, None]
        values, patterns = leading(Contrasts(sums, member @ self.norms / sizes), min(_MAX_AXES, n_groups - 1))
        edge = 2 * np.sqrt(n_groups * self.overlap) + n_groups * self.overlap / self.norms.mean()
        if not (kept := values > _EDGE * edge).any():
            return np.zeros((0, self.values.shape[1]))
        return linalg.orth(read_out(sums, patterns[:, kept]).T).T
