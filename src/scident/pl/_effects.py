"""Effects with their intervals, and the p-values behind them."""

from __future__ import annotations

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy import stats

from scident._arguments import require_whole
from scident._keys import CONTROL_GUIDE, HIT

from ._style import BLUE, GREY, RED, count, legend, panel, rows_panel, title

_MAX_LOG = 10


def hits(table: pd.DataFrame, *, max_rows: int = 30) -> Figure:
    """Draw the effects of :func:`scident.tl.hits` with their intervals: the hits first, from the largest."""
    figure = _forest(table[table["status"] != CONTROL_GUIDE], "effect", HIT, max_rows, "tested targets")
    figure.axes[0].set_xlabel("distance from controls (s.d.)")
    return figure


def interactions(table: pd.DataFrame, *, max_rows: int = 30) -> Figure:
    """Draw the departures of :func:`scident.tl.interactions` with their intervals."""
    figure = _forest(table, "departure", "interaction", max_rows, "tested pairs")
    figure.axes[0].set_xlabel("departure from the sum (log2)")
    return figure


def _forest(table: pd.DataFrame, column: str, found: str, max_rows: int, noun: str) -> Figure:
    require_whole(1, max_rows=max_rows)
    tested = table.dropna(subset=column).assign(found=lambda t: t["status"] == found)
    shown = tested.sort_values(["found", column], ascending=False).head(max_rows)
    figure, ax = rows_panel(shown.index)
    for flag, colour, name in (True, RED, found), (False, GREY, "not significant"):
        if len(y := np.flatnonzero(shown["found"] == flag)):
            part = shown.iloc[y]
            ax.hlines(y, part[f"{column}_low"], part[f"{column}_high"], color=colour)
            ax.plot(part[column], y, "o", color=colour, markersize=5, label=name, clip_on=False)
    ax.set_xlim(left=0)
    title(figure, count(len(shown), len(tested), noun))
    legend(figure)
    return figure


def calibration(table: pd.DataFrame) -> Figure:
    """Draw p-values against those of chance, from ``tl.hits(..., control_guides=True)``.

    Control guides should stay in the band, where 95% of them would fall by chance.
    """
    figure, ax = panel()
    is_guide = table["status"] == CONTROL_GUIDE
    for rows, colour, name in (~is_guide, RED, "targets"), (is_guide, BLUE, "control guides"):
        pvalues = np.sort(table["pvalue"][rows].dropna())
        if n := len(pvalues):
            rank = np.arange(1, n + 1)
            x = -np.log10(rank / (n + 1))
            y = -np.log10(np.maximum(pvalues, 10.0**-_MAX_LOG))
            ax.plot(x, y, "o", color=colour, markersize=4, label=name, rasterized=n > 300)
            if name == "control guides" or not is_guide.any():
                band = -np.log10(stats.beta.interval(0.95, rank, n + 1 - rank))
                ax.fill_between(x, *band, color=GREY, alpha=0.25, linewidth=0, label="chance")
    ax.axline((0, 0), slope=1, color=GREY, linewidth=1)
    ax.set(xlabel="-log10 p expected by chance", ylabel=f"-log10 p (up to {_MAX_LOG})")
    title(figure, "P-values against chance")
    legend(figure)
    return figure
