"""How far each target of a screen switches each programme."""

from __future__ import annotations

import numpy as np
import pandas as pd
from scipy import stats

from scident._effects import Engine, heterogeneity
from scident._frame import Factors, regress
from scident._stats._fdr import qvalues

from ._groups import Groups


def activity_table(engine: Engine, factors: Factors, *, own: bool) -> pd.DataFrame:
    """Return a row for each target and programme.

    Factors that are the screen's ``own`` hold these numbers. Those of other cells, of combinations of targets
    or of cell states give only the weights.
    """
    tables = (factors.activities, factors.standard_errors) if own else regress(engine, factors)
    targets = engine.table.index
    activity, error = (table.reindex(targets).to_numpy(float).ravel() for table in tables)
    # An error as large as the strongest activity says nothing, as in a programme of a target's own gene.
    activity = np.where(error < 1, activity, np.nan)
    margin = np.repeat(stats.t.ppf(0.975, engine.df), factors.weights.shape[1]) * error
    columns = {
        "activity": activity,
        "standard_error": error,
        "activity_low": activity - margin,
        "activity_high": activity + margin,
    }
    index = pd.MultiIndex.from_product([targets, factors.weights], names=["perturbation", "programme"])
    return pd.DataFrame(columns, index).reset_index()


def activities_by_group(groups: Groups, factors: Factors) -> pd.DataFrame:
    """Return a row for each target, group and programme, with the test of a difference between groups."""
    keys = ["perturbation", "programme"]
    tables = {
        name: activity_table(engine, factors, own=False).set_index(keys)
        for name, engine in groups.engines.items()
    }
    targets = groups.n_cells.index.unique("perturbation")
    levels = [groups.names, targets, factors.weights.columns]
    table = pd.concat(tables).reindex(pd.MultiIndex.from_product(levels, names=["group", *keys]))
    activity = table["activity"].to_numpy().reshape(len(groups.names), -1)
    # The interval allows for few replicates, where the standard error does not.
    margin = (table["activity_high"] - table["activity"]).to_numpy().reshape(activity.shape)
    pvalues = heterogeneity(activity, np.square(margin / stats.norm.ppf(0.975)))
    table["pvalue_differs"] = np.tile(pvalues, len(groups.names))
    table["qvalue_differs"] = np.tile(qvalues(pvalues), len(groups.names))
    order = pd.MultiIndex.from_product([levels[1], levels[0], levels[2]], names=[keys[0], "group", keys[1]])
    return table.swaplevel("group", "perturbation").reindex(order).reset_index()
