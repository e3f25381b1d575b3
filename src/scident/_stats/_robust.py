"""A regression over genes that a few responding genes do not move."""

from __future__ import annotations

import numpy as np

# Cauchy's weight halves at so many standard errors, which keeps 95% of the precision of least squares.
HALVED = 2.385
_STEPS = 20
# No gene has more say than one in so many, on average over the columns.
_FEWEST_GENES = 30


def cauchy_fit(
    columns: np.ndarray, change: np.ndarray, variance: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the coefficients, and their standard errors if the genes were drawn at random (Huber 1967)."""
    inverse = np.linalg.pinv(columns.T / variance @ columns)
    leverage = (columns @ inverse * columns).sum(axis=1) / variance
    say = np.minimum(1 / (_FEWEST_GENES * leverage + 1e-30), 1)
    residual = change
    for _ in range(_STEPS):
        weight = say / (variance + np.square(residual / HALVED))
        inverse = np.linalg.pinv(columns.T * weight @ columns, hermitian=True)
        coefficients = inverse @ (columns.T @ (weight * change))
        residual = change - columns @ coefficients
    slope = np.average(2 * variance * weight / say - 1, weights=variance * weight)
    influence = columns @ inverse * (weight * residual)[:, None] / max(slope, 1 / _STEPS)
    return coefficients, np.linalg.norm(influence, axis=0)
