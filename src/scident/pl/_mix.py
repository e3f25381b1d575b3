"""A change in the mix of cells, beside a change within them."""

from __future__ import annotations

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from scident._arguments import require_whole
from scident._labels import Labels

from ._panel import canvas, name_rows, note_rows, rows_height, title_and_key
from ._style import BLUE, RED, count
from ._tables import flat, in_turns, named_targets, rows_of


def mix(
    table: pd.DataFrame, perturbations: Labels | None = None, *, max_rows: int = 30, ax: Axes | None = None
) -> Axes:
    """Split each hit's response into a change in the mix of cells, and a change within cell types.

    The bars are estimates. The verdict beside each says which part is significant. Where the data cannot tell
    the two apart, there is no bar.

    Parameters
    ----------
    table
        What :func:`scident.tl.hits` returned, without ``groupby``.
    perturbations
        The targets to draw, in this order. By default, those for which a change was found.
    max_rows
        The most targets, if none is named. The verdicts take turns to bring their most significant.
    ax
        Where to draw. By default, in a new figure.
    """
    require_whole(1, max_rows=max_rows)
    table = flat(table, "tl.hits, without groupby", "perturbation", "mix_share", "change", "status")
    changed = table.dropna(subset="change")
    if perturbations is None:
        evidence = changed[["qvalue", "mix_qvalue"]].min(axis=1).to_numpy(float)
        shown = in_turns(changed.iloc[evidence.argsort(kind="stable")], "change", max_rows)
        shown = shown.sort_values("mix_share", ascending=False, kind="stable")
    else:
        shown = rows_of(table, "perturbation", named_targets(table, perturbations))
    share = 100 * shown["mix_share"].to_numpy(float)
    rows = np.flatnonzero(~np.isnan(share))
    verdicts = shown["change"].astype(object).where(shown["change"].notna(), shown["status"].astype(object))
    with canvas(ax, rows_height(len(shown))) as ax:
        name_rows(ax, shown["perturbation"], "target")
        if len(rows):
            ax.barh(rows, share[rows], color=BLUE, label="change of mix")
            ax.barh(rows, 100 - share[rows], left=share[rows], color=RED, label="within cell types")
        note_rows(ax, verdicts)
        ax.set(xlim=(0, 100), xlabel="part of the whole response (%)")
        title_and_key(ax, f"Mix: {count(shown['change'].count(), len(changed), 'targets with a change')}")
    return ax
