"""Which targets change the genes of other targets."""

from __future__ import annotations

import numpy as np
import pandas as pd
from anndata import AnnData

from scident._arguments import require_rate
from scident._effects import Engine, listed
from scident._selection import Cells
from scident._stats._fdr import adjustment
from scident._stats._hypothesis import Hypothesis

from ._feature_rows import pair_rows
from ._guides import Modality, read_modality
from ._inputs import DesignOrModel, engine_of, given_design

_SHOWN = ["log2_fold_change", "standard_error", "pvalue"]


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
    hypothesis = Hypothesis(min_effect)
    row, column, n_tests = _candidates(engine, hypothesis, fdr)
    names = pd.Series(engine.table.index[engine.tested][row], dtype=object)
    table = pair_rows(engine, names, engine.columns[column], hypothesis)[_SHOWN]
    pvalue = table["pvalue"].to_numpy()
    qvalue = listed(
        adjustment(pvalue.copy(), n_tests)(pvalue), pvalue, engine.hits["pvalue"][names].to_numpy()
    )
    table = pd.DataFrame({"gene": engine.names[engine.columns[column]], "perturbation": names}).join(table)
    table = table.assign(qvalue=qvalue)[qvalue <= fdr].sort_values("pvalue", kind="stable", ignore_index=True)
    target, gene = own.nonzero()
    regulators = dict(zip(engine.table.index[target], engine.names[gene], strict=True))
    follows = (table["log2_fold_change"] > 0) == (read_modality(engine, modality, fdr)[0] == "activation")
    table.insert(0, "regulator", [regulators.get(name, name) for name in table["perturbation"]])
    table.insert(3, "regulation", np.where(follows, "activates", "represses").astype(object))
    return table


def _candidates(engine: Engine, hypothesis: Hypothesis, fdr: float) -> tuple[np.ndarray, np.ndarray, int]:
    """Return the tested targets and genes of the edges with a p-value up to ``fdr``, and how many exist."""
    is_single = (engine.screen.aims.carried(engine.table.index).getnnz(axis=1) == 1)[engine.tested]
    is_targeted = np.isin(engine.columns, engine.screen.own_genes.indices)
    local = engine.local_genes[engine.tested][:, engine.columns]
    found = [np.zeros((2, 0), int)]
    n_tests = 0
    for run, tests in engine.genes.in_runs() if engine.tested.any() else ():
        wanted = np.outer(is_single[run], is_targeted) & (local[run].toarray() == 0)
        row, column = np.nonzero(wanted & (tests.under(hypothesis, engine.weights).pvalue <= fdr))
        found.append(np.array([run.start + row, column]))
        n_tests += wanted.sum()
    row, column = np.hstack(found)
    return row, column, n_tests
