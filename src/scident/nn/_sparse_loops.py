"""Numba loops for the product of sparse rows with the encoders' first layer, and for its gradient."""

from __future__ import annotations

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy import float32 as f32

from ._loops import kernel

# This many running sums fit in the vector registers of any recent CPU.
_LANES = 32


@intrinsic
def _sum_lanes(
    _: Any, rows: Any, values: Any, source: Any, target: Any, start: Any, stop: Any, column: Any
) -> Any:
    """Set ``_LANES`` entries of ``target``, from ``column`` on. A plain loop keeps its sums in memory."""

    def build(context: Any, builder: Any, signature: Any, arguments: list) -> None:
        rows, values, source, target = (
            context.make_array(kind)(context, builder, value)
            for kind, value in zip(signature.args[:4], arguments, strict=False)
        )
        (start, stop, column), width = arguments[4:], builder.extract_value(source.shape, 1)
        vector, zeros = ir.VectorType(ir.FloatType(), _LANES), ir.VectorType(ir.IntType(32), _LANES)(None)

        def lanes(array: Any, offset: Any) -> Any:
            return builder.bitcast(
                builder.gep(array.data, [builder.add(offset, column)]), vector.as_pointer()
            )

        sums = cgutils.alloca_once_value(builder, vector(None))
        with cgutils.for_range_slice(builder, start, stop, start.type(1)) as (entry, _):
            row = builder.zext(builder.load(builder.gep(rows.data, [entry])), width.type)
            value = builder.load(builder.gep(values.data, [entry]))
            spread = builder.shuffle_vector(
                builder.insert_element(vector(None), value, start.type(0)), vector(None), zeros
            )
            term = builder.fmul(
                spread, builder.load(lanes(source, builder.mul(row, width)), align=4), flags=["contract"]
            )
            builder.store(builder.fadd(builder.load(sums), term, flags=["contract"]), sums)
        builder.store(builder.load(sums), lanes(target, start.type(0)), align=4)

    assert all(array.layout == "C" for array in (rows, values, source, target))
    assert values.dtype == source.dtype == target.dtype == types.float32
    return types.void(rows, values, source, target, *[types.intp] * 3), build


@kernel
def _sum_rows(
    rows: np.ndarray, values: np.ndarray, source: np.ndarray, target: np.ndarray, start: int, stop: int
) -> None:
    """Set ``target`` to ``values[start:stop] @ source[rows[start:stop]]``."""
    width = len(target)
    if width >= _LANES:
        for column in range(0, width, _LANES):  # the last run overlaps the one before
            _sum_lanes(rows, values, source, target, start, stop, min(column, width - _LANES))
        return
    target[:] = 0
    for entry in range(start, stop):
        for k in range(width):
            target[k] += values[entry] * source[rows[entry], k]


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
    n_cells, genes = len(upstream), genes.view(np.uint32)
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
    cells, by_gene = np.empty(ends[-1], np.uint32), np.empty(ends[-1], f32)
    for cell in range(n_cells):
        for entry in range(np.uint64(offsets[cell]), np.uint64(offsets[cell + 1])):
            place = places[genes[entry]]
            cells[place], by_gene[place], places[genes[entry]] = cell, values[entry], place + np.uint64(1)
    for gene in range(len(out)):
        cells[places[gene]], by_gene[places[gene]] = n_cells, centre[gene]
        _sum_rows(
            cells, by_gene, source, out[gene], np.int64(ends[gene] - counts[gene]), np.int64(ends[gene])
        )
