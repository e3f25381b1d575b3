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
from ._cells import Cells, cell_positions, embedding
from ._counts import (
    checked_counts,
    checked_values,
    count_matrix,
    gene_positions,
    listed_genes,
    looks_like_counts,
    require_unique_genes,
    selected_genes,
)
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
from ._limits import require_within_limits
from ._rows import Matrix, by_row, on_disk, read_rows, row_blocks, row_slices

__all__ = [
    "Cells",
    "Labels",
    "Matrix",
    "as_list",
    "by_row",
    "cell_positions",
    "checked_counts",
    "checked_values",
    "clean_labels",
    "closest",
    "complete_labels",
    "control_labels",
    "count_matrix",
    "embedding",
    "gene_positions",
    "guide_codes",
    "label_text",
    "listed_genes",
    "listing",
    "looks_like_counts",
    "match_labels",
    "numeric_column",
    "obs_column",
    "on_disk",
    "read_rows",
    "require_at_least",
    "require_choice",
    "require_fraction",
    "require_positive",
    "require_unique_genes",
    "require_whole",
    "require_within_limits",
    "row_blocks",
    "row_slices",
    "selected_genes",
]
