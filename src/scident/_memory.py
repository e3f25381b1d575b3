"""The memory that a run needs once its counts are read, so that it is refused before it would be killed."""

from __future__ import annotations

from scident._effects import Engine, region_entries
from scident._screen import SAMPLED_CELLS, Need
from scident._steps import MAX_GENE_ROWS
from scident._workers import n_threads
from scident.report._packing import MAX_ROWS

# Bytes at the peak, as measured on Linux by benchmarks/memory.py. They include what the allocator keeps.
_PER_THREAD = 55e6
_PER_CELL = 1250
# The null model, the whitenings and the frame hold samples of the cells, dense or as stored counts.
_PER_GENE = 50e3
_PER_SAMPLED_COUNT = 25
# A row of the table of genes, also as it is packed for the page. Each group has its tests and a
# null model too, even if its rows are written in blocks.
_PER_ROW = 220
_PER_PACKED_ROW = 330
_PER_ROW_BY_GROUP = 190
_PER_TEST_BY_GROUP = 75
_PER_GENE_BY_GROUP = 8e3
# torch and the model, and each count that the search for a region holds.
_MODEL = 500e6
_PER_REGION_ENTRY = 17


def require_memory(engine: Engine, n_rows: int, n_groups: int, train: bool) -> None:
    """Refuse a run that would not fit, given the rows of its table of genes."""
    n_held, n_held_by_group = (n * (n <= MAX_GENE_ROWS) for n in (n_rows, n_rows * n_groups))
    screen = engine.screen
    n_cells = len(screen.rows)
    n_genes = len(engine.columns)
    parts = [
        _PER_THREAD * n_threads(),
        _PER_CELL * n_cells,
        _PER_GENE * n_genes,
        _PER_SAMPLED_COUNT * screen.detected.sum() * min(n_cells, SAMPLED_CELLS),
        _PER_ROW * n_held,
        _PER_ROW_BY_GROUP * n_held_by_group,
        (_PER_TEST_BY_GROUP * n_rows + _PER_GENE_BY_GROUP * n_genes) * n_groups,
        _PER_PACKED_ROW * max(n * (n <= MAX_ROWS) for n in (n_held, n_held_by_group)),
    ]
    fixes = ["test only listed pairs", *["leave out groupby"] * bool(n_groups), *["train no model"] * train]
    if train:
        parts.append(_MODEL + _PER_REGION_ENTRY * sum(sorted(region_entries(engine))[-n_threads() :]))
    Need(sum(parts)).require("The run", ", or ".join(fixes))
