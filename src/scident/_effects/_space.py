"""Whitened expression, and the axes in which some of the targets differ."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
from scipy import linalg, sparse

from scident._screen import Matching, Stream, Whitening, dense, membership, one_hot

from ._directions import Contrasts, leading, read_out

_SAMPLE_CELLS = 30_000
# The test is valid under any whitening, so it need not converge.
_WHITENING_STEPS = 3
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

    def __init__(self, values: Stream, stratum: np.ndarray, control: np.ndarray):
        self.values, self.stratum = values, stratum
        sample = values.take(np.arange(len(stratum)) < _SAMPLE_CELLS)
        strata = one_hot(stratum[:_SAMPLE_CELLS], stratum.max() + 1)
        centres = dense(strata.T @ sample) / np.maximum(strata.getnnz(axis=0), 1)[:, None]
        self.whiten = Whitening(sample, strata, centres, _WHITENING_STEPS, to_edge=True)
        # Lengths are taken from the controls' mean, which is where a cell with no effect belongs.
        anchor = control | (np.bincount(stratum, control) < _MIN_CONTROLS)[stratum]
        self._centres = self.centres(anchor)
        # That mean is drawn toward the cells that it is made of, and adds its own noise to the others.
        sizes = np.bincount(stratum, anchor)[stratum]
        self._unbias = sizes / np.maximum(np.where(anchor, sizes - 1, sizes + 1), 1)
        self.norms = self._unbias * self.whiten.squared_norms(values, self._centres, stratum)
        some = self.whiten(dense(sample[:_GRAM_CELLS]) - self._centres[stratum[:_GRAM_CELLS]])
        self.overlap = np.square((some @ some.T)[np.triu_indices(len(some), 1)]).mean()

    def centres(self, cells: np.ndarray) -> np.ndarray:
        """Return each stratum's mean over the marked cells, before whitening."""
        member = membership(np.where(cells, self.stratum, -1), self.stratum.max() + 1)
        return member @ self.values / np.maximum(member.getnnz(axis=1), 1)[:, None]

    def cells(self, wanted: np.ndarray) -> np.ndarray:
        """Return the marked cells, whitened, as a dense matrix."""
        rows = self.values.take(wanted)
        stratum = self.stratum[wanted]
        parts = np.array_split(np.arange(len(stratum)), -(-len(stratum) // _GRAM_CELLS))
        return np.vstack(
            [
                self.whiten(dense(rows[part]) - self._centres[stratum[part]]).astype(np.float32)
                for part in parts
            ]
        )

    def shift(self, matching: Matching) -> np.ndarray:
        """Return each group's whitened difference from its controls."""
        return self.whiten(matching.shift(self.values))

    def norms_along(self, bases: Sequence[np.ndarray]) -> np.ndarray:
        """Return cells by bases: the squared length within the span of each one's orthonormal rows."""
        owner = np.repeat(np.arange(len(bases)), list(map(len, bases)))
        if not len(owner):
            return np.zeros((len(self.stratum), len(bases)))
        weights, owners = self.whiten.weights(np.vstack(bases)), np.eye(len(bases))[owner]
        origins, weights = self._centres @ weights, np.ascontiguousarray(weights)
        return self._unbias[:, None] * self.values.map(
            lambda part, block: np.square(block @ weights - origins[self.stratum[part]]) @ owners
        )

    def axes(self, group: np.ndarray, fold: np.ndarray, n_folds: int) -> Iterator[np.ndarray]:
        """Yield the directions in which groups differ, as orthonormal rows, without each fold in turn.

        The last are found with all folds. Cells whose group is -1 have no say.
        """
        used = (group >= 0) & (np.bincount(group + 1)[group + 1] > 1)
        n_groups, n_strata = group.max() + 1, len(self._centres)
        pairs, code = np.unique(np.where(used, fold * n_groups + group, -1), return_inverse=True)
        by_stratum = membership(np.where(used, fold * n_strata + self.stratum, -1), n_folds * n_strata)
        totals = sparse.vstack([membership(np.where(used, code, -1), len(pairs)), by_stratum]) @ self.values
        for left_out in range(n_folds + 1):
            member = membership(np.where(used & (fold != left_out), group, -1), n_groups)
            table = member @ one_hot(self.stratum, n_strata)
            centres = (np.arange(n_folds) != left_out) @ totals[len(pairs) :].reshape(n_folds, -1)
            centres = centres.reshape(n_strata, -1) / np.maximum(np.ravel(table.sum(axis=0)), 1)[:, None]
            owners = membership(np.where(pairs // n_groups != left_out, pairs % n_groups, -1), n_groups)
            several = member.getnnz(axis=1) > 1
            yield self._leading(
                member[several], owners[several] @ totals[: len(pairs)] - table[several] @ centres
            )

    def _leading(self, member: sparse.csr_matrix, sums: np.ndarray) -> np.ndarray:
        sizes, n_groups = member.getnnz(axis=1), member.shape[0]
        if n_groups < 2 or not self.overlap > 0:
            return sums[:0]
        sums = self.whiten(sums) / np.sqrt(sizes)[:, None]
        values, patterns = leading(Contrasts(sums, member @ self.norms / sizes), min(_MAX_AXES, n_groups - 1))
        edge = 2 * np.sqrt(n_groups * self.overlap) + n_groups * self.overlap / self.norms.mean()
        if not (kept := values > _EDGE * edge).any():
            return np.zeros((0, sums.shape[1]))
        return linalg.orth(read_out(sums, patterns[:, kept]).T).T
