"""From a table of cells to tensors."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from scident._rows import on_disk
from scident._screen import CellTable
from scident.module import Batch
from scident.nn import SparseRows


def make_batch(
    cells: CellTable,
    rows: np.ndarray,
    matrix: sparse.csr_matrix | None = None,
    aligned: np.ndarray | None = None,
) -> Batch:
    """Return these cells, in this order.

    ``matrix`` holds their counts, if those are at hand. ``aligned`` is the batch's field of that name, for
    all cells of the table. By default they are one stratum and one group.
    """
    matrix, expression = cells.read(rows, matrix)
    counts = SparseRows.from_scipy(matrix)
    marks = torch.from_numpy(np.zeros((len(rows), 2), int) if aligned is None else aligned[rows])
    return Batch._make([counts, replace(counts, values=expression), *batch_columns(cells, rows), marks])


def batch_columns(cells: CellTable, rows: np.ndarray) -> list[Tensor]:
    """Return the fields of a batch that the table holds, beside its two matrices."""
    perturbed = (~cells.control[rows]).astype(np.float32)
    fields = np.log(cells.size[rows]), cells.categories[rows], cells.continuous[rows], cells.labels[rows]
    return [torch.from_numpy(field) for field in (*fields, perturbed)]


def batches_in_order(cells: CellTable, rows: np.ndarray, size: int) -> Iterator[Batch]:
    """Yield these cells, in this order. A file is read for a buffer of them at a time."""
    if not on_disk(cells.matrix):
        yield from (make_batch(cells, part) for part in cells.blocks(rows, size))
        return
    for window in cells.blocks(rows, size * max(1, cells.capacity // size)):
        counts = cells.counts(window)
        for start in range(0, len(window), size):
            yield make_batch(cells, window[start : start + size], counts[start : start + size])
