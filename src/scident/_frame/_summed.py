"""The weights' posterior as a sum over each gene's intercept, which is the controls' error.

With few controls, a gene may rise in one programme or fall in another. A fit holds only one of these
explanations, and takes the programme that has more genes. Priors that are learned from such a fit give that
programme more genes still, until it has them all. Given the intercept, there is only one explanation.
"""

from __future__ import annotations

import numpy as np
from scipy import special

from ._side import Side

# The sum spans so many standard errors of the intercept either way.
_SPAN = 4
# Its step is in the smaller standard errors that the intercept has once the weights are known.
_STEP = 1.5
# The part of the intercept's error that is summed is at most so many of those, over the number of programmes.
# With more programmes, more of a gene's weights are zero, and pin it. The rest stays integrated out.
_MAX_WIDTH = 16


class Summed(Side):
    """The weights at each value of the intercepts, as values by genes by programmes.

    Parameters
    ----------
    weights
        A fit's weights. Each programme's prior is learned anew, from the mean of theirs.
    gram, products
        Their normal equations, with the intercept integrated out.
    coupling
        Genes by programmes: the fall of the intercept for a weight of 1, in its standard errors.

    Attributes
    ----------
    log_evidence
        Each gene's, over that of zero weights.
    """

    def __init__(self, weights: Side, gram: np.ndarray, products: np.ndarray, coupling: np.ndarray):
        n_programmes = gram.shape[1]
        width = np.sqrt(np.median(inverse_form(gram + np.eye(n_programmes), coupling)))
        # One programme has no rival explanation.
        summed = min(width, _MAX_WIDTH / n_programmes) * (n_programmes > 1)
        coupling = coupling * summed / max(width, 1e-9)
        n_steps = np.ceil(_SPAN * np.hypot(1, summed) / _STEP) * (summed > 0)
        grid = _STEP * np.arange(-n_steps, n_steps + 1)[:, None]
        shifts = grid - (coupling * weights.mean).sum(axis=1)
        given = gram + coupling[:, :, None] * coupling[:, None], products - coupling * shifts[..., None]
        super().__init__(
            np.tile(weights.mean, (len(shifts), 1, 1)), weights.scales, weights.n_zeros, weights.units
        )
        self.shares[:] = weights.shares.mean(axis=0)
        for learn in False, True:
            self.update(*given, learn=learn)
            terms = self.bound(*given) - shifts**2 / 2
            self._chances = special.softmax(terms, axis=0)
        self.log_evidence = special.logsumexp(terms, axis=0) - special.logsumexp(-(grid**2) / 2)

    def average(self, values: np.ndarray) -> np.ndarray:
        """Return the posterior mean of something that is known at each value of the intercepts."""
        return np.einsum("jg,jgk->gk", self._chances, values)

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each gene's mean weights, and their covariance."""
        within = self.average(self.variance)
        return self.average(self.mean), self._between() + within[:, :, None] * np.eye(within.shape[1])

    def errors(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the standard error that each weight has alone, and the one that a gene's weights share.

        They share that which follows the intercept. It lies nearly along one axis, which is kept.
        """
        between = self._between()
        sizes, axes = np.linalg.eigh(between)
        shared = axes[..., -1] * np.sqrt(sizes[:, -1:].clip(min=0))
        alone = self.average(self.variance) + np.einsum("gkk->gk", between) - shared**2
        return np.sqrt(alone.clip(min=0)), shared * np.where(shared.sum(axis=1) < 0, -1, 1)[:, None]

    def sign_probability(self, signs: np.ndarray) -> np.ndarray:
        """Return the probability that each weight has a given sign, where that sign is the likelier one."""
        return self.average(self.probability * (self.mean * signs > 0))

    def _between(self) -> np.ndarray:
        """Return the covariance that each gene's weights owe to its intercept."""
        apart = ((self.mean - self.average(self.mean)) * np.sqrt(self._chances)[..., None]).swapaxes(0, 1)
        return apart.swapaxes(1, 2) @ apart

    def _learned(self, shares: np.ndarray, likelihood: np.ndarray) -> np.ndarray:
        """Learn from each gene's likelihood over all values, whose chances then follow the new prior."""
        of_others = self._chances / (shares @ likelihood)
        shares = super()._learned(shares, np.einsum("jg,jcg->cg", of_others, likelihood))
        chances = of_others * (shares @ likelihood)
        self._chances = chances / chances.sum(axis=0)
        return shares


def inverse_form(gram: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return ``v @ inv(G) @ v`` for each gene's matrix and values."""
    return (values * np.linalg.solve(gram, values[..., None])[..., 0]).sum(axis=1)
