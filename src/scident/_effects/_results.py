"""What the test of some groups gives."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from scident._scratch import unload
from scident._stats._fdr import simes
from scident._stats._hypothesis import Hypothesis
from scident._workers import runs

HIT_COLUMNS = ["effect", "effect_low", "effect_high", "pvalue"]
_BLOCK_PAIRS = 2**19


class GeneTests(NamedTuple):
    """Groups by genes, with changes in natural logs; or the genes of one group.

    Attributes
    ----------
    change, variance, score, pvalue
        The log fold change and its variance, with the plan's unit, and its test as a normal deviate.
    mean, baseline
        The count of the group and of its reference, in a cell of median depth.
    count_step
        What one count adds to ``mean``.
    cell_variance, reference_variance, unit_variance
        The parts of the variance that are due to the group's cells differing, to the reference, and to guides
        or replicates differing.
    any_gene, any_change, other_genes
        For each group, the p-values: for no single gene having changed, of the hit test, and of the hit test
        without the target's own genes.
    effect, effect_low, effect_high
        For each group, the length of its shift and its 95% interval.
    response, response_low, response_high
        The same without the target's own genes.
    shift, size_variance
        For each group, the log of the factor by which its size factors were corrected, and its variance.
    reference_step
        For each group, what one count adds to ``baseline``, over ``count_step``.
    """

    change: np.ndarray
    variance: np.ndarray
    score: np.ndarray
    pvalue: np.ndarray
    mean: np.ndarray
    baseline: np.ndarray
    count_step: np.ndarray
    cell_variance: np.ndarray
    reference_variance: np.ndarray
    unit_variance: np.ndarray
    any_gene: np.ndarray
    any_change: np.ndarray
    other_genes: np.ndarray
    effect: np.ndarray
    effect_low: np.ndarray
    effect_high: np.ndarray
    response: np.ndarray
    response_low: np.ndarray
    response_high: np.ndarray
    shift: np.ndarray
    size_variance: np.ndarray
    reference_step: np.ndarray

    @property
    def between_cells(self) -> np.ndarray:
        """The variance of each change if the cell were the unit."""
        return np.maximum(self.variance - self.unit_variance, 1e-12)

    def compact(self) -> GeneTests:
        """Return one group's results as they are stored. Only p-values need double precision."""
        single = GeneTests(*(np.asarray(x, np.float32 if np.ndim(x) else float) for x in self))
        return single._replace(pvalue=self.pvalue)

    def hits(self) -> pd.DataFrame:
        """Return each group's hit test."""
        values = np.c_[self.effect, self.effect_low, self.effect_high, self.any_change]
        return pd.DataFrame(values, columns=HIT_COLUMNS)

    def rows(self, rows: np.ndarray | slice | int) -> GeneTests:
        """Select groups."""
        return GeneTests(*(part[rows] for part in self))

    def features(self, which: np.ndarray) -> GeneTests:
        """Select one group's features."""
        return GeneTests(*(part[which] if np.ndim(part) else part for part in self))

    def under(self, hypothesis: Hypothesis, weights: np.ndarray) -> GeneTests:
        """Return the p-values of another hypothesis, under which the hit test joins the genes' own tests."""
        if hypothesis.is_plain:
            return self
        pvalue = hypothesis.pvalues(self.change, self.variance, self.score)
        return self._replace(pvalue=pvalue, any_change=simes(pvalue / weights))

    def in_runs(self) -> Iterator[tuple[slice, GeneTests]]:
        """Yield runs of groups. Tables that are on disk then take no more memory than a run."""
        for run in runs(len(self.any_gene), _BLOCK_PAIRS // self.change.shape[1]):
            yield run, self.rows(run)
            unload(*self)
