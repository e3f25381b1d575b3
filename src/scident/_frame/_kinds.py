"""Kinds of cell, such as T cells and monocytes, for groups that hold them in different shares."""

from __future__ import annotations

import numpy as np
from scipy import stats
from sklearn.cluster import KMeans
from sklearn.decomposition import TruncatedSVD

from scident._screen import CellTable, Stream

_SAMPLE_CELLS = 3000
_MIN_CELLS = 200
_AXES = 10
_CLUSTERS = 10
# Two clusters are apart if the density between them is under this share of that at either centre.
_VALLEY = 0.3
# Shares are left alone unless one differs by this factor, by this much, and at this level.
_TOLERATED_FACTOR = 1.5
_TOLERATED_GAP = 0.05
_LEVEL = 1e-4
# About one control in so many is kept, at the least.
_MAX_THINNING = 3


class Kinds:
    """Sets of controls that clear gaps part. Any other cell is of the kind that it is nearest to.

    Parameters
    ----------
    cells, rows
        The cells, and those to learn from, shuffled.

    Attributes
    ----------
    differ
        Whether the perturbed cells hold the kinds in quite other shares than the controls do.
    """

    def __init__(self, cells: CellTable, rows: np.ndarray):
        self._cells = cells
        self.differ = False
        controls, perturbed = (group[:_SAMPLE_CELLS] for group in cells.groups(rows))
        if (
            min(len(controls), len(perturbed)) < _MIN_CELLS
            or cells.n_genes <= _AXES
            or cells.moments is not None
        ):
            return
        sample = Stream(cells, controls).take(np.ones(len(controls), bool))
        self._axes = TruncatedSVD(_AXES, random_state=0).fit(sample).components_.T
        scores = sample @ self._axes
        n_clusters = min(_CLUSTERS, len(np.unique(scores, axis=0)))
        self._clusters = KMeans(n_clusters, n_init=1, random_state=0).fit(scores)
        self._kinds = _join(scores, self._clusters)

        groups = self._kinds[self._clusters.labels_], self._nearest(perturbed)
        counts = np.array([np.bincount(group, minlength=self._kinds.max() + 1) for group in groups])
        shares = counts / counts.sum(axis=1, keepdims=True)
        ratio = shares[1] / shares[0]
        unlike = np.maximum(ratio, 1 / (ratio + 1e-9)) > _TOLERATED_FACTOR
        unlike &= np.abs(shares[1] - shares[0]) > _TOLERATED_GAP
        self.differ = bool(unlike.any() and stats.chi2_contingency(counts).pvalue < _LEVEL)
        self._kept = ratio / min(ratio[shares[1] > _TOLERATED_GAP].max(), _MAX_THINNING)

    def _nearest(self, rows: np.ndarray) -> np.ndarray:
        scores = Stream(self._cells, rows).map(lambda _, block: block @ self._axes)
        return self._kinds[self._clusters.predict(scores)]

    def codes(self, rows: np.ndarray) -> np.ndarray:
        """Return a number for every cell of the table. It tells these rows' kinds, if the shares differ."""
        codes = np.zeros(len(self._cells.size), int)
        if self.differ:
            codes[rows] = self._nearest(rows)
        return codes

    def surplus(self, rows: np.ndarray) -> np.ndarray:
        """Return the controls among shuffled rows without which both groups have one mix of kinds."""
        if not self.differ:
            return rows[:0]
        controls = self._cells.groups(rows)[0]
        return controls[np.arange(len(controls)) / len(controls) >= self._kept[self._nearest(controls)]]


def _join(scores: np.ndarray, clusters: KMeans) -> np.ndarray:
    """Return each cluster's kind. A cluster joins the larger one that the least gap parts it from."""
    centres = clusters.cluster_centers_
    order = np.argsort(-np.bincount(clusters.labels_, minlength=len(centres)), kind="stable")
    kinds = np.arange(len(centres))
    for rank, own in enumerate(order[1:], 1):
        bridges = []
        for other in order[:rank]:
            line = centres[other] - centres[own]
            along = (scores[np.isin(clusters.labels_, (own, other))] - centres[own]) @ line / (line @ line)
            first, middle, last = (np.sum(np.abs(along - place) < 0.15) for place in (0, 0.5, 1))
            bridges.append(middle / max(min(first, last), 1))
        if max(bridges) >= _VALLEY:
            kinds[own] = kinds[order[np.argmax(bridges)]]
    return np.unique(kinds, return_inverse=True)[1]
