"""A test of each gene in each target, from sums over cells."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse, special, stats

from scident._screen import Matching, Stream, dense, membership, one_hot

_BLOCK_ENTRIES = 2**22
# A gene's variance between units is averaged with that of genes of like abundance, which counts as this many
# degrees of freedom.
_PRIOR_DF = 4
_BINS = 20
# Added to both means of a fold change, as counts in the whole target.
_PSEUDOCOUNT = 0.5


class Units(NamedTuple):
    """What varies independently, above the cells.

    Attributes
    ----------
    code
        Each cell's guide or replicate.
    paired
        Whether each unit has controls of its own, and is part of the strata.
    """

    code: np.ndarray
    paired: bool


def gene_tests(
    rates: Stream, target: np.ndarray, stratum: np.ndarray, units: Units
) -> tuple[dict[str, np.ndarray], Matching, bool]:
    """Return arrays of targets by genes, the matching, and whether any units could be compared.

    ``target`` is -1 for controls. Within cells, the test is a stratified permutation test, by the first three
    cumulants of its exact distribution. Variance between units then widens it, as in a t test.
    """
    member = membership(target, target.max() + 1)
    matching = Matching.of(member, target < 0, stratum)
    between, size = _Between(target, stratum, units, matching), np.maximum(matching.size, 1e-12)[:, None]
    parts = []
    for block in rates.column_blocks(max(1, _BLOCK_ENTRIES // max(between.n_units, member.shape[0]))):
        second, third = _cumulants(block, target, stratum)
        second = np.maximum(second, 1e-30)
        shift = matching.shift(block)
        scaled = shift * size / np.sqrt(second), third / second**1.5, between.scatter(block) * size / second
        silent = second < 1e-12
        parts.append([shift, matching.baseline(block), *(np.where(silent, 0, x) for x in scaled)])
    shift, baseline, z, skew, scatter = np.concatenate(parts, axis=2)

    # The tail that a skewed null cuts short is judged as if it were normal.
    tail = stats.pearson3.sf(np.abs(z), np.maximum(skew * np.sign(z), 0))
    tail = np.maximum(tail, special.ndtr(-np.abs(z)))
    score = np.where(tail > 0, -special.ndtri(np.minimum(tail, 0.5)), np.maximum(np.abs(z), 40))
    if replicated := bool(between.df.any()):
        score /= np.sqrt(between.inflation(scatter, baseline.mean(axis=0)))
        tail = special.stdtr((between.df + _PRIOR_DF)[:, None], -score)
    floor = _PSEUDOCOUNT / np.maximum(matching.n_cells, 1)[:, None]
    mean = np.maximum(baseline + shift, 0)
    results = {
        "log2_fold_change": np.log2((mean + floor) / (baseline + floor)),
        "mean_control": baseline,
        "score": score * np.sign(z),
        "pvalue": np.minimum(2 * tail, 1),
    }
    return results, matching, replicated


def _cumulants(values: sparse.csr_matrix, target: np.ndarray, stratum: np.ndarray) -> np.ndarray:
    """Return the second and third cumulants of each target's sum, when shuffled with its controls."""
    cumulants = np.zeros((2, target.max() + 1, values.shape[1]))
    for cells in pd.Series(stratum).groupby(stratum).indices.values():
        present, group, counts = np.unique(target[cells], return_inverse=True, return_counts=True)
        if present[0] >= 0:
            continue
        member, block = membership(group, len(present)), values[cells]
        n, rest = counts[1:, None].astype(float), float(counts[0])
        total = n + rest
        sums = (dense(member @ block.power(k)) for k in (1, 2, 3))
        m1, m2, m3 = ((part[1:] + part[0]) / total for part in sums)
        factor = n * rest / (total - 1)
        cumulants[0, present[1:]] += factor * (m2 - m1 * m1)
        cumulants[1, present[1:]] += (
            factor * (rest - n) / np.maximum(total - 2, 1) * (m3 - m1 * (3 * m2 - 2 * m1 * m1))
        )
    return cumulants


class _Between:
    """The variance between a target's units, by the method of moments.

    Unpaired units, such as guides, are pooled with those of the controls.
    """

    def __init__(self, target: np.ndarray, stratum: np.ndarray, units: Units, matching: Matching):
        n_targets, control = target.max() + 1, target < 0
        used = ~control if units.paired else np.isin(stratum, stratum[control])
        pairs, inverse = np.unique(np.c_[target, units.code][used], axis=0, return_inverse=True)
        code = np.full(len(target), -1)
        code[used] = inverse.ravel()
        member, self.n_units = membership(code, len(pairs)), len(pairs)
        if units.paired:
            own = Matching.of(member, control, stratum)
            self._weights, self._shift = own.size, own.shift
        else:
            self._weights = member.getnnz(axis=1).astype(float)
            means = sparse.diags(1 / self._weights) @ member
            table = means @ one_hot(stratum, stratum.max() + 1)
            centring = sparse.diags(1 / np.maximum(matching.controls.getnnz(axis=1), 1)) @ matching.controls
            self._shift = lambda values: dense(means @ values) - table @ dense(centring @ values)
        # The controls are the last owner.
        self._owner = membership(pairs[:, 0] % (n_targets + 1), n_targets + 1)
        self._totals = np.maximum(self._owner @ self._weights, 1e-12)
        concentration = self._owner @ self._weights**2 / self._totals
        self.df = self._pooled(np.maximum(self._owner @ (self._weights > 0) - 1, 0))
        self._information = self._pooled(self._totals - concentration) * (self.df > 0)
        self._load = concentration[:-1] if units.paired else matching.load(code + 1)

    @staticmethod
    def _pooled(by_owner: np.ndarray) -> np.ndarray:
        return by_owner[:-1] + by_owner[-1]

    def scatter(self, values: sparse.csr_matrix) -> np.ndarray:
        """Return the units' weighted sum of squares about their target's mean."""
        shifts, weights = self._shift(values), self._weights[:, None]
        squares = self._owner @ (weights * shifts**2)
        return self._pooled(squares - np.square(self._owner @ (weights * shifts)) / self._totals[:, None])

    def inflation(self, scatter: np.ndarray, abundance: np.ndarray) -> np.ndarray:
        """Return the factor by which units raise a shift's variance. ``scatter`` is in cell variances."""
        df, information = self.df[:, None], self._information[:, None]
        excess = (scatter - df) * (df > 0)
        bins = stats.rankdata(abundance, "min") * min(_BINS, len(abundance) // _BINS) // (len(abundance) + 1)
        prior = pd.Series(excess.sum(axis=0)).groupby(bins).transform("mean").to_numpy() / information.sum()
        own = excess / np.maximum(information, 1e-12)
        share = (df * own + _PRIOR_DF * np.maximum(prior, 0)) / (df + _PRIOR_DF)
        return 1 + np.maximum(share, 0) * self._load[:, None]
