"""The pathways of programmes, or of targets."""

from __future__ import annotations

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from scident._arguments import require_rate, require_whole
from scident._labels import Labels

from ._panel import canvas, name_rows, rows_height, title_and_key
from ._style import BLUE, PLAIN, RED, count, short
from ._tables import flat, in_turns, named, row_names, row_noun, rows_of

_PATHWAY_CHARACTERS = 38


def enrichment(
    table: pd.DataFrame,
    names: Labels | None = None,
    *,
    fdr: float = 0.05,
    max_rows: int = 20,
    ax: Axes | None = None,
) -> Axes:
    """Draw the significant gene sets of each programme or target. A longer bar is stronger evidence.

    Parameters
    ----------
    table
        What :func:`scident.tl.enrichment` returned.
    names
        The programmes or targets to draw. By default, all.
    fdr
        A set with a ``qvalue`` up to this is significant.
    max_rows
        Past so many sets, the programmes or targets take turns to bring their best.
    ax
        Where to draw. By default, in a new figure.
    """
    require_rate(fdr=fdr)
    require_whole(1, max_rows=max_rows)
    table = flat(table, "tl.enrichment", "pathway", "list", "pvalue", "qvalue")
    key = "programme" if "programme" in table else "perturbation"
    if names is not None:
        table = rows_of(table, key, named("names", names, table[key], f"the table's {key}s"))
    table = table.assign(owner=row_names(table, key))
    found = table[table["qvalue"] <= fdr].sort_values("pvalue", kind="stable")
    if not len(found):
        raise ValueError(f"No gene set is enriched at fdr={fdr}, so there is nothing to draw.")
    shown = in_turns(found, "owner", max_rows)
    by_evidence = key == "perturbation" and names is None
    shown = rows_of(shown, "owner", (shown if by_evidence else table)["owner"].unique())
    evidence = -np.log10(shown["qvalue"].clip(1e-99).to_numpy())
    with canvas(ax, rows_height(len(shown)), 19) as ax:
        noun = "programme" if key == "programme" else row_noun(table)
        name_rows(ax, shown["owner"].mask(shown["owner"].duplicated(), ""), noun)
        for side, colour in ("up", RED), ("down", BLUE):
            if len(rows := np.flatnonzero(shown["list"] == side)):
                ax.barh(rows, evidence[rows], color=colour, alpha=0.35, label=f"genes that go {side}")
        place = ax.get_yaxis_transform()
        for row, pathway in enumerate(shown["pathway"]):
            text = short(pathway, _PATHWAY_CHARACTERS)
            ax.text(0.01, row, text, transform=place, va="center", clip_on=True, in_layout=False, **PLAIN)
        ax.tick_params(axis="y", length=0)
        ax.set_xlabel("-log10 q-value")
        title_and_key(ax, f"Enrichment: {count(len(shown), len(found), 'significant sets')}")
    return ax
