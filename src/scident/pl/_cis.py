"""What a target did where it lies."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import pandas as pd
from matplotlib.axes import Axes

from scident._arguments import require_rate
from scident._keys import LOST, NO_LOSS
from scident._labels import Labels

from ._effects import forest
from ._marks import estimates, symbol
from ._panel import canvas, title_and_key
from ._style import BLUE, FOLD_CHANGE, GREY, PLAIN, RED, short, with_interval
from ._tables import flat, named_targets, require_result

_NAMED_GENES = 8
# The interval of a gene with hardly a count would set the scale.
_MAX_ERROR = 1
_UPRIGHT: dict[str, Any] = {"rotation": 90, "ha": "center", "va": "bottom", "textcoords": "offset points"}


def locus(result: Any, perturbation: Hashable, *, fdr: float = 0.05, ax: Axes | None = None) -> Axes:
    """Draw the change in each gene near one target, by where the gene starts.

    Parameters
    ----------
    result
        What :func:`scident.tl.cis` returned.
    perturbation
        The target.
    fdr
        A gene with a ``qvalue`` up to this is coloured. The most significant genes are named.
    ax
        Where to draw. By default, in a new figure.
    """
    require_result(result, "tl.cis", "pairs")
    require_rate(fdr=fdr)
    (name,) = named_targets(result.pairs, [perturbation])
    rows = estimates(result.pairs[result.pairs["perturbation"] == name], "log2_fold_change")
    rows = rows.assign(x=rows["distance"] / 1000, is_found=rows["qvalue"] <= fdr)
    is_shown = rows["is_found"] | (rows["standard_error"] <= _MAX_ERROR)
    with canvas(ax, 15, 24) as ax:
        key = []
        for some, colour, label in (
            (rows[is_shown & ~rows["is_found"]], GREY, "no change found"),
            (rows[rows["is_found"] & (rows["value"] < 0)], BLUE, f"fell, q ≤ {fdr:g}"),
            (rows[rows["is_found"] & (rows["value"] > 0)], RED, f"rose, q ≤ {fdr:g}"),
        ):
            ax.vlines(some["x"], some["low"], some["high"], color=colour, linewidth=1.1)
            ax.plot(some["x"], some["value"], "o", color=colour, markersize=4.5)
            key += [symbol(label, colour)] * bool(len(some))
        if not is_shown.all():
            x = rows["x"][~is_shown]
            key += ax.plot(x, 0 * x, "|", color=GREY, label="too few counts")
        reach = 1.1 * max(rows["x"].abs().max(), 10)
        taken: list[float] = []
        for row in rows[is_shown].head(_NAMED_GENES).itertuples():
            if all(abs(row.x - x) > reach / 12 for x in taken):
                taken.append(row.x)
                ax.annotate(short(row.gene, 10), (row.x, max(row.high, 0)), (0, 3), **_UPRIGHT, **PLAIN)
        ax.axhline(0, color="black", linewidth=0.6, zorder=0)
        key.append(
            ax.axvline(
                0, ymax=0.7, color="black", linewidth=0.6, linestyle="--", zorder=0, label="the target"
            )
        )
        bottom, top = ax.get_ylim()
        ax.set(xlim=(-reach, reach), ylim=(bottom, top + 0.4 * (top - bottom)))
        places = rows[["chromosome", "position"]].drop_duplicates()
        where = " or ".join(f"{x}:{position:,}" for x, position in places.itertuples(index=False))
        ax.set(xlabel=f"kb from {where}", ylabel=with_interval(FOLD_CHANGE.removesuffix(" from controls")))
        title_and_key(ax, f"Genes near {short(name)}", key)
    return ax


def chromosome_loss(
    table: pd.DataFrame, perturbations: Labels | None = None, *, max_rows: int = 30, ax: Axes | None = None
) -> Axes:
    """Draw the share of each target's cells that seem to have lost a part of the cut chromosome.

    ``table`` is what :func:`scident.tl.chromosome_loss` returned. The others are as in :func:`hits`.
    """
    table = flat(table, "tl.chromosome_loss", "perturbation", "share_lost", "status")
    table = estimates(table, "share_lost").assign(group=table["chromosome"])
    table[["value", "low", "high"]] *= 100
    marks = {LOST: (RED, "o"), NO_LOSS: (GREY, "x")}
    words = "tested targets", "cells that lost one copy (%)", "target and chromosome"
    return forest(ax, table, perturbations, max_rows, marks, *words, title="Losses")
