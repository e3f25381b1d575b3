"""Fitting a frame: to the labels, or to states that are found without them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
from anndata import AnnData

from scident._effects import Engine, evenly_deep
from scident._keys import FEW_CELLS, axis_names
from scident._screen import CellTable, Design, FittedDesign, Layout, Screen, Stream, warn_if_confounded
from scident._selection import Cells

from ._axes import Axes, find_axes, map_to_means
from ._background import Background
from ._cell_types import CellTypes
from ._factors import MAX_LABELS, Factors, distinct, find_factors, state_factors
from ._frame import MAX_AXES, Frame, by_label
from ._nuisance import explained_labels, suspects
from ._states import find_states
from ._summary import Summary

# A model takes this many of the programmes' genes at most, beside its own.
_MAX_ADDED_GENES = 1000
# States are found in a dense sample: so many cells, and the most often detected genes.
_STATE_CELLS = 20_000
_STATE_GENES = 1000
_STATE_STRATA = 20


def fit_frame(
    adata: AnnData,
    design: Design,
    indices: Cells = None,
    max_axes: int = MAX_AXES,
    *,
    use_labels: bool = True,
    engine: Engine | None = None,
) -> Frame:
    """Do the work of :meth:`Frame.fit`. An ``engine`` of the same cells spares it their tests."""
    layout = by_label(adata, design, indices)
    warn_if_confounded(design, layout.not_estimable())
    fitted = FittedDesign.learn(adata, design)
    cells = fitted.read(adata, layout.rows)
    rows = cells.shuffled(layout.rows)
    inputs = adata, fitted, cells, rows, CellTypes(cells, rows), max_axes
    return fit_to_labels(*inputs, engine=engine, every_label=True) if use_labels else fit_to_states(*inputs)


def fit_to_labels(
    adata: AnnData,
    design: FittedDesign,
    cells: CellTable,
    rows: np.ndarray,
    types: CellTypes,
    max_axes: int,
    *,
    add_genes: bool = True,
    engine: Engine | None = None,
    every_label: bool = False,
) -> Frame:
    """Fit a frame to shuffled rows. Its linear map takes the design's genes, and the programmes'.

    An ``engine`` of the same cells is used if it compares them as the frame does. Without ``every_label``,
    a large screen's genes are tested only in the labels that the frame may place.
    """
    if engine is None or types.differ or engine.screen.moi != "low":
        engine = Engine(Screen(adata, design.by_label(), rows, types.codes(rows)))
    n_added = _MAX_ADDED_GENES * add_genes
    frame = _fit_to_screen(adata, design, engine, cells, rows, max_axes, n_added, every_label)
    return replace(frame, within_kinds=types.differ)


def _fit_to_screen(
    adata: AnnData,
    design: FittedDesign,
    engine: Engine,
    cells: CellTable,
    rows: np.ndarray,
    max_axes: int,
    n_added: int,
    every_label: bool,
) -> Frame:
    screen = engine.screen
    # A dose curve also goes through the doses that do nothing.
    every_label |= engine.tested.sum() <= MAX_LABELS or design.dose_key is not None

    def testing(needed: np.ndarray, small: Sequence[str] = ()) -> Engine:
        if every_label and not len(small):
            return engine
        other = Engine(screen, small=small)
        other.tested = other.tested & (needed | every_label)
        return other

    labels = pd.Index(design.labels)
    suspect = suspects(screen)
    rows = rows[~labels.isin(explained_labels(testing(suspect), suspect))[cells.labels[rows]]]
    if design.continuous:
        return fit_principal_axes(screen, design, cells, rows, max_axes)

    n_cells = _matched_cells(engine.table, design)
    common = replace(screen.cells(screen.common), size=cells.size, labels=cells.labels, control=cells.control)
    summary: Summary | None
    summary = Summary(screen, common, rows, len(labels))
    principal, n_found = find_axes(summary, max_axes)
    whiten = summary.whiten
    if design.genes != screen.var.index[screen.common].tolist():
        summary = None  # it is large, and the map needs one of other genes
    start = pd.DataFrame(principal.means, labels).loc[screen.targets]
    placed = start.any(axis=1).to_numpy()
    # A label of a few cells says little alone, but many of them may show a programme together.
    engine = testing(placed, start.index[placed & (engine.table["status"] == FEW_CELLS)])
    if not (placed & engine.tested).any():
        return _empty(design, n_cells)
    factors, activities = find_factors(engine, start[engine.tested], whiten, max_axes)
    if not activities.any(axis=None):
        return _empty(design, n_cells)
    design = design.with_genes(adata, factors.genes[:n_added])
    if summary is None or len(design.genes) > common.n_genes:
        del summary, engine  # each holds tables of labels by genes
        modelled = screen.cells(screen.var.index.astype(str).get_indexer(design.genes))
        modelled = replace(modelled, size=cells.size, labels=cells.labels, control=cells.control)
        summary = Summary(screen, modelled, rows, len(labels))
    activities = activities.reindex(labels, fill_value=0.0)
    frame = _of_programmes(design, n_cells, summary, factors, activities.to_numpy())
    return replace(frame, truncated=n_found > max_axes)


def fit_to_states(
    adata: AnnData, design: FittedDesign, cells: CellTable, rows: np.ndarray, types: CellTypes, max_axes: int
) -> Frame:
    """Fit a frame to shuffled rows, of which only control or perturbed is known."""
    design.require_counts("A frame without labels")
    rows = rows[~np.isin(rows, types.surplus(rows))]
    rows = np.concatenate([group[: _STATE_CELLS // 2] for group in cells.groups(rows)])
    layout = by_label(adata, design, rows)
    place = pd.Index(layout.rows).get_indexer(rows)
    counts = Stream(cells, rows, CellTable.counts).take(np.ones(len(rows), bool))
    genes = np.sort(np.argsort(-counts.getnnz(axis=0), kind="stable")[:_STATE_GENES])
    strata = pd.Series(layout.stratum[place])
    largest = strata.to_numpy()[:, None] == strata.value_counts().index[:_STATE_STRATA].to_numpy()[1:]
    covariates = np.c_[np.ones(len(rows)), largest, layout.covariates[place]]
    counts = counts[:, genes].astype(np.float32).toarray()
    counts, size = evenly_deep(counts, cells.size[rows], ~cells.control[rows], covariates)
    background = Background(counts, size, covariates, design.size_factor_key is None)
    replicate = None if layout.replicates is None else layout.replicates.code[place]
    found = find_states(background, cells.control[rows], replicate, max_axes)
    if found is None:
        return _empty(design, pd.Series({"no state": (~cells.control[rows]).sum()}))

    fit, member = found
    factors = state_factors(fit, pd.Index(design.genes)[genes])
    sizes = member[~cells.control[rows]].sum(axis=0).round().clip(min=1).astype(int)
    labels = np.full(len(cells.labels), -1)
    labels[rows] = member.argmax(axis=1)
    summary = Summary(layout, replace(cells, labels=labels), rows, len(sizes))
    n_cells = pd.Series(sizes, [*factors.activities.index, "no state"])
    return _of_programmes(design, n_cells, summary, factors, np.eye(len(sizes), len(sizes) - 1))


def fit_principal_axes(
    layout: Layout, design: FittedDesign, cells: CellTable, rows: np.ndarray, max_axes: int
) -> Frame:
    """Fit a frame with no programmes, as continuous values have, and the runs of format 1."""
    axes, n_found = find_axes(Summary(layout, cells, rows, len(design.labels), exact=True), max_axes)
    return replace(
        _of_axes(design, _matched_cells(layout.target_table(), design), axes), truncated=n_found > max_axes
    )


def _matched_cells(targets: pd.DataFrame, design: FittedDesign) -> pd.Series:
    return targets["n_matched"].reindex(list(design.labels), fill_value=0).rename_axis(None).rename(None)


def _of_programmes(
    design: FittedDesign, n_cells: pd.Series, summary: Summary, factors: Factors, activities: np.ndarray
) -> Frame:
    """Put the activities in units of the noise between cells, with the strongest programme first."""
    axes = map_to_means(summary, activities, rescale=True)
    order = distinct(axes.means * np.sqrt(summary.sizes[:-1, None]))
    if not len(order):
        return _empty(design, n_cells)
    units = np.abs(axes.means).max(axis=0)[order] / np.abs(activities).max(axis=0)[order]
    frame = _of_axes(design, n_cells, Axes(*(part[..., order] for part in axes)))
    return replace(frame, programmes=factors.take(order), units=pd.Series(units, frame.means.columns))


def _empty(design: FittedDesign, n_cells: pd.Series) -> Frame:
    axes = Axes(np.zeros((len(n_cells), 0)), np.zeros((len(design.genes), 0)), np.zeros(0))
    return _of_axes(design, n_cells, axes)


def _of_axes(design: FittedDesign, n_cells: pd.Series, axes: Axes) -> Frame:
    names = axis_names(len(axes.origin))
    return Frame(
        means=pd.DataFrame(axes.means, n_cells.index, names)[n_cells > 0],
        n_cells=n_cells[n_cells > 0],
        weights=pd.DataFrame(axes.weights, design.genes, names),
        origin=pd.Series(axes.origin, names, float),
        median_size=design.median_size,
        truncated=False,
        moments=design.moments,
        size_weights=design.size_weights,
    )
