"""Responses and abundances in each group of cells, such as a cell type."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from scident._arguments import require_rate, require_whole
from scident._keys import CONTROL_GUIDE, HIT, MIX
from scident._labels import Labels

from ._marks import estimates, heat_map, intervals, symbol, zero_line
from ._panel import ROW, canvas, name_rows, note_rows, rows_height, stripe_rows, title_and_key
from ._style import ACTIVITY, FOLD_CHANGE, SERIES, STRENGTH, count, short, with_interval
from ._tables import as_genes, flat, measure, named, named_genes, named_targets, rows_of, wide

_HALF: dict[str, Any] = {"fillstyle": "left", "markerfacecoloralt": "white"}
_RATIO = "log2 change in ratio to others"


@dataclass(frozen=True)
class _Measure:
    """What is drawn: its label, what makes it significant, and whether it can be negative."""

    label: str
    found: str
    signed: bool = True


def groups(
    table: pd.DataFrame,
    perturbations: Labels | None = None,
    *,
    genes: Labels | None = None,
    programmes: Labels | None = None,
    max_rows: int = 20,
    fdr: float = 0.05,
    ax: Axes | None = None,
) -> Axes:
    """Draw a response in each group of cells: targets' strengths, genes' fold changes or activities.

    Up to four responses are drawn as points, and more as a heat map. A star marks a response that differs
    between the groups. Genes and programmes have 95% intervals. A target is drawn by its ``strength``, the
    root mean square (r.m.s.) log2 fold change, since the unit of its ``effect`` differs between groups.

    Parameters
    ----------
    table
        What :func:`scident.tl.hits`, :func:`scident.tl.genes` or their kin returned with ``groupby``, or the
        ``activities`` of :func:`scident.tl.programmes` with ``groupby``.
    perturbations, genes, programmes
        What to draw, in this order. What is not named is chosen by how surely it differs between the groups.
    max_rows
        The most responses, unless all are named.
    fdr
        The false discovery rate for the stars, and for genes within a group.
    ax
        Where to draw. By default, in a new figure.
    """
    require_whole(1, max_rows=max_rows)
    require_rate(fdr=fdr)
    source = "tl.hits or tl.genes with groupby, or the activities of tl.programmes with groupby"
    table = flat(as_genes(table), source, "perturbation", "group")
    if "reference_group" not in table:
        flat(table, source, "pvalue_differs", "qvalue_differs")
    for key, names in ("gene", genes), ("programme", programmes):
        if names is not None and key not in table:
            raise ValueError(f"{key}s={names!r}, but the table has no {key}s. Pass one from tl.{key}s.")
    if perturbations is not None:
        table = rows_of(table, "perturbation", named_targets(table, perturbations))
    if genes is not None:
        table = rows_of(table, "gene", named_genes(table, genes))
    if programmes is not None:
        wanted = named("programmes", programmes, table["programme"], "the programmes")
        table = rows_of(table, "programme", wanted)
    keys = ["perturbation", *(key for key in ("gene", "programme") if key in table)]
    if "effect" in table:
        table = table[table["status"] != CONTROL_GUIDE]
    response = table.groupby(keys, observed=True, sort=False).ngroup()
    features_named = len(keys) == 1 or genes is not None or programmes is not None
    order = response[response >= 0].unique()
    n_responses = len(order)
    if not features_named or (perturbations is None and table["perturbation"].nunique() > 1):
        order = _leading(table, response, max_rows)
    shown = rows_of(table[response.isin(order)].assign(response=response), "response", order)
    shown, drawn = _measured(shown, fdr)
    drawn = replace(drawn, label=measure(shown, drawn.label))
    varying = [key for key in keys if shown[key].nunique() > 1] or keys[-1:]
    names = [": ".join(map(str, row)) for row in shown[varying].itertuples(index=False)]
    differs = (
        (shown.get("qvalue_differs", shown["value"] * np.nan) <= fdr)
        .groupby(shown["response"])
        .transform("any")
    )
    shown = shown.assign(
        name=[f"{short(name, 28)}{' *' * star}" for name, star in zip(names, differs, strict=True)]
    )
    common = [short(shown[key].iloc[0]) for key in keys if key not in varying and len(shown)]
    title = f"{', '.join(common) or 'Responses'} by group"
    if len(order) < n_responses:
        title += f": {len(order)} of {n_responses:,}"
    if differs.any():
        title += f"\n* differs between groups, q ≤ {fdr:g}"
    return _by_group(ax, shown, drawn, " and ".join(varying).replace("perturbation", "target"), title)


def _leading(table: pd.DataFrame, response: pd.Series, n_rows: int) -> pd.Index:
    """Return the responses that differ most surely between the groups, or else are the most significant."""
    columns = [column for column in ("pvalue_differs", "pvalue") if column in table]
    best = table[columns][response >= 0].groupby(response).min()
    return best.sort_values(columns).index[:n_rows]


def _measured(table: pd.DataFrame, fdr: float) -> tuple[pd.DataFrame, _Measure]:
    """Add each row's estimate, and whether it is significant."""
    if "effect" in table:
        table = table.assign(value=table["strength"], low=np.nan, high=np.nan, found=table["status"] == HIT)
        return table, _Measure(STRENGTH, HIT, signed=False)
    if "activity" in table:
        table = estimates(table, "activity")
        return table.assign(found=table["low"] * table["high"] > 0), _Measure(ACTIVITY, "interval excludes 0")
    table = estimates(table, "log2_fold_change")
    return table.assign(found=table["qvalue"] <= fdr), _Measure(FOLD_CHANGE, f"q ≤ {fdr:g}")


def abundance(
    table: pd.DataFrame, perturbations: Labels | None = None, *, max_rows: int = 20, ax: Axes | None = None
) -> Axes:
    """Draw how much more or less abundant each group of cells is under each target.

    The change is that of a group's ratio to the groups that kept their proportions, so one group's growth is
    not drawn as every other's fall. Up to four targets are points with 95% intervals, and more a heat map.

    Parameters
    ----------
    table
        What :func:`scident.tl.abundance` returned.
    perturbations
        The targets to draw, in this order. By default, the ``max_rows`` with the most significant change.
    ax
        Where to draw. By default, in a new figure.
    """
    require_whole(1, max_rows=max_rows)
    table = flat(table, "tl.abundance", "perturbation", "group", "share_control", "log2_fold_change")
    best = table.groupby("perturbation", observed=True)["pvalue"].min().dropna()
    targets = best.nsmallest(max_rows).index if perturbations is None else named_targets(table, perturbations)
    shown = estimates(rows_of(table, "perturbation", targets), "log2_fold_change")
    shown = shown.assign(
        response=shown["perturbation"], name=shown["perturbation"], found=shown["status"].isin(["up", "down"])
    )
    title = f"Abundance: {count(best.index.isin(targets).sum(), len(best), 'tested targets')}"
    return _by_group(ax, shown, _Measure(_RATIO, "significant"), "target", title)


def _by_group(ax: Axes | None, table: pd.DataFrame, measure: _Measure, noun: str, title: str) -> Axes:
    """Draw each ``response``, under its ``name``, in each ``group``."""
    names = table.drop_duplicates("response").set_index("response")["name"]
    table = table.assign(mixed=table["status"] == MIX if "status" in table else False)
    if len(names) > len(SERIES):
        values = wide(table, "response", "group", "value")
        found = wide(table, "response", "group", "found").eq(True).to_numpy()
        dots = {measure.found: found}
        if table["mixed"].any():
            dots[MIX] = wide(table, "response", "group", "mixed").eq(True)
        return heat_map(
            ax,
            values.set_axis(names.to_numpy()).rename_axis(index=noun, columns="group"),
            title=title,
            scale=measure.label,
            dots=dots,
            # An uncertain estimate can be huge, and would leave all others pale.
            limit=np.nanmax(np.abs(values.to_numpy(float)[found]), initial=1),
            signed=measure.signed,
        )
    rows = pd.Index(table["group"].astype(object).unique())
    key = []
    with canvas(ax, rows_height(len(rows), ROW * max(1, 0.55 * len(names)))) as ax:
        name_rows(ax, rows, "group")
        for place, ((response, name), (colour, marker)) in enumerate(
            zip(names.items(), SERIES, strict=False)
        ):
            part = table[table["response"] == response]
            offset = 0.8 * ((place + 0.5) / len(names) - 0.5)
            part = part.assign(y=rows.get_indexer(part["group"].astype(object)) + offset)
            intervals(ax, part[part["found"]], colour, marker, clip_on=False)
            intervals(ax, part[part["mixed"]], colour, marker, clip_on=False, **_HALF)
            intervals(
                ax,
                part[~part["found"] & ~part["mixed"]],
                colour,
                marker,
                clip_on=False,
                markerfacecolor="white",
            )
            key.append(symbol(short(name), colour, marker))
        if len(table):
            key.append(symbol(f"filled: {measure.found}"))
        if table["mixed"].any():
            key.append(symbol(f"half: {MIX}", **_HALF))
        stripe_rows(ax, len(rows))
        tested = table["group"][table["value"].notna()]
        if len(names) == 1 and "status" in table:
            note_rows(ax, np.where(rows.isin(tested), "", table["status"]))
        else:
            note_rows(ax, np.where(rows.isin(tested), "", "not tested"))
        if measure.signed:
            zero_line(ax)
        else:
            ax.set_xlim(left=0)
        ax.set_xlabel(with_interval(measure.label) if table["low"].count() else measure.label)
        title_and_key(ax, title, key)
    return ax
