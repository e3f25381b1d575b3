"""Who regulates whom."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import FancyArrowPatch

from scident._arguments import require_whole

from ._panel import canvas, title_and_key
from ._style import BLUE, PLAIN, RED, count, short
from ._tables import flat, prominence

_ARROWS = {"activates": (RED, "-|>"), "represses": (BLUE, "-[,widthB=0.35,lengthB=0")}
_LINE: dict[str, Any] = {"connectionstyle": "arc3,rad=0.12", "mutation_scale": 11, "shrinkA": 4, "shrinkB": 7}


def network(table: pd.DataFrame, *, max_edges: int = 40, ax: Axes | None = None) -> Axes:
    """Draw the targeted genes in a circle, with an arrow from each to those that it changes.

    A wider line is a larger change. An effect may pass through other genes.

    Parameters
    ----------
    table
        What :func:`scident.tl.network` returned.
    max_edges
        The most edges. Those whose change is both large and sure come first.
    ax
        Where to draw. By default, in a new figure.
    """
    require_whole(1, max_edges=max_edges)
    table = flat(table, "tl.network", "regulator", "gene", "regulation")
    edges = table.loc[prominence(table).nlargest(max_edges).index]
    genes = pd.Index(pd.unique(edges[["regulator", "gene"]].to_numpy().ravel()))
    angles = np.pi - 2 * np.pi * np.arange(len(genes)) / max(len(genes), 1)
    points = np.c_[np.cos(angles), np.sin(angles)]
    with canvas(ax, 28, 28) as ax:
        for edge in edges.itertuples():
            colour, style = _ARROWS[edge.regulation]
            ends = points[genes.get_indexer([edge.regulator, edge.gene])]
            width = 0.5 + min(abs(edge.log2_fold_change), 3) / 1.5
            ax.add_patch(FancyArrowPatch(*ends, arrowstyle=style, color=colour, linewidth=width, **_LINE))
        ax.plot(*points.T, "o", color="black", markersize=4)
        for name, angle, (x, y) in zip(genes, np.degrees(angles), 1.06 * points, strict=True):
            place: dict[str, Any] = {"ha": "right" if x < 0 else "left", "va": "center", **PLAIN}
            ax.text(x, y, short(name, 10), rotation=angle + 180 * (x < 0), rotation_mode="anchor", **place)
        ax.set(xlim=(-1.6, 1.6), ylim=(-1.6, 1.6), xticks=[], yticks=[], aspect="equal")
        ax.spines[:].set_visible(False)
        key = [Line2D([], [], color=colour, label=name) for name, (colour, _) in _ARROWS.items()]
        title_and_key(ax, f"Total effects: {count(len(edges), len(table), 'edges')}", key)
    return ax
