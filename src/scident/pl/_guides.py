"""Each guide's change in its own gene."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from scident._arguments import require_whole
from scident._keys import FAILED, PHENOTYPE

from ._style import BLUE, GREY, RED, count, legend, rows_panel, title


def guides(result: Any, *, max_rows: int = 30) -> Figure:
    """Draw the change in each target's own gene, from :func:`scident.tl.guides`: a dot and interval a guide.

    Past ``max_rows`` targets, those with failed guides come first.
    """
    require_whole(1, max_rows=max_rows)
    measured = result.targets.dropna(subset="own_log2_fold_change")
    if not len(measured):
        raise ValueError("No target's own gene was measured, so there is nothing to draw.")
    shown = measured.nlargest(max_rows, "n_failed").sort_values("own_log2_fold_change")
    table = result.guides[result.guides["perturbation"].isin(shown.index)].dropna(
        subset="own_log2_fold_change"
    )
    siblings = table.groupby("perturbation")["guide"]
    spread = (siblings.cumcount() + 0.5) / siblings.transform("size") - 0.5
    y = shown.index.get_indexer(table["perturbation"]) + 0.7 * spread.to_numpy()
    figure, ax = rows_panel(pd.Index(list(map(_label, shown.index, shown["own_gene"]))))
    figure.set_figheight(min(figure.get_figheight() * 1.3, 7.5))
    kinds = np.where(table["verdict"].isin([PHENOTYPE, FAILED]), table["verdict"], "other")
    for kind, colour in (PHENOTYPE, BLUE), (FAILED, RED), ("other", GREY):
        if (some := kinds == kind).any():
            ax.hlines(y[some], table["own_low"][some], table["own_high"][some], color=colour, linewidth=0.8)
            ax.plot(table["own_log2_fold_change"][some], y[some], "o", color=colour, markersize=3, label=kind)
    ax.axvline(0, color="black", linewidth=0.8)
    ax.set_xlabel("own gene, log2 fold change")
    title(figure, count(len(shown), len(measured), "measured targets"))
    legend(figure)
    return figure


def _label(target: str, gene: str) -> str:
    """Name the gene beside a target that does not show it, such as an identifier."""
    return target if gene.casefold() in target.casefold() else f"{gene} ({target})"
