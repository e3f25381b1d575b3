"""Which targets' cells became rarer."""

from __future__ import annotations

from collections.abc import Hashable

import pandas as pd
from matplotlib.axes import Axes

from scident._keys import DEPLETED, ENRICHED, NO_CHANGE
from scident._labels import Labels

from ._effects import forest
from ._marks import estimates
from ._style import BLUE, GREY, RED, short
from ._tables import flat, named


def fitness(
    table: pd.DataFrame,
    perturbations: Labels | None = None,
    *,
    against: Hashable | None = None,
    max_rows: int = 30,
    ax: Axes | None = None,
) -> Axes:
    """Draw how much rarer or more common each target's cells became, with a 95% interval.

    Parameters
    ----------
    table
        What :func:`scident.tl.fitness` returned.
    against
        The start, if the table has several. By default, that of its first row.
    perturbations, max_rows, ax
        As in :func:`hits`.
    """
    table = flat(table, "tl.fitness", "perturbation", "against", "status")
    start = (
        table["against"].iloc[0] if against is None else named("against", against, table["against"], "it")[0]
    )
    table = estimates(table[table["against"] == start], "log2_fold_change")
    marks = {DEPLETED: (BLUE, "o"), ENRICHED: (RED, "s"), NO_CHANGE: (GREY, "x")}
    label = f"log2 fold change in cells, from {short(start, 20)}"
    return forest(ax, table, perturbations, max_rows, marks, "targets", label, "target", title="Fitness")
