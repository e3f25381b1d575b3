"""What activities owe to the weights having been fitted to the same cells."""

from __future__ import annotations

from dataclasses import dataclass, replace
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
    labels
        By programmes: what that noise adds to the regression of each fitted label and, last, of the controls.
    cells
        The smallest fingerprints of the labels' cells, and of the controls, in hexadecimal. They tell what
        share of any cells was in the fit.
    """

    labels: pd.DataFrame
    cells: list[str]

    @classmethod
    def in_screen(cls, screen: Screen, genes: pd.Index, labels: pd.DataFrame) -> Overfit:
        """Return that of a fit to these genes of a screen."""
        found = (_fingerprints(screen, genes, side) for side in _sides(screen, labels.index)[1])
        return cls(labels, [np.sort(x)[:_FINGERPRINTS].astype(_FINGERPRINT).tobytes().hex() for x in found])

    def of(self, screen: Screen, genes: pd.Index) -> np.ndarray:
        """Return a screen's targets by programmes. Without all of the fitted ``genes``, no cell is known."""
        shares = []
        for side, smallest in zip(_sides(screen, self.labels.index)[1], self.cells, strict=True):
            fitted = np.frombuffer(bytes.fromhex(smallest), _FINGERPRINT)
            found = _fingerprints(screen, genes, side)
            is_fitted = np.isin(found[found <= fitted.max(initial=0)], fitted)
            shares.append(is_fitted.sum() / max(len(is_fitted), 1))
        return self.at_shares(screen, *shares)

    def at_shares(self, screen: Screen, of_labels: float, of_controls: float) -> np.ndarray:
        """Return the same, given the shares of the labels' cells and of the controls that were in the fit."""
        row, (in_labels, in_controls) = _sides(screen, self.labels.index)
        share = of_labels * in_labels + of_controls * in_controls
        return screen.shifts(share[:, None] * self.labels.to_numpy()[row])

    def take(self, programmes: np.ndarray) -> Overfit:
        """Keep the programmes at these positions."""
        return Overfit(take_axes(self.labels, programmes), self.cells)

    def to_dict(self) -> dict[str, Any]:
        """Return it as plain data."""
        return {"labels": rows_of(self.labels), "cells": self.cells}

    @classmethod
    def from_dict(cls, data: dict[str, Any], names: list[str]) -> Overfit:
        """Undo :meth:`to_dict`."""
        return cls(table_of(data["labels"], names), data["cells"])


def _sides(screen: Screen, labels: pd.Index) -> tuple[np.ndarray, list[np.ndarray]]:
    """Return each cell's position among the labels, or -1, and mark the labels' cells and the controls."""
    row = screen.labels[screen.rows].set_categories(labels[:-1]).codes
    return row, [row >= 0, screen.control & screen.reference]


def _fingerprints(screen: Screen, genes: pd.Index, cells: np.ndarray) -> np.ndarray:
    """Hash some cells' counts of these genes, whatever other genes the screen has."""
    names = screen.var.index.astype(str)
    columns = pd.Series(np.arange(len(names)), names)[~names.duplicated()].reindex(genes)
    if columns.hasnans or not cells.any():
        return np.zeros(0, _FINGERPRINT)
    table = screen.cells(columns.to_numpy())
    return replace(table, size=np.ones_like(table.size)).fingerprints(screen.rows[cells])
