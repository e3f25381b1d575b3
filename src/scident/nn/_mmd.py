"""The maximum mean discrepancy between two groups of cells."""

from __future__ import annotations

import numpy as np
import torch
from numpy import float32 as f32
from torch import Tensor

from scident._kernels import exp, kernel

from ._kernels import FAR, MEDIAN_PAIRS, negative_squared_distances, unit_median
from ._loops import WithSlopes, in_loops


def squared_mmd(x: Tensor, y: Tensor, codes: Tensor | None = None) -> Tensor:
    """Return the unbiased squared MMD between two sets of two rows or more.

    The kernel is the mean of two RBF kernels, at a quarter of the pooled median squared distance and at
    the median. The estimate has mean zero when both sets have one distribution, so it can be negative.

    ``codes`` gives each row of ``x``, and then of ``y``, a stratum and a group. Each group of ``y`` is
    compared with the rows of ``x`` in its stratum, and the results are averaged by the groups' sizes. A row
    of ``x`` with the stratum -1 is left out.
    """
    if not in_loops(x, y):
        return plain_squared_mmd(x, y, codes)
    weights = _pair_weights(x, y, codes).numpy()
    value, slopes = _value_and_slopes(
        np.concatenate([x.detach().numpy(), y.detach().numpy()]).T.copy(), weights
    )
    return WithSlopes.apply(value, [slopes[: len(x)], slopes[len(x) :]], x, y)


def plain_squared_mmd(x: Tensor, y: Tensor, codes: Tensor | None = None) -> Tensor:
    """Do the same in plain torch."""
    wide = negative_squared_distances(unit_median(torch.cat([x, y]))).exp()
    return (_pair_weights(x, y, codes) * (wide + wide**4)).sum() / 2


def _pair_weights(x: Tensor, y: Tensor, codes: Tensor | None) -> Tensor:
    """Return the weight of each pair's kernel. A side with under two rows cannot be compared."""
    m = len(x)
    codes = x.new_zeros(m + len(y), 2) if codes is None else codes
    stratum, group = codes.unbind(1)
    same = (stratum[:, None] == stratum).to(x.dtype)
    same.fill_diagonal_(0)
    among_y = same[m:, m:] * (group[m:, None] == group[m:])
    n_x = same[m:, :m].sum(1)
    n_others = among_y.sum(1)
    share = ((n_x > 1) & (n_others > 0)).to(x.dtype)
    share = share / share.sum().clamp(min=1)
    across = same[m:, :m] * (share / n_x.clamp(min=1))[:, None]
    among_x = same[:m, :m] * (across.sum(0) / same[:m, :m].sum(1).clamp(min=1))
    among_y = among_y * (share / n_others.clamp(min=1))
    return torch.cat([torch.cat([among_x, -across.T], 1), torch.cat([-across, among_y], 1)])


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
def _value_and_slopes(x: np.ndarray, weights: np.ndarray) -> tuple[float, np.ndarray]:
    """Take axes by cells, and the weights of their pairs. The slopes are cells by axes."""
    n_axes, total = x.shape
    first, second = _median_pair(x)
    gap = x[:, first] - x[:, second]
    median = max((gap * gap).sum(), f32(1e-12))
    value = 0.0
    stretch = 0.0
    inverse = f32(1) / median
    squares = np.empty(total, f32)
    pull = np.empty(total, f32)
    slopes = np.zeros((total, n_axes), f32)
    for i in range(total):
        weight = weights[i] / f32(2)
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
        value = value + float(own)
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
