"""Means, covariances and projections, a block of rows at a time. A missing value counts as its mean."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse

from scident._rows import Matrix, sliceable

_BLOCK_ENTRIES = 2**22
# Each covariance matrix takes 0.8 GB at this size.
_MAX_FEATURES = 10_000


class Moments(NamedTuple):
    """A sample's size, mean and covariance, the last divided by the size."""

    n: int
    mean: np.ndarray
    covariance: np.ndarray


def _blocks(values: Matrix) -> Iterator[np.ndarray]:
    values = sliceable(values)
    step = max(1, _BLOCK_ENTRIES // values.shape[1])
    for start in range(0, values.shape[0], step):
        block = values[start : start + step]
        yield block.toarray() if sparse.issparse(block) else block


def centred(values: Matrix, mean: np.ndarray) -> Iterator[np.ndarray]:
    """Yield dense blocks of rows, less the mean."""
    for block in _blocks(values):
        block = block - mean.astype(block.dtype)
        block[np.isnan(block)] = 0
        yield block


def moments(values: Matrix, fallback: np.ndarray | None = None) -> Moments:
    """Summarise rows. A feature that is missing in all of them gets the mean ``fallback``, or zero."""
    n, n_features = values.shape
    if n_features > _MAX_FEATURES:
        raise ValueError(
            f"There are {n_features} features, and a linear model takes {_MAX_FEATURES}. Select genes first."
        )
    total, seen = np.zeros((2, n_features))
    for block in _blocks(values):
        total += np.nansum(block, axis=0, dtype=float)
        seen += (~np.isnan(block)).sum(axis=0)
    mean = np.where(seen > 0, total / np.maximum(seen, 1), 0 if fallback is None else fallback)
    covariance = np.zeros((n_features, n_features))
    for block in centred(values, mean):
        covariance += block.T @ block
    covariance /= n
    return Moments(n, mean, covariance)


def project(values: Matrix, mean: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return ``(values - mean) @ weights``."""
    return np.vstack([block @ weights for block in centred(values, mean)])


def top_axes(matrix: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the leading eigenvalues and their vectors, as columns whose largest entry is positive."""
    values, vectors = linalg.eigh(matrix, subset_by_index=[len(matrix) - k, len(matrix) - 1])
    return values[::-1], (vectors * np.sign(vectors[np.abs(vectors).argmax(axis=0), np.arange(k)]))[:, ::-1]


def posterior(loadings: np.ndarray, noise: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For ``x = loadings @ z + noise``, return the weights of z's posterior mean, and its covariance."""
    scaled = loadings / noise[:, None]
    covariance = np.linalg.inv(np.eye(loadings.shape[1]) + loadings.T @ scaled)
    return scaled @ covariance, covariance


def log_likelihood(scatter: np.ndarray, loadings: np.ndarray, noise: np.ndarray) -> float:
    """Return that model's mean log density, for rows with this second moment about its mean."""
    weights, covariance = posterior(loadings, noise)
    trace = (np.diag(scatter) / noise).sum() - np.sum(scatter @ weights * loadings / noise[:, None])
    return float(np.linalg.slogdet(covariance)[1] - np.log(2 * np.pi * noise).sum() - trace) / 2
