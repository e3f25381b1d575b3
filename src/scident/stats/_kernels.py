"""Kernel matrices."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

Kernel = Literal["linear", "rbf"]

_MEDIAN_PAIRS = 4096


def rbf_kernel(x: Tensor, widths: Sequence[float] = (1.0,)) -> Tensor:
    r"""Return the mean over ``widths`` :math:`w` of :math:`\exp(-d^2 / (w \cdot \mathrm{median}\ d^2))`.

    The median is over pairs of distinct rows: all of them up to 91 rows, then about 4,096 evenly spread.
    Gradients flow through it, so rescaling ``x`` changes neither the kernel nor anything built on it.
    """
    x = x - x.mean(0)
    n = len(x)
    lags = torch.arange(1, n // 2 + 1, max(1, n * (n // 2) // _MEDIAN_PAIRS), device=x.device)
    with torch.no_grad():
        first = torch.arange(n, device=x.device)
        second = (first + lags[:, None]) % n
        middle = (x - x[second]).square().sum(-1).flatten().median(0).indices
    median = (x[middle % n] - x[second.flatten()[middle]]).square().sum()
    x = x * median.clamp_min(1e-12).rsqrt()
    norms = x.square().sum(1)
    # The floor keeps exp clear of subnormal numbers, which are slow.
    negative = torch.addmm(norms[:, None] + norms, x, x.T, beta=-1, alpha=2).clamp(-40 * min(widths), 0)
    return torch.stack([torch.exp(negative / width) for width in widths]).mean(0)


def kernel_matrix(x: Tensor, kernel: Kernel) -> Tensor:
    """Return the linear or RBF kernel between the rows of ``x``."""
    if kernel == "rbf":
        return rbf_kernel(x)
    x = x - x.mean(0)
    return x @ x.T
