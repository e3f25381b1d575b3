"""Empirical Bayes on a grid: what all genes together say about each one."""

from __future__ import annotations

import math

import numba
import numpy as np

from scident._kernels import kernel

from ._fdr import MIN_PVALUE

# The variance between units, on the natural log scale, is one of these.
VARIANCES = np.r_[0, np.geomspace(1e-4, 10, 16)]
_EFFECT_VARIANCES = np.r_[0, np.geomspace(0.03, 8, 9) ** 2]
# Every value of a grid counts as seen in this many genes, so that one gene can still overrule the others.
_PSEUDO_GENES = 0.1
# Between samples that are not paired, this share of the genes may have any variance. Some are on or off by
# genotype or sex, and a few samples that happen to agree do not show it.
ERRATIC_SHARE = 0.02
_GENES_PER_BIN = 200
_MAX_BINS = 10

# Chebyshev's fit for erfc, whose relative error is under 1.2e-7 everywhere (Press et al. 1992).
_ERFC = (
    0.17087277, -0.82215223, 1.48851587, -1.13520398, 0.27886807,
    -0.18628806, 0.09678418, 0.37409196, 1.00002368, -1.26551223,
)  # fmt: skip


def likelihoods(log_likelihoods: np.ndarray) -> np.ndarray:
    """Exponentiate, with the largest along the last axis at 1."""
    return np.exp(np.maximum(log_likelihoods - log_likelihoods.max(axis=-1, keepdims=True), -700))


def fit_prior(likelihood: np.ndarray, n_steps: int = 200) -> np.ndarray:
    """Return the mixing weights of greatest likelihood, by EM, given genes by points of a grid."""
    likelihood = np.ascontiguousarray(likelihood.T)
    prior = np.ones(len(likelihood), likelihood.dtype)
    _fit_prior(likelihood, n_steps, prior, np.zeros_like(prior), np.zeros_like(likelihood[0]))
    return prior


@kernel
def _fit_prior(
    likelihood: np.ndarray, n_steps: int, prior: np.ndarray, counts: np.ndarray, inverse: np.ndarray
) -> None:
    n_points, n_genes = likelihood.shape
    one = prior[0]
    zero = counts[0]
    for _ in range(n_steps):
        for gene in range(n_genes):
            inverse[gene] = zero
        for k in range(n_points):
            weight = prior[k]
            for gene in range(n_genes):
                inverse[gene] += weight * likelihood[k, gene]
        for gene in range(n_genes):
            inverse[gene] = one / inverse[gene]
        everything = 0.0
        for k in range(n_points):
            total = zero
            for gene in range(n_genes):
                total += inverse[gene] * likelihood[k, gene]
            counts[k] = prior[k] * total + _PSEUDO_GENES / n_points
            everything += counts[k]
        for k in range(n_points):
            prior[k] = counts[k] / everything


def fit_priors(likelihood: np.ndarray, abundance: np.ndarray, flat: float = 0) -> np.ndarray:
    """Return genes by grid: a prior for genes of like abundance, given any groups by genes by grid.

    The share ``flat`` of it is spread evenly over the grid. So is the chance that a gene is unlike all the
    others, by Laplace's rule, which matters in a small panel.
    """
    return _flattened(_in_bins(likelihood, abundance), flat + 1 / (len(abundance) + 1))


def refitted(
    likelihood: np.ndarray, prior: np.ndarray, abundance: np.ndarray, n_earlier: int, flat: float = 0
) -> np.ndarray:
    """Return the priors that these genes fit, beside earlier ones that count as ``n_earlier`` genes."""
    fitted = _flattened(_in_bins(likelihood, abundance), flat)
    return prior + (fitted - prior) * len(prior) / (len(prior) + n_earlier)


def _in_bins(likelihood: np.ndarray, abundance: np.ndarray) -> np.ndarray:
    n_bins = np.clip(len(abundance) // _GENES_PER_BIN, 1, _MAX_BINS)
    priors = np.zeros((len(abundance), likelihood.shape[-1]))
    for genes in np.array_split(np.argsort(abundance, kind="stable"), n_bins):
        priors[genes] = fit_prior(likelihood[..., genes, :].reshape(-1, priors.shape[1]))
    return priors


def _flattened(priors: np.ndarray, share: float) -> np.ndarray:
    return (1 - share) * priors + share / priors.shape[1]


def vague_prior(noise: np.ndarray, grid: np.ndarray = VARIANCES) -> np.ndarray:
    """Return features by ``grid``: flat in the log of a unit's whole variance, as in a t test.

    That variance is never under ``noise``, the part of it that the unit's cells give.
    """
    weights = np.gradient(np.log(noise[:, None] + grid), axis=1) + 1e-30
    return weights / weights.sum(axis=1, keepdims=True)


def posterior(likelihood: np.ndarray, prior: np.ndarray) -> np.ndarray:
    """Apply Bayes' rule along the last axis."""
    joint = likelihood * prior
    return joint / joint.sum(axis=-1, keepdims=True)


def typical(weights: np.ndarray, grid: np.ndarray = VARIANCES) -> np.ndarray:
    """Return each gene's variance between units, given its posterior: the geometric mean."""
    return np.exp(weights @ np.log(grid + grid[1])) - grid[1] / 2


def implied_variance(change: np.ndarray, variance: np.ndarray, score: np.ndarray) -> np.ndarray:
    """Return the variance with which a change gives its score, which knows the tails of few counts."""
    clear = (np.abs(score) > 1) & (change * score > 0)
    return np.where(clear, change**2 / np.where(clear, score**2, 1), variance)


def averaged_pvalues(
    score: np.ndarray, load: np.ndarray, weights: np.ndarray, grid: np.ndarray
) -> np.ndarray:
    r"""Return :math:`\sum_k w_k\, 2 \Phi(-|z| / \sqrt{1 + \alpha_k \ell})` for each gene.

    :math:`z` is its ``score`` between cells, :math:`\ell` the ``load`` of the variance between units on it,
    and :math:`w` the posterior of that variance on the ``grid`` :math:`\alpha`. With an inverse chi-squared
    prior this would be limma's moderated t test (Smyth 2004).
    """
    pvalues = np.zeros(len(score))
    _add_tails(score, load, np.ascontiguousarray(weights.T), grid, pvalues)
    return np.clip(pvalues, MIN_PVALUE, 1, out=pvalues)


@kernel
def _add_tails(
    score: np.ndarray, load: np.ndarray, weights: np.ndarray, grid: np.ndarray, pvalues: np.ndarray
) -> None:
    for k in range(len(grid)):
        variance = grid[k]
        for gene in range(len(score)):
            x = abs(score[gene]) / math.sqrt(2 + 2 * variance * load[gene])
            t = 1 / (1 + x / 2)
            series = 0.0
            for coefficient in _ERFC:
                series = series * t + coefficient
            pvalues[gene] += weights[k, gene] * t * _exp(series - x * x)


@numba.njit(inline="always")
def _exp(x: float) -> float:
    """Return the exponential of a negative number to nine digits, by a polynomial."""
    x = -700.0 if x < -700.0 else x
    n = np.floor(x * (1 / math.log(2)) + 0.5)
    r = x - n * math.log(2)
    series = 1 / 120 + r * (1 / 720 + r * (1 / 5040 + r * (1 / 40320)))
    series = 1 + r * (1 + r * (1 / 2 + r * (1 / 6 + r * (1 / 24 + r * series))))
    return series * np.int64((np.int64(np.int32(n)) + 1023) << 52).view(np.float64)


def shrunken(change: np.ndarray, error: np.ndarray) -> np.ndarray:
    """Return the posterior means of one target's log fold changes (Stephens 2017).

    The prior is a mixture of normals about zero, fitted to these genes.
    """
    # Single precision is twice as fast, and its six digits are more than a fold change has.
    variances = _EFFECT_VARIANCES.astype(np.float32)
    precision = 1 / (np.clip(error**2, 1e-20, 1e20).astype(np.float32) + variances[:, None])
    logs = np.log(precision)
    logs -= np.square(change).astype(np.float32) * precision
    logs -= logs.max(axis=0)
    likelihood = np.exp(np.maximum(logs / 2, -40, out=logs), out=logs)
    prior = fit_prior(likelihood.T, 40)
    return change * ((prior * variances) @ (likelihood * precision)) / (prior @ likelihood)
