"""The design, the guides and the leaks."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from matplotlib import pyplot as plt
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, ScalarFormatter

from scident._arguments import require_whole
from scident._keys import BLOCKS, MIN_SEPARATION, MIN_TARGET_CELLS

from ._style import BLUE, GREY, RED, WIDTH, count, legend, rows_panel, short, title

_NAMED = 8


def audit(result: Any) -> Figure:
    """Draw the cells of each target and the controls of each lane, from :func:`scident.tl.audit`.

    The line is the fewest cells that are tested.
    """
    figure, axes = plt.subplots(2, figsize=(WIDTH, 4.4), layout="constrained")
    panels = (
        (result.targets["n_cells"], "targets", "cells"),
        (result.lanes["n_controls"], "lanes", "controls"),
    )
    for ax, (counts, noun, what) in zip(axes, panels, strict=True):
        counts = counts.sort_values(ascending=False)
        if len(counts) <= _NAMED:
            ax.barh(range(len(counts)), counts, color=BLUE)
            ax.set_yticks(range(len(counts)), map(short, counts.index), parse_math=False)
            ax.axvline(MIN_TARGET_CELLS, color=RED)
            ax.set(xlabel=what, ylim=(max(len(counts), 3) - 0.4, -0.6))
        else:
            ax.stairs(counts, np.arange(len(counts) + 1) + 0.5, fill=True, color=BLUE)
            ax.axhline(MIN_TARGET_CELLS, color=RED)
            ax.set_yscale("symlog", linthresh=MIN_TARGET_CELLS)
            ax.yaxis.set_major_formatter(ScalarFormatter())
            ax.xaxis.set_major_locator(MaxNLocator(6, integer=True))
            ax.set(xlabel=f"{noun}, from the largest", ylabel=what)
        ax.spines[["top", "right"]].set_visible(False)
    title(figure, "Cells per target, controls per lane")
    return figure


def responders(result: Any, *, max_rows: int = 30) -> Figure:
    """Draw each guide's efficiency, from :func:`scident.tl.responders`, where responders stand out."""
    require_whole(1, max_rows=max_rows)
    scored = result.targets[result.targets["separation"] >= MIN_SEPARATION]
    shown = scored.nlargest(max_rows, "separation")
    guides = result.guides[result.guides["perturbation"].isin(shown.index)]
    guides = guides[guides["n_cells"] >= MIN_TARGET_CELLS]
    figure, ax = rows_panel(shown.index)
    ax.barh(range(len(shown)), shown["efficiency"], color=GREY, alpha=0.4, label="target")
    if guides["perturbation"].duplicated().any():
        rows = shown.index.get_indexer(guides["perturbation"])
        ax.plot(guides["efficiency"], rows, "o", color=BLUE, markersize=4, label="guide", clip_on=False)
        legend(figure)
    ax.set(xlim=(0, 1), xlabel="share of cells that responded")
    title(figure, count(len(shown), len(scored), "clear responses"))
    return figure


def trust(table: pd.DataFrame) -> Figure:
    """Draw how much of each block each column explains, from :func:`scident.tl.trust`, and mark the leaks."""
    names = pd.Index(table["column"].unique())
    figure, ax = rows_panel(names)
    figure.set_figheight(1.5 + 0.35 * len(names))
    for block, offset, colour in zip(BLOCKS, (-0.2, 0.2), (GREY, RED), strict=True):
        part = table[table["block"] == block]
        y = names.get_indexer(part["column"]) + offset
        bars = ax.barh(y, 100 * part["variance"].fillna(0), 0.38, color=colour, label=block)
        ax.bar_label(bars, part["status"].where(part["status"].isin(["leak", "few cells"]), ""), padding=3)
    ax.margins(x=0.25)
    ax.set_xlabel("variance explained (%)")
    title(figure, "What shows in each block")
    legend(figure)
    return figure
