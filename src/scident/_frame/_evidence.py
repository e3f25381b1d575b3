"""The log evidence by which factorisations with different numbers of programmes are compared.

A fit's own lower bound will not do. It counts only one explanation of each gene, it favours weights that
happen to suit its coarse prior, and it takes a programme's targets to move its genes in exactly the same
proportions.
"""

from __future__ import annotations

import numpy as np

from ._changes import Changes
from ._side import Side
from ._sparse import WEIGHT_ZEROS, Factorisation, grams, linearised
from ._summed import inverse_form

# What a target does to a gene may differ from its programme's share by up to this fraction, as a standard
# deviation.
MAX_UNEVENNESS = 0.3
_UNEVENNESSES = np.linspace(0, MAX_UNEVENNESS, 7)
# Standard deviations of the components of a fine prior for weights, in natural logs.
_SCALES = np.r_[0, np.geomspace(0.1, 2.5, 9)]
_UPDATES = 5


def log_evidence(table: Changes, fit: Factorisation, about: np.ndarray | None) -> float:
    """Return a fit's bound, and what that leaves out. Rivals must be linearised about the same changes."""
    response, variance = linearised(table, about)
    activities = fit.activities
    # A programme's strongest activity is 1 by definition, so the bound need not charge for it.
    of_scales = np.take_along_axis(activities.divergence, np.abs(activities.mean).argmax(axis=0)[None], 0)
    finer = Side(fit.weights.mean, _SCALES, WEIGHT_ZEROS, fit.least_units)
    for _ in range(_UPDATES):
        finer.update(*fit.equations)
    counted = fit.weights.optimum(*fit.equations, fit.weights.mean)[1]
    of_weights = (fit.summed(finer).log_evidence - counted).sum()
    of_unevenness = _of_unevenness(fit, response, variance)
    return float(fit.bound(response, variance) + of_scales.sum() + of_weights + of_unevenness)


def _of_unevenness(fit: Factorisation, response: np.ndarray, variance: np.ndarray) -> float:
    """Return what the log likelihood gains if each change may stray in proportion to its size.

    The weights and intercepts are integrated out, each under a normal prior of its own size.
    """
    activities = np.pad(fit.activities.mean, ((0, 1), (0, 0)))
    weights = fit.weights
    design = np.c_[np.ones(len(activities)), activities]
    sizes = np.c_[np.ones(len(weights.mean)), np.sqrt(weights.mean**2 + weights.variance)]
    squares = weights.mean**2 @ activities.T**2
    residuals = (response - fit.fitted()).T

    def log_likelihood(unevenness: float) -> float:
        precision = 1 / (variance.T + unevenness**2 * squares)
        gram = grams(precision, design) * sizes[:, :, None] * sizes[:, None] + np.eye(design.shape[1])
        explained = inverse_form(gram, precision * residuals @ design * sizes)
        left = (precision * residuals**2 - np.log(precision)).sum(axis=1) - explained
        return float(-(left + np.linalg.slogdet(gram)[1]).sum() / 2)

    found = [log_likelihood(unevenness) for unevenness in _UNEVENNESSES]
    return max(found) - found[0]
