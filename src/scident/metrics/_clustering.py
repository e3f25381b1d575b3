"""How well an embedding groups cells by known labels. Cells with no label are left out."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike
from sklearn.cluster import KMeans
from sklearn.metrics import adjusted_rand_score, normalized_mutual_info_score, silhouette_score

from ._arrays import labelled


def _kmeans(latent: ArrayLike, labels: ArrayLike, seed: int) -> tuple[np.ndarray, np.ndarray]:
    x, codes = labelled(latent, labels)
    n_clusters = min(codes.max() + 1, len(np.unique(x, axis=0)))
    return codes, KMeans(n_clusters, n_init=10, random_state=seed).fit_predict(x)


def ari(latent: ArrayLike, labels: ArrayLike, *, seed: int = 0) -> float:
    """Score how well an embedding's clusters match the labels, by the adjusted Rand index (ARI).

    1 is a perfect match, and 0 is chance. The clusters are those of k-means on the unscaled embedding, with
    as many clusters as there are labels.

    >>> ari([[0.0], [0.1], [5.0], [5.1]], ["a", "a", "b", "b"])
    1.0
    """
    return float(adjusted_rand_score(*_kmeans(latent, labels, seed)))


def nmi(latent: ArrayLike, labels: ArrayLike, *, seed: int = 0) -> float:
    """Score how well an embedding's clusters match the labels, by normalised mutual information (NMI).

    It runs from 0 to 1, for a perfect match. The clusters are those of :func:`ari`.
    """
    return float(normalized_mutual_info_score(*_kmeans(latent, labels, seed)))


def asw(latent: ArrayLike, labels: ArrayLike) -> float:
    """Score how far apart the labels lie in an embedding, by the average silhouette width (ASW).

    It runs from -1 to 1, and is near 0 if the labels overlap. Unlike scib's, it is not rescaled.
    """
    return float(silhouette_score(*labelled(latent, labels)))
