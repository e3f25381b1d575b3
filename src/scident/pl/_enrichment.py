"""The pathways of programmes, or of targets."""

from __future__ import annotations

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from scident._arguments import require_rate, require_whole

from ._style import BLUE, RED, count, legend, rows_panel, short, title

_PATHWAY_CHARACTERS = 36


def enrichment(table: pd.DataFrame, *, fdr: float = 0.05, max_rows: int = 20) -> Figure:
    """Draw the significant gene sets of :func:`scident.tl.enrichment`, by programme or target.

    Past ``max_rows``, the programmes or targets take turns to bring their best sets.
    """
    require_rate(fdr=fdr)
    require_whole(1, max_rows=max_rows)
    key = "programme" if "programme" in table else "perturbation"
    found = table[table["qvalue"] <= fdr].sort_values("pvalue", kind="stable", ignore_index=True)
    if not len(found):
        raise ValueError(f"No gene set is enriched at fdr={fdr}, so there is nothing to draw.")
    turns = found.groupby(key).cumcount().sort_values(kind="stable")
    shown = found.loc[turns.index[:max_rows].sort_values()]
    owners = pd.Index((table if key == "programme" else shown)[key].unique())
    shown = shown.iloc[np.argsort(owners.get_indexer(shown[key]), kind="stable")]
    figure, ax = rows_panel(shown[key].mask(shown[key].duplicated(), ""))
    evidence = -np.log10(shown["qvalue"].clip(1e-99).to_numpy())
    for side, colour in ("up", RED), ("down", BLUE):
        if len(rows := np.flatnonzero(shown["list"] == side)):
            ax.barh(rows, evidence[rows], color=colour, alpha=0.35, label=f"{side} genes")
    for row, pathway in enumerate(shown["pathway"]):
        text = short(pathway, _PATHWAY_CHARACTERS)
        place = ax.get_yaxis_transform()
        ax.text(
            0.01, row, text, transform=place, va="center", parse_math=False, clip_on=True, in_layout=False
        )
    ax.tick_params(axis="y", length=0)
    ax.set_xlabel("-log10 q-value")
    legend(figure)
    title(figure, count(len(shown), len(found), "enriched gene sets"))
    return figure
