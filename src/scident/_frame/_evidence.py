"""The log evidence by which factorisations with different numbers of programmes are compared.

A fit's own lower bound will not do. It is looser the more programmes there are, it favours weights that
happen to suit its coarse prior, and it takes a programme's targets to move its genes in exactly the same
proportions.
"""

from __future__ import annotations

import numpy as np
from scipy import special

from ._changes import Changes
from ._side import Side
from ._sparse import WEIGHT_ZEROS, Factorisation, grams, linearised

# What a target does to a gene may differ from its programme's share by up to this fraction, as a standard
# deviation.
MAX_UNEVENNESS = 0.3
_UNEVENNESSES = np.linspace(0, MAX_UNEVENNESS, 7)
# Standard deviations of the components of a fine prior for weights, in natural logs.
_SCALES = np.r_[0, np.geomspace(0.1, 2.5, 9)]
_UPDATES = 5
# The sum over a gene's intercept spans so many standard errors either way.
_SPAN = 4
# Its step is in the smaller standard errors that the intercept has once the weights are known.
_STEP = 1.5


def log_evidence(table: Changes, fit: Factorisation, about: np.ndarray | None) -> float:
    """Return a fit's bound, and what that leaves out. Rivals must be linearised about the same changes."""
    response, variance = linearised(table, about)
    activities = fit.activities
    # A programme's strongest activity is 1 by definition, so the bound need not charge for it.
    of_scales = np.take_along_axis(activities.divergence, np.abs(activities.mean).argmax(axis=0)[None], 0)
    finer = Side(fit.weights.mean, _SCALES, WEIGHT_ZEROS)
    for _ in range(_UPDATES):
        finer.update(*fit.equations)
    of_weights = _of_weights(fit, finer, variance)
    of_unevenness = _of_unevenness(fit, response, variance)
    return float(fit.bound(response, variance) + of_scales.sum() + of_weights + of_unevenness)


def _of_weights(fit: Factorisation, weights: Side, variance: np.ndarray) -> float:
    """Return what the bound gains under the prior of other weights, and by a sum over each gene's intercept.

    With few controls, a gene may rise in one programme or fall in another. The bound counts only one of
    these explanations. Given the intercept, there is only one.
    """
    gram, products = fit.equations
    coupling = fit.centre * np.sqrt((1 / variance).sum(axis=0))[:, None]
    given = gram + coupling[:, :, None] * coupling[:, None]
    error = np.sqrt(1 + _squares(gram + np.eye(gram.shape[1]), coupling))
    n_steps = np.ceil(_SPAN * np.median(error) / _STEP)
    shifts = _STEP * np.arange(-n_steps, n_steps + 1)[:, None] - (coupling * weights.mean).sum(axis=1)
    terms = [
        weights.optimum(given, products - coupling * shift[:, None], weights.mean)[1] - shift**2 / 2
        for shift in shifts
    ]
    summed = special.logsumexp(terms, axis=0, b=_STEP / np.sqrt(2 * np.pi))
    return float((summed - fit.weights.optimum(gram, products, fit.weights.mean)[1]).sum())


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
        explained = _squares(gram, precision * residuals @ design * sizes)
        left = (precision * residuals**2 - np.log(precision)).sum(axis=1) - explained
        return float(-(left + np.linalg.slogdet(gram)[1]).sum() / 2)

    found = [log_likelihood(unevenness) for unevenness in _UNEVENNESSES]
    return max(found) - found[0]


def _squares(gram: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return ``v @ inv(G) @ v`` for each gene's matrix and values."""
    return (values * np.linalg.solve(gram, values[..., None])[..., 0]).sum(axis=1)
