"""The directions in which labels differ, from their whitened sums."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.sparse.linalg import LinearOperator, eigsh

_DENSE_LABELS = 500


class Contrasts(NamedTuple):
    """Whitened deviations from the batch means, summed by label.

    Attributes
    ----------
    sums
        Labels by genes, over the root of each label's size.
    own
        What each cell's product with itself adds to a row's squared length, and noise alone explains.
    """

    sums: np.ndarray
    own: np.ndarray


def leading(contrasts: Contrasts, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the top eigenpairs of the labels' Gram matrix, counting only products of two different cells."""
    sums, own = contrasts
    if len(sums) <= max(_DENSE_LABELS, 2 * k):
        values, vectors = np.linalg.eigh(sums @ sums.T - np.diag(own))
    else:
        gram = LinearOperator((len(sums), len(sums)), lambda v: sums @ (v @ sums) - own * v, dtype=float)
        values, vectors = eigsh(gram, max(k, 1), which="LA", v0=np.cos(np.arange(len(sums))), tol=1e-3)
    return values[::-1][:k], vectors[:, ::-1][:, :k]


def read_out(sums: np.ndarray, patterns: np.ndarray) -> np.ndarray:
    """Return the whitened directions, as rows, that read out orthonormal patterns over the labels.

    A gene's scores are about standard normal if it does not respond, so they are shrunk as a group, by
    James and Stein's rule. That silences most such genes.
    """
    scores = patterns.T @ sums
    strength = np.square(scores).sum(axis=0)
    noise = len(scores) + np.sqrt(2 * len(scores))
    return scores * np.clip(1 - noise / np.maximum(strength, 1e-12), 0.02, None)
