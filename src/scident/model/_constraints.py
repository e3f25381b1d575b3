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


def describe(constraints: pd.DataFrame) -> pd.Series:
    """Return a sentence for each judged constraint, without its full stop."""
    verdicts = {
        MET: "The {} constraint is met",
        NOT_MET: "The {} constraint is not met",
        CANNOT_TELL: "One cannot tell whether the {} constraint holds",
    }
    sentences = {}
    for row in constraints.itertuples():
        error = "" if np.isnan(row.standard_error) else f", standard error {row.standard_error:.2g}"
        sentences[row.Index] = (
            f"{verdicts[row.status].format(row.Index)} on held-out cells "
            f"({row.value:.3g}{error}; bound {row.bound:g})"
        )
    return pd.Series(sentences, dtype=object)


def violations(constraints: pd.DataFrame, meanings: Mapping[str, str]) -> list[str]:
    """Return a warning for each constraint that is not met, with what that means for the model."""
    unmet = describe(constraints[~constraints["met"]])
    return [f"{sentence}: {meanings[name]}." for name, sentence in unmet.items()]
