"""Finding the best factorisation. Its alternating updates cannot turn, merge or drop programmes."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from itertools import chain, permutations

import numpy as np
from scipy import linalg
from scipy.sparse.csgraph import connected_components

from scident._workers import each

from ._changes import Changes
from ._evidence import MAX_UNEVENNESS, log_evidence
from ._sparse import FIRST_ROUNDS, Factorisation, noise, weighted_median
from ._varimax import varimax

# An activity or a gene counts once it has its sign with this probability.
SURE = 0.9
# A label switches a programme if it has this share of the strongest activity.
MIN_SHARE = 0.25
# A programme, or the claim that a label reverses one, must add this much to the log evidence.
_MIN_GAIN = 5
# Mixtures of programmes that share genes fit about as well as the programmes do. Counting the activities'
# cost so many times more prefers the start in which each label has few.
_ACTIVITY_COST = 2
# Two columns are alike past the first cosine, and nearly the same past the second.
_ALIKE = 0.5
_SAME = 0.85
# Past this cosine with each of a fit's axes, a start would lead back to that fit.
_UNTURNED = 0.99
# Past this size, a z-score counts by its logarithm.
_PLAIN_SCORE = 3
_SHEAR_SWEEPS = 3
_MIN_SHEAR = 0.02


def factorise(table: Changes, axes: np.ndarray, max_programmes: int) -> Factorisation:
    """Find the programmes, given the labels' places on some axes."""
    fit = _pruned(table, _best_start(table, axes))
    if 1 < fit.activities.mean.shape[1] < axes.shape[1]:
        fit = _unmixed(table, fit)
    n_labels, n_programmes = fit.activities.mean.shape
    if not n_programmes:
        return fit
    if n_programmes < min(n_labels, max_programmes):
        fit = _widened(table, fit)
    return fit.finish()


def _unmixed(table: Changes, fit: Factorisation) -> Factorisation:
    """Return the fit, or a better one from its axes turned anew.

    A spare axis, such as that of a target's own gene, turns the first starts. Programmes can then stay mixed
    after it is dropped.
    """
    start = _with_sparse_labels(table, fit.activities.mean)
    n_programmes = start.shape[1]
    if (
        _cosines(np.c_[start, fit.activities.mean])[:n_programmes, n_programmes:].max(axis=1).min()
        > _UNTURNED
    ):
        return fit
    return _better(
        table, fit, _pruned(table, Factorisation(table, start, about=fit.fitted()).run(FIRST_ROUNDS))
    )


def _widened(table: Changes, fit: Factorisation) -> Factorisation:
    """Return the fit, or a better one that also has the axis in which all labels differ from the controls.

    If every label switches some programme, only the controls show that axis. Few controls may not, and one
    programme would then pass for the reverse of the others.
    """
    start = _with_sparse_labels(table, np.c_[fit.activities.mean, np.ones(len(fit.activities.mean))])
    wider = Factorisation(table, start, about=fit.fitted(), summing=True).run(FIRST_ROUNDS)
    # One that only adds to what the labels switch is the curve of a response, or the controls' noise.
    if _has_genes(wider).sum() <= _has_genes(fit).sum() or _n_switched(wider) > _n_switched(fit):
        return fit
    wider = _pruned(table, wider)
    return _better(table, fit, wider) if _n_switched(wider) <= _n_switched(fit) else fit


def _better(table: Changes, fit: Factorisation, rival: Factorisation) -> Factorisation:
    """Choose by the evidence. The fit with more doubts must win clearly."""
    if not _has_genes(rival).any():
        return fit
    about = fit.fitted()
    doubts = {one: _doubts(one) for one in (fit, rival)}
    fewest = min(doubts.values())
    return max(doubts, key=lambda one: _evidence(table, one, about) - _MIN_GAIN * (doubts[one] > fewest))


def _doubts(fit: Factorisation) -> tuple[int, int]:
    """Count the programmes that some label reverses, and those that would end with under two sure genes.

    Reversals come first: one too many is a false claim, where a programme too many only leaves genes unsure.
    """
    summed = fit.summed(fit.weights)
    n_sure = (summed.sign_probability(summed.average(summed.mean)) >= SURE).sum(axis=0)
    return (_switched(fit) < 0).any(axis=0).sum(), (n_sure < 2).sum()


def _best_start(table: Changes, axes: np.ndarray) -> Factorisation:
    """Turn the axes to make one factor sparse or the other, and return the fit that begins best."""

    def fits(start: np.ndarray) -> list[Factorisation]:
        fit = Factorisation(table, start).run(FIRST_ROUNDS)
        sheared = _sheared(table, fit)
        return [fit] if sheared is None else [fit, Factorisation(table, sheared).run(FIRST_ROUNDS)]

    def score(fit: Factorisation) -> float:
        return log_evidence(table, fit, None) - _ACTIVITY_COST * float(fit.activities.divergence.sum())

    starts = _with_sparse_genes(table, axes), _with_sparse_labels(table, axes)
    return max(chain.from_iterable(each(fits, starts, "Finding programmes", here=True)), key=score)


def _with_sparse_genes(table: Changes, axes: np.ndarray) -> np.ndarray:
    """Return the axes, turned so that each gene follows few of them."""
    patterns = _patterns(table, axes)
    scores = (table.change / np.sqrt(noise(table, table.change)))[:-1].T @ patterns
    return patterns @ varimax(_damped(scores)) / np.sqrt(table.n_cells[:-1, None])


def _with_sparse_labels(table: Changes, axes: np.ndarray) -> np.ndarray:
    """Return the axes, turned so that each label follows few of them."""
    patterns = _patterns(table, axes)
    return patterns @ varimax(patterns) / np.sqrt(table.n_cells[:-1, None])


def _patterns(table: Changes, axes: np.ndarray) -> np.ndarray:
    """Return an orthonormal basis of the axes, in which each label is weighted by its cells."""
    return linalg.orth(np.sqrt(table.n_cells[:-1, None]) * axes)


def _pruned(table: Changes, fit: Factorisation) -> Factorisation:
    """Go on from a start, and drop or merge programmes until each is needed."""
    fit.run(2 * FIRST_ROUNDS)
    while fit.activities.mean.size and (smaller := _simplified(table, fit)) is not None:
        fit = smaller
    return fit


def _switched(fit: Factorisation) -> np.ndarray:
    """Return the activities by which labels switch or reverse programmes, and zero for the others."""
    mean = fit.activities.mean
    return mean * (fit.activities.probability >= SURE) * (np.abs(mean) >= MIN_SHARE)


def _n_switched(fit: Factorisation) -> int:
    """Count the programmes that each label switches, with one at least, and add them up."""
    return int(np.count_nonzero(_switched(fit), axis=1).clip(min=1).sum())


def _evidence(table: Changes, fit: Factorisation, about: np.ndarray) -> float:
    """Return a fit's log evidence, or that with new weights if it is higher: a misfit hides small ones."""
    anew = Factorisation(table, fit.activities.mean, about=about).run(FIRST_ROUNDS)
    return max(log_evidence(table, one, about) for one in (fit, anew))


def _has_genes(fit: Factorisation) -> np.ndarray:
    """Mark the programmes that have two sure genes or more."""
    return (fit.weights.probability >= SURE).sum(axis=0) > 1


def _scores(table: Changes, fit: Factorisation) -> np.ndarray:
    """Return the weights in the standard errors of a typical label."""
    return fit.weights.mean * np.sqrt((1 / noise(table, table.change)[:-1]).mean(axis=0))[:, None]


def _damped(scores: np.ndarray) -> np.ndarray:
    """Return z-scores on a scale on which one very strong gene does not outweigh all others."""
    return np.arcsinh(scores / _PLAIN_SCORE) * _PLAIN_SCORE


def _sheared(table: Changes, fit: Factorisation) -> np.ndarray | None:
    """Return the activities after each programme's weights are freed of the others', if that moves them.

    Varimax keeps the axes at right angles, and targets that switch two programmes do not.
    """
    activities = fit.activities.mean.copy()
    scores = _scores(table, fit)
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
    about = fit.fitted()
    # These gains are too low for many faint genes, so they drop no programme that has sure genes.
    gains = np.where(_has_genes(fit), np.inf, _gains(table, fit, 0))
    if gains.min() < _MIN_GAIN:
        smaller = Factorisation(table, np.delete(fit.activities.mean, gains.argmin(), axis=1), about=about)
        return smaller.run(2 * FIRST_ROUNDS) if len(gains) > 1 else smaller
    to_beat = cache(lambda: _evidence(table, fit, about))
    for start, margin in _with_fewer(table, fit):
        smaller = Factorisation(table, start, about=about).run(FIRST_ROUNDS)
        if margin == np.inf or log_evidence(table, smaller, about) + margin > to_beat():
            return smaller.run(FIRST_ROUNDS)
    return None


def _gains(table: Changes, fit: Factorisation, unevenness: float) -> np.ndarray:
    """Return about what each programme adds to the log evidence, beyond an unevenness of the others."""
    variance = noise(table, table.change)[:-1]
    activities, weights = fit.activities.mean**2, fit.weights.mean**2
    total = activities @ weights.T
    explained = [
        (own / (variance + unevenness**2 * (total - own))).sum() / 2
        for own in map(np.outer, activities.T, weights.T)
    ]
    return explained - fit.weights.divergence.sum(axis=0) - fit.activities.divergence.sum(axis=0)


def _with_fewer(table: Changes, fit: Factorisation) -> Iterator[tuple[np.ndarray, float]]:
    """Yield activities with programmes merged, or without one that the others may stand in for.

    Each comes with the log evidence that it may lose.
    """
    activities = fit.activities.mean
    if activities.shape[1] == 1:
        return
    scores = _scores(table, fit)
    for group, is_certain in _alike(scores, activities):
        _, sizes, turn = linalg.svd(scores[:, group], full_matrices=False)
        merged = linalg.svd(activities[:, group] @ turn.T * sizes, full_matrices=False)[0][:, 0]
        yield np.c_[merged, np.delete(activities, group, axis=1)], np.inf if is_certain else 0
    is_lone = ~_has_genes(fit)
    is_slight = _gains(table, fit, MAX_UNEVENNESS) < _MIN_GAIN
    rests_on_one = np.square(scores).max(axis=0) > np.square(scores).sum(axis=0) / 2
    for spare in np.flatnonzero(is_lone | is_slight | rests_on_one):
        gene = np.abs(scores[:, spare]).argmax()
        n_others = (np.delete(fit.weights.probability[:, spare], gene) >= SURE).sum()
        is_only_gene = rests_on_one[spare] and n_others < 2
        is_certain = is_only_gene and _gain_in_gene(table, activities, spare, gene) < _MIN_GAIN
        yield np.delete(activities, spare, axis=1), np.inf if is_certain else _MIN_GAIN * is_lone[spare]


def _gain_in_gene(table: Changes, activities: np.ndarray, programme: np.intp, gene: np.intp) -> float:
    """Return what a programme adds to a gene's log likelihood, if the other programmes may have any weights.

    Say that JAK2 falls in a pathway's targets. It is unknown in the JAK2 target's own cells, so a second
    programme, of the pathway's other targets, adds nothing to it.
    """
    errors = np.sqrt(noise(table, table.change)[:-1, gene])
    design = activities / errors[:, None]
    with_it, without = (
        np.square(table.change[:-1, gene] / errors @ linalg.orth(columns)).sum()
        for columns in (design, np.delete(design, programme, axis=1))
    )
    return (with_it - without) / 2


def _alike(scores: np.ndarray, activities: np.ndarray) -> Iterator[tuple[np.ndarray, bool]]:
    """Yield groups of programmes to merge, and whether to do so whatever the evidence.

    A programme that is split in many parts may gain evidence only when all are joined.
    """
    of_weights, of_activities = _cosines(_damped(scores)), _cosines(activities)
    if of_weights.max() > _ALIKE:
        yield _closest(of_weights), bool(of_weights.max() > _SAME)
    if of_activities.max() > _SAME:
        yield _closest(of_activities), False
    groups = connected_components((of_weights > _ALIKE) | (of_activities > _SAME), directed=False)[1]
    for group in np.flatnonzero(np.bincount(groups) > 2):
        yield np.flatnonzero(groups == group), False


def _cosines(columns: np.ndarray) -> np.ndarray:
    """Return the size of each pair's cosine, above the diagonal."""
    directions = columns / np.linalg.norm(columns, axis=0)
    return np.abs(np.triu(directions.T @ directions, 1))


def _closest(cosines: np.ndarray) -> np.ndarray:
    return np.array(divmod(cosines.argmax(), len(cosines)))
