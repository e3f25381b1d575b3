"""Is a group's mean expression further from the controls' than noise would put it?"""

from __future__ import annotations

import numpy as np
import pandas as pd
from scipy import stats

from scident._keys import OK
from scident._screen import Matching, Screen, membership

from ._null import GuideVariance, Null, Resampling
from ._space import Space

_FOLDS = 10
_TAIL = 0.025
_COLUMNS = ["effect", "effect_low", "effect_high", "pvalue"]


class DistanceTest:
    """The statistic is a shift's squared length over what its own cells' lengths predict for it.

    It is taken in two *views*: all genes, and the axes in which other targets differ, where weak effects
    stand out. Those axes never saw the tested target or a control, so the labels cannot flatter it.

    Parameters
    ----------
    screen
        The cells.
    shared_axes
        If false, only the first view is used.

    Attributes
    ----------
    guides
        The rows of ``screen.guides`` of the control guides that have enough cells to be tested.
    """

    def __init__(self, screen: Screen, shared_axes: bool = True):
        self._screen, self._space = screen, Space(screen.expression, screen.stratum, screen.control)
        # One view leaves out each fold of the targets, and the last, for control guides, leaves out none.
        n_folds = min(_FOLDS, len(screen.targets))
        axes = self._space.axes(screen.target, screen.target % n_folds, n_folds)
        self._bases = list(axes) if shared_axes else []
        self._norms = np.column_stack([self._space.norms, self._space.norms_along(self._bases)])
        self._resampling = Resampling(lambda m: self._measure(m)[0], screen.control, screen.stratum)

        codes = np.where(screen.control, screen.guide, -1)
        self.guides = np.flatnonzero(
            screen.status(screen.compare(membership(codes, len(screen.guides)))) == OK
        )
        self.guide_matching = screen.compare(membership(codes, len(screen.guides))[self.guides])
        self._variance = GuideVariance(*np.zeros((3, self._norms.shape[1])))
        if len(self.guides):
            self._controls = self._observe(self.guide_matching)
            statistic, _, null, load = self._controls
            self._variance = GuideVariance.fit(statistic, null, load)

    def targets(self) -> pd.DataFrame:
        """Test each target."""
        n_targets = len(self._screen.targets)
        return self.groups(self._screen.matching, 1 + np.arange(n_targets) % min(_FOLDS, n_targets))

    def groups(self, matching: Matching, view: np.ndarray | None = None) -> pd.DataFrame:
        """Test any groups, in all genes and in one more view each. Those that cannot be tested get NaN."""
        usable = self._screen.status(matching) == OK
        if not usable.any():
            return pd.DataFrame(np.nan, range(len(usable)), _COLUMNS)
        statistic, noise, null, load = self._observe(matching, usable)
        table = self._judge(statistic, noise, self._variance.widen(null, load), matching.size, load, view)
        return table.where(pd.Series(usable), axis=0)

    def control_guides(self) -> pd.DataFrame:
        """Test each control guide against the others, with the variance between those others."""
        if not len(self.guides):
            return pd.DataFrame(columns=_COLUMNS, dtype=float)
        statistic, noise, null, load = self._controls
        widened = []
        for own in np.eye(len(load), dtype=bool):
            variance = GuideVariance.fit(statistic[~own], null.rows(~own), load[~own])
            widened.append(variance.widen(null.rows(own), load[own]))
        null, view = Null(*np.concatenate(widened, axis=1)), np.full(len(load), len(self._bases))
        return self._judge(statistic, noise, null, self.guide_matching.size, load, view)

    def _measure(self, matching: Matching) -> tuple[np.ndarray, np.ndarray]:
        """Return the statistic and its denominator, as groups by views."""
        shift, noise = self._space.shift(matching), matching.noise(self._norms)
        squares = [np.square(part).sum(axis=1) for part in (shift, *(shift @ b.T for b in self._bases))]
        return np.column_stack(squares) / np.maximum(noise, 1e-30), noise

    def _observe(
        self, matching: Matching, usable: np.ndarray | bool = True
    ) -> tuple[np.ndarray, np.ndarray, Null, np.ndarray]:
        # Groups that go untested borrow a size, so that nothing is drawn for their sake.
        null = self._resampling.null(np.where(usable, matching.size, matching.size.max()))
        return *self._measure(matching), null, np.maximum(matching.load(self._screen.guide) - 1, 0)

    def _judge(
        self,
        statistic: np.ndarray,
        noise: np.ndarray,
        null: Null,
        size: np.ndarray,
        load: np.ndarray,
        view: np.ndarray | None,
    ) -> pd.DataFrame:
        # A group with no axes to be seen along has the first view twice, which leaves its test as it is.
        has_axes = np.array([False, *(len(basis) > 0 for basis in self._bases)])
        second = np.zeros(len(size), int) if view is None else view * has_axes[view]
        pair = np.arange(len(size))[:, None], np.column_stack([np.zeros_like(second), second])
        statistic, noise, null = statistic[pair], noise[pair], Null(*(part[pair] for part in null))
        pvalues = null.pvalue(statistic)

        # The squared effect's estimate has variance a + b * truth. Its interval solves that for the truth.
        square, a = np.maximum(statistic - null.mean, 0) * noise, null.variance * noise**2
        b = 4 * (1 + self._variance.share[pair[1]] * load[:, None]) / np.maximum(size, 1)[:, None]

        def bound(z: np.ndarray | float) -> np.ndarray:
            return square + z * z * b / 2 + z * np.sqrt(a + b * square + (z * b) ** 2 / 4)

        low = bound(-stats.pearson3.isf(np.where(second, _TAIL / 2, _TAIL)[:, None], null.skew))
        # The shift within some axes is a lower limit for the whole shift.
        ends = [np.sqrt(np.maximum(x.max(axis=1), 0)) for x in (square, low, bound(stats.norm.isf(_TAIL)))]
        simes = np.minimum(2 * pvalues.min(axis=1), pvalues.max(axis=1))
        return pd.DataFrame(np.column_stack([*ends, simes]), columns=_COLUMNS)
