"""The noise that genes share: by chance, a label's cells hold more of some state or of another target."""

from __future__ import annotations

import numpy as np
import pandas as pd
from scipy import sparse

from scident._effects import centred
from scident._screen import Screen, Stream, Whitening, combinations, one_hot

BACKGROUND_AXES = 15
GENES_PER_AXIS = 10
# The background is learned from so many cells, which are drawn in parts of a label and stratum.
_BACKGROUND_CELLS = 50_000
_PART_CELLS = 100
# At high MOI, it is freed of the targets that move the cells most: so many, and one for so many cells.
_MIXING_TARGETS = 500
_CELLS_PER_MIXING_TARGET = 20


def shared_slopes(screen: Screen, columns: np.ndarray, whiten: Whitening) -> list[np.ndarray]:
    """Return genes by the leading axes of the background, and by those of the mixing of targets."""
    is_mixed = screen.moi == "high"
    groups = screen.stratum if is_mixed else combinations(len(screen.rows), screen.target, screen.stratum)
    sample = _whole_groups(groups)
    directions = whiten.scale[:, None] * whiten.components
    expression = Stream(screen.cells(screen.common), screen.rows[sample])
    scores = centred(expression.map(lambda _, block: block @ directions), groups[sample])
    n_axes = min(BACKGROUND_AXES, len(screen.common) // GENES_PER_AXIS)
    responses = scores[:, :0]
    if is_mixed:
        owed = _owed_to_targets(scores, screen.assignment[sample], groups[sample])
        scores -= owed
        responses = _components(owed)[:, : len(screen.targets)]
    # The tests have taken out what the covariates do.
    covariates = centred(screen.covariates[sample], groups[sample])
    scores -= covariates @ np.linalg.lstsq(covariates, scores, rcond=1e-9)[0]
    background = _components(scores)[:, :n_axes]
    scores = np.c_[background, responses]
    # Rates are weighted by the root of the size, which suits rare and abundant genes alike.
    weight = np.exp(-screen.log_size[sample] / 2)
    weights = np.c_[weight, scores * weight[:, None]]
    values = screen.values(columns)
    wanted = np.isin(np.arange(len(groups)), sample)
    sums = values.sum(lambda part, block: block.T @ weights[sample.searchsorted(part)], wanted).T
    return np.hsplit((sums[1:] / np.maximum(sums[0], 1e-30)).T, [background.shape[1]])


def _components(scores: np.ndarray) -> np.ndarray:
    """Return the principal components from the largest, each with a variance of 1."""
    variances, rotation = np.linalg.eigh(scores.T @ scores / len(scores))
    return scores @ (rotation / np.sqrt(np.maximum(variances, 1e-12)))[:, ::-1]


def _owed_to_targets(scores: np.ndarray, carried: sparse.csr_matrix, groups: np.ndarray) -> np.ndarray:
    """Return the least-squares fit of centred scores to the targets that move them most."""
    evidence = np.square(carried.T @ scores).sum(axis=1) / np.maximum(carried.getnnz(axis=0), 1)
    n_targets = min(_MIXING_TARGETS, len(scores) // _CELLS_PER_MIXING_TARGET)
    carried = carried[:, np.argsort(-evidence, kind="stable")[:n_targets]].astype(float)
    sums = (one_hot(groups, groups.max() + 1).T @ carried).toarray()
    gram = (carried.T @ carried).toarray() - sums.T @ (sums / np.maximum(np.bincount(groups), 1)[:, None])
    return centred(carried @ np.linalg.lstsq(gram, carried.T @ scores, rcond=1e-9)[0], groups)


def _whole_groups(groups: np.ndarray) -> np.ndarray:
    """Return the positions of a sample of shuffled cells, which keeps those of a small group together."""
    rank = pd.Series(groups).groupby(groups).cumcount().to_numpy()
    parts = pd.factorize(combinations(len(groups), groups, rank // _PART_CELLS))[0]
    turn = np.random.default_rng(0).permutation(parts.max() + 1)[parts]
    return np.sort(np.argsort(turn, kind="stable")[:_BACKGROUND_CELLS])
