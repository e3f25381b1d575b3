"""How much a whitened shift varies between replicates."""

from __future__ import annotations

import numpy as np
from scipy import sparse

from scident._screen import Matching, Reference, Replicates, combinations

from ._space import Space

_MAX_LEVERAGE = 0.9


def directions(shift: np.ndarray) -> np.ndarray:
    """Return the rows at a length of 1."""
    return shift / np.maximum(np.linalg.norm(shift, axis=1, keepdims=True), 1e-30)


class Sandwich:
    """The cluster-robust (sandwich) variance, with Bell and McCaffrey's correction for leverage."""

    def __init__(self, space: Space, reference: Reference, replicates: Replicates):
        self._values = space.values
        self._whiten = space.whiten
        self._strata = reference.strata
        self._code = replicates.code
        self._replicates = sparse.identity(len(replicates.block), format="csc")
        mass = reference.by_stratum @ np.ones(len(self._code))
        self._means = reference.by_stratum @ space.values / np.maximum(mass, 1e-30)[:, None]
        self._stratum, self._of_stratum, self._reference_sums = self._samples(reference.by_stratum)

    def _samples(self, weights: sparse.csr_matrix) -> tuple[np.ndarray, sparse.csc_matrix, np.ndarray]:
        """Part rows of weights by replicate, and return each part's row, its replicate and its sums.

        The sums are of whitened residuals, with the summed weight beside them.
        """
        entries = weights.tocoo()
        sample = combinations(entries.nnz, entries.row, self._code[entries.col])
        first = np.unique(sample, return_index=True)[1]
        parts = sparse.csr_matrix((entries.data, (sample, entries.col)), (len(first), len(self._code)))
        residuals = self._whiten(parts @ self._values - parts @ self._strata @ self._means)
        replicate = self._replicates[:, self._code[entries.col[first]]]
        return entries.row[first], replicate, np.c_[residuals, parts.sum(axis=1).A1]

    def __call__(self, matching: Matching, shift: np.ndarray) -> np.ndarray:
        """Return groups by three: the replicates' noise in a squared shift, along it, and its dimensions."""
        owner, replicate, sums = self._samples(matching.own)
        rows = []
        for group, direction in enumerate(directions(shift)):
            mine = np.flatnonzero(owner == group)
            added = replicate[:, mine] @ sums[mine]
            taken = self._of_stratum.multiply(matching.taken[group, self._stratum]) @ self._reference_sums
            share = added[:, -1] / added[:, -1].sum()
            leverage = np.clip(np.maximum(share, taken[:, -1]), 0, _MAX_LEVERAGE)
            residuals = (added - taken - np.outer(share, added.sum(axis=0)))[:, :-1]
            residuals /= np.sqrt(1 - leverage)[:, None]
            gram = residuals @ residuals.T
            # The noise is itself estimated, which counts like fewer directions.
            overlap = np.square(np.triu(gram, 1)).sum() * 2 * (1 + 3 / np.count_nonzero(leverage))
            dimensions = max(gram.trace() ** 2 / max(overlap, 1e-30), 0.5)
            rows.append([gram.trace(), np.square(residuals @ direction).sum(), dimensions])
        return np.array(rows)
