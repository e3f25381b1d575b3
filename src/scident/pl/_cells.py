"""Single cells on the maps, where on them a target acts, and which way it moved them."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib import pyplot as plt
from matplotlib.axes import Axes

from scident._arguments import require_choice, require_whole
from scident._keys import BLOCKS, SHIFT, Block, map_key
from scident._labels import Labels, clean_labels, obs_column

from ._marks import estimates, intervals, symbol, zero_line
from ._panel import canvas, colour_bar, name_rows, note_rows, rows_height, title_and_key
from ._style import BLUE, CATEGORIES, FAINT, GREY, MAP_NAMES, STRENGTH, count, distinct, short, with_interval
from ._tables import flat, named, require_result

_SIDE = 22.0
_MAX_POINTS = 50_000
# A column of whole numbers with more values than this is an amount, and no labels.
_MAX_CODES = 50
_OTHERS = "others"


def cells(
    adata: AnnData,
    colour: str | pd.Series,
    *,
    block: Block = "background",
    highlight: Labels | None = None,
    key: str = "scident",
    ax: Axes | None = None,
) -> Axes:
    """Draw the cells on a map of :func:`scident.tl.maps`. Past 50,000, a sample is drawn.

    Parameters
    ----------
    adata
        The cells.
    colour
        An ``obs`` column, such as the target, the cell type, the donor or ``scident_class_global``.
        Or labels or numbers by the cells' names, such as a column of ``Programmes.cells``.
    block
        ``"background"`` places cells by what controls vary in too, and ``"salient"`` by their response.
    highlight
        The labels to colour, such as one target. By default, the ten commonest. Other cells are grey.
    key
        As in :func:`scident.tl.maps`.
    ax
        Where to draw. By default, in a new figure.
    """
    values = colour if isinstance(colour, pd.Series) else obs_column(adata, "colour", colour)
    if not values.index.equals(adata.obs_names):
        values = values.reindex(adata.obs_names)
    name = short(values.name or "value", 24)
    is_count = pd.api.types.is_integer_dtype(values) and values.nunique() > _MAX_CODES
    if highlight is not None or not (is_count or pd.api.types.is_float_dtype(values)):
        labels = pd.Series(clean_labels(values))
        chosen = labels.value_counts().index[: len(CATEGORIES)]
        if highlight is not None:
            chosen = pd.Index(named("highlight", highlight, labels, f"the values of {name}"))
            if len(chosen) > len(CATEGORIES):
                raise ValueError(
                    f"highlight names {len(chosen)} labels, and there are {len(CATEGORIES)} colours."
                )
        values = labels.cat.set_categories([*chosen])
    return _draw(ax, _places(adata, block, key), values, f"{MAP_NAMES[block]} map: {name}", name)


def heterogeneity(
    adata: AnnData, result: Any, perturbation: Hashable, *, key: str = "scident", ax: Axes | None = None
) -> Axes:
    """Draw, on the background map, the response that each cell's place predicts for one target.

    Parameters
    ----------
    adata, key, ax
        As in :func:`cells`.
    result
        What :func:`scident.tl.heterogeneity` returned.
    perturbation
        A target whose response depends on the cell. Its cells and their controls are coloured.
    """
    require_result(result, "tl.heterogeneity", "markers")
    where = "the targets whose response depends on the cell"
    target = named("perturbation", [perturbation], result.cells["perturbation"], where)[0]
    rows = result.cells[result.cells["perturbation"] == target]
    response = rows["response"].reindex(range(adata.n_obs))
    if adata.obs_names.is_unique:  # they may have been subset or reordered since
        response = rows.set_index("cell")["response"].reindex(adata.obs_names)
    title = f"Where {short(target, 24)} acts"
    return _draw(ax, _places(adata, "background", key), response, title, f"predicted {STRENGTH}")


def shifts(table: pd.DataFrame, *, max_rows: int = 20, ax: Axes | None = None) -> Axes:
    """Draw how far targets moved their cells along a gradient, with the markers of the direction.

    Parameters
    ----------
    table
        What :func:`scident.tl.shifts` returned.
    max_rows
        The most targets, from the most significant.
    ax
        Where to draw. By default, in a new figure.
    """
    require_whole(1, max_rows=max_rows)
    table = flat(table, "tl.shifts", "shift", "toward", "status")
    moved = table[table["status"] == SHIFT]
    if not len(moved):
        raise ValueError("No target shifted its cells, so there is nothing to draw.")
    shown = estimates(moved.head(max_rows).sort_values("shift", ascending=False), "shift")
    notes = [
        " ".join(
            f"{short(gene, 10)}{arrow}" for genes, arrow in zip(row, "↑↓", strict=True) for gene in genes[:1]
        )
        for row in shown[["toward", "away_from"]]
        .map(lambda x: [] if pd.isna(x) else x.split(", "))
        .to_numpy()
    ]
    with canvas(ax, rows_height(len(shown)), 12) as ax:
        name_rows(ax, shown["perturbation"], "target")
        intervals(ax, shown.assign(y=np.arange(len(shown))), BLUE)
        note_rows(ax, notes)
        zero_line(ax)
        ax.set_xlabel(with_interval("shift (s.d. of the controls)"))
        title_and_key(ax, f"Shifts: {count(len(shown), len(moved), 'shifted targets')}")
    return ax


def _places(adata: AnnData, block: Block, key: str) -> np.ndarray:
    require_choice("block", block, BLOCKS)
    if map_key(key, block) not in getattr(adata, "obsm", ()):
        raise ValueError("These cells have no map. Run scident.tl.embed, and then scident.tl.maps.")
    return np.asarray(adata.obsm[map_key(key, block)])


def _draw(ax: Axes | None, places: np.ndarray, values: pd.Series, title: str, scale: str) -> Axes:
    """Draw the cells with a value over the others, in a random order, so that no label hides another."""
    order = np.random.default_rng(0).permutation(len(places))
    known = values.notna().to_numpy()
    front, back = (order[side[order]][:_MAX_POINTS] for side in (known, ~known))
    if (n_drawn := len(front) + len(back)) < len(places):
        title += f"\n{count(n_drawn, len(places), 'cells')}"

    def dots(rows: np.ndarray, **colours: Any) -> Any:
        size = np.clip(20_000 / max(len(rows), 1), 3, 12)
        return panel.scatter(places[rows, 0], places[rows, 1], size, linewidths=0, rasterized=True, **colours)

    with canvas(ax, _SIDE, _SIDE) as panel:
        dots(back, color=FAINT)
        panel.set(xticks=[], yticks=[], xlabel="t-SNE 1", ylabel="t-SNE 2")
        key = [symbol(_OTHERS, FAINT, markeredgecolor=GREY)] * bool(len(back))
        if isinstance(values.dtype, pd.CategoricalDtype):
            dots(front, c=np.array(CATEGORIES)[values.cat.codes.to_numpy()[front]])
            names = distinct(values.cat.categories, 20)
            key = [symbol(name, colour) for name, colour in zip(names, CATEGORIES, strict=False)] + key
        elif len(front):
            low, high = np.quantile(numbers := values.to_numpy(float)[front], [0.01, 0.99])
            points = dots(
                front, c=numbers, cmap=plt.get_cmap("viridis"), vmin=min(low, 0), vmax=max(high, 1e-9)
            )
            colour_bar(panel, points, scale, "max")
        title_and_key(panel, title, key)
    return panel
