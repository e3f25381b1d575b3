"""The test of each gene in each group, with the design's own unit."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse, special

from scident._screen import CONTINUOUS_STEP, Matching, Screen

from ._background import Background
from ._cell_level import Comparison, compare
from ._mixtures import VARIANCES, any_gene_pvalue, averaged_pvalues, fit_priors, posterior
from ._replicate_level import SampleSums
from ._tails import simes, two_sided

# The prior of the variance between replicates is fitted to this many groups at most.
_PRIOR_GROUPS = 20


class GeneTests(NamedTuple):
    """Groups by genes, with changes in natural logs.

    Attributes
    ----------
    cells
        The comparison with cells as the unit.
    any_gene
        For each group, the p-value for no gene having changed.
    """

    cells: Comparison
    change: np.ndarray
    variance: np.ndarray
    score: np.ndarray
    pvalue: np.ndarray
    any_gene: np.ndarray

    def rows(self, rows: np.ndarray) -> GeneTests:
        """Select groups."""
        return GeneTests(Comparison(*(part[rows] for part in self.cells)), *(part[rows] for part in self[1:]))

    def put(self, rows: np.ndarray, other: GeneTests) -> None:
        """Replace some groups."""
        for part, values in zip((*self.cells, *self[1:]), (*other.cells, *other[1:]), strict=True):
            part[rows] = values


class GuideNoise(NamedTuple):
    """For each group, the posterior of the variance between guides, as genes by grid."""

    posteriors: Sequence[np.ndarray]
    df: int


class _Row(NamedTuple):
    change: np.ndarray
    variance: np.ndarray
    score: np.ndarray
    pvalue: np.ndarray
    any_gene: float


def variance_grid(screen: Screen) -> np.ndarray:
    """Return the variances between units to consider, on the scale of this screen's rates."""
    return VARIANCES * (CONTINUOUS_STEP**2 if screen.design.continuous else 1)


def compare_cells(
    screen: Screen,
    member: sparse.csr_matrix,
    columns: np.ndarray,
    unmixing: sparse.csr_matrix | None = None,
    also: Callable[..., None] | None = None,
) -> Comparison:
    """Compare groups in all these genes, in one pass. ``also`` is given each block of genes."""
    whole = Comparison(*np.zeros((len(Comparison._fields), member.shape[0], len(columns)), np.float32))
    for block, part in compare(screen, member, columns, unmixing):
        for array, values in zip(whole, part, strict=True):
            array[:, block.genes] = values
        if also is not None:
            also(block)
    return whole


def gene_tests(
    screen: Screen,
    member: sparse.csr_matrix,
    columns: np.ndarray,
    guides: GuideNoise | None,
    background: Background,
    unmixing: sparse.csr_matrix | None = None,
) -> GeneTests:
    """Test groups that can be tested, given as groups by cells."""
    n_groups = member.shape[0]
    sums = None if screen.replicates is None else SampleSums(screen, screen.replicates, member, len(columns))
    cells = compare_cells(screen, member, columns, unmixing, None if sums is None else sums.add)
    left = background.adjust(cells)
    grid = variance_grid(screen)
    concentration = Matching.of(member, screen.terms()).concentration(screen.guide_assignment)
    if sums is not None:
        # Donors differ far more than their responses do, so paired groups have a prior of their own.
        priors = {}
        for paired in np.unique(sums.samples.paired[sums.samples.df > 0]):
            alike = np.flatnonzero((sums.samples.df > 0) & (sums.samples.paired == paired))
            some = alike[:: -(-len(alike) // _PRIOR_GROUPS)]
            likelihood = np.stack([sums.regression(group).likelihood(grid) for group in some])
            priors[paired] = (
                fit_priors(likelihood, cells.baseline[some].mean(axis=0)),
                sums.samples.df[some].sum(),
            )

    arrays = np.full((4, n_groups, len(columns)), np.nan)
    any_gene = np.full(n_groups, np.nan)
    for group in range(n_groups):
        own = Comparison(*(array[group].astype(float) for array in cells))
        pvalue = two_sided(own.score)
        row = _Row(own.change, own.variance, own.score, pvalue, float(simes(pvalue)))
        if guides is not None:
            weights = guides.posteriors[group]
            variance = own.variance + concentration[group] * weights @ grid
            load = concentration[group] / own.null_variance
            row = _widen(own.change, variance, own.score, load, weights, grid, guides.df)
        if sums is not None and sums.samples.df[group] > 0:
            prior = priors[sums.samples.paired[group]]
            row = _by_replicate(row, own.unmixed, left[group], sums, group, grid, *prior)
        arrays[:, group] = row[:4]
        any_gene[group] = row.any_gene
    change, variance, score, pvalue = arrays
    return GeneTests(cells, change, variance, score, pvalue, any_gene)


def _widen(
    change: np.ndarray,
    variance: np.ndarray,
    score: np.ndarray,
    load: np.ndarray,
    weights: np.ndarray,
    grid: np.ndarray,
    df: float,
) -> _Row:
    """Allow for a variance between units, whose posterior on the grid is ``weights``."""
    pvalue = averaged_pvalues(score, load, weights, grid)
    any_gene = any_gene_pvalue(pvalue, score, load, weights, grid, df)
    return _Row(change, variance, -special.ndtri(pvalue / 2) * np.sign(score), pvalue, any_gene)


def _by_replicate(
    cells: _Row,
    unmixed: np.ndarray,
    left: np.ndarray,
    sums: SampleSums,
    group: int,
    grid: np.ndarray,
    prior: np.ndarray,
    df: int,
) -> _Row:
    regression = sums.regression(group)
    weights = posterior(regression.likelihood(grid), prior)
    estimate = regression.estimate(np.exp(weights @ np.log(grid + grid[1])))
    estimate = estimate._replace(sampling=estimate.sampling * left)
    change = estimate.change - unmixed
    # The test between cells knows the tails of few counts, and the guides. It sets the sampling part.
    clear = np.abs(cells.score) > 1
    implied = np.where(clear, cells.change**2 / np.where(clear, cells.score**2, 1), cells.variance)
    sampling = np.maximum(estimate.sampling * implied / np.maximum(cells.variance, 1e-30), implied)
    sampling = np.maximum(sampling, 1e-30)
    between = estimate.load * (weights @ grid)
    within = np.maximum(estimate.sampling, cells.variance)
    score = np.where(cells.score == 0, 0, change / np.sqrt(sampling))
    return _widen(change, within + between, score, estimate.load / sampling, weights, grid, df)
