"""The targets' rows and the contrasts' in one table, as a run gives them."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from ._gene_table import SHORTENED
from ._grouped_table import GroupedTable
from ._parquet import write_parquet


def stacked(tables: list[pd.DataFrame], control: str) -> pd.DataFrame | None:
    """Put the contrasts' rows, if there are any, under the targets', whose reference is the ``control``."""
    if len(tables) < 2:
        return next(iter(tables), None)
    tables = [tables[0].assign(reference=control), tables[1]]
    table = pd.concat(
        [x.dropna(axis=1, how="all") for x in tables], ignore_index=not any(tables[0].index.names)
    )
    return table.reindex(columns=tables[0].columns.union(tables[1].columns, sort=False))


@dataclass(frozen=True)
class StackedTables:
    """:func:`stacked`, of tables that are made in blocks."""

    parts: list[GroupedTable]
    control: str

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    def whole(self) -> pd.DataFrame:
        """Return every row."""
        return stacked([part.whole() for part in self.parts], self.control)

    def shortened(self, fdr: float) -> pd.DataFrame:
        """Return the rows that :meth:`GroupedTable.shortened` keeps."""
        table = stacked([part.shortened(fdr) for part in self.parts], self.control)
        assert table is not None
        table.attrs = {SHORTENED: True} if len(table) < len(self) else {}
        return table

    def write_parquet(self, path: Path) -> None:
        """Write every row."""
        first = stacked([part.whole(slice(1)) for part in self.parts], self.control)
        assert first is not None

        def in_common_columns(block: pd.DataFrame) -> pd.DataFrame:
            if "reference" not in block:
                block["reference"] = pd.Categorical([self.control]).repeat(len(block))
            return block.reindex(columns=first.columns)

        write_parquet((in_common_columns(block) for part in self.parts for block in part.blocks()), path)
