"""How much of a target's effect is a change in the mix of cells, and how much a change within them."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from scident._screen import CellTable

if TYPE_CHECKING:
    from ._engine import Engine

# A gene counts toward a shift from this many standard errors.
_CLEAR = 3
# A mix of states mimics a shift if it reproduces this share of it, in so many genes at the least.
_MIMICKED = 0.7
_MIN_GENES = 5
_TARGETS_AT_ONCE = 1000


def split_effects(engine: Engine, targets: np.ndarray) -> pd.DataFrame:
    r"""Return ``mix_share``, and whether the split is ``doubtful``, for the marked targets, which are tested.

    With :math:`m_g` the change that the mix of kinds would cause alone, :math:`w_g` the change within kinds
    and :math:`v_g` its variance, the share is :math:`M / (M + W)`, where :math:`M = \sum_g m_g^2 / v_g` and
    :math:`W = \sum_g (w_g^2 / v_g - 1)` over the genes that clearly changed.
    """
    kinds = engine.kinds
    table = pd.DataFrame({"mix_share": np.nan, "doubtful": False}, engine.table.index)
    for some in CellTable.blocks(np.flatnonzero(targets), _TARGETS_AT_ONCE):
        rows = np.cumsum(engine.tested)[some] - 1
        error = np.sqrt(np.maximum(engine.genes.variance[rows], 1e-12))
        clear = np.abs(engine.genes.score[rows]) > _CLEAR
        within = engine.genes.change[rows] / error * clear
        of_within = np.maximum(np.square(within) - 1, 0).sum(axis=1)
        of_mix = np.zeros(len(some))
        if (mixed := kinds.mixed[some]).any():
            of_mix[mixed] = np.square(kinds.due_to_kinds(some[mixed], engine.columns) / error[mixed]).sum(
                axis=1
            )
        missed = np.square(within - kinds.due_to_states(some, engine.columns) / error * clear).sum(axis=1)
        mimicked = missed < (1 - _MIMICKED) * np.square(within).sum(axis=1)
        doubtful = mimicked & (clear.sum(axis=1) >= _MIN_GENES) & ~engine.within_kinds[some]
        table.iloc[some, 0] = of_mix / np.maximum(of_mix + of_within, 1e-30)
        table.iloc[some, 1] = doubtful | (mixed & ~engine.within_kinds[some])
    return table
