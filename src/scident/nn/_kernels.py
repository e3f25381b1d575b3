"""Kernel matrices."""

from __future__ import annotations

from typing import Literal

import torch
from torch import Tensor

Kernel = Literal["linear", "rbf"]

MEDIAN_PAIRS = 1024
# Past this squared distance a kernel is nil, and its powers would be subnormal numbers, which are slow.
FAR = 16.0


def unit_median(x: Tensor) -> Tensor:
    """Centre the rows and scale them so that the median squared distance between two of them is 1.

    The median is over all pairs up to 45 rows, and then over 1,024 to 2,048 evenly spread ones. Gradients
    flow through it, so that shrinking ``x`` changes nothing that is built on the result.
    """
    n = len(x)
    with torch.no_grad():
        lags = torch.arange(1, n // 2 + 1, max(1, n * (n // 2) // MEDIAN_PAIRS), device=x.device)
        second = ((torch.arange(n, device=x.device) + lags[:, None]) % n).flatten()
        gaps = x.index_select(0, second).view(len(lags), n, -1) - x
        middle = gaps.square_().sum(-1).flatten().median(0, keepdim=True).indices
    gap = x.index_select(0, middle % n) - x.index_select(0, second[middle])
    return (x - x.mean(0)) * gap.square().sum().clamp_min(1e-12).rsqrt()


def negative_squared_distances(x: Tensor) -> Tensor:
    """Return the exponents of the RBF kernel between rows that :func:`unit_median` has scaled."""
    norms = x.square().sum(1)
    return torch.addmm(norms[:, None] + norms, x, x.T, beta=-1, alpha=2).clamp(-FAR, 0)


def kernel_matrix(x: Tensor, kernel: Kernel) -> Tensor:
    r"""Return the linear kernel between the rows of ``x``, or :math:`\exp(-d^2 / \mathrm{median}\ d^2)`."""
    if kernel == "rbf":
        return negative_squared_distances(unit_median(x)).exp()
    x = x - x.mean(0)
    return x @ x.T
