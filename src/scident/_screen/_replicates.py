"""Donors, animals or wells: whether they are paired, and which can be compared."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from scident._labels import clean_labels

from ._indicators import combinations, dense, membership, one_hot

MIN_REPLICATES = 2
# A covariate belongs to the replicate, as a donor's age does, if under this share of its variance is within.
_WITHIN_SHARE = 0.05
# Demultiplexing leaves a few cells with the wrong donor: under this share of the largest sample, and so many.
_STRAY_SHARE = 0.05
_MAX_STRAYS = 30


def _held(n_cells: np.ndarray) -> np.ndarray:
    """Mark, as groups by replicates, the samples that are more than a few stray cells."""
    return (n_cells > 0) & (n_cells >= np.minimum(_STRAY_SHARE * n_cells.max(axis=1), _MAX_STRAYS)[:, None])


def _pairs_up(own: np.ndarray, rest: np.ndarray) -> np.ndarray:
    """Mark the groups for which the replicates with both sides say more than those with one."""
    apart = np.minimum((own & ~rest).sum(axis=1), (rest & ~own).sum(axis=1))
    return (own & rest).sum(axis=1) >= np.maximum(apart, MIN_REPLICATES)


def is_paired(replicate: np.ndarray, assignment: sparse.csr_matrix, control: np.ndarray) -> bool:
    """Say whether cells can be matched within replicates, and no target needs the controls of others."""
    cells = one_hot(replicate, replicate.max() + 1)
    own = _held(dense(assignment.T @ cells))
    rest = _held((control @ cells)[None])
    paired = _pairs_up(own, rest)
    apart = ~paired & ((own & ~rest).sum(axis=1) >= MIN_REPLICATES)
    return bool(paired.any() and not apart.any())


def donors_of(obs: pd.DataFrame, replicate: np.ndarray, target: np.ndarray) -> str | None:
    """Return the column that groups the replicates into fewer units, each of one label, if there is one.

    Most of its values must hold several replicates, and both the controls and a target must have two values.
    ``target`` is -1 for a control.
    """
    found = {}
    for key, codes in label_columns(obs, replicate.max()):
        units = pd.DataFrame({"code": codes, "replicate": replicate, "target": target}).drop_duplicates()
        by_code = units.groupby("code")
        if codes.min() < 0 or units["replicate"].duplicated().any() or by_code["target"].nunique().max() > 1:
            continue
        n_units = by_code["target"].first().value_counts()
        enough = n_units.index[n_units >= MIN_REPLICATES]
        if by_code.size().gt(1).mean() > 0.5 and -1 in enough and len(enough) > 1:
            found[key] = len(by_code)
    return min(found, key=found.__getitem__, default=None)


def label_columns(obs: pd.DataFrame, max_values: int) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the user's columns that could name groups of cells, with each cell's code; -1 if it has none."""
    for key, column in obs.items():
        values = column.astype(str) if column.dtype == object else column
        if not str(key).startswith("scident_") and 1 < values.nunique() <= max_values:
            yield key, clean_labels(column).codes.astype(int)


class Samples(NamedTuple):
    """Groups by replicates: which hold a group's cells, and which its reference, in the blocks with both.

    For a group that is ``paired``, each replicate is a block.
    """

    own: np.ndarray
    rest: np.ndarray
    df: np.ndarray
    paired: np.ndarray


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

    def __init__(
        self, code: np.ndarray, paired: bool, stratum: np.ndarray, covariates: np.ndarray, may_pair: bool
    ):
        self.code = code
        self.paired = paired
        self._may_pair = may_pair
        self.cells = one_hot(code, code.max() + 1)
        self._strata = one_hot(stratum, stratum.max() + 1)
        shared = self.cells.T @ self._strata
        self.block = connected_components(shared @ shared.T)[1]
        means = self.cells.T @ covariates / np.bincount(code)[:, None]
        within = (covariates - means[code]).var(axis=0)
        self.covariates = means[:, (within < _WITHIN_SHARE * covariates.var(axis=0)) & (not paired)]

    def design(
        self, replicate: np.ndarray, paired: bool, treated: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the block of each sample of these replicates, and the columns of their design matrix."""
        block = replicate if paired else self.block[replicate]
        columns = np.c_[self.covariates[replicate, : 0 if paired else None], treated]
        return combinations(len(block), block), columns

    def samples(self, member: sparse.csr_matrix, reference: np.ndarray) -> Samples:
        """Find the samples that compare each group, given as groups by cells, with the reference cells."""
        matched = self._strata @ (reference @ self._strata > 0)
        own = _held(dense(member.multiply(matched) @ self.cells))
        rest = _held(reference @ self.cells - dense(member.multiply(reference) @ self.cells))
        paired = _pairs_up(own, rest) & self._may_pair | self.paired
        blocks = membership(self.block, self.block.max() + 1)
        both = (own @ blocks.T > 0) & (rest @ blocks.T > 0)
        used = np.where(paired[:, None], own & rest, both[:, self.block])
        own &= used
        rest &= used
        n_fitted = np.where(paired, used.sum(axis=1), both.sum(axis=1) + self.covariates.shape[1])
        df = own.sum(axis=1) + rest.sum(axis=1) - n_fitted - 1
        enough = np.minimum(own.sum(axis=1), rest.sum(axis=1)) >= MIN_REPLICATES
        return Samples(own, rest, np.where(enough, np.maximum(df, 0), 0), paired)
