"""The directions in which labels differ, from their whitened sums."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy import linalg

from scident._screen import one_hot
from scident._stats._distance import Spectrum

# Shared axes are sought among so many groups at most.
AXIS_GROUPS = 400
_MAX_AXES = 20
# An axis must clear the largest eigenvalue expected of noise by this factor.
_EDGE = 1.1
_DENSE_LABELS = 500
# The iteration follows this many directions more than are asked for, through so many steps.
_SPARE = 4
_STEPS = (6, 40)
_TOLERANCE = 2e-3


class LabelSums(NamedTuple):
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


def leading(contrasts: LabelSums, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the top eigenpairs of the labels' Gram matrix, counting only products of two different cells."""
    sums, own = contrasts
    if k <= len(present := np.flatnonzero(own)) < len(own):  # a label with no cells is in no direction
        values, vectors = leading(LabelSums(sums[present], own[present]), k)
        return values, one_hot(present, len(own)).T @ vectors
    if len(sums) <= max(_DENSE_LABELS, 2 * _STEPS[0] * (k + _SPARE)):
        values, vectors = np.linalg.eigh(sums @ sums.T - np.diag(own))
        return values[::-1][:k], vectors[:, ::-1][:, :k]
    # Block Lanczos reads the sums once for many directions (Golub and Underwood 1977).
    basis = images = np.zeros((0, len(sums)))
    block = np.random.default_rng(0).normal(size=(k + _SPARE, len(sums)))
    for step in range(1, min(_STEPS[1], len(sums) // len(block)) + 1):
        for _ in range(2):
            block = np.linalg.qr((block - block @ basis.T @ basis).T)[0].T
        basis = np.vstack([basis, block])
        block = block.astype(sums.dtype) @ sums @ sums.T - block * own
        images = np.vstack([images, block])
        if step >= _STEPS[0]:
            values, rotation = np.linalg.eigh(basis @ images.T)
            values = values[::-1][:k]
            rotation = rotation[:, ::-1][:, :k].T
            residuals = np.linalg.norm(rotation @ images - values[:, None] * (rotation @ basis), axis=1)
            if (residuals <= _TOLERANCE * np.abs(values)).all():
                break
    return values, (rotation @ basis).T


def read_out(sums: np.ndarray, patterns: np.ndarray) -> np.ndarray:
    """Return the whitened directions, as rows, that read out orthonormal patterns over the labels.

    A gene's scores are about standard normal if it does not respond, so they are shrunk as a group, by
    James and Stein's rule. That silences most such genes.
    """
    scores = (patterns.T.astype(sums.dtype) @ sums).astype(float)
    strength = np.square(scores).sum(axis=0)
    noise = len(scores) + np.sqrt(2 * len(scores))
    return scores * np.clip(1 - noise / np.maximum(strength, 1e-12), 0.02, None)


def shared_axes(sums: np.ndarray, cells: Spectrum) -> np.ndarray:
    """Return, as orthonormal rows, the directions in which several groups moved, given ``LabelSums.sums``."""
    edge = 2 * np.sqrt(len(sums) * cells.second) + len(sums) * cells.second / max(cells.first, 1e-30)
    values, patterns = leading(LabelSums(sums, np.square(sums).sum(axis=1)), _MAX_AXES)
    patterns = patterns[:, values > _EDGE * edge]
    return linalg.orth(read_out(sums, patterns).T).T.astype(sums.dtype) if patterns.size else sums[:0]
