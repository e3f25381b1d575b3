"""What a change in the mix of finer types would leave, between cells of one inferred type."""

from __future__ import annotations

import numpy as np
from sklearn.utils.extmath import randomized_svd

from scident._stats._robust import HALVED

from ._cells import CellTest

_AXES = 5
# With fewer features for each axis, the axes could fit any response.
_FEATURES_PER_AXIS = 20
_SAMPLE_CELLS = 1000
# No cell counts for more than so many standard deviations in any gene.
_OUTLYING = 5
_STEPS = 20


class FinerTypes:
    """The axes along which the reference's cells of one type differ most.

    An inferred type may hold several true ones, and a response can move cells across its border. Either
    shifts a target's cells along these axes. ``suspects`` marks the cells of targets that changed the mix.
    """

    def __init__(self, test: CellTest, suspects: np.ndarray):
        self._suspects = suspects
        cells = np.flatnonzero(test.screen.reference & test.usable)[:_SAMPLE_CELLS]
        residuals = test.residuals(cells, np.arange(len(test.columns)))
        broad = residuals[:, test.broad]
        broad = np.clip(broad / (broad.std(axis=0) + 1e-30), -_OUTLYING, _OUTLYING)
        along = randomized_svd(broad.T, _AXES, transpose=False, random_state=0)[2]
        along = along[: len(test.columns) // _FEATURES_PER_AXIS]
        self._axes = (along @ residuals / test.typical).T

    def share(self, cells: np.ndarray, change: np.ndarray, variance: np.ndarray) -> np.ndarray:
        """Return the share of each gene's change that the axes explain, in a robust fit."""
        weight = 1 / variance
        if not self._axes.size or not self._suspects[cells].all():
            return 0 * weight
        for _ in range(_STEPS):
            weighted = self._axes.T * weight
            fitted = self._axes @ np.linalg.lstsq(weighted @ self._axes, weighted @ change)[0]
            weight = 1 / (variance + np.square((change - fitted) / HALVED))
        return np.clip(fitted * change / (change**2 + 1e-30), 0, 1)
