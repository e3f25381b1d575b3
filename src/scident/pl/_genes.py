"""The genes that targets change."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from scident._arguments import listing, require_rate, require_whole
from scident._labels import Labels, readable

from ._marks import NAMES_IN_A_COLUMN, estimates, heat_map, intervals, name_points, zero_line
from ._panel import HEIGHT, canvas, name_rows, rows_height, title_and_key
from ._style import BLUE, FOLD_CHANGE, GREY, RED, count, short, with_interval
from ._tables import (
    as_genes,
    evidence,
    feature_of,
    flat,
    measure,
    named,
    named_genes,
    one_group,
    prominence,
    row_names,
    row_noun,
    rows_of,
    wide,
)

_COLUMNS = ("perturbation", "gene", "log2_fold_change", "standard_error", "pvalue", "qvalue")
_NAMED_GENES = 10
_MANY_POINTS = 1000


def genes(
    table: pd.DataFrame,
    perturbations: Labels | None = None,
    *,
    genes: Labels | None = None,
    max_targets: int = 20,
    max_genes: int = 16,
    fdr: float = 0.05,
    ax: Axes | None = None,
) -> Axes:
    """Draw genes' fold changes: as a heat map, or with 95% intervals if there is one target or one gene.

    Parameters
    ----------
    table
        What :func:`scident.tl.genes` or :func:`scident.tl.proteins` returned. A table by group gets a row
        for each target and group.
    perturbations
        The targets to draw, in this order. By default, those with the most evidence of a change.
    genes
        The genes to draw, in this order. By default the targets take turns to bring their leading
        ones, which have the largest product of -log10 p and the size of the shrunk log2 fold change.
    max_targets, max_genes
        The most rows and genes, where none are named.
    fdr
        A change with a ``qvalue`` up to this is marked.
    ax
        Where to draw. By default, in a new figure.
    """
    require_whole(1, max_targets=max_targets, max_genes=max_genes)
    require_rate(fdr=fdr)
    feature = feature_of(table)
    table = _gene_table(table)
    wanted = None if genes is None else named_genes(table, genes)
    part = table if wanted is None else table[table["gene"].isin(wanted)]
    totals = evidence(part).groupby(part["perturbation"], observed=True).sum(min_count=1).dropna()
    targets = totals.nlargest(max_targets).index.tolist()
    if perturbations is not None:
        targets = named("perturbations", perturbations, totals.index, "the tested targets")
    part = rows_of(part, "perturbation", targets).dropna(subset="gene")
    part = part.assign(row=row_names(part), found=part["qvalue"] <= fdr)
    if perturbations is None:
        part = part[part["row"].isin(evidence(part).groupby(part["row"]).sum().nlargest(max_targets).index)]
    rows = part["row"].unique()
    part = rows_of(part, "gene", _leading(part, max_genes) if wanted is None else wanted)
    if len(rows) <= 1:
        title = f"{feature.capitalize()}s of {short(rows[0], 60)}" if len(rows) else "No target was tested"
        return _points(ax, part.set_index("gene").rename_axis(feature), title, fdr)
    shown = count(part["perturbation"].nunique(), len(totals), "tested targets")
    if part["gene"].nunique() == 1:
        title = f"{short(part['gene'].iloc[0])}: {shown}"
        return _points(ax, part.set_index("row").rename_axis(row_noun(part)), title, fdr)
    change, qvalue = (wide(part, "row", "gene", c).reindex(rows) for c in ("log2_fold_change", "qvalue"))
    found = qvalue <= fdr
    return heat_map(
        ax,
        change.rename_axis(index=row_noun(part), columns=feature),
        title=f"{feature.capitalize()}s: {shown}",
        scale=measure(part, FOLD_CHANGE),
        dots={f"q ≤ {fdr:g}": found},
        # An uncertain estimate can be huge, and would leave all others pale.
        limit=np.abs(change.to_numpy(float)[found.to_numpy()]).max(initial=0.5),
    )


def signatures(
    table: pd.DataFrame,
    perturbations: Labels | None = None,
    *,
    signatures: Labels | None = None,
    max_targets: int = 20,
    max_signatures: int = 12,
    fdr: float = 0.05,
    ax: Axes | None = None,
) -> Axes:
    """Draw a table of :func:`scident.tl.signatures`, as :func:`genes` draws one of genes."""
    require_whole(1, max_signatures=max_signatures)
    table = flat(table, "tl.signatures", "signature")
    names = table["signature"].dropna().unique()
    # The sets of two collections may differ only in their prefix.
    words = dict(
        zip(names, map(readable, names) if len({*map(readable, names)}) == len(names) else names, strict=True)
    )
    if signatures is not None:
        signatures = [
            words[name]
            for name in named("signatures", signatures, table["signature"], "the tested signatures")
        ]
    table = table.assign(signature=table["signature"].map(words))
    return genes(
        table,
        perturbations,
        genes=signatures,
        max_targets=max_targets,
        max_genes=max_signatures,
        fdr=fdr,
        ax=ax,
    )


def _gene_table(table: pd.DataFrame) -> pd.DataFrame:
    return flat(as_genes(table), "tl.genes", *_COLUMNS)


def _leading(table: pd.DataFrame, n_genes: int) -> pd.Series:
    """Let the rows take turns to bring their best genes, and put each row's genes side by side."""
    table = table.assign(
        place=pd.factorize(table["row"])[0],
        turn=prominence(table).groupby([table["row"], table["found"]]).rank(method="first", ascending=False),
    )
    best = table.sort_values(["found", "turn", "place"], ascending=[False, True, True])
    return best.drop_duplicates("gene").head(n_genes).sort_values(["place", "log2_fold_change"])["gene"]


def _points(ax: Axes | None, table: pd.DataFrame, title: str, fdr: float) -> Axes:
    table = estimates(table, "log2_fold_change").assign(y=np.arange(len(table)))
    found = table["found"]
    with canvas(ax, rows_height(len(table))) as ax:
        name_rows(ax, table.index, table.index.name)
        intervals(ax, table[found & (table["value"] > 0)], RED, label=f"up, q ≤ {fdr:g}")
        intervals(ax, table[found & (table["value"] <= 0)], BLUE, label=f"down, q ≤ {fdr:g}")
        intervals(ax, table[~found], GREY, "x", label="not significant")
        zero_line(ax)
        ax.set_xlabel(with_interval(measure(table, FOLD_CHANGE)))
        title_and_key(ax, title)
    return ax


def volcano(
    table: pd.DataFrame,
    perturbation: Hashable,
    *,
    genes: Labels | None = None,
    group: Hashable | None = None,
    fdr: float = 0.05,
    ax: Axes | None = None,
) -> Axes:
    """Draw one target's genes by fold change and p-value. A labelled gene has its 95% interval.

    Parameters
    ----------
    table
        What :func:`scident.tl.genes` returned.
    perturbation
        The target.
    genes
        The genes to label. By default, the ten most significant within ``fdr``.
    group
        Which group to draw, of a table by group.
    fdr
        A gene with a ``qvalue`` up to this is coloured.
    ax
        Where to draw. By default, in a new figure.
    """
    require_rate(fdr=fdr)
    part = _one_comparison(_gene_table(table), perturbation, group)
    part = estimates(part, "log2_fold_change").sort_values("pvalue", kind="stable")
    part = part.assign(x=part["value"], y=evidence(part), name=part["gene"])
    found = part["qvalue"] <= fdr
    up = part["x"] > 0
    labelled = part[found].head(_NAMED_GENES)
    if genes is not None:
        labelled = rows_of(part, "gene", named_genes(part, genes))
    sides = {"right": labelled[labelled["x"] > 0], "left": labelled[labelled["x"] <= 0]}
    with canvas(ax, HEIGHT * max(1, max(map(len, sides.values())) / NAMES_IN_A_COLUMN)) as ax:
        kinds = (~found, GREY, "not significant"), (found & ~up, BLUE, "down"), (found & up, RED, "up")
        for rows, colour, name in kinds:
            points = part[rows]
            style: dict[str, Any] = {"color": colour, "markersize": 3, "markeredgewidth": 0}
            label = f"{len(points):,} {name}"
            ax.plot(
                points["x"], points["y"], "o", label=label, rasterized=len(points) > _MANY_POINTS, **style
            )
        intervals(
            ax, labelled, "black", markerfacecolor="none", markeredgewidth=0.7, label="with 95% interval"
        )
        zero_line(ax)
        # The names get the outer part of each side.
        longest = max((len(short(name, 15)) for name in labelled["name"]), default=0)
        reach = max(part["x"].abs().max(), 0.1) / (0.95 - 0.052 * longest)
        ax.set(xlim=(-reach, reach), ylim=(0, 1.06 * max(part["y"].max(), 1)))
        for side, points in sides.items():
            name_points(ax, points, side)
        ax.set(xlabel=measure(part, FOLD_CHANGE), ylabel="-log10 p")
        title_and_key(ax, f"{short(row_names(part.head(1)).iloc[0], 60)}: genes at FDR {fdr:g}")
    return ax


def _one_comparison(table: pd.DataFrame, perturbation: Hashable, group: Hashable | None) -> pd.DataFrame:
    """Return the tested genes of one target, in one group if the table has groups."""
    is_tested = table["pvalue"].notna()
    targets = named("perturbation", perturbation, table["perturbation"][is_tested], "the tested targets")
    if len(targets) > 1:
        raise ValueError(f"perturbation names {listing(targets)}. Pass one target, or use pl.genes.")
    return one_group(table[is_tested & (table["perturbation"] == targets[0])], group)
