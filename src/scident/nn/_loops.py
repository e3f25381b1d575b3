"""How the results of numba loops join autograd."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from numpy import float32 as f32
from torch import Tensor


def in_loops(*tensors: Tensor) -> bool:
    """Say whether the loops can take these."""
    return all(tensor.is_cpu and tensor.dtype == torch.float32 for tensor in tensors)


class WithSlopes(torch.autograd.Function):
    """``apply(value, slopes, *inputs)`` is a scalar whose gradient in each input is known already."""

    @staticmethod
    def forward(ctx: Any, value: float, slopes: list[np.ndarray], *inputs: Tensor) -> Tensor:
        """Keep the slopes."""
        ctx.slopes = slopes
        return torch.scalar_tensor(value, dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        """Scale them."""
        factor = f32(upstream.item())
        return None, None, *(torch.from_numpy(slope * factor) for slope in ctx.slopes)
