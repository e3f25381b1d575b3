"""What every table of tests is made from, whatever its rows compare and whatever its features are."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from scident._screen import Screen, Unit
from scident._stats._hypothesis import Hypothesis

from ._groups import Group
from ._procedure import Procedure
from ._results import HIT_COLUMNS, GeneTests

if TYPE_CHECKING:
    from ._abundance import Composition
    from ._two_guides import TwoGuides


class Effects:
    """Some comparisons, such as each target with the controls, in some features, such as the genes.

    Attributes
    ----------
    table, tested
        Each comparison's ``n_cells``, ``n_matched`` and ``status``, and whether it is tested.
    var, names
        All features, and the names by which they are shown.
    columns
        The positions, among those, of the tested features.
    are_separate
        Whether each comparison is a question of its own, and not one target of a screen.
    shows_means
        Whether a table gives the perturbed cells' level beside the reference's.
    """

    screen: Screen
    table: pd.DataFrame
    tested: np.ndarray
    var: pd.DataFrame
    names: pd.Index
    columns: np.ndarray
    are_separate = False
    shows_means = False

    @property
    def unit(self) -> Unit:
        """What the tests take to vary independently."""
        raise NotImplementedError

    @property
    def weights(self) -> np.ndarray:
        """Each tested feature's share of the error rate."""
        raise NotImplementedError

    @cached_property
    def genes(self) -> GeneTests:
        """Every feature in each comparison that can be tested, of which there must be one."""
        raise NotImplementedError

    @cached_property
    def measured(self) -> np.ndarray:
        """Marks, as comparisons by columns, what has a test if its comparison does."""
        return np.broadcast_to(True, (len(self.table), len(self.columns)))

    @cached_property
    def rows(self) -> dict[str, int]:
        """Where each tested comparison is in :attr:`genes`."""
        return {target: row for row, target in enumerate(self.table.index[self.tested])}

    @cached_property
    def hits(self) -> pd.DataFrame:
        """Each comparison's effect with its interval, and its ``pvalue``; NaN where it was not tested."""
        table = pd.DataFrame(np.nan, self.table.index, HIT_COLUMNS)
        if self.tested.any():
            table.loc[self.tested] = self.genes.hits().to_numpy()
        return table

    def hits_under(self, hypothesis: Hypothesis) -> pd.DataFrame:
        """Return :attr:`hits` for a hypothesis, with the share of features whose change is surely small."""
        found = np.full((len(self.table), 2), np.nan)
        rows = np.flatnonzero(self.tested)
        for run, tests in self.genes.in_runs() if len(rows) else ():
            n_small = hypothesis.is_small(tests.change, tests.variance).sum(axis=1)
            pvalue = tests.under(hypothesis, self.weights).any_change
            found[rows[run]] = np.c_[pvalue, n_small / np.maximum(self.measured[rows[run]].sum(axis=1), 1)]
        return self.hits.assign(pvalue=found[:, 0], share_small=found[:, 1])

    @cached_property
    def two_guides(self) -> TwoGuides | None:
        """The tests that need two guides to agree, if there are any."""
        return None

    @cached_property
    def composition(self) -> Composition | None:
        """The test of the shares of the cell types, if there is one."""
        return None

    def beside(self, fdr: float = 0.05) -> Effects | None:
        """Return the same tests between cells of one type, if they are worth showing."""
        return None


class Fitted(Effects):
    """Effects of groups of cells, which one procedure tests against its reference.

    Attributes
    ----------
    signs
        -1 for a feature whose means stand for the opposite of its change.
    """

    signs: np.ndarray | float = 1.0

    @cached_property
    def test(self) -> Procedure:
        """The test with the plan's unit."""
        raise NotImplementedError

    @cached_property
    def targets(self) -> list[Group]:
        """The cells of each tested comparison."""
        raise NotImplementedError

    @property
    def weights(self) -> np.ndarray:
        """Each tested feature's share of the error rate."""
        return self.test.cells.weights

    @cached_property
    def genes(self) -> GeneTests:
        """Every feature in each target that can be tested, of which there must be one."""
        return self.test.whole(self.targets)
