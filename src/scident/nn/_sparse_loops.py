"""Numba loops for the product of sparse rows with the encoders' first layer, and for its gradient."""

from __future__ import annotations

import numba
import numpy as np
from numpy import float32 as f32

from ._loops import kernel


# The terms may not be reordered, so the sums round as if they were taken one entry at a time.
@numba.njit(cache=True, nogil=True, fastmath={"contract"})
def _sum_rows(
    rows: np.ndarray, values: np.ndarray, source: np.ndarray, target: np.ndarray, start: int, stop: int
) -> None:
    """Set ``target`` to ``values[start:stop] @ source[rows[start:stop]]``."""
    target[:] = 0
    # Taking four entries in a pass saves most of the reads and writes of the target.
    rest = stop - (stop - start) % 4
    for entry in range(start, rest, 4):
        a, b, c, d = values[entry], values[entry + 1], values[entry + 2], values[entry + 3]
        p, q, r, s = rows[entry], rows[entry + 1], rows[entry + 2], rows[entry + 3]
        for k in range(len(target)):
            target[k] = target[k] + a * source[p, k] + b * source[q, k] + c * source[r, k] + d * source[s, k]
    for entry in range(rest, stop):
        value = values[entry]
        row = rows[entry]
        for k in range(len(target)):
            target[k] += value * source[row, k]


@kernel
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
    for gene in range(len(weight)):
        share = centre[gene]
        for k in range(len(base)):
            base[k] += share * weight[gene, k]
    for cell in range(len(out)):
        _sum_rows(genes, values, weight, out[cell], offsets[cell], offsets[cell + 1])
        for k in range(len(base)):
            out[cell, k] -= base[k]


@kernel
def centred_product_slope(
    offsets: np.ndarray,
    genes: np.ndarray,
    values: np.ndarray,
    centre: np.ndarray,
    upstream: np.ndarray,
    out: np.ndarray,
) -> None:
    """Write ``(rows - centre).T @ upstream`` to ``out``. Sorting the entries by gene visits each row once."""
    # The centre is one more cell, with an entry for every gene, and minus the others' summed gradient.
    n_cells = len(upstream)
    genes = genes.view(np.uint32)
    source = np.zeros((n_cells + 1, out.shape[1]), f32)
    for cell in range(n_cells):
        for k in range(out.shape[1]):
            source[cell, k] = upstream[cell, k]
            source[n_cells, k] -= upstream[cell, k]
    counts = np.ones(len(out), np.uint32)
    for gene in genes[offsets[0] : offsets[-1]]:
        counts[gene] += 1
    ends = np.cumsum(counts)
    places = ends - counts
    cells = np.empty(ends[-1], np.uint32)
    by_gene = np.empty(ends[-1], f32)
    for cell in range(n_cells):
        for entry in range(np.uint64(offsets[cell]), np.uint64(offsets[cell + 1])):
            place = places[genes[entry]]
            cells[place] = cell
            by_gene[place] = values[entry]
            places[genes[entry]] = place + np.uint64(1)
    for gene in range(len(out)):
        cells[places[gene]] = n_cells
        by_gene[places[gene]] = centre[gene]
        _sum_rows(
            cells, by_gene, source, out[gene], np.int64(ends[gene] - counts[gene]), np.int64(ends[gene])
        )
