"""Fitting a frame: to the labels, or to states that are found without them."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import pandas as pd
from anndata import AnnData

from scident._effects import Engine
from scident._keys import FEW_CELLS, axis_names
from scident._screen import CellTable, FittedDesign, Layout, Screen, Stream

from ._axes import Axes, find_axes, map_to_means
from ._factors import Factors, distinct, find_factors, state_factors
from ._frame import Frame, by_label
from ._kinds import Kinds
from ._nuisance import explained_labels
from ._states import Background, find_states
from ._summary import Summary

# A model takes this many of the programmes' genes at most, beside its own.
_MAX_ADDED_GENES = 1000
# States are found in a dense sample: so many cells, and the most often detected genes.
_STATE_CELLS = 20_000
_STATE_GENES = 1000
_STATE_STRATA = 20


def fit_to_labels(
    adata: AnnData,
    design: FittedDesign,
    cells: CellTable,
    rows: np.ndarray,
    max_axes: int,
    add_genes: bool = True,
) -> Frame:
    """Fit a frame to shuffled rows. Its linear map takes the design's genes, and the programmes'."""
    kinds = Kinds(cells, rows)
    screen = Screen(adata, replace(design, moi="low"), rows, kinds.codes(rows))
    frame = _fit_to_screen(adata, design, screen, cells, rows, max_axes, _MAX_ADDED_GENES * add_genes)
    return replace(frame, within_kinds=kinds.differ)


def _fit_to_screen(
    adata: AnnData,
    design: FittedDesign,
    screen: Screen,
    cells: CellTable,
    rows: np.ndarray,
    max_axes: int,
    n_added: int,
) -> Frame:
    engine = Engine(screen)
    labels = pd.Index(design.labels)
    rows = rows[~labels.isin(explained_labels(engine))[cells.labels[rows]]]
    if design.continuous:
        return fit_principal_axes(screen, design, cells, rows, max_axes)

    n_cells = _matched_cells(engine.table, design)
    common = replace(screen.cells(screen.common), labels=cells.labels, control=cells.control)
    summary = Summary(screen, common, rows, len(labels))
    principal, n_found = find_axes(summary, max_axes)
    start = pd.DataFrame(principal.means, labels).loc[screen.targets]
    # A label of a few cells says little alone, but many of them may show a programme together.
    if (small := start.any(axis=1) & (engine.table["status"] == FEW_CELLS)).any():
        engine = Engine(screen, small=start.index[small])
    start = start[engine.tested]
    if not start.any(axis=None):
        return _empty(design, n_cells)
    factors, activities = find_factors(engine, start, summary.whiten)
    if not activities.any(axis=None):
        return _empty(design, n_cells)
    design = design.with_genes(adata, factors.genes[:n_added])
    if design.genes != screen.var.index[screen.common].tolist():
        del summary, engine  # each holds a buffer of cells
        summary = Summary(screen, design.read(adata, rows), rows, len(labels))
    activities = activities.reindex(labels, fill_value=0.0)
    frame = _of_programmes(design, n_cells, summary, factors, activities.to_numpy())
    return replace(frame, truncated=n_found > max_axes)


def fit_to_states(
    adata: AnnData, design: FittedDesign, cells: CellTable, rows: np.ndarray, max_axes: int
) -> Frame:
    """Fit a frame to shuffled rows, of which only control or perturbed is known."""
    design.require_counts("A frame without labels")
    rows = rows[~np.isin(rows, Kinds(cells, rows).surplus(rows))]
    rows = np.concatenate([group[: _STATE_CELLS // 2] for group in cells.groups(rows)])
    layout = by_label(adata, design, rows)
    place = pd.Index(layout.rows).get_indexer(rows)
    counts = Stream(cells, rows, CellTable.counts).take(np.ones(len(rows), bool))
    genes = np.sort(np.argsort(-counts.getnnz(axis=0), kind="stable")[:_STATE_GENES])
    strata = pd.Series(layout.stratum[place])
    largest = strata.to_numpy()[:, None] == strata.value_counts().index[:_STATE_STRATA].to_numpy()[1:]
    covariates = np.c_[np.ones(len(rows)), largest, layout.covariates[place]]
    background = Background(
        counts[:, genes].astype(np.float32).toarray(),
        cells.size[rows],
        covariates,
        design.size_factor_key is None,
    )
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
