"""How often the tests call something where nothing happened."""

from __future__ import annotations

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import stats

from scident._arguments import require_rate
from scident._keys import CONTROL_GUIDE
from scident._selection import Cells

from ._hits import guide_names
from ._inputs import DesignOrModel, engine_of

_LEVEL = 0.05
_COLUMNS = [
    "kind",
    "n_cells",
    "effect",
    "pvalue",
    "n_genes_tested",
    "n_genes_called",
    "share_under_0.05",
    "excluded",
]


def self_check(
    adata: AnnData, model: DesignOrModel, *, fdr: float = 0.05, indices: Cells = None
) -> pd.DataFrame:
    """Put groups of controls through the hit test and the gene test, to see how often those call in error.

    The groups are the control guides. With under three of them, the controls are split: into halves of their
    replicates if the design is not paired, and otherwise into random sets of cells, of a target's size.
    Random cells check the mathematics, but cannot show a difference between guides or samples. The arguments
    are those of :func:`hits`.

    Returns
    -------
    One row per group, and none if there are too few controls to split.

    ``kind``, ``n_cells``
        The kind is ``control guide`` or ``split controls``.
    ``effect``, ``pvalue``
        Of the hit test. About one p-value in 20 should be under 0.05.
    ``n_genes_tested``, ``n_genes_called``, ``share_under_0.05``
        Of the gene test. At an FDR of 5%, about one group in 20 should have any gene called, and at most 5%
        of the genes should have a p-value under 0.05.
    ``excluded``
        Whether the guide has an effect of its own, and so does not count as a control. At high MOI its
        cells still serve for comparison, like those of any other guide.
    """
    require_rate(fdr=fdr)
    engine = engine_of(adata, model, indices)
    groups = engine.null_groups
    if not len(groups.table):
        return pd.DataFrame(columns=_COLUMNS).rename_axis("group")
    hits, genes = engine.null_tests
    table = groups.table.join(hits).assign(
        n_genes_tested=genes.pvalue.shape[1],
        n_genes_called=(stats.false_discovery_control(genes.pvalue, axis=1) <= fdr).sum(axis=1),
        excluded=engine.excluded(groups),
        **{"share_under_0.05": (genes.pvalue < _LEVEL).mean(axis=1)},
    )
    names = [f"split {number}" for number in np.arange(len(table)) + 1]
    if (table["kind"] == CONTROL_GUIDE).all():
        names = guide_names(engine.screen, table.index)
    return table[_COLUMNS].set_axis(pd.Index(names, name="group"))
