"""The maximum mean discrepancy between two groups of cells."""

from __future__ import annotations

import numpy as np
import torch
from numpy import float32 as f32
from torch import Tensor

from scident._kernels import exp, kernel

from ._kernels import FAR, MEDIAN_PAIRS, negative_squared_distances, unit_median
from ._loops import WithSlopes, in_loops


def squared_mmd(x: Tensor, y: Tensor, kept: Tensor | None = None) -> Tensor:
    """Return the unbiased squared MMD between two sets of two rows or more.

    The kernel is the mean of two RBF kernels, at a quarter of the pooled median squared distance and at
    the median. The estimate has mean zero when both sets have one distribution, so it can be negative.
    ``kept`` marks the rows of ``x`` that count. If it marks under two, all do.
    """
    kept = torch.ones_like(x[:, 0]) if kept is None else (kept | (kept.sum() < 2)).to(x.dtype)
    if not in_loops(x, y):
        return plain_squared_mmd(x, y, kept)
    value, slopes = _value_and_slopes(
        np.concatenate([x.detach().numpy(), y.detach().numpy()]).T.copy(), kept.numpy()
    )
    return WithSlopes.apply(value, [slopes[: len(x)], slopes[len(x) :]], x, y)


def plain_squared_mmd(x: Tensor, y: Tensor, kept: Tensor | None = None) -> Tensor:
    """Do the same in plain torch."""
    m, n = len(x), len(y)
    wide = negative_squared_distances(unit_median(torch.cat([x, y]))).exp()
    k = (wide + wide**4) / 2
    k = k - k.diagonal().diag_embed()
    kept = torch.ones_like(x[:, 0]) if kept is None else kept
    size = kept.sum()
    within = kept @ k[:m, :m] @ kept / (size * (size - 1)) + k[m:, m:].sum() / (n * (n - 1))
    return within - 2 * (kept @ k[:m, m:]).mean() / size


@kernel
def _median_pair(x: np.ndarray) -> tuple[int, int]:
    """Return the two columns whose distance is the median of :func:`unit_median`."""
    n = x.shape[1]
    lags = np.arange(1, n // 2 + 1, max(1, n * (n // 2) // MEDIAN_PAIRS))
    squares = np.zeros((len(lags), n), f32)
    for row, lag in enumerate(lags):
        for axis in x:
            for i in range(n):
                squares[row, i] += (axis[i + lag if i + lag < n else i + lag - n] - axis[i]) ** 2
    flat = squares.ravel()
    if np.isnan(flat).any():
        return 0, 1
    middle = np.argmax(flat == np.partition(flat, (len(flat) - 1) // 2)[(len(flat) - 1) // 2])
    return middle % n, (middle % n + lags[middle // n]) % n


@kernel
def _value_and_slopes(x: np.ndarray, kept: np.ndarray) -> tuple[float, np.ndarray]:
    """Take axes by cells, of which ``len(kept)`` are the first set. The slopes are cells by axes."""
    n_axes, total = x.shape
    first, second = _median_pair(x)
    gap = x[:, first] - x[:, second]
    m = len(kept)
    n = total - m
    size = int(kept.sum())
    median = max((gap * gap).sum(), f32(1e-12))
    weights = np.full((2, total), -1 / (2 * size * n), f32)
    weights[0, :m], weights[1, m:] = 1 / (2 * size * (size - 1)), 1 / (2 * n * (n - 1))
    weights[:, :m] *= kept
    value = 0.0
    stretch = 0.0
    inverse = f32(1) / median
    squares = np.empty(total, f32)
    pull = np.empty(total, f32)
    slopes = np.zeros((total, n_axes), f32)
    for i in range(total):
        if i < m and not kept[i]:
            continue
        weight = weights[int(i >= m)]
        own = f32(0)
        spread = f32(0)
        squares[:] = 0
        for k in range(n_axes):
            here = x[k, i]
            for j in range(total):
                squares[j] += (x[k, j] - here) * (x[k, j] - here)
        for j in range(total):
            distance = squares[j] * inverse
            wide = exp(f32(-FAR) if distance > f32(FAR) else -distance)
            narrow = wide * wide * wide * wide
            own += weight[j] * (wide + narrow)
            pull[j] = f32(0) if distance > f32(FAR) else weight[j] * (wide + f32(4) * narrow)
            spread += pull[j] * distance
        value = value + float(own) - 2 * weight[i]
        stretch = stretch + float(spread)
        for k in range(n_axes):
            here = x[k, i]
            moved = f32(0)
            for j in range(total):
                moved += pull[j] * (x[k, j] - here)
            slopes[i, k] = 4 * inverse * moved
    # The median is the bandwidth, so its own pair of cells moves every term.
    for k in range(n_axes):
        slopes[first, k] += 2 * stretch * inverse * gap[k]
        slopes[second, k] -= 2 * stretch * inverse * gap[k]
    return value, slopes
