"""The maximum mean discrepancy between two groups of cells."""

from __future__ import annotations

import torch
from torch import Tensor

from ._kernels import rbf_kernel

_WIDTHS = (0.25, 1.0)


def squared_mmd(x: Tensor, y: Tensor) -> Tensor:
    """Return the unbiased squared MMD between two sets of two rows or more.

    The kernel is the mean of two RBF kernels, at a quarter of the pooled median squared distance and at
    the median. The estimate has mean zero when both sets have one distribution, so it can be negative.
    """
    m, n = len(x), len(y)
    member = torch.block_diag(x.new_ones(m, 1), x.new_ones(n, 1))
    sums = member.T @ rbf_kernel(torch.cat([x, y]), _WIDTHS) @ member
    return (sums[0, 0] - m) / (m * (m - 1)) + (sums[1, 1] - n) / (n * (n - 1)) - 2 * sums[0, 1] / (m * n)
