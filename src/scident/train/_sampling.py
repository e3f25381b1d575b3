"""Which cells are held out, and which go into each step."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from scident.module import Batch
from scident.stats import MIN_CELLS

from ._cells import CellTable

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


class TrainingBatches:
    """An endless stream of ``(batch, cells of each group)``, handed out ``n_steps`` at a time.

    Each group is gone through in shuffled passes at its own pace, so every cell of the larger group is
    used, and no batch is short or holds a cell twice.
    """

    def __init__(
        self, cells: CellTable, rows: np.ndarray, batch_size: int, n_steps: int, rng: np.random.Generator
    ):
        groups = cells.groups(rows)
        self.cells, self.n_steps = cells, n_steps
        self.steps_per_pass = -(-max(map(len, groups)) // batch_size)
        self._streams = [_passes(group, min(batch_size, len(group)), rng) for group in groups]

    def __len__(self) -> int:
        return self.n_steps

    def __iter__(self) -> Iterator[tuple[Batch, list[int]]]:
        for _ in range(self.n_steps):
            yield _joined(self.cells, list(map(next, self._streams)))


def _joined(cells: CellTable, groups: Sequence[np.ndarray]) -> tuple[Batch, list[int]]:
    return cells.batch(np.concatenate(groups)), list(map(len, groups))


def _passes(rows: np.ndarray, size: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
    while True:
        order = rng.permutation(rows)
        # The last batch of a pass is filled up from its start.
        yield from np.resize(order, (-(-len(rows) // size), size))


def validation_batches(
    cells: CellTable, rows: np.ndarray, rng: np.random.Generator
) -> list[tuple[Batch, list[int]]]:
    """Cut up to 512 cells of each group into disjoint batches, whose spread gives standard errors."""
    groups = [rng.permutation(group)[:_MONITORED_CELLS] for group in cells.groups(rows)]
    n = np.clip(min(map(len, groups)) // MIN_CELLS, 1, _VALIDATION_BATCHES)
    return [_joined(cells, parts) for parts in zip(*(np.array_split(g, n) for g in groups), strict=True)]
