"""The space in which a shift of all genes together is measured."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from scident._screen import Whitening
from scident._stats._distance import Spectrum
from scident._workers import each, runs

from ._cells import CellTest
from ._directions import AXIS_GROUPS, shared_axes

_SAMPLE_CELLS = 2000
_GRAM_CELLS = 400
# The targets are dealt into so many folds, and each is tested along the axes of the other folds.
_AXIS_FOLDS = 10
_TARGETS_AT_ONCE = 100


class View(NamedTuple):
    """Orthonormal rows in the whitened space, or ``None`` for all of it, and the spectrum of cells there."""

    basis: np.ndarray | None
    spectrum: Spectrum

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        """Project whitened rows."""
        return rows if self.basis is None else rows @ self.basis.T


class ShiftSpace:
    """The broad genes' residuals, whitened with no use of the labels.

    If the size factors come from the counts, a change that all genes share means nothing, and is taken out.

    Attributes
    ----------
    spectrum
        Of the whitened cells.
    """

    def __init__(self, test: CellTest):
        screen = test.screen
        cells = np.flatnonzero(test.usable)[:_SAMPLE_CELLS]
        sample = test.residuals(cells, test.broad)
        whiten = Whitening(sample)
        common = whiten(test.typical[None, test.broad])[0]
        self._common = (common / np.linalg.norm(common) * screen.is_sized_by_counts).astype(np.float32)
        self._whiten = whiten.in_single_precision()
        # Cells with no effect vary as the reference does. Other cells stand in only if it is small.
        cells = np.argsort(2 * ~test.usable + ~screen.reference, kind="stable")
        cells = cells[: min(2 * _GRAM_CELLS, test.usable.sum())]
        sample = self(test.residuals(cells, test.broad))
        self.spectrum = Spectrum.of(sample[:_GRAM_CELLS])
        self._reference = sample[screen.reference[cells]]
        self._reference -= self._reference.mean(axis=0)
        # At high MOI other targets are in the same cells, so their axes would know a target's own noise.
        bases = self._shared_axes(test) if screen.moi == "low" and len(screen.targets) > 2 else []
        self._axes = [[View(x, Spectrum.of(sample @ x.T))] if len(x) else [] for x in bases]

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        """Whiten rows of residuals."""
        rows = self._whiten(rows.astype(np.float32, copy=False))
        return rows - np.outer(rows @ self._common, self._common)

    def views(self, target: int) -> list[View]:
        """Return all genes and, if other targets than this one share any, their axes."""
        return [View(None, self.spectrum), *(self._axes[target % len(self._axes)] if self._axes else ())]

    def _shared_axes(self, test: CellTest) -> list[np.ndarray]:
        """Return, without each fold of the targets, the directions in which several of the others moved."""
        member = test.screen.assignment.T.tocsr()
        parts = runs(member.shape[0], _TARGETS_AT_ONCE)
        found = each(lambda run: self(test.label_residuals(member[run])), parts, "Summing the targets")
        sums = np.vstack([*found])
        sums /= np.sqrt(member.getnnz(axis=1), dtype=np.float32)[:, None]
        strongest = np.argsort(-np.einsum("tg,tg->t", sums, sums), kind="stable")[:AXIS_GROUPS]
        n_folds = min(_AXIS_FOLDS, len(sums))
        folds = [strongest[strongest % n_folds != k] for k in range(n_folds)]
        return [*each(lambda rows: shared_axes(sums[rows], self.spectrum), folds, "Finding axes", here=True)]

    def spread(self, shift: np.ndarray) -> float:
        """Return the standard deviation of the reference cells along a whitened shift."""
        along = self._reference @ (shift / max(np.linalg.norm(shift), 1e-30))
        # A gene that no control has would otherwise give an infinite effect.
        return float(np.sqrt((along @ along + 0.01) / max(len(along) - 1, 1)))
