"""Choosing the salient prior, and putting it into the module."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import torch
from anndata import AnnData

from scident._arguments import listing, require_choice
from scident._frame import Frame, Summary, by_label, map_to_means, means_on_curves
from scident._labels import label_text, match_labels
from scident._screen import CellTable, FittedDesign
from scident.module import ContrastiveModule

from ._carrying import carry

logger = logging.getLogger(__name__)

Table: TypeAlias = pd.DataFrame | pd.Series | Mapping[str, Sequence[float]]
# The priors that take a frame of the training cells.
FITTED = ("fixed", "mixture")


class SalientPrior:
    """The user's choice, as arrays of labels by axes. A NaN mean is learned.

    Attributes
    ----------
    kind
        ``"fixed"``, ``"mixture"``, ``"learned"``, ``"standard"`` or ``"supplied"``.
    """

    def __init__(self, prior: str | Frame | Table, variance: Table | None, design: FittedDesign, n_axes: int):
        self._design = design
        self._variances = None
        if isinstance(prior, str):
            require_choice("salient_prior", prior, (*FITTED, "learned", "standard"))
            if variance is not None:
                raise ValueError("salient_prior_variance goes with a table or a frame in salient_prior.")
            if prior == "mixture":
                design.require_counts("salient_prior='mixture'")
            self.kind = prior
            self.means = np.zeros((len(design.labels), n_axes))
            if prior == "learned":
                self.means[~pd.Index(design.labels).isin(design.control)] = np.nan
            return
        self.kind = "supplied"
        self.means = _supplied_means(prior, design, n_axes)
        if variance is not None:
            self._variances = _supplied_variances(variance, design, n_axes)

    def arguments(self) -> dict[str, Any]:
        """Return plain data that make the same choice."""
        return {
            "salient_prior": _by_label(self.means, self._design) if self.kind == "supplied" else self.kind,
            "salient_prior_variance": None
            if self._variances is None
            else _by_label(self._variances, self._design),
        }

    def install(self, module: ContrastiveModule) -> None:
        """Set what is known before training."""
        module.prior.fix(torch.tensor(self.means))
        if self._variances is not None:
            module.prior.log_variance[:-1] = torch.tensor(self._variances).log()

    def start(
        self,
        module: ContrastiveModule,
        frame: Frame | None,
        adata: AnnData,
        cells: CellTable,
        rows: np.ndarray,
        linear: bool,
    ) -> None:
        """Take the means of a fitted frame. If ``linear``, start the encoder as a map to the means."""
        n_axes = self.means.shape[1]
        if frame is not None:
            padding = ((0, 0), (0, n_axes - frame.n_axes))
            means = _frame_means(frame, self._design).reindex(self._design.labels, fill_value=0.0)
            module.prior.fix(torch.tensor(np.pad(means, padding)))
            start = np.pad(frame.weights, padding), np.pad(frame.origin, padding[1])
        elif linear and np.nan_to_num(self.means).any():
            summary = Summary(by_label(adata, self._design, rows), cells, rows, len(self.means))
            start = map_to_means(summary, self.means)[1:]
        else:
            return
        if not linear:
            return
        share = np.ones(n_axes)
        if frame is not None and frame.programmes is not None:
            share[: frame.n_axes] -= carry(module, self._design, frame, cells.control[rows].mean())
        module.salient_encoder.start_as(*(torch.tensor(x).to(module.multipliers) for x in (*start, share)))


def _frame_means(frame: Frame, design: FittedDesign) -> pd.DataFrame:
    """Return a frame's means. With doses, each drug's follow its dose curve."""
    return means_on_curves(frame, design.doses(design.perturbations))


def _supplied_means(prior: Frame | Table, design: FittedDesign, n_axes: int) -> np.ndarray:
    """Return labels by axes, with NaN for what is learned. Axes beyond the given ones have mean zero."""
    if isinstance(prior, Frame):
        # A frame may come from a screen with other targets.
        table = _frame_means(prior, design)
        table = table[table.index.isin(design.perturbations)]
        if not len(table):
            raise ValueError(
                f"The frame has none of this screen's perturbations. It has {listing(prior.means.index)}, "
                f"and the screen {listing(design.perturbations)}. Rename the labels to match."
            )
        prior = table
    means = _aligned("salient_prior", prior, design, n_axes, unlisted=np.nan, neutral=0.0)
    if learned := [label for label, row in zip(design.labels, means, strict=True) if np.isnan(row).all()]:
        logger.warning("salient_prior has no mean for %s, so theirs are learned.", listing(learned))
    return means


def _supplied_variances(table: Table, design: FittedDesign, n_axes: int) -> np.ndarray:
    """Return labels by axes, with 1 for whatever is not given."""
    variances = _aligned("salient_prior_variance", table, design, n_axes, unlisted=1.0, neutral=1.0)
    if not (variances > 0).all():
        label = list(design.labels)[(variances > 0).all(axis=1).argmin()]
        raise ValueError(f"salient_prior_variance needs numbers above 0, which {label!r} does not have.")
    return variances


def _by_label(values: np.ndarray, design: FittedDesign) -> dict[str, list[float]]:
    rows = zip(design.labels, values.tolist(), strict=True)
    return {label: row for label, row in rows if label not in design.control}


def _aligned(
    argument: str, given: Table, design: FittedDesign, n_axes: int, unlisted: float, neutral: float
) -> np.ndarray:
    if isinstance(given, Mapping):
        given = pd.DataFrame([np.atleast_1d(row) for row in given.values()], list(given))
    if not isinstance(given, pd.DataFrame | pd.Series):
        raise TypeError(f"{argument} is a {type(given).__name__}. Pass a table with the labels as its index.")
    table = pd.DataFrame(given).rename(index=label_text)
    numbers = table.apply(pd.to_numeric, errors="coerce").astype(float)
    if len(bad := np.argwhere((table.notna() & ~np.isfinite(numbers)).to_numpy())):
        raise ValueError(
            f"{argument} has {table.iat[*bad[0]]!r} in column {table.columns[bad[0, 1]]!r}, and needs finite "
            "numbers. The labels go in its index."
        )
    match_labels(argument, table.index, design.labels, f"adata.obs[{design.perturbation_key!r}]")
    if table.index.has_duplicates:
        raise ValueError(
            f"{argument} has two rows for {listing(table.index[table.index.duplicated()])}. Keep one."
        )
    if table.shape[1] > n_axes:
        raise ValueError(
            f"{argument} has {table.shape[1]} axes. Raise n_salient_latent={n_axes} to at least that."
        )
    for label in table.index.intersection(design.control):
        if (numbers.loc[label].fillna(neutral) != neutral).any():
            raise ValueError(
                f"{argument} has values for the control {label!r}, whose salient latent is zero."
            )
    labels = pd.Index(design.labels)
    values = np.full((len(labels), n_axes), unlisted)
    rows = labels.get_indexer(table.index)
    values[rows] = neutral
    values[rows, : table.shape[1]] = numbers
    values[labels.isin(design.control)] = neutral
    return values
