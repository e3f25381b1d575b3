"""Which targets change the genes of other targets."""

from __future__ import annotations

import numpy as np
import pandas as pd
from anndata import AnnData

from scident._arguments import require_rate
from scident._selection import Cells
from scident._stats._hypothesis import Hypothesis

from ._gene_table import GeneTable
from ._guides import Modality, read_modality
from ._inputs import DesignOrModel, engine_of, given_design

_SHOWN = ["perturbation", "gene", "log2_fold_change", "standard_error", "pvalue", "qvalue"]


def network(
    adata: AnnData,
    model: DesignOrModel,
    *,
    modality: Modality | None = None,
    min_effect: float = 0,
    fdr: float = 0.05,
    indices: Cells = None,
) -> pd.DataFrame:
    """List who regulates whom among the targeted genes: each target's effects on the other targets' genes.

    An edge is a *total* effect. It may pass through other genes, so it does not show direct regulation.
    :func:`scident.io.write_graph` saves the edges for Cytoscape and networkx.

    Parameters
    ----------
    adata, model, min_effect, fdr, indices
        As in :func:`genes` and :func:`hits`.
    modality
        As in :func:`guides`. It says whether a fall means that the regulator activates the gene.

    Returns
    -------
    A row for each significant edge, the most significant first. Pairs of targets have none. Nor have the
    genes that a target changes by where they lie: its neighbours, and those of a lost chromosome.

    ``regulator``, ``gene``, ``perturbation``
        The edge runs from the first to the second. The regulator is the gene that the target aims at or, if
        that is not measured, the target's own name.
    ``regulation``
        ``activates`` if the gene follows the regulator, as when it falls in a knock-down, else ``represses``.
    ``log2_fold_change``, ``standard_error``, ``pvalue``, ``qvalue``
        As in :func:`genes`. The q-value is over all possible edges, and never under the target's p-value.
    """
    given_design(model).require_counts("tl.network")
    require_rate(fdr=fdr)
    engine = engine_of(adata, model, indices)
    own = engine.screen.own_genes
    is_single = engine.screen.aims.carried(engine.table.index).getnnz(axis=1) == 1
    wanted = np.outer(is_single & engine.tested, np.isin(engine.columns, own.indices))
    wanted[engine.local_genes[:, engine.columns].nonzero()] = False
    edges = [pd.DataFrame(columns=_SHOWN).astype(dict.fromkeys(_SHOWN[2:], float))]
    for rows in GeneTable(engine, wanted, Hypothesis(min_effect)).blocks():
        rows = rows[_SHOWN].astype(dict.fromkeys(_SHOWN[:2], object))
        rows["qvalue"] = np.maximum(rows["qvalue"], engine.hits["pvalue"][rows["perturbation"]].to_numpy())
        edges.append(rows[rows["qvalue"] <= fdr])
    table = pd.concat(edges).sort_values("pvalue", kind="stable", ignore_index=True)
    target, gene = own.nonzero()
    regulators = dict(zip(engine.table.index[target], engine.names[gene], strict=True))
    follows = (table["log2_fold_change"] > 0) == (read_modality(engine, modality, fdr)[0] == "activation")
    table.insert(0, "regulator", [regulators.get(name, name) for name in table["perturbation"]])
    table.insert(2, "perturbation", table.pop("perturbation"))
    table.insert(3, "regulation", np.where(follows, "activates", "represses").astype(object))
    return table
