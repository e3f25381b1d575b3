"""The cells that a screen has to work with."""

from __future__ import annotations

from typing import Any, Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from scident._arguments import require_choice
from scident._keys import MIN_TARGET_CELLS
from scident._labels import Labels

from ._panel import canvas, name_rows, rows_height, title_and_key
from ._style import BLUE, RED
from ._tables import named, require_result

_MAX_NAMED = 30
_PANELS = {"targets": ("n_cells", "target", "cells"), "lanes": ("n_controls", "lane", "control cells")}


def audit(
    result: Any,
    names: Labels | None = None,
    *,
    panel: Literal["targets", "lanes"] = "targets",
    ax: Axes | None = None,
) -> Axes:
    """Draw the cells of each target, or the control cells of each lane, against the fewest that a test needs.

    Parameters
    ----------
    result
        What :func:`scident.tl.audit` returned.
    names
        The targets or lanes to draw. By default all are, and more than 30 go without their names.
    panel
        Whether to draw the targets or the lanes.
    ax
        Where to draw. By default, in a new figure.
    """
    require_result(result, "tl.audit", "lanes")
    require_choice("panel", panel, _PANELS)
    column, noun, cells = _PANELS[panel]
    counts = getattr(result, panel)[column].sort_values(ascending=False)
    if names is not None:
        counts = counts.loc[named("names", names, counts.index, f"the {panel}")]
    has_names = names is not None or len(counts) <= _MAX_NAMED
    floor: dict[str, Any] = {
        "color": RED,
        "linestyle": "--",
        "linewidth": 1,
        "label": f"{MIN_TARGET_CELLS}, the fewest for a test",
    }
    with canvas(ax, rows_height(len(counts)) if has_names else 12) as ax:
        if has_names:
            name_rows(ax, counts.index, noun)
            ax.barh(range(len(counts)), counts, color=BLUE)
            ax.axvline(MIN_TARGET_CELLS, **floor)
            ax.set_xlabel(cells)
        else:
            ax.stairs(counts, np.arange(len(counts) + 1) + 0.5, fill=True, color=BLUE)
            ax.axhline(MIN_TARGET_CELLS, **floor)
            ax.set_yscale("symlog", linthresh=MIN_TARGET_CELLS)
            ax.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
            ax.set(xlabel=f"{panel}, from the largest", ylabel=cells)
        ax.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        ax.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
        title_and_key(ax, f"{cells.capitalize()} of each {noun}")
    return ax
