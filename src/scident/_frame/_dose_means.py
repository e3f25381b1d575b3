"""A frame's means, moved onto each drug's dose curve."""

from __future__ import annotations

import numpy as np
import pandas as pd
from scipy import stats

from scident._stats._hill import hill, hill_curves

from ._frame import Frame

# Means that refute a Hill curve at this level, as those of a rise and a fall do, are kept.
_LEVEL = 1e-3
# The curves are those of rates, which are positive, so the means are fitted as this much above zero.
_OFFSET = 1e4
_CONTROL_WEIGHT = 1e4


def means_on_curves(frame: Frame, doses: pd.DataFrame) -> pd.DataFrame:
    """Return the means, with each drug's on a Hill curve from zero, on every axis that it moves.

    ``doses`` is from :meth:`Design.doses`. A dose of which the frame knows nothing gets the curve's value.
    """
    estimates = frame.means
    errors = (0 * estimates).add(frame.n_cells**-0.5, axis=0)
    if frame.programmes is not None:
        estimates = frame.programmes.activities * frame.units
        errors = frame.programmes.standard_errors * frame.units
    means = frame.means.to_dict("index")
    for _, rows in doses.groupby("drug"):
        known = rows[rows.index.isin(estimates.index)]
        if len(known) < 2:
            continue
        found = frame.means.reindex(rows.index, fill_value=0.0)
        for axis in found.columns[found.any()]:
            curve = _curve(
                known["dose"], estimates[axis][known.index], errors[axis][known.index], rows["dose"]
            )
            found[axis] = found[axis] if curve is None else curve
        means |= found.to_dict("index")
    return pd.DataFrame(list(means.values()), list(means), frame.means.columns, float)


def _curve(doses: pd.Series, means: pd.Series, errors: pd.Series, wanted: pd.Series) -> np.ndarray | None:
    """Return the curve at the wanted doses, or ``None`` if the means refute it."""
    weights = np.maximum(errors.to_numpy(), 1e-3) ** -2
    precision = np.diag(np.r_[_CONTROL_WEIGHT * weights.sum(), weights])
    fit = hill_curves(np.r_[0, doses], _OFFSET + np.r_[0, means][None], precision[None], np.zeros(1))
    squares = weights @ (_OFFSET + means.to_numpy() - fit.fitted[0, 1:]) ** 2
    if stats.chi2.sf(squares, max(len(doses) - 3, 1)) < _LEVEL:
        return None
    return (fit.top - fit.bottom) * hill(wanted.to_numpy(), np.log(fit.ec50), fit.slope)
