"""How much of a label can be read from an embedding."""

from __future__ import annotations

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.metrics import balanced_accuracy_score
from sklearn.model_selection import StratifiedKFold
from sklearn.neighbors import KNeighborsClassifier

from scident._arguments import require_whole

from ._arrays import labelled

N_FOLDS = 3


def label_leakage(latent: ArrayLike, labels: ArrayLike, *, n_neighbors: int = 15, seed: int = 0) -> float:
    """Score how well a label, such as the lane, can be read from an embedding.

    The score is the balanced accuracy of a nearest-neighbour classifier, over three stratified folds.

    Chance is one over the number of labels, however uneven they are. So that a common label cannot outvote a
    rare one, the classifier undersamples labels to the median size, and weights each vote by the inverse size
    of its label. Every cell is scored. Small labels get fewer than ``n_neighbors`` neighbours.

    Cells with no label, and labels with fewer than three cells, are left out.
    """
    require_whole(1, n_neighbors=n_neighbors)
    x, codes = labelled(latent, labels)
    enough = np.bincount(codes)[codes] >= N_FOLDS
    x = x[enough]
    codes = np.unique(codes[enough], return_inverse=True)[1]
    if not codes.any():
        raise ValueError(f"labels needs two values with {N_FOLDS} cells or more each.")
    rng = np.random.default_rng(seed)
    predicted = np.empty_like(codes)
    for training, test in StratifiedKFold(N_FOLDS, shuffle=True, random_state=seed).split(x, codes):
        kept = _undersampled(rng.permutation(training), codes, n_neighbors)
        sizes = np.bincount(codes[kept])
        neighbours = min(n_neighbors, int(np.quantile(sizes, 0.5, method="lower")))
        votes = KNeighborsClassifier(neighbours).fit(x[kept], codes[kept]).predict_proba(x[test])
        predicted[test] = (votes / sizes).argmax(axis=1)
    return float(balanced_accuracy_score(codes, predicted))


def _undersampled(rows: np.ndarray, codes: np.ndarray, least: int) -> np.ndarray:
    """Keep each label's first rows, up to the median label's number or ``least``, whichever is more."""
    cap = max(least, np.quantile(np.bincount(codes[rows]), 0.5, method="lower"))
    return rows[pd.Series(rows).groupby(codes[rows]).cumcount().to_numpy() < cap]
