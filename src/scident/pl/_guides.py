"""Whether each guide worked: its own gene, and the share of its cells that responded."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from scident._arguments import listing, require_whole
from scident._keys import FAILED, MIN_SEPARATION, MIN_TARGET_CELLS, PHENOTYPE
from scident._labels import Labels

from ._marks import intervals, zero_line
from ._panel import ROW, canvas, name_rows, note_rows, rows_height, stripe_rows, title_and_key
from ._style import BLUE, GREEN, GREY, RED, count, with_interval
from ._tables import flat, named_targets, one_group, require_result, row_names, row_noun, rows_of

_OWN = {"own_log2_fold_change": "value", "own_low": "low", "own_high": "high"}
_ONLY_OWN = "own gene only"
_OTHER = "other verdict"
_MARKS = {PHENOTYPE: (BLUE, "o"), _ONLY_OWN: (GREEN, "s"), FAILED: (RED, "X"), _OTHER: (GREY, "^")}


def guides(
    result: Any,
    perturbations: Labels | None = None,
    *,
    group: Hashable | None = None,
    max_rows: int = 30,
    ax: Axes | None = None,
) -> Axes:
    """Draw how much each guide changed its target's own gene, with a 95% interval and the guide's verdict.

    Parameters
    ----------
    result
        What :func:`scident.tl.guides` returned.
    perturbations
        The targets whose guides to draw, each in a row with its name. By default a target has one row.
    group
        Which group to draw, of a result by group.
    max_rows
        The most targets, if none is named. Those with failed guides come first.
    ax
        Where to draw. By default, in a new figure.
    """
    require_whole(1, max_rows=max_rows)
    require_result(result, "tl.guides", "modality")
    targets, every = (one_group(flat(x, "tl.guides"), group) for x in (result.targets, result.guides))
    measured = targets.dropna(subset="own_log2_fold_change")
    if perturbations is None:
        if not len(measured):
            raise ValueError("No target's own gene was measured, so there is nothing to draw.")
        shown = measured.nlargest(max_rows, "n_failed").sort_values("own_log2_fold_change")
        table = rows_of(every, "perturbation", shown["perturbation"])
        table = table.dropna(subset="own_log2_fold_change")
        table = table.assign(y=_spread(table["perturbation"], shown["perturbation"]))
        names = list(map(_with_gene, shown["perturbation"], shown["own_gene"]))
        row = ROW * np.clip(0.45 * len(table) / len(shown), 1, 2.2 if len(shown) < 12 else 1.3)
        title = f"Guides: {count(len(shown), len(measured), 'measured targets')}"
    else:
        wanted = named_targets(targets, perturbations)
        table = rows_of(every, "perturbation", wanted)
        table = table.assign(y=np.arange(len(table)))
        names = table["guide"].tolist()
        if len(wanted) > 1:
            names = list(map(_with_gene, names, table["perturbation"]))
        row = ROW
        title = f"Guides of {listing(wanted, 3)}"
    table = table.rename(columns=_OWN)
    verdict = table["verdict"].astype(str)
    kind = verdict.mask(verdict.str.endswith("no other effect"), _ONLY_OWN)
    kind = kind.where(kind.isin(_MARKS), _OTHER)
    with canvas(ax, rows_height(len(names), row)) as ax:
        name_rows(ax, names, "target" if perturbations is None else "guide")
        for label, mark in _MARKS.items():
            intervals(ax, table[kind == label], *mark, label=label, markersize=4)
        if perturbations is None:
            stripe_rows(ax, len(names))
        else:
            notes = verdict.where((kind == _OTHER) | table["value"].isna(), "")
            note_rows(ax, notes.replace(PHENOTYPE, f"{PHENOTYPE}; gene not measured"))
        zero_line(ax)
        ax.set_xlabel(with_interval("log2 fold change of own gene"))
        title_and_key(ax, title)
    return ax


def _with_gene(name: str, gene: str) -> str:
    """Name the gene beside a label that does not show it, such as an identifier."""
    return name if gene.casefold() in name.casefold() else f"{gene} ({name})"


def _spread(owners: pd.Series, rows: pd.Series) -> np.ndarray:
    """Return heights that spread the guides of each row evenly over it."""
    siblings = owners.groupby(owners)
    offset = (siblings.cumcount() + 0.5) / siblings.transform("size") - 0.5
    return pd.Index(rows).get_indexer(owners) + 0.7 * offset.to_numpy()


def working_guides(result: Any, *, fdr: float = 0.05, ax: Axes | None = None) -> Axes:
    """Draw each changed gene's fold change among the working guides, against that with all guides.

    ``result`` is what :func:`scident.tl.working_guides` returned. Only targets that lost a guide are drawn.
    """
    require_result(result, "tl.working_guides", "genes")
    targets = result.targets.index[result.targets["left_out"].notna()]
    genes = result.genes[result.genes["perturbation"].isin(targets)]
    plain, chosen = (genes[name] <= fdr for name in ("qvalue", "qvalue_working"))
    with canvas(ax) as ax:
        for rows, colour, label in (
            (plain, GREY, "found with all guides"),
            (chosen & ~plain, RED, "newly found"),
        ):
            changes = genes.loc[rows, ["log2_fold_change", "log2_fold_change_working"]].to_numpy(float).T
            ax.plot(*changes, "o", color=colour, markersize=3, label=label, rasterized=rows.sum() > 1000)
        ax.axline((0, 0), slope=1, color="black", linewidth=0.6, zorder=0)
        ax.set(xlabel="log2 fold change, all guides", ylabel="log2 fold change, working guides")
        title_and_key(ax, f"Without weak guides: {count(len(targets), len(result.targets), 'targets')}")
    return ax


def responders(
    result: Any, perturbations: Labels | None = None, *, max_rows: int = 30, ax: Axes | None = None
) -> Axes:
    """Draw the share of cells that responded: a bar for each target, and a point for each of its guides.

    Parameters
    ----------
    result
        What :func:`scident.tl.responders` returned.
    perturbations
        The targets to draw, in this order. By default, those whose responders stand out enough to be counted.
    max_rows
        The most rows, if no target is named.
    ax
        Where to draw. By default, in a new figure.
    """
    require_whole(1, max_rows=max_rows)
    require_result(result, "tl.responders", "cells")
    targets = flat(result.targets, "tl.responders")
    clear = targets[targets["separation"] >= MIN_SEPARATION]
    shown = clear.nlargest(max_rows, "separation").sort_values("efficiency", ascending=False)
    if perturbations is not None:
        shown = rows_of(targets, "perturbation", named_targets(targets, perturbations))
    names = row_names(shown)
    is_clear = shown["separation"] >= MIN_SEPARATION
    guides = result.guides.assign(row=row_names(result.guides))
    guides = guides[guides["row"].isin(names[is_clear]) & (guides["n_cells"] >= MIN_TARGET_CELLS)]
    with canvas(ax, rows_height(len(shown))) as ax:
        name_rows(ax, names, row_noun(shown))
        if is_clear.any():
            shares = 100 * shown["efficiency"][is_clear]
            ax.barh(np.flatnonzero(is_clear), shares, color=GREY, alpha=0.4, label="all of a target's cells")
        if guides["row"].duplicated().any():
            y = _spread(guides["row"], names)
            ax.plot(
                100 * guides["efficiency"], y, "o", color=BLUE, markersize=3, label="guide", clip_on=False
            )
        reasons = np.where(shown["separation"].isna(), "not scored", "too weak to count")
        note_rows(ax, np.where(is_clear, "", reasons))
        ax.set(xlim=(0, 100), xlabel="cells that responded (%)")
        title_and_key(ax, f"Responders: {count(is_clear.sum(), len(clear), 'clear responses')}")
    return ax
