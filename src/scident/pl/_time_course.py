"""Responses over time."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from scident._arguments import require_rate
from scident._labels import Labels

from ._marks import estimates, symbol
from ._panel import canvas, title_and_key
from ._style import FOLD_CHANGE, GREY, SERIES, count, short, with_interval
from ._tables import as_genes, named_genes, named_targets, one_group, require_result, rows_of

_RESPONSE = "response in other genes (s.d.)"
_BACKGROUND_LINES = 100
_MAX_TICKS = 8


def time_course(
    result: Any,
    perturbations: Labels | None = None,
    *,
    genes: Labels | None = None,
    group: Hashable | None = None,
    fdr: float = 0.05,
    ax: Axes | None = None,
) -> Axes:
    """Draw targets' responses over time, or their changes in some genes, as lines with 95% intervals.

    Parameters
    ----------
    result
        What :func:`scident.tl.time_course` returned.
    perturbations
        The targets to draw. By default those with the largest response, over the others in grey.
    genes
        Genes or signatures to draw, in place of the whole response. There is room for four lines in all.
    group
        Which group to draw, of a result by group.
    fdr
        A point with a ``qvalue`` up to this is filled.
    ax
        Where to draw. By default, in a new figure.
    """
    require_result(result, "tl.time_course", "gene_points")
    require_rate(fdr=fdr)
    if genes is None and "signature" in result.genes:
        genes = result.gene_points.sort_values("pvalue")["signature"][:1]
    table = result.points if genes is None else as_genes(result.gene_points)
    table = one_group(table, group)
    if genes is not None:
        table = rows_of(table, "gene", named_genes(table, genes))
    table = estimates(table, "response" if genes is None else "log2_fold_change").dropna(subset="value")
    order = result.targets["perturbation"] if genes is None else table.sort_values("pvalue")["perturbation"]
    targets = [*order[order.isin(table["perturbation"])].unique()]
    n_features = 1 if genes is None else table["gene"].nunique()
    shown = (
        targets[: max(len(SERIES) // max(n_features, 1), 1)]
        if perturbations is None
        else named_targets(table, perturbations)
    )
    keys = ["perturbation", *["gene"] * (genes is not None)]
    lines = rows_of(table, "perturbation", shown).groupby(keys, observed=True, sort=False)
    if lines.ngroups > len(SERIES):
        raise ValueError(f"{lines.ngroups} lines are too many for one panel. Name up to {len(SERIES)}.")
    times = np.unique(table["time"])
    key = []
    with canvas(ax, 17) as ax:
        others = targets[len(shown) :][:_BACKGROUND_LINES] if perturbations is None and genes is None else []
        for _, rows in rows_of(table, "perturbation", others).groupby("perturbation"):
            ax.plot(rows["time"], rows["value"], color="#cccccc", linewidth=0.6)
        for (names, rows), (colour, marker) in zip(lines, SERIES, strict=False):
            ax.plot(rows["time"], rows["value"], color=colour, linewidth=1.1)
            ax.vlines(rows["time"], rows["low"], rows["high"], color=colour, linewidth=1.1)
            found = rows["qvalue"] <= fdr
            for some, face in (rows[found], colour), (rows[~found], "white"):
                ax.plot(
                    some["time"], some["value"], marker, color=colour, markerfacecolor=face, markersize=4.5
                )
            key.append(symbol(": ".join(short(name, 16) for name in names), colour, marker))
        key.append(symbol(f"filled: q ≤ {fdr:g}", GREY))
        ax.axhline(0, color="black", linewidth=0.6, zorder=0)
        if 1 < len(times) <= _MAX_TICKS and np.diff(times).min() * 2 * _MAX_TICKS > np.ptp(times):
            ax.set_xticks(times, [f"{time:g}" for time in times])
        ax.set_xlabel(f"time ({result.time_unit})" if result.time_unit else "time")
        ax.set_ylabel(with_interval(_RESPONSE if genes is None else FOLD_CHANGE))
        title_and_key(ax, f"Over time: {count(len(shown), len(targets), 'tested targets')}", key)
    return ax
