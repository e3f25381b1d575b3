"""What several figures draw: points with intervals, a heat map, and names beside points."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import pyplot as plt
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from numpy.typing import ArrayLike
from scipy import stats

from ._panel import canvas, colour_bar, name_rows, note_at, rows_height, title_and_key
from ._style import GREY, PLAIN, distinct, short

Z = stats.norm.isf(0.025)

# So many names fit above each other in a panel of the usual height.
NAMES_IN_A_COLUMN = 13

_CELL = 1.13
_UPRIGHT_CHARACTERS = 15
_NOT_TESTED = "#bdbdbd"
_DOT: dict[str, Any] = {
    "linestyle": "none",
    "color": "black",
    "markeredgecolor": "white",
    "markeredgewidth": 0.6,
    "markersize": 4.5,
}


def intervals(ax: Axes, table: pd.DataFrame, colour: str, marker: str = "o", **style: Any) -> None:
    """Draw each row's ``value`` at its height ``y``, on a line from ``low`` to ``high``."""
    if len(table := table.dropna(subset="value")):
        ax.hlines(table["y"], table["low"], table["high"], color=colour, linewidth=1.1)
        ax.plot(table["value"], table["y"], marker, **{"color": colour, "markersize": 4.5, **style})


def estimates(table: pd.DataFrame, column: str) -> pd.DataFrame:
    """Add ``value``, ``low`` and ``high``: a column with its own 95% interval, or its standard error's."""
    value = table[column].astype(float)
    if f"{column}_low" in table:
        return table.assign(value=value, low=table[f"{column}_low"], high=table[f"{column}_high"])
    margin = Z * table["standard_error"]
    return table.assign(value=value, low=value - margin, high=value + margin)


def zero_line(ax: Axes) -> None:
    """Mark where there is no change."""
    ax.axvline(0, color="black", linewidth=0.6, zorder=0)


def heat_map(
    ax: Axes | None,
    values: pd.DataFrame,
    *,
    title: str,
    scale: str,
    dots: Mapping[str, ArrayLike] | None = None,
    limit: float | None = None,
    signed: bool = True,
    colours: str = "RdBu_r",
    notes: Iterable[tuple[float, str]] = (),
) -> Axes:
    """Draw a table as colours. The names of its index and its columns label the axes.

    Parameters
    ----------
    scale
        What the colours measure.
    dots
        For one or two meanings, the cells to mark.
    limit
        Where the colours end. By default, at the largest value.
    signed
        Whether values run both ways from zero.
    colours
        The colour map of such values. Red and blue are kept for what rose and fell.
    notes
        Heights, and what to write there to the right of the table.
    """
    numbers = np.ma.masked_invalid(values.to_numpy(float))
    n_rows, n_columns = numbers.shape
    largest = np.abs(numbers.filled(0)).max(initial=0)
    limit = limit or largest or 1
    labels = distinct(values.columns, 28)
    is_slanted = max(map(len, labels)) > _UPRIGHT_CHARACTERS
    width = max(12, n_columns * (1.7 if is_slanted else _CELL))
    with canvas(ax, rows_height(n_rows, _CELL), width) as ax:
        mesh = ax.pcolormesh(
            np.arange(n_columns + 1) - 0.5,
            np.arange(n_rows + 1) - 0.5,
            numbers,
            cmap=plt.get_cmap(colours if signed else "Purples").with_extremes(bad=_NOT_TESTED),
            vmin=-limit * signed,
            vmax=limit,
            edgecolors="face",
            linewidth=0.1,
        )
        key: list[Artist] = []
        for (label, cells), marker in zip((dots or {}).items(), "o>", strict=False):
            key += ax.plot(*np.nonzero(np.asarray(cells, bool).T), marker=marker, label=label, **_DOT)
        if np.ma.is_masked(numbers):
            key.append(Patch(color=_NOT_TESTED, label="not tested"))
        name_rows(ax, values.index, values.index.name)
        turn: dict[str, Any] = {"rotation": 45 if is_slanted else 90, "rotation_mode": "anchor"}
        ax.set_xticks(range(n_columns), labels, ha="right", va="center", **turn, **PLAIN)
        ax.set(xlabel=values.columns.name, ylim=(n_rows - 0.5, -0.5))
        ax.spines[:].set_visible(False)
        ax.tick_params(length=0, pad=5)
        for y, note in notes:
            note_at(ax, y, note)
        colour_bar(ax, mesh, scale, ("both" if signed else "max") if largest > limit else "neither")
        title_and_key(ax, title, key)
    return ax


def symbol(label: str, colour: str = GREY, marker: str = "o", **style: Any) -> Line2D:
    """Return an entry for a key."""
    return Line2D([], [], color=colour, marker=marker, linestyle="none", markersize=4.5, label=label, **style)


def name_points(ax: Axes, points: pd.DataFrame, side: str) -> None:
    """Write each row's ``name`` at the left or right edge, with a line to its ``x`` and ``y``.

    The names keep the order of their points, and move apart as far as they must. The limits must be set.
    """
    points = points.sort_values("y", kind="stable")
    bottom, top = ax.get_ylim()
    gap = 1 / max(len(points), NAMES_IN_A_COLUMN)
    steps = gap * np.arange(len(points))
    wanted = (points["y"].to_numpy() - bottom) / (top - bottom)
    heights = np.maximum.accumulate(wanted - steps).clip(gap / 2, 1 + gap / 2 - gap * len(points)) + steps
    is_right = side == "right"
    line = {"arrowstyle": "-", "color": GREY, "linewidth": 0.4, "relpos": (1 - is_right, 0.5), "shrinkA": 0}
    for point, height in zip(points.itertuples(), heights, strict=True):
        ax.annotate(
            short(point.name, 15),
            (point.x, point.y),
            (0.99 if is_right else 0.02, height),
            textcoords="axes fraction",
            ha=side,
            va="center",
            arrowprops=line,
            **PLAIN,
        )
