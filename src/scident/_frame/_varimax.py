"""The rotation of axes after which each row follows few of them (Kaiser 1958)."""

from __future__ import annotations

from itertools import combinations

import numpy as np

_MAX_SWEEPS = 20
# In radians.
_SETTLED = 1e-3


def varimax(loadings: np.ndarray) -> np.ndarray:
    """Return the rotation. Each pair of axes is turned by its best angle, so that no start can stall."""
    n_rows, n_axes = loadings.shape
    axes = np.ascontiguousarray(np.c_[loadings.T, np.eye(n_axes)])
    for _ in range(_MAX_SWEEPS):
        largest = 0.0
        for first, second in combinations(axes, 2):
            plane = first + 1j * second
            squares = np.square(plane[:n_rows])
            angle = float(np.angle(np.square(squares - squares.mean()).sum())) / 4
            plane *= np.exp(-1j * angle)
            first[:], second[:] = plane.real, plane.imag
            largest = max(largest, abs(angle))
        if largest < _SETTLED:
            break
    return axes[:, n_rows:].T
