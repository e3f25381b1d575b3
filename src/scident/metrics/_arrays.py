"""Checks shared by the metrics."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from scident._labels import clean_labels


def embedding(argument: str, values: ArrayLike, n_cells: int | None = None) -> np.ndarray:
    """Return a finite cells-by-axes array of doubles."""
    array = np.asarray(values, dtype=np.float64)
    if array.ndim == 1:
        array = array[:, None]
    if array.ndim != 2 or len(array) < 2 or not array.shape[1]:
        raise ValueError(f"{argument} has shape {array.shape}. Pass cells by axes, with two cells or more.")
    if n_cells is not None and len(array) != n_cells:
        raise ValueError(f"{argument} has {len(array)} rows, but the other input has {n_cells}.")
    if not np.isfinite(array).all():
        raise ValueError(
            f"{argument} is not finite in row {np.isfinite(array).all(1).argmin()}. Drop the row."
        )
    return array


def labelled(values: ArrayLike, labels: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows that have a label, and their labels as codes."""
    codes = clean_labels(np.asarray(labels, dtype=object)).codes
    array = embedding("latent", values, len(codes))
    if codes.max() < 1:
        raise ValueError("labels has fewer than two different values, so there is nothing to tell apart.")
    return array[codes >= 0], codes[codes >= 0]
