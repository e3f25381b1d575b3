"""Input checks that every entry point shares."""

from ._arguments import (
    closest,
    listing,
    require_at_least,
    require_choice,
    require_fraction,
    require_positive,
    require_whole,
)
from ._cells import Cells, cell_positions
from ._counts import checked_counts, count_matrix, gene_positions, listed_genes, require_unique_genes
from ._labels import (
    Labels,
    as_list,
    clean_labels,
    complete_labels,
    control_labels,
    guide_codes,
    label_text,
    match_labels,
    numeric_column,
    obs_column,
)
from ._rows import Matrix, by_row, read_rows, row_blocks

__all__ = [
    "Cells",
    "Labels",
    "Matrix",
    "as_list",
    "by_row",
    "cell_positions",
    "checked_counts",
    "clean_labels",
    "closest",
    "complete_labels",
    "control_labels",
    "count_matrix",
    "gene_positions",
    "guide_codes",
    "label_text",
    "listed_genes",
    "listing",
    "match_labels",
    "numeric_column",
    "obs_column",
    "read_rows",
    "require_at_least",
    "require_choice",
    "require_fraction",
    "require_positive",
    "require_unique_genes",
    "require_whole",
    "row_blocks",
]
