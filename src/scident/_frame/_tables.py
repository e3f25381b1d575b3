"""A frame's tables, whose columns are its axes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pandas as pd

from scident._keys import axis_names

_DECIMALS = 4


def rounded(values: np.ndarray, index: Sequence[str]) -> pd.DataFrame:
    """Return a table with the digits that are saved."""
    return pd.DataFrame(values.round(_DECIMALS) + 0.0, index, axis_names(values.shape[1]))


def rows_of(table: pd.DataFrame) -> dict[str, list[float]]:
    """Return a table as plain data."""
    return dict(zip(table.index, table.to_numpy().tolist(), strict=True))


def table_of(rows: dict[str, list[float]], columns: list[str]) -> pd.DataFrame:
    """Undo :func:`rows_of`."""
    return pd.DataFrame(list(rows.values()), list(rows), columns, float)


def take_axes(table: pd.DataFrame, axes: np.ndarray) -> pd.DataFrame:
    """Keep the columns at these positions, and number them anew."""
    return table.iloc[:, axes].set_axis(axis_names(len(axes)), axis=1)
