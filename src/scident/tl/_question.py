"""Which cells a table compares with which: targets or contrasts, in groups or between them."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from copy import copy
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from scident._effects import (
    Change,
    Contrasted,
    Differences,
    Effects,
    Engine,
    Fitted,
    Signatures,
    Term,
    differences,
    scaled,
    status_of,
    strengths,
)
from scident._keys import OK
from scident._labels import match_labels
from scident._screen import Contrasts, Reader, Weights
from scident._workers import each

from ._groups import Groups

# Two labels are compared directly unless that leaves under this share of the cells that controls would link.
_MIN_MATCHED = 0.5


class Question:
    """The arguments that :func:`hits` and :func:`genes` share.

    Attributes
    ----------
    weights
        For each comparison, by its name: the weight of each target's log fold change from the controls.
    is_plain
        Whether each comparison is of one target with the controls.
    """

    def __init__(
        self,
        adata: AnnData,
        engine: Engine,
        *,
        reference: Hashable | None = None,
        contrasts: Contrasts | None = None,
        groupby: str | None = None,
        reference_group: Hashable | None = None,
        wanted: pd.Index | None = None,
    ):
        self._adata = adata
        self.engine = engine
        self.sets: Signatures | None = None
        self._of_genes: dict[tuple[str | None, bool], Mapping[Any, Fitted]] = {}
        targets = engine.table.index
        if reference is not None and contrasts is not None:
            raise ValueError("reference and contrasts both say what to compare. Pass one of them.")
        self.reference = (
            None if reference is None else Reader(engine.design, targets).label("reference", reference)
        )
        self.is_plain = self.reference is None and contrasts is None
        self.weights: dict[str, Weights] = {name: {name: 1.0} for name in targets}
        if contrasts is not None:
            self.weights = Reader(engine.design, targets).contrasts(contrasts)
        elif self.reference is not None:
            self.weights = {name: {name: 1, self.reference: -1} for name in targets.drop(self.reference)}
            if not self.weights:
                raise ValueError(
                    f"reference={reference!r} is the only target. Leave it out, to compare with controls."
                )
        self.index = pd.Index(self.weights, name="perturbation")
        self.groups = None if groupby is None else Groups(adata, engine, groupby, wanted)
        self.reference_group = None
        if reference_group is not None:
            if self.groups is None:
                raise ValueError("reference_group is a value of the column groupby. Name that column too.")
            names = self.groups.names
            self.reference_group = match_labels("reference_group", [reference_group], names, repr(groupby))[0]
            if len(names) < 2:
                raise ValueError(
                    f"groupby={groupby!r} has one value, so there is no other to compare it with."
                )

    def in_sets(self, sets: Signatures | None) -> Question:
        """Return the same question of gene sets, if there are any. It shares the genes' tests."""
        if sets is None:
            return self
        other = copy(self)
        for name in {"whole", "by_group", "differences"} & vars(self).keys():
            delattr(other, name)
        other.sets = sets
        return other

    def _effects(self, baseline: str | None = None, group: str | None = None) -> Fitted | None:
        """Return the targets against a ``baseline`` or the controls, in a group or in all cells."""
        if (key := (baseline, group is None)) not in self._of_genes:
            engine = self.engine
            groups = None if group is None else self.groups
            if baseline is not None:
                used = [
                    x for weights in self.weights.values() if _baseline(weights) == baseline for x in weights
                ]
                engine = engine.against(self._adata, baseline, used)
                groups = groups and Groups(self._adata, engine, groups.key)
            self._of_genes[key] = {None: engine} if groups is None else groups.effects
        genes = self._of_genes[key].get(group)
        return genes and self._in_features(genes)

    def _in_features(self, genes: Fitted) -> Fitted:
        return genes if self.sets is None else self.sets.of(genes)

    def terms(self, name: str, group: str | None) -> list[Term]:
        """Return a comparison in one group. Labels that share no lane or donor meet by their controls."""
        weights = self.weights[name]

        def against(baseline: str | None, without: str | None) -> list[Term]:
            effects = self._effects(baseline, group)
            return [Term(x, Change(effects, label)) for label, x in weights.items() if label != without]

        linked = against(None, None)
        if (baseline := _baseline(weights)) is None or self.engine.screen.moi == "high":
            return linked
        direct = against(baseline, baseline)
        n_direct, n_linked = (
            sum(x.change.layout[1] for x in terms) for terms in (direct, against(None, baseline))
        )
        is_worse = status_of(direct) != OK or n_direct < _MIN_MATCHED * n_linked
        return linked if is_worse and status_of(linked) == OK else direct

    def contrasted(self, factors: Mapping[str, Mapping[Any, float]]) -> Contrasted:
        """Return, for each comparison, the sum of some groups' terms times their ``factors``."""
        terms = {
            name: [term for group, factor in own.items() for term in scaled(self.terms(name, group), factor)]
            for name, own in factors.items()
        }
        n_cells = [sum(self._n_cells(name, group) for group in own) for name, own in factors.items()]
        return Contrasted(self._in_features(self.engine), terms, n_cells)

    def _n_cells(self, name: str, group: str | None) -> int:
        """Count the cells of a comparison's first side."""
        weights = self.weights[name]
        labels = [label for label, x in weights.items() if x > 0] or [*weights]
        if self.groups is None or group is None:
            return self.engine.table["n_cells"][labels].sum()
        return sum(self.groups.n_cells[label, group] for label in labels)

    @cached_property
    def whole(self) -> Effects:
        """The comparisons in all cells together."""
        if self.is_plain:
            return self._in_features(self.engine)
        return self.contrasted({name: {None: 1} for name in self.weights})

    @cached_property
    def by_group(self) -> Mapping[str, Effects]:
        """The comparisons in each group or, with a reference group, their differences from that one's."""
        assert self.groups is not None
        if self.is_plain and self.reference_group is None:
            return {
                name: self._in_features(x) for name, x in (self.groups.effects or self.groups.engines).items()
            }
        less = {} if self.reference_group is None else {self.reference_group: -1}
        return {
            group: self.contrasted({name: {group: 1, **less} for name in self.weights})
            for group in self.groups.names.drop([*less])
        }

    @cached_property
    def layout(self) -> pd.DataFrame:
        """``n_cells``, ``n_matched`` and ``status``, by ``perturbation`` and ``group``."""
        assert self.groups is not None
        if self.is_plain and self.reference_group is None:
            return self.groups.targets()
        index = pd.MultiIndex.from_product([self.index, [*self.by_group]], names=["perturbation", "group"])
        return pd.concat({name: x.table for name, x in self.by_group.items()}).swaplevel().reindex(index)

    def stack(self, tables: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
        """Return the rows of :attr:`layout`, from a table for each group."""
        return pd.concat(tables).swaplevel().reindex(self.layout.index)

    @cached_property
    def differences(self) -> list[Differences]:
        """For each comparison, the test of whether it differs between any of the groups."""
        assert self.groups is not None
        terms = [[self.terms(name, group) for group in self.groups.names] for name in self.weights]
        for effects in {
            x.change.fitted for own in terms for some in own if status_of(some) == OK for x in some
        }:
            _ = effects.genes
        n_features = len(self.whole.names)
        return [*each(partial(differences, n_features=n_features), terms, "Comparing the groups", here=True)]

    def strengths(self) -> np.ndarray:
        """Return one for each row of :attr:`layout`. Own and nearby genes have no part in it."""
        local, targets = self.engine.local_genes, self.engine.screen.targets
        groups = [self.by_group.get(name) for name in self.layout.index.unique("group")]
        own = (local[targets.get_indexer([*x])].indices for x in self.weights.values())
        return np.concatenate([*map(strengths, [groups] * len(self.index), self.index, own)]) / np.log(2)

    def described(self, table: pd.DataFrame, names: pd.Index | pd.Series) -> pd.DataFrame:
        """Add what the comparisons with these names are made with, unless that is the controls."""
        if not self.is_plain:
            sides = {
                name: ", ".join(k for k, x in own.items() if x < 0) for name, own in self.weights.items()
            }
            control = self.engine.design.control[0]
            table = table.assign(
                reference=pd.Categorical([sides[name] or control for name in sides])[
                    self.index.get_indexer(names)
                ]
            )
        if self.reference_group is not None:
            table = table.assign(reference_group=pd.Categorical([self.reference_group]).repeat(len(table)))
        return table


def _baseline(weights: Weights) -> str | None:
    """Return the label that the others can be compared with, if the controls have no weight."""
    return min(weights, key=weights.__getitem__) if abs(sum(weights.values())) < 1e-9 else None
