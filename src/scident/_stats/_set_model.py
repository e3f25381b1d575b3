"""Gene sets as features, which are summed and tested as genes are."""

from __future__ import annotations

import numpy as np
from scipy import sparse

from ._null_model import Cells, CountModel, Weighted
from ._score import AA, AE, EE, A, E

# A gene departs from its set if it lies so many standard errors from the set's other genes.
_DEPARTS = 3
_CENTRING_STEPS = 5
# A gene that is expected to have so many counts has half the weight in its set's mean.
_MEASURED = 20


class SetModel:
    r"""The weighted sums of some genes' counts, given as genes by sets, under the genes' null model.

    A gene with a negative weight adds what it observed to what its set expects, and the reverse. So if the
    genes change by the factors :math:`r` and :math:`1 / r`, as their signs say, the set's ratio is :math:`r`.
    A set is summed with most of its information on the positive side, and ``signs`` undoes that.

    Attributes
    ----------
    shares
        Genes by sets: each gene's signed share of the set's change.
    slopes, by_size
        How far each set moves with each covariate, and with the size factors.
    """

    def __init__(self, genes: CountModel, sets: sparse.csr_matrix, typical: np.ndarray):
        self._genes = genes
        self._typical = typical
        # Past about one count in a cell, a gene gains little weight, so that no single one speaks for a set.
        sets = sparse.diags(1 / (1 + typical)) @ sets
        self.signs = np.where(typical @ sets < 0, -1.0, 1.0)
        sets = sparse.csr_matrix(sets @ sparse.diags(self.signs / abs(sets).max(axis=0).toarray()[0]))
        total = typical @ abs(sets)
        self.shares = sparse.csr_matrix(sparse.diags(typical) @ sets @ sparse.diags(1 / total))
        self.slopes = genes.slopes @ self.shares
        self.by_size = np.ones(len(typical)) @ self.shares
        self._up, self._down, self._squares = (
            sparse.csr_matrix(x.T, dtype=np.float32)
            for x in (sets.maximum(0), (-sets).maximum(0), sets.power(2))
        )
        self.typical = (genes.typical @ sets.power(2)).astype(np.float32)
        self.mean = genes.mean @ abs(sets)
        self.exponent = np.ones(len(total), np.float32)
        self.dispersion = (genes.dispersion * typical**2) @ sets.power(2) / total**2

    def weighted(self, cells: Cells) -> Weighted:
        """Return these cells' sums and what they expect."""
        observed, expected, weight = (np.ascontiguousarray(x.T) for x in self._genes.weighted(cells))
        of_up = self._up @ expected
        of_down = self._down @ expected
        counting = self._squares @ (weight * expected) / (of_up + of_down + np.float32(1e-30))
        sums = self._up @ observed + of_down, of_up + self._down @ observed, counting
        return Weighted(*(np.ascontiguousarray(x.T) for x in sums))

    def excess(
        self, change: np.ndarray, variance: np.ndarray, n_cells: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return how far each set's log ratio exceeds the mean of its genes', and the variance of that.

        A few genes that rise a hundredfold would otherwise speak for their set. This is Jensen's gap, of the
        departures that are more than noise. In that mean, all genes that so many cells can measure weigh
        alike.
        """
        shares = self.shares.tocoo()
        sign = np.sign(shares.data)

        def mean(values: np.ndarray) -> np.ndarray:
            return np.bincount(shares.col, np.abs(shares.data) * values, shares.shape[1])

        signed = sign * change[shares.row]
        limit = _DEPARTS**2 * variance[shares.row]
        departure = 0 * signed
        for _ in range(_CENTRING_STEPS):
            centre = mean(signed - departure)[shares.col]
            departure = (signed - centre) * np.maximum(1 - limit / (np.square(signed - centre) + 1e-30), 0)
        ratio = np.exp(sign * (centre + departure))
        summed = np.log(mean(np.where(sign > 0, ratio, 1)) / mean(np.where(sign > 0, 1, ratio)))
        typical = self._typical[shares.row]
        n_counts = n_cells * self._genes.mean[shares.row]
        weight = n_counts / (n_counts + _MEASURED) * (1 + typical) / typical
        weight /= mean(weight)[shares.col]
        noise = mean(np.abs(shares.data) * weight**2 * variance[shares.row] * (departure != 0))
        return summed - mean(weight * (centre + departure)), noise

    @staticmethod
    def settle(moments: np.ndarray) -> None:
        """Move the noise in what is expected to what is observed. The residuals' squares keep their sum."""
        mean = moments[:, A] / (moments[:, E] + 1e-150)
        excess = moments[:, AE] - mean * moments[:, EE]
        moments[:, AA] -= 2 * mean * excess
        moments[:, AE] -= excess
