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
    """Return the adjusted Rand index of k-means on the unscaled latent, with one cluster per label.

    >>> ari([[0.0], [0.1], [5.0], [5.1]], ["a", "a", "b", "b"])
    1.0
    """
    return float(adjusted_rand_score(*_kmeans(latent, labels, seed)))


def nmi(latent: ArrayLike, labels: ArrayLike, *, seed: int = 0) -> float:
    """Return the normalised mutual information of the clustering of :func:`ari`."""
    return float(normalized_mutual_info_score(*_kmeans(latent, labels, seed)))


def asw(latent: ArrayLike, labels: ArrayLike) -> float:
    """Return the average silhouette width of the labels, from -1 to 1. Unlike scib's, it is not rescaled."""
    return float(silhouette_score(*labelled(latent, labels)))
