"""What the numba loops share, and how their results join autograd."""

from __future__ import annotations

import math
from typing import Any

import numba
import numpy as np
import torch
from numpy import float32 as f32
from torch import Tensor

# Reordering is allowed, but NaN and infinity still propagate, so that a diverging run is seen.
kernel = numba.njit(
    cache=True, nogil=True, error_model="numpy", fastmath={"arcp", "contract", "nsz", "reassoc"}
)


@kernel
def exp(x: f32) -> f32:
    """Return the exponential, by a polynomial that numba can vectorise."""
    # The floor keeps products of the result clear of subnormal numbers, which are slow.
    x = f32(-40) if x < f32(-40) else x
    x = f32(88) if x > f32(88) else x
    n = np.floor(x * f32(1 / math.log(2)) + f32(0.5))
    r = x - n * f32(math.log(2))
    series = f32(1 / 24) + r * (f32(1 / 120) + r * f32(1 / 720))
    series = f32(1) + r * (f32(1) + r * (f32(1 / 2) + r * (f32(1 / 6) + r * series)))
    return series * np.int32((np.int32(n) + 127) << 23).view(f32)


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
