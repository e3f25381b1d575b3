"""How far each cell moved the way its target moves cells, and whether that makes it a responder."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import sparse, special, stats

from scident._screen import Matching, Reference, Screen, Stream, Whitening, combinations, membership
from scident._stats._distance import Spectrum
from scident._workers import each, runs

from ._directions import AXIS_GROUPS, read_out, shared_axes

_FOLDS = 5
_MAX_CONTROLS = 4000
_SAMPLE_CELLS = 30_000
_GRAM_CELLS = 500
_GROUPS_AT_ONCE = 64
_ITERATIONS = 200
_MIN_SIZE = 0.01


def held_out_scores(screen: Screen, group: np.ndarray, control: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Score cells along directions that were fitted without them, free of the covariates and of depth.

    ``group`` is each cell's target among those to score, or -1. Returns each of these cells' score along its
    own target's direction, with NaN for other cells, and a sample of controls' scores along every direction.
    """
    # The mean of log1p rises with depth, so depth is a covariate here.
    covariates = np.c_[screen.covariates, np.log(np.maximum(screen.size, _MIN_SIZE))]
    terms = screen.stratum, np.ones(len(group)), covariates, combinations(len(group), group, screen.stratum)
    scorer = _Scorer.of(screen.expression(screen.common), Reference(control, *terms))
    n_groups = group.max() + 1
    # Dealing each label's cells out in turn gives every fold its share.
    fold = stats.rankdata(screen.target, "ordinal").astype(int) % _FOLDS
    scored = (group >= 0) & np.isin(screen.stratum, screen.stratum[control])
    controls = np.flatnonzero(control)[:_MAX_CONTROLS]
    own = np.full(len(group), np.nan)
    reference = np.zeros((len(controls), n_groups))
    for held_out in fold == np.arange(_FOLDS)[:, None]:
        fitted = membership(np.where(held_out, -1, group), n_groups)
        member = membership(np.where(held_out & scored, group, -1), n_groups)
        some = held_out[controls]
        matching = Matching.of(fitted, Reference(control & ~held_out, *terms))
        own[member.indices], reference[some] = scorer.fold(matching, member, controls[some])
    return own, reference


@dataclass(frozen=True)
class _Scorer:
    """Log expression, its whitening, and what the controls expect of a cell by its stratum and covariates."""

    values: Stream
    whiten: Whitening
    spectrum: Spectrum
    controls: Reference
    centres: np.ndarray
    slopes: np.ndarray

    @classmethod
    def of(cls, values: Stream, controls: Reference) -> _Scorer:
        sample = values.take_as_read(np.arange(values.shape[0]) < _SAMPLE_CELLS)
        strata = controls.strata[:_SAMPLE_CELLS]
        whiten = Whitening(sample, strata)
        some = sample[:_GRAM_CELLS].toarray() - strata[:_GRAM_CELLS] @ whiten.centres
        slopes = sparse.csr_matrix(controls.slopes) @ values
        sums = controls.by_stratum @ values - controls.by_stratum @ controls.covariates @ slopes
        centres = sums / np.maximum(controls.by_stratum.getnnz(axis=1), 1)[:, None]
        return cls(values, whiten, Spectrum.of(whiten(some)), controls, centres, slopes)

    def fold(
        self, matching: Matching, member: sparse.csr_matrix, controls: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Score the cells of ``member``, which is groups by cells, and some controls, along these shifts."""
        of_reference = np.vstack([matching.reference.by_stratum @ self.values, self.slopes])
        root = np.sqrt(matching.size)[:, None]
        sample = self.values.read(controls)

        def shifts(rows: np.ndarray | slice) -> np.ndarray:
            return self.whiten(matching.rows(rows).shift(self.values, of_reference)) * root[rows]

        basis = shared_axes(shifts(np.argsort(-matching.size, kind="stable")[:AXIS_GROUPS]), self.spectrum)

        def scores(run: slice) -> tuple[np.ndarray, np.ndarray]:
            weights = self.whiten.weights(_directions(shifts(run), self.spectrum.first, basis))
            own = [
                self._along(weights[:, [k]], cells, self.values.read(cells))[:, 0]
                for k, cells in enumerate(row.indices for row in member[run])
            ]
            return np.concatenate(own), self._along(weights, controls, sample)

        parts = runs(len(root), _GROUPS_AT_ONCE)
        own, reference = zip(*each(scores, parts, "Scoring the cells"), strict=True)
        return np.concatenate(own), np.hstack(reference)

    def _along(self, weights: np.ndarray, cells: np.ndarray, block: sparse.csr_matrix) -> np.ndarray:
        expected = (self.centres @ weights)[self.controls.stratum[cells]]
        return block @ weights - expected - self.controls.covariates[cells] @ (self.slopes @ weights)


def _directions(shift: np.ndarray, noise: float, basis: np.ndarray) -> np.ndarray:
    """Return unit rows: each shift within the shared axes, plus as much of the rest as is not noise.

    Shifts are in standard errors, and ``noise`` is what the cells add to their squared length.
    """
    shared = shift @ basis.T @ basis
    rest = shift - shared
    kept = np.clip(1 - noise / np.maximum(np.square(rest).sum(axis=1), 1e-30), 0.01, None)[:, None]
    thinned = np.vstack([read_out(row[None], np.ones((1, 1))) for row in rest])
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
