"""Numba loops for the arrays that grow with the genes. Each has a plain torch twin that tests compare it to.

They are serial, since numba's threads would compete with torch's. ``exp`` and ``log1p`` are polynomials,
accurate to float32, because numba cannot vectorise a loop that calls the C library.
"""

from __future__ import annotations

import math

import numba
import numpy as np
from numpy import float32 as f32

# Reordering is allowed, but NaN and infinity still propagate, so that a diverging run is seen.
_kernel = numba.njit(
    cache=True, nogil=True, error_model="numpy", fastmath={"arcp", "contract", "nsz", "reassoc"}
)

_LOG_FACTORIALS = np.array([math.lgamma(n + 1) for n in range(256)])


@_kernel
def _exp(x: f32) -> f32:
    # The floor keeps products of the result clear of subnormal numbers, which are slow.
    x = f32(-40) if x < f32(-40) else x
    x = f32(88) if x > f32(88) else x
    n = np.floor(x * f32(1 / math.log(2)) + f32(0.5))
    r = x - n * f32(math.log(2))
    series = f32(1 / 24) + r * (f32(1 / 120) + r * f32(1 / 720))
    series = f32(1) + r * (f32(1) + r * (f32(1 / 2) + r * (f32(1 / 6) + r * series)))
    return series * np.int32((np.int32(n) + 127) << 23).view(f32)


@_kernel
def _softplus_and_sigmoid(u: f32) -> tuple[f32, f32]:
    e = _exp(-abs(u))
    t = e / (f32(2) + e)  # log1p(e) = 2 atanh(t), with t at most 1/3
    s = t * t
    series = f32(1 / 7) + s * (f32(1 / 9) + s * f32(1 / 11))
    log1p = f32(2) * t * (f32(1) + s * (f32(1 / 3) + s * (f32(1 / 5) + s * series)))
    return (f32(0) if u < 0 else u) + log1p, (e if u < 0 else f32(1)) / (f32(1) + e)


@_kernel
def _lgamma_and_digamma(y: float) -> tuple[float, float]:
    """Stirling's series, after the recurrence has moved ``y`` to 4 or more."""
    product, derivative = 1.0, 0.0
    while y < 4:
        product, derivative, y = product * y, derivative * y + product, y + 1
    log, r = math.log(y), 1 / y
    lgamma = (y - 0.5) * log - y + 0.5 * math.log(2 * math.pi) + r * (1 / 12 - r * r / 360)
    digamma = log - r * (0.5 + r * (1 / 12 - r * r / 120))
    if derivative:
        return lgamma - math.log(product), digamma - derivative / product
    return lgamma, digamma


@_kernel
def _log_factorial(count: f32) -> float:
    if count < len(_LOG_FACTORIALS) and count == int(count):
        return _LOG_FACTORIALS[int(count)]
    return _lgamma_and_digamma(np.float64(count) + 1)[0]


@_kernel
def gather_rows(
    offsets: np.ndarray, genes: np.ndarray, values: np.ndarray, weight: np.ndarray, out: np.ndarray
) -> None:
    """Add ``rows @ weight`` to ``out``."""
    for cell in range(len(offsets) - 1):
        target, start, stop = out[cell], offsets[cell], offsets[cell + 1]
        # Four entries at a time save most of the loads and stores of the target.
        for i in range(start, stop - 3, 4):
            a, b, c, d = weight[genes[i]], weight[genes[i + 1]], weight[genes[i + 2]], weight[genes[i + 3]]
            va, vb, vc, vd = values[i], values[i + 1], values[i + 2], values[i + 3]
            for k in range(len(target)):
                target[k] += va * a[k] + vb * b[k] + vc * c[k] + vd * d[k]
        for i in range(stop - (stop - start) % 4, stop):
            a, va = weight[genes[i]], values[i]
            for k in range(len(target)):
                target[k] += va * a[k]


@_kernel
def scatter_rows(
    offsets: np.ndarray, genes: np.ndarray, values: np.ndarray, upstream: np.ndarray, out: np.ndarray
) -> None:
    """Add ``rows.T @ upstream`` to ``out``."""
    for cell in range(len(offsets) - 1):
        source = upstream[cell]
        for entry in range(offsets[cell], offsets[cell + 1]):
            value, target = values[entry], out[genes[entry]]
            if value != 0:
                for k in range(len(source)):
                    target[k] += value * source[k]


@_kernel
def poisson_slopes(
    offsets: np.ndarray, genes: np.ndarray, values: np.ndarray, log_size: np.ndarray, logits: np.ndarray
) -> float:
    """Return the summed loss, and overwrite ``logits`` with its gradient."""
    loss = 0.0
    for cell in range(len(logits)):
        row, offset = logits[cell], log_size[cell]
        for entry in range(offsets[cell], offsets[cell + 1]):
            loss += _log_factorial(values[entry]) - values[entry] * (row[genes[entry]] + offset)
        total = f32(0)
        for gene in range(len(row)):
            row[gene] = _exp(row[gene] + offset)
            total += row[gene]
        loss += total
        for entry in range(offsets[cell], offsets[cell + 1]):
            row[genes[entry]] -= values[entry]
    return loss


@_kernel
def nb_slopes(
    offsets: np.ndarray,
    genes: np.ndarray,
    values: np.ndarray,
    log_size: np.ndarray,
    logits: np.ndarray,
    log_shape: np.ndarray,
    shape_slope: np.ndarray,
) -> float:
    """As :func:`poisson_slopes`, and add the gradient of the log shapes to ``shape_slope``.

    With u the log of the mean over the shape r, the loss of a count x is
    ``r softplus(u) + x softplus(-u) - lgamma(x + r) + lgamma(r) + lgamma(x + 1)``. Only the first term is
    there when x is 0.
    """
    n_genes = len(log_shape)
    shape = np.exp(log_shape)
    at_shape = np.empty((n_genes, 2))
    for gene in range(n_genes):
        at_shape[gene, 0], at_shape[gene, 1] = _lgamma_and_digamma(np.float64(shape[gene]))
    u, softplus, sigmoid = np.empty(n_genes, f32), np.empty(n_genes, f32), np.empty(n_genes, f32)
    loss = 0.0
    for cell in range(len(logits)):
        row, offset = logits[cell], log_size[cell]
        for gene in range(n_genes):
            u[gene] = row[gene] + offset - log_shape[gene]
        for gene in range(n_genes):
            softplus[gene], sigmoid[gene] = _softplus_and_sigmoid(u[gene])
        total = f32(0)
        for gene in range(n_genes):
            total += shape[gene] * softplus[gene]
            row[gene] = shape[gene] * sigmoid[gene]
            shape_slope[gene] += shape[gene] * (softplus[gene] - sigmoid[gene])
        loss += total
        for entry in range(offsets[cell], offsets[cell + 1]):
            gene, count = genes[entry], values[entry]
            if count == 1:
                rising, rising_slope = np.float64(log_shape[gene]), 1.0
            else:
                lgamma, digamma = _lgamma_and_digamma(np.float64(count) + shape[gene])
                rising, rising_slope = lgamma - at_shape[gene, 0], shape[gene] * (digamma - at_shape[gene, 1])
            loss += count * (softplus[gene] - u[gene]) - rising + _log_factorial(count)
            pull = count * (f32(1) - sigmoid[gene])
            row[gene] -= pull
            shape_slope[gene] += pull - rising_slope
    return loss
