"""Programmes where the targets are not known: each perturbed cell has one of them, or none.

Cells are compared with a log-linear background. Directions in which they leave it are the candidates, and a
mixture is fitted by expectation maximisation. A state that controls have too is a mere misfit.
"""

from __future__ import annotations

import numpy as np
import pandas as pd
from scipy import special, stats
from sklearn.utils.extmath import randomized_svd

from ._background import Background
from ._changes import Changes
from ._sparse import Factorisation
from ._varimax import varimax

_CANDIDATES = 30
_LEVEL = 0.01
# A state is looked for among each of these shares of the cells, so that a rare one is not diluted.
_TOPS = np.array([0.3, 0.1, 0.03])
_OUTLYING = 1.3
# One cell in so many has no say in the search, and is kept to confirm each state.
_HELD_OUT = 5
_ROUNDS = 5
_SEARCHES = 4
_STEPS = 4
# A state must hold this share of the perturbed cells, and be this many times as common as in the controls.
_MIN_SHARE = 0.01
_MIN_EXCESS = 2
# A state repeats a commoner one if they have this cosine.
_ALIKE = 0.7


def find_states(
    background: Background, control: np.ndarray, replicate: np.ndarray | None, max_states: int
) -> tuple[Factorisation, np.ndarray] | None:
    """Return the states' weights, and cells by states with that of no response last; or ``None`` if none."""
    held_out = np.arange(len(control)) % _HELD_OUT == 0
    member = np.ones((len(control), 1))
    background.fit(member, np.zeros((background.counts.shape[1], 0)), control, ~held_out, 5)
    for n_done in range(_ROUNDS):
        if n_done < _SEARCHES:
            found = _candidates(background.residuals(), control, ~held_out)
            member = np.c_[found[:, :-1], found[:, -1:] * member]
        if member.shape[1] == 1:
            return None
        # While a strong response is unexplained, its cells lie far from all but a few of the controls.
        changes = background.changes if n_done < _SEARCHES else background.matched_changes
        for _ in range(_STEPS):
            fit = _factorised(changes(_compared(member, control) * ~held_out[:, None]))
            fitted = fit.fitted()
            # The background was fitted to all cells, but the states are measured from the controls.
            background.mean *= np.exp(fitted[-1])
            ratios = background.log_ratios((fitted[:-1] - fitted[-1]).T)
            member, shares = _expectation(ratios, control)
        confirmed = _in_excess(ratios[held_out, :-1], control[held_out])
        if replicate is not None:
            confirmed &= _in_most_replicates(ratios[:, :-1], control, replicate)
        weights = fit.weights.mean
        overlaps = background.overlaps(weights, member[:, :-1] * (held_out & ~control)[:, None], control)
        kept = _real(overlaps, shares, confirmed)[:max_states]
        ratios = ratios[:, [*kept, -1]]
        member, shares = _expectation(ratios, control)
        # The background must not know a cell's group, or it could make a difference between the groups.
        blind = special.softmax(
            ratios + np.log(np.array([control.mean(), 1 - control.mean()]) @ shares + 1e-30), axis=1
        )
        background.fit(blind, weights[:, kept], control, ~held_out, 1)
    if member.shape[1] == 1:
        return None
    return _factorised(background.matched_changes(_compared(member, control))), member


def _compared(member: np.ndarray, control: np.ndarray) -> np.ndarray:
    """Compare each state with the controls alone. Other cells may be in a state that was not found."""
    return np.c_[member[:, :-1] * ~control[:, None], control]


def _factorised(table: Changes) -> Factorisation:
    return Factorisation(table, np.eye(len(table.change) - 1), fixed=True).run(12)


def _candidates(residuals: np.ndarray, control: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """Give a state to each sparse direction in which perturbed cells lie out more often than controls."""
    residuals = residuals - residuals.mean(axis=0)
    directions = randomized_svd(residuals, min(_CANDIDATES, *residuals.shape), random_state=0)[2].T
    directions = directions @ varimax(directions)
    # A programme that no component has caught still shifts the perturbed cells' mean.
    shifts = residuals[seen & ~control].mean(axis=0) - residuals[seen & control].mean(axis=0)
    shifts /= (residuals.std(axis=0) + 1e-6) * np.sqrt(
        1 / (seen & control).sum() + 1 / (seen & ~control).sum()
    )
    directions = np.c_[directions, shifts * (np.abs(shifts) > 2)]
    scores = residuals @ directions.astype(np.float32)
    scores = (scores - np.median(scores[control], axis=0)) / (scores[control].std(axis=0) + 1e-9)
    scores = np.c_[scores, -scores]
    scores = np.c_[scores[:, _in_excess(scores[seen], control[seen])], np.full(len(scores), _OUTLYING)]
    state = scores.argmax(axis=1)
    return np.eye(scores.shape[1])[state]


def _in_excess(scores: np.ndarray, control: np.ndarray) -> np.ndarray:
    """Mark the columns whose top holds more perturbed cells than chance gives, by Fisher's test."""
    far = scores[:, None] >= np.quantile(scores, 1 - _TOPS, axis=0)
    pvalues = stats.hypergeom.sf(far[~control].sum(axis=0) - 1, len(far), far.sum(axis=0), (~control).sum())
    return pvalues.min(axis=0) < _LEVEL / pvalues.size


def _in_most_replicates(scores: np.ndarray, control: np.ndarray, replicate: np.ndarray) -> np.ndarray:
    """Mark the columns whose top tenth holds more of the perturbed samples, by a t-test between samples."""
    far = pd.DataFrame(scores >= np.quantile(scores, 0.9, axis=0)).groupby([control, replicate]).mean()
    sides = [np.sqrt(far.loc[side].to_numpy()) for side in (False, True)]
    if min(map(len, sides)) < 2:
        return np.zeros(scores.shape[1], bool)
    moments = [(side.mean(axis=0), side.std(axis=0, ddof=1) + 1e-6, len(side)) for side in sides]
    return (
        stats.ttest_ind_from_stats(*moments[0], *moments[1], alternative="greater").pvalue
        < _LEVEL / scores.shape[1]
    )


def _expectation(ratios: np.ndarray, control: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each cell's states, and their shares in the controls, and in the rest."""
    likelihood = special.softmax(ratios, axis=1) + 1e-30
    shares = np.full((2, ratios.shape[1]), 1 / ratios.shape[1])
    for share, cells in zip(shares, (control, ~control), strict=True):
        own = likelihood[cells]
        for _ in range(30):
            share *= own.T @ (1 / (own @ share)) / len(own)
    member = likelihood * np.where(control[:, None], *shares)
    return member / member.sum(axis=1, keepdims=True), shares


def _real(overlaps: np.ndarray, shares: np.ndarray, confirmed: np.ndarray) -> list[int]:
    """Return the states that controls lack and that repeat no other, from the most common."""
    kept: list[int] = []
    for state in np.argsort(shares[0, :-1] - shares[1, :-1], kind="stable"):
        is_new = (overlaps[state, kept] < _ALIKE).all()
        if is_new and confirmed[state] and shares[1, state] > max(_MIN_SHARE, _MIN_EXCESS * shares[0, state]):
            kept.append(int(state))
    return kept
