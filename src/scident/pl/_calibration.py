"""P-values against those that chance gives."""

from __future__ import annotations

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from scipy import stats

from scident._keys import CONTROL_GUIDE
from scident._labels import Labels

from ._marks import NAMES_IN_A_COLUMN, name_points
from ._panel import HEIGHT, canvas, title_and_key
from ._style import BLUE, GREY, RED
from ._tables import flat, named, row_names

_MAX_LOG = 10
_MANY_POINTS = 1000


def calibration(table: pd.DataFrame, perturbations: Labels | None = None, *, ax: Axes | None = None) -> Axes:
    """Draw a quantile-quantile plot of the hit test's p-values, to see whether they can be believed.

    Control guides should stay in the band, where each would fall by chance with a probability of 95%.
    Targets with an effect rise above it.

    Parameters
    ----------
    table
        What ``tl.hits(..., control_guides=True)`` returned.
    perturbations
        The targets or control guides to label.
    ax
        Where to draw. By default, in a new figure.
    """
    table = flat(table, "tl.hits", "perturbation", "pvalue", "status")
    table = table.dropna(subset="pvalue").sort_values("pvalue")
    is_guide = table["status"] == CONTROL_GUIDE
    pvalues = table["pvalue"].groupby(is_guide)
    table = table.assign(
        x=-np.log10(pvalues.rank(method="first") / (pvalues.transform("size") + 1)),
        y=-np.log10(table["pvalue"].clip(10.0**-_MAX_LOG)),
        name=row_names(table),
    )
    wanted = []
    if perturbations is not None:
        wanted = named("perturbations", perturbations, table["perturbation"], "the tested targets")
    labelled = table[table["perturbation"].isin(wanted)]
    with canvas(ax, HEIGHT * max(1, len(labelled) / NAMES_IN_A_COLUMN)) as ax:
        for rows, colour, marker, name in (
            (~is_guide, RED, "o", "targets"),
            (is_guide, BLUE, "s", "control guides"),
        ):
            if len(part := table[rows]):
                many = len(part) > _MANY_POINTS
                ax.plot(
                    part["x"], part["y"], marker, color=colour, markersize=3.5, label=name, rasterized=many
                )
        if n := len(null := table[is_guide] if is_guide.any() else table):
            rank = np.arange(1, n + 1)
            band = -np.log10(stats.beta.interval(0.95, rank, n + 1 - rank))
            ax.fill_between(null["x"], *band, color=GREY, alpha=0.25, linewidth=0, label="chance (95%)")
        ax.axline((0, 0), slope=1, color=GREY, linewidth=1, zorder=0)
        if len(labelled):
            ax.set_xlim(right=1.5 * table["x"].max())
            name_points(ax, labelled, "right")
        ax.set(xlabel="-log10 p expected by chance", ylabel=f"-log10 p observed (up to {_MAX_LOG})")
        title_and_key(ax, "P-values against chance")
    return ax
