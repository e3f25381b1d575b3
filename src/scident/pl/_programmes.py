"""Programmes: their genes, and the targets that switch them."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from scident._arguments import require_whole
from scident._labels import Labels

from ._marks import estimates, heat_map, intervals, zero_line
from ._panel import canvas, name_rows, note_rows, rows_height, title_and_key
from ._style import ACTIVITY, BLUE, GREY, RED, count, short, with_interval
from ._tables import in_turns, named, named_genes, named_targets, require_result, row_names, row_noun, rows_of


def programmes(
    result: Any,
    perturbations: Labels | None = None,
    *,
    programme: str | None = None,
    max_rows: int = 30,
    ax: Axes | None = None,
) -> Axes:
    """Draw which targets switch which programmes, with lines between the clusters of targets that act alike.

    Parameters
    ----------
    result
        What :func:`scident.tl.programmes` returned.
    perturbations
        The targets to draw, in this order. By default, the hits that have a cluster.
    programme
        Draw only this programme, as the targets' activities with their 95% intervals.
    max_rows
        The most targets, if none is named. The clusters take turns to bring their strongest.
    ax
        Where to draw. By default, in a new figure.
    """
    require_whole(1, max_rows=max_rows)
    require_result(result, "tl.programmes", "clusters")
    if programme is not None:
        return _activities(ax, result, _programme(result, programme), perturbations, max_rows)
    clusters = result.clusters
    if not result.targets.size or (perturbations is None and not len(clusters)):
        raise ValueError("There is no hit with a programme to draw.")
    if perturbations is None:
        strength = np.square(result.targets.loc[clusters.index]).sum(axis=1).sort_values(ascending=False)
        chosen = in_turns(clusters[strength.index].to_frame("cluster"), "cluster", max_rows)
        targets = clusters.index[clusters.index.isin(chosen.index)]
        title = count(len(targets), len(clusters), "clustered hits")
    else:
        targets = named("perturbations", perturbations, result.targets.index, "the screen's targets")
        title = count(len(targets), len(result.targets), "targets")
    numbers = clusters.reindex(targets, fill_value=0).to_numpy(int)
    blocks = np.split(np.arange(len(numbers)), np.flatnonzero(np.diff(numbers)) + 1)
    names = result.cluster_names
    genes = result.overview()["name"]
    values = result.targets.loc[targets].rename(
        columns=lambda name: f"{name}: {result.cautions.get(name) or ' '.join(genes[name].split()[:2])}"
    )
    ax = heat_map(
        ax,
        values.rename_axis(index="target", columns="programme"),
        title=f"Programmes: {title}",
        scale=ACTIVITY,
        colours="PRGn",
        notes=[(rows.mean(), short(names[targets[rows[0]]])) for rows in blocks if targets[rows[0]] in names],
    )
    for rows in blocks[1:]:
        ax.axhline(rows[0] - 0.5, color="black", linewidth=0.6)
    return ax


def _programme(result: Any, programme: str) -> str:
    return named("programme", programme, result.targets.columns, "the programmes")[0]


def _activities(ax: Axes | None, result: Any, name: str, perturbations: Labels | None, max_rows: int) -> Axes:
    if result.activities is None:
        raise ValueError(
            "These programmes were decoded from a model, and have no intervals. Leave programme out."
        )
    table = estimates(result.activities[result.activities["programme"] == name], "activity")
    tested = table.dropna(subset="value")
    if perturbations is None:
        # The end of an interval that is nearer to zero ranks a sure effect above a noisy one.
        least = np.maximum(tested["low"], -tested["high"])
        shown = tested.loc[least.nlargest(max_rows).index].sort_values("value", ascending=False)
    else:
        shown = rows_of(table, "perturbation", named_targets(table, perturbations))
    shown = shown.assign(y=np.arange(len(shown)))
    with canvas(ax, rows_height(len(shown))) as ax:
        name_rows(ax, row_names(shown), row_noun(shown))
        intervals(ax, shown, BLUE)
        note_rows(ax, np.where(shown["value"].isna(), "not tested", ""))
        zero_line(ax)
        ax.set_xlabel(with_interval(ACTIVITY))
        n_shown = shown.dropna(subset="value")["perturbation"].nunique()
        targets = count(n_shown, tested["perturbation"].nunique(), "tested targets").capitalize()
        title_and_key(ax, f"{result.label(name)}: {result.overview()['name'][name]}\n{targets}")
    return ax


def programme_genes(
    result: Any,
    programme: str = "salient_1",
    *,
    genes: Labels | None = None,
    max_genes: int = 20,
    ax: Axes | None = None,
) -> Axes:
    """Draw the genes that rise and fall when one programme is switched on.

    Parameters
    ----------
    result
        What :func:`scident.tl.programmes` returned.
    programme
        The programme's name.
    genes
        The genes to draw, in this order. By default, the programme's ``max_genes`` strongest.
    ax
        Where to draw. By default, in a new figure.
    """
    require_whole(1, max_genes=max_genes)
    require_result(result, "tl.programmes", "clusters")
    name = _programme(result, programme)
    table = result.genes[result.genes["programme"] == name]
    if genes is None:
        listed = table.dropna(subset="list") if table["list"].notna().any() else table
        shown = listed.head(max_genes).sort_values("log2_fold_change", ascending=False)
    else:
        shown = rows_of(table, "gene", named_genes(table, genes))
    kinds = shown["list"].astype(object).fillna("not listed")
    with canvas(ax, rows_height(len(shown))) as ax:
        name_rows(ax, shown["gene"], "gene")
        for kind, colour in ("up", RED), ("down", BLUE), ("not listed", GREY):
            if len(rows := np.flatnonzero(kinds == kind)):
                ax.barh(rows, shown["log2_fold_change"].iloc[rows], color=colour, label=kind)
        zero_line(ax)
        ax.set_xlabel("log2 fold change\nat an activity of 1")
        title_and_key(ax, f"Genes of {result.label(name)}")
    return ax


def compare_programmes(result: Any, *, ax: Axes | None = None) -> Axes:
    """Draw how alike the programmes of two screens are, with a dot on each shared pair.

    Parameters
    ----------
    result
        What :func:`scident.tl.compare_programmes` returned.
    ax
        Where to draw. By default, in a new figure.
    """
    require_result(result, "tl.compare_programmes", "correlations")
    values = result.correlations
    if not values.size:
        raise ValueError("One of the screens has no programme, so there is nothing to draw.")
    shared = result.matches[result.matches["status"] == "shared"]
    dots = pd.DataFrame(False, values.index, values.columns)
    for a, b in zip(shared["programme_a"], shared["programme_b"], strict=True):
        dots.loc[a, b] = True
    return heat_map(
        ax,
        values.rename_axis(index="programme of screen a", columns="programme of screen b"),
        title=f"Shared programmes: {len(shared)}",
        scale="correlation of gene weights",
        dots={"shared": dots},
        limit=1 + 1e-6,
    )
