"""The genes that lie near each target."""

from __future__ import annotations

import pandas as pd
from anndata import AnnData

from scident._features import gene_mask, gene_symbols
from scident._screen import CIS_DISTANCE, Aims, Design, Layout, cis_table


def cis_pairs(adata: AnnData, design: Design, *, distance: int = CIS_DISTANCE) -> pd.DataFrame:
    """List the genes near each target, which an enhancer or a promoter could regulate directly.

    The cells need :func:`scident.io.add_genome`. A target lies at the middle of its guides, at the place in
    its name or, failing both, at the start of the gene that it names. This is the rule of sceptre's
    ``construct_cis_pairs``. :func:`scident.tl.cis` tests these pairs.

    Parameters
    ----------
    adata, design
        The cells, and which column says what. The counts are not read.
    distance
        A gene is near if its transcription start is within so many bases.

    Returns
    -------
    A row for each ``perturbation`` and ``gene``, which serves as ``pairs`` of :func:`scident.tl.genes`.

    ``chromosome``, ``position``, ``distance``
        Where the target lies, and the gene's start less that.
    ``kind``
        ``own gene``, ``neighbour`` for another gene near a targeted gene, or ``element`` for a gene near a
        target that is no gene.
    """
    layout = Layout(adata, Design.of(design, {}))
    var = adata.var[gene_mask(adata)]
    table = cis_table(Aims(adata, layout, var), layout.targets, distance)
    return table.assign(gene=gene_symbols(var)[table["gene"]])
