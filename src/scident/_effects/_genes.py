"""The test of each gene in each group, with the design's own unit."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from scipy import sparse, special

from scident._scratch import stacked, unload
from scident._screen import CONTINUOUS_STEP, Matching, Screen
from scident._workers import each, runs

from ._background import Background
from ._cell_level import CellTest, Comparison
from ._mixtures import VARIANCES, any_gene_pvalue, averaged_pvalues, fit_priors, posterior
from ._replicate_level import SampleSums
from ._tails import simes, two_sided

# The prior of the variance between replicates is fitted to this many groups at most.
_PRIOR_GROUPS = 20
_BLOCK_PAIRS = 2**19

Summary = TypeVar("Summary")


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

    @property
    def tables(self) -> tuple[np.ndarray, ...]:
        """All the arrays, with those of ``cells`` first."""
        return *self.cells, *self[1:]

    def rows(self, rows: np.ndarray | slice) -> GeneTests:
        """Select groups."""
        return GeneTests(Comparison(*(part[rows] for part in self.cells)), *(part[rows] for part in self[1:]))

    def put(self, rows: np.ndarray, other: GeneTests) -> None:
        """Replace some groups."""
        for part, values in zip(self.tables, other.tables, strict=True):
            part[rows] = values
            unload(part)

    def in_runs(self) -> Iterator[tuple[slice, GeneTests]]:
        """Yield runs of groups. Tables that are on disk then take no more memory than a run."""
        for run in runs(len(self.any_gene), _BLOCK_PAIRS // self.change.shape[1]):
            yield run, self.rows(run)
            unload(*self.tables)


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


def compare_cells(screen: Screen, member: sparse.csr_matrix, columns: np.ndarray) -> Comparison:
    """Compare groups, given as groups by cells, in all these genes."""
    test = CellTest(screen, member, columns)
    groups = np.arange(member.shape[0])
    blocks = [groups[run] for run in runs(len(groups), test.groups_at_once)]
    return Comparison(*stacked(each(test.compare, blocks, "Testing control guides"), len(groups)))


class GeneTest:
    """The test of groups that can be tested, given as groups by cells. Each block of them is tested whole."""

    def __init__(
        self,
        screen: Screen,
        member: sparse.csr_matrix,
        columns: np.ndarray,
        guides: GuideNoise | None,
        background: Background,
        unmixing: sparse.csr_matrix | None = None,
    ):
        self._cells = CellTest(screen, member, columns, unmixing)
        self._guides = guides
        self._background = background
        self._grid = variance_grid(screen)
        self._concentration = Matching.of(member, screen.terms()).concentration(screen.guide_assignment)
        self._sums = None
        if screen.replicates is not None:
            self._sums = SampleSums(screen, screen.replicates, member, self._cells.genes)
            self._priors = self._fit_priors(self._sums)

    def _fit_priors(self, sums: SampleSums) -> dict[bool, tuple[np.ndarray, int]]:
        """Donors differ far more than their responses do, so paired groups have a prior of their own."""
        priors = {}
        for paired in np.unique(sums.samples.paired[sums.samples.df > 0]):
            alike = np.flatnonzero((sums.samples.df > 0) & (sums.samples.paired == paired))
            some = alike[:: -(-len(alike) // _PRIOR_GROUPS)]
            likelihoods = each(lambda k: sums.regression(k).likelihood(self._grid), [*some], "", here=True)
            abundance = self._cells.compare(some).baseline.mean(axis=0)
            priors[paired] = fit_priors(np.stack([*likelihoods]), abundance), sums.samples.df[some].sum()
        return priors

    def whole(self, groups: np.ndarray) -> GeneTests:
        """Return all the results of these groups."""
        blocks = self.summaries(groups, lambda _, tests: tests.tables)
        tables = stacked(blocks, len(groups))
        n_fields = len(Comparison._fields)
        return GeneTests(Comparison(*tables[:n_fields]), *tables[n_fields:])

    def summaries(
        self, groups: np.ndarray, summarise: Callable[[slice, GeneTests], Summary]
    ) -> Iterator[Summary]:
        """Keep of each run of these groups only what ``summarise`` makes of its results."""
        parts = runs(len(groups), self._cells.groups_at_once) or [slice(0, 0)]
        return each(lambda run: summarise(run, self._test(groups[run])), parts, "Testing genes")

    def _test(self, groups: np.ndarray) -> GeneTests:
        cells = self._cells.compare(groups)
        left = self._background.adjust(cells)
        grid = self._grid
        sums = self._sums
        arrays = np.empty((4, *cells.score.shape))
        any_gene = np.empty(len(groups))
        for place, group in enumerate(groups):
            change, variance, score, null_variance, unmixed = (
                array[place].astype(float)
                for array in (cells.change, cells.variance, cells.score, cells.null_variance, cells.unmixed)
            )
            if self._guides is None:
                pvalue = two_sided(score)
                row = _Row(change, variance, score, pvalue, float(simes(pvalue)))
            else:
                weights = self._guides.posteriors[group]
                concentration = self._concentration[group]
                variance += concentration * (weights @ grid)
                load = concentration / null_variance
                row = _widen(change, variance, score, load, weights, grid, self._guides.df)
            if sums is not None and sums.samples.df[group] > 0:
                prior = self._priors[sums.samples.paired[group]]
                row = _by_replicate(row, unmixed, left[place], sums, group, grid, *prior)
            for array, values in zip(arrays, row[:4], strict=True):
                array[place] = values
            any_gene[place] = row.any_gene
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
