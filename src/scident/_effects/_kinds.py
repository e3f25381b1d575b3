"""The kinds of cell in a screen, and which targets changed their mix."""

from __future__ import annotations

import re
from functools import cached_property

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.metrics import homogeneity_score

from scident._screen import (
    CONVERTED_RATIO,
    Layout,
    Matching,
    Screen,
    States,
    combinations,
    dense,
    membership,
    one_hot,
)

from ._abundance import MixTests, mix_tests
from ._tails import qvalues

_SAMPLE_CELLS = 4000
_MARKERS = 3
# A column names the kinds if it holds this share of their information. Replicates are no kinds of cell.
_ANNOTATES = 0.5
_ANNOTATION_NAMES = re.compile(r"(?i)cell.?(type|state)|cluster|leiden|louvain|annotation|lineage")
# A target is compared within kinds if its mix differs at this level, or at this false discovery rate.
_MIXED_LEVEL = 0.01
_MIXED_FDR = 0.05
# Cells are unlike any control if their squared distance from the nearest state is this many times the usual.
_UNLIKE = 1.5
# One cell is so if its distance is this many times that, which this share of a target may be by chance.
_STRANGE = 4
_STRANGE_SHARE = 0.05


class Kinds:
    """Kinds of cell are the groups of reference cells that clear gaps part, or a covariate that names them.

    Attributes
    ----------
    names
        The kind of each of the screen's cells. There is one category if the cells form no groups.
    annotated
        Whether these are the labels of a covariate, which the screen's strata then part already.
    layout
        The screen's layout, in which the shares of the kinds can be compared.
    """

    def __init__(self, screen: Screen):
        self._screen = screen
        self.annotated = False
        self.layout: Layout = screen
        self.names = pd.Categorical.from_codes(0 * screen.stratum, ["all cells"])
        self._state = 0 * screen.stratum
        self._unlike = np.zeros(len(screen.targets), bool)
        self._strange = self._unlike
        self._find(screen)
        if (key := self._annotation()) is not None:
            self.annotated = True
            self.names = screen.factors[key]
            self.layout = screen.regrouped(without=key)

    def _annotation(self) -> str | None:
        """Return the categorical covariate whose name says that it holds the kinds, or whose labels do."""
        screen = self._screen
        keys = screen.design.categorical_covariate_keys
        kind = self.names.codes[screen.reference]
        shares = [
            _information(kind, screen.factors[key].codes[screen.reference])
            + bool(_ANNOTATION_NAMES.search(key))
            for key in keys
        ]
        return keys[np.argmax(shares)] if max(shares, default=0) > _ANNOTATES else None

    def _find(self, screen: Screen) -> None:
        # At high MOI the reference holds perturbed cells, whose responses would pass for kinds.
        reference = screen.reference & screen.control & (screen.size > 0)
        sampled = reference & (np.cumsum(reference) <= _SAMPLE_CELLS)
        if screen.design.continuous or not States.can_fit(sampled.sum(), len(screen.common)):
            return
        values = screen.expression(screen.common)
        sample = values.take(sampled)
        batches = one_hot(screen.batch, screen.batch.max() + 1)
        states = States(sample, batches[sampled])
        if _information(states.kind[states.sampled], screen.replicate[sampled]) > _ANNOTATES:
            codes = combinations(len(screen.rows), screen.batch, screen.replicate)
            batches = one_hot(codes, codes.max() + 1)
            states = States(sample, batches[sampled])
        variable = screen.expression(screen.common[states.columns])
        scores = variable.map(
            lambda cells, block: states.project(block, batches[cells]), task="Finding kinds"
        )
        self._state, distance = states.nearest(scores)
        if not states.kind.any():
            return
        usual = pd.Series(distance[reference]).groupby(self._state[reference]).median()
        usual = usual.reindex(self._state).to_numpy()
        ratio = distance / np.maximum(usual, 1e-12)
        carried = screen.assignment.T
        n_cells = np.maximum(carried @ np.ones(len(ratio)), 1)
        self._unlike = carried @ (ratio > _UNLIKE) / n_cells > 0.5
        strange = ratio > _STRANGE
        self._strange = ~self._unlike & (
            carried @ strange / n_cells > strange[reference].mean() + _STRANGE_SHARE
        )
        kind = states.follow(scores, np.where(np.r_[self._unlike, False][screen.target], screen.target, -1))
        names = _names(sample, kind[sampled], states.kind.max() + 1, screen.genes[screen.common])
        self.names = pd.Categorical.from_codes(kind, names)

    @cached_property
    def tests(self) -> MixTests | None:
        """The test of each target's mix; ``None`` if the cells are of one kind."""
        if len(self.names.categories) < 2:
            return None
        return mix_tests(self.layout, self.names.codes.astype(int))

    @cached_property
    def pvalue(self) -> np.ndarray:
        """For each target, the p-value for its mix being unchanged."""
        return np.full(len(self._unlike), np.nan) if self.tests is None else self.tests.any_kind

    @cached_property
    def mixed(self) -> np.ndarray:
        """Marks the targets whose mix may differ from the reference's."""
        return (self.pvalue < _MIXED_LEVEL) | (qvalues(self.pvalue) <= _MIXED_FDR)

    @cached_property
    def converted(self) -> np.ndarray:
        """Marks those that fill a kind that is rare in the reference or absent, as responders would too."""
        if self.tests is None or self.annotated:
            return np.zeros_like(self.mixed)
        filled = self.tests.share > CONVERTED_RATIO * self.tests.share_control
        return self.mixed & ((filled & (self.tests.pvalue < _MIXED_LEVEL)).any(axis=1) | self._strange)

    def strata(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return masks of the targets to compare within further strata, each with the cells' codes.

        Kinds hide finer ones, whose shares change with theirs, so states are used where they can be. A cell
        that is unlike every control has no state.
        """
        wanted = self.mixed & ~self.converted & (not self.annotated)
        pairs = (wanted & ~self._unlike, self._state), (wanted & self._unlike, self.names.codes.astype(int))
        return [(targets, codes) for targets, codes in pairs if targets.any()]

    def due_to_kinds(self, targets: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Return some targets by genes: the log change that their mix of kinds would cause alone."""
        return self._due_to(self.names.codes.astype(int), self.layout, targets, columns)

    def due_to_states(self, targets: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Return the same for the mix of states, within the design's own strata."""
        return self._due_to(self._state, self._screen, targets, columns)

    def _due_to(
        self, codes: np.ndarray, layout: Layout, targets: np.ndarray, columns: np.ndarray
    ) -> np.ndarray:
        screen = self._screen
        weight = screen.weights(0.5)
        groups = membership(codes, codes.max() + 1)
        of_reference = sparse.csr_matrix(groups.multiply(weight * screen.reference))
        mass = of_reference @ np.ones((len(codes), 1))
        profiles = of_reference @ screen.rates(columns) / np.maximum(mass, 1e-30)
        mean = mass.T @ profiles / mass.sum()
        matching = Matching.of(layout.assignment.T.tocsr()[targets], layout.terms(weight))
        excess = matching.shift(groups.T.toarray()) @ np.where(mass > 0, profiles - mean, 0)
        return np.log(np.maximum(1 + excess / np.maximum(mean, 1e-30), 0.01))


def _information(kind: np.ndarray, codes: np.ndarray) -> float:
    """Return the share of the kinds' entropy that some codes explain."""
    return homogeneity_score(kind, codes) if np.ptp(kind) else 0.0


def _names(sample: sparse.csr_matrix, kind: np.ndarray, n_kinds: int, genes: pd.Index) -> list[str]:
    """Name each kind for the genes in which it most exceeds every other."""
    member = membership(kind, n_kinds)
    means = dense(member @ sample) / np.maximum(member.getnnz(axis=1), 1)[:, None]
    names = []
    for k in range(n_kinds):
        lead = means[k] - np.delete(means, k, axis=0).max(axis=0)
        names.append(f"kind {k + 1} ({', '.join(genes[np.argsort(-lead, kind='stable')[:_MARKERS]])})")
    return names
