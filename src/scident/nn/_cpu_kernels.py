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

_TALLIED = 64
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
def _add_rows(rows: np.ndarray, values: np.ndarray, source: np.ndarray, target: np.ndarray) -> None:
    """Add ``values @ source[rows]`` to ``target``; four rows at a time save most of its loads and stores."""
    for i in range(0, len(rows) - 3, 4):
        a, b, c, d = rows[i], rows[i + 1], rows[i + 2], rows[i + 3]
        va, vb, vc, vd = values[i], values[i + 1], values[i + 2], values[i + 3]
        for k in range(len(target)):
            target[k] += va * source[a, k] + vb * source[b, k] + vc * source[c, k] + vd * source[d, k]
    for i in range(len(rows) - len(rows) % 4, len(rows)):
        a, va = rows[i], values[i]
        for k in range(len(target)):
            target[k] += va * source[a, k]


@_kernel
def centred_product(
    offsets: np.ndarray,
    genes: np.ndarray,
    values: np.ndarray,
    centre: np.ndarray,
    weight: np.ndarray,
    out: np.ndarray,
) -> None:
    """Write ``(rows - centre) @ weight`` to ``out``."""
    base = np.zeros(weight.shape[1], f32)
    _add_rows(np.arange(len(weight)).astype(np.uint32), -centre, weight, base)
    rows = genes.view(np.uint32)
    for cell in range(len(out)):
        for k in range(len(base)):
            out[cell, k] = base[k]
        start, stop = offsets[cell], offsets[cell + 1]
        _add_rows(rows[start:stop], values[start:stop], weight, out[cell])


@_kernel
def centred_product_slope(
    offsets: np.ndarray,
    genes: np.ndarray,
    values: np.ndarray,
    centre: np.ndarray,
    upstream: np.ndarray,
    out: np.ndarray,
) -> None:
    """Write ``(rows - centre).T @ upstream`` to ``out``. Sorting the entries by gene visits each row once."""
    starts = np.zeros(len(out) + 2, np.int64)
    for entry in range(offsets[0], offsets[-1]):
        starts[genes[entry] + 2] += 1
    starts = np.cumsum(starts)
    cells, by_gene = np.empty(starts[-1], np.uint32), np.empty(starts[-1], f32)
    for cell in range(len(upstream)):
        for entry in range(offsets[cell], offsets[cell + 1]):
            place = starts[genes[entry] + 1]
            cells[place], by_gene[place], starts[genes[entry] + 1] = cell, values[entry], place + 1
    total = np.zeros(out.shape[1], f32)
    _add_rows(np.arange(len(upstream)).astype(np.uint32), np.ones(len(upstream), f32), upstream, total)
    for gene in range(len(out)):
        scale, start, stop = -centre[gene], starts[gene], starts[gene + 1]
        for k in range(len(total)):
            out[gene, k] = scale * total[k]
        _add_rows(cells[start:stop], by_gene[start:stop], upstream, out[gene])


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
        loss += float(total)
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
    u, softplus, sigmoid = np.empty(n_genes, f32), np.empty(n_genes, f32), np.empty(n_genes, f32)
    # The lgamma terms depend on the gene and the count alone, so small counts are only tallied at first.
    tally = np.zeros((n_genes, _TALLIED), np.int32)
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
        loss += float(total)
        for entry in range(offsets[cell], offsets[cell + 1]):
            gene, count = genes[entry], values[entry]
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
        r, reaching = np.float64(shape[gene]), tally[gene].sum()
        for k in range(_TALLIED):  # every count above k has the factor (r + k) / (k + 1)
            if not reaching:
                break
            loss -= reaching * (math.log((r + k) / (k + 1)) if k else log_shape[gene])
            shape_slope[gene] -= reaching * r / (r + k)
            reaching -= tally[gene, k]
    return loss
