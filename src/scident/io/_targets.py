"""Which gene each guide targets."""

from __future__ import annotations

from pathlib import Path

import pandas as pd

from scident._arguments import listing
from scident._features import find_genes, gene_symbols
from scident._labels import looks_like_control

from ._label_table import LabelTable
from ._modalities import NON_TARGETING, TARGET_COLUMNS, TARGET_ID


def targets_from(table: LabelTable, guides: pd.DataFrame) -> pd.DataFrame:
    """Return the guides with their targets and those genes' identifiers. Guides that the table lacks stay.

    They are looked up in the table's column that names most of them.
    """
    spellings = [pd.Series(guides.index, guides.index), guides["name"]]
    pairs = [(names, key) for key in table.rows.columns.drop(table.key) for names in spellings]
    n_found = [names.isin(table.rows[key]).sum() for names, key in pairs]
    if not any(n_found):
        raise ValueError(
            f"No column of {table.path} holds the guides, such as {listing(guides.index, 2)}. Add one."
        )
    names, key = pairs[n_found.index(max(n_found))]
    rows = table.rows[table.rows[key].isin(names) & table.rows[table.key].ne("")]
    rows = rows.drop_duplicates([key, table.key])
    if len(twice := rows[rows[key].duplicated()]):
        raise ValueError(
            f"Line {twice.index[0]} of {table.path} lists {twice[key].iloc[0]!r} again, with another target. "
            "Give each guide one row, with a target such as A+B for two genes."
        )
    rows = rows.set_index(key, drop=False)
    targets = names.map(rows[table.key]).fillna(guides["target"]).astype(object)
    # An earlier identifier holds only while the target stays the same.
    ids = pd.Series(guides.get(TARGET_ID, ""), guides.index, object).where(targets == guides["target"], "")
    if TARGET_ID in rows:
        ids = names.map(rows[TARGET_ID]).fillna(ids).astype(object)
    return guides.assign(**{"target": targets, TARGET_ID: ids})


def with_symbols(targets: pd.Series, genes: pd.DataFrame, notes: list[str]) -> pd.Series:
    """Return the targets, with a gene's symbol in place of its identifier."""
    found = find_genes(genes, targets)
    symbols = gene_symbols(genes).to_numpy(object)[found]
    renamed = (found >= 0) & (targets.str.casefold() != [symbol.casefold() for symbol in symbols])
    if renamed.any():
        notes.append(
            f"Targets that are gene identifiers are shown by their symbols, such as {symbols[renamed][0]} "
            f"for {targets[renamed].iloc[0]}."
        )
    return targets.mask(renamed, symbols)


def guide_table(path: Path) -> LabelTable:
    """Read a table with a column of targets."""
    return LabelTable(path, TARGET_COLUMNS, "The target")


def require_targets(targets: pd.Series, table: LabelTable) -> None:
    """Refuse a user's table that lacks guides. A control that is named as one needs no target."""
    if lacking := [name for name in targets.index[targets == ""] if not looks_like_control(name)]:
        raise ValueError(
            f"{table.path} has no target for {listing(lacking)}. Add each, with {NON_TARGETING} for a "
            "control and Ignore for a guide to skip."
        )
