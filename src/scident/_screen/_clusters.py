"""Clusters of control cells, and the cell types, such as T cells and monocytes, that they form."""

from __future__ import annotations

from itertools import combinations

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import cdist
from sklearn.cluster import KMeans
from sklearn.metrics import pairwise_distances_argmin_min
from sklearn.utils.extmath import randomized_svd

from ._indicators import dense, membership

# Cells of a type that a target has this many times as often as the controls may be cells that responded.
CONVERTED_RATIO = 4
_MIN_CELLS = 200
_MIN_GENES = 20
VARIABLE_GENES = 1000
_GENES_PER_BIN = 200
_VARIANCE_FLOOR = 0.1
_AXES = 15
_CLUSTERS = 20
_CELLS_PER_CLUSTER = 50
# Two sets of cells are apart if the density between them is under this share of that at either centre.
_VALLEY = 0.6
# A cluster links others if it has this share of the mean cluster's cells.
_LINK_SHARE = 0.6
_WINDOW = 0.17
# A line that is fitted to few cells finds a gap that is not there, so it is held near that between centres.
_RIDGE = 0.1
_RIDGE_CELLS = 150
# The mean of a few cells is drawn toward that of all, which counts as this many.
_PRIOR_CELLS = 10
_FOLLOWING_STEPS = 12
# A cell is far at this many times the reference's median squared distance.
_FAR = 1.5


class Clusters:
    """Clusters of control cells in their leading principal components.

    The clusters tile the controls finely, whether or not they form groups. Clusters with no dip in density
    between them are of one cell type.

    Parameters
    ----------
    sample
        Controls by genes: ``log1p(count / size)``.
    batches
        Those cells by batches, one-hot. The batches' means are taken out.

    Attributes
    ----------
    sampled
        Each sampled cell's cluster.
    cell_type
        Each cluster's type. The largest type is the first.
    """

    def __init__(self, sample: sparse.csr_matrix, batches: sparse.csr_matrix):
        self.columns = variable_genes(sample)
        values = dense(sample[:, self.columns].astype(np.float32))
        mean = values.mean(axis=0)
        sizes = batches.getnnz(axis=0)[:, None]
        origins = (batches.T @ values + _PRIOR_CELLS * mean) / (sizes + _PRIOR_CELLS)
        values -= batches @ origins
        axes = principal_axes(values)[0]
        self._axes = np.ascontiguousarray(axes, np.float32)
        self._origins = origins @ axes
        scores = (values @ axes).astype(float)
        n_clusters = min(_CLUSTERS, len(scores) // _CELLS_PER_CLUSTER, len(np.unique(scores, axis=0)))
        means = KMeans(n_clusters, n_init=1, random_state=0).fit(scores)
        self._centres = means.cluster_centers_
        self.sampled = means.labels_
        chain = _chains(scores, self.sampled)
        self.cell_type = _join(scores, chain[self.sampled])[chain]

    @staticmethod
    def can_fit(n_cells: int, n_genes: int) -> bool:
        """Say whether a sample is large enough."""
        return n_cells >= _MIN_CELLS and n_genes >= _MIN_GENES

    def project(self, values: sparse.csr_matrix, batches: sparse.csr_matrix) -> np.ndarray:
        """Return any cells by the components, given their values of the genes in ``columns``."""
        return values @ self._axes - batches @ self._origins

    def nearest(self, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each cell's nearest cluster, and its squared distance from that cluster's centre."""
        cluster, distance = pairwise_distances_argmin_min(scores, self._centres)
        return cluster, distance**2

    def is_far(self, scores: np.ndarray, reference: np.ndarray) -> np.ndarray:
        """Mark the cells that lie clearly further from their cluster than the marked reference cells do."""
        cluster, distance = self.nearest(scores)
        usual = pd.Series(distance[reference]).groupby(cluster[reference]).median()
        return distance > _FAR * usual.reindex(cluster).to_numpy()

    def follow(self, scores: np.ndarray, group: np.ndarray) -> np.ndarray:
        """Return each cell's type. In each group but -1, a response may have moved every type its own way."""
        cell_type = self.cell_type[self.nearest(scores)[0]]
        for cells in pd.Series(group).groupby(group).indices.values():
            if group[cells[0]] >= 0:
                cell_type[cells] = self._follow(scores[cells])
        return cell_type

    def _follow(self, scores: np.ndarray) -> np.ndarray:
        """Move each type's centres to its cells, and assign the cells again, as k-means does."""
        offsets = np.zeros((self.cell_type.max() + 1, scores.shape[1]))
        for step in range(_FOLLOWING_STEPS):
            cluster = cdist(scores, self._centres + offsets[self.cell_type], "sqeuclidean").argmin(axis=1)
            residuals = scores - self._centres[cluster]
            member = membership(self.cell_type[cluster], len(offsets))
            # The types first move together, so that none is left behind without cells.
            own = (step >= _FOLLOWING_STEPS // 3) / (member.getnnz(axis=1) + _PRIOR_CELLS)
            offsets = residuals.mean(axis=0) + own[:, None] * (member @ (residuals - residuals.mean(axis=0)))
        return self.cell_type[cluster]


def principal_axes(values: np.ndarray, n_axes: int = _AXES) -> tuple[np.ndarray, np.ndarray]:
    """Return genes by axes, to project centred log expression on, and the axes' lengths."""
    scale = (values.var(axis=0) + _VARIANCE_FLOOR) ** -0.5
    # The search starts from random cells, so that the order of the genes has no say.
    axes, lengths, _ = randomized_svd(
        (values * scale).T, min(n_axes, *values.shape), n_iter=3, transpose=False, random_state=0
    )
    return scale[:, None] * axes, lengths


def variable_genes(sample: sparse.csr_matrix) -> np.ndarray:
    """Return the genes that vary most beyond those of a like mean."""
    mean = np.ravel(sample.mean(axis=0))
    ratio = (np.ravel(sample.power(2).mean(axis=0)) - mean**2) / np.maximum(mean, 1e-30)
    excess = np.zeros(len(mean))
    for genes in np.array_split(np.argsort(mean, kind="stable"), max(len(mean) // _GENES_PER_BIN, 1)):
        excess[genes] = (ratio[genes] - np.median(ratio[genes])) * np.sqrt(mean[genes])
    return np.sort(np.argsort(-excess, kind="stable")[:VARIABLE_GENES])


def _bridge(first: np.ndarray, second: np.ndarray) -> float:
    """Return the lowest density between two sets of cells, over the lower one at their centres."""
    means = first.mean(axis=0), second.mean(axis=0)
    scatter = np.cov(first.T, ddof=0) + np.cov(second.T, ddof=0)
    ridge = _RIDGE + _RIDGE_CELLS / (len(first) + len(second))
    scatter += (ridge * scatter.trace() / len(scatter) + 1e-12) * np.eye(len(scatter))
    line = np.linalg.solve(scatter, means[1] - means[0])
    along = (np.vstack([first, second]) - means[0]) @ line / max((means[1] - means[0]) @ line, 1e-30)
    counts = (np.abs(along[:, None] - np.linspace(0, 1, 7)) < _WINDOW).sum(axis=0)
    lowest = counts[2:-2].min()
    ends = min(counts[0], counts[-1])
    # The count is raised by two standard errors, so that chance alone makes no gap.
    return float((lowest + 2 * np.sqrt(lowest + 1)) / max(ends, 1))


def _chains(scores: np.ndarray, cluster: np.ndarray) -> np.ndarray:
    """Number the chains of bridged clusters. A curve, such as the cell cycle, has gaps along a line."""
    cells = [scores[cluster == k] for k in range(cluster.max() + 1)]
    bridged = np.zeros((len(cells), len(cells)), bool)
    # A small cluster may be the doublets between two types.
    large = [k for k, own in enumerate(cells) if len(own) >= _LINK_SHARE * len(cluster) / len(cells)]
    for a, b in combinations(large, 2):
        bridged[a, b] = _bridge(cells[a], cells[b]) >= _VALLEY
    return connected_components(bridged, directed=False)[1]


def _join(scores: np.ndarray, cluster: np.ndarray) -> np.ndarray:
    """Join clusters, the best bridged first, until a dip in density separates all that are left."""
    members = {k: [k] for k in np.unique(cluster)}
    bridges: dict[tuple[int, int], float] = {}
    while len(members) > 1:
        cells = {k: scores[np.isin(cluster, own)] for k, own in members.items()}
        for a, b in combinations(members, 2):
            if (a, b) not in bridges:
                bridges[a, b] = _bridge(cells[a], cells[b])
        a, b = max(bridges, key=bridges.__getitem__)
        if bridges[a, b] < _VALLEY:
            break
        members[a] += members.pop(b)
        bridges = {pair: value for pair, value in bridges.items() if a not in pair and b not in pair}
    cell_type = np.zeros(cluster.max() + 1, int)
    for rank, own in enumerate(sorted(members.values(), key=lambda own: -np.isin(cluster, own).sum())):
        cell_type[own] = rank
    return cell_type
