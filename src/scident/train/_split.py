"""Which cells are held out, and which belong to each process."""

from __future__ import annotations

import numpy as np

from scident._screen import CellTable
from scident.module import Batch
from scident.nn import MIN_CELLS

from ._batches import make_batch

# The kernel estimators need MIN_CELLS, in training and again in validation.
MIN_GROUP = 2 * MIN_CELLS

_MONITORED_CELLS = 512
_VALIDATION_BATCHES = 6


def stratified_split(cells: CellTable, rows: np.ndarray, fraction: float) -> tuple[np.ndarray, np.ndarray]:
    """Split shuffled rows, in order. Each label gives its share to validation, to within a cell."""
    held_out = []
    for group in cells.groups(rows):
        by_label = group[np.argsort(cells.labels[group], kind="stable")]
        n = np.clip(round(fraction * len(group)), MIN_CELLS, len(group) - MIN_CELLS)
        held_out.append(by_label[((np.arange(n) + 0.5) * len(group) / n).astype(int)])
    validation = np.isin(rows, np.concatenate(held_out))
    return rows[~validation], rows[validation]


def shard(rows: np.ndarray, labels: np.ndarray, own: int, n_shards: int) -> np.ndarray:
    """Return one process's rows, in order. It gets a run of each label's, and its share to within a cell."""
    order = np.argsort(labels[rows], kind="stable")
    owner = np.arange(len(rows)) % n_shards
    owner = owner[np.lexsort([owner, labels[rows[order]]])]
    return rows[np.sort(order[owner == own])]


def validation_batches(
    cells: CellTable, rows: np.ndarray, aligned: np.ndarray, rng: np.random.Generator
) -> list[tuple[Batch, list[int]]]:
    """Cut up to 512 cells of each group into disjoint batches, whose spread gives standard errors."""
    groups = [rng.permutation(group)[:_MONITORED_CELLS] for group in cells.groups(rows)]
    n = np.clip(min(map(len, groups)) // MIN_CELLS, 1, _VALIDATION_BATCHES)
    return [
        (make_batch(cells, np.concatenate(parts), aligned=aligned), list(map(len, parts)))
        for parts in zip(*(np.array_split(group, n) for group in groups), strict=True)
    ]
