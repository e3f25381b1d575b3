"""The test of gene sets. Each cell's sum over a set is one feature, whose noise holds their correlation."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
from scipy import sparse

from scident._screen import Unit
from scident._stats._fdr import simes
from scident._stats._guide_variance import GuideVariance
from scident._stats._moderation import VARIANCES, posterior
from scident._stats._null_model import CountModel
from scident._stats._set_model import SetModel

from ._cells import CellTest
from ._control_guides import counted_guides
from ._crowding import Crowding
from ._effects import Fitted
from ._engine import Engine
from ._groups import Group, groups_of
from ._parts import Part
from ._procedure import Outcome, Procedure, Shift
from ._results import GeneTests

# A set varies between units at most as its genes do. Each step down the grid is a quarter less likely.
_UP_TO = np.tril(0.75 ** np.abs(np.subtract.outer(*[range(len(VARIANCES))] * 2)))
_UP_TO /= _UP_TO.sum(axis=1, keepdims=True)
# This share of the sets may have any variance between units.
_ERRATIC = 0.1


class Signatures:
    """Gene sets with their ``names``, as a screen's genes by sets."""

    def __init__(self, matrix: sparse.csr_matrix, names: pd.Index):
        self.matrix = matrix
        self.names = names
        self._made: dict[Fitted, SetEffects] = {}

    def of(self, genes: Fitted) -> SetEffects:
        """Return the same comparisons in these sets."""
        if genes not in self._made:
            self._made[genes] = SetEffects(genes, self)
        return self._made[genes]


@dataclass(frozen=True)
class _SetProcedure(Procedure):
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
            excess, noise = model.excess(tests.change, tests.variance)
            variance = noise + model.by_size**2 * tests.size_variance
            groups.append(
                group._replace(offset=excess + model.by_size * tests.shift, offset_variance=variance)
            )
        return groups

    @cached_property
    def test(self) -> Procedure:
        """The genes' test, whose variances between units set the sets' priors."""
        genes = self._genes.test
        if isinstance(self._genes, Part):
            test = self._sets.of(self._genes.whole).test
            return replace(test, priors={key: _prior(test, prior) for key, prior in genes.priors.items()})
        of_genes = genes.cells
        assert isinstance(of_genes.model, CountModel)
        model = SetModel(
            of_genes.model, self._sets.matrix[of_genes.columns][:, self.columns], of_genes.typical
        )
        cells = CellTest(of_genes.screen, of_genes.columns, like=(model, of_genes.gram))
        ones = np.ones(len(of_genes.columns))
        crowding = Crowding((genes.crowding.change * ones) @ model.shares, genes.crowding.noise)
        test = _SetProcedure(cells, genes.space, crowding=crowding)
        if genes.guides is not None:
            weights = self._between_guides(test, _prior(test, genes.guides.posteriors[None]))
            test = replace(test, guides=genes.guides._replace(posteriors={None: weights}))
        return replace(test, priors={key: _prior(test, prior) for key, prior in genes.priors.items()})

    def _between_guides(self, test: Procedure, prior: np.ndarray) -> np.ndarray:
        """Return the posterior of each set's variance between guides."""
        if isinstance(self._genes, Engine) and self._genes.with_controls is not None:
            source = self._sets.of(self._genes.with_controls)
            assert source.test.guides is not None
            return source.test.guides.posteriors[None][source.columns.searchsorted(self.columns)]
        screen = test.cells.screen
        groups = groups_of(screen, screen.guide_assignment.T.tocsr()[counted_guides(screen)])
        found = test.summaries(groups, lambda _, x: (x.cells.estimate.score, x.cells.null_variance))
        scores, variances = map(np.array, zip(*found, strict=True))
        share = np.array([len(group.cells) for group in groups]) / screen.reference.sum()
        return posterior(GuideVariance(scores, variances, share).likelihood(), prior)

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


def _prior(test: Procedure, of_genes: np.ndarray) -> np.ndarray:
    """Return sets by ``VARIANCES``, given the same for their genes."""
    return (1 - _ERRATIC) * (abs(_model(test).shares).T @ of_genes @ _UP_TO) + _ERRATIC / len(VARIANCES)
