"""The largest screen that scident takes on."""

from __future__ import annotations

_MAX_CELLS = 10_000_000
_MAX_GENES = 100_000
_MAX_TARGETS = 25_000
# The frame and the tests hold several dense tables of targets by genes.
_MAX_TABLE = 100_000_000


def room_for_genes(n_targets: int) -> int:
    """Return how many genes can be tested in so many targets."""
    return min(_MAX_GENES, _MAX_TABLE // max(n_targets, 1))


def require_within_limits(n_cells: int, n_genes: int, n_targets: int) -> None:
    """Refuse a screen that would run out of memory after a long wait."""
    fewer_genes = "Model fewer genes, with scident.pp.select_genes or --n-top-genes."
    for size, limit, what, fix in [
        (n_cells, _MAX_CELLS, "cells", "Fit a part, and map the rest onto it with load_query_data."),
        (n_genes, _MAX_GENES, "genes to model", fewer_genes),
        (n_targets, _MAX_TARGETS, "perturbations", "Name the column of targets, not of guides or cells."),
        (n_targets * n_genes, _MAX_TABLE, "pairs of a perturbation and a gene", fewer_genes),
    ]:
        if size > limit:
            raise ValueError(f"The screen has {size:,} {what}, and the limit is {limit:,}. {fix}")
