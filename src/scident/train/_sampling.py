"""Which cells go into each step, from memory, from a device, or from a file through a shuffle buffer."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice

import numpy as np
import torch
from scipy import sparse

from scident._rows import on_disk
from scident._screen import CellTable
from scident.module import Batch
from scident.nn import MIN_CELLS

from ._batches import make_batch
from ._resident import Resident
from ._split import shard

# A buffer is filled with this many runs of the file, so that it mixes the labels of a sorted one.
_RUNS = 512
# Much of the cost of making a batch does not depend on its size.
_STEPS_AT_ONCE = 5

Pick = tuple[np.ndarray, np.ndarray]


class TrainingBatches:
    """An endless stream of ``(batch, cells of each group)``, handed out ``n_steps`` at a time.

    Each group is gone through in shuffled passes at its own pace, so every cell of the larger group is
    used, and no batch is short or holds a cell twice. A group on disk that fits in a buffer gives the very
    batches that it would from memory. ``aligned`` is as in :func:`make_batch`.
    """

    def __init__(
        self,
        cells: CellTable,
        rows: np.ndarray,
        batch_size: int,
        n_steps: int,
        rng: np.random.Generator,
        n_shards: int = 1,
        aligned: np.ndarray | None = None,
    ):
        self.cells = cells
        self._aligned = np.zeros((len(cells.size), 2), int) if aligned is None else aligned
        self.n_steps = n_steps
        self._batch_size = batch_size
        self._rng = rng
        self._buffers: dict[int, tuple[np.ndarray, sparse.csr_matrix]] = {}
        self._n_shards = n_shards
        self._groups = cells.groups(rows)
        if min(map(len, self._groups)) < MIN_CELLS * n_shards:
            raise ValueError(
                f"A group has {min(map(len, self._groups))} training cells, and each of the {n_shards} "
                f"processes needs {MIN_CELLS}. Use fewer devices."
            )
        self.steps_per_pass = -(-max(map(len, self._groups)) // (batch_size * n_shards))

    def start(self, device: torch.device, step: int = 0, rank: int = 0) -> None:
        """Take this rank's shard, and go to a step. Nothing is read for the steps before it."""
        cells = self.cells
        rng = self._rng.spawn(rank)[-1] if rank else self._rng
        room = len(cells.size)
        if on_disk(cells.matrix):
            room = max(2 * cells.capacity // len(self._groups), 2 * self._batch_size)
        ordered = [np.sort(rows) if len(rows) > room * self._n_shards else rows for rows in self._groups]
        # Each process also takes its share of the controls that are not aligned.
        strata = np.where(self._aligned[:, 0] >= 0, cells.labels, -1)
        groups = [shard(rows, strata, rank, self._n_shards) for rows in ordered]
        self._resident = Resident.if_it_fits(cells, np.concatenate(groups), self._aligned, device)
        if self._resident is not None:
            room = len(cells.size)
        # A small group is spread thinly over the file. It is read no more often than the largest.
        streams = [
            _picks(rows, min(self._batch_size, len(rows)), room, max(map(len, groups)) // len(rows), rng)
            for rows in groups
        ]
        self._steps = islice(zip(*streams, strict=True), step, None)

    def close(self) -> None:
        """Let go of the cells that were read. Lightning keeps this object for some time yet."""
        self._buffers = {}
        self._resident = None

    def __len__(self) -> int:
        return self.n_steps

    def __iter__(self) -> Iterator[tuple[Batch, list[int]]]:
        for done in range(0, self.n_steps, _STEPS_AT_ONCE):
            steps = list(islice(self._steps, min(_STEPS_AT_ONCE, self.n_steps - done)))
            together = self._read(steps)
            start = 0
            for picks in steps:
                sizes = [len(chosen) for _, chosen in picks]
                yield together.run(start, start + sum(sizes)), sizes
                start += sum(sizes)

    def _read(self, steps: list[tuple[Pick, ...]]) -> Batch:
        rows = np.concatenate([pool[chosen] for picks in steps for pool, chosen in picks])
        if self._resident is not None:
            return self._resident.batch(rows)
        matrix = None
        if on_disk(self.cells.matrix):
            parts = [
                self._buffer(g, pool)[chosen] for picks in steps for g, (pool, chosen) in enumerate(picks)
            ]
            matrix = sparse.vstack(parts, "csr")
        return make_batch(self.cells, rows, matrix, self._aligned)

    def _buffer(self, group: int, pool: np.ndarray) -> sparse.csr_matrix:
        if group not in self._buffers or self._buffers[group][0] is not pool:
            self._buffers.pop(group, None)  # the old one goes before the new one is read
            self._buffers[group] = pool, self.cells.counts(pool)
        return self._buffers[group][1]


def _picks(rows: np.ndarray, size: int, room: int, repeats: int, rng: np.random.Generator) -> Iterator[Pick]:
    """Yield the rows of a buffer, and a batch's positions among them."""
    n_pools = -(-len(rows) // room)
    while True:
        pools = [rows]
        if n_pools > 1:
            # Each pool takes one run from every stretch of the file, and the runs move from pass to pass.
            runs = np.array_split(np.roll(rows, rng.integers(len(rows))), n_pools * min(_RUNS, room))
            dealt = rng.permuted(np.arange(len(runs)).reshape(-1, n_pools), axis=1)
            pools = [np.sort(np.concatenate([runs[k] for k in column])) for column in dealt.T]
        for pool in pools:
            for _ in range(repeats):
                # The last batch of a pass is filled up from its start.
                for chosen in np.resize(
                    rng.permutation(len(pool)), (-(-len(pool) // size), min(size, len(pool)))
                ):
                    yield pool, chosen
