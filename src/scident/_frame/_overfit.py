"""What activities owe to the weights having been fitted to the same cells."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from scident._screen import Screen

from ._tables import rows_of, table_of, take_axes

_FINGERPRINTS = 500
_FINGERPRINT = np.dtype("<u8")


@dataclass(frozen=True, eq=False)
class Overfit:
    """The weights hold some of the noise of the cells that they were fitted to, which is no activity.

    All targets share the controls' noise, so with few controls even an idle target would seem active.

    Attributes
    ----------
    labels, controls
        By programmes: what that noise adds to the regression of each fitted label, and in one row, to that of
        the controls.
    cells
        The smallest fingerprints of those controls, in hexadecimal. They tell whether a screen has them.
    """

    labels: pd.DataFrame
    controls: pd.DataFrame
    cells: str

    @classmethod
    def in_screen(cls, screen: Screen, labels: pd.DataFrame, controls: pd.DataFrame) -> Overfit:
        """Return that of a fit to this screen."""
        smallest = np.sort(screen.fingerprints[screen.reference])[:_FINGERPRINTS]
        return cls(labels, controls, smallest.astype(_FINGERPRINT).tobytes().hex())

    def of(self, screen: Screen, targets: pd.Index) -> np.ndarray:
        """Return it for a screen's targets, by the share of its reference that the weights were fitted to."""
        fitted = np.frombuffer(bytes.fromhex(self.cells), _FINGERPRINT)
        found = screen.fingerprints[screen.reference]
        is_fitted = np.isin(found[found <= fitted.max()], fitted)
        share = is_fitted.sum() / max(len(is_fitted), 1)
        return share * (self.labels.reindex(targets, fill_value=0.0).to_numpy() - self.controls.to_numpy())

    def take(self, programmes: np.ndarray) -> Overfit:
        """Keep the programmes at these positions."""
        return Overfit(take_axes(self.labels, programmes), take_axes(self.controls, programmes), self.cells)

    def to_dict(self) -> dict[str, Any]:
        """Return it as plain data."""
        return {"labels": rows_of(self.labels), "controls": rows_of(self.controls), "cells": self.cells}

    @classmethod
    def from_dict(cls, data: dict[str, Any], names: list[str]) -> Overfit:
        """Undo :meth:`to_dict`."""
        return cls(table_of(data["labels"], names), table_of(data["controls"], names), data["cells"])
