"""What shows in each block of the model."""

from __future__ import annotations

import pandas as pd
from matplotlib.axes import Axes

from scident._keys import BLOCKS

from ._panel import ROW, canvas, name_rows, rows_height, title_and_key
from ._style import GREY, RED
from ._tables import flat


def trust(table: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """Draw how much of each block of the model each column of ``obs`` explains, and mark the leaks.

    Parameters
    ----------
    table
        What :func:`scident.tl.trust` returned.
    ax
        Where to draw. By default, in a new figure.
    """
    table = flat(table, "tl.trust", "column", "block", "variance", "status")
    names = pd.Index(table["column"].unique())
    with canvas(ax, rows_height(len(names), 1.8 * ROW)) as ax:
        name_rows(ax, names, "column")
        for block, offset, colour in zip(BLOCKS, (-0.2, 0.2), (GREY, RED), strict=True):
            part = table[table["block"] == block]
            y = names.get_indexer(part["column"]) + offset
            bars = ax.barh(y, 100 * part["variance"].astype(float).fillna(0), 0.38, color=colour, label=block)
            notes = part["status"].where(part["status"].isin(["leak", "few cells"]), "")
            ax.bar_label(bars, notes, padding=3)
        ax.margins(x=0.25)
        ax.set_xlim(left=0)
        ax.set_xlabel("variance explained (%)")
        title_and_key(ax, "What shows in each block")
    return ax
