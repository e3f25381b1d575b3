"""How often the tests call something where nothing happened."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import pandas as pd
from anndata import AnnData

from scident._arguments import require_rate
from scident._effects import Engine, listed, shuffles
from scident._gene_names import named_genes
from scident._keys import CONTROL_GUIDE, SHUFFLED
from scident._selection import Cells
from scident._stats._fdr import qvalues, simes
from scident._stats._hypothesis import Alternative, Hypothesis

from ._hits import guide_names
from ._inputs import DesignOrModel, engine_of

_LEVEL = 0.05
_GENE_COLUMNS = ["n_genes_tested", "n_genes_called", "share_under_0.05"]
_COLUMNS = ["kind", "n_cells", "effect", "pvalue", *_GENE_COLUMNS, "excluded"]


def self_check(
    adata: AnnData,
    model: DesignOrModel,
    *,
    gene_list: str | Iterable[str] | None = None,
    alternative: Alternative = "two-sided",
    fdr: float = 0.05,
    indices: Cells = None,
) -> pd.DataFrame:
    """Run the hit test and the gene test where nothing happened, to see how often they call in error.

    The labels are shuffled four times, and each time analysed from the counts on, size factors included.
    Cells are shuffled within their strata. With replicates, half of the samples swap their labels instead, so
    that a real effect cancels. A large screen is checked on a sample of its targets and cells.

    Each control guide is also tested against the others, which shows what a shuffle of cells cannot: whether
    guides differ more than the tests allow for.

    The arguments are those of :func:`genes`. With ``gene_list`` or ``alternative``, only those gene tests are
    checked, and a row's ``pvalue`` is their smallest q-value.

    Returns
    -------
    One row per shuffle and per control guide.

    ``kind``, ``n_cells``
        The kind is ``shuffled labels`` or ``control guide``.
    ``effect``, ``pvalue``
        Of the hit test. For a shuffle, they are the largest effect and the smallest q-value of its targets.
        About one p-value in 20 should be under 0.05.
    ``n_genes_tested``, ``n_genes_called``, ``share_under_0.05``
        Of the gene test. At an FDR of 5%, about one row in 20 should have any gene called, and at most 5%
        of the genes should have a p-value under 0.05.
    ``excluded``
        Whether the guide has an effect of its own, and so does not count as a control. At high MOI its
        cells still serve for comparison, like those of any other guide.
    """
    require_rate(fdr=fdr)
    hypothesis = Hypothesis(alternative=alternative)
    engine = engine_of(adata, model, indices)
    return checked(
        adata, engine, None if gene_list is None else named_genes(engine.var, gene_list), hypothesis, fdr
    )


def checked(
    adata: AnnData, engine: Engine, genes: np.ndarray | None, hypothesis: Hypothesis, fdr: float
) -> pd.DataFrame:
    """Return the table of :func:`self_check`, for the genes at these positions or for all."""

    def calls(score: np.ndarray, of_targets: np.ndarray, columns: np.ndarray, weights: np.ndarray) -> list:
        pvalues = hypothesis.of_scores(score)
        if genes is not None:
            pvalues, weights = pvalues[:, np.isin(columns, genes)], np.ones(1)
        if not pvalues.size:
            return [np.nan, 0, 0, np.nan]
        if genes is not None or not hypothesis.is_plain:
            of_targets = simes(pvalues / weights)
        called = listed(qvalues(pvalues / weights), pvalues, of_targets[:, None]) <= fdr
        return [float(simes(of_targets)), pvalues.shape[1], called.sum(), (pvalues < _LEVEL).mean()]

    rows = {}
    for k, (n_cells, tests, *features) in enumerate(shuffles(adata, engine)):
        found = calls(tests.score, tests.any_change, *features)
        rows[f"shuffle {k + 1}"] = [SHUFFLED, n_cells, tests.effect.max(), *found, False]
    guides = engine.control_guides
    for name, guide in zip(guide_names(engine.screen, guides.index), guides.itertuples(), strict=True):
        found = calls(guide.genes[None], np.array([guide.pvalue]), engine.columns, engine.weights)
        rows[name] = [CONTROL_GUIDE, guide.n_cells, guide.effect, *found, guide.excluded]
    return pd.DataFrame(list(rows.values()), list(rows), _COLUMNS).rename_axis("group")
