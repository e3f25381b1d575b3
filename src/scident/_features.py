"""What the columns of a count matrix are: genes, guides or antibodies, and what the genes are called."""

from __future__ import annotations

import re
from collections.abc import Iterable

import numpy as np
import pandas as pd
from anndata import AnnData
from anndata.utils import make_index_unique

from scident._labels import clean_labels, label_text

GENES = "Gene Expression"
GUIDE = "CRISPR Guide Capture"
ANTIBODY = "Antibody Capture"
HASHTAG = "Multiplexing Capture"
CUSTOM = "Custom"
# How pipelines spell each type. Other values, such as the biotypes of CELLxGENE, are kinds of gene.
_TYPES = {
    GUIDE: r"crispr.*|guides?([ _].*)?|s?grnas?([ _].*)?|gdo",
    ANTIBODY: r"antibod(y|ies)([ _].*)?|adt|proteins?",
    HASHTAG: r"multiplexing.*|hto|hash(tag|ing).*|cell.?hash.*",
    CUSTOM: r"custom|antigen capture|peaks",
}
# BioLegend numbers its human hashtags from 0251, and those for mice from 0301.
_HASHTAG_NAME = re.compile(
    r"(?i)hash.?tag|hashing|(?<![a-z])(hto|cmo|hash)(?![a-z]{2})|multi.?seq"
    r"|(?<![a-z\d])[ABC]0(25[1-9]|26[0-5]|30[1-9]|31[0-5])(?!\d)"
)
_TYPE_COLUMNS = ("feature_types", "feature_type")
_SYMBOL_COLUMN = r"(?i)feature.?name|(gene|hgnc|mgi)?.?symbols?|gene.?(short.?)?names?|name"
_ID_COLUMN = r"(?i)(gene|feature|ensembl.?(gene)?).?ids?|ensembl|accession|entrez.*"
GENE_ID = r"(ENS[A-Z]*G|FBgn|WBGene)\d+(\.\d+)?"


def looks_like_hashtag(name: object) -> bool:
    """Say whether an antibody is named as those are that mark samples.

    >>> [looks_like_hashtag(name) for name in ("HTO_A", "anti-mouse_Hashtag_1", "CMO301", "CD30", "PHTO1X")]
    [True, True, True, False, False]
    """
    return bool(_HASHTAG_NAME.search(str(name)))


def feature_types(var: pd.DataFrame) -> np.ndarray:
    """Return each feature's type, as Cell Ranger names it. A hashtag is never an antibody."""
    types = np.full(len(var), GENES, object)
    for key in var.columns.intersection(_TYPE_COLUMNS):
        for spelling in var[key].dropna().unique():
            known = (name for name, pattern in _TYPES.items() if re.fullmatch(pattern, str(spelling), re.I))
            if (name := next(known, None)) is not None:
                types[var[key].isin([spelling])] = name
    for position in np.flatnonzero((types == ANTIBODY) | (types == CUSTOM)):
        marks = [var[key].iat[position] for key in var.columns.intersection(["gene_ids", "name", "hashtag"])]
        if any(looks_like_hashtag(x) or str(x).casefold() == "true" for x in (var.index[position], *marks)):
            types[position] = HASHTAG
    return types


def of_type(var: pd.DataFrame, *types: str) -> np.ndarray:
    """Mark the features of these types."""
    return pd.Index(feature_types(var)).isin(types)


def gene_mask(adata: AnnData) -> np.ndarray:
    """Mark the genes. Antibodies count as genes only where there is nothing else to analyse."""
    genes = of_type(adata.var, GENES)
    genes = genes if genes.any() else of_type(adata.var, ANTIBODY)
    if adata.n_vars and not genes.any():
        raise ValueError("The feature types in adata.var name no gene. Load the gene expression too.")
    return genes


def are_proteins(adata: AnnData) -> bool:
    """Say whether what stands for the genes is a panel of antibodies."""
    return bool(of_type(adata.var, ANTIBODY)[gene_mask(adata)].all())


def symbol_column(var: pd.DataFrame) -> str | None:
    """Return the column with the genes' symbols, if they are indexed by identifiers such as Ensembl's."""
    if not var.index.astype(str).str.fullmatch(GENE_ID).any():
        return None
    for name in var.columns[var.columns.astype(str).str.fullmatch(_SYMBOL_COLUMN)]:
        if (
            var.index.astype(str).str.fullmatch(GENE_ID).sum()
            > var[name].astype(str).str.fullmatch(GENE_ID).sum()
        ):
            return name
    return None


def gene_symbols(var: pd.DataFrame) -> pd.Index:
    """Return the name by which each gene is shown: its symbol if that is known, with a number if it repeats.

    >>> var = pd.DataFrame({"feature_name": ["TP53", "TP53", None]}, ["ENSG01", "ENSG02", "ENSG03"])
    >>> gene_symbols(var).tolist()
    ['TP53', 'TP53-1', 'ENSG03']
    """
    names = pd.Series(var.index.astype(str), dtype=object)
    if (column := symbol_column(var)) is not None:
        symbols = pd.Series(clean_labels(var[column]), dtype=object)
        names = symbols.where(symbols.notna(), names)
    return make_index_unique(pd.Index(names, dtype=object).rename(None))


def gene_identifiers(var: pd.DataFrame) -> np.ndarray:
    """Return each gene's identifier, such as Ensembl's, or NaN if it has none but its symbol.

    >>> gene_identifiers(pd.DataFrame({"gene_ids": ["ENSG01", "GFP"]}, ["TP53", "GFP"])).tolist()
    ['ENSG01', nan]
    """
    identifiers = np.asarray(next(iter(_id_columns(var)), var.index), object)
    return np.where(identifiers == np.asarray(gene_symbols(var), object), np.nan, identifiers)


def _id_columns(var: pd.DataFrame) -> list[pd.Series]:
    return [column for name, column in var.items() if re.fullmatch(_ID_COLUMN, str(name))]


def find_genes(var: pd.DataFrame, names: Iterable[str]) -> np.ndarray:
    """Return the position of the gene that each name means, or -1. Case and an identifier's version are free.

    >>> var = pd.DataFrame({"gene_ids": ["ENSG01.4", "ENSG02"]}, ["TP53", "AL6273.1"])
    >>> find_genes(var, ["Tp53", "ENSG01", "ENSG02.9", "AL6273.2"]).tolist()
    [0, 0, 1, -1]
    """

    def key(name: str) -> str:
        return (name.partition(".")[0] if re.fullmatch(GENE_ID, name) else name).casefold()

    positions: dict[str, int] = {}
    symbols = gene_symbols(var)
    # Cell Ranger puts the genome first if the reference has several, as in GRCh38_TP53.
    bare = (
        symbols.str.replace(r"^[^_]+_+", "", regex=True)
        if len(symbols) and symbols.str.contains("_").all()
        else ()
    )
    for spelling in symbols, var.index, *_id_columns(var), bare:
        for position, name in enumerate(spelling):
            if (text := label_text(name)) is not None:
                positions.setdefault(key(text), position)
    return np.array([positions.get(key(name), -1) for name in names], int)


def genes_in(table: pd.DataFrame, var: pd.DataFrame) -> np.ndarray:
    """Return the row of each gene of ``var`` in another table of genes, by identifier or by symbol, or -1."""
    identifiers = [label_text(name) or "" for name in gene_identifiers(var)]
    names = [*identifiers, *var.index.astype(str), *gene_symbols(var)]
    found = find_genes(table, names).reshape(3, -1)
    return found[(found >= 0).argmax(axis=0), np.arange(len(var))]
