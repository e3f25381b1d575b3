"""Donors, animals or wells: whether they are paired, and which can be compared."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from ._indicators import dense, membership, one_hot

MIN_REPLICATES = 2
# A covariate belongs to the replicate, as a donor's age does, if under this share of its variance is within.
_WITHIN_SHARE = 0.05


def is_paired(replicate: np.ndarray, control: np.ndarray) -> bool:
    """Say whether the replicates with perturbed cells have controls of their own: half or more, and two."""
    treated = np.unique(replicate[~control])
    n_both = np.isin(treated, replicate[control]).sum()
    return bool(n_both >= max(MIN_REPLICATES, len(treated) / 2))


class Samples(NamedTuple):
    """Groups by replicates: which hold a group's cells, and which its reference, in the blocks with both."""

    own: np.ndarray
    rest: np.ndarray
    df: np.ndarray


class Replicates:
    """The replicates of a screen's cells.

    Attributes
    ----------
    code
        Each cell's replicate.
    block
        Each replicate's block. Replicates that share a stratum, directly or through others, share a block.
        So a block is a donor in a paired design, and a lane where each lane holds donors of its own.
    covariates
        Replicates by the continuous covariates that belong to them, and that the blocks do not absorb.
    """

    def __init__(self, code: np.ndarray, paired: bool, stratum: np.ndarray, covariates: np.ndarray):
        self.code = code
        self.paired = paired
        self.cells = one_hot(code, code.max() + 1)
        self._strata = one_hot(stratum, stratum.max() + 1)
        shared = self.cells.T @ self._strata
        self.block = connected_components(shared @ shared.T)[1]
        means = self.cells.T @ covariates / np.bincount(code)[:, None]
        within = (covariates - means[code]).var(axis=0)
        self.covariates = means[:, (within < _WITHIN_SHARE * covariates.var(axis=0)) & (not paired)]

    def samples(self, member: sparse.csr_matrix, reference: np.ndarray) -> Samples:
        """Find the samples that compare each group, given as groups by cells, with the reference cells."""
        matched = self._strata @ (reference @ self._strata > 0)
        own = dense(member.multiply(matched) @ self.cells) > 0
        rest = reference @ self.cells - dense(member.multiply(reference) @ self.cells) > 0
        blocks = membership(self.block, self.block.max() + 1)
        both = (own @ blocks.T > 0) & (rest @ blocks.T > 0)
        own &= both[:, self.block]
        rest &= both[:, self.block]
        df = own.sum(axis=1) + rest.sum(axis=1) - both.sum(axis=1) - 1 - self.covariates.shape[1]
        enough = np.minimum(own.sum(axis=1), rest.sum(axis=1)) >= MIN_REPLICATES
        return Samples(own, rest, np.where(enough, np.maximum(df, 0), 0))
