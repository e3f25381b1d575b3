"""Which genes each perturbation moved."""

from __future__ import annotations

import os
from collections.abc import Hashable, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from anndata import AnnData

from scident._effects import Engine
from scident._files import new_file
from scident._gene_names import listed_pairs, named_genes
from scident._screen import Contrasts, Need
from scident._selection import Cells
from scident._stats._hypothesis import Alternative, Hypothesis

from ._feature_rows import Choice, chosen
from ._gene_table import GeneTable
from ._grouped_table import GroupedTable, feature_rows
from ._inputs import DesignOrModel, engine_of, given_design
from ._question import Question
from ._scanpy_slot import write_scanpy_slot

KEPT_FDR = 0.1
_BYTES_PER_ROW = 135


def genes(
    adata: AnnData,
    model: DesignOrModel,
    *,
    reference: Hashable | None = None,
    contrasts: Contrasts | None = None,
    groupby: str | None = None,
    reference_group: Hashable | None = None,
    min_effect: float = 0,
    alternative: Alternative = "two-sided",
    gene_list: str | Sequence[str] | None = None,
    pairs: pd.DataFrame | None = None,
    indices: Cells = None,
    key_added: str | None = "scident_genes",
    out: str | os.PathLike[str] | None = None,
) -> pd.DataFrame:
    """Test every expressed gene in every perturbation, and estimate its fold change, from the counts.

    The unit of the test is the replicate if the design has them, else the guide if there are three control
    guides, else the cell. A gene counts as expressed if it is detected in 10 cells. The targets' own genes
    are always tested. The change is the total one, which includes any change in the mix of cell types.

    Parameters
    ----------
    adata, model
        The cells, and a :class:`scident.Design` or a model, whose design is used.
    reference, contrasts, groupby, reference_group
        What to compare, as in :func:`hits`. With ``reference_group``, the fold change is the interaction: the
        log2 fold change in the row's group, less that in the reference group.
    min_effect
        The least log2 fold change that counts. The p-value is then for a change of more than that, in either
        direction, as in limma's TREAT.
    alternative
        ``"greater"`` tests only for a rise, and ``"less"`` only for a fall. Choose it before you look.
    gene_list
        Test only these genes of ``adata``, expressed or not.
    pairs
        Test only these pairs, such as each enhancer with the genes near it: a table with the columns
        ``perturbation`` and ``gene``, or with two columns in that order. Genes are named as in ``var_names``,
        or all as in one column of ``var``.
    indices
        The cells to use, controls included. Picking responders here makes the p-values too small, since
        they were chosen for differing.
    key_added
        Where in ``adata.uns`` to put the results of the strongest targets (up to 200, or 100 with 20,000
        genes), for ``sc.pl.rank_genes_groups_dotplot(adata, key=...)`` and its kin. Their cells are labelled
        in ``obs[f"{key_added}_group"]``. ``None`` writes nothing, nor do ``pairs``,
        ``contrasts`` or ``groupby``.
    out
        For a screen whose table is too large for memory: a new Parquet file, to write all rows to. Returned
        are then only those with a ``qvalue`` up to 0.1, each target's first 100, and all rows of the 200
        strongest targets. ``pd.read_parquet(out, filters=[("perturbation", "==", "STAT1")])`` reads a target.
        With ``groupby``, a gene that is within that rate in any group, or in its difference between them, is
        returned for all groups. So are each group's first few.

    Returns
    -------
    One row per ``perturbation`` and ``gene``, each target's most significant first. A target that cannot be
    tested has one row, with no gene. Where ``var_names`` are identifiers, ``gene`` is the symbol and
    ``gene_id`` the identifier.

    ``log2_fold_change``, ``standard_error``
        The 95% interval is the first, give or take 1.96 times the second. The p-value is more
        exact where counts are few, so the two can disagree near the threshold.
    ``log2_fold_change_shrunk``
        The same, drawn toward zero as far as it is uncertain. Rank genes by this one.
    ``mean_control``
        The reference's counts in a cell of median depth.
    ``score``, ``pvalue``
        The first is the signed normal deviate of the test against no change.
    ``qvalue``, ``qvalue_screen``
        Among all rows with a ``qvalue`` up to 0.05, at most 5% are expected to be false. ``qvalue_screen`` is
        Benjamini and Hochberg's adjustment over the whole table. ``qvalue`` spends less of the error rate on
        genes with too few counts to show a change, and is never under the target's own p-value in
        :func:`hits`. With ``gene_list`` or ``pairs``, the two are the same.
    ``surely_small``
        Whether the 95% interval rules out a change of ``min_effect`` or, without one, of 0.5 in log2. A gene
        that is neither significant nor surely small could have changed: the experiment cannot tell.
    ``unit``, ``status``
        The status is ``ok``, or a reason of :func:`hits` for not testing the target.
    ``log2_fold_change_within``, ``qvalue_within``, ``log2_fold_change_mix``
        If a target changed the mix of cell types, or the design names them: the change between cells of one
        type, its q-value, and the rest of the total change, which is due to the mix of types.
    ``qvalue_two_guides``
        Only if targets have several guides: for the gene having changed the same way without any one of them.

    With ``groupby``, the rows have a ``group`` too, and ``qvalue`` is adjusted over all groups.
    ``pvalue_differs`` tests whether the gene's fold change differs between the groups that express it, and
    ``qvalue_differs`` is its adjustment over all targets and genes. If the groups are the replicates, the
    rows also have the columns of :func:`replicates`.
    """
    design = given_design(model)
    design.require_counts("tl.genes")
    if gene_list is not None and pairs is not None:
        raise ValueError("gene_list and pairs both restrict the tests. Pass one of them.")
    if out is not None and Path(out).expanduser().exists():
        raise FileExistsError(f"{out} exists. Name a new file.")
    hypothesis = Hypothesis(min_effect, alternative)
    engine = engine_of(adata, model, indices)
    screen = engine.screen
    listed = None if gene_list is None else named_genes(screen.var, gene_list)
    if pairs is not None and contrasts is not None:
        raise ValueError("pairs names targets, and contrasts takes their place. Pass gene_list instead.")
    engine = engine.with_genes(
        listed if pairs is None else listed_pairs(screen.var, screen.targets, pairs)[1]
    )
    choice = chosen(listed) if pairs is None else chosen_pairs(engine, pairs)
    question = Question(
        adata,
        engine,
        reference=reference,
        contrasts=contrasts,
        groupby=groupby,
        reference_group=reference_group,
    )
    if out is None:
        parts = [question.whole] if groupby is None else question.by_group.values()
        n_rows = sum(int(np.count_nonzero(choice(effects))) for effects in parts)
        Need(_BYTES_PER_ROW * n_rows).require(f"A table of {n_rows:,} rows", "write it to a file, with out")
        table = feature_rows(question, hypothesis, choice)
    elif groupby is not None:
        with new_file(out, False) as scratch:
            table = GroupedTable(question, hypothesis, choice).shortened(KEPT_FDR, scratch)
    else:
        with new_file(out, False) as scratch:
            table = GeneTable(question.whole, choice(question.whole), hypothesis).shortened(KEPT_FDR, scratch)
        table = question.described(table, table["perturbation"])
    if key_added is not None and groupby is None:
        shown = table if pairs is None and contrasts is None else None
        write_scanpy_slot(adata, key_added, shown, screen, question.reference)
    return table


def chosen_pairs(engine: Engine, pairs: pd.DataFrame | None) -> Choice:
    """Choose the rows of a table of pairs, or all if there is none."""
    if pairs is None:
        return chosen()
    targets, columns = listed_pairs(engine.var, engine.table.index, pairs)
    return chosen(pairs=(engine.table.index[targets], columns))
