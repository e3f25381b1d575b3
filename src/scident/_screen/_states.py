"""The states that control cells are in, and the kinds of cell, such as T cells and monocytes, among them."""

from __future__ import annotations

from itertools import combinations

import numpy as np
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.cluster import KMeans
from sklearn.utils.extmath import randomized_svd

from ._indicators import dense

_GENES = 1000
_GENES_PER_BIN = 200
_VARIANCE_FLOOR = 0.1
_AXES = 15
_STATES = 20
_CELLS_PER_STATE = 50
# Two sets of cells are apart if the density between them is under this share of that at either centre.
_VALLEY = 0.6
_WINDOW = 0.17
_RIDGE = 0.1
# A batch's mean is drawn toward that of all cells, which counts as this many.
_PRIOR_CELLS = 10


class States:
    """Clusters of control cells in their leading principal components.

    The states tile the controls finely, whether or not they form groups. States that no gap parts are of one
    kind.

    Parameters
    ----------
    sample
        Controls by genes: ``log1p(count / size)``.
    batches
        Those cells by batches, one-hot. The batches' means are taken out.

    Attributes
    ----------
    kind
        Each state's kind. The largest kind is the first.
    """

    def __init__(self, sample: sparse.csr_matrix, batches: sparse.csr_matrix):
        columns = _variable_genes(sample)
        values = dense(sample[:, columns].astype(np.float32))
        mean = values.mean(axis=0)
        origins = (batches.T @ values + _PRIOR_CELLS * mean) / (batches.getnnz(axis=0) + _PRIOR_CELLS)[:, None]
        values -= batches @ origins
        scale = (values.var(axis=0) + _VARIANCE_FLOOR) ** -0.5
        axes = scale[:, None] * randomized_svd(values * scale, _AXES, n_iter=3, random_state=0)[2].T
        self._axes = np.zeros((sample.shape[1], axes.shape[1]), np.float32)
        self._axes[columns] = axes
        self._origins = origins @ axes
        scores = (values @ axes).astype(float)
        n_states = min(_STATES, len(scores) // _CELLS_PER_STATE, len(np.unique(scores, axis=0)))
        clusters = KMeans(n_states, n_init=1, random_state=0).fit(scores)
        self._centres = clusters.cluster_centers_
        self.kind = _join(scores, clusters.labels_)

    def nearest(self, values: sparse.csr_matrix, batches: sparse.csr_matrix) -> np.ndarray:
        """Return two columns for any cells: the nearest state, and the squared distance from its centre."""
        distances = cdist(values @ self._axes - batches @ self._origins, self._centres, "sqeuclidean")
        return np.c_[distances.argmin(axis=1), distances.min(axis=1)]


def _variable_genes(sample: sparse.csr_matrix) -> np.ndarray:
    """Return the genes that vary most beyond those of a like mean."""
    mean = np.ravel(sample.mean(axis=0))
    ratio = (np.ravel(sample.power(2).mean(axis=0)) - mean**2) / np.maximum(mean, 1e-30)
    excess = np.zeros(len(mean))
    for genes in np.array_split(np.argsort(mean, kind="stable"), max(len(mean) // _GENES_PER_BIN, 1)):
        excess[genes] = (ratio[genes] - np.median(ratio[genes])) * np.sqrt(mean[genes])
    return np.sort(np.argsort(-excess, kind="stable")[:_GENES])


def _bridge(first: np.ndarray, second: np.ndarray) -> float:
    """Return the lowest density between two sets of cells, over the lower one at their centres."""
    means = first.mean(axis=0), second.mean(axis=0)
    scatter = np.cov(first.T, ddof=0) + np.cov(second.T, ddof=0)
    scatter += (_RIDGE * scatter.trace() / len(scatter) + 1e-12) * np.eye(len(scatter))
    line = np.linalg.solve(scatter, means[1] - means[0])
    along = (np.vstack([first, second]) - means[0]) @ line / max((means[1] - means[0]) @ line, 1e-30)
    counts = (np.abs(along[:, None] - np.linspace(0, 1, 7)) < _WINDOW).sum(axis=0)
    lowest = counts[2:-2].min()
    return float((lowest + np.sqrt(lowest + 1)) / max(min(counts[0], counts[-1]), 1))


def _join(scores: np.ndarray, state: np.ndarray) -> np.ndarray:
    """Join states, the best bridged first, until gaps part all that are left."""
    members = {k: [k] for k in np.unique(state)}
    bridges: dict[tuple[int, int], float] = {}
    while len(members) > 1:
        cells = {k: scores[np.isin(state, own)] for k, own in members.items()}
        for a, b in combinations(members, 2):
            if (a, b) not in bridges:
                bridges[a, b] = _bridge(cells[a], cells[b])
        a, b = max(bridges, key=bridges.__getitem__)
        if bridges[a, b] < _VALLEY:
            break
        members[a] += members.pop(b)
        bridges = {pair: value for pair, value in bridges.items() if a not in pair and b not in pair}
    kind = np.zeros(state.max() + 1, int)
    for rank, own in enumerate(sorted(members.values(), key=lambda own: -np.isin(state, own).sum())):
        kind[own] = rank
    return kind
