"""From control cells to their perturbed counterparts."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
from anndata import AnnData
from numpy.typing import ArrayLike
from sklearn.base import clone

from scident._labels import Labels, match_labels
from scident._screen import control_labels
from scident._selection import embedding

from ._base import MIN_ROWS, Flow
from ._triangular import TriangularFlow


@dataclass(frozen=True)
class Carrier:
    """The map that :func:`carry` fitted. Call it on rows of controls to get those rows as if perturbed."""

    source: Flow
    target: Flow

    def __call__(self, X: ArrayLike) -> np.ndarray:
        return self.target.inverse(self.source.forward(X, normal=True), normal=True)


def carry(
    adata: AnnData,
    *,
    use_rep: str,
    perturbation_key: str,
    control: Labels,
    to: Hashable,
    flow: Flow | None = None,
    key_added: str | None = None,
) -> Carrier:
    """Move each control cell to where it would lie under a perturbation, by a map that repeats across runs.

    One flow is fitted to the controls and one to the perturbed cells, and a cell keeps its latent. The map
    matches the two distributions. That a real cell would follow it is an assumption, which no data can test.

    Parameters
    ----------
    adata, use_rep
        The cells, and the key in ``obsm`` of an embedding of a few dimensions.
    perturbation_key, control
        As in ``setup_anndata``.
    to
        The perturbation's label.
    flow
        The kind of flow, with its settings; by default a :class:`TriangularFlow`. It is not changed.
    key_added
        Where in ``obsm`` to put the moved controls, with NaN for other cells; by default ``use_rep`` with
        ``_carried``.
    """
    values = embedding(adata, use_rep)
    labels, controls = control_labels(adata, perturbation_key, control)
    chosen = match_labels(
        "to", to, labels.categories.difference(controls), f"adata.obs[{perturbation_key!r}]"
    )
    groups = {"control": np.asarray(labels.isin(controls)), "to": np.asarray(labels.isin(chosen))}
    for name, rows in groups.items():
        if rows.sum() < MIN_ROWS:
            raise ValueError(
                f"{name} has {rows.sum()} cells, and a flow needs {MIN_ROWS}. Pool similar labels."
            )
    carrier = Carrier(*(clone(flow or TriangularFlow()).fit(values[rows]) for rows in groups.values()))
    moved = np.full(values.shape, np.nan)
    moved[groups["control"]] = carrier(values[groups["control"]])
    adata.obsm = {**adata.obsm, key_added or f"{use_rep}_carried": moved}
    return carrier
