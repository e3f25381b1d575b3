"""How much control guides differ from each other in each gene, beyond what their cells explain."""

from __future__ import annotations

import numpy as np

from ._cell_level import Comparison
from ._mixtures import fit_priors, likelihoods, posterior

MIN_GUIDES = 3
_FOLDS = 10


class GuideVariance:
    """A one-way random-effects model of the control guides' log rates, by restricted maximum likelihood.

    A target's own guides play no part: they differ in strength, which is no reason to doubt the effect.

    Parameters
    ----------
    guides
        Each control guide against the rest of the reference.
    share
        Each guide's share of the reference.
    grid
        The variances to consider.
    """

    def __init__(self, guides: Comparison, share: np.ndarray, grid: np.ndarray):
        self._grid = grid
        self._abundance = guides.baseline.mean(axis=0)
        # Scores are close to normal where log ratios of few counts are not.
        rest = 1 - share[:, None]
        self._deviation = guides.score * np.sqrt(guides.null_variance) * rest
        self._noise = guides.null_variance * rest
        self._fold = np.arange(len(share)) % _FOLDS
        self._sums = np.stack([self._fold_sums(fold) for fold in np.unique(self._fold)])
        self.df = len(share) - 1

    def _fold_sums(self, fold: int) -> np.ndarray:
        sums = np.zeros((4, self._noise.shape[1], len(self._grid)))
        for guide in np.flatnonzero(self._fold == fold):
            weight = 1 / (self._noise[guide, :, None] + self._grid)
            deviation = self._deviation[guide, :, None]
            sums += weight, weight * deviation, weight * deviation**2, np.log(weight)
        return sums

    def posterior(self, without_fold: int | None = None) -> np.ndarray:
        """Return genes by grid, from all the guides or from those outside one fold."""
        weight, first, second, logs = self._sums[np.arange(len(self._sums)) != without_fold].sum(axis=0)
        likelihood = likelihoods((logs - np.log(weight) - second + first**2 / weight) / 2)
        return posterior(likelihood, fit_priors(likelihood, self._abundance))

    def held_out(self) -> list[np.ndarray]:
        """Return for each guide a posterior that did not see it."""
        by_fold = [self.posterior(fold) for fold in range(len(self._sums))]
        return [by_fold[fold] for fold in self._fold]
