"""How much of a label can be read from an embedding."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.neighbors import KNeighborsClassifier

from scident._arguments import require_whole

from ._arrays import labelled

N_FOLDS = 3


def label_leakage(latent: ArrayLike, labels: ArrayLike, *, n_neighbors: int = 15, seed: int = 0) -> float:
    """Return the balanced accuracy of a nearest-neighbour classifier, over three stratified folds.

    Cells with no label, and labels with fewer than three cells, are left out.
    """
    require_whole(1, n_neighbors=n_neighbors)
    x, codes = labelled(latent, labels)
    enough = np.bincount(codes)[codes] >= N_FOLDS
    x = x[enough]
    codes = codes[enough]
    if len(np.unique(codes)) < 2:
        raise ValueError(f"labels needs two values with {N_FOLDS} cells or more each.")
    classifier = KNeighborsClassifier(min(n_neighbors, len(x) * (N_FOLDS - 1) // N_FOLDS))
    folds = StratifiedKFold(N_FOLDS, shuffle=True, random_state=seed)
    return float(cross_val_score(classifier, x, codes, cv=folds, scoring="balanced_accuracy").mean())
