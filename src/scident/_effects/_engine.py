"""All tests of one screen. They share its plan, its null model and its passes over the counts."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from scident._keys import OK
from scident._screen import DEPTH, Plan, Screen, Unit, column_hash
from scident._stats._fdr import qvalues
from scident._stats._normalisation import RESOLUTION

from ._abundance import Composition, composition
from ._cell_types import find_cell_types, one_type
from ._cells import CellTest
from ._control_guides import counted_guides, with_guides
from ._effects import Fitted
from ._finer_types import FinerTypes
from ._groups import Group, groups_of
from ._losses import Losses, losses
from ._procedure import Procedure
from ._results import HIT_COLUMNS
from ._shifts import ShiftSpace
from ._two_guides import TwoGuides, two_guides

if TYPE_CHECKING:
    from ._shuffles import Shuffle

_MIXED_FDR = 0.05


class Engine(Fitted):
    """Each result is computed on first need, and kept.

    Parameters
    ----------
    screen
        The cells.
    genes
        Positions of genes to test beside the expressed ones and the targets' own.
    small
        Targets to test although they have few cells.
    cell_types
        Those of the screen's cells, if they are known already.
    suspects
        If the strata hold inferred cell types, marks the cells of targets that may have changed their mix.
    with_controls
        If the screen's reference is a target, the engine whose control guides say how much guides differ.
    """

    def __init__(
        self,
        screen: Screen,
        genes: Iterable[int] = (),
        small: Iterable[str] = (),
        cell_types: pd.Categorical | None = None,
        suspects: np.ndarray | None = None,
        with_controls: Engine | None = None,
    ):
        self.with_controls = with_controls
        self._suspects = suspects
        self._asked = np.fromiter(genes, int)
        self._cell_types = screen.cell_types if cell_types is None else cell_types
        self._parts: dict[int, dict[str, Engine]] = {}
        self.shuffles: list[Shuffle] | None = None
        self.screen = screen
        self.design = screen.design
        self.var = screen.var
        self.names = screen.genes
        self.columns = np.unique(np.r_[self._asked, screen.expressed, screen.own_genes.indices])
        self.table = screen.target_table()
        self.tested = ((self.table["status"] == OK) | self.table.index.isin(small)).to_numpy()

    @cached_property
    def test(self) -> Procedure:
        """The test with the plan's unit. Fitting it makes the choices that need the counts."""
        screen = self.screen
        testable = (self.table["status"] == OK).to_numpy()
        if screen.moi == "high" and screen.plan.active_targets is None and testable.any():
            screen = screen.revised(active_targets=self._active(testable))
        test = with_guides(self._between_cells(screen))
        if (source := self.with_controls) is not None and (noise := source.test.guides) is not None:
            own = noise.posteriors[None][source.columns.searchsorted(self.columns)]
            test = replace(test, guides=noise._replace(posteriors={None: own}))
        if self._suspects is not None:
            test = replace(test, finer=FinerTypes(test.cells, self._suspects))
        return test.with_priors(self._targets(test.cells.screen, testable))

    def _between_cells(self, screen: Screen) -> Procedure:
        cells = CellTest(screen, self.columns)
        return Procedure(cells, ShiftSpace(cells)).with_crowding()

    def _active(self, testable: np.ndarray) -> dict[str, float]:
        """Take a first look, in which depth is no covariate, since a strong response changes it."""
        screen = self.screen.revised(without=DEPTH)
        found = self._between_cells(screen).summaries(
            self._targets(screen, testable), lambda _, x: x.tests.shift
        )
        shifts = pd.Series([*found], self.table.index[testable], float)
        return (
            shifts[shifts.abs() > RESOLUTION].sort_values(key=abs, ascending=False, kind="stable").to_dict()
        )

    def _targets(self, screen: Screen, wanted: np.ndarray) -> list[Group]:
        member = screen.assignment.T.tocsr()
        return groups_of(screen, member, np.flatnonzero(wanted), screen.unmixing, **self.aimed())

    def aimed(self, targets: np.ndarray | slice = slice(None)) -> dict[str, sparse.csr_matrix]:
        """Return these targets by the tested genes: their ``own_genes`` and their ``neighbours``."""
        return {
            name: getattr(self.screen, name)[targets][:, self.columns] for name in ("own_genes", "neighbours")
        }

    @cached_property
    def losses(self) -> Losses:
        """The test of whether a target's cells lost a part of its chromosome."""
        return losses(self)

    @cached_property
    def local_genes(self) -> sparse.csr_matrix:
        """Targets by all genes: those that a target changes by where they lie."""
        return (self.screen.own_genes + self.screen.neighbours + self.losses.genes).sign()

    @cached_property
    def targets(self) -> list[Group]:
        """The tested targets."""
        return self._targets(self.settled, self.tested)

    @cached_property
    def settled(self) -> Screen:
        """The screen with the choices that the test made, such as the control guides to leave out."""
        screen = self.test.cells.screen
        plan = screen.plan
        active, excluded = plan.active_targets or {}, plan.excluded_guides or []
        return screen.revised(active_targets=active, excluded_guides=excluded)

    @property
    def plan(self) -> Plan:
        """All the choices."""
        return replace(self.settled.plan, unit=self.unit, cell_types=self.cell_types.categories.tolist())

    @property
    def unit(self) -> Unit:
        """The plan's unit, unless these cells have too few control guides for it."""
        unit = self.screen.plan.unit
        return "cell" if unit == "guide" and self.test.guides is None else unit

    @cached_property
    def df(self) -> np.ndarray:
        """Each target's degrees of freedom between replicates; infinite if there are none."""
        screen = self.screen
        if screen.replicates is None:
            return np.full(len(self.table), np.inf)
        return np.maximum(screen.replicates.samples(screen.assignment.T.tocsr(), screen.reference).df, 1)

    @cached_property
    def two_guides(self) -> TwoGuides | None:
        """The tests that need two guides to agree, or ``None`` if no target has two."""
        return two_guides(self)

    @cached_property
    def cell_types(self) -> pd.Categorical:
        """Each cell's type: the design's, or those found in the controls. There may be only one."""
        types = find_cell_types(self.screen) if self._cell_types is None else self._cell_types
        return types.remove_unused_categories()

    @cached_property
    def within(self) -> Engine | None:
        """The same tests between cells of one type, or ``None`` if there is only one."""
        if self.composition is None:
            return None
        codes = self.cell_types.codes.astype(int)
        one = one_type(self.screen)
        mixed = self.screen.assignment @ ~(self.composition.any_type > _MIXED_FDR) > 0
        suspects = mixed if self.design.cell_type_key is None else None
        return Engine(self.settled.revised(by=codes), self.columns, (), one, suspects, self.with_controls)

    def beside(self, fdr: float = _MIXED_FDR) -> Engine | None:
        """Return :attr:`within` if the design names the cell types, or a target changed their shares.

        Otherwise the total effect is the effect within types.
        """
        if self.composition is None:
            return None
        is_mixed = (qvalues(self.composition.any_type) <= max(fdr, _MIXED_FDR)).any()
        return self.within if is_mixed or self.design.cell_type_key is not None else None

    @cached_property
    def composition(self) -> Composition | None:
        """The test of each target's shares of the cell types, or ``None`` if there is only one."""
        if len(self.cell_types.categories) < 2:
            return None
        layout = self.settled.revised(without=self.design.cell_type_key)
        return composition(layout, self.cell_types.codes.astype(int))

    def split(self, adata: AnnData, key: str) -> dict[str, Engine]:
        """Return an engine for each group of cells that holds something to compare."""
        groups = column_hash(pd.Series(self.screen.groups(adata, key)))
        if groups not in self._parts:
            parts = self.settled.split(adata, key)
            self._parts[groups] = {name: self.like(part, self._asked) for name, part in parts.items()}
        return self._parts[groups]

    def like(self, screen: Screen, genes: Iterable[int]) -> Engine:
        """Return an engine of some of these cells, or of other counts of them, with the same cell types."""
        cells = pd.Index(self.screen.rows).get_indexer(screen.rows)
        return Engine(screen, genes, cell_types=self.cell_types[cells], with_controls=self.with_controls)

    def of_cells(self, adata: AnnData, cells: np.ndarray, targets: Iterable[str]) -> Engine | None:
        """Return the test of these targets' effects in some cells, unless those hold one side only."""
        screen = self.settled
        if not screen.can_compare(cells):
            return None
        return self._plain(screen.part(adata, cells, screen.plan, screen.further), targets)

    def of_values(
        self, adata: AnnData, cells: np.ndarray, values: np.ndarray, targets: Iterable[str]
    ) -> Engine:
        """Return the test of these targets in a few numbers, under 30, that describe each of some cells."""
        return self._plain(self.settled.of_values(adata, cells, values), targets)

    @staticmethod
    def _plain(screen: Screen, targets: Iterable[str]) -> Engine:
        engine = Engine(screen, cell_types=one_type(screen))
        engine.tested = engine.tested & engine.table.index.isin(targets)
        return engine

    def deviates(self) -> np.ndarray:
        """Return the tests as normal deviates that also hold if a target's cells vary more than others."""
        tests = self.genes
        limit = np.abs(tests.change) / np.sqrt(tests.between_cells)
        return np.clip(tests.score, -limit, limit)

    def with_genes(self, genes: np.ndarray | None) -> Engine:
        """Return an engine that tests these genes too, which may be this one."""
        return self if genes is None or np.isin(genes, self.columns).all() else Engine(self.screen, genes)

    def against(self, adata: AnnData, reference: str, targets: Iterable[str]) -> Engine:
        """Return an engine of these targets' cells, in which they are compared with another target's."""
        engine = self.like(self.settled.against(adata, reference, targets), self._asked)
        engine.with_controls = self
        return engine

    @cached_property
    def control_guides(self) -> pd.DataFrame:
        """Each control guide that can be tested, by its row among the screen's guides, against the others.

        The table has the columns of :attr:`table` and :attr:`hits`, the scores of its ``genes``, and
        whether it is ``excluded``.
        """
        screen = self.settled
        member = screen.guide_assignment.T.tocsr()
        rows = screen.control_guides
        table = screen.compare(member[rows]).set_axis(rows).query("status == @OK")
        rows = table.index.to_numpy()
        table["excluded"] = ~np.isin(rows, screen.kept_guides)
        if not len(rows):
            return table.reindex(columns=[*table, *HIT_COLUMNS, "genes"])
        groups = groups_of(screen, member, rows)
        if self.test.guides is not None:
            # No guide is judged by a variance that it helped to set.
            folds = dict(zip(counted_guides(screen), self.test.guides.fold, strict=True))
            groups = [group._replace(fold=folds.get(row)) for group, row in zip(groups, rows, strict=True)]
        tests = self.test.with_priors(groups).whole(groups)
        return table.join(tests.hits().assign(genes=list(tests.score)).set_axis(rows))
