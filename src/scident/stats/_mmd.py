"""The maximum mean discrepancy between two groups of cells."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ._kernels import negative_squared_distances, unit_median


def squared_mmd(x: Tensor, y: Tensor) -> Tensor:
    """Return the unbiased squared MMD between two sets of two rows or more.

    The kernel is the mean of two RBF kernels, at a quarter of the pooled median squared distance and at
    the median. The estimate has mean zero when both sets have one distribution, so it can be negative.
    """
    return _SquaredMmd.apply(unit_median(torch.cat([x, y])), len(x))


class _SquaredMmd(torch.autograd.Function):
    """A weighted sum over pairs. Its closed-form gradient takes a third of autograd's passes over them."""

    @staticmethod
    def forward(ctx: Any, pooled: Tensor, m: int) -> Tensor:
        n = len(pooled) - m
        wide = negative_squared_distances(pooled).exp_().fill_diagonal_(0)
        narrow = wide.square().square_()
        weights = torch.full_like(wide, -1 / (2 * m * n))
        weights[:m, :m], weights[m:, m:] = 1 / (2 * m * (m - 1)), 1 / (2 * n * (n - 1))
        ctx.save_for_backward(pooled, wide, narrow, weights)
        return (wide + narrow).mul_(weights).sum()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        pooled, wide, narrow, weights = ctx.saved_tensors
        pull = wide.add(narrow, alpha=4).mul_(weights)
        return (pull @ pooled - pull.sum(1, keepdim=True) * pooled) * (4 * upstream), None
