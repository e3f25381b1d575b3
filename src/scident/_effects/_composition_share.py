"""How much of a target's effect is a change in the shares of the cell types."""

from __future__ import annotations

import numpy as np

from ._engine import Engine

# A gene counts toward a shift from this many standard errors.
_CLEAR = 3


def composition_share(engine: Engine, target: str) -> float:
    r"""Return :math:`M / (M + W)`, for a target that was tested both in total and within types.

    With :math:`w_g` a gene's change within types, :math:`m_g` what the total change adds to that and
    :math:`v_g` the variance, :math:`M = \sum_g m_g^2 / v_g` and :math:`W = \sum_g (w_g^2 / v_g - 1)`,
    over the genes that clearly changed.
    """
    assert engine.within is not None
    within, total = (x.genes.rows(x.rows[target]) for x in (engine.within, engine))
    of_types = (np.square(total.change - within.change) / within.variance)[np.abs(total.score) > _CLEAR].sum()
    clear = np.abs(within.score) > _CLEAR
    of_within = np.maximum(np.square(within.change) / within.variance - 1, 0)[clear].sum()
    return float(of_types / max(of_types + of_within, 1e-30))
