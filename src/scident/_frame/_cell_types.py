"""Cell types, such as T cells and monocytes, for groups that hold them in different shares."""

from __future__ import annotations

import numpy as np
import pandas as pd
from scipy import sparse, stats

from scident._screen import CONVERTED_RATIO, CellTable, Clusters, Stream, one_hot

_SAMPLE_CELLS = 3000
# Shares are left alone unless one differs by this factor, by this much, and at this level.
_TOLERATED_FACTOR = 1.5
_TOLERATED_GAP = 0.05
_LEVEL = 1e-4
# About one control in so many is kept, at the least.
_MAX_THINNING = 3


class CellTypes:
    """Clusters of controls that a dip in density separates. Other cells get types as in the tests.

    Parameters
    ----------
    cells, rows
        The cells, and those to learn from, shuffled.

    Attributes
    ----------
    differ
        Whether the perturbed cells hold the types in quite other shares than the controls do.
    """

    def __init__(self, cells: CellTable, rows: np.ndarray):
        self._cells = cells
        self.differ = False
        controls, perturbed = (group[:_SAMPLE_CELLS] for group in cells.groups(rows))
        n_cells = min(len(controls), len(perturbed))
        if cells.moments is not None or not Clusters.can_fit(n_cells, cells.n_genes):
            return
        sample = Stream(cells, controls).take(np.ones(len(controls), bool))
        self._clusters = Clusters(sample, _one_batch(len(controls)))
        self._controls = self._scores(controls)

        groups = self._nearest(self._controls), self._types(perturbed)
        counts = np.array(
            [np.bincount(group, minlength=self._clusters.cell_type.max() + 1) for group in groups]
        )
        shares = counts / counts.sum(axis=1, keepdims=True)
        ratio = shares[1] / np.maximum(shares[0], 1e-9)
        unlike = np.maximum(ratio, 1 / (ratio + 1e-9)) > _TOLERATED_FACTOR
        unlike &= np.abs(shares[1] - shares[0]) > _TOLERATED_GAP
        responded = (unlike & (ratio > CONVERTED_RATIO)).any()
        self.differ = bool(
            unlike.any() and not responded and stats.chi2_contingency(counts + 0.5).pvalue < _LEVEL
        )
        self._kept = ratio / min(ratio[shares[1] > _TOLERATED_GAP].max(), _MAX_THINNING)

    def _scores(self, rows: np.ndarray) -> np.ndarray:
        clusters = self._clusters
        return Stream(self._cells, rows).map(
            lambda part, block: clusters.project(block[:, clusters.columns], _one_batch(len(part)))
        )

    def _nearest(self, scores: np.ndarray) -> np.ndarray:
        return self._clusters.cell_type[self._clusters.nearest(scores)[0]]

    def _types(self, rows: np.ndarray) -> np.ndarray:
        """A strong response takes most of a label's cells far from all clusters, which then follow them."""
        scores = self._scores(rows)
        both = np.vstack([scores, self._controls])
        far = self._clusters.is_far(both, np.arange(len(both)) >= len(rows))[: len(rows)]
        labels = self._cells.labels[rows]
        is_moved = pd.Series(far).groupby(labels).transform("mean").to_numpy() > 0.5
        return self._clusters.follow(scores, np.where(is_moved & ~self._cells.control[rows], labels, -1))

    def codes(self, rows: np.ndarray) -> np.ndarray:
        """Return a number for every cell of the table. It tells these rows' types, if the shares differ."""
        codes = np.zeros(len(self._cells.size), int)
        if self.differ:
            codes[rows] = self._types(rows)
        return codes

    def surplus(self, rows: np.ndarray) -> np.ndarray:
        """Return the controls among shuffled rows without which both groups have one mix of types."""
        if not self.differ:
            return rows[:0]
        controls = self._cells.groups(rows)[0]
        kept = self._kept[self._nearest(self._scores(controls))]
        return controls[np.arange(len(controls)) / len(controls) >= kept]


def _one_batch(n_cells: int) -> sparse.csr_matrix:
    return one_hot(np.zeros(n_cells, int), 1)
