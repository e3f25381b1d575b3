"""Controls that hold the kinds of cell in the same shares as the perturbed cells do."""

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


def surplus_controls(cells: CellTable, rows: np.ndarray) -> np.ndarray:
    """Return the controls among shuffled rows without which both groups have one mix of kinds.

    A kind is a set of controls that a clear gap parts from the rest, and a perturbed cell is of the nearest.
    """
    controls, perturbed = cells.groups(rows)
    if min(len(controls), len(perturbed)) < _MIN_CELLS or cells.n_genes <= _AXES:
        return rows[:0]
    some = controls[:_SAMPLE_CELLS]
    sample = Stream(cells, some).take(np.ones(len(some), bool))
    axes = TruncatedSVD(_AXES, random_state=0).fit(sample).components_.T
    scores = sample @ axes
    clusters = KMeans(min(_CLUSTERS, len(np.unique(scores, axis=0))), n_init=1, random_state=0).fit(scores)
    kind_of = _join(scores, clusters)

    def kinds(chosen: np.ndarray) -> np.ndarray:
        return kind_of[clusters.predict(Stream(cells, chosen).map(lambda _, block: block @ axes))]

    groups = kind_of[clusters.labels_], kinds(perturbed[:_SAMPLE_CELLS])
    counts = np.array([np.bincount(group, minlength=kind_of.max() + 1) for group in groups])
    shares = counts / counts.sum(axis=1, keepdims=True)
    ratio = shares[1] / shares[0]
    unlike = np.maximum(ratio, 1 / (ratio + 1e-9)) > _TOLERATED_FACTOR
    if not (unlike & (np.abs(shares[1] - shares[0]) > _TOLERATED_GAP)).any():
        return rows[:0]
    if stats.chi2_contingency(counts).pvalue > _LEVEL:
        return rows[:0]
    kept = ratio / min(ratio[shares[1] > _TOLERATED_GAP].max(), _MAX_THINNING)
    return controls[np.arange(len(controls)) / len(controls) >= kept[kinds(controls)]]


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
