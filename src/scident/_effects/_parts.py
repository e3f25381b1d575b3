"""Each target's cells in one replicate, or at one time, under the test of the whole screen."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from scipy import sparse

from scident._keys import FEW_CELLS, FEW_REPLICATES, OK
from scident._screen import Unit
from scident._stats._null_model import CountModel

from ._effects import Fitted
from ._groups import Group, groups_of
from ._procedure import Procedure
from ._results import GeneTests

if TYPE_CHECKING:
    from ._engine import Engine


class Part(Fitted):
    """Some of each target's cells, of which those in ``targets`` are tested."""

    shows_means = True

    def __init__(self, whole: Engine, table: pd.DataFrame, tested: np.ndarray, targets: list[Group]):
        self.whole = whole
        self.screen = whole.screen
        self.var = whole.var
        self.names = whole.names
        self.columns = whole.columns
        self.table = table
        self.tested = tested
        self.targets = targets

    @cached_property
    def test(self) -> Procedure:
        """The whole screen's test."""
        return self.whole.test.with_priors(self.targets)

    @property
    def unit(self) -> Unit:
        """Within one replicate, the unit is the guide or the cell."""
        if any(group.replication for group in self.targets):
            return "replicate"
        return "cell" if self.whole.test.guides is None else "guide"

    @cached_property
    def genes(self) -> GeneTests:
        """The tests, with the means at the level of these cells' own strata."""
        tests = self.test.whole(self.targets)
        if isinstance(model := self.test.cells.model, CountModel):
            level = np.array([group.strata for group in self.targets]) @ model.rate / model.mean
            for values in tests.mean, tests.baseline, tests.count_step:
                values *= level
        return tests


def parts(
    engine: Engine, labels: pd.Categorical, are_replicates: bool, wanted: pd.Index | None = None
) -> dict[str, Part]:
    """Divide the targets' cells by these labels, and test all targets or the ``wanted`` ones."""
    screen = engine.settled
    n_targets = len(screen.targets)
    cell, target = screen.assignment.multiply(labels.notna()[:, None]).nonzero()
    pieces, piece = np.unique(labels.codes[cell].astype(int) * n_targets + target, return_inverse=True)
    member = sparse.csr_matrix((np.ones(len(cell)), (piece, cell)), (len(pieces), len(screen.rows)))
    label, target = np.divmod(pieces, n_targets)
    unmixing = sparse.kron(sparse.identity(len(labels.categories)), screen.unmixing, "csr")[pieces][:, pieces]
    table = screen.compare(member, unmixing.diagonal()).set_axis(screen.targets[target])
    replicate = screen.replicate[member.indices[member.indptr[:-1]]]
    replications = dict(zip(engine.rows, (group.replication for group in engine.targets), strict=True))
    if are_replicates:
        # One replicate is tested if the test of them all uses it, or else if it has its own controls.
        is_used = [
            (x := replications.get(name)) and x.own[k] for name, k in zip(table.index, replicate, strict=True)
        ]
        status = np.where(np.array(is_used, bool) | bool(screen.plan.paired), OK, FEW_CELLS)
        is_open = (table["status"] == FEW_REPLICATES) & (
            table.index.isin(engine.rows) | bool(screen.plan.paired)
        )
        table["status"] = table["status"].mask(is_open, status)
    tested = (table["status"] == OK).to_numpy() & table.index.isin(
        screen.targets if wanted is None else wanted
    )
    rows = np.flatnonzero(tested)
    groups = groups_of(screen, member, rows, unmixing, **engine.aimed(target)) if len(rows) else []
    if are_replicates and not screen.plan.paired:
        for k, row in enumerate(rows):
            every = replications[table.index[row]]
            assert every is not None
            own = np.arange(len(every.own)) == replicate[row]
            groups[k] = groups[k]._replace(
                replication=every._replace(own=own, rest=every.rest & (own | (not every.paired)))
            )
    return {
        labels.categories[k]: Part(
            engine,
            table[label == k],
            tested[label == k],
            [groups[j] for j in np.flatnonzero(label[rows] == k)],
        )
        for k in np.unique(label)
    }
