"""Whether a target's cells lost a part of the chromosome that its guides cut.

A cell that lost one copy has half as much of every gene there. So those genes fall together by a little,
against those of the other chromosomes, which show how far a stretch of genes strays by chance.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse, special

from scident._stats._fdr import qvalues, simes
from scident._workers import each

from ._results import GeneTests

if TYPE_CHECKING:
    from ._engine import Engine

COLUMNS = ["start", "end", "n_genes", "change", "error", "pvalue"]
# At this FDR, the lost genes do not count as a response.
_LEVEL = 0.05
_BEYOND = 4
# A stretch, and the other chromosomes, must hold so many genes.
_MIN_GENES = 10
_MIN_OTHERS = 100
# Stretches run from each end of the chromosome to the cut, and then grow in so many steps.
_STEPS = 5
# No gene counts for more than so many standard deviations, so that a few that respond cannot pass for a loss.
_CLIP = 2.5
# Genes this close may be regulated together.
_BLOCK_BASES = 5_000_000
# A family that responds as one, such as the histones, may have this share of a stretch's weight.
_FAMILY = 0.2
_SPREAD_STEPS = 12


class Losses(NamedTuple):
    """A ``table`` by the position of each ``target`` and ``part``, and targets by the ``genes`` lost."""

    table: pd.DataFrame
    genes: sparse.csr_matrix


def losses(engine: Engine) -> Losses:
    """Test each part of each target that has a place."""
    screen = engine.screen
    aims = screen.aims
    lost = sparse.lil_matrix(screen.own_genes.shape)
    if aims.genome is None:
        return Losses(pd.DataFrame(columns=["target", "part", "chromosome", *COLUMNS]), lost.tocsr())
    genes = aims.genes.reindex(engine.columns).assign(place=range(len(engine.columns))).dropna()
    genes = genes.sort_values(["chromosome", "tss"], kind="stable")
    block = genes.groupby(["chromosome", genes["tss"] // _BLOCK_BASES]).ngroup().to_numpy()
    chromosome, names = pd.factorize(genes["chromosome"])
    tss, place = genes["tss"].to_numpy(), genes["place"].to_numpy()
    target, part = aims.carried(screen.targets).nonzero()
    table = pd.DataFrame({"target": target, "part": aims.parts[part]}).join(
        aims.places, on="part", how="inner"
    )

    def tested(cut: tuple[int, int, float]) -> list[float]:
        if (row := engine.rows.get(screen.targets[cut[0]])) is None:
            return [np.nan] * len(COLUMNS)
        tests = engine.genes.rows(row)
        far = ~np.isin(place, engine.targets[row].local_genes)
        return _loss(tests.features(place[far]), chromosome[far] == cut[1], tss[far], block[far], cut[2])

    cuts = [*zip(table["target"], names.get_indexer(table["chromosome"]), table["position"], strict=True)]
    if engine.tested.any():
        _ = engine.genes, engine.rows
    table[COLUMNS] = np.reshape([*each(tested, cuts, "Chromosomes", here=True)], (-1, len(COLUMNS)))
    for row in table[qvalues(table["pvalue"]) <= _LEVEL].itertuples():
        own = place[genes["chromosome"] == row.chromosome]
        tests = engine.genes.rows(engine.rows[screen.targets[row.target]]).features(own)
        # A lost copy explains no rise, and no fall to under half.
        beyond = np.abs(tests.change + np.log(2) / 2) - np.log(2) / 2
        lost[row.target, engine.columns[own[beyond < _BEYOND * np.sqrt(tests.variance)]]] = 1
    return Losses(table.reset_index(drop=True), lost.tocsr())


def _loss(
    tests: GeneTests, is_cut: np.ndarray, tss: np.ndarray, block: np.ndarray, cut: float
) -> list[float]:
    """Return the values of ``COLUMNS`` for the stretch that fell most surely. The genes are in order."""
    if is_cut.sum() < _MIN_GENES or (~is_cut).sum() < _MIN_OTHERS:
        return [np.nan] * len(COLUMNS)
    score, variance = tests.score, tests.variance.astype(float)
    # Scores are close to normal where log ratios of few counts are not.
    change = score * np.sqrt(variance)
    spread = 0.0
    for _ in range(_SPREAD_STEPS):
        weight = (variance + spread)[~is_cut] ** -2
        squares = np.minimum(np.square(change), _CLIP**2 * (variance + spread))
        spread = max(np.average((squares - variance)[~is_cut], weights=weight), 0)
    weight = 1 / (variance + spread)
    limit = _CLIP / np.sqrt(weight)
    change -= np.average(change[~is_cut], weights=weight[~is_cut])
    residual = weight * np.clip(change, -limit, limit)
    residual -= weight * residual[~is_cut].sum() / weight[~is_cut].sum()
    by_block = np.bincount(block[~is_cut], residual[~is_cut])
    inflation = max(by_block @ by_block, residual[~is_cut] @ residual[~is_cut]) / weight[~is_cut].sum()

    sums, totals = (np.r_[0, np.cumsum(x[is_cut])] for x in (residual, weight))
    first, last = _stretches(totals, int(np.searchsorted(tss[is_cut], cut)))
    total = totals[last] - totals[first]
    mean = (sums[last] - sums[first]) / total
    error = np.sqrt(inflation * (1 / total + 1 / weight[~is_cut].sum()) + _FAMILY**2 * spread)
    pvalues = special.stdtr(max(np.count_nonzero(by_block) - 1, 1), mean / (error + 1e-30))
    best = pvalues.argmin()
    own = np.flatnonzero(is_cut)[first[best] : last[best]]
    # The estimate must leave room for a loss in all cells, and still none for a strong response.
    limited = np.clip(tests.change, *np.outer([-1, 1], np.maximum(limit, np.log(2))))
    estimate = np.subtract(*(np.average(limited[x], weights=weight[x]) for x in (own, ~is_cut)))
    return [*tss[own[[0, -1]]], len(own), estimate, error[best], float(simes(pvalues))]


def _stretches(totals: np.ndarray, cut: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the first gene of each stretch, and the one after its last, given the genes' summed weights.

    A stretch holds one end of the chromosome and reaches the cut. It may go on, as a whole arm does.
    """
    n_genes = len(totals) - 1
    left, right = max(cut, _MIN_GENES), min(cut, n_genes - _MIN_GENES)
    last = totals.searchsorted(np.geomspace(totals[left], totals[-1], _STEPS))
    first = totals.searchsorted(totals[-1] - np.geomspace(totals[-1] - totals[right], totals[-1], _STEPS))
    last, first = last.clip(left, n_genes), first.clip(0, right)
    return tuple(np.unique(np.c_[np.r_[0 * last, first], np.r_[last, 0 * first + n_genes]], axis=0).T)
