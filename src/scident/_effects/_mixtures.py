"""Empirical Bayes on a grid: what all genes together say about each one."""

from __future__ import annotations

import math

import numba
import numpy as np
from scipy import stats

from ._tails import MIN_PVALUE, simes

# The variance between units, on the natural log scale, is one of these.
VARIANCES = np.r_[0, np.geomspace(1e-4, 10, 16)]
_EFFECT_VARIANCES = np.r_[0, np.geomspace(0.03, 8, 9) ** 2]
# Every value of a grid counts as seen in this many genes, so that one gene can still overrule the others.
_PSEUDO_GENES = 0.1
_GENES_PER_BIN = 200
_MAX_BINS = 10

# Genes vary between units together, as if there were this many independent ones.
_INDEPENDENT_GENES = 3
_FACTORS = np.geomspace(1, 4096, 13)
_LEADING_GENES = 300


def likelihoods(log_likelihoods: np.ndarray) -> np.ndarray:
    """Exponentiate, with the largest along the last axis at 1."""
    return np.exp(np.maximum(log_likelihoods - log_likelihoods.max(axis=-1, keepdims=True), -700))


def fit_prior(likelihood: np.ndarray, n_steps: int = 200) -> np.ndarray:
    """Return the mixing weights of greatest likelihood, by EM, given genes by points of a grid."""
    prior = np.full(likelihood.shape[1], 1 / likelihood.shape[1])
    for _ in range(n_steps):
        counts = prior * (1 / (likelihood @ prior) @ likelihood) + _PSEUDO_GENES / len(prior)
        prior = counts / counts.sum()
    return prior


def fit_priors(likelihood: np.ndarray, abundance: np.ndarray) -> np.ndarray:
    """Return genes by grid: a prior for genes of like abundance, given any groups by genes by grid."""
    n_bins = np.clip(len(abundance) // _GENES_PER_BIN, 1, _MAX_BINS)
    priors = np.zeros((len(abundance), likelihood.shape[-1]))
    for genes in np.array_split(np.argsort(abundance, kind="stable"), n_bins):
        priors[genes] = fit_prior(likelihood[..., genes, :].reshape(-1, priors.shape[1]))
    return priors


def posterior(likelihood: np.ndarray, prior: np.ndarray) -> np.ndarray:
    """Apply Bayes' rule along the last axis."""
    joint = likelihood * prior
    return joint / joint.sum(axis=-1, keepdims=True)


@numba.njit(cache=True, nogil=True)
def averaged_pvalues(
    score: np.ndarray, load: np.ndarray, weights: np.ndarray, grid: np.ndarray
) -> np.ndarray:
    r"""Return :math:`\sum_k w_k\, 2 \Phi(-|z| / \sqrt{1 + \alpha_k \ell})` for each gene.

    :math:`z` is its ``score`` between cells, :math:`\ell` the ``load`` of the variance between units on it,
    and :math:`w` the posterior of that variance on the ``grid`` :math:`\alpha`. With an inverse chi-squared
    prior this would be limma's moderated t test (Smyth 2004).
    """
    pvalues = np.zeros(len(score))
    for gene in range(len(score)):
        for k in range(len(grid)):
            if weights[gene, k] > 1e-5 * pvalues[gene]:
                deviate = abs(score[gene]) / math.sqrt(2 + 2 * grid[k] * load[gene])
                pvalues[gene] += weights[gene, k] * math.erfc(deviate)
    return np.minimum(np.maximum(pvalues, MIN_PVALUE), 1)


def any_gene_pvalue(
    pvalues: np.ndarray, score: np.ndarray, load: np.ndarray, weights: np.ndarray, grid: np.ndarray, df: float
) -> float:
    """Return the p-value for no gene having changed, given what :func:`averaged_pvalues` took and gave.

    A few units can agree by chance in a whole programme of genes, which makes every variance between them
    look small. So Simes' rule is averaged over a common factor on those variances, which is inverse
    chi-squared, with three times the units' degrees of freedom.
    """
    leading = np.argsort(pvalues)[:_LEADING_GENES]
    inputs = score[leading], load[leading], weights[leading]
    results = [simes(averaged_pvalues(*inputs, factor * grid), len(pvalues)) for factor in _FACTORS]
    total = _INDEPENDENT_GENES * df
    above = stats.chi2.cdf(total / np.sqrt(_FACTORS[:-1] * _FACTORS[1:]), total)
    return float(results @ -np.diff(np.r_[1, above, 0]))


def shrunken(change: np.ndarray, error: np.ndarray) -> np.ndarray:
    """Return the posterior means of one target's log fold changes (Stephens 2017).

    The prior is a mixture of normals about zero, fitted to these genes.
    """
    total = error[:, None] ** 2 + _EFFECT_VARIANCES
    likelihood = likelihoods(-(np.log(total) + change[:, None] ** 2 / total) / 2)
    weights = posterior(likelihood, fit_prior(likelihood, n_steps=40))
    return change * (weights * _EFFECT_VARIANCES / total).sum(axis=1)
