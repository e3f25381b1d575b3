"""Why a cell has several guides, or none: dual-guide vectors, the multiplicity of infection, lost guides."""

from __future__ import annotations

from typing import Literal

import numpy as np
import pandas as pd
from scipy import sparse, stats

# A pair is a construct if it is in this many cells, and this many times as frequent as chance would make it.
_MIN_CELLS = 3
_MIN_ENRICHMENT = 3
# Beside a guide that is in most vectors no pair is that frequent. It holds this share of the other's pairs.
_FIXED_PARTNER = 0.8
_FAMILY_ERROR = 0.01
# A clone of a doubly infected cell recurs too, but its guides are mostly found alone.
_MIN_PAIRED_SHARE = 1 / 3
# A library has dual-guide vectors if constructs hold this share of its cells with a call.
_DUAL_LIBRARY = 0.05
# Among dual-guide vectors, a guide has a vector of its own if this many of its cells should show a pair.
_MISSING_PAIRS = 10
# Independent infection predicts how many cells have several guides. This share of them is in line with it.
_POISSON_SHARE = 0.8
# A lane has failed if its share of cells with a call is under this part of the best lane's, or if its calls
# for each cell are under this part of the median lane's.
_FEW_CALLED = 1 / 2
_FEW_CALLS = 1 / 3
# Cells that differ in how easily they are infected lack a guide up to this many times as often as Poisson.
_UNEVEN_INFECTION = 3


def find_constructs(called: sparse.csr_matrix, lanes: np.ndarray) -> tuple[pd.DataFrame, np.ndarray]:
    """Return the pairs of guides that recur far beyond chance, and mark the cells that hold only such a pair.

    Chance pairs the guides of a lane by their frequencies, in as many cells as no construct explains.
    If such pairs hold few of the cells, the library has single guides, and there are no constructs.
    """
    n_guides = called.shape[1]
    cells = np.flatnonzero(np.diff(called.indptr) == 2)
    starts = called.indptr[cells]
    codes = called.indices[starts].astype(np.int64) * n_guides + called.indices[starts + 1]
    pairs, pair_of_cell, n_cells = np.unique(codes, return_inverse=True, return_counts=True)
    first, second = np.divmod(pairs, n_guides)
    by_lane = sparse.csr_matrix((np.ones(len(lanes)), (lanes, np.arange(len(lanes)))))
    carriers = (by_lane @ called).tocsr()
    totals = np.maximum(np.asarray(carriers.sum(axis=1)).ravel(), 1)
    chance = carriers[:, first].multiply(carriers[:, second]).T
    level = _FAMILY_ERROR / max(np.count_nonzero(called.getnnz(axis=0)) ** 2 / 2, 1)
    n_in_pairs = np.bincount(np.concatenate([first, second]), np.tile(n_cells, 2), n_guides)
    is_fixed = n_cells >= _FIXED_PARTNER * np.minimum(n_in_pairs[first], n_in_pairs[second])
    is_construct = np.zeros(len(pairs), bool)
    while True:
        unexplained = np.bincount(lanes[cells], ~is_construct[pair_of_cell], len(totals))
        expected = chance @ (2 * unexplained / totals**2)
        frequent = (n_cells >= _MIN_CELLS) & (is_fixed | (n_cells >= _MIN_ENRICHMENT * expected))
        found = frequent & (stats.poisson.sf(n_cells - 1, expected) < level)
        if not (found & ~is_construct).any():
            break
        is_construct |= found
    n_paired = np.bincount(np.concatenate([first, second]), np.tile(n_cells * is_construct, 2), n_guides)
    often_paired = n_paired >= _MIN_PAIRED_SHARE * called.getnnz(axis=0)
    is_construct &= often_paired[first] | often_paired[second]
    is_construct &= n_cells[is_construct].sum() >= _DUAL_LIBRARY * np.count_nonzero(called.getnnz(axis=1))
    has_construct = np.zeros(called.shape[0], bool)
    has_construct[cells] = is_construct[pair_of_cell]
    table = pd.DataFrame({"first": first, "second": second, "n_cells": n_cells})
    return table[is_construct].reset_index(drop=True), has_construct


def resolve_lone_guides(
    called: sparse.csr_matrix, constructs: pd.DataFrame, targets: pd.Series
) -> tuple[sparse.csr_matrix, np.ndarray]:
    """Return the calls with the partners that can be restored, and mark the cells with half a construct.

    A lone guide of a dual-guide library has lost its partner. Its cell can be labelled only if every
    construct with that guide has the same target twice.
    """
    n_guides = called.shape[1]
    guide = constructs[["first", "second"]].to_numpy().ravel()
    partner = constructs[["second", "first"]].to_numpy().ravel()
    n_partners = np.bincount(guide, minlength=n_guides)
    target = pd.factorize(targets)[0]
    is_half = np.bincount(guide, target[guide] != target[partner], n_guides) > 0

    n_called = called.getnnz(axis=0)
    if 2 * n_called[n_partners > 0].sum() > n_called.sum():
        # The other guides are then from constructs that are too rare to be recognised.
        paired_share = 2 * constructs["n_cells"].sum() / n_called[n_partners > 0].sum()
        is_half |= (n_partners == 0) & (paired_share * n_called < _MISSING_PAIRS)

    is_alone = called.getnnz(axis=1) == 1
    is_incomplete = is_alone & (called @ is_half)
    is_certain = (n_partners[guide] == 1) & ~is_half[guide]
    if is_certain.any():
        partners = sparse.csr_matrix((is_certain, (guide, partner)), (n_guides, n_guides))
        called = called + sparse.diags(is_alone, dtype=bool) @ called @ partners
    return called, is_incomplete


def infer_moi(n_vectors: np.ndarray) -> Literal["low", "high"]:
    """Choose the multiplicity of infection: high if more cells have several vectors than have one.

    Cells with none are no evidence, since their guides may have been missed.
    """
    return "high" if (n_vectors > 1).sum() > (n_vectors == 1).sum() else "low"


def may_be_high_moi(n_vectors: np.ndarray) -> bool:
    """Say whether the cells look like independent infections, as poor capture can also make them look."""
    none, one, several = np.bincount(np.minimum(n_vectors, 2), minlength=3) / len(n_vectors)
    return bool(one < 0.5 and none and several >= _POISSON_SHARE * stats.poisson.sf(1, -np.log(none)))


def failed_lanes(n_guides: np.ndarray, lanes: np.ndarray) -> np.ndarray:
    """Mark the lanes with far fewer calls than the others, beyond chance."""
    n_cells = np.bincount(lanes)
    level = _FAMILY_ERROR / len(n_cells)
    n_called = np.bincount(lanes, n_guides > 0)
    best = np.max(stats.binom.ppf(level, n_cells, n_called / n_cells) / n_cells)
    few_called = stats.binom.cdf(n_called, n_cells, _FEW_CALLED * best) < level
    n_calls = np.bincount(lanes, n_guides)
    median = np.quantile(n_calls / n_cells, 0.5, method="higher")
    few_calls = stats.poisson.cdf(n_calls, _FEW_CALLS * median * n_cells) < level
    return (n_called == 0) | few_called | few_calls


def lanes_with_lost_guides(n_guides: np.ndarray, lanes: np.ndarray) -> np.ndarray:
    """Mark the lanes with far more cells that have no guide than infection explains.

    Under Poisson infection, :math:`n_0 = n_1^2 / 2 n_2`, where :math:`n_k` cells have :math:`k` guides.
    """
    none, one, two = (np.bincount(lanes, n_guides == number) for number in range(3))
    expected = (one + 1) ** 2 / (2 * (two + 1))
    return stats.poisson.sf(none - 1, _UNEVEN_INFECTION * expected) < _FAMILY_ERROR / len(none)
