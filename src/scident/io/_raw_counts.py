"""Finding the counts in cells whose X was normalised."""

from __future__ import annotations

from anndata import AnnData

from scident._counts import looks_like_counts
from scident._rows import Matrix, row_slices

from ._storable import unused_name

# Of several layers of whole numbers, one with such a name is the counts. Others may be spliced or corrected.
_COUNT_LAYERS = ("counts", "count", "raw_counts", "counts_rna", "raw", "umi", "umis", "umi_counts")


def with_counts_in_x(adata: AnnData, notes: list[str]) -> AnnData:
    """Return the cells with their counts in ``X``, or unchanged if it is not clear where those are."""
    layers = [name for name in adata.layers if name is not None]  # newer anndata lists X as the layer None
    if not (layers or adata.raw) or _holds_counts(adata.X):
        return adata
    layers = [name for name in layers if _holds_counts(adata.layers[name])]
    named = [name for name in layers if name.casefold() in _COUNT_LAYERS]
    if not named and adata.raw is not None and _holds_counts(adata.raw.X):
        notes.append("X does not hold counts, so they were taken from raw.")
        var = adata.raw.var
        if "_index" in var:  # Seurat numbers the rows, and puts the genes here
            var = var.set_index(var["_index"].astype(str).rename(None)).drop(columns="_index")
        return AnnData(
            adata.raw.X, adata.obs, var, uns=adata.uns, obsm=dict(adata.obsm), obsp=dict(adata.obsp)
        )
    if len(chosen := named or layers) == 1:
        notes.append(f"X does not hold counts, so they were taken from the layer {chosen[0]!r}.")
        move_to_x(adata, chosen[0])
    return adata


def move_to_x(adata: AnnData, layer: str) -> None:
    """Make a layer ``X``. The earlier ``X`` becomes the layer ``X_in_data``."""
    earlier = adata.X
    adata.X = None  # anndata would write the layer into a dense X
    adata.X = adata.layers.pop(layer)
    if earlier is not None:
        adata.layers[unused_name("X_in_data", adata.layers)] = earlier


def _holds_counts(matrix: Matrix | None) -> bool:
    """Judge by the first cells. The analysis checks every value later."""
    if matrix is None or not all(matrix.shape):
        return False
    return looks_like_counts(matrix[next(row_slices(matrix.shape))])
