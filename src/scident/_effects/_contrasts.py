"""Weighted sums of log fold changes: one label against another, an interaction, or a trend."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from scident._keys import FEW_CELLS, NOT_ESTIMABLE, OK
from scident._scratch import stacked
from scident._screen import Unit
from scident._stats._contrast import signed_deviance
from scident._stats._fdr import simes, two_sided
from scident._stats._moderation import VARIANCES, implied_variance
from scident._stats._units import Estimate, with_unit
from scident._workers import each

from ._effects import Effects, Fitted
from ._engine import Engine
from ._groups import Group
from ._influence import Influence, between_replicates, influence
from ._procedure import NO_INFORMATION
from ._results import GeneTests

# Two terms have one reference if the noise of theirs correlates this well.
_SHARED = 0.5


@dataclass(frozen=True, eq=False)
class Change:
    """One target's log fold changes in some ``effects``, which are ``None`` without a reference."""

    effects: Fitted | None
    target: str

    @property
    def layout(self) -> tuple[int, int, str]:
        """Its ``n_cells``, ``n_matched`` and ``status``."""
        if self.effects is None:
            return 0, 0, NOT_ESTIMABLE
        table = self.effects.table
        return tuple(table.loc[self.target]) if self.target in table.index else (0, 0, FEW_CELLS)

    @property
    def fitted(self) -> Fitted:
        """Its effects, if it is tested."""
        assert self.effects is not None
        return self.effects

    @property
    def group(self) -> Group:
        """Its cells."""
        return self.fitted.targets[self.fitted.rows[self.target]]

    def tests(self, columns: np.ndarray) -> GeneTests:
        """Return its results in these features."""
        return self.fitted.genes.rows(self.fitted.rows[self.target]).features(self.place(columns))

    def place(self, columns: np.ndarray) -> np.ndarray:
        """Return where these features are among its own."""
        return self.fitted.columns.searchsorted(columns)

    def each(self, values: np.ndarray | float, columns: np.ndarray) -> np.ndarray:
        """Select these features, of values that may be one for all."""
        return np.broadcast_to(values, len(self.fitted.columns))[self.place(columns)]

    @cached_property
    def influence(self) -> Influence | None:
        """What each of its samples adds, if replicates are its unit."""
        shift = self.fitted.genes.shift[self.fitted.rows[self.target]]
        return influence(self.fitted.test, self.group, shift)


class Term(NamedTuple):
    """A change, and its weight in a contrast."""

    weight: float
    change: Change


def status_of(terms: Sequence[Term]) -> str:
    """Return ``ok``, or the first reason why a term cannot be tested. They must share a feature."""
    status = next((status for term in terms if (status := term.change.layout[2]) != OK), OK)
    return FEW_CELLS if status == OK and not len(common_columns(terms)) else status


def common_columns(terms: Iterable[Term]) -> np.ndarray:
    """Return the features that all terms test."""
    return reduce(np.intersect1d, {id(x): x for x in (t.change.fitted.columns for t in terms)}.values())


def scaled(terms: Iterable[Term], factor: float) -> list[Term]:
    """Multiply every weight."""
    return [Term(factor * weight, change) for weight, change in terms]


def contrast(terms: Sequence[Term], columns: np.ndarray) -> Estimate:
    """Test a weighted sum of changes: between cells, then between guides, then between replicates."""
    tests = GeneTests(*map(np.array, zip(*(term.change.tests(columns) for term in terms), strict=True)))
    weight = np.array([term.weight for term in terms])
    signed = np.array([x * change.each(change.fitted.signs, columns) for x, change in terms])
    change = weight @ tests.change
    estimate = _between_cells(terms, tests, signed, change)

    procedures = [term.change.fitted.test for term in terms]
    guides = [
        (x**2 * own.group.guide_load, test.guides.posteriors[None][own.place(columns)])
        for (x, own), test in zip(terms, procedures, strict=True)
        if test.guides is not None
    ]
    if load := sum(load for load, _ in guides):
        posterior = np.sum([x * weights for x, weights in guides], axis=0) / load
        variance = estimate.variance + load * (posterior @ VARIANCES)
        estimate = with_unit(
            change, variance, estimate.score, load / implied_variance(*estimate[:3]), posterior
        )

    influences = [term.change.influence for term in terms]
    if all(influences):
        own = [x.features(term.change.place(columns)) for x, term in zip(influences, terms, strict=True) if x]
        estimate = between_replicates(estimate, own, signed)
    else:
        # By Cauchy and Schwarz's inequality, the terms' deviates limit it. Those have exact tails.
        limit = np.square(tests.score, dtype=float).sum(axis=0) * (weight**2 @ tests.variance)
        limit = np.sqrt(limit / np.minimum(estimate.variance, weight**2 @ tests.variance))
        estimate = estimate._replace(score=np.clip(estimate.score, -limit, limit))

    offsets = np.array([own.each(own.group.offset_variance, columns) for _, own in terms])
    return estimate.widened(weight**2 @ (tests.size_variance[:, None] + offsets))


def _between_cells(
    terms: Sequence[Term], tests: GeneTests, weight: np.ndarray, change: np.ndarray
) -> Estimate:
    """Each term is two means, of which terms may share the reference's. ``weight`` is terms by features."""
    overlap, together = _correlations([term.change for term in terms])
    of_cells = tests.between_cells.astype(float)
    of_reference = np.minimum(tests.reference_variance, of_cells)
    errors = weight * np.sqrt([of_reference, of_cells])
    shared = np.einsum("ag,ab,bg->g", errors[0], overlap, errors[0])
    linked = np.einsum("ag,ab,bg->g", errors[1], together, errors[1])
    variance = np.clip(
        (weight**2 * (of_cells - of_reference)).sum(axis=0) + shared + linked, 1e-12, NO_INFORMATION
    )
    if not terms[0].change.fitted.test.cells.counts:
        score = change / np.sqrt(variance)
        return Estimate(change, variance, score, two_sided(score))

    inflation = np.array([[own.fitted.test.inflation(own.group)] for _, own in terms])
    step = tests.count_step * inflation
    rest_step = step * tests.reference_step[:, None]
    raised = tests.baseline + np.where(tests.mean < tests.baseline, step, rest_step) / 2 + 1e-30
    rest_spread = np.maximum(of_reference - rest_step / raised, 0)
    first = (overlap > _SHARED).argmax(axis=1)
    members = np.unique(first)[:, None] == first
    means = members / members.sum(axis=1, keepdims=True)
    # Terms with one reference may still weigh its strata differently.
    level = ((means @ (tests.baseline + rest_step))[members.argmax(axis=0)] + 1e-30) / (
        tests.baseline + rest_step + 1e-30
    )
    score = signed_deviance(
        np.vstack([weight, -(members @ weight)]),
        np.vstack([tests.mean * level, means @ tests.baseline]),
        np.vstack([step * level, means @ rest_step]),
        np.vstack([tests.cell_variance, means @ rest_spread]),
    )
    score *= score * change > 0
    left = np.maximum(shared - ((members @ weight) ** 2 * (means @ of_reference)).sum(axis=0), 0)
    estimate = Estimate(change, variance, score, two_sided(score))
    return estimate.widened(left + np.maximum(linked, 0))._replace(variance=variance)


def _correlations(changes: Sequence[Change]) -> tuple[np.ndarray, np.ndarray]:
    """Return that of the references' noise and, at high MOI, that of two targets which share their cells."""
    overlap = np.eye(len(changes))
    together = 0 * overlap
    for (a, one), (b, other) in combinations(enumerate(changes), 2):
        if (cells := one.fitted.test.cells) is not other.fitted.test.cells:
            continue
        screen = cells.screen
        if screen.moi == "low":
            shares = np.array([one.group.strata, other.group.strata])
            gram = shares / np.maximum(cells.n_reference, 1) @ shares.T
            overlap[a, b] = overlap[b, a] = gram[0, 1] / np.sqrt(gram[0, 0] * gram[1, 1])
        elif one.fitted is other.fitted:
            pair = screen.targets.get_indexer([one.target, other.target])
            inverse = screen.unmixing[pair][:, pair].toarray()
            size = np.sqrt(abs(inverse[0, 1] * inverse[1, 0] / (inverse[0, 0] * inverse[1, 1])))
            together[a, b] = together[b, a] = np.sign(inverse[0, 1]) * min(size, 1)
    return overlap, together


class Contrasted(Effects):
    """Contrasts, by their names, of changes in the features of ``whole``.

    Unless ``columns`` are given, they are those that any contrast tests.
    """

    are_separate = True

    def __init__(
        self,
        whole: Fitted,
        contrasts: Mapping[str, Sequence[Term]],
        n_cells: Sequence[int],
        columns: np.ndarray | None = None,
    ):
        self._whole = whole
        self._contrasts = contrasts
        self.screen = whole.screen
        self.var = whole.var
        self.names = whole.names
        rows = [(sum(x.change.layout[1] for x in terms), status_of(terms)) for terms in contrasts.values()]
        self.table = pd.DataFrame(rows, pd.Index(contrasts, name="perturbation"), ["n_matched", "status"])
        self.table.insert(0, "n_cells", n_cells)
        self.tested = (self.table["status"] == OK).to_numpy()
        self._tested = [contrasts[name] for name in self.table.index[self.tested]]
        self._own = [common_columns(terms) for terms in self._tested]
        self._sources = [*dict.fromkeys(term.change.fitted for terms in self._tested for term in terms)]
        self.columns = reduce(np.union1d, self._own or [whole.columns]) if columns is None else columns

    @property
    def unit(self) -> Unit:
        """The finest unit of any term."""
        units = [source.unit for source in self._sources] or [self._whole.unit]
        return min(units, key=["cell", "guide", "replicate"].index)

    @cached_property
    def measured(self) -> np.ndarray:
        """A contrast has the features that all of its terms have."""
        measured = np.ones((len(self.table), len(self.columns)), bool)
        for row, own in zip(np.flatnonzero(self.tested), self._own, strict=True):
            measured[row] = np.isin(self.columns, own)
        return measured

    @cached_property
    def weights(self) -> np.ndarray:
        """The mean of the terms' weights."""
        weights = pd.concat([pd.Series(x.weights, x.columns) for x in self._sources], axis=1)
        weights = weights.loc[self.columns].mean(axis=1).to_numpy()
        return weights / np.average(weights, weights=self.measured[self.tested].sum(axis=0))

    @cached_property
    def genes(self) -> GeneTests:
        """A contrast of one term keeps its hit test. That of several joins its features by Simes' rule."""
        for source in self._sources:
            _ = source.genes, self.weights
        found = each(self._tests, range(len(self._tested)), "Contrasts", here=True)
        return GeneTests(*stacked(([x[None] for x in tests.compact()] for tests in found), len(self._tested)))

    def _tests(self, row: int) -> GeneTests:
        terms = [Term(weight, replace(change)) for weight, change in self._tested[row]]
        columns = self._own[row]
        place = self.columns.searchsorted(columns)
        weight, first = terms[0]
        tests = first.tests(columns)
        if len(terms) == 1:
            score = np.sign(weight) * tests.score
            tests = tests._replace(
                change=weight * tests.change, variance=weight**2 * tests.variance, score=score
            )
        else:
            estimate = contrast(terms, columns)
            any_gene = simes(estimate.pvalue / self.weights[place])
            any_term = simes(np.array([term.change.tests(columns[:0]).any_change for term in terms]))
            sizes: dict[str, Any] = {
                name: np.nan for name in GeneTests._fields if name.startswith(("effect", "response"))
            }
            pvalues = dict.fromkeys(["any_gene", "any_change", "other_genes"], np.maximum(any_gene, any_term))
            tests = tests._replace(**estimate._asdict(), **sizes, **pvalues)
        whole = {name: np.zeros(len(self.columns)) for name, x in tests._asdict().items() if np.ndim(x)}
        whole["variance"] += NO_INFORMATION
        whole["pvalue"] += 1
        for name, values in whole.items():
            values[place] = getattr(tests, name)
        return tests._replace(**whole)

    def beside(self, fdr: float = 0.05) -> Effects | None:
        """Return the same contrasts within cell types, if any of their terms has such tests beside it."""
        return self._within if any(source.beside(fdr) for source in self._sources) else None

    @cached_property
    def _within(self) -> Effects | None:
        engines: dict[Fitted | None, Fitted] = {
            x: x.within or x for x in self._sources if isinstance(x, Engine)
        }
        if not engines or len(engines) < len(self._sources):
            return None
        contrasts = {
            name: [Term(weight, Change(engines.get(x.effects, x.effects), x.target)) for weight, x in terms]
            for name, terms in self._contrasts.items()
        }
        return Contrasted(self._whole, contrasts, self.table["n_cells"], self.columns)
