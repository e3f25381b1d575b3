"""Whether a constraint holds on held-out cells."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import pandas as pd

MET, NOT_MET, CANNOT_TELL = "met", "not met", "cannot tell"

_STANDARD_ERRORS = 2


def judge(measured: pd.DataFrame | Mapping) -> pd.DataFrame:
    """Add ``met`` and ``status`` to each constraint's ``bound``, ``value`` and ``standard_error``.

    Few held-out cells give no standard error, and then one cannot tell.
    """
    table = pd.DataFrame(measured)[["bound", "value", "standard_error"]]
    margin = _STANDARD_ERRORS * table["standard_error"]
    above = table["value"] - margin > table["bound"]
    below = table["value"] + margin <= table["bound"]
    return table.assign(met=~above, status=np.select([above, below], [NOT_MET, MET], CANNOT_TELL))


def unmet(constraints: pd.DataFrame) -> pd.Series:
    """Return a sentence, without its full stop, for each judged constraint that is not met."""
    sentences = {
        row.Index: f"The {row.Index} constraint is not met on held-out cells "
        f"({row.value:.3g}, standard error {row.standard_error:.2g}; bound {row.bound:g})"
        for row in constraints[~constraints["met"]].itertuples()
    }
    return pd.Series(sentences, dtype=object)


def violations(constraints: pd.DataFrame, meanings: Mapping[str, str]) -> list[str]:
    """Return a warning for each constraint that is not met, with what that means for the model."""
    return [f"{sentence}: {meanings[name]}." for name, sentence in unmet(constraints).items()]
