"""Each target's effect among the guides that worked."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd
from anndata import AnnData

from scident._arguments import require_rate
from scident._effects import Effects, Engine, Listing, Replaced, listed, working
from scident._selection import Cells
from scident._stats._hypothesis import Alternative, Hypothesis

from ._guides import Modality, read_modality
from ._inputs import DesignOrModel, engine_of, given_design

_LEVEL = 0.05
_KEYS = ["perturbation", "gene"]
_PLAIN = ["log2_fold_change", "qvalue"]
_WORKING = ["log2_fold_change_working", "standard_error_working", "pvalue_working", "qvalue_working"]
_PER_UNIT = ["log2_fold_change_per_knock_down", "standard_error_per_knock_down"]
# A ratio is given only if its denominator is known to this share of itself.
_CLEAR = 0.25


@dataclass(frozen=True, repr=False)
class WorkingGuides:
    """The effects among working guides, beside the plain ones. Print it for the counts.

    Attributes
    ----------
    targets
        By target: ``n_cells``, of which ``n_cells_working`` were kept; the guides that were mostly
        ``left_out``; the ``effect`` of :func:`hits` and ``effect_working``; and ``n_genes`` and
        ``n_genes_working``, the genes that changed. ``knock_down`` is the share of the own gene's RNA that
        the kept cells lack, if that is clear and the modality is interference.
    genes
        A row for each ``perturbation`` with a p-value up to 0.05 and each ``gene``, the most significant
        first. Other targets have no gene to list.

        ``log2_fold_change``, ``qvalue``
            As in :func:`genes`, in all of the target's cells.
        ``log2_fold_change_working``, ``standard_error_working``, ``pvalue_working``, ``qvalue_working``
            The same in the cells that were kept. They stand for the whole screen, so the FDR is over it.
        ``log2_fold_change_per_knock_down``, ``standard_error_per_knock_down``
            That change over ``knock_down``: what a full knock-down would do, if effects are in proportion.
    """

    targets: pd.DataFrame
    genes: pd.DataFrame

    def __repr__(self) -> str:
        return f"WorkingGuides (guides left out for {self.targets['left_out'].count():,} targets)"


def working_guides(
    adata: AnnData,
    model: DesignOrModel,
    *,
    modality: Modality | None = None,
    min_effect: float = 0,
    alternative: Alternative = "two-sided",
    fdr: float = 0.05,
    only_changed: bool = False,
    indices: Cells = None,
) -> WorkingGuides:
    """Test each target without its failed guides, whose cells only dilute its effect.

    A guide is left out if it has under half the effect of the target's stronger guides. That is judged by the
    own gene, or by the response if the own gene does not show it, as in a knock-out. In the second case two
    guides must show it. No cell has a say in whether it is kept, so the p-values hold.

    Parameters
    ----------
    adata, model, min_effect, alternative, fdr, indices
        As in :func:`genes` and :func:`hits`.
    modality
        As in :func:`guides`.
    only_changed
        Give only the rows of genes that are significant in either way.
    """
    given_design(model).require_counts("tl.working_guides")
    require_rate(fdr=fdr)
    hypothesis = Hypothesis(min_effect, alternative)
    engine = engine_of(adata, model, indices)
    modality = read_modality(engine, modality, fdr)[0]
    part, kept = working(engine, by_own_gene=modality != "knockout")
    chosen = Replaced(engine, part) if part.tested.any() else engine
    guides = engine.screen.guides[kept < 0.5]
    targets = engine.table[["n_cells"]].assign(
        n_cells_working=part.table["n_cells"].where(part.tested, engine.table["n_cells"]),
        left_out=guides.groupby("perturbation")["guide"].agg(" ".join).astype(object),
        effect=engine.hits["effect"],
        effect_working=chosen.hits["effect"],
        knock_down=np.nan,
        n_genes=0,
        n_genes_working=0,
    )
    listings: dict[Effects, Listing] = {x: Listing([(x, x.measured)], hypothesis) for x in {engine, chosen}}
    tables = []
    for name in engine.hits.index[engine.hits["pvalue"] <= max(fdr, _LEVEL)]:
        rows, knock_down = _rows(engine, chosen, listings, name, modality == "interference")
        is_changed = rows[["qvalue", "qvalue_working"]] <= fdr
        targets.loc[name, ["knock_down", "n_genes", "n_genes_working"]] = [knock_down, *is_changed.sum()]
        tables.append(rows[is_changed.any(axis=1)] if only_changed else rows)
    genes = pd.concat(tables or [pd.DataFrame(columns=[*_KEYS, *_PLAIN, *_WORKING, *_PER_UNIT], dtype=float)])
    return WorkingGuides(
        targets[engine.tested], genes.astype(dict.fromkeys(_KEYS, "category")).reset_index(drop=True)
    )


def _rows(
    engine: Engine, chosen: Effects, listings: dict[Effects, Listing], name: str, is_interference: bool
) -> tuple[pd.DataFrame, float]:
    """Return one target's genes, and its knock-down."""
    row = engine.rows[name]
    every = np.arange(len(engine.columns))
    plain, own = listings[engine].tests(engine, row), listings[chosen].tests(chosen, row)
    qvalue = listed(listings[chosen].qvalues(chosen, own, every), own.pvalue, plain.any_change)
    change, error = own.change / np.log(2), np.sqrt(own.variance) / np.log(2)
    knock_down = margin = np.nan
    if is_interference and len(gene := engine.targets[row].own_genes) == 1:
        left = np.exp(own.change[gene[0]])
        margin = left * np.sqrt(own.variance[gene[0]])
        knock_down = 1 - left if margin < _CLEAR * (1 - left) else np.nan
    is_other = np.where(np.isin(every, engine.targets[row].own_genes), np.nan, 1)
    per_unit = np.array([change, np.hypot(error, change * margin / knock_down)]) * is_other / knock_down
    values = [
        plain.change / np.log(2),
        listings[engine].qvalues(engine, plain, every),
        change,
        error,
        own.pvalue,
        qvalue,
    ]
    columns = dict(zip([*_PLAIN, *_WORKING, *_PER_UNIT], [*values, *per_unit], strict=True))
    table = pd.DataFrame({"perturbation": name, "gene": engine.names[engine.columns], **columns})
    return table.sort_values("pvalue_working", kind="stable"), knock_down
