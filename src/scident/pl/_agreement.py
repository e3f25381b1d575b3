"""Agreement between runs."""

from __future__ import annotations

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from scident._keys import axis_names

from ._marks import zero_line
from ._panel import ROW, canvas, name_rows, note_rows, rows_height, title_and_key
from ._style import BLUE, GREY, ORANGE

_KINDS = {
    "raw": ("as they are", BLUE),
    "matched": ("after matching", ORANGE),
    "linear": ("after a linear map", GREY),
}
_DEAD_SPREAD = 0.1
_BAR = 0.27


def axis_agreement(axes: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """Draw how well each salient axis repeats between runs. An axis that barely varies is faded.

    Parameters
    ----------
    axes
        The ``axes`` table of :func:`scident.tl.stability`.
    ax
        Where to draw. By default, in a new figure.
    """
    if not isinstance(axes, pd.DataFrame):
        raise TypeError(f"axes is a {type(axes).__name__}. Pass scident.tl.stability(...).axes.")
    live = (axes["spread"] >= _DEAD_SPREAD * axes["spread"].max()).to_numpy()
    key: list[Artist] = [Patch(color=colour, label=label) for label, colour in _KINDS.values()]
    with canvas(ax, rows_height(len(axes), 1.6 * ROW)) as ax:
        name_rows(ax, axis_names(len(axes)), "axis")
        nulls = []
        for offset, (kind, (_, colour)) in enumerate(_KINDS.items(), start=-1):
            y = np.arange(len(axes)) + _BAR * offset
            for bar, is_live in zip(ax.barh(y, axes[kind], _BAR, color=colour), live, strict=True):
                bar.set_alpha(1 if is_live else 0.25)
            if f"null_{kind}" in axes:
                nulls += ax.plot(axes[f"null_{kind}"], y, "k|", label="with shuffled labels")
        note_rows(ax, np.where(live, "", "barely varies"))
        zero_line(ax)
        ax.set(xlabel="correlation between runs", xlim=(None, 1.02))
        title_and_key(ax, "Do the axes repeat?", [*key, *nulls[:1]])
    return ax
