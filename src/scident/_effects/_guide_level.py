"""How much control guides differ from each other in each gene, beyond what their cells explain."""

from __future__ import annotations

from functools import cached_property

import numpy as np
from scipy import sparse

from scident._keys import MIN_TARGET_CELLS
from scident._screen import Layout, Matching, Reference
from scident._workers import each

from ._cell_level import Comparison
from ._mixtures import fit_priors, likelihoods, posterior

MIN_GUIDES = 3
_FOLDS = 10


def usable_guides(layout: Layout, member: sparse.csr_matrix, terms: Reference) -> np.ndarray:
    """Mark the control guides, given as guides by cells, that can show how much guides differ."""
    matching = Matching.of(member, terms)
    enough = np.minimum(matching.n_cells, matching.n_controls) >= MIN_TARGET_CELLS
    # Where each guide is a replicate too, the replicates carry the variance between them.
    if layout.replicates is not None and not layout.replicates.paired:
        enough &= (member @ layout.replicates.cells).getnnz(axis=1) > 1
    return enough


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
        self._sums = np.stack([*each(self._fold_sums, range(self._fold.max() + 1), "Guides", here=True)])
        self.df = len(share) - 1

    def _fold_sums(self, fold: int) -> np.ndarray:
        sums = np.zeros((4, len(self._grid), self._noise.shape[1]))
        for guide in np.flatnonzero(self._fold == fold):
            term = 1 / (self._noise[guide] + self._grid[:, None])
            sums[3] += np.log(term)
            for total in sums[:3]:
                total += term
                term *= self._deviation[guide]
        return sums.swapaxes(1, 2)

    def posterior(self, without_fold: int | None = None) -> np.ndarray:
        """Return genes by grid, from all the guides or from those outside one fold."""
        weight, first, second, logs = self._sums[np.arange(len(self._sums)) != without_fold].sum(axis=0)
        likelihood = likelihoods((logs - np.log(weight) - second + first**2 / weight) / 2)
        # The tests read it by points of the grid.
        return np.asfortranarray(posterior(likelihood, fit_priors(likelihood, self._abundance)))

    @cached_property
    def held_out(self) -> list[np.ndarray]:
        """For each guide, a posterior that did not see it."""
        by_fold = [*each(self.posterior, range(len(self._sums)), "Guides", here=True)]
        return [by_fold[fold] for fold in self._fold]
