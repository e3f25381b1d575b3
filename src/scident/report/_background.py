"""What the report says and shows of where the targets act: the findings, and the cells of its maps."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from scident._keys import BLOCKS, CELL_TYPE, IN_SOME_CELLS, MAPS, SHIFT, map_key
from scident._labels import as_list, clean_labels
from scident.pl._style import CATEGORIES, FAINT, STRENGTH

from ._packing import packed_rows
from ._targets import ranked
from ._wording import counted, named, some

if TYPE_CHECKING:
    from ._results import Results

_MAP_CELLS = 20_000
_MAP_COLOURS = 12
_NAMED_MARKERS = 3
# Over this ratio of the two strengths, neither side is said to respond more.
_ALIKE = 0.9


def heterogeneity(results: Results) -> str:
    """Say which responses depend on the cell, and in which cells they are largest."""
    if results.heterogeneity is None:
        return ""
    targets = results.heterogeneity.targets
    if not (n_tested := targets["pvalue"].count()):
        return ""
    parts = [f"{row.Index}{_region(row)}" for row in targets[targets["status"] == IN_SOME_CELLS].itertuples()]
    return (
        f"With no annotation, the response depends on the cell for {len(parts):,} of "
        f"{counted(n_tested, 'tested perturbation')}{named(parts, 3, '; ')}."
    )


def _region(row: Any) -> str:
    if pd.isna(row.strength) or pd.isna(row.strength_elsewhere):
        return ""
    cells = f"the {row.share_responding:.0%} of cells{_high_in(' high in ', row.markers) or ' in one region'}"
    if row.strength_elsewhere > _ALIKE * row.strength:
        return f" (about as large, but different, in {cells})"
    return f" (typical log2 change {row.strength:.2f} in {cells}, and {row.strength_elsewhere:.2f} elsewhere)"


def shifts(results: Results) -> str:
    """Say which targets moved their cells along a gradient, and how much of their change that is."""
    if results.shifts is None or not len(moved := results.shifts[results.shifts["status"] == SHIFT]):
        return ""
    parts = []
    for row in moved.sort_values("share", ascending=False, kind="stable").itertuples():
        way = _high_in("toward cells high in ", row.toward) or _high_in("from cells high in ", row.away_from)
        parts.append(f"{row.Index} ({way}: {row.share:.0%} of its change)")
    opening = f"{counted(len(parts), 'perturbation')} moved cells along a gradient of the controls"
    return f"{opening}{named(parts, 3, '; ')}."


def _high_in(opening: str, markers: Any) -> str:
    return "" if pd.isna(markers) else opening + some(markers.split(", ")[:_NAMED_MARKERS])


def map_data(results: Results) -> dict[str, Any] | None:
    """Return the page's sample of the cells, with the columns by which it can colour them."""
    adata = results.adata
    if adata is None or results.model is None or map_key("scident", BLOCKS[0]) not in adata.obsm:
        return None
    design = results.model.design
    labels = pd.Series(design.read_labels(adata))
    # Half of the room goes to the labels in turns, so that each target of a large screen can be picked out.
    shuffled = labels.dropna().sample(frac=1, random_state=0)
    turn = shuffled.groupby(shuffled, observed=True).cumcount()
    first = turn.nsmallest(_MAP_CELLS // 2).index
    chosen = first.append(shuffled.index).unique()[:_MAP_CELLS]
    rows = shuffled.index[shuffled.index.isin(chosen)].to_numpy()

    keys = {
        "guide": design.guide_key,
        "cell type": design.cell_type_key or CELL_TYPE,
        "responder class": "scident_class_global",
    }
    others = [*as_list(results.groupby), *as_list(design.replicate_key), *design.factor_keys, design.time_key]
    keys |= {key: key for key in others if key is not None and key not in keys.values()}
    colours = {"target": labels.iloc[rows].array} | {
        name: clean_labels(adata.obs[key].iloc[rows]) for name, key in keys.items() if key in adata.obs
    }
    colours = {name: x for name, x in colours.items() if name == "target" or x.dropna().unique().size > 1}
    scales = {}
    if (found := results.programmes) is not None and found.cells is not None:
        cells = found.cells.iloc[rows]
        for name in cells.columns[:_MAP_COLOURS]:
            colours[label := f"programme {found.label(name)}"] = cells[name].to_numpy()
            scales[label] = "activity"
    if results.heterogeneity is not None:
        by_target = results.heterogeneity.cells.groupby("perturbation", sort=False)
        for name, own in [*by_target][:_MAP_COLOURS]:
            colours[label := f"where {name} acts"] = own["response"].reindex(rows).to_numpy()
            scales[label] = f"predicted {STRENGTH}"

    table = pd.DataFrame({f"colour {k}": values for k, values in enumerate(colours.values())})
    kinds = {
        column: "number" if name in scales else "text" for column, name in zip(table, colours, strict=True)
    }
    for block in BLOCKS:
        places = np.asarray(adata.obsm[map_key("scident", block)])[rows]
        table[[f"{block} x", f"{block} y"]] = (places - places.min(axis=0)) / (np.ptp(places, axis=0) + 1e-9)
    return {
        "cells": packed_rows(table, dict.fromkeys(table, "share") | kinds) | {"columns": []},
        "colours": [{"label": name, "scale": scales.get(name)} for name in colours],
        "leading": [design.control[0], *ranked(results).index[: len(CATEGORIES)]],
        "palette": CATEGORIES,
        "faint": FAINT,
        "separator": design.pair_separator,
        "n_cells": int(labels.count()),
        "n_sampled": min(int(adata.uns[MAPS.format("scident")]["n_sampled"]), adata.n_obs),
    }
