"""The odds of each cell type in each group against its reference, with cells as the unit."""

from __future__ import annotations

from typing import NamedTuple

import numba
import numpy as np
from scipy import sparse

from scident._screen import Matching, Reference, combinations, dense, one_hot
from scident._stats._saddlepoint import normal_score
from scident._stats._score import NORMAL_LIMIT

from ._crowding import Crowding
from ._procedure import NO_INFORMATION

# A stratum's shares are drawn toward those of all strata, which count as this many cells.
_PRIOR_CELLS = 5
_MAX_FITTED_CELLS = 50_000
# Taking out other targets leaves at least this much of a type's share in the reference.
_MIN_TILT = 0.05


class Odds(NamedTuple):
    """Groups by types: a log odds ratio, its variance, its normal deviate, and its variance if it is zero."""

    change: np.ndarray
    variance: np.ndarray
    score: np.ndarray
    null_variance: np.ndarray


def predicted_shares(reference: Reference, types: sparse.csr_matrix) -> np.ndarray:
    """Return cells by types: the chance of each type in a reference cell of like stratum and covariates."""
    counts = dense(reference.by_stratum @ types)
    overall = (counts.sum(axis=0) + 0.5) / (counts.sum(axis=0) + 0.5).sum()
    shares = (counts + _PRIOR_CELLS * overall) / (counts.sum(axis=1, keepdims=True) + _PRIOR_CELLS)
    shares = shares[reference.stratum]
    cells = np.flatnonzero(reference.cells)
    cells = cells[:: max(1, len(cells) // _MAX_FITTED_CELLS)]
    code = types[cells].indices
    if reference.covariates.shape[1] and len(np.unique(code)) > 1:
        from sklearn.linear_model import LogisticRegression

        columns = sparse.hstack([reference.strata, sparse.csr_matrix(reference.covariates)], "csr")
        fit = LogisticRegression(C=10, solver="newton-cg", tol=1e-6).fit(columns[cells], code)
        shares[:, fit.classes_] = np.maximum(fit.predict_proba(columns), 1e-9)
    return shares


class TypeCounts:
    """The cells of each type that each group, and its reference, has in each stratum.

    Parameters
    ----------
    matching, member
        The groups, which are wholly inside the reference or wholly outside.
    types, predicted
        Cells by types: which each cell is, and :func:`predicted_shares`.
    unmixing
        Groups by groups: what frees each of the others in its cells.

    Attributes
    ----------
    share, unadjusted, baseline
        Groups by types: the group's shares, its reference's, and what its reference predicts for them.
    tilt
        The factor in ``baseline`` that is due to other groups in the same cells.
    """

    def __init__(
        self,
        matching: Matching,
        member: sparse.csr_matrix,
        types: sparse.csr_matrix,
        predicted: np.ndarray,
        unmixing: sparse.csr_matrix | None = None,
        crowding: Crowding = Crowding(),  # noqa: B008
    ):
        unmixing = sparse.identity(member.shape[0], format="csr") if unmixing is None else unmixing
        reference = matching.reference
        group, cell = member.nonzero()
        matched = matching.taken[group, reference.stratum[cell]] > 0
        group = group[matched]
        cell = cell[matched]
        slot = combinations(len(cell), group, reference.stratum[cell])
        first = np.unique(slot, return_index=True)[1]
        slots = sparse.csr_matrix((np.ones(len(cell)), (slot, cell)), (len(first), member.shape[1]))
        stratum = reference.stratum[cell[first]]
        inside = reference.cells[cell[first], None]

        def sides(values: sparse.csr_matrix | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            own = dense(slots @ values)
            return own, dense(reference.by_stratum @ values)[stratum] - own * inside

        self._own, self._rest = sides(types)
        n_own = self._own.sum(axis=1)
        n_rest = self._rest.sum(axis=1)
        precision = n_own * n_rest / (n_own + n_rest)
        by_group = one_hot(group[first], member.shape[0]).T.tocsr()
        self._starts = by_group.indptr
        total = np.maximum(by_group @ precision, 1e-30)[:, None]
        self._inflation = np.abs(unmixing.diagonal())[:, None]
        self.unadjusted = by_group.multiply(precision / n_rest) @ self._rest / total
        if reference.covariates.shape[1]:
            of_own, of_rest = sides(predicted)
            self._tilt_reference(of_own / np.maximum(of_rest, 1e-12) * np.exp(crowding.change))
            self._inflation = self._inflation * (1 + total * np.maximum(_leverage(matching), crowding.noise))
        self.share = by_group.multiply(precision / n_own) @ self._own / total
        mixed = by_group.multiply(precision / n_rest) @ self._rest / total
        unmixed = self.share - unmixing @ (self.share - mixed)
        self.tilt = np.maximum((unmixed + 1e-9) / (mixed + 1e-9), _MIN_TILT)
        if unmixing.nnz > unmixing.shape[0]:
            self._tilt_reference(self.tilt[group[first]])
        self.tilt = self.tilt * np.exp(crowding.change)
        self.baseline = by_group.multiply(precision / n_rest) @ self._rest / total

    def _tilt_reference(self, factor: np.ndarray) -> None:
        tilted = self._rest * factor
        self._rest = tilted * (self._rest.sum(axis=1) / np.maximum(tilted.sum(axis=1), 1e-300))[:, None]

    def odds(self, groups: np.ndarray, unchanged: np.ndarray) -> Odds:
        """Compare each type with the other types that ``unchanged``, as these groups by types, marks.

        The score is Cochran, Mantel and Haenszel's, and the odds ratio is Mantel and Haenszel's.
        """
        inflation = self._inflation[groups]
        sums = np.zeros((9, len(groups), self._own.shape[1]))
        points = np.empty((3, 2 * np.diff(self._starts).max()))
        _add_tables(self._starts, groups, unchanged, self._own, self._rest, inflation[:, 0], *points, sums)
        rise, fall, information, precision, own, rest, of_own, of_rest, score = sums
        silent = information < 1e-9
        information = np.where(silent, 1, information)
        precision = np.where(silent, 1, precision)
        # One table of two by two that is as precise as the strata together.
        n_own, n_rest = (precision**2 / np.where(silent, 1, x) for x in (of_own, of_rest))
        a, b = n_own * own / precision, n_own * (1 - own / precision)
        c, d = n_rest * rest / precision, n_rest * (1 - rest / precision)
        pooled = (a + c) / (n_own + n_rest)
        stratifying = np.maximum(precision * pooled * (1 - pooled) / information, 1)
        # A side with no cell of a type is given half a cell, or less if that would turn the sign.
        half = 0.5 / (n_own + n_rest)
        above = np.where(rise > 1e-9, rise, np.minimum(half * np.maximum(a, d), fall))
        below = np.where(fall > 1e-9, fall, np.minimum(half * np.maximum(b, c), rise))
        variance = sum(1 / np.maximum(x, 0.5) for x in (a, b, c, d)) * stratifying
        return Odds(
            change=np.where(silent, 0, np.log(np.maximum(above, 1e-9) / np.maximum(below, 1e-9))),
            variance=np.where(silent, NO_INFORMATION, variance * inflation),
            score=score,
            null_variance=np.where(silent, NO_INFORMATION, inflation / information),
        )


def _leverage(matching: Matching) -> np.ndarray:
    """Return the variance that the slopes, which are fitted to the reference, add to each difference."""
    reference = matching.reference
    cells, stratum = reference.cells, reference.stratum
    terms = Reference(cells, stratum, cells * 1.0, reference.covariates, stratum)
    # The fit's own penalty bounds the slope of a covariate that does not vary in the reference.
    gram = terms.gram + np.eye(len(terms.gram))
    return (matching.imbalance * np.linalg.solve(gram, matching.imbalance.T).T).sum(axis=1, keepdims=True)


@numba.njit(cache=True, nogil=True)
def _add_tables(
    starts: np.ndarray,
    groups: np.ndarray,
    unchanged: np.ndarray,
    own: np.ndarray,
    rest: np.ndarray,
    inflation: np.ndarray,
    value: np.ndarray,
    count: np.ndarray,
    chance: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Sum over strata the terms of each table: group or reference, by this type or the unchanged others.

    The last row is the score, with the tail of its permutation distribution, whose points are kept in
    ``value``, ``count`` and ``chance``.
    """
    for row in range(len(groups)):
        for cell_type in range(own.shape[1]):
            total = sums[:, row, cell_type]
            k = 0
            for slot in range(starts[groups[row]], starts[groups[row] + 1]):
                a = own[slot, cell_type]
                c = rest[slot, cell_type]
                b = d = 0.0
                for other in range(own.shape[1]):
                    b += own[slot, other] * (unchanged[row, other] and other != cell_type)
                    d += rest[slot, other] * (unchanged[row, other] and other != cell_type)
                n = a + b + c + d
                if a + b == 0 or c + d < 1e-9:
                    continue
                precision = (a + b) * (c + d) / n
                share = (a + c) / n
                terms = (
                    a * d / n,
                    b * c / n,
                    precision * share * (1 - share) * n / max(n - 1, 1),
                    precision,
                    precision * a / (a + b),
                    precision * c / (c + d),
                    precision**2 / (a + b),
                    precision**2 / (c + d),
                )
                for place in range(8):
                    total[place] += terms[place]
                for side in range(2):
                    value[k] = 1 - side - share
                    count[k] = b + d if side else a + c
                    chance[k] = (a + b) / n
                    k += 1
            if total[2] >= 1e-9:
                z = (total[0] - total[1]) / np.sqrt(total[2] * inflation[row])
                if abs(z) > NORMAL_LIMIT:
                    for point in range(k):
                        value[point] /= np.sqrt(total[2])
                    z = normal_score(z, value[:k], count[:k], chance[:k])
                total[8] = z
