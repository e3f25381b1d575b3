"""Whether one target's response depends on the background, and in which cells it is largest."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import special
from sklearn.preprocessing import scale

from scident._screen import Screen, combinations
from scident._stats._fdr import MIN_PVALUE
from scident._stats._regions import Proposal, RegionSearch

from ._background import MAX_GENES, Encoder, centred, slopes
from ._engine import Engine
from ._steady_places import Compared

_MAX_CELLS = 6000
# Fewer cells cannot show a response in one part of them and not in another.
MIN_CELLS = 40
# With two, each would choose for the other, and their two tests would be the same one.
MIN_REPLICATES = 3
_CONTROLS_PER_CELL = 5
_MIN_CONTROLS = 1000
_FOLDS = 5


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
    cells, treated = _compared(screen, engine.targets[engine.rows[target]].cells)
    compared = Compared(engine, target, cells, treated, genes, encoder)
    stratum = screen.stratum[cells]
    label = treated[:, None] * 1.0
    fold, inflation = _folds(screen, cells, treated)
    scores = []
    leak = np.zeros(len(cells))
    height = np.zeros(len(cells))
    inside = np.zeros(len(cells), bool)
    leaning = np.zeros(len(cells))
    for held_out in fold == np.unique(fold)[:, None]:
        axes, clusters = compared.places(~held_out)
        covariates = np.c_[axes, clusters, np.log(compared.size), screen.covariates[cells]]
        contrast = centred(label - covariates @ slopes(label, covariates, stratum), stratum)[:, 0]
        search = RegionSearch(compared.counts, compared.size, treated, clusters, axes, contrast)
        proposal = search.propose(~held_out)
        own = search.scores(proposal).astype(float)
        scores.append(held_out[:, None] * scale(own))
        leak += held_out * search.leak(proposal, compared.amount) / (own[:, 0].std() + 1e-12)
        proposal = _facing(proposal, leaning)
        standard = scale(proposal.height)
        leaning += standard
        inside[held_out] = proposal.inside[held_out]
        height[held_out] = standard[held_out]

    # Only held-out scores may set the slopes: those of the cells that chose follow the contrast. Any fold's
    # places will do.
    score = np.sum(scores, axis=0)
    score -= covariates @ slopes(score, covariates, combinations(len(cells), stratum, treated))
    tested = np.c_[score[:, 0], score[:, 0] - leak]
    found = engine.of_values(adata, cells, np.c_[tested, score[:, 1:]], [target])
    if not found.tested.any():
        return Region(np.nan, engine.unit, cells, treated, inside, height)
    # The leak's estimate fails if the target really moved its cells, so the score must pass both ways.
    deviate = found.deviates()[0, : tested.shape[1]].min() / np.sqrt(inflation)
    return Region(max(special.ndtr(-deviate), MIN_PVALUE), found.unit, cells, treated, inside, height)


def _compared(screen: Screen, own: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a sample of a target's cells and of the reference in their strata, and mark the target's."""
    treated = np.isin(np.arange(len(screen.rows)), own) & (screen.size > 0)
    rest = screen.reference & ~treated & (screen.size > 0)
    rest &= np.isin(screen.stratum, screen.stratum[treated])
    treated &= np.isin(screen.stratum, screen.stratum[rest])
    n_rest = _n_controls(treated.sum())
    cells = np.union1d(np.flatnonzero(treated)[:_MAX_CELLS], np.flatnonzero(rest)[:n_rest])
    return cells, treated[cells]


def _n_controls(n_cells: np.ndarray) -> np.ndarray:
    return np.clip(_CONTROLS_PER_CELL * n_cells, _MIN_CONTROLS, _MAX_CELLS)


def region_entries(engine: Engine) -> np.ndarray:
    """Return, for each target, the most counts that :func:`find_region` would hold."""
    n_cells = engine.table["n_matched"].to_numpy()
    n_controls = np.minimum(_n_controls(n_cells), engine.screen.reference.sum())
    return (np.minimum(n_cells, _MAX_CELLS) + n_controls) * min(len(engine.screen.common), MAX_GENES)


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


def _facing(proposal: Proposal, leaning: np.ndarray) -> Proposal:
    """A region and the rest are one proposal. Return the side that is more like the earlier folds'."""
    if proposal.height @ leaning >= 0:
        return proposal
    return Proposal(-proposal.height, ~proposal.inside, -proposal.genes)
