"""Each donor's effect, and how the samples lie to each other."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes

from scident._arguments import require_whole, rounded
from scident._labels import clean_labels, obs_column

from ._marks import estimates, intervals, symbol, zero_line
from ._panel import canvas, name_rows, note_rows, rows_height, title_and_key
from ._style import BLUE, DISTANCE, FOLD_CHANGE, GREY, PLAIN, RED, SERIES, short, with_interval
from ._tables import as_genes, named_genes, named_targets, one_group, require_result, rows_of

_NAMED_SAMPLES = 24


def replicates(
    result: Any,
    perturbation: Hashable | None = None,
    *,
    gene: str | None = None,
    group: Hashable | None = None,
    max_rows: int = 40,
    ax: Axes | None = None,
) -> Axes:
    """Draw a forest plot: a hit's effect in each replicate, or its change in one gene, with 95% intervals.

    Beside a gene's rows are its counts in a cell of median depth, in the controls and with the perturbation.

    Parameters
    ----------
    result
        What :func:`scident.tl.replicates` returned.
    perturbation
        The target. By default, the first.
    gene
        The gene or the signature. By default, the target's whole effect is drawn.
    group
        Which group to draw, of a result by group.
    max_rows
        Past so many replicates, an even sample of them is drawn, in the order of their effects.
    ax
        Where to draw. By default, in a new figure.
    """
    require_result(result, "tl.replicates", "hits")
    require_whole(2, max_rows=max_rows)
    table = result.hits if gene is None else as_genes(result.genes)
    if gene is not None:
        if not len(table) or gene not in {*table["gene"], *table.get("gene_id", ())}:
            raise ValueError(
                f"No target changed {gene!r}. To draw it, name it in gene_list of tl.replicates."
            )
        table = rows_of(table, "gene", named_genes(table, gene))
    if not len(table):
        raise ValueError("There is no hit, so there is nothing to draw.")
    targets = table["perturbation"][:1] if perturbation is None else named_targets(table, [perturbation])
    table = one_group(rows_of(table, "perturbation", targets), group)
    first = table.iloc[0]
    if len(table) > max_rows:
        table = table.sort_values("effect" if gene is None else "log2_fold_change")
        table = table.iloc[np.linspace(0, len(table) - 1, max_rows).round().astype(int)]
    table = estimates(table, "effect" if gene is None else "log2_fold_change").assign(y=np.arange(len(table)))
    agrees = (
        table["agreement"] > 0 if gene is None else table["value"] * first["overall_log2_fold_change"] > 0
    )
    with canvas(ax, rows_height(len(table) + (gene is not None))) as ax:
        name_rows(ax, [*table["replicate"], *["all"] * (gene is not None)], "replicate")
        intervals(ax, table[agrees], BLUE, label="agrees")
        intervals(ax, table[~agrees], RED, "x", label="does not agree")
        if gene is None:
            ax.set_xlim(left=0)
        else:
            overall = {
                "change": first["overall_log2_fold_change"],
                "standard_error": first["overall_standard_error"],
            }
            intervals(ax, estimates(pd.DataFrame(overall | {"y": [len(table)]}), "change"), "black", "D")
            zero_line(ax)
        ax.set_xlabel(with_interval(DISTANCE if gene is None else FOLD_CHANGE))
        entries = ax.get_legend_handles_labels()[0]
        if "mean" in table:
            note_rows(
                ax, (f"{rounded(row.mean_control)} → {rounded(row.mean)}" for row in table.itertuples())
            )
            entries.append(symbol("right: counts in a cell, controls → perturbed", marker="none"))
        subject = " with ".join(
            map(short, [*[first.get("gene")] * (gene is not None), first["perturbation"]])
        )
        where = f" in {short(first['group'])}" if "group" in table else ""
        title_and_key(ax, f"{subject}{where}: {first['n_agree']} of {first['n_replicates']} agree", entries)
    return ax


def pseudobulk(
    samples: AnnData, *, color: str = "perturbation", label: str | None = None, ax: Axes | None = None
) -> Axes:
    """Draw the samples by their first two principal components, to find an outlier or a batch.

    Parameters
    ----------
    samples
        What :func:`scident.tl.pseudobulk` returned.
    color
        The column to colour by. Past four values, the first three are coloured and the others are grey.
    label
        A column to write beside each point, if there are few.
    ax
        Where to draw. By default, in a new figure.
    """
    if not isinstance(samples, AnnData) or "pca" not in samples.uns or "size_factor" not in samples.obs:
        raise TypeError(f"Found a {type(samples).__name__}. Pass what scident.tl.pseudobulk returned.")
    points = np.pad(samples.obsm["X_pca"], [(0, 0), (0, 1)])[:, :2]
    column = obs_column(samples, "color", color)
    values = np.asarray(clean_labels(column))
    names = [*clean_labels(column.sort_values()).dropna().unique()]
    names = names[: len(SERIES) - (len(names) > len(SERIES))]
    with canvas(ax) as ax:
        if not (is_named := np.isin(values, names)).all():
            ax.plot(*points[~is_named].T, ".", color=GREY, label="others")
        for name, (colour, marker) in zip(names, SERIES, strict=False):
            ax.plot(*points[values == name].T, marker, color=colour, markersize=4.5, label=short(name))
        if label is not None and len(points) <= _NAMED_SAMPLES:
            for name, point in zip(obs_column(samples, "label", label), points, strict=True):
                ax.annotate(short(name, 12), point, (3, 3), textcoords="offset points", **PLAIN)
        shares = np.r_[samples.uns["pca"]["variance_ratio"], 0]
        ax.set(
            xlabel=f"component 1 ({shares[0]:.0%} of the variance)", ylabel=f"component 2 ({shares[1]:.0%})"
        )
        title_and_key(ax, f"{len(points):,} samples")
    return ax
