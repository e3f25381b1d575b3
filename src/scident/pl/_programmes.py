"""Programmes: their genes, and the targets that switch them."""

from __future__ import annotations

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from scident._arguments import require_whole
from scident._labels import match_labels

from ._style import BLUE, RED, count, panel, rows_panel, title


def programmes(result: Any, *, max_rows: int = 30) -> Figure:
    """Draw the hits by programmes, from :func:`scident.tl.programmes`, with lines between clusters.

    Past ``max_rows``, the clusters take turns to bring their strongest targets.
    """
    require_whole(1, max_rows=max_rows)
    clusters = result.clusters
    if not len(clusters):
        raise ValueError("There is no hit with a programme to draw.")
    strength = np.square(result.targets.loc[clusters.index]).sum(axis=1)
    turns = strength.groupby(clusters).rank(ascending=False, method="first").sort_values(kind="stable")
    shown = clusters[clusters.index.isin(turns.index[:max_rows])]
    values = result.targets.loc[shown.index]
    (figure, ax), limit = rows_panel(shown.index), values.abs().max(axis=None)
    x, y = np.arange(values.shape[1] + 1) - 0.5, np.arange(len(values) + 1) - 0.5
    image = ax.pcolormesh(x, y, values, cmap="RdBu_r", vmin=-limit, vmax=limit)
    for row in np.flatnonzero(np.diff(shown)):
        ax.axhline(row + 0.5, color="black", linewidth=0.8)
    step = 1 + values.shape[1] // 14
    ax.set_xticks(range(0, values.shape[1], step), [name.split("_")[-1] for name in values.columns[::step]])
    ax.set_xlabel("programme")
    figure.colorbar(image, label="shift from controls", aspect=max(8, len(shown)))
    title(figure, count(len(shown), len(clusters), "clustered hits"))
    return figure


def programme_genes(result: Any, programme: str = "salient_1", *, max_genes: int = 20) -> Figure:
    """Draw the leading genes of one programme of :func:`scident.tl.programmes`."""
    require_whole(1, max_genes=max_genes)
    name = match_labels("programme", programme, result.targets.columns, "the programmes")[0]
    genes = result.genes[result.genes["programme"] == name]
    if "probability" in genes and genes["list"].notna().any():
        genes = genes.dropna(subset="list")
    top = genes.head(max_genes).sort_values("score", ascending=False)
    figure, ax = rows_panel(top["gene"])
    ax.barh(range(len(top)), top["score"], color=np.where(top["score"] > 0, RED, BLUE))
    ax.set_xlabel("change per step (gene's s.d.)")
    title(figure, f"Genes of {name}")
    return figure


def compare_programmes(result: Any) -> Figure:
    """Draw the correlations of :func:`scident.tl.compare_programmes`, with a dot on each shared pair."""
    values = result.correlations
    if not values.size:
        raise ValueError("One of the screens has no programme, so there is nothing to draw.")
    figure, ax = panel(3.8)
    x = np.arange(values.shape[1] + 1) + 0.5
    y = np.arange(len(values) + 1) + 0.5
    image = ax.pcolormesh(x, y, values, cmap="RdBu_r", vmin=-1, vmax=1)
    shared = result.matches[result.matches["status"] == "shared"]
    columns = values.columns.get_indexer(shared["programme_b"]) + 1
    rows = values.index.get_indexer(shared["programme_a"]) + 1
    ax.scatter(columns, rows, color="white", edgecolors="black")
    ax.set_xticks(range(1, values.shape[1] + 1, 1 + values.shape[1] // 14))
    ax.set_yticks(range(1, len(values) + 1, 1 + len(values) // 14))
    ax.invert_yaxis()
    ax.set(xlabel="programme of screen b", ylabel="programme of screen a")
    figure.colorbar(image, label="correlation of gene weights")
    title(figure, f"Shared programmes: {len(shared)}")
    return figure
