"""Whitened expression, and the axes in which some of the targets differ."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import numpy as np
from scipy import linalg, sparse

from scident._screen import Matching, Stream, Whitening, dense, membership, one_hot
from scident._workers import each, runs

from ._directions import Contrasts, leading, read_out

_SAMPLE_CELLS = 30_000
# The test is valid under any whitening, so it need not converge.
_WHITENING_STEPS = 3
_GRAM_CELLS = 500
_MAX_AXES = 20
_MIN_CONTROLS = 10
# An axis must clear the largest eigenvalue expected of noise by this factor.
_EDGE = 1.1
# So many cells are measured whether or not they are wanted. Their mean stands for the cells that are not.
_TYPICAL_CELLS = 2000
_BLOCK_PAIRS = 2**19

Summary = TypeVar("Summary")


class Space:
    """Expression, centred within strata, and whitened with no use of the labels. It stays sparse.

    Parameters
    ----------
    values, stratum, control
        The cells' expression and strata, and which are the controls.

    Attributes
    ----------
    norms
        Each cell's squared length.
    overlap
        The mean squared inner product of two cells.
    """

    def __init__(
        self,
        values: Stream,
        stratum: np.ndarray,
        control: np.ndarray,
    ):
        self.values = values
        self.stratum = stratum
        self._typical = np.arange(len(stratum)) < _TYPICAL_CELLS
        self.whiten = self._whitening()
        # Lengths are taken from the controls' mean, which is where a cell with no effect belongs.
        anchor = control | (np.bincount(stratum, control) < _MIN_CONTROLS)[stratum]
        self._centres = self.centres(anchor)
        # That mean is drawn toward the cells that it is made of, and adds its own noise to the others.
        sizes = np.bincount(stratum, anchor)[stratum]
        self._unbias = sizes / np.maximum(np.where(anchor, sizes - 1, sizes + 1), 1)
        self.norms = self._unbias * self.whiten.squared_norms(values, self._centres, stratum)
        some = self.cells(np.arange(len(stratum)) < _GRAM_CELLS).astype(float)
        self.overlap = np.square((some @ some.T)[np.triu_indices(len(some), 1)]).mean()

    def _whitening(self) -> Whitening:
        sampled = np.arange(len(self.stratum)) < _SAMPLE_CELLS
        centres = self.centres(sampled)
        strata = one_hot(self.stratum[sampled], len(centres))
        return Whitening(self.values.take_as_read(sampled), strata, centres, _WHITENING_STEPS, to_edge=True)

    def centres(self, cells: np.ndarray) -> np.ndarray:
        """Return each stratum's mean over the marked cells, before whitening."""
        member = membership(np.where(cells, self.stratum, -1), self.stratum.max() + 1)
        return member @ self.values / np.maximum(member.getnnz(axis=1), 1)[:, None]

    def cells(self, wanted: np.ndarray) -> np.ndarray:
        """Return the marked cells, whitened, as a dense matrix."""
        rows = self.values.take_as_read(wanted)
        stratum = self.stratum[wanted]
        return self._whitened(lambda run: dense(rows[run]) - self._centres[stratum[run]], len(stratum))

    def _whitened(self, rows: Callable[[slice], np.ndarray], n_rows: int) -> np.ndarray:
        """Whiten rows that a function gives in runs, and keep them in single precision."""
        found = np.empty((n_rows, self.values.shape[1]), np.float32)
        parts = runs(n_rows, _BLOCK_PAIRS // found.shape[1])
        whitened = each(lambda run: self.whiten(rows(run)), parts, "Whitening", here=True)
        for values, run in zip(whitened, parts, strict=True):
            found[run] = values
        return found

    def shifts(
        self,
        matching: Matching,
        of_reference: np.ndarray,
        summarise: Callable[[slice, Callable[..., np.ndarray]], Summary],
    ) -> list[Summary]:
        """Return ``summarise(run, shift)`` for runs of the groups, given the reference's sums.

        ``shift(rows)`` is those groups' whitened differences from their reference.
        """
        values = self.values
        whiten = self.whiten

        def shift(rows: np.ndarray | slice) -> np.ndarray:
            return whiten(matching.rows(rows).shift(values, of_reference))

        length = min(_BLOCK_PAIRS // values.shape[1], 2 * values.groups_at_once(matching.own))
        parts = runs(len(matching.taken), length) or [slice(0, 0)]
        return [*each(lambda run: summarise(run, shift), parts, "Measuring shifts")]

    def norms_along(self, bases: Sequence[np.ndarray], wanted: np.ndarray) -> np.ndarray:
        """Return cells by bases: the squared length within the span of each one's orthonormal rows.

        ``wanted`` marks the entries that must be exact. The others enter only the noise of a covariate's
        slope, which sums over all cells, and may be the mean of a sample.
        """
        if not any(map(len, bases)):
            return np.zeros(wanted.shape)
        wanted = wanted | self._typical[:, None]
        weights = [self.whiten.weights(basis) for basis in bases]
        origins = [self._centres @ matrix for matrix in weights]
        weights = [self.values.factor(matrix) for matrix in weights]
        stratum = self.stratum

        def measure(part: np.ndarray, block: sparse.csr_matrix) -> np.ndarray:
            norms = np.zeros((len(part), len(bases)))
            for k, some in enumerate(wanted[part].T):
                rows = block if some.all() else block[some]
                along = rows @ weights[k] - origins[k][stratum[part[some]]]
                norms[some, k] = np.square(along).sum(axis=1)
            return norms

        norms = np.zeros(wanted.shape)
        for part, found in self.values.each(measure, wanted.any(axis=1), "Projecting the cells"):
            norms[part] = self._unbias[part, None] * found
        np.copyto(norms, norms[self._typical].mean(axis=0), where=~wanted)
        return norms

    def axes(self, group: np.ndarray, fold: np.ndarray, n_folds: int) -> Iterator[np.ndarray]:
        """Yield the directions in which groups differ, as orthonormal rows, without each fold in turn.

        The last are found with all folds. Cells whose group is -1 have no say.
        """
        used = (group >= 0) & (np.bincount(group + 1)[group + 1] > 1)
        n_groups = group.max() + 1
        n_strata = len(self._centres)
        strata = one_hot(self.stratum, n_strata)
        # Whitening is linear, so each sum is whitened once, and a fold's part is then taken out of it.
        of_groups = self._sums(membership(np.where(used, group, -1), n_groups))
        by_stratum = membership(np.where(used, fold * n_strata + self.stratum, -1), n_folds * n_strata)
        of_strata = self._sums(by_stratum).reshape(n_folds, n_strata, -1)
        for left_out in range(n_folds + 1):
            member = membership(np.where(used & (fold != left_out), group, -1), n_groups)
            table = dense(member @ strata).astype(np.float32)
            centres = of_strata[np.arange(n_folds) != left_out].sum(axis=0)
            centres /= np.maximum(table.sum(axis=0), 1)[:, None]
            several = member.getnnz(axis=1) > 1
            taken = membership(np.where(used & (fold == left_out), group, -1), n_groups)[several]
            sums = of_groups[several]
            if taken.nnz:
                sums -= self._sums(taken)
            table = table[several]
            for run in runs(len(sums), _BLOCK_PAIRS // sums.shape[1]):
                sums[run] -= table[run] @ centres
            yield self._leading(member[several], sums)

    def _sums(self, member: sparse.csr_matrix) -> np.ndarray:
        """Return each group's sum of its whitened cells."""
        values = self.values
        whiten = self.whiten
        centres = self._centres
        table = member @ one_hot(self.stratum, len(centres))
        length = min(_BLOCK_PAIRS // values.shape[1], 2 * values.groups_at_once(member))
        parts = runs(member.shape[0], length)

        def summed(run: slice) -> np.ndarray:
            return whiten(member[run] @ values - table[run] @ centres).astype(np.float32)

        sums = np.empty((member.shape[0], values.shape[1]), np.float32)
        for found, run in zip(each(summed, parts, "Summing the targets"), parts, strict=True):
            sums[run] = found
        return sums

    def _leading(self, member: sparse.csr_matrix, sums: np.ndarray) -> np.ndarray:
        sizes = member.getnnz(axis=1)
        n_groups = len(sizes)
        if n_groups < 2 or not self.overlap > 0:
            return np.zeros((0, sums.shape[1]))
        sums /= np.sqrt(sizes).astype(np.float32)[:, None]
        edge = 2 * np.sqrt(n_groups * self.overlap) + n_groups * self.overlap / self.norms.mean()
        contrasts = Contrasts(sums, member @ self.norms / sizes)
        values, patterns = leading(contrasts, min(_MAX_AXES, n_groups - 1), _EDGE * edge)
        if not (kept := values > _EDGE * edge).any():
            return np.zeros((0, sums.shape[1]))
        return linalg.orth(read_out(sums, patterns[:, kept]).T).T
