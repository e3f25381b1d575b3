"""How much of a label can be read from an embedding."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.neighbors import KNeighborsClassifier

from scident._checks import clean_labels, require_whole

from ._arrays import labelled

N_FOLDS = 3


def leakage_chance(labels: ArrayLike) -> float:
    """Return the :func:`label_leakage` of an embedding that knows nothing of the labels."""
    n_labels = int((clean_labels(np.asarray(labels, dtype=object)).value_counts() >= N_FOLDS).sum())
    if n_labels < 2:
        name = getattr(labels, "name", None) or "labels"
        raise ValueError(f"{name!r} needs two values with {N_FOLDS} cells or more each, to be told apart.")
    return 1 / n_labels


def label_leakage(latent: ArrayLike, labels: ArrayLike, *, n_neighbors: int = 15, seed: int = 0) -> float:
    """Return the balanced accuracy of a nearest-neighbour classifier, over three stratified folds.

    Cells with no label, and labels with fewer than three cells, are left out.
    """
    require_whole(1, n_neighbors=n_neighbors)
    leakage_chance(labels)
    x, codes = labelled(latent, labels)
    enough = np.bincount(codes)[codes] >= N_FOLDS
    x, codes = x[enough], codes[enough]
    classifier = KNeighborsClassifier(min(n_neighbors, len(x) * (N_FOLDS - 1) // N_FOLDS))
    folds = StratifiedKFold(N_FOLDS, shuffle=True, random_state=seed)
    return float(cross_val_score(classifier, x, codes, cv=folds, scoring="balanced_accuracy").mean())
