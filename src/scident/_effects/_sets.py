"""The test of gene sets. Each cell's sum over a set is one feature, whose noise holds their correlation."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pandas as pd
from scipy import sparse

from scident._screen import Unit
from scident._stats._fdr import simes
from scident._stats._moderation import likelihoods, posterior, vague_prior
from scident._stats._normalisation import hidden_shift
from scident._stats._null_model import CountModel
from scident._stats._set_model import SetModel

from ._cells import CellTest
from ._control_guides import counted_guides, guide_variance
from ._effects import Fitted
from ._engine import Engine
from ._groups import Group, groups_of
from ._parts import Part
from ._procedure import Outcome, Procedure, Shift
from ._results import GeneTests
from ._samples import compared

# A set varies between units as its genes do, or in any other way. The first has this share of its prior.
_AS_GENES = 0.2
# This share of the targets may vary in a set unlike the others.
_ERRATIC = 0.05


class Signatures:
    """Gene sets with their ``names``, as a screen's genes by sets."""

    def __init__(self, matrix: sparse.csr_matrix, names: pd.Index):
        self.matrix = matrix
        self.names = names
        self._made: dict[Fitted, SetEffects] = {}

    def members(self, genes: pd.Index) -> dict[str, list[str]]:
        """Return each set's genes, by these names of the screen's genes."""
        rows = zip(self.names, self.matrix.T.tocsr(), strict=True)
        return {name: [*genes[row.indices]] for name, row in rows}

    def of(self, genes: Fitted) -> SetEffects:
        """Return the same comparisons in these sets."""
        if genes not in self._made:
            self._made[genes] = SetEffects(genes, self)
        return self._made[genes]


@dataclass(frozen=True)
class _SetProcedure(Procedure):
    of_genes: Mapping[bool, np.ndarray] = field(default_factory=dict)

    def with_priors(self, groups: Sequence[Group]) -> Procedure:
        """Let each set's variance between replicates be informed by the other groups' replicates."""
        priors = dict(self.priors)
        for paired, some in self.for_priors(groups).items():
            units = [x.replication for x in some if x.replication]
            fits = [compared(self.cells.sides(x.cells), own)[:2] for x, own in zip(some, units, strict=True)]
            noise = np.median(np.vstack([samples.step + samples.spread for samples, _ in fits]), axis=0)
            start = _prior(self, self.of_genes.get(paired, np.zeros((len(self.cells.columns), 1))), noise)
            # The groups share their controls, and a group's own replicates count later.
            share = np.mean([(x.own.sum() - 1) / x.df for x in units]) * (1 - 1 / len(units))
            logs = share * np.sum(
                [np.log(samples.likelihood(regression)) for samples, regression in fits], axis=0
            )
            priors[paired] = (1 - _ERRATIC) * posterior(likelihoods(logs), start) + _ERRATIC * start
        return replace(self, priors=priors)

    def run(self, group: Group) -> Outcome:
        """Test one group."""
        cells, estimate, _ = self.estimator(group)[-1](self.crowding.change + group.offset)
        estimate = estimate.widened(group.offset_variance)
        pvalue = float(simes(estimate.pvalue))
        tests = self.tests(cells, estimate, [pvalue] * 3 + [np.nan] * 6, 0, 0)
        return Outcome(tests, cells, Shift(np.zeros(0), np.zeros(0), group.size), [], np.zeros(0))


class SetEffects(Fitted):
    """The comparisons of some genes' effects, in the sets that hold any of those genes."""

    def __init__(self, genes: Fitted, sets: Signatures):
        self._genes = genes
        self._sets = sets
        self.screen = genes.screen
        self.table = genes.table
        self.tested = genes.tested
        self.var = pd.DataFrame(index=sets.names)
        self.names = sets.names
        self.columns = np.flatnonzero(sets.matrix[genes.columns].getnnz(axis=0))
        if not len(self.columns):
            self.tested = np.zeros_like(genes.tested)

    @property
    def unit(self) -> Unit:
        """The genes' unit."""
        return self._genes.unit

    @cached_property
    def targets(self) -> list[Group]:
        """The genes' groups, each with what makes a set's change the mean of its genes' changes."""
        model = _model(self.test)
        groups = []
        for row, group in enumerate(self._genes.targets):
            tests = self._genes.genes.rows(row)
            excess, noise = model.excess(tests.change, tests.variance, group.size)
            hidden = self.screen.is_sized_by_counts * hidden_shift(tests.score, tests.variance)
            variance = noise + model.by_size**2 * max(tests.size_variance, hidden)
            groups.append(
                group._replace(offset=excess + model.by_size * tests.shift, offset_variance=variance)
            )
        return groups

    @cached_property
    def test(self) -> Procedure:
        """The genes' test, whose variances between units set the sets' priors."""
        genes = self._genes.test
        if isinstance(self._genes, Part):
            return self._sets.of(self._genes.whole).test.with_priors(self._genes.targets)
        of_genes = genes.cells
        assert isinstance(of_genes.model, CountModel)
        model = SetModel(
            of_genes.model, self._sets.matrix[of_genes.columns][:, self.columns], of_genes.typical
        )
        cells = CellTest(of_genes.screen, of_genes.columns, like=(model, of_genes.gram))
        test = _SetProcedure(cells, genes.space, of_genes=genes.priors).with_crowding(genes.crowding)
        if genes.guides is not None:
            weights = self._between_guides(test, genes.guides.posteriors[None])
            test = replace(test, guides=genes.guides._replace(posteriors={None: weights}))
        return test.with_priors(self._genes.targets)

    def _between_guides(self, test: Procedure, of_genes: np.ndarray) -> np.ndarray:
        """Return the posterior of each set's variance between guides."""
        if isinstance(self._genes, Engine) and self._genes.with_controls is not None:
            source = self._sets.of(self._genes.with_controls)
            assert source.test.guides is not None
            return source.test.guides.posteriors[None][source.columns.searchsorted(self.columns)]
        screen = test.cells.screen
        groups = groups_of(screen, screen.guide_assignment.T.tocsr()[counted_guides(screen)])
        found = [*test.summaries(groups, lambda _, x: x.cells)]
        prior = _prior(test, of_genes, np.median([x.null_variance for x in found], axis=0))
        return posterior(guide_variance(test.cells, groups, found).likelihood(), prior)

    @property
    def signs(self) -> np.ndarray:  # type: ignore[override]
        """-1 for a set that is summed with its signs reversed."""
        return _model(self.test).signs

    @cached_property
    def genes(self) -> GeneTests:
        """Every set in each comparison."""
        tests = self.test.whole(self.targets)
        for values in tests.change, tests.score:
            values *= self.signs
        return tests


def _model(test: Procedure) -> SetModel:
    assert isinstance(test.cells.model, SetModel)
    return test.cells.model


def _prior(test: Procedure, of_genes: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """Return sets by ``VARIANCES``, given the same for their genes, and each set's variance within a unit."""
    return _AS_GENES * (abs(_model(test).shares).T @ of_genes) + (1 - _AS_GENES) * vague_prior(noise)
