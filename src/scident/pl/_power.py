"""What an experiment can find."""

from __future__ import annotations

from typing import Any

import pandas as pd
from matplotlib.axes import Axes

from ._panel import canvas, title_and_key
from ._style import BLUE, SERIES
from ._tables import flat

_MANY_POINTS = 1000


def power(table: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """Draw each gene's chance of being called, by its expression, from the table of ``tl.power``."""
    table = flat(table, "tl.power", "mean_control", "power")
    with canvas(ax, 15) as ax:
        style: dict[str, Any] = {
            "markersize": 2.5,
            "alpha": 0.5,
            "markeredgewidth": 0,
            "rasterized": len(table) > _MANY_POINTS,
        }
        ax.plot(table["mean_control"].clip(1e-3), 100 * table["power"], "o", color=BLUE, **style)
        ax.set(xscale="log", ylim=(-3, 103), xlabel="counts in a control cell", ylabel="chance of a call (%)")
        title_and_key(ax, f"Power: {len(table):,} genes")
    return ax


def power_curves(table: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """Draw how many genes more cells, reads, guides or replicates would reach, from ``tl.power_curves``."""
    table = flat(table, "tl.power_curves", "more", "factor", "n_genes")
    with canvas(ax, 15) as ax:
        for (name, rows), (colour, marker) in zip(table.groupby("more", sort=False), SERIES, strict=False):
            ax.plot(rows["factor"], rows["n_genes"], color=colour, marker=marker, markersize=4.5, label=name)
        factors = table["factor"].unique()
        ax.set_xscale("log")
        ax.set_xticks(factors, [f"{factor:g}" for factor in factors])
        ax.minorticks_off()
        ax.set(xlabel="times as many", ylabel="genes in which the change\nwould be found", ylim=(0, None))
        title_and_key(ax, "What would help most")
    return ax
