"""Running an analysis in each group of cells, such as each cell type, and joining the tables."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import fields, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import pandas as pd
from anndata import AnnData

from scident._effects import Engine, Fitted, parts
from scident._keys import FEW_CELLS, NOT_ESTIMABLE
from scident._screen import dense, membership
from scident._stats._fdr import qvalues

Result = TypeVar("Result")


class Groups:
    """The groups of one ``obs`` column. In replicates, the tests can be limited to the ``wanted`` targets.

    Attributes
    ----------
    n_cells
        By ``perturbation`` and ``group``, for all the screen's targets and groups.
    are_replicates
        Whether each group is one donor, animal or well.
    """

    def __init__(self, adata: AnnData, engine: Engine, key: str, wanted: pd.Index | None = None):
        screen = engine.screen
        self._adata = adata
        self._whole = engine
        self._wanted = wanted
        self.key = key
        labels = screen.groups(adata, key)
        self.are_replicates = screen.are_replicates(labels)
        self._share_controls = self.are_replicates or key == screen.design.time_key not in screen.factors
        self._labels = labels
        counts = dense(membership(labels.codes, len(labels.categories)) @ screen.assignment)
        kept = counts.any(axis=1) | (not self._share_controls)
        self.names = labels.categories[kept]
        index = pd.MultiIndex.from_product([screen.targets, self.names], names=["perturbation", "group"])
        self.n_cells = pd.Series(counts[kept].T.ravel().astype(int), index)

    @property
    def have_controls(self) -> bool:
        """Whether any group holds both controls and perturbed cells."""
        return bool(self._whole.split(self._adata, self.key))

    @property
    def engines(self) -> dict[str, Engine]:
        """One for each group that holds both controls and perturbed cells, of which there must be one."""
        if not self.have_controls:
            raise ValueError(
                f"No group of groupby={self.key!r} holds both controls and perturbed cells, so there is "
                "nothing to compare in any. Name a column such as the cell type or the day."
            )
        return self._whole.split(self._adata, self.key)

    @cached_property
    def effects(self) -> Mapping[str, Fitted]:
        """Each group's tests. Replicates, and times with one baseline, are parts of the whole screen's."""
        if self._share_controls:
            return parts(self._whole, self._labels, self.are_replicates, self._wanted)
        return self._whole.split(self._adata, self.key)

    def stack(self, tables: Mapping[Any, pd.DataFrame]) -> pd.DataFrame:
        """Return a row for each target and group, from each group's table of the targets that it holds."""
        return pd.concat(tables).swaplevel().reindex(self.n_cells.index)

    def targets(self) -> pd.DataFrame:
        """Return ``n_cells``, ``n_matched`` and ``status`` for each target and group."""
        table = self.stack({name: x.table for name, x in (self.effects or self.engines).items()})
        return table.assign(
            n_cells=self.n_cells,
            n_matched=table["n_matched"].fillna(0).astype(int),
            status=table["status"].mask(
                table["status"].isna(), np.where(self.n_cells > 0, NOT_ESTIMABLE, FEW_CELLS)
            ),
        )

    def each(self, analyse: Callable[[Engine, float], Result], fdr: float) -> Result:
        """Join what ``analyse(engine, fdr)`` gives in each group: a table, or a dataclass with tables.

        Each group is one more chance of a false call. So if only some of them show anything in a table, the
        FDR is lowered to their share, and the q-values are raised as much (Benjamini and Bogomolov 2014).
        """
        found = {name: analyse(engine, fdr) for name, engine in self.engines.items()}
        # A table of only what was found has no q-value in a group that showed nothing.
        best = pd.DataFrame([_least_qvalues(x) for x in found.values()]).dropna(axis=1, how="all").fillna(1)
        share = max(min(((qvalues(x) <= fdr).sum() for _, x in best.items()), default=0), 1) / len(found)
        if share < 1:
            found = {name: analyse(engine, fdr * share) for name, engine in self.engines.items()}
        first: Any = next(iter(found.values()))
        if isinstance(first, pd.DataFrame):
            return _joined(found, share)
        joined = {}
        for field in fields(first):
            tables = {
                name: x
                for name, own in found.items()
                if isinstance(x := getattr(own, field.name), pd.DataFrame)
            }
            if tables:
                joined[field.name] = _joined(tables, share)
        return replace(first, **joined)


def _least_qvalues(result: Any) -> dict[str, float]:
    tables = {"": result} if isinstance(result, pd.DataFrame) else vars(result)
    columns = {name: x.filter(like="qvalue") for name, x in tables.items() if isinstance(x, pd.DataFrame)}
    return {name: x.astype(float).min().min() for name, x in columns.items()}


def _joined(tables: Mapping[str, Any], share: float) -> Any:
    """Put ``group`` after ``perturbation``, as a column or in the index, and sort the rows by target."""
    is_indexed = any(next(iter(tables.values())).index.names)
    table = pd.concat({name: x for name, x in tables.items() if len(x)} or tables, names=["group"])
    if is_indexed:
        table = table.swaplevel(0, 1)
    else:
        table = table.reset_index("group")
        table.insert(1, "group", table.pop("group"))
    adjusted = table.filter(like="qvalue")
    table[adjusted.columns] = (adjusted / share).clip(upper=1)
    order = pd.factorize(table.index.get_level_values(0) if is_indexed else table["perturbation"])[0]
    table = table.iloc[np.argsort(order, kind="stable")]
    return table if is_indexed else table.reset_index(drop=True)
