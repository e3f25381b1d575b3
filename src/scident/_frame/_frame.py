"""The frame: salient axes that are fixed before training."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from scident._arguments import require_whole
from scident._files import new_file
from scident._keys import axis_names
from scident._screen import Design, FittedDesign, Layout, expression
from scident._selection import Cells, cell_positions

from ._factors import Factors
from ._tables import rows_of, table_of

_FORMAT = "scident frame"
_FORMAT_VERSION = 2
# Two axes count as tied when sampling alone is expected to turn them by this many radians, or more.
_TIED_ANGLE = 0.1
MAX_AXES = 50


@dataclass(frozen=True, eq=False, repr=False)
class Frame:
    """Each perturbation's mean shift from controls, on axes that are gene programmes.

    Distances are in units of the noise between cells. A frame depends on the cells and on no seed. Pass it
    as ``salient_prior`` to give another fit, of the same or another screen, the same axes.

    Attributes
    ----------
    means
        Labels by axes. A label with no detectable shift has zeros.
    n_cells
        How many cells of each label had controls in their batch, and were used.
    weights, origin
        The linear map ``log1p(count / size) @ weights - origin``, with genes by axes.
    median_size
        The size factor that counts as 1 in that map.
    truncated
        Whether there were more axes than ``max_axes``.
    moments
        For continuous values, the features' means and standard deviations. The map then takes values over the
        second, with the first for a missing one.
    size_weights
        How a cell's size factor is measured, as in the model's design.
    programmes
        The ``weights`` and ``probabilities`` of each axis's genes, and the labels' ``activities`` with their
        ``standard_errors``. It is ``None`` with no axis, for continuous values, and in a frame of format 1.
    units
        With programmes, how far along each axis an activity of 1 is.
    within_kinds
        Whether the groups held the cell types in such different shares that each type was compared by itself.

    Examples
    --------
    >>> import scident
    >>> Frame.fit(scident.datasets.demo_screen(), perturbation_key="perturbation", control="control")
    Frame with 4 axes for 8 perturbations, on 300 genes
    """

    means: pd.DataFrame
    n_cells: pd.Series
    weights: pd.DataFrame
    origin: pd.Series
    median_size: float
    truncated: bool
    moments: list[list[float]] | None = None
    size_weights: dict[str, list[float]] | None = None
    programmes: Factors | None = None
    units: pd.Series | None = None
    within_kinds: bool = False

    @classmethod
    def fit(
        cls,
        adata: AnnData,
        design: Design | None = None,
        *,
        indices: Cells = None,
        max_axes: int = MAX_AXES,
        use_labels: bool = True,
        **keywords: Any,
    ) -> Frame:
        """Fit a frame to the chosen cells, with at most ``max_axes`` axes.

        Pass a :class:`scident.Design`, or its keywords. Cells are compared with the controls of their own
        stratum, free of the continuous covariates. Without ``use_labels``, only control or perturbed is read,
        and the frame's rows are states that are found among the perturbed cells.
        """
        from ._fitting import fit_frame

        require_whole(1, max_axes=max_axes)
        return fit_frame(adata, Design.of(design, keywords), indices, max_axes, use_labels=use_labels)

    @property
    def n_axes(self) -> int:
        """The number of axes, which is 0 if no perturbation shifts mean expression."""
        return self.means.shape[1]

    @property
    def axes(self) -> pd.DataFrame:
        """Each axis's ``strength``, the mean squared shift of a perturbed cell, and whether it is ``tied``.

        A tied axis is about as strong as a neighbour. It does not depend on the seed, but a frame from other
        cells may mix the two. Programmes are told apart by their genes, and are never tied.
        """
        evidence = self.n_cells.to_numpy(float) @ self.means.to_numpy() ** 2
        close = np.sqrt(evidence[:-1] + evidence[1:]) > _TIED_ANGLE * np.abs(np.diff(evidence))
        close &= self.programmes is None
        tied = (np.r_[close, False] | np.r_[False, close])[: self.n_axes]
        return pd.DataFrame({"strength": evidence / self.n_cells.sum(), "tied": tied}, self.means.columns)

    def log2_weights(self) -> pd.DataFrame:
        """Return genes by axes: the log2 fold change for a step of one along each programme."""
        if self.programmes is None:
            raise ValueError("This frame has no programmes. Fit one to counts, with this release.")
        return self.programmes.weights / self.units

    def transform(
        self,
        adata: AnnData,
        *,
        layer: str | None = None,
        size_factor_key: str | None = None,
        allow_fractional_counts: bool = False,
    ) -> np.ndarray:
        """Map cells to the axes linearly. Genes are matched by name, and no batch effect is removed.

        Name a ``size_factor_key`` if the frame was fitted with one.
        """
        design = FittedDesign(
            perturbation_key="",
            control=[],
            layer=layer,
            size_factor_key=size_factor_key,
            allow_fractional_counts=allow_fractional_counts,
            continuous=self.moments is not None,
            genes=self.weights.index.tolist(),
            median_size=self.median_size,
            moments=self.moments,
            size_weights=self.size_weights,
        )
        rows = cell_positions(adata.obs_names, None)
        cells = design.read(adata, rows, labelled=False)
        weights, origin = self.weights.to_numpy(), self.origin.to_numpy()
        return np.vstack([expression(cells, part) @ weights - origin for part in cells.blocks(rows)])

    def to_dict(self) -> dict[str, Any]:
        """Return the frame as plain data."""
        return {
            "format": _FORMAT,
            "format_version": _FORMAT_VERSION,
            "median_size": self.median_size,
            "truncated": self.truncated,
            "moments": self.moments,
            "size_weights": self.size_weights,
            "origin": self.origin.tolist(),
            "n_cells": self.n_cells.to_dict(),
            "means": rows_of(self.means),
            "weights": rows_of(self.weights),
            "programmes": None if self.programmes is None else self.programmes.to_dict(),
            "units": None if self.units is None else self.units.tolist(),
            "within_kinds": self.within_kinds,
        }

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Frame:
        """Undo :meth:`to_dict`."""
        if data["format"] != _FORMAT:
            raise ValueError(f"its format is {data['format']!r}")
        if data["format_version"] > _FORMAT_VERSION:
            raise ValueError(f"it has format {data['format_version']}, which needs a newer scident")
        names = axis_names(len(data["origin"]))
        means = table_of(data["means"], names)
        programmes = data["programmes"] if data["format_version"] > 1 else None
        return cls(
            means=means,
            n_cells=pd.Series(data["n_cells"], dtype=int)[means.index],
            weights=table_of(data["weights"], names),
            origin=pd.Series(data["origin"], names, float),
            median_size=float(data["median_size"]),
            truncated=bool(data["truncated"]),
            moments=data["moments"],
            size_weights=data["size_weights"] if data["format_version"] > 1 else None,
            programmes=None if programmes is None else Factors.from_dict(programmes, names),
            units=None if programmes is None else pd.Series(data["units"], names, float),
            within_kinds=data["format_version"] > 1 and bool(data["within_kinds"]),
        )

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the frame as JSON. If that fails, whatever was there stays whole."""
        with new_file(path, overwrite) as file:
            file.write_text(json.dumps(self.to_dict()), encoding="utf-8")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Frame:
        """Read a frame that :meth:`save` wrote. No code is run, so it is safe to take one from anyone."""
        content = Path(path).expanduser().read_bytes()
        try:
            return cls.from_dict(json.loads(content))
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"{path} is not a frame that this release can read: {error}.") from error

    def __repr__(self) -> str:
        return (
            f"Frame with {self.n_axes} axes for {len(self.means)} perturbations, on {len(self.weights)} genes"
        )


def by_label(adata: AnnData, design: Design, indices: Cells) -> Layout:
    """Return the layout that a model has of these cells, in which every label is compared as a whole."""
    return Layout(adata, design.by_label(), indices)
