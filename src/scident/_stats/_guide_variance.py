"""How much control guides differ from each other in each feature, beyond what their cells explain."""

from __future__ import annotations

import numpy as np

from ._moderation import VARIANCES, likelihoods

_FOLDS = 10


class GuideVariance:
    """A one-way random-effects model of the control guides' log rates, by restricted maximum likelihood.

    A target's own guides play no part: they differ in strength, which is no reason to doubt the effect.

    Parameters
    ----------
    score, variance
        Guides by features: each against the rest of the reference, and the variance of its log ratio.
    share
        Each guide's share of the reference.
    grid
        The variances to consider.

    Attributes
    ----------
    fold
        Each guide's fold, so that it can be judged by a variance that it had no part in.
    """

    def __init__(
        self, score: np.ndarray, variance: np.ndarray, share: np.ndarray, grid: np.ndarray = VARIANCES
    ):
        # Scores are close to normal where log ratios of few counts are not.
        rest = 1 - share[:, None]
        self.fold = np.arange(len(share)) % _FOLDS
        self._sums = np.zeros((self.fold.max() + 1, 4, len(grid), score.shape[1]))
        for fold, deviation, noise in zip(
            self.fold, score * np.sqrt(variance) * rest, variance * rest, strict=True
        ):
            weight = 1 / (noise + grid[:, None])
            self._sums[fold] += weight, weight * deviation, weight * deviation**2, np.log(weight)

    def likelihood(self, without_fold: int | None = None) -> np.ndarray:
        """Return features by the grid, from all the guides or from those outside one fold."""
        weight, first, second, logs = self._sums[np.arange(len(self._sums)) != without_fold].sum(axis=0)
        return likelihoods((logs - np.log(weight) - second + first**2 / weight).T / 2)
