"""Packing tables into the page, and choosing what to leave out if they do not fit.

A column is stored as its distinct values, rounded as they are shown, and a code for each row. The codes are
split into byte planes and deflated, so that a gene's test takes about five bytes. ``page/data.js`` reads it.
"""

from __future__ import annotations

import base64
import json
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from scident._stats._fdr import MIN_PVALUE

from ._listings import Listing, with_readings

# The characters that the tables may take. With its figures, the page stays under 25 MB, and can be mailed.
ROOM = 21_000_000
# No table with more rows fits, so it is not tried.
MAX_ROWS = 5_000_000
_DECIMALS = {"number": 2, "share": 5, "count": 0}
_DIGITS = {"p": 2, "size": 3}

Packed = dict[str, Any]


def pack(
    listings: Mapping[str, Listing],
    kinds: Mapping[str, Mapping[str, str]],
    fdr: float,
    doses: pd.DataFrame | None,
) -> dict[str, Packed]:
    """Pack the columns that ``kinds`` names for each table.

    Every table's significant rows come first. If even those do not fit, each target keeps its best. The room
    that is left goes to the other rows, for one whole table after another. ``doses`` are those of the labels,
    which are sorted by them.
    """

    spelled = {} if doses is None else {x.Index: f"{x.drug}@{x.dose:030.15f}" for x in doses.itertuples()}

    def packed(name: str, rows: np.ndarray | slice = slice(None)) -> Packed:
        return packed_rows(with_readings(listings[name].rows.iloc[rows], fdr), kinds[name], spelled)

    def room() -> int:
        return ROOM - sum(map(_size, tables.values()))

    tables = {name: packed(name) for name, listing in listings.items() if listing.found is None}
    found = {name: np.flatnonzero(it.found) for name, it in listings.items() if it.found is not None}
    # From the shortest, each table may take an equal share of the room that is left.
    for position, name in enumerate(sorted(found, key=lambda name: len(found[name]))):
        share = max(room(), 0) / (len(found) - position)
        rows = found[name]
        best_first = _best_first(listings[name].rows["perturbation"].iloc[rows])
        n_rows = min(len(rows), MAX_ROWS)
        while (size := _size(table := packed(name, rows[np.sort(best_first[:n_rows])]))) > share and n_rows:
            n_rows = int(0.97 * n_rows * share / size)
        tables[name] = table | {"n_found_left_out": len(rows) - n_rows}
    for name in found:
        n_all = len(listings[name].rows)
        if n_all <= MAX_ROWS and not tables[name]["n_found_left_out"] and not listings[name].n_absent:
            whole = packed(name)
            if _size(whole) <= room() + _size(tables[name]):
                tables[name] = whole
    for name, table in tables.items():
        table.setdefault("n_found_left_out", 0)
        table["n_found"] = len(found.get(name, ()))
        table["n_left_out"] = len(listings[name].rows) + listings[name].n_absent - table["n_rows"]
    return tables


def _best_first(targets: pd.Series) -> np.ndarray:
    """Order rows so that the targets take turns."""
    return np.argsort(targets.groupby(targets, observed=True).cumcount().to_numpy(), kind="stable")


def _size(table: Packed) -> int:
    return len(table["values"]) + len(table["codes"])


def packed_rows(rows: pd.DataFrame, kinds: Mapping[str, str], spelled: Mapping[str, str] = {}) -> Packed:
    """Pack the columns of one table that ``kinds`` names. A text is sorted as it is ``spelled``."""
    values = {}
    planes = []
    for name in filter(rows.columns.__contains__, kinds):
        codes, values[name] = _coded(rows[name], kinds[name], spelled)
        n_bytes = 1 + (len(values[name]) > 2**8) + (len(values[name]) > 2**16)
        planes += [(codes >> 8 * plane).astype(np.uint8).tobytes() for plane in range(n_bytes)]
    return {
        "n_rows": len(rows),
        "values": _deflated(json.dumps(values).encode()),
        "codes": _deflated(b"".join(planes)),
    }


def _coded(column: pd.Series, kind: str, spelled: Mapping[str, str]) -> tuple[np.ndarray, list[Any]]:
    """Return each row's place among the sorted values. The first value is ``None``, for what is missing."""
    if kind in _DECIMALS or kind in _DIGITS:
        numbers = column.to_numpy(float, na_value=np.nan)
        codes, values = pd.factorize(
            _rounded(np.where(np.isfinite(numbers), numbers, np.nan), kind), sort=True
        )
        return codes + 1, [None, *(float(f"{value:.12g}") for value in values)]
    codes, values = pd.factorize(column)
    texts = np.array([str(value) for value in values], object)
    order = np.argsort([spelled.get(text, text).casefold() for text in texts], kind="stable")
    return np.append(np.argsort(order) + 1, 0)[codes], [None, *texts[order]]


def _rounded(numbers: np.ndarray, kind: str) -> np.ndarray:
    if kind in _DECIMALS:
        return numbers.round(_DECIMALS[kind]) + 0.0
    magnitude = np.floor(np.log10(np.abs(numbers).clip(MIN_PVALUE)))
    step = 10.0 ** (magnitude + 1 - _DIGITS[kind])
    return (numbers / step).round() * step


def _deflated(content: bytes) -> str:
    return base64.b64encode(zlib.compress(content, 4)).decode()
