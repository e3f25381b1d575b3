"""Choosing the genes to model."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from anndata import AnnData

from scident._arguments import require_whole
from scident._counts import checked_counts
from scident._features import gene_mask
from scident._gene_names import gene_positions, require_unique_genes
from scident._keys import SELECTED
from scident._labels import as_list, complete_labels

from ._variance import standardised_variances


def select_genes(
    adata: AnnData,
    *,
    n_top_genes: int = 2000,
    layer: str | None = None,
    batch_key: str | None = None,
    keep: str | Sequence[str] = (),
    allow_fractional_counts: bool = False,
) -> None:
    """Choose the genes that the model will use: the most variable ones, by Seurat v3's method on raw counts.

    The genes are marked, and none is removed, so the tests and the size factors still see them all. If there
    are ``n_top_genes`` or fewer, all are marked. Guides and antibodies never are.

    Parameters
    ----------
    adata
        Cells by genes.
    n_top_genes
        How many variable genes to mark.
    layer
        The layer with raw counts; ``X`` if ``None``.
    batch_key
        Rank genes within each level of this ``obs`` column, so that lane effects do not count as variation.
    keep
        Genes to mark as well, such as the targets of a screen.
    allow_fractional_counts
        Accept corrected counts that are not whole numbers.

    Returns
    -------
    Nothing. Sets ``adata.var["scident_selected"]``.
    """
    require_whole(1, n_top_genes=n_top_genes)
    counts = checked_counts(adata, layer, allow_fractional=allow_fractional_counts)
    genes = gene_mask(adata)
    require_unique_genes(adata.var_names[genes])
    kept = gene_positions(adata.var_names, as_list(keep), "keep names genes that adata lacks")
    batch = None if batch_key is None else complete_labels(adata, "batch_key", batch_key)
    selected = genes.copy()
    if genes.sum() > n_top_genes:
        codes = np.zeros(adata.n_obs, int) if batch is None else batch.codes
        ranks = np.argsort(np.argsort(-standardised_variances(counts, codes, genes)[:, genes]))
        top = np.ma.masked_greater_equal(ranks.astype(float), n_top_genes)
        order = np.lexsort([-(ranks < n_top_genes).sum(axis=0), np.ma.median(top, axis=0).filled(np.inf)])
        selected[np.flatnonzero(genes)[order[n_top_genes:]]] = False
    selected[kept] = True
    adata.var = adata.var.assign(**{SELECTED: selected})
