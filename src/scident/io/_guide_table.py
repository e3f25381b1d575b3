"""What a table of guides says beyond their targets: where each lies, and its share of the library."""

from __future__ import annotations

import re
from collections.abc import Mapping

import numpy as np
import pandas as pd
from anndata import AnnData

from scident._arguments import listing
from scident._keys import GENOME, LIBRARY
from scident._labels import clean_labels
from scident._notes import add_notes

from ._genome import checked_build
from ._library import described, target_columns
from ._positions import PlacedTable, Table

# A target's own place comes before that of one of its guides.
_OWNERS = ("intended_target_", "element_", "target_", "guide_", "grna_", "sgrna_", "")
_AMOUNT = re.compile(
    r"(library|lib|plasmid|pdna)(reads?|(read)?counts?|share|fraction|freq(uency)?|abundance|proportion|[cr]pm"
    r"|percent(age)?)|(reads?|counts?|share|fraction)(in|of)(library|plasmid)|pdna"
)


def add_library(adata: AnnData, guides: Table) -> None:
    """Say where each guide lies, for :func:`scident.tl.cis`, and how common it was, for ``tl.fitness``.

    :func:`read_screen` does this with ``guides=``. Use this function for cells that have their labels.

    Parameters
    ----------
    adata
        The cells. They gain ``uns["scident_library"]``.
    guides
        A CSV or xlsx file, or a table, with a row for each guide or each ``target``. Coordinates are
        ``chromosome``, ``start`` and ``end``, or a ``locus`` such as ``chr8:127735000-127735500``. The
        guide's amount before the screen is ``library_reads`` or ``library_share``.

    Examples
    --------
    >>> adata = AnnData(obs=pd.DataFrame({"guide": ["g1"]}, ["a"]))
    >>> add_library(adata, pd.DataFrame({"name": ["g1"], "target": ["e1"], "locus": ["8:100-200"]}))
    >>> adata.uns["scident_library"].loc[0, ["guide", "chromosome"]].tolist()
    ['g1', 'chr8']
    """
    table = PlacedTable(guides)
    if not store_library(adata, table, {}):
        raise ValueError(
            f"{table.name} has neither coordinates nor the guides' amounts. Add the columns chromosome, "
            f"start and end, or library_reads. It has: {listing(table.rows)}."
        )


def store_library(adata: AnnData, table: PlacedTable, aliases: Mapping[str, str]) -> bool:
    """Keep the table with the cells, if it has anything to keep. ``aliases`` are guides' other names."""
    library = table.places(_OWNERS).assign(amount=np.nan, build=table.build)
    notes = []
    if (column := _amounts(table)) is not None:
        library["amount"] = table.numbers(column)
        if len(negative := library.index[library["amount"] < 0]):
            raise ValueError(
                f"Line {negative[0]} of {table.name} has a negative {column.name!r}. Give reads or shares, "
                "and not their logarithms."
            )
        notes.append(f"The guides' amounts in the library are the column {column.name!r} of {table.name}.")
    elif library["chromosome"].eq("").all():
        return False
    library = _named(adata, table, library, aliases)
    notes += checked_build(adata.uns.get(GENOME), library)
    adata.uns[LIBRARY] = library
    add_notes(adata, *notes)
    return True


def _amounts(table: PlacedTable) -> pd.Series | None:
    for header in table.rows:
        if _AMOUNT.fullmatch(re.sub(r"[^a-z]", "", header.casefold())):
            return table.column([re.sub(r"\(.*\)", "", header)])
    return None


def _named(
    adata: AnnData, table: PlacedTable, library: pd.DataFrame, aliases: Mapping[str, str]
) -> pd.DataFrame:
    """Add each row's ``guide`` and ``target``, as the cells name them."""
    counted = [*map(str, adata.uns.get("guide_names", ()))]
    texts = adata.obs.select_dtypes(exclude="number")
    known = set(counted).union(*(clean_labels(column).categories for _, column in texts.items()))
    rows = table.rows.drop(columns=target_columns(table.rows.columns))
    spellings = [names for _, x in rows.items() for names in (x, x.map(aliases).where(x.isin(aliases), ""))]
    guides = max(spellings or [library["build"]], key=lambda names: len(known.intersection(names)))
    # A chromosome's number may be a lane's too, but many rows share it.
    is_named = (
        len(known.intersection(guides)) > min(2, len(rows) / 2) and guides.nunique() > guides.ne("").sum() / 2
    )
    library = library.assign(guide=guides if is_named else "", target=described(table.rows)["target"])
    if library["guide"].isin(counted).any():
        library = library[library["guide"].isin(counted)]
        targets = dict(zip(counted, adata.uns.get("guide_targets", ()), strict=False))
        library = library.assign(target=[*map(targets.get, library["guide"], library["target"])])
    if not is_named and library["target"].eq("").all():
        raise ValueError(f"No column of {table.name} holds the cells' guides, or is named 'target'. Add one.")
    library = library[~library.duplicated() | (library["guide"] == "")]
    if len(twice := library[library["guide"].ne("") & library["guide"].duplicated()]):
        raise ValueError(
            f"Line {twice.index[0]} of {table.name} lists {listing(twice['guide'][:1])} again, with another "
            "place or amount. Give each guide one row."
        )
    return library[["guide", "target", "chromosome", "start", "end", "amount", "build"]].reset_index(
        drop=True
    )
