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

from ._background import Encoder, centred, slopes
from ._engine import Engine
from ._steady_places import placed

MAX_CELLS = 6000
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
    counts, size, axes, clusters, leak = placed(engine, target, cells, treated, genes, encoder)
    stratum = screen.stratum[cells]
    covariates = np.c_[axes, clusters, np.log(size), screen.covariates[cells]]
    label = treated[:, None] * 1.0
    contrast = centred(label - covariates @ slopes(label, covariates, stratum), stratum)[:, 0]
    search = RegionSearch(counts, size, treated, clusters, axes, contrast)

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
    deviate = found.deviates()[0, 0] / np.sqrt(inflation * leak)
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
