"""What the distance statistic does when nothing happened: between random controls, and between guides."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import sparse, stats

from scident._screen import Matching

_DRAWS = 2000
_SIZES = (8, 32, 128, 512)
_MIN_GUIDES = 3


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

    def rows(self, rows: np.ndarray) -> Null:
        """Select groups."""
        return Null(*(part[rows] for part in self))


class Resampling:
    """Compares random sets of controls with the other controls, at a few sizes, each on first need."""

    def __init__(self, statistic: Callable[[Matching], np.ndarray], control: np.ndarray, stratum: np.ndarray):
        self._statistic, self._control, self._stratum = statistic, control, stratum
        self._sizes = np.unique(np.clip(_SIZES, 1, max(control.sum() // 2, 1)))
        self._drawn: dict[int, np.ndarray] = {}

    def null(self, sizes: np.ndarray) -> Null:
        """Return groups by views. Cumulants are interpolated in one over the size, where they are linear."""
        grid = 1 / self._sizes[::-1] + 1 / np.maximum(self._control.sum() - self._sizes[::-1], 1)
        weights = [np.interp(1 / np.maximum(sizes, 1), grid, row) for row in np.eye(len(grid))[::-1]]
        terms = [
            weight[:, None] * self._draw(size)[:, None]
            for size, weight in zip(self._sizes, weights, strict=True)
            if weight.any()
        ]
        return Null(*np.sum(terms, axis=0))

    def _draw(self, size: int) -> np.ndarray:
        if size not in self._drawn:
            rng, pool = np.random.default_rng(size), np.flatnonzero(self._control)
            cells = np.concatenate([rng.choice(pool, size, replace=False) for _ in range(_DRAWS)])
            member = sparse.csr_matrix(
                (np.ones(len(cells)), cells, size * np.arange(_DRAWS + 1)), (_DRAWS, len(self._control))
            )
            matching = Matching.of(member, self._control, self._stratum)
            values = self._statistic(matching)[matching.n_cells > 0]
            centred = values - values.mean(axis=0)
            self._drawn[size] = np.stack(
                [values.mean(axis=0), (centred**2).mean(axis=0) + 1e-12, (centred**3).mean(axis=0)]
            )
        return self._drawn[size]


class GuideVariance(NamedTuple):
    """How much guides differ for no reason, in each view.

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
    def fit(cls, statistic: np.ndarray, null: Null, load: np.ndarray) -> GuideVariance:
        """Estimate it by moments from control guides, by views. With under three it is taken as zero."""
        if len(load) < _MIN_GUIDES:
            return cls(*np.zeros((3, statistic.shape[1])))
        load, excess = load[:, None], statistic - null.mean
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
