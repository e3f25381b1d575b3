"""The largest screen that scident takes on."""

from __future__ import annotations

_MAX_CELLS = 10_000_000
_MAX_GENES = 100_000
_MAX_TARGETS = 25_000
# The frame and the tests hold several dense tables of targets by genes.
_MAX_TABLE = 100_000_000


def require_within_limits(n_cells: int, n_genes: int, n_targets: int, *, tested: bool = False) -> None:
    """Refuse a screen that would run out of memory after a long wait. Genes are modelled or ``tested``."""
    fewer_genes = "Model fewer genes, with scident.pp.select_genes or --n-top-genes."
    if tested:
        fewer_genes = "Drop the rarest genes, or test the targets in parts, each with all the controls."
    for size, limit, what, fix in [
        (n_cells, _MAX_CELLS, "cells", "Fit a part, and map the rest onto it with load_query_data."),
        (n_genes, _MAX_GENES, "genes to test" if tested else "genes to model", fewer_genes),
        (n_targets, _MAX_TARGETS, "perturbations", "Name the column of targets, not of guides or cells."),
        (n_targets * n_genes, _MAX_TABLE, "pairs of a perturbation and a gene", fewer_genes),
    ]:
        if size > limit:
            raise ValueError(f"The screen has {size:,} {what}, and the limit is {limit:,}. {fix}")
