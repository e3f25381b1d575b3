"""Whether one target's response depends on the background, and in which cells it is largest."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import special
from sklearn.preprocessing import scale

from scident._screen import Screen, combinations, dense
from scident._stats._fdr import MIN_PVALUE
from scident._stats._regions import Proposal, RegionSearch

from ._background import Encoder, centred, principal_axes, slopes, soft_clusters
from ._engine import Engine

MAX_CELLS = 6000
# Fewer cells cannot show a response in one part of them and not in another.
MIN_CELLS = 40
# With two, each would choose for the other, and their two tests would be the same one.
MIN_REPLICATES = 3
_CONTROLS_PER_CELL = 5
_MIN_CONTROLS = 1000
_FOLDS = 5
# A gene has no say in the cells' places if it changed by so many standard errors between cells.
_MOVED = 2.5
# This share of the genes always has: those that changed least.
_MIN_STEADY = 0.25
# No count is over so many times the gene's third highest on either side, so that no one cell sets a fit.
_OUTLYING = 3
# The deeper side is thinned if the other has under this share of its depth.
_EVEN_DEPTH = 0.9


class Region(NamedTuple):
    """One target's test, on the screen's ``cells`` at these positions.

    Attributes
    ----------
    inside, height
        For each cell, as the folds without it chose: whether it is in the region, and how far toward it.
    """

    pvalue: float
    unit: str
    cells: np.ndarray
    treated: np.ndarray
    inside: np.ndarray
    height: np.ndarray


def find_region(
    adata: AnnData, engine: Engine, target: str, genes: np.ndarray, encoder: Encoder | None
) -> Region:
    """Let some cells propose a region and its genes, and test the proposal in the others, in turn."""
    screen = engine.settled
    row = engine.rows[target]
    group = engine.targets[row]
    cells, treated = _compared(screen, group.cells)
    tests = engine.genes.rows(row)
    evidence = np.zeros(len(screen.genes))
    evidence[engine.columns] = np.abs(tests.change) / np.sqrt(tests.between_cells)
    local = engine.local_genes[screen.targets.get_loc(target)].indices
    evidence[local] = np.inf
    genes = np.setdiff1d(genes, local) if len(np.setdiff1d(genes, local)) else genes
    is_steady = evidence <= max(_MOVED, np.quantile(evidence[genes], _MIN_STEADY, method="higher"))

    read = genes if encoder is None else np.union1d(genes, encoder.columns)
    counts, size = _alike_in_depth(screen, cells, treated, read, is_steady[read])
    stratum = screen.stratum[cells]

    def expression(columns: np.ndarray) -> np.ndarray:
        return np.log1p(counts[:, read.searchsorted(columns)] / size[:, None])

    values = centred(expression(genes[is_steady[genes]]), stratum)
    places = axes = values @ principal_axes(values)[0]
    if encoder is not None:
        values = expression(encoder.columns)
        moved = ~is_steady[encoder.columns]
        values[:, moved] = np.maximum(_fitted(values[:, moved], axes, ~treated), 0)
        places = centred(encoder.encode(values, np.log(size)), stratum)
        axes = np.c_[axes, places]
    axes = axes / (axes.std(axis=0) + 1e-12)
    clusters = soft_clusters(places)
    covariates = np.c_[axes, clusters, np.log(size), screen.covariates[cells]]
    label = treated[:, None] * 1.0
    contrast = centred(label - covariates @ slopes(label, covariates, stratum), stratum)[:, 0]
    search = RegionSearch(counts[:, read.searchsorted(genes)], size, treated, clusters, axes, contrast)

    fold, inflation = _folds(screen, cells, treated)
    whole = search.propose(np.ones(len(cells), bool))
    scores = []
    height = np.zeros(len(cells))
    inside = np.zeros(len(cells), bool)
    for held_out in fold == np.unique(fold)[:, None]:
        proposal = search.propose(~held_out)
        scores.append(held_out[:, None] * scale(search.scores(proposal).astype(float)))
        proposal = _facing(proposal, whole)
        inside[held_out] = proposal.inside[held_out]
        height[held_out] = scale(proposal.height)[held_out]

    # Only held-out scores may set the slopes: those of the cells that chose follow the contrast.
    score = np.sum(scores, axis=0)
    score -= covariates @ slopes(score, covariates, combinations(len(cells), stratum, treated))
    found = engine.of_values(adata, cells, score, [target])
    if not found.tested.any():
        return Region(np.nan, engine.unit, cells, treated, inside, height)
    deviate = found.deviates()[0, 0] / np.sqrt(inflation)
    return Region(max(special.ndtr(-deviate), MIN_PVALUE), found.unit, cells, treated, inside, height)


def _compared(screen: Screen, own: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a sample of a target's cells and of the reference in their strata, and mark the target's."""
    treated = np.isin(np.arange(len(screen.rows)), own) & (screen.size > 0)
    rest = screen.reference & ~treated & (screen.size > 0)
    rest &= np.isin(screen.stratum, screen.stratum[treated])
    treated &= np.isin(screen.stratum, screen.stratum[rest])
    n_rest = np.clip(_CONTROLS_PER_CELL * treated.sum(), _MIN_CONTROLS, MAX_CELLS)
    cells = np.union1d(np.flatnonzero(treated)[:MAX_CELLS], np.flatnonzero(rest)[:n_rest])
    return cells, treated[cells]


def _alike_in_depth(
    screen: Screen, cells: np.ndarray, treated: np.ndarray, genes: np.ndarray, is_steady: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return counts with no outlier, and their size factors, in which the two sides are equally deep.

    Deeper cells are placed more surely, so a place would otherwise mean something else on each side.
    """
    counts = dense(screen.values(genes).read(cells)).astype(np.float32)
    third = [np.sort(counts[side], axis=0)[-min(3, side.sum())] for side in (treated, ~treated)]
    np.minimum(counts, _OUTLYING * (np.maximum(*third) + 1), out=counts)
    weights = is_steady / (1 + counts.mean(axis=0))
    size = counts @ weights if screen.is_sized_by_counts else screen.size[cells]
    # What the covariates explain of the difference is adjusted for, and must not be taken out twice.
    covariates = screen.covariates[cells]
    due = covariates @ slopes(np.log(size + 0.1 * size.mean() + 1e-9), covariates, treated * 1)
    means = [(size[side].mean() + 1e-9) / np.exp(due[side].mean()) for side in (treated, ~treated)]
    ratio = means[0] / means[1]
    if (kept := min(ratio, 1 / ratio)) < _EVEN_DEPTH:
        deeper = treated == (ratio > 1)
        fraction, whole = np.modf(counts[deeper])
        counts[deeper] = np.random.default_rng(0).binomial(whole.astype(int), kept) + kept * fraction
        size = np.where(deeper, kept * size, size)
    if screen.is_sized_by_counts:
        size = counts @ weights + 1
    return counts, (size / np.median(size)).astype(np.float32)


def _folds(screen: Screen, cells: np.ndarray, treated: np.ndarray) -> tuple[np.ndarray, float]:
    r"""Deal out the replicates, or else the cells. Return the factor on the variance of their scores' mean.

    Two folds each choose for the other, so every product of their noise counts twice. Among :math:`n`
    replicates the scores also scatter too little, by :math:`(n - 2) / (n - 1)`.
    """
    if screen.replicates is None:
        return pd.Series(treated).groupby(treated).cumcount().to_numpy() % _FOLDS, 2.0
    replicate = pd.Series(screen.replicate[cells])
    has_target = replicate.isin(replicate[treated])
    rank = replicate.groupby(has_target).rank(method="dense").to_numpy(int)
    n_replicates = max(replicate[treated].nunique(), MIN_REPLICATES)
    return rank % _FOLDS, 2 * (n_replicates - 1) / (n_replicates - 2)


def _facing(proposal: Proposal, other: Proposal) -> Proposal:
    """A region and the rest are one proposal. Return the side that is more like another's."""
    if proposal.height @ (other.height - other.height.mean()) >= 0:
        return proposal
    return Proposal(-proposal.height, ~proposal.inside, -proposal.genes)


def _fitted(values: np.ndarray, axes: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Predict values from the axes, by their regression in some rows."""
    design = np.c_[np.ones(len(axes)), axes]
    return design @ np.linalg.lstsq(design[rows], values[rows])[0]
