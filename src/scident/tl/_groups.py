"""Running an analysis in each group of cells, such as each cell type, and joining the tables."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import pandas as pd
from anndata import AnnData

from scident._effects import Differences, Engine, differences
from scident._keys import FEW_CELLS, NOT_ESTIMABLE
from scident._screen import dense, group_labels, membership


class Groups:
    """The groups of one ``obs`` column.

    Attributes
    ----------
    engines
        One for each group that holds both controls and perturbed cells.
    n_cells
        By ``perturbation`` and ``group``, for all the screen's targets and groups.
    """

    def __init__(self, adata: AnnData, engine: Engine, key: str):
        screen = engine.screen
        self._whole = engine
        self.engines = engine.split(adata, key)
        if not self.engines:
            raise ValueError(
                f"No group of groupby={key!r} holds both controls and perturbed cells, so there is nothing "
                "to compare in any. Name a column such as the cell type or the day."
            )
        labels = group_labels(adata, screen.design, key)[screen.rows].remove_unused_categories()
        self.names = labels.categories
        counts = dense(membership(labels.codes, len(self.names)) @ screen.assignment).T
        index = pd.MultiIndex.from_product([screen.targets, self.names], names=["perturbation", "group"])
        self.n_cells = pd.Series(counts.ravel().astype(int), index)

    def stack(self, tables: dict[str, pd.DataFrame]) -> pd.DataFrame:
        """Return a row for each target and group, from each engine's table of the targets that it holds."""
        return pd.concat(tables).swaplevel().reindex(self.n_cells.index)

    def targets(self) -> pd.DataFrame:
        """Return ``n_cells``, ``n_matched`` and ``status`` for each target and group."""
        table = self.stack({name: engine.table for name, engine in self.engines.items()})
        return table.assign(
            n_cells=self.n_cells,
            n_matched=table["n_matched"].fillna(0).astype(int),
            status=table["status"].mask(
                table["status"].isna(), np.where(self.n_cells > 0, NOT_ESTIMABLE, FEW_CELLS)
            ),
        )

    def differences(self) -> Iterator[Differences]:
        """Compare each target's response between the groups."""
        screen = self._whole.screen
        return differences([self.engines.get(name) for name in self.names], screen.targets, len(screen.genes))
