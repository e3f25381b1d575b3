"""Why a cell has several guides: a dual-guide vector, a high multiplicity of infection, or a multiplet."""

from __future__ import annotations

from typing import Literal

import numpy as np
import pandas as pd
from scipy import sparse, stats

# A pair is a construct if it is in this many cells, and this many times as frequent as chance would make it.
_MIN_CELLS = 3
_MIN_ENRICHMENT = 3
_FAMILY_ERROR = 0.01
# A clone of a doubly infected cell recurs too, but its guides are mostly found alone.
_MIN_PAIRED_SHARE = 1 / 3
# A guide that has its one partner in this share of its cells has no vector of its own.
_ALWAYS_PAIRED = 0.8
# Independent infection predicts how many cells have several guides. This share of them suffices.
_POISSON_SHARE = 0.8


def find_constructs(called: sparse.csr_matrix, lanes: np.ndarray) -> tuple[pd.DataFrame, np.ndarray]:
    """Return the pairs of guides that recur far beyond chance, and mark the cells that hold only such a pair.

    Chance pairs the guides of a lane by their frequencies, in as many cells as no construct explains.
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
    is_construct = np.zeros(len(pairs), bool)
    while True:
        unexplained = np.bincount(lanes[cells], ~is_construct[pair_of_cell], len(totals))
        expected = chance @ (2 * unexplained / totals**2)
        frequent = n_cells >= np.maximum(_MIN_CELLS, _MIN_ENRICHMENT * expected)
        found = frequent & (stats.poisson.sf(n_cells - 1, expected) < level)
        if not (found & ~is_construct).any():
            break
        is_construct |= found
    n_paired = np.bincount(np.concatenate([first, second]), np.tile(n_cells * is_construct, 2), n_guides)
    often_paired = n_paired >= _MIN_PAIRED_SHARE * called.getnnz(axis=0)
    is_construct &= often_paired[first] | often_paired[second]
    has_construct = np.zeros(called.shape[0], bool)
    has_construct[cells] = is_construct[pair_of_cell]
    table = pd.DataFrame({"first": first, "second": second, "n_cells": n_cells})
    return table[is_construct].reset_index(drop=True), has_construct


def incomplete_constructs(called: sparse.csr_matrix, constructs: pd.DataFrame) -> np.ndarray:
    """Mark the cells with a lone guide that otherwise comes with one partner, which may have been missed."""
    guides = constructs[["first", "second"]].to_numpy().ravel()
    n_partners = np.bincount(guides, minlength=called.shape[1])
    n_paired = np.bincount(guides, np.repeat(constructs["n_cells"], 2), called.shape[1])
    is_alone = called.getnnz(axis=1) == 1
    n_alone = called[is_alone].getnnz(axis=0)
    is_half = (n_partners == 1) & (n_paired >= _ALWAYS_PAIRED * (n_paired + n_alone))
    return is_alone & (called @ is_half)


def infer_moi(n_vectors: np.ndarray) -> Literal["low", "high"]:
    """Choose the multiplicity of infection from the number of vectors in each cell.

    It is high if several are commoner than one. It is also high if under half of the cells have exactly one,
    and several are as common as independent infection predicts: the guides are then a part of such a library.
    """
    none, one, several = np.bincount(np.minimum(n_vectors, 2), minlength=3) / len(n_vectors)
    if several > one:
        return "high"
    if one >= 0.5 or not several or not none:
        return "low"
    return "high" if several >= _POISSON_SHARE * stats.poisson.sf(1, -np.log(none)) else "low"
