"""All tests of one screen. They share its reference, its unit and its passes over the counts."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from scident._keys import CONTROL_GUIDE, MIN_TARGET_CELLS, OK
from scident._screen import Matching, Screen, membership

from ._background import Background
from ._distance import DistanceTest
from ._genes import GeneTest, GeneTests, GuideNoise, compare_cells, variance_grid
from ._guide_level import MIN_GUIDES, GuideVariance, usable_guides
from ._kinds import Kinds
from ._mixtures import any_gene_pvalue, averaged_pvalues
from ._tails import qvalues, simes

# A control guide leaves the reference if it differs at this level, after Bonferroni's correction.
_OUTLIER_LEVEL = 0.01
_MAX_OUTLIER_SHARE = 0.25
_MAX_SPLITS = 20
# In a screen of more cells, the tests within kinds measure only the cells that they compare.
_MANY_CELLS = 30_000


class Groups(NamedTuple):
    """Sets of cells, as groups by cells, with the ``table`` of ``Layout.compare``."""

    table: pd.DataFrame
    member: sparse.csr_matrix

    def testable(self) -> Groups:
        """Keep the groups that can be tested."""
        kept = (self.table["status"] == OK).to_numpy()
        return Groups(self.table[kept], self.member[kept])


class Engine:
    """Each result is computed on first need, and kept.

    Parameters
    ----------
    screen
        The cells.
    genes
        Positions of genes to test beside the expressed ones and the targets' own.
    small
        Targets to test although they have few cells.
    only
        Marks the only targets to test, in a screen whose strata already part the kinds of cell.
    like
        An engine of the same cells, whose whitening and shared axes are used.

    Attributes
    ----------
    columns
        The positions of the tested genes.
    """

    def __init__(
        self,
        screen: Screen,
        genes: Iterable[int] = (),
        small: Iterable[str] = (),
        only: np.ndarray | None = None,
        like: Engine | None = None,
    ):
        self._asked = np.fromiter(genes, int)
        self._only = only
        # The other engine holds this one, and their scratch files should go as soon as it does.
        self._like = None if like is None else weakref.proxy(like)
        self._parts: dict[str, dict[str, Engine]] = {}
        self.screen = screen
        self.design = screen.design
        self.columns = np.unique(np.r_[self._asked, screen.expressed, screen.own_genes.indices])
        self.table = screen.target_table()
        self.tested = ((self.table["status"] == OK) | self.table.index.isin(small)).to_numpy()
        if only is not None:
            self.tested = self.tested & only

    def row(self, target: str) -> int | None:
        """Return where a target is in :attr:`genes`, or ``None`` if it is not tested."""
        return self._rows.get(target)

    @cached_property
    def _rows(self) -> dict[str, int]:
        return {target: row for row, target in enumerate(self.table.index[self.tested])}

    def split(self, adata: AnnData, key: str) -> dict[str, Engine]:
        """Return an engine for each group of cells that holds something to compare."""
        if key not in self._parts:
            screens = self.screen.split(adata, key)
            self._parts[key] = {name: Engine(part, self._asked) for name, part in screens.items()}
        return self._parts[key]

    @cached_property
    def kinds(self) -> Kinds:
        """The kinds of cell, and each target's mix of them."""
        return Kinds(self.screen)

    @cached_property
    def _within(self) -> list[Engine]:
        """Engines for the targets that changed the mix, which compare cells of one kind."""
        if self._only is not None:
            return []
        engines = []
        for targets, codes in self.kinds.strata():
            screen = self.screen.regrouped(by=codes)
            like = self if len(screen.rows) > _MANY_CELLS and screen.moi == "low" else None
            screen = screen if like is None else screen.sizing_only(targets, self.screen)
            engines.append(Engine(screen, self._asked, only=targets & self.tested, like=like))
        return [engine for engine in engines if engine.tested.any()]

    @property
    def _stand_in(self) -> Engine | None:
        """The one of those that takes every target, if there is one."""
        return next((engine for engine in self._within if np.array_equal(engine.tested, self.tested)), None)

    @cached_property
    def within_kinds(self) -> np.ndarray:
        """Marks the targets that changed the mix, and whose tests are free of that."""
        declared = self.kinds.mixed & self.kinds.annotated & self.tested
        return np.any([declared, *(engine.tested for engine in self._within)], axis=0)

    @cached_property
    def df(self) -> np.ndarray:
        """Each target's degrees of freedom between replicates; infinite if there are none."""
        screen = self.screen
        if screen.replicates is None:
            return np.full(len(self.table), np.inf)
        return np.maximum(screen.replicates.samples(screen.assignment.T.tocsr(), screen.reference).df, 1)

    @property
    def unit(self) -> str:
        """What a test takes to vary independently."""
        if self.screen.replicates is not None:
            return "replicate"
        return "cell" if self._guide_fit[1] is None else "guide"

    @cached_property
    def control_guides(self) -> Groups:
        """The control guides with enough cells, indexed by their rows in the screen's table of guides."""
        screen = self.screen
        rows = np.flatnonzero(screen.guides["is_control"])
        member = screen.guide_assignment.T.tocsr()[rows]
        enough = usable_guides(screen, member, screen.terms())
        return Groups(
            screen.compare(member).set_axis(rows).assign(kind=CONTROL_GUIDE)[enough], member[enough]
        )

    @cached_property
    def _background(self) -> Background:
        return Background(self.screen, self.columns)

    @cached_property
    def _guide_fit(self) -> tuple[Screen, GuideVariance | None, np.ndarray]:
        """Return the screen without outlying control guides, the others' variance, and which those are."""
        screen = self.screen
        member = self.control_guides.member
        kept = np.ones(member.shape[0], bool)
        if len(kept) < MIN_GUIDES:
            return screen, None, kept
        grid = variance_grid(screen)
        while True:
            guides = compare_cells(screen, member[kept], self.columns)
            self._background.adjust(guides)
            variance = GuideVariance(guides, member[kept].getnnz(axis=1) / screen.reference.sum(), grid)
            if (~kept).sum() + 1 > _MAX_OUTLIER_SHARE * len(kept):
                return screen, variance, kept
            concentration = Matching.of(member[kept], screen.terms()).concentration(screen.guide_assignment)
            loads = concentration[:, None] / guides.null_variance
            pvalues = [
                any_gene_pvalue(averaged_pvalues(*inputs, grid), *inputs, grid, variance.df - 1)
                for inputs in zip(guides.score.astype(float), loads, variance.held_out, strict=True)
            ]
            if min(pvalues) * len(kept) > _OUTLIER_LEVEL:
                return screen, variance, kept
            worst = np.flatnonzero(kept)[np.argmin(pvalues)]
            # At high MOI a guide is in too few of the reference's cells to matter there.
            without = screen.without(member[worst].toarray()[0] > 0) if screen.moi == "low" else screen
            if not without.target_table()["status"].equals(self.table["status"]):
                return screen, variance, kept
            kept[worst] = False
            screen = without

    @property
    def cleaned(self) -> Screen:
        """The screen, with no control guide in its reference that has an effect of its own."""
        return self._guide_fit[0]

    @cached_property
    def _guide_posterior(self) -> np.ndarray:
        variance = self._guide_fit[1]
        assert variance is not None
        return variance.posterior()

    def test_genes(
        self, member: sparse.csr_matrix, unmixing: sparse.csr_matrix, rows: np.ndarray
    ) -> GeneTests:
        """Test every gene in these rows of ``member``, which is groups by cells. They must be testable."""
        test, groups = self.gene_test(member, unmixing, rows)
        return test.whole(groups)

    def gene_test(
        self, member: sparse.csr_matrix, unmixing: sparse.csr_matrix, rows: np.ndarray
    ) -> tuple[GeneTest, np.ndarray]:
        """Return what :meth:`test_genes` runs, and the numbers by which it knows these rows."""
        screen, variance, _ = self._guide_fit
        # A group that is not tested is still taken out of those that share its cells.
        used = np.union1d(rows, unmixing[rows].indices)
        noise = None if variance is None else GuideNoise([self._guide_posterior] * len(used), variance.df)
        test = GeneTest(screen, member[used], self.columns, noise, self._background, unmixing[used][:, used])
        return test, np.searchsorted(used, rows)

    @property
    def genes(self) -> GeneTests:
        """Every gene in each target that can be tested."""
        return self._gene_tests[0]

    @property
    def pooled(self) -> dict[int, np.ndarray]:
        """By the position of each target that is compared within found kinds: its q-values without them."""
        return self._gene_tests[1] if self._within else {}

    @cached_property
    def _gene_tests(self) -> tuple[GeneTests, dict[int, np.ndarray]]:
        screen = self.screen
        positions = np.flatnonzero(self.tested)
        tests = self.test_genes(screen.assignment.T.tocsr(), screen.unmixing, positions)
        pooled: dict[int, np.ndarray] = {}
        for engine in self._within:
            rows = engine.tested[self.tested]
            pooled |= {positions[row]: qvalues(tests.pvalue[row]) for row in np.flatnonzero(rows)}
            tests.put(rows, engine.genes)
        return tests, pooled

    def screen_for(self, targets: np.ndarray) -> Screen:
        """Return the screen in whose strata these targets, such as a drug's doses, are compared together."""
        used = [engine.screen for engine in self._within if engine.tested[targets].any()]
        return used[-1] if used and not self.kinds.converted[targets].any() else self.screen

    @cached_property
    def distances(self) -> DistanceTest:
        """The test of a shift in all genes together."""
        return self.distance_test(along_axes=True)

    def distance_test(self, *, along_axes: bool) -> DistanceTest:
        """Make that test anew, with or without its view along the axes in which targets differ."""
        screen, variance, kept = self._guide_fit
        guides = None if variance is None else self.control_guides.member[kept]
        return DistanceTest(
            screen, guides, along_axes, None if self._like is None else (self._like.distances, self.tested)
        )

    @cached_property
    def hits(self) -> pd.DataFrame:
        """Each target's effect with its interval, and its ``pvalue``; NaN where it cannot be tested."""
        if not self.tested.any():
            return pd.DataFrame(np.nan, self.table.index, ["effect", "effect_low", "effect_high", "pvalue"])
        if (engine := self._stand_in) is not None:
            return engine.hits
        table = self._join(self.distances.targets(self.tested), self.genes)
        table = table.set_axis(self.table.index[self.tested]).reindex(self.table.index)
        for engine in self._within:
            table.loc[engine.tested] = engine.hits[engine.tested]
        return table

    def _join(self, distances: pd.DataFrame, genes: GeneTests) -> pd.DataFrame:
        """Make one p-value of the distances' and the genes'.

        Distances know cells and guides only. They would also add up what states leave of a change of mix.
        """
        table = distances.drop(columns=["all_genes", "shared_axes"])
        if self.screen.replicates is not None or self._only is not None:
            return table.assign(pvalue=genes.any_gene)
        return table.assign(pvalue=simes(np.c_[distances[["all_genes", "shared_axes"]], genes.any_gene]))

    @cached_property
    def null_groups(self) -> Groups:
        """What should show nothing: the control guides or, with under three, parts of the controls."""
        screen = self.screen
        guides = self.control_guides.testable()
        if len(guides.table) >= MIN_GUIDES:
            return guides
        member = self._split_controls()
        return Groups(screen.compare(member).assign(kind="split controls"), member).testable()

    def _split_controls(self) -> sparse.csr_matrix:
        screen = self.cleaned
        cells = np.flatnonzero(screen.reference)
        if screen.replicates is not None and not screen.replicates.paired:
            present = np.unique(screen.replicates.code[cells])
            rng = np.random.default_rng(0)
            halves = [rng.permutation(len(present)) < len(present) // 2 for _ in range(_MAX_SPLITS)]
            distinct = np.unique([half ^ half[0] for half in halves], axis=0)
            chosen = screen.replicates.cells[:, present] @ sparse.csr_matrix(distinct.T * 1.0)
            return sparse.csr_matrix(sparse.csr_matrix(chosen.T.multiply(screen.reference)) > 0, dtype=float)
        size = max(int(min(self.table["n_cells"].median(), len(cells) / 4)), MIN_TARGET_CELLS)
        n_groups = min(max(len(cells) // size, 1), _MAX_SPLITS)
        codes = np.full(len(screen.rows), -1)
        chosen = np.random.default_rng(0).permutation(cells)[: size * n_groups]
        codes[chosen] = np.arange(len(chosen)) % n_groups
        return membership(codes, n_groups)

    def excluded(self, groups: Groups) -> np.ndarray:
        """Mark the groups that are control guides with an effect of their own."""
        outlying = self.control_guides.table.index[~self._guide_fit[2]]
        return (groups.table["kind"] == CONTROL_GUIDE).to_numpy() & groups.table.index.isin(outlying)

    @cached_property
    def null_tests(self) -> tuple[pd.DataFrame, GeneTests]:
        """The hit test and the gene test of :attr:`null_groups`."""
        return self.test_nulls(self.null_groups)

    def test_nulls(self, groups: Groups) -> tuple[pd.DataFrame, GeneTests]:
        """Test groups of controls as targets are. No guide is judged by a variance that it helped to set."""
        screen, variance, kept = self._guide_fit
        place = np.full(len(groups.table), -1)
        if (groups.table["kind"] == CONTROL_GUIDE).all() and variance is not None:
            place = self.control_guides.table.index[kept].get_indexer(groups.table.index)
        noise = None
        if variance is not None:
            posteriors = [*variance.held_out, self._guide_posterior]
            noise = GuideNoise([posteriors[k] for k in place], variance.df - 1)
        test = GeneTest(screen, groups.member, self.columns, noise, self._background)
        genes = test.whole(np.arange(len(place)))
        table = self._join(self.distances.controls(groups.member, place), genes)
        return table.set_axis(groups.table.index), genes
