"""How far each target of a screen switches each programme."""

from __future__ import annotations

import numpy as np
import pandas as pd
from scipy import stats

from scident._effects import Engine
from scident._frame import Factors, regress


def activity_table(engine: Engine, factors: Factors, *, own: bool) -> pd.DataFrame:
    """Return a row for each target and programme.

    Factors that are the screen's ``own`` hold these numbers. Those of other cells, of combinations of targets
    or of cell states give only the weights.
    """
    tables = (factors.activities, factors.standard_errors) if own else regress(engine, factors.weights)
    targets = engine.table.index
    activity, error = (table.reindex(targets).to_numpy(float).ravel() for table in tables)
    screen = engine.screen
    df = np.full(len(targets), np.inf)
    if screen.replicates is not None:
        df = np.maximum(screen.replicates.samples(screen.assignment.T.tocsr(), screen.reference).df, 1)
    margin = np.repeat(stats.t.ppf(0.975, df), factors.weights.shape[1]) * error
    columns = {
        "activity": activity,
        "standard_error": error,
        "activity_low": activity - margin,
        "activity_high": activity + margin,
    }
    index = pd.MultiIndex.from_product([targets, factors.weights], names=["perturbation", "programme"])
    return pd.DataFrame(columns, index).reset_index()
