"""The cells on the page's maps, and what it can colour them by."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from scident._keys import BLOCKS, CELL_TYPE, MAPS, map_key
from scident._labels import as_list, clean_labels
from scident._screen import Design
from scident.pl._style import CATEGORIES, FAINT, STRENGTH
from scident.pl._tables import in_turns

from ._packing import packed_rows
from ._targets import ranked

if TYPE_CHECKING:
    from ._results import Results

_MAP_CELLS = 20_000
_MAP_COLOURS = 12


def map_data(results: Results) -> dict[str, Any] | None:
    """Return the page's sample of the cells, with the columns by which it can colour them."""
    adata = results.adata
    if adata is None or results.model is None or map_key("scident", BLOCKS[0]) not in adata.obsm:
        return None
    design = results.model.design
    labels = pd.Series(design.read_labels(adata))
    rows = _sampled(labels)
    named = _annotations(adata.obs.iloc[rows], design, results.groupby)
    # The results' amounts go by position, so they fit only the cells as they were analysed.
    is_unchanged = results.labels is None or results.labels.index.equals(adata.obs_names)
    amounts, scales = _amounts(results, rows) if is_unchanged else ({}, {})
    colours = {"target": labels.iloc[rows].array} | named | amounts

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


def _sampled(labels: pd.Series) -> np.ndarray:
    """Half of the room goes to the labels in turns, so that any target can be picked out."""
    shuffled = labels.dropna().sample(frac=1, random_state=0)
    first = in_turns(shuffled.to_frame("label"), "label", _MAP_CELLS // 2).index
    chosen = first.append(shuffled.index).unique()[:_MAP_CELLS]
    return shuffled.index[shuffled.index.isin(chosen)].to_numpy()


def _annotations(obs: pd.DataFrame, design: Design, groupby: str | None) -> dict[str, Any]:
    """Return the columns that the run knows of, if these cells differ in them."""
    keys = {
        "guide": design.guide_key,
        "cell type": design.cell_type_key or CELL_TYPE,
        "responder class": "scident_class_global",
    }
    others = [*as_list(groupby), *as_list(design.replicate_key), *design.factor_keys, design.time_key]
    keys |= {key: key for key in others if key is not None and key not in keys.values()}
    columns = {name: clean_labels(obs[key]) for name, key in keys.items() if key in obs}
    return {name: x for name, x in columns.items() if x.dropna().unique().size > 1}


def _amounts(results: Results, rows: np.ndarray) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """Return these cells' activities and predicted responses, and the name of each one's scale."""
    colours = {}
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
    return colours, scales
