"""Whether each donor, animal or well shows what they show together."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from anndata import AnnData

from scident._arguments import require_rate
from scident._effects import Engine, Signatures
from scident._gene_names import named_genes
from scident._keys import HIT
from scident._selection import Cells
from scident._stats._hypothesis import Hypothesis
from scident.io._gene_sets import GeneSets

from ._feature_rows import chosen
from ._grouped_table import GroupedTable, feature_rows, with_agreement
from ._groups import Groups
from ._hit_rows import hit_rows, hits_by_group
from ._inputs import DesignOrModel, engine_of, given_design
from ._question import Question
from ._signatures import as_signatures, matched_sets

_AGREEMENT = ["n_agree", "n_replicates", "spread"]
_OF_HITS = ["effect", "effect_low", "effect_high", "agreement", "n_cells", *_AGREEMENT]
_OF_GENES = ["gene", "gene_id", "log2_fold_change", "standard_error", "mean", "mean_control"]
_OVERALL = ["overall_log2_fold_change", "overall_standard_error"]


@dataclass(frozen=True, repr=False)
class Replicates:
    """Each finding in each ``replicate``. A replicate with under 10 cells of a target has no row for it.

    Both tables have the ``qvalue`` of all replicates together; ``n_replicates``, of which ``n_agree`` moved
    the same way; and ``spread``, the standard deviation of their effects.

    Attributes
    ----------
    hits
        For each hit: ``effect``, ``effect_low``, ``effect_high`` and ``n_cells``, as in :func:`hits`.
        ``agreement`` is how much of the other replicates' response this one has: 1 is as much, and 0 is none.
    genes
        For each ``gene``, or ``signature``, that a target changed: ``log2_fold_change`` and its
        ``standard_error``, with ``overall_log2_fold_change`` and ``overall_standard_error`` for all
        replicates. ``mean`` and ``mean_control`` are a gene's counts in a cell of median depth.
    """

    hits: pd.DataFrame
    genes: pd.DataFrame

    def __repr__(self) -> str:
        hits = self.hits.drop_duplicates([key for key in ("perturbation", "group") if key in self.hits])
        n_whole = (hits["n_agree"] == hits["n_replicates"]).sum()
        return f"Replicates (all agree on {n_whole:,} of {len(hits):,} hits)"


def replicates(
    adata: AnnData,
    model: DesignOrModel,
    *,
    gene_list: str | Sequence[str] | None = None,
    gene_sets: GeneSets | None = None,
    groupby: str | None = None,
    fdr: float = 0.05,
    indices: Cells = None,
) -> Replicates:
    """Give each hit's effect, and each changed gene's, in every donor, animal or well, and count who agrees.

    A replicate that has its own controls is compared with those. Otherwise it is compared with the replicates
    of the controls, and its interval allows for how much those differ.

    Parameters
    ----------
    adata, model, groupby, fdr, indices
        As in :func:`hits`. The design needs replicates.
    gene_list
        Give these genes for every target, whether or not they changed.
    gene_sets
        Give the :func:`signatures` that changed, in place of genes.
    """
    given_design(model).require_counts("tl.replicates")
    require_rate(fdr=fdr)
    if gene_list is not None and gene_sets is not None:
        raise ValueError("gene_list and gene_sets both choose the rows. Pass one of them.")
    engine = engine_of(adata, model, indices)
    if engine.screen.replicates is None:
        raise ValueError(
            "The design has no replicates. Name the column of donors, animals or wells as replicate_key."
        )
    listed = None if gene_list is None else named_genes(engine.var, gene_list)
    engine = engine.with_genes(listed)
    sets = matched_sets(engine, gene_sets)
    if groupby is None:
        return by_replicate(adata, engine, Hypothesis(), fdr, listed, sets)
    groups = Groups(adata, engine, groupby)
    if groups.are_replicates:
        raise ValueError(f"groupby={groupby!r} holds the replicates themselves. Leave it out.")
    return groups.each(lambda part, rate: by_replicate(adata, part, Hypothesis(), rate, listed, sets), fdr)


def by_replicate(
    adata: AnnData,
    engine: Engine,
    hypothesis: Hypothesis,
    fdr: float,
    listed: np.ndarray | None = None,
    sets: Signatures | None = None,
    found: pd.DataFrame | None = None,
) -> Replicates:
    """Return the tables of :func:`replicates`. ``found`` is the table of genes, if it is made already."""
    hits = hit_rows(Question(adata, engine), hypothesis, fdr)
    hits = hits[hits["status"] == HIT]
    if found is None:
        found = feature_rows(Question(adata, engine).in_sets(sets), hypothesis, chosen(listed))
    found = found[found["qvalue"] <= (fdr if listed is None else 1)].astype(
        {"perturbation": object, "gene": object}
    )
    key = str(engine.screen.plan.replicate_key)
    wanted = hits.index.union(found["perturbation"].unique(), sort=False)
    question = Question(adata, engine, groupby=key, wanted=wanted)

    of_hits = hits_by_group(question, Hypothesis(), fdr)[_OF_HITS].dropna(subset="effect").reset_index()
    of_hits = hits["qvalue"].reset_index().merge(of_hits)
    question = question.in_sets(sets)
    pairs = pd.Index(found["perturbation"]), question.whole.names.get_indexer(found["gene"])
    rows = with_agreement(GroupedTable(question, Hypothesis(), chosen(pairs=pairs)).plain(), question)
    rows = rows.filter(["perturbation", "group", *_OF_GENES, *_OVERALL, *_AGREEMENT])
    of_genes = found[["perturbation", "gene", "qvalue"]].merge(
        rows.astype({"perturbation": object, "gene": object})
    )
    tables = (
        x.assign(qvalue=x.pop("qvalue")).rename(columns={"group": "replicate"}) for x in (of_hits, of_genes)
    )
    return Replicates(next(tables), as_signatures(next(tables), question))
