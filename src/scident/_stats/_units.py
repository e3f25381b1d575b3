"""An estimate between cells, and what guides or replicates that differ add to its error."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy import special

from ._fdr import Z, deviate, two_sided
from ._moderation import VARIANCES, averaged_pvalues, implied_variance, posterior, refitted, typical

# A gene counts as changed from so many standard errors.
_CHANGED = 3
# In the prior of the changed genes, that of all genes counts as this many.
_PRIOR_GENES = 3
# With fewer degrees of freedom, Student's t would leave no fold change known.
_MIN_DF = 2


class Estimate(NamedTuple):
    """One group's genes, with the unit so far."""

    change: np.ndarray
    variance: np.ndarray
    score: np.ndarray
    pvalue: np.ndarray

    def widened(self, variance: np.ndarray | float) -> Estimate:
        """Allow for a further error of the change, which has this variance."""
        score = self.score / np.sqrt(1 + variance / implied_variance(*self[:3]))
        return Estimate(self.change, self.variance + variance, score, two_sided(score))


class Replicated(NamedTuple):
    r"""A ``change`` between replicates, whose variance is ``sampling + load * alpha``.

    Attributes
    ----------
    likelihood
        Features by ``VARIANCES``: that of :math:`\alpha`.
    errors
        Replicates by features: what each adds to the error of the change, as its residuals show it.
    n_responding
        The number of replicates that hold the perturbed cells.
    """

    change: np.ndarray
    sampling: np.ndarray
    load: np.ndarray
    likelihood: np.ndarray
    errors: np.ndarray
    n_responding: int


def with_unit(
    change: np.ndarray,
    variance: np.ndarray,
    score: np.ndarray,
    load: np.ndarray,
    weights: np.ndarray,
    grid: np.ndarray = VARIANCES,
) -> Estimate:
    """Allow for a variance between units, with the posterior ``weights``, that weighs ``load`` in a score."""
    pvalue = averaged_pvalues(score, load, weights, grid)
    return Estimate(change, variance, deviate(pvalue) * np.sign(score), pvalue)


def with_replicates(estimate: Estimate, fit: Replicated, prior: np.ndarray, are_sets: bool) -> Estimate:
    """Test a change between replicates. The ``estimate`` between cells lends it its exact tail.

    A gene that did not change has no response that could differ between donors. So that difference widens
    the intervals, and has no part in the test of no change. A gene set's own prior allows for it already.
    """
    weights = posterior(fit.likelihood, prior)
    least = np.maximum(fit.sampling, estimate.variance)
    variance = least + fit.load * (weights @ VARIANCES)
    evidence = np.minimum(fit.change**2 / (_CHANGED**2 * (least + fit.load * typical(prior))), 1)
    if (changed := evidence == 1).any() and not are_sets:
        own = refitted(fit.likelihood[changed], prior[changed], np.abs(fit.change[changed]), _PRIOR_GENES)
        responding = np.tile(own[np.abs(fit.change[changed]).argmin()], (len(prior), 1))
        responding[changed] = own
        wider = least + fit.load * (posterior(fit.likelihood, responding) @ VARIANCES)
        variance += evidence**2 * np.maximum(wider - variance, 0)
        variance += fit.change**2 * _of_strength(fit, changed / variance)
    sampling = implied_variance(*estimate[:3]) * np.maximum(fit.sampling / estimate.variance, 1)
    return with_unit(fit.change, variance, fit.change / np.sqrt(sampling), fit.load / sampling, weights)


def _of_strength(fit: Replicated, precision: np.ndarray) -> float:
    """Return the further variance of the changes, over their squares, if some donors respond more in all.

    The genes' own variances hold that difference. But many genes measure it no better than one does, so it
    needs Student's t.
    """
    information = precision * fit.change**2
    total = information.sum()
    observed = np.square(fit.errors @ (precision * fit.change) / total).sum()
    shared = max(observed - 1 / total, 0) * (1 - np.square(information / total).sum())
    return shared * ((special.stdtrit(max(fit.n_responding - 1, _MIN_DF), special.ndtr(Z)) / Z) ** 2 - 1)
