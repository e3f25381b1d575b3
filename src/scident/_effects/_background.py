"""Where cells lie in the background, read from their counts with no use of the labels."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import special
from scipy.spatial.distance import cdist
from sklearn.cluster import KMeans

from scident._screen import VARIABLE_GENES, Screen, combinations, membership, variable_genes

_DETECTED_GENES = 1500
MAX_GENES = _DETECTED_GENES + VARIABLE_GENES
SAMPLE_CELLS = 4000
# The deeper side is thinned if the other has under this share of its depth.
_EVEN_DEPTH = 0.9
_CLUSTERS = 20
_CELLS_PER_CLUSTER = 30


class Encoder(NamedTuple):
    """A model's background: ``encode(log1p(count / size), log size)``, of the genes at these ``columns``."""

    columns: np.ndarray
    encode: Callable[[np.ndarray, np.ndarray], np.ndarray]


def background_genes(screen: Screen) -> np.ndarray:
    """Return the positions of the most detected genes and of the most variable, which mark rare types."""
    sample = screen.expression(screen.common).take(np.arange(len(screen.rows)) < SAMPLE_CELLS)
    detected = np.intersect1d(screen.common, screen.by_detection[:_DETECTED_GENES])
    return np.union1d(detected, screen.common[variable_genes(sample)])


def centred(values: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Return cells by columns, less the mean of the cells with the same code."""
    codes = combinations(len(codes), codes)
    member = membership(codes, codes.max() + 1)
    return values - (member @ values / member.getnnz(axis=1)[:, None]).astype(values.dtype)[codes]


def slopes(values: np.ndarray, covariates: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Regress values on covariates, between the cells with the same code."""
    columns = centred(covariates, codes)
    solver = np.linalg.solve(columns.T @ columns + np.eye(columns.shape[1]), columns.T)
    return solver.astype(values.dtype) @ values


def evenly_deep(
    counts: np.ndarray, size: np.ndarray, treated: np.ndarray, covariates: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Thin the deeper side's counts, in place, and return them with their size factors.

    Deeper cells are placed more surely, so a place would otherwise mean something else on each side.
    """
    # What the covariates explain of the difference is adjusted for, and must not be taken out twice.
    due = covariates @ slopes(np.log(size + 0.1 * size.mean() + 1e-9), covariates, treated * 1)
    means = [(size[side].mean() + 1e-9) / np.exp(due[side].mean()) for side in (treated, ~treated)]
    ratio = means[0] / means[1]
    if (kept := min(ratio, 1 / ratio)) >= _EVEN_DEPTH:
        return counts, size
    deeper = treated == (ratio > 1)
    fraction, whole = np.modf(counts[deeper])
    counts[deeper] = np.random.default_rng(0).binomial(whole.astype(int), kept) + kept * fraction
    return counts, np.where(deeper, kept * size, size)


def soft_clusters(places: np.ndarray) -> np.ndarray:
    """Return cells by overlapping clusters that tile the places. Each row sums to 1."""
    n_clusters = np.clip(len(np.unique(places, axis=0)) // _CELLS_PER_CLUSTER, 1, _CLUSTERS)
    centres = KMeans(n_clusters, n_init=1, random_state=0).fit(places).cluster_centers_
    squares = cdist(places, centres, "sqeuclidean")
    width = np.median(squares.min(axis=1)) / places.shape[1] + 1e-12
    return special.softmax(-squares / (2 * width), axis=1)
