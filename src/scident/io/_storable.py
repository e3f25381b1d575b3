"""Tables and names in a form that an h5ad file can hold. anndata reads more than it writes."""

from __future__ import annotations

import logging
from collections.abc import Collection, Hashable, Iterable, Mapping
from itertools import count
from typing import Any

import h5py
import pandas as pd
from anndata import AnnData

logger = logging.getLogger(__name__)

_RESERVED = ("_index", "", ".")


def unused_name(name: str, taken: Collection[Hashable]) -> str:
    """Return the name, with a number if it is taken.

    >>> unused_name("lane", ["lane", "lane_2"])
    'lane_3'
    """
    candidates = (name if number == 1 else f"{name}_{number}" for number in count(1))
    return next(candidate for candidate in candidates if candidate not in taken)


def set_columns(adata: AnnData, columns: Mapping[str, Any]) -> None:
    """Add columns to ``obs``. One that is there already is kept, with the ending ``_in_data``."""
    taken = {*adata.obs, *columns}
    kept = adata.obs.rename(columns={name: unused_name(f"{name}_in_data", taken) for name in columns})
    adata.obs = kept.assign(**columns)


def storable_mapping(mapping: dict[Any, Any], where: str) -> dict[str, Any]:
    """Return the same values under names that can be stored. HDF5's null dataset becomes ``None``."""
    values = (None if isinstance(value, h5py.Empty) else value for value in mapping.values())
    return dict(zip(_names(mapping, where), values, strict=True))


def storable_table(table: pd.DataFrame, where: str) -> pd.DataFrame:
    """Return a copy with names and values that can be stored."""
    names = _names(table.columns, where)
    columns = {name: _values(column) for name, (_, column) in zip(names, table.items(), strict=True)}
    stored = pd.DataFrame(columns, table.index)
    if where in ("obs", "var"):
        AnnData().strings_to_categoricals(stored)
    name = table.index.name
    # The index is stored beside the columns, and may share its name only with a column that equals it.
    if name is not None and not (name in stored and stored.index.to_series().equals(stored[name])):
        stored = stored.rename_axis(_names([*names, name], where)[-1])
    return stored


def _names(names: Iterable[Hashable], where: str) -> list[str]:
    texts = [str(name) for name in names]
    own = set(texts)
    taken = set(_RESERVED)
    stored = []
    for text in texts:
        name = text
        if "/" in text or text in taken:
            name = unused_name(text.replace("/", "_"), taken | own)
            logger.warning(
                "An h5ad file cannot hold the name %r in %s. It is written as %r.", text, where, name
            )
        taken.add(name)
        stored.append(name)
    return stored


def _values(column: pd.Series) -> Any:
    if isinstance(column.dtype, pd.CategoricalDtype):
        if column.cat.categories.inferred_type == "string" or _is_number(column.cat.categories.dtype):
            return column.array
        column = column.astype(object)
    if column.dtype == object:
        if pd.api.types.infer_dtype(column, skipna=False) == "string":
            return column.array
        converted = column.convert_dtypes()
        column = converted if _is_number(converted.dtype) else column
    if isinstance(column.dtype, pd.Float32Dtype | pd.Float64Dtype | pd.SparseDtype):
        return column.to_numpy(float, na_value=float("nan"))
    if _is_number(column.dtype) or isinstance(column.dtype, pd.StringDtype):
        return column.array
    return pd.Categorical(column.astype(object).map(_text, na_action="ignore"))


def _is_number(dtype: Any) -> bool:
    return dtype.kind in "biufc"


def _text(value: object) -> str:
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
