"""Which gene each guide targets."""

from __future__ import annotations

from pathlib import Path

import pandas as pd

from scident._arguments import listing
from scident._labels import looks_like_control

from ._label_table import LabelTable
from ._modalities import NON_TARGETING, TARGET_COLUMNS


def targets_from(table: LabelTable, guides: pd.DataFrame) -> pd.Series:
    """Return the guides' targets, by the table's column that names most of them. Unknown ones stay."""
    spellings = [pd.Series(guides.index, guides.index), guides["name"]]
    pairs = [(names, key) for key in table.rows.columns.drop(table.key) for names in spellings]
    n_found = [names.isin(table.rows[key]).sum() for names, key in pairs]
    if not any(n_found):
        raise ValueError(
            f"No column of {table.path} holds the guides, such as {listing(guides.index, 2)}. Add one."
        )
    names, key = pairs[n_found.index(max(n_found))]
    rows = table.rows.loc[table.rows[key].isin(names) & table.rows[table.key].ne(""), [key, table.key]]
    rows = rows.drop_duplicates()
    if len(twice := rows[rows[key].duplicated()]):
        raise ValueError(
            f"Line {twice.index[0]} of {table.path} lists {twice[key].iloc[0]!r} again, with another target. "
            "Give each guide one row, with a target such as A+B for two genes."
        )
    return names.map(rows.set_index(key)[table.key]).fillna(guides["target"]).astype(object)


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
