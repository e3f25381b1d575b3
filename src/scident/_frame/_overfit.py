"""What activities owe to the weights having been fitted to the same cells."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from scident._effects import Engine
from scident._screen import Screen

from ._sparse import Factorisation
from ._tables import rounded, rows_of, table_of, take_axes

_FINGERPRINTS = 500
_FINGERPRINT = np.dtype("<u8")
_TABLES = "activities", "spreads", "shared", "centres"

# From a tested target's position to a table of genes by programmes.
Covariances = Callable[[int], np.ndarray]


@dataclass(frozen=True, eq=False)
class Overfit:
    """The weights hold some of the noise of the cells that they were fitted to, which is no activity.

    All targets share the controls' noise, so with few controls even an idle target would seem active.
    By Stein's lemma, a weight's covariance with a row's noise is its posterior covariance times the row's
    activities less the gene's centre.

    Attributes
    ----------
    activities
        By programmes: those of each fitted label and, last, of the controls.
    spreads, shared
        Genes by programmes, in natural logs: the posterior standard deviation that a weight has alone, and
        the one that a gene's weights share.
    centres
        Genes by programmes: the mean activity of the rows, weighted by their precision in that gene.
    cells
        The smallest fingerprints of the labels' cells, and of the controls, in hexadecimal. They tell what
        share of any cells was in the fit.
    """

    activities: pd.DataFrame
    spreads: pd.DataFrame
    shared: pd.DataFrame
    centres: pd.DataFrame
    cells: list[str]

    @classmethod
    def in_screen(cls, screen: Screen, fit: Factorisation, genes: pd.Index, labels: pd.Index) -> Overfit:
        """Return that of a fit to these genes and labels of a screen."""
        labels = pd.Index([*labels, screen.design.control[0]])
        found = (_fingerprints(screen, genes, side) for side in _sides(screen, labels)[1])
        alone, shared = fit.errors
        return cls(
            activities=rounded(np.pad(fit.activities.mean, ((0, 1), (0, 0))), labels),
            spreads=rounded(alone, genes),
            shared=rounded(shared, genes),
            centres=rounded(fit.centre, genes),
            cells=[np.sort(x)[:_FINGERPRINTS].astype(_FINGERPRINT).tobytes().hex() for x in found],
        )

    def shares(self, screen: Screen) -> list[float]:
        """Return the shares of a screen's cells of the labels, and of its controls, that were in the fit.

        Without all of the fitted genes, no cell is known.
        """
        shares = []
        for side, smallest in zip(_sides(screen, self.activities.index)[1], self.cells, strict=True):
            fitted = np.frombuffer(bytes.fromhex(smallest), _FINGERPRINT)
            found = _fingerprints(screen, self.spreads.index, side)
            is_fitted = np.isin(found[found <= fitted.max(initial=0)], fitted)
            shares.append(is_fitted.sum() / max(len(is_fitted), 1))
        return shares

    def covariances(self, engine: Engine, genes: pd.Index, shares: Sequence[float]) -> Covariances:
        """Return the covariance of these genes' weights with the noise of each tested target's changes."""
        row, sides = _sides(engine.settled, self.activities.index)
        share = np.dot(shares, sides)[:, None]
        shifts = engine.settled.shifts(np.c_[share * self.activities.to_numpy()[row], share])[engine.tested]
        tables = self.spreads, self.shared, self.centres
        spreads, shared, centres = (x.reindex(genes, fill_value=0.0).to_numpy() for x in tables)

        def of_target(target: int) -> np.ndarray:
            apart = shifts[target, :-1] - shifts[target, -1] * centres
            return spreads**2 * apart + shared * (shared * apart).sum(axis=1, keepdims=True)

        return of_target

    def take(self, programmes: np.ndarray) -> Overfit:
        """Keep the programmes at these positions."""
        return replace(self, **{name: take_axes(getattr(self, name), programmes) for name in _TABLES})

    def to_dict(self) -> dict[str, Any]:
        """Return it as plain data."""
        return {name: rows_of(getattr(self, name)) for name in _TABLES} | {"cells": self.cells}

    @classmethod
    def from_dict(cls, data: dict[str, Any], names: list[str]) -> Overfit:
        """Undo :meth:`to_dict`."""
        return cls(**{name: table_of(data[name], names) for name in _TABLES}, cells=data["cells"])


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
