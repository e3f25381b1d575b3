"""Finding genes by name."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import pandas as pd
from anndata import AnnData

from scident._arguments import closest, listing
from scident._keys import SELECTED
from scident._labels import as_list


def require_unique_genes(genes: pd.Index) -> None:
    """Refuse repeated gene names, since genes are matched by name."""
    if not genes.is_unique:
        raise ValueError(
            f"Gene names repeat: {listing(genes[genes.duplicated()].unique())}. "
            "Call adata.var_names_make_unique() first."
        )


def gene_positions(available: pd.Index, wanted: Iterable[str], problem: str) -> np.ndarray:
    """Find genes by name, in the order asked, or name the missing ones after ``problem``."""
    names = pd.Index([str(name) for name in wanted], dtype=object)
    available = available.astype(str)
    require_unique_genes(available[available.isin(names)])
    if len(missing := names[~names.isin(available)]):
        raise ValueError(
            f"{problem}: {listing(missing)}. "
            f"The closest to {missing[0]!r} are: {closest(missing[0], available, 3)}."
        )
    found = np.flatnonzero(available.isin(names))
    return found[available[found].get_indexer(names)]


def listed_genes(available: pd.Index, gene_list: str | Iterable[str], owner: str) -> np.ndarray:
    """Find the genes of a ``gene_list`` argument."""
    names = [name if name in available else name.strip() for name in map(str, as_list(gene_list))]
    if not names:
        raise ValueError("gene_list is empty. Leave it out for the model's genes.")
    return gene_positions(available, names, f"gene_list names genes that {owner} lacks")


def selected_genes(adata: AnnData) -> np.ndarray | None:
    """Return the positions of the genes that select_genes marked, or ``None`` for all genes."""
    if SELECTED not in adata.var:
        return None
    if not pd.api.types.is_bool_dtype(marked := adata.var[SELECTED]) or not marked.any():
        raise ValueError(
            f"adata.var[{SELECTED!r}] must mark genes by True and False. Run select_genes again."
        )
    return None if marked.all() else np.flatnonzero(marked)
