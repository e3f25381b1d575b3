"""What the numba loops that take several numbers at once share.

The tests' loops fill arrays that they are given, since numba takes longer to compile an allocation than most
loops.
"""

import math

import numba
import numpy as np
from numpy import float32 as f32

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
