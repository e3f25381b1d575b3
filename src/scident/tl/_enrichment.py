"""Which known gene sets a programme's genes, or a target's, are over-represented in."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import numpy as np
import pandas as pd
from scipy import sparse, stats

from scident._arguments import listing, require_rate, require_whole
from scident._labels import readable
from scident._stats._fdr import qvalues
from scident.io._gene_sets import GeneSets, read_gene_sets

from ._gene_table import SHORTENED
from ._programme_result import Programmes

# A set is tested if this many of its genes were.
_MIN_SET_SIZE = 3
# Of the tested genes or of the sets' genes, whichever are fewer, this share must be in both.
_MIN_MATCHED = 0.05
_COLUMNS = {
    "list": object,
    "gene_set": object,
    "pathway": object,
    "n_overlap": int,
    "n_list": int,
    "n_set": int,
    "n_tested": int,
    "fold_enrichment": float,
    "pvalue": float,
    "qvalue": float,
    "genes": object,
}


def enrichment(
    result: Programmes | pd.DataFrame, gene_sets: GeneSets, *, fdr: float = 0.05, n_best: int = 5
) -> pd.DataFrame:
    r"""Find the pathways among the up and the down genes of each programme, or of each target.

    This is an over-representation analysis. If :math:`N` genes were tested, :math:`K` of them are in a set
    and :math:`n` in a list, the p-value of an overlap of :math:`k` is the hypergeometric tail, as in a
    one-sided Fisher's exact test:

    .. math:: p = \sum_{j \ge k} \binom{K}{j} \binom{N - K}{n - j} \Big/ \binom{N}{n}.

    Genes are matched by symbol, in any case. A set with under three tested genes is left out.

    Parameters
    ----------
    result
        What :func:`programmes` returned, or the table of :func:`genes`.
    gene_sets
        A GMT file, a list of them, or a mapping from names to genes.
    fdr
        A target's lists hold its genes with a ``qvalue`` up to this. Every set that reaches it gets a row.
    n_best
        The number of each list's best sets that get a row even if they are not significant. They must share
        a gene with the list.

    Returns
    -------
    Rows by ``programme`` or ``perturbation``, by ``group`` if the genes are, and by ``list``, with each
    list's best set first.

    ``gene_set``, ``pathway``
        The set's name as it was given, and for reading: MSigDB's lose their prefix and their capitals.
    ``n_overlap``, ``n_list``, ``n_set``, ``n_tested``
        The numbers of genes in both, in the list, in the set, and tested.
    ``fold_enrichment``
        The overlap, as a multiple of what chance gives.
    ``pvalue``, ``qvalue``
        The second is Benjamini and Hochberg's adjustment over all sets that the list was tested against.
    ``genes``
        The genes that are in both the list and the set, the strongest first.
    """
    require_rate(fdr=fdr)
    require_whole(0, n_best=n_best)
    sets = read_gene_sets(gene_sets)
    genes = _listed(result, fdr)["gene"]
    if len(genes):
        _require_matches(sets, genes.unique())
    return over_representation(result, sets, fdr, n_best)


def _require_matches(sets: Mapping[str, Iterable[str]], genes: Iterable[str]) -> None:
    """Refuse sets that have almost none of these genes."""
    genes = list(genes)
    member = _membership(sets, genes)
    known = list(dict.fromkeys(gene for members in sets.values() for gene in members))
    n_matched = np.count_nonzero(member.getnnz(axis=1))
    if n_matched < _MIN_MATCHED * min(len(genes), len(known)) or member.getnnz(axis=0).max() < _MIN_SET_SIZE:
        raise ValueError(
            f"gene_sets has only {n_matched:,} of the {len(genes):,} tested genes, too few to test. The sets "
            f"name genes such as {listing(known[:3])}, and the screen {listing(genes[:3])}. Use sets of gene "
            f"symbols for this species, with {_MIN_SET_SIZE} tested genes or more in a set."
        )


def over_representation(
    result: Programmes | pd.DataFrame, sets: Mapping[str, Iterable[str]], fdr: float, n_best: int = 5
) -> pd.DataFrame:
    """Return the table of :func:`enrichment`, for sets that are read and checked."""
    table = _listed(result, fdr)
    keys = table.columns[:-2].tolist()
    codes, genes = pd.factorize(table["gene"])
    symbols = np.asarray(genes, object)
    member = _membership(sets, symbols)
    names = list(sets)
    rows = []
    for owner, tested in table.assign(gene=codes).groupby(keys, sort=False, observed=True):
        for side, listed in tested.groupby("list", observed=True)["gene"]:
            sizes = member[tested["gene"].to_numpy()].getnnz(axis=0)
            found = member[listed.to_numpy()].tocsc()
            overlaps = found.getnnz(axis=0)
            pvalues = stats.hypergeom.sf(overlaps - 1, len(tested), sizes, len(listed))
            pvalues[sizes < _MIN_SET_SIZE] = np.nan
            adjusted = qvalues(pvalues)
            order = np.argsort(pvalues, kind="stable")
            order = order[(overlaps > 0)[order] & (sizes >= _MIN_SET_SIZE)[order]]
            for j in order[: max(n_best, np.sum(adjusted <= fdr))]:
                counts = overlaps[j], len(listed), sizes[j], len(tested)
                fold = overlaps[j] * len(tested) / (len(listed) * sizes[j])
                shared = " ".join(symbols[listed.to_numpy()[np.sort(found[:, j].indices)]])
                labels = *owner, side, names[j], readable(names[j])
                rows.append((*labels, *counts, fold, pvalues[j], adjusted[j], shared))
    table = pd.DataFrame(rows, columns=[*keys, *_COLUMNS]).astype(_COLUMNS)
    return result.marked(table) if isinstance(result, Programmes) else table


def _listed(result: Programmes | pd.DataFrame, fdr: float) -> pd.DataFrame:
    """Return the programme or target, the ``gene`` and its ``list``, for every gene that was tested."""
    if isinstance(result, Programmes):
        return result.genes[["programme", "gene", "list"]]
    if not isinstance(result, pd.DataFrame) or not {"perturbation", "gene", "score", "qvalue"} <= set(result):
        raise TypeError("result must be what scident.tl.programmes or scident.tl.genes returned.")
    if result.attrs.get(SHORTENED):
        raise ValueError(
            "This table holds only the leading genes of a large screen, and enrichment needs all that were "
            "tested. Read the targets that you want from its Parquet file, with pd.read_parquet."
        )
    tested = result.filter(["perturbation", "group", "gene", "score", "qvalue"]).dropna()
    sides = np.where(tested["qvalue"] <= fdr, tested["score"] < 0, -1)
    return tested.drop(columns=["score", "qvalue"]).assign(
        list=pd.Categorical.from_codes(sides, ["up", "down"])
    )


def _membership(sets: Mapping[str, Iterable[str]], genes: Iterable[str]) -> sparse.csr_matrix:
    """Return genes by sets."""
    holders: dict[str, set[int]] = {}
    for column, members in enumerate(sets.values()):
        for gene in members:
            holders.setdefault(gene.casefold(), set()).add(column)
    rows = [holders.get(str(gene).casefold(), ()) for gene in genes]
    columns = np.array([column for row in rows for column in row], int)
    starts = np.cumsum([0, *map(len, rows)])
    return sparse.csr_matrix((np.ones(len(columns), bool), columns, starts), (len(rows), len(sets)))
