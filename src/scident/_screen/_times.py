"""Time points, as people type them."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import pandas as pd

from scident._labels import clean_labels, is_no_call, looks_like_control

_TIME = re.compile(
    r"(?P<before>[^\W\d_]*)(?:(?<=\w)(?:(?P<dash>-)|[_.]|\s*))?"
    r"(?P<number>[-+]?(?:\d+(?:[.,]\d+)?|\.\d+))[\s_-]*(?P<after>[^\W\d_]*)\.?"
)
# Each unit's spellings, and its length in hours.
_UNITS = {
    "s": (r"s|secs?|seconds?", 1 / 3600),
    "min": (r"mins?|minutes?", 1 / 60),
    "h": (r"h|hrs?|hours?|hp[a-z]", 1),
    "day": (r"d|days?|dp[a-z]|div", 24),
    "week": (r"w|wks?|weeks?|wp[a-z]", 168),
    "month": (r"mos?|months?", 730.5),
}
_NO_TIME = re.compile(r"baseline|unstim(ulated)?|resting|naive|pre|-", re.I)


class Times(NamedTuple):
    """Each cell's time point, with the ``labels``' categories in order, their ``values`` and the ``unit``."""

    labels: pd.Categorical
    values: np.ndarray
    unit: str


def read_times(column: pd.Series, controls: Collection[str]) -> Times:
    """Read numbers, text such as ``day 3``, ``D3`` or ``24 h``, or ordered categories, which count as steps.

    A word for untreated cells is no time. Two spellings of one time are one time point.

    >>> times = read_times(pd.Series(["2d", "6 h", "48h", "untreated"]), [])
    >>> times.labels.categories.tolist(), times.values.tolist(), times.unit
    (['6 h', '2d'], [6.0, 48.0], 'h')
    """
    labels = clean_labels(column)
    names = [x for x in labels.categories if _TIME.fullmatch(x) or not _is_no_time(x, controls)]
    try:
        values, unit = _in_one_unit(names, str(column.name))
    except ValueError:
        if not getattr(column.dtype, "ordered", False):
            raise
        order = [name for name in clean_labels(column.cat.categories) if name in names]
        values, unit = pd.Series(range(len(order)), order, float), "step"
    values = values.sort_values(kind="stable")
    points = values.drop_duplicates()
    codes = pd.Series(points.searchsorted(values), values.index).reindex(labels.categories, fill_value=-1)
    ordered = pd.Categorical.from_codes(np.r_[codes, -1].astype(int)[labels.codes], points.index)
    return Times(ordered, points.to_numpy(), unit)


def _is_no_time(label: str, controls: Collection[str]) -> bool:
    return (
        label in controls or looks_like_control(label) or is_no_call(label) or bool(_NO_TIME.fullmatch(label))
    )


def _in_one_unit(names: list[str], key: str) -> tuple[pd.Series, str]:
    parts = pd.Series(names, names, object).str.extract(f"^{_TIME.pattern}$")
    if len(odd := parts.index[parts["number"].isna()]):
        raise ValueError(
            f"time_key={key!r} has {odd[0]!r}, which is no time. Use numbers, or text such as 'day 3' or "
            "'24 h', or make the column an ordered categorical."
        )
    numbers = parts["number"].str.replace(r"(?<=[1-9]),(?=\d{3}$)", "", regex=True)
    values = numbers.str.replace(",", ".").astype(float)
    # A dash parts the word from the number if all times have it. Otherwise it is a minus, as in D-1 and D1.
    has_dash = parts["dash"].notna()
    values = values.mask(has_dash & ~has_dash[parts["before"] != ""].all(), -values)
    units = parts["after"].where(parts["after"] != "", parts["before"]).map(_unit)
    # Zero is zero in any unit, and P0 is still no day of an embryo.
    used = units[(values != 0) | ~units.isin([*_UNITS, "", "t"])].drop_duplicates()
    if len(used) <= 1:
        return values, next((unit for unit in used if unit in _UNITS), "")
    if not used.isin(_UNITS).all():
        odd = used.index[~used.isin(_UNITS)][0]
        raise ValueError(
            f"time_key={key!r} has both {odd!r} and {used.index.drop(odd)[0]!r}, which cannot be put on one "
            "scale. Give every time a unit, such as h or days, or make the column an ordered categorical."
        )
    hours = units.map({name: length for name, (_, length) in _UNITS.items()}).fillna(1)
    unit = units[hours[used.index].idxmin()]
    return (values * hours / _UNITS[unit][1]).round(9), unit


def _unit(word: str) -> str:
    return next((name for name, (x, _) in _UNITS.items() if re.fullmatch(x, word, re.I)), word.casefold())
