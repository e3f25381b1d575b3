"""How guides were called."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from matplotlib import pyplot as plt
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from ._style import BLUE, GREY, RED, WIDTH, title

if TYPE_CHECKING:
    from scident.pp import GuideAssignment


def guide_assignment(assignment: GuideAssignment) -> Figure:
    """Draw the result of :func:`scident.pp.assign_guides`: UMIs, cells for each guide, and cells left out.

    Called and ambient counts that barely overlap mean that few calls are in doubt.
    """
    if not hasattr(assignment, "constructs"):
        raise TypeError(f"assignment is a {type(assignment).__name__}. Pass scident.pp.assign_guides(...).")
    panels = [(_umis, assignment.umis), (_cells, assignment.guides), (_excluded, assignment.excluded)]
    drawn = [draw for draw, table in panels if len(table)]
    figure, axes = plt.subplots(len(drawn), figsize=(WIDTH, 2.1 * len(drawn)), layout="constrained")
    for draw, ax in zip(drawn, np.atleast_1d(axes), strict=True):
        ax.spines[["top", "right"]].set_visible(False)
        draw(ax, assignment)
    title(figure, f"Guide calls at {assignment.moi} MOI")
    return figure


def _umis(ax: Axes, assignment: GuideAssignment) -> None:
    table = assignment.umis
    edges = np.append(table.index, table.index[-1] * 1.25) - 0.5
    for column, colour in (("ambient", GREY), ("called", BLUE)):
        ax.stairs(table[column], edges, fill=True, color=colour, alpha=0.7, label=column)
    ax.set(xscale="log", yscale="log", xlabel="UMIs of one guide in one cell", ylabel="frequency")
    ax.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    ax.legend(frameon=False, ncols=2, loc="lower center", bbox_to_anchor=(0.5, 0.95))


def _cells(ax: Axes, assignment: GuideAssignment) -> None:
    n_cells = np.sort(assignment.guides["n_cells"])[::-1]
    ax.stairs(n_cells, fill=True, color=BLUE)
    ax.set(xlabel="guides, from the most frequent", ylabel="cells kept")
    ax.xaxis.set_major_locator(MaxNLocator(5, integer=True))


def _excluded(ax: Axes, assignment: GuideAssignment) -> None:
    totals = assignment.excluded.sum(axis=1)
    bars = ax.barh(range(len(totals)), totals, color=RED)
    ax.bar_label(bars, [f"{total:,}" for total in totals], padding=2)
    ax.set_yticks(
        range(len(totals)), [cause.replace(" mito", "\nmito").replace(" share", "") for cause in totals.index]
    )
    ax.set(xlabel="cells left out", xlim=(0, 1.2 * totals.max()))
    ax.xaxis.set_major_locator(MaxNLocator(4, integer=True))
    ax.invert_yaxis()
