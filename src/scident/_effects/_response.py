"""How far each cell moved the way its target moves cells, and whether that makes it a responder."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice, starmap

import numpy as np
from scipy import sparse, special, stats

from scident._screen import Matching, Reference, Screen, Stream, Whitening, combinations, membership

from ._directions import read_out
from ._space import Space

_FOLDS = 5
_MAX_CONTROLS = 4000
_ITERATIONS = 200
_MIN_SIZE = 0.01


def held_out_scores(screen: Screen, group: np.ndarray, control: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Score cells along directions that were fitted without them, free of the covariates and of depth.

    ``group`` is each cell's target among those to score, or -1. Returns each of these cells' score along its
    own target's direction, with NaN for other cells, and a sample of controls' scores along every direction.
    """
    space = Space(screen.expression(screen.common), screen.stratum, control)
    n_groups = group.max() + 1
    # Dealing each label's cells out in turn gives every fold its share.
    fold = stats.rankdata(screen.target, "ordinal").astype(int) % _FOLDS
    scored = (group >= 0) & np.isin(screen.stratum, screen.stratum[control])
    sampled = control & (np.cumsum(control) <= _MAX_CONTROLS)
    controls = np.flatnonzero(sampled)
    sample = space.values.take(sampled)
    bases = list(islice(space.axes(screen.target, fold, _FOLDS), _FOLDS))
    fitted = ((group >= 0) | control)[:, None] & (fold[:, None] != np.arange(_FOLDS))
    outside = space.norms[:, None] - space.norms_along(bases, fitted)

    # The mean of log1p rises with depth, so depth is a covariate here.
    covariates = np.c_[screen.covariates, np.log(np.maximum(screen.size, _MIN_SIZE))]
    terms = screen.stratum, np.ones(len(group)), covariates, combinations(len(group), group, screen.stratum)
    whole = Reference(control, *terms)
    slopes = sparse.csr_matrix(whole.slopes) @ space.values
    n_controls = np.maximum(whole.by_stratum.getnnz(axis=1), 1)[:, None]
    centres = space.centres(control) - whole.by_stratum @ covariates / n_controls @ slopes

    own = np.full(len(group), np.nan)
    reference = np.zeros((len(controls), n_groups))
    for k, basis in enumerate(bases):
        held_out = fold == k
        fitting = Reference(control & ~held_out, *terms)
        matching = Matching.of(membership(np.where(held_out, -1, group), n_groups), fitting)
        some = held_out[controls]
        scorer = _Scorer(
            space.values,
            space.whiten,
            basis,
            size=matching.size,
            noise=matching.noise(outside[:, k]),
            member=membership(np.where(held_out & scored, group, -1), n_groups),
            controls=controls[some],
            sample=sample[some],
            stratum=screen.stratum,
            covariates=covariates,
            centres=centres,
            slopes=slopes,
        )
        found = space.shifts(matching, np.vstack([fitting.by_stratum @ space.values, slopes]), scorer)
        own[scorer.member.indices] = np.concatenate([scores for scores, _ in found])
        reference[some] = np.hstack([scores for _, scores in found])
    return own, reference


@dataclass(frozen=True)
class _Scorer:
    """Scores one fold: the cells of ``member``, which is groups by cells, and the ``sample`` of controls."""

    values: Stream
    whiten: Whitening
    basis: np.ndarray
    size: np.ndarray
    noise: np.ndarray
    member: sparse.csr_matrix
    controls: np.ndarray
    sample: sparse.csr_matrix
    stratum: np.ndarray
    covariates: np.ndarray
    centres: np.ndarray
    slopes: np.ndarray

    def __call__(self, run: slice, shift: Callable[..., np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        weights = self.whiten.weights(_directions(shift(run), self.size[run], self.noise[run], self.basis))
        weights = np.ascontiguousarray(weights)
        origins = self.centres @ weights
        gradients = self.slopes @ weights

        def scores(cells: np.ndarray, block: sparse.csr_matrix) -> np.ndarray:
            return block @ weights - origins[self.stratum[cells]] - self.covariates[cells] @ gradients

        member = self.member[run]
        along = np.vstack(
            [np.zeros((0, len(origins.T))), *starmap(scores, self.values.blocks(member.indices))]
        )
        own = along[np.arange(member.nnz), np.repeat(np.arange(member.shape[0]), np.diff(member.indptr))]
        return own, scores(self.controls, self.sample)


def _directions(shift: np.ndarray, size: np.ndarray, noise: np.ndarray, basis: np.ndarray) -> np.ndarray:
    """Return unit rows: each shift within the shared axes, plus as much of the rest as is not noise.

    ``noise`` is what the cells add to each squared shift outside those axes.
    """
    root = np.sqrt(np.maximum(size, 1e-12))[:, None]
    shared = shift @ basis.T @ basis
    rest = shift - shared
    kept = np.clip(1 - noise / np.maximum(np.square(rest).sum(axis=1), 1e-30), 0.01, None)[:, None]
    thinned = np.vstack([read_out(row[None], np.ones((1, 1))) for row in rest * root]) / root
    # Thinning drops most of the noise, so what it leaves is scaled to carry the signal that there is.
    overlap = np.maximum((thinned * rest).sum(axis=1, keepdims=True), 1e-30)
    scale = np.minimum(kept * np.square(rest).sum(axis=1, keepdims=True) / overlap, 1)
    directions = shared + scale * thinned
    return directions / np.maximum(np.linalg.norm(directions, axis=1, keepdims=True), 1e-30)


def responder_probabilities(
    score: np.ndarray, target: np.ndarray, guide: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Fit a mixture to scores that are standard normal in cells that escaped.

    Responders are normal too, with a mean and a spread for each target and a share for each guide. Returns
    each cell's probability of having responded, and its guide's share.
    """
    target, guide = (np.unique(codes, return_inverse=True)[1] for codes in (target, guide))
    by_target: sparse.csr_matrix = membership(target, target.max() + 1)
    probability = special.expit(2 * (score - 1))
    for _ in range(_ITERATIONS):
        total = by_target @ probability + 1e-9
        mean = np.maximum(by_target @ (probability * score) / total, 0.1)[target]
        variance = np.maximum(by_target @ (probability * (score - mean) ** 2) / total, 1)[target]
        share = ((np.bincount(guide, probability) + 0.5) / (np.bincount(guide) + 1))[guide]
        # Far enough down, the wider responders would explain a score best again. That is no response.
        x = np.maximum(score, -mean / np.maximum(variance - 1, 1e-9))
        log_ratio = (x**2 - (x - mean) ** 2 / variance - np.log(variance)) / 2
        probability = special.expit(log_ratio + special.logit(share))
    return probability, share
