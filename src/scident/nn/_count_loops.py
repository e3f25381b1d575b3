"""Numba loops for the count likelihoods. Each has a plain torch twin that tests compare it to.

Each takes a run of cells, and torch's threads take a run each. ``exp`` and ``log1p`` are polynomials,
accurate to float32, because numba cannot vectorise a loop that calls the C library.
"""

from __future__ import annotations

import math

import numpy as np
from numpy import float32 as f32

from scident._kernels import exp, kernel

_TALLIED = 64
_LOG_FACTORIALS = np.array([math.lgamma(n + 1) for n in range(256)])


@kernel
def _softplus_and_sigmoid(u: f32) -> tuple[f32, f32]:
    e = exp(-abs(u))
    t = e / (f32(2) + e)  # log1p(e) = 2 atanh(t), with t at most 1/3
    s = t * t
    series = f32(1 / 7) + s * (f32(1 / 9) + s * f32(1 / 11))
    log1p = f32(2) * t * (f32(1) + s * (f32(1 / 3) + s * (f32(1 / 5) + s * series)))
    return (f32(0) if u < 0 else u) + log1p, (e if u < 0 else f32(1)) / (f32(1) + e)


@kernel
def _lgamma_and_digamma(y: float) -> tuple[float, float]:
    """Stirling's series, after the recurrence has moved ``y`` to 4 or more."""
    product, derivative = 1.0, 0.0
    while y < 4:
        product, derivative, y = product * y, derivative * y + product, y + 1
    log = math.log(y)
    r = 1 / y
    lgamma = (y - 0.5) * log - y + 0.5 * math.log(2 * math.pi) + r * (1 / 12 - r * r / 360)
    digamma = log - r * (0.5 + r * (1 / 12 - r * r / 120))
    if derivative:
        return lgamma - math.log(product), digamma - derivative / product
    return lgamma, digamma


@kernel
def _log_factorial(count: f32) -> float:
    if count < len(_LOG_FACTORIALS) and count == int(count):
        return _LOG_FACTORIALS[int(count)]
    return _lgamma_and_digamma(np.float64(count) + 1)[0]


@kernel
def poisson_slopes(
    offsets: np.ndarray, genes: np.ndarray, values: np.ndarray, log_size: np.ndarray, logits: np.ndarray
) -> float:
    """Return the summed loss, and overwrite ``logits`` with its gradient."""
    loss = 0.0
    for cell in range(len(logits)):
        row = logits[cell]
        offset = log_size[cell]
        for entry in range(offsets[cell], offsets[cell + 1]):
            loss += _log_factorial(values[entry]) - values[entry] * (row[genes[entry]] + offset)
        total = f32(0)
        for gene in range(len(row)):
            row[gene] = exp(row[gene] + offset)
            total += row[gene]
        loss += float(total)
        for entry in range(offsets[cell], offsets[cell + 1]):
            row[genes[entry]] -= values[entry]
    return loss


@kernel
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
    unsigned = genes.view(np.uint32)  # which spares the test for a negative index
    shape = np.exp(log_shape)
    u, softplus, sigmoid = np.empty(n_genes, f32), np.empty(n_genes, f32), np.empty(n_genes, f32)
    # The lgamma terms depend on the gene and the count alone, so small counts are only tallied at first.
    tally = np.zeros((n_genes, _TALLIED), np.int32)
    loss = 0.0
    for cell in range(len(logits)):
        row = logits[cell]
        offset = log_size[cell]
        for gene in range(n_genes):
            u[gene] = row[gene] + offset - log_shape[gene]
            softplus[gene], sigmoid[gene] = _softplus_and_sigmoid(u[gene])
        total = f32(0)
        for gene in range(n_genes):
            total += shape[gene] * softplus[gene]
            row[gene] = shape[gene] * sigmoid[gene]
            shape_slope[gene] += shape[gene] * (softplus[gene] - sigmoid[gene])
        loss += float(total)
        for entry in range(np.uint64(offsets[cell]), np.uint64(offsets[cell + 1])):
            gene = unsigned[entry]
            count = values[entry]
            loss += count * (softplus[gene] - u[gene])
            pull = count * (f32(1) - sigmoid[gene])
            row[gene] -= pull
            shape_slope[gene] += pull
            if 1 <= count <= _TALLIED and count == int(count):
                tally[gene, int(count) - 1] += 1
            else:
                r = np.float64(shape[gene])
                (upper, upper_slope), (lower, lower_slope) = (
                    _lgamma_and_digamma(count + r),
                    _lgamma_and_digamma(r),
                )
                loss += _log_factorial(count) - upper + lower
                shape_slope[gene] -= r * (upper_slope - lower_slope)
    for gene in range(n_genes):
        r = np.float64(shape[gene])
        reaching = tally[gene].sum()
        for k in range(_TALLIED):  # every count above k has the factor (r + k) / (k + 1)
            if not reaching:
                break
            loss -= reaching * (math.log((r + k) / (k + 1)) if k else log_shape[gene])
            shape_slope[gene] -= reaching * r / (r + k)
            reaching -= tally[gene, k]
    return loss
