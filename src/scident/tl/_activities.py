"""How far each target of a screen switches each programme."""

from __future__ import annotations

import numpy as np
import pandas as pd
from scipy import special

from scident._effects import Engine
from scident._frame._changes import Changes
from scident._frame._factors import Factors
from scident._frame._sparse import Factorisation
from scident._screen import CellTable

# A target switches a programme if its activity is this many standard errors from zero.
MIN_ERRORS = 3
_TARGETS_AT_ONCE = 500


def activity_table(engine: Engine, factors: Factors, *, own: bool) -> pd.DataFrame:
    """Return a row for each target and programme.

    Factors that are the screen's ``own`` hold these numbers. Those of other cells, of combinations of targets
    or of cell states give only the weights.
    """
    tables = (factors.activities, factors.standard_errors) if own else _regressed(engine, factors.weights)
    targets = engine.table.index
    activity, error = (table.reindex(targets).to_numpy(float).ravel() for table in tables)
    margin = special.ndtri(0.975) * error
    columns = {
        "activity": activity,
        "standard_error": error,
        "activity_low": activity - margin,
        "activity_high": activity + margin,
    }
    index = pd.MultiIndex.from_product([targets, factors.weights], names=["perturbation", "programme"])
    return pd.DataFrame(columns, index).reset_index()


def _regressed(engine: Engine, weights: pd.DataFrame) -> list[pd.DataFrame]:
    """Return the tested targets' activities and standard errors, given the weights."""
    targets = engine.table.index[engine.tested]
    if not len(targets) or weights.empty:
        return [pd.DataFrame(np.nan, targets, weights.columns)] * 2
    columns, table = Changes.of(engine)
    genes = engine.screen.var.index[columns].astype(str)
    given = weights.reindex(genes, fill_value=0.0).to_numpy() * np.log(2)
    estimates = _estimates(Factorisation(table, np.ones((len(targets), given.shape[1]))), table, given)
    # The targets that respond show how far genes stray from the programmes, which widens the errors.
    scores = np.abs(estimates[0]) / estimates[1]
    evidence = pd.Series(scores.max(axis=1))
    used = ((evidence > MIN_ERRORS) & (evidence.rank(ascending=False) <= _TARGETS_AT_ONCE)).to_numpy()
    if used.any():
        start = np.where(scores > MIN_ERRORS, estimates[0], 0)[used]
        estimates = _estimates(Factorisation(table.rows(used), start, fixed=True).run(), table, given)
    return [pd.DataFrame(values, targets, weights.columns) for values in estimates]


def _estimates(fit: Factorisation, table: Changes, weights: np.ndarray) -> np.ndarray:
    fit.weights.mean = weights
    positions = np.arange(len(table.change) - 1)
    parts = CellTable.blocks(positions, _TARGETS_AT_ONCE)
    return np.concatenate([fit.estimate(table.rows(np.isin(positions, part))) for part in parts], axis=1)
