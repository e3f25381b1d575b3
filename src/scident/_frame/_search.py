"""Finding the best factorisation. Its alternating updates cannot turn, merge or drop programmes."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain, permutations

import numpy as np
from scipy import linalg

from scident._workers import each

from ._changes import Changes
from ._sparse import FIRST_ROUNDS, Factorisation, noise, weighted_median

# An activity or a gene counts once it has its sign with this probability.
SURE = 0.9
_VARIMAX_STEPS = 50
# A programme must add this much to the log evidence.
_MIN_GAIN = 5
# Mixtures of programmes that share genes fit about as well as the programmes do. Counting the activities'
# cost so many times more prefers the start in which each label has few.
_ACTIVITY_COST = 2
# Two columns are alike past the first cosine, and nearly the same past the second.
_ALIKE = 0.5
_SAME = 0.85
# Past this size, a z-score counts by its logarithm.
_PLAIN_SCORE = 3
_SHEAR_SWEEPS = 3
_MIN_SHEAR = 0.02


def factorise(table: Changes, axes: np.ndarray, max_programmes: int) -> Factorisation:
    """Find the programmes, given the labels' places on some axes.

    If every label switches some programme, only the controls show the last axis: that in which all labels
    differ from them. Few controls may not, and one programme would then pass for the reverse of the others.
    """
    fit = _pruned(table, _best_start(table, axes))
    n_labels, n_programmes = fit.activities.mean.shape
    if not n_programmes:
        return fit
    if n_programmes < min(n_labels, max_programmes):
        patterns = _patterns(table, np.c_[fit.activities.mean, np.ones(n_labels)])
        wider = _begun(table, patterns @ varimax(patterns))
        if _is_as_simple(wider, fit):
            wider = _pruned(table, wider)
            if wider.evidence() > fit.evidence() and _is_as_simple(wider, fit):
                fit = wider
    return fit.finish()


def _best_start(table: Changes, axes: np.ndarray) -> Factorisation:
    """Turn the axes to make one factor sparse or the other, and return the fit that begins best."""
    patterns = _patterns(table, axes)
    scores = (table.change / np.sqrt(noise(table, table.change)))[:-1].T @ patterns
    rotations = varimax(_damped(scores)), varimax(patterns)

    def fits(rotation: np.ndarray) -> list[Factorisation]:
        fit = _begun(table, patterns @ rotation)
        start = _sheared(table, fit)
        return [fit] if start is None else [fit, Factorisation(table, start).run(FIRST_ROUNDS)]

    found = chain.from_iterable(each(fits, rotations, "Finding programmes", here=True))
    return max(found, key=lambda fit: fit.evidence() - _ACTIVITY_COST * fit.activities.divergence.sum())


def _patterns(table: Changes, axes: np.ndarray) -> np.ndarray:
    """Return an orthonormal basis of the axes, in which each label is weighted by its cells."""
    return linalg.orth(np.sqrt(table.n_cells[:-1, None]) * axes)


def _begun(table: Changes, patterns: np.ndarray) -> Factorisation:
    return Factorisation(table, patterns / np.sqrt(table.n_cells[:-1, None])).run(FIRST_ROUNDS)


def _pruned(table: Changes, fit: Factorisation) -> Factorisation:
    """Go on from a start, and drop or merge programmes until each is needed."""
    fit.run(2 * FIRST_ROUNDS)
    while fit.activities.mean.size and (smaller := _simplified(table, fit)) is not None:
        fit = smaller
    return fit


def _is_as_simple(wider: Factorisation, fit: Factorisation) -> bool:
    """Tell whether a fit has a further programme of two genes or more, though its labels switch no more.

    One that only adds to what the labels switch already is the curve of a response, or the controls' noise.
    """

    def n_switched(one: Factorisation) -> int:
        return int((one.activities.probability >= SURE).sum(axis=1).clip(min=1).sum())

    return bool(_has_genes(wider).sum() > _has_genes(fit).sum()) and n_switched(wider) <= n_switched(fit)


def _has_genes(fit: Factorisation) -> np.ndarray:
    """Mark the programmes that have two sure genes or more."""
    return (fit.weights.probability >= SURE).sum(axis=0) > 1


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
    """Return a fit without a programme that explains too little, or that others can stand in for.

    There are more axes than causes where a response is curved, or where targets lower their own genes.
    """
    activities, weights = fit.activities.mean, fit.weights.mean
    precision = 1 / noise(table, table.change)[:-1]
    explained = ((activities.T**2 @ precision) * weights.T**2).sum(axis=1) / 2
    gain = explained - fit.weights.divergence.sum(axis=0) - fit.activities.divergence.sum(axis=0)
    alive = np.arange(len(gain)) != np.where(gain.min() < _MIN_GAIN, gain.argmin(), -1)
    if not alive.all():
        smaller = Factorisation(table, activities[:, alive])
        return smaller.run(2 * FIRST_ROUNDS) if alive.any() else smaller
    for start, is_certain in _with_one_less(fit, weights * np.sqrt(precision.mean(axis=0))[:, None]):
        smaller = Factorisation(table, start).run(2 * FIRST_ROUNDS)
        if is_certain or smaller.evidence() > fit.evidence():
            return smaller
    return None


def _with_one_less(fit: Factorisation, scores: np.ndarray) -> Iterator[tuple[np.ndarray, bool]]:
    """Yield activities with two programmes merged, or without one whose single gene may fit in another."""
    activities = fit.activities.mean
    if activities.shape[1] == 1:
        return
    for (first, second), is_certain in _alike(scores, activities):
        products = scores[:, first] @ scores
        start = activities.copy()
        start[:, first] += products[second] / products[first] * start[:, second]
        yield np.delete(start, second, axis=1), is_certain
    for lone in np.flatnonzero(~_has_genes(fit)):
        yield np.delete(activities, lone, axis=1), False


def _alike(scores: np.ndarray, activities: np.ndarray) -> Iterator[tuple[list[int], bool]]:
    """Yield pairs of programmes to merge, and whether to do so whatever the evidence."""
    pair, cosine = _closest(_damped(scores))
    if cosine > _ALIKE:
        yield pair, cosine > _SAME
    pair, cosine = _closest(activities)
    if cosine > _SAME:
        yield pair, False


def _closest(columns: np.ndarray) -> tuple[list[int], float]:
    """Return the two columns whose cosine is largest in size, and that size."""
    directions = columns / np.linalg.norm(columns, axis=0)
    cosines = np.abs(np.triu(directions.T @ directions, 1))
    return [*divmod(int(cosines.argmax()), len(cosines))], float(cosines.max())


def varimax(loadings: np.ndarray) -> np.ndarray:
    """Return the rotation after which each row follows few columns (Kaiser 1958)."""
    rotation = np.eye(loadings.shape[1])
    for _ in range(_VARIMAX_STEPS):
        turned = loadings @ rotation
        step = linalg.polar(loadings.T @ (turned**3 - turned * np.square(turned).mean(axis=0)))[0]
        # With few rows, whole steps jump to and fro across the optimum.
        rotation = linalg.polar(rotation + step)[0]
    return rotation
