"""The size of each target's effect, and of each pair's departure from its parts."""

from __future__ import annotations

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from scident._arguments import require_whole
from scident._keys import CONTROL_GUIDE, HIT, MIX, NO_EFFECT
from scident._labels import Labels

from ._marks import estimates, intervals, zero_line
from ._panel import canvas, name_rows, note_rows, rows_height, title_and_key
from ._style import BLUE, DISTANCE, GREY, RED, count, with_interval
from ._tables import flat, in_turns, measure, named_targets, row_names, row_noun, rows_of


def hits(
    table: pd.DataFrame, perturbations: Labels | None = None, *, max_rows: int = 30, ax: Axes | None = None
) -> Axes:
    """Draw how far each target moved its cells from the controls, with a 95% interval.

    The effect is the total one, which includes any change in the mix of cell types.

    Parameters
    ----------
    table
        What :func:`scident.tl.hits` returned. A table by group gets a row for each target and group.
    perturbations
        The targets to draw, in this order. By default the hits come first, from the largest, then the
        changes of mix, then the rest.
    max_rows
        The most rows, if no target is named.
    ax
        Where to draw. By default, in a new figure.
    """
    table = flat(table, "tl.hits", "perturbation", "effect", "status")
    table = estimates(table[table["status"] != CONTROL_GUIDE], "effect")
    marks = {HIT: (RED, "o"), MIX: (BLUE, "D"), NO_EFFECT: (GREY, "x")}
    noun = "tests" if "group" in table else "tested targets"
    return forest(ax, table, perturbations, max_rows, marks, noun, measure(table, DISTANCE), row_noun(table))


def interactions(
    table: pd.DataFrame, perturbations: Labels | None = None, *, max_rows: int = 30, ax: Axes | None = None
) -> Axes:
    """Draw how far each pair of targets departs from the sum of its singles, with a 95% interval.

    Parameters
    ----------
    table
        What :func:`scident.tl.interactions` returned.
    perturbations, max_rows, ax
        As in :func:`hits`.
    """
    table = estimates(flat(table, "tl.interactions", "perturbation", "departure", "status"), "departure")
    marks = {"interaction": (RED, "o"), "no departure found": (GREY, "x")}
    noun = "pair and group" if "group" in table else "pair"
    return forest(
        ax, table, perturbations, max_rows, marks, "tested pairs", "departure from the sum (log2)", noun
    )


def forest(
    ax: Axes | None,
    table: pd.DataFrame,
    perturbations: Labels | None,
    max_rows: int,
    marks: dict[str, tuple[str, str]],
    noun: str,
    label: str,
    row_label: str,
    title: str = "Effects",
) -> Axes:
    """Draw a row for each target. ``marks`` has each verdict's colour and marker, with no finding last."""
    require_whole(1, max_rows=max_rows)
    tested = rows_of(table.sort_values("value", ascending=False, key=abs), "status", marks)
    if perturbations is None:
        is_finding = tested["status"] != list(marks)[-1]
        shown = pd.concat([in_turns(tested[is_finding], "status", max_rows), tested[~is_finding]])
        shown = shown.head(max_rows)
    else:
        shown = rows_of(table, "perturbation", named_targets(table, perturbations))
    shown = shown.assign(y=np.arange(len(shown)))
    has_verdict = shown["status"].isin(marks)
    with canvas(ax, rows_height(len(shown))) as ax:
        name_rows(ax, row_names(shown), row_label)
        for status, mark in marks.items():
            intervals(ax, shown[shown["status"] == status], *mark, label=status, clip_on=False)
        note_rows(ax, shown["status"].astype(str).mask(has_verdict & shown["value"].notna(), ""))
        if (table["low"] < 0).any():
            zero_line(ax)
        else:
            ax.set_xlim(left=0)
        ax.set_xlabel(with_interval(label))
        title_and_key(ax, f"{title}: {count(has_verdict.sum(), len(tested), noun)}")
    return ax
