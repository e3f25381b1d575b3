"""Choosing rows among some comparisons by their features."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import pandas as pd

from scident._effects import Effects
from scident._stats._hypothesis import Hypothesis

# Marks, as some effects' comparisons by their features, the rows to give.
Choice = Callable[[Effects], np.ndarray]


def chosen(listed: np.ndarray | None = None, pairs: tuple[pd.Index, np.ndarray] | None = None) -> Choice:
    """Choose all rows, those of the ``listed`` features, or ``pairs`` of a comparison and a feature."""

    def wanted(effects: Effects) -> np.ndarray:
        marks = np.full(effects.measured.shape, pairs is None)
        if listed is not None:
            marks &= np.isin(effects.columns, listed)
        if pairs is not None:
            place = np.array(
                [effects.table.index.get_indexer(pairs[0]), pd.Index(effects.columns).get_indexer(pairs[1])]
            )
            marks[*place[:, (place >= 0).all(axis=0)]] = True
        return marks & effects.measured

    return wanted


def pair_rows(effects: Effects, names: pd.Series, genes: np.ndarray, hypothesis: Hypothesis) -> pd.DataFrame:
    """Return the estimate and the test of each of some comparisons in one gene, or NaN."""
    row = pd.Index([*effects.rows]).get_indexer(names)
    column = pd.Index(effects.columns).get_indexer(genes)
    known = (row >= 0) & (column >= 0)
    change, variance, score, baseline = values = np.full((4, len(row)), np.nan)
    if known.any():
        tests = effects.genes
        parts = tests.change, tests.variance, tests.score, tests.baseline
        values[:, known] = [x[row[known], column[known]] for x in parts]
    columns = {
        "log2_fold_change": change / np.log(2),
        "standard_error": np.sqrt(variance) / np.log(2),
        "mean_control": baseline,
        "pvalue": hypothesis.pvalues(change, variance, score),
        "surely_small": hypothesis.is_small(change, variance),
    }
    return pd.DataFrame(columns, names.index)
