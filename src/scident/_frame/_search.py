"""Finding the best factorisation. Its alternating updates cannot turn, merge or drop programmes."""

from __future__ import annotations

from itertools import chain, permutations

import numpy as np
from scipy import linalg

from scident._workers import each

from ._changes import Changes
from ._sparse import FIRST_ROUNDS, Factorisation, noise, weighted_median

_VARIMAX_STEPS = 50
# A programme must add this much to the log evidence.
_MIN_GAIN = 5
# Two programmes are one if their weights have the second cosine, or the first and the evidence is no worse.
_ALIKE = 0.5
_SAME = 0.85
# Past this size, a z-score counts by its logarithm.
_PLAIN_SCORE = 3
_SHEAR_SWEEPS = 3
_MIN_SHEAR = 0.02


def factorise(table: Changes, axes: np.ndarray) -> Factorisation:
    """Start from the labels' places on some axes, turned to make one factor sparse or the other."""
    root = np.sqrt(table.n_cells[:-1, None])
    patterns = linalg.orth(root * axes)
    scores = (table.change / np.sqrt(noise(table, table.change)))[:-1].T @ patterns
    rotations = varimax(_damped(scores)), varimax(patterns)

    def begun(rotation: np.ndarray) -> list[Factorisation]:
        fit = Factorisation(table, patterns @ rotation / root).run(FIRST_ROUNDS)
        start = _sheared(table, fit)
        return [fit] if start is None else [fit, Factorisation(table, start).run(FIRST_ROUNDS)]

    fits = chain.from_iterable(each(begun, rotations, "Finding programmes", here=True))
    fit = max(fits, key=lambda fit: fit.evidence).run(2 * FIRST_ROUNDS)
    while (smaller := _simplified(table, fit)) is not None:
        if not smaller.activities.mean.size:
            return smaller
        fit = smaller
    return fit.finish()


def _damped(scores: np.ndarray) -> np.ndarray:
    """Return z-scores on a scale on which one very strong gene does not outweigh all others."""
    return np.arcsinh(scores / _PLAIN_SCORE) * _PLAIN_SCORE


def _sheared(table: Changes, fit: Factorisation) -> np.ndarray | None:
    """Return the activities after each programme's weights are freed of the others', if that moves them.

    Varimax keeps the axes at right angles, and targets that switch two programmes do not.
    """
    activities = fit.activities.mean.copy()
    scores = fit.weights.mean * np.sqrt((1 / noise(table, table.change)[:-1]).mean(axis=0))[:, None]
    for own, other in [*permutations(range(activities.shape[1]), 2)] * _SHEAR_SWEEPS:
        genes = np.flatnonzero(np.abs(scores[:, other]) > np.abs(scores[:, other]).max() / 10)
        if len(genes):
            # This share leaves the least sum of absolute values.
            share = weighted_median(scores[genes, own] / scores[genes, other], np.abs(scores[genes, other]))
            scores[:, own] -= share * scores[:, other]
            activities[:, other] += share * activities[:, own]
    return activities if np.abs(activities - fit.activities.mean).max() > _MIN_SHEAR else None


def _simplified(table: Changes, fit: Factorisation) -> Factorisation | None:
    """Return a fit without a programme that explains too little, or with the two most alike made one.

    There are more axes than causes where a response is curved, or where targets lower their own genes.
    """
    activities, weights = fit.activities.mean, fit.weights.mean
    precision = 1 / noise(table, table.change)[:-1]
    explained = ((activities.T**2 @ precision) * weights.T**2).sum(axis=1) / 2
    gain = explained - fit.weights.divergence - fit.activities.divergence
    alive = np.arange(len(gain)) != np.where(gain.min() < _MIN_GAIN, gain.argmin(), -1)
    if not alive.all():
        smaller = Factorisation(table, activities[:, alive])
        return smaller.run(2 * FIRST_ROUNDS) if alive.any() else smaller
    scores = weights * np.sqrt(precision.mean(axis=0))[:, None]
    directions = _damped(scores)
    directions /= np.linalg.norm(directions, axis=0)
    cosines = np.abs(np.triu(directions.T @ directions, 1))
    first, second = np.unravel_index(cosines.argmax(), cosines.shape)
    if cosines.max() < _ALIKE:
        return None
    gram = scores.T @ scores
    start = activities.copy()
    start[:, first] += gram[first, second] / gram[first, first] * start[:, second]
    merged = Factorisation(table, np.delete(start, second, axis=1)).run(2 * FIRST_ROUNDS)
    return merged if cosines.max() > _SAME or merged.evidence > fit.evidence else None


def varimax(loadings: np.ndarray) -> np.ndarray:
    """Return the rotation after which each row follows few columns (Kaiser 1958)."""
    rotation = np.eye(loadings.shape[1])
    for _ in range(_VARIMAX_STEPS):
        turned = loadings @ rotation
        rotation = linalg.polar(loadings.T @ (turned**3 - turned * np.square(turned).mean(axis=0)))[0]
    return rotation
