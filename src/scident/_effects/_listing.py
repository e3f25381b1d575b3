"""Which genes count as changed: one list over all the targets of a screen."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from scident._stats._fdr import adjustment, among_families, qvalues
from scident._stats._hypothesis import Hypothesis

from ._effects import Effects
from ._results import GeneTests


class Listing:
    """The q-values of the rows that masks mark, each among some effects' comparisons by their features.

    Contrasts are separate questions: if they all show something, each has the q-values that it would have
    alone.

    Attributes
    ----------
    plain
        Benjamini and Hochberg's q-value, as a function of a row's p-value.
    """

    def __init__(self, parts: Iterable[tuple[Effects, np.ndarray]], hypothesis: Hypothesis):
        self.hypothesis = hypothesis
        self._parts = [(effects, wanted) for effects, wanted in parts if effects.tested.any()]
        self.is_whole = all(np.array_equal(wanted, effects.measured) for effects, wanted in self._parts)
        self.plain = adjustment(self._pvalues(weighted=False))
        self._families = None
        if any(effects.are_separate for effects, _ in self._parts):
            of_rows = np.concatenate(
                [[], *(x.hits_under(hypothesis)["pvalue"].dropna() for x, _ in self._parts)]
            )
            self._families = adjustment(of_rows), np.sort(qvalues(of_rows))
        elif self.is_whole:
            self._weighted = adjustment(self._pvalues(weighted=True))

    def _pvalues(self, weighted: bool) -> np.ndarray:
        pvalues = np.empty(sum(wanted.sum(where=effects.tested[:, None]) for effects, wanted in self._parts))
        start = 0
        for effects, wanted in self._parts:
            tested = np.flatnonzero(effects.tested)
            for run, tests in effects.genes.in_runs():
                found = tests.under(self.hypothesis, effects.weights).pvalue
                some = (found / (effects.weights if weighted else 1))[wanted[tested[run]]]
                pvalues[start : start + len(some)] = some
                start += len(some)
        return pvalues

    def tests(self, effects: Effects, row: int) -> GeneTests:
        """Return one tested comparison's results, under the hypothesis."""
        return effects.genes.rows(row).under(self.hypothesis, effects.weights)

    def qvalues(self, effects: Effects, tests: GeneTests, genes: np.ndarray) -> np.ndarray:
        """Return those of some genes of such results. Rows that the user chose are adjusted plainly."""
        pvalue = tests.pvalue[genes]
        if not self.is_whole:
            return self.plain(pvalue)
        if self._families is not None:
            own = float(self._families[0](tests.any_change))
            return among_families(
                np.maximum(qvalues(pvalue / effects.weights[genes]), pvalue), own, self._families[1]
            )
        return listed(self._weighted(pvalue / effects.weights[genes]), pvalue, tests.any_change)


def listed(qvalue: np.ndarray, pvalue: np.ndarray, of_target: np.ndarray | float) -> np.ndarray:
    """Raise the genes' weighted q-values to their own p-values, and to their target's.

    Thousands of true genes of one target leave room for many false ones, which would otherwise fall to the
    targets that do nothing.
    """
    return np.maximum(np.maximum(qvalue, pvalue), of_target)
