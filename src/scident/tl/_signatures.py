"""Whether each perturbation moved the gene sets that the user brings."""

from __future__ import annotations

import warnings
from collections.abc import Hashable, Mapping

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from scident._arguments import listing
from scident._effects import Engine, Signatures
from scident._features import find_genes
from scident._screen import Contrasts
from scident._selection import Cells
from scident._stats._hypothesis import Alternative, Hypothesis
from scident.io._gene_sets import GeneSets, read_signatures

from ._grouped_table import feature_rows
from ._inputs import DesignOrModel, engine_of, given_design
from ._question import Question

# A set is tested if so many of its genes are expressed, or half of them.
_MIN_GENES = 3
_OF_GENES = ["mean", "mean_control", "log2_fold_change_shrunk", "qvalue_screen"]


def signatures(
    adata: AnnData,
    model: DesignOrModel,
    gene_sets: GeneSets,
    *,
    reference: Hashable | None = None,
    contrasts: Contrasts | None = None,
    groupby: str | None = None,
    reference_group: Hashable | None = None,
    min_effect: float = 0,
    alternative: Alternative = "two-sided",
    indices: Cells = None,
) -> pd.DataFrame:
    """Test whether each perturbation moved each gene set as a whole.

    Thirty genes that each move by 10% can show together where none does alone. Each cell's counts are summed
    over the set, and that sum goes through the test of :func:`genes`. So genes that rise and fall together,
    between cells, guides or replicates, do not count as separate evidence.

    The test asks whether the set changed, and not whether it changed more than other genes. Under a strong
    response many sets do: rank them by their fold change, or set ``min_effect``.

    Parameters
    ----------
    adata, model
        The cells, and a :class:`scident.Design` or a model, whose design is used.
    gene_sets
        A mapping from names to genes, a file, a list of files, or a table. A gene that should fall is written
        ``CD8A-``, or has a negative weight, as in ``{"exhaustion": {"PDCD1": 1, "TCF7": -0.5}}``.
        :func:`scident.io.read_gene_sets` lists the forms of files and tables.
    reference, contrasts, groupby, reference_group, min_effect, alternative, indices
        As in :func:`genes`.

    Returns
    -------
    One row per ``perturbation`` and ``signature``, each target's most significant first, with these columns
    of :func:`genes`: ``log2_fold_change``, ``standard_error``, ``score``, ``pvalue``, ``qvalue``,
    ``surely_small``, ``unit`` and ``status``. The fold change is a weighted mean of the genes', and is
    positive if the genes moved as their signs say. ``n_genes`` counts the set's expressed genes. A set with
    under three of those, and under half of its genes, is left out with a warning.

    Examples
    --------
    >>> import scident
    >>> adata = scident.datasets.demo_screen(n_cells=1000)
    >>> design = scident.Design(perturbation_key="perturbation", control="control")
    >>> signatures(adata, design, {"first": adata.var_names[:20]})["n_genes"].unique().tolist()
    [20]
    """
    given_design(model).require_counts("tl.signatures")
    hypothesis = Hypothesis(min_effect, alternative)
    given = read_signatures(gene_sets)
    engine = engine_of(adata, model, indices)
    question = Question(
        adata,
        engine,
        reference=reference,
        contrasts=contrasts,
        groupby=groupby,
        reference_group=reference_group,
    ).in_sets(matched_sets(engine, given))
    return as_signatures(feature_rows(question, hypothesis), question)


def matched_sets(engine: Engine, gene_sets: GeneSets | None) -> Signatures | None:
    """Find the genes of the sets that can be tested."""
    if gene_sets is None:
        return None
    given = read_signatures(gene_sets)
    entries = pd.DataFrame(
        [(name, *x) for name, own in given.items() for x in own.items()], columns=["set", "name", "weight"]
    )
    codes, spellings = pd.factorize(entries["name"])
    entries["gene"] = find_genes(engine.var, spellings)[codes]
    used = entries[entries["gene"].isin(engine.screen.expressed) & (entries["weight"] != 0)].drop_duplicates(
        ["set", "gene"]
    )
    sizes = pd.Series({name: len(own) for name, own in given.items()})
    n_used = used["set"].value_counts().reindex(sizes.index, fill_value=0)
    _require_a_set_in_each_row(given, n_used, engine)
    names = sizes.index[n_used >= np.minimum(_MIN_GENES, sizes / 2)]
    if not len(names):
        raise ValueError(
            f"gene_sets has too few of the expressed genes to test any set. The sets name genes such as "
            f"{listing(spellings[:3])}, and the screen {listing(engine.names[engine.screen.common[:3]])}. "
            "Use symbols or identifiers of this species."
        )
    if len(left := sizes.index.difference(names, sort=False)):
        warnings.warn(
            f"These gene sets have too few expressed genes, and are not tested: {listing(left, 5)}.",
            stacklevel=3,
        )
    used = used[used["set"].isin(names)]
    place = used["gene"], names.get_indexer(used["set"])
    return Signatures(sparse.csr_matrix((used["weight"], place), (len(engine.names), len(names))), names)


def _require_a_set_in_each_row(sets: Mapping[str, object], n_used: pd.Series, engine: Engine) -> None:
    """A sheet with a column for each set reads as one set of their names, and then sets named for genes."""
    if len(sets) > 2 and not n_used.iloc[0] and (find_genes(engine.var, [*sets][1:]) >= 0).mean() > 0.5:
        raise ValueError(
            "gene_sets seems to have a column for each set. Give each set a row, or use a table with the "
            "columns signature and gene."
        )


def as_signatures(table: pd.DataFrame, question: Question) -> pd.DataFrame:
    """Return a table of features with the columns of gene sets, if those are the question's features."""
    if (sets := question.sets) is None:
        return table
    n_genes = pd.Series(sets.matrix.getnnz(axis=0), sets.names)
    table = table.drop(columns=_OF_GENES, errors="ignore").rename(columns={"gene": "signature"})
    table.insert(
        table.columns.get_loc("signature") + 1,
        "n_genes",
        n_genes.reindex(table["signature"]).astype("Int64").array,
    )
    return table
