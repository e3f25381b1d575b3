"""How guides were called."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, NullFormatter, StrMethodFormatter

from scident._arguments import require_choice

from ._panel import canvas, name_rows, rows_height, title_and_key
from ._style import BLUE, GREY
from ._tables import require_result

if TYPE_CHECKING:
    from scident.pp import GuideAssignment

_HEIGHT = 12


def guide_assignment(
    assignment: GuideAssignment,
    *,
    panel: Literal["umis", "cells", "excluded"] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw how cleanly the guides were called, how even the library is, or why cells were left out.

    Parameters
    ----------
    assignment
        What :func:`scident.pp.assign_guides` returned.
    panel
        ``"umis"`` shows the counts that were called and those taken for ambient: if they barely overlap, few
        calls are in doubt. ``"cells"`` shows the cells of each guide, and ``"excluded"`` the cells left out,
        by cause. The default is ``"umis"``, or ``"cells"`` if the calls came without counts.
    ax
        Where to draw. By default, in a new figure.
    """
    require_result(assignment, "pp.assign_guides", "constructs")
    panels = {"umis": _umis, "cells": _cells, "excluded": _excluded}
    panel = panel or ("umis" if len(assignment.umis) else "cells")
    require_choice("panel", panel, panels)
    return panels[panel](ax, assignment)


def _umis(ax: Axes | None, assignment: GuideAssignment) -> Axes:
    table = assignment.umis
    if not len(table):
        raise ValueError("The guide calls came without UMI counts. Use panel='cells' or panel='excluded'.")
    edges = np.append(table.index, table.index[-1] * 1.25) - 0.5
    with canvas(ax, _HEIGHT) as ax:
        for column, colour in ("ambient", GREY), ("called", BLUE):
            ax.stairs(table[column], edges, fill=True, color=colour, alpha=0.7, label=column)
        ax.set(xscale="log", yscale="log", xlabel="UMIs of one guide in one cell", ylabel="frequency")
        for axis in ax.xaxis, ax.yaxis:
            axis.set_major_formatter(StrMethodFormatter("{x:,.10g}"))
            axis.set_minor_formatter(NullFormatter())
        title_and_key(ax, f"Guide calls at {assignment.moi} MOI")
    return ax


def _cells(ax: Axes | None, assignment: GuideAssignment) -> Axes:
    n_cells = np.sort(assignment.guides["n_cells"])[::-1]
    with canvas(ax, _HEIGHT) as ax:
        ax.stairs(n_cells, np.arange(len(n_cells) + 1) + 0.5, fill=True, color=BLUE)
        ax.set(xlabel="guides, from the most frequent", ylabel="cells kept")
        ax.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        title_and_key(ax, "Cells of each guide")
    return ax


def _excluded(ax: Axes | None, assignment: GuideAssignment) -> Axes:
    totals = assignment.excluded.sum(axis=1)
    with canvas(ax, rows_height(len(totals))) as ax:
        name_rows(ax, totals.index, "cause")
        bars = ax.barh(range(len(totals)), totals, color=BLUE)
        ax.bar_label(bars, [f"{total:,}" for total in totals], padding=2)
        ax.set(xlabel="cells", xlim=(0, 1.25 * totals.to_numpy().max(initial=1)))
        ax.xaxis.set_major_locator(MaxNLocator(4, integer=True))
        title_and_key(ax, f"Cells left out: {int(totals.sum()):,}")
    return ax
