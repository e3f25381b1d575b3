"""What the distance statistic does when nothing happened: between random controls, and between guides."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy import sparse, stats

from scident._screen import Matching, Reference

_DRAWS = 2000
_SIZES = (8, 32, 128, 512)


class Null(NamedTuple):
    """The first three cumulants of a statistic, which a shifted gamma distribution is fitted to."""

    mean: np.ndarray
    variance: np.ndarray
    third: np.ndarray

    @property
    def skew(self) -> np.ndarray:
        """The skewness, or 0 where that is negative, which is the safe side for an upper tail."""
        return np.maximum(self.third, 0) / self.variance**1.5

    def pvalue(self, statistic: np.ndarray) -> np.ndarray:
        """Return the chance of a larger value."""
        return stats.pearson3.sf((statistic - self.mean) / np.sqrt(self.variance), self.skew)

    def raised(self, mean: np.ndarray, dimensions: np.ndarray) -> Null:
        """Raise the mean, with the rise spread evenly over so many directions."""
        rise = np.maximum(mean - self.mean, 0)
        variance = self.variance + 2 * rise**2 / dimensions
        return Null(self.mean + rise, variance, self.third + 8 * rise**3 / dimensions**2)

    def rows(self, rows: np.ndarray | list[int]) -> Null:
        """Select groups."""
        return Null(*(part[rows] for part in self))


class Resampling:
    """Compares random sets of reference cells with the others, at a few sizes, each on first need.

    Parameters
    ----------
    views
        For each view, a sample of the reference cells by its coordinates.
    norms
        Those cells by views: what each is expected to add to a squared length.
    stratum, weight
        Those cells' strata and weights.
    """

    def __init__(self, views: list[np.ndarray], norms: np.ndarray, stratum: np.ndarray, weight: np.ndarray):
        self._views = [_narrowed(view) for view in views]
        self._norms = norms
        self._n_cells = len(weight)
        everyone = np.ones(len(weight), bool)
        self._reference = Reference(everyone, stratum, weight, np.zeros((len(weight), 0)), stratum)
        self._sizes = np.unique(np.clip(_SIZES, 1, max(len(weight) // 2, 1)))
        self._drawn: dict[int, np.ndarray] = {}

    def null(self, sizes: np.ndarray) -> Null:
        """Return groups by views. Cumulants are interpolated in one over the size, where they are linear."""
        grid = 1 / self._sizes[::-1] + 1 / np.maximum(self._n_cells - self._sizes[::-1], 1)
        weights = [np.interp(1 / np.maximum(sizes, 1), grid, row) for row in np.eye(len(grid))[::-1]]
        terms = [
            weight[:, None] * self._draw(size)[:, None]
            for size, weight in zip(self._sizes, weights, strict=True)
            if weight.any()
        ]
        return Null(*np.sum(terms, axis=0))

    def _draw(self, size: int) -> np.ndarray:
        if size not in self._drawn:
            rng = np.random.default_rng(size)
            cells = np.concatenate([rng.choice(self._n_cells, size, replace=False) for _ in range(_DRAWS)])
            offsets = size * np.arange(_DRAWS + 1)
            member = sparse.csr_matrix((np.ones(len(cells)), cells, offsets), (_DRAWS, self._n_cells))
            matching = Matching.of(member, self._reference)
            weights = matching.own.toarray() - matching.taken @ self._reference.by_stratum
            weights = weights[matching.n_cells > 0].astype(np.float32)
            squares = np.column_stack([np.square(weights @ view).sum(axis=1) for view in self._views])
            values = squares / np.maximum(weights**2 @ self._norms, 1e-30)
            centred = values - values.mean(axis=0)
            self._drawn[size] = np.stack(
                [values.mean(axis=0), (centred**2).mean(axis=0) + 1e-12, (centred**3).mean(axis=0)]
            )
        return self._drawn[size]


def _narrowed(view: np.ndarray) -> np.ndarray:
    """Return rows with the same inner products, and no more columns than there are rows."""
    if view.shape[1] <= len(view):
        return view.astype(np.float32)
    view = view.astype(np.float32, copy=False)
    gram = (view @ view.T).astype(float)
    return np.linalg.cholesky(gram + (1e-4 * gram.diagonal().mean() + 1e-30) * np.eye(len(view))).astype(
        np.float32
    )


class ShiftVariance(NamedTuple):
    """How much the shifts of control guides differ beyond chance, in each view.

    Attributes
    ----------
    share
        The variance between guides, over that between cells.
    spread
        The variance of that share from guide to guide, beyond what an even effect on all genes would give.
    error
        The variance of its estimate.
    """

    share: np.ndarray
    spread: np.ndarray
    error: np.ndarray

    @classmethod
    def fit(cls, statistic: np.ndarray, null: Null, load: np.ndarray) -> ShiftVariance:
        """Estimate it by moments from control guides, by views."""
        load = load[:, None]
        excess = statistic - null.mean
        share = np.maximum(excess.sum(axis=0) / load.sum(), 0)
        even = null.variance * (1 + share * load) ** 2
        scatter = np.square(excess - share * load) * len(load) / (len(load) - 1)
        # The most that it can be is that of an effect along one direction.
        spread = np.clip((scatter - even).sum(axis=0) / np.square(load).sum(), 0, 2 * share**2)
        return cls(share, spread, (even + spread * load**2).sum(axis=0) / load.sum() ** 2)

    def widen(self, null: Null, load: np.ndarray) -> Null:
        """Add the guides' part to a null."""
        load = load[:, None]
        factor = 1 + self.share * load
        return Null(
            null.mean + self.share * load,
            null.variance * factor**2 + (self.spread + self.error) * load**2,
            null.third * factor**3 + 2 * self.spread**2 * load**3 / np.maximum(self.share, 1e-30),
        )
