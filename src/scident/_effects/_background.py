"""Taking out of each gene what a group's cells share by chance, such as a few more monocytes than usual."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy import special, stats
from sklearn.utils.extmath import randomized_svd

from scident._screen import Screen, combinations, dense, one_hot

from ._cell_level import Comparison

_SAMPLE_CELLS = 4000
_MIN_CELLS = 200
_MAX_GENES = 2000
_MIN_DETECTED = 0.05
_AXES = 15
_GENES_PER_AXIS = 10
# A gene is adjusted if that takes out this share of its variance, and never more is counted than the second.
_MIN_EXPLAINED = 0.05
_MAX_EXPLAINED = 0.85
# Between these numbers of standard errors, what may be chance fades into what must be an effect.
_FADE_GENE = (2.0, 4.0)
_FADE_BACKGROUND = (2.0, 3.0)
_ROBUST_STEPS = 4
_GROUPS_AT_ONCE = 256


class _Factors(NamedTuple):
    """A factor model of standardised genes: ``values @ readout`` are the factors' posterior means."""

    loadings: np.ndarray
    readout: np.ndarray

    @classmethod
    def fit(cls, values: np.ndarray, n_axes: int) -> _Factors:
        _, lengths, axes = randomized_svd(values, n_axes, n_iter=3, random_state=0)
        # Sampling noise lengthens each axis. This is the inverse of that bias (Baik and Silverstein 2006).
        aspect = values.shape[1] / len(values)
        excess = np.maximum(lengths**2 / len(values) - 1 - aspect, 2 * np.sqrt(aspect))
        strength = (excess + np.sqrt(np.maximum(excess**2 - 4 * aspect, 0))) / 2
        loadings = axes.T * np.sqrt(np.maximum(strength - aspect / strength, 0))
        own = np.maximum(1 - np.square(loadings).sum(axis=1, keepdims=True), 1 - _MAX_EXPLAINED)
        precision = np.eye(n_axes) + loadings.T @ (loadings / own)
        return cls(loadings, np.linalg.solve(precision, (loadings / own).T).T)

    def predict(self, values: np.ndarray) -> np.ndarray:
        """Return each gene as all the others predict it."""
        leverage = (self.loadings * self.readout).sum(axis=1)
        return (values @ self.readout @ self.loadings.T - leverage * values) / (1 - leverage)


class Background:
    r"""The ways in which genes vary together between reference cells, as a factor model.

    A group's scores are :math:`z = \Lambda u + e`, where :math:`u` is its cells' mean background. Each gene's
    :math:`\Lambda_g u` is predicted from the other genes that did not change, and taken out. How much
    variance that removes is measured on cells that the loadings did not see. If :math:`u` is larger than
    chance allows, the perturbation reaches the background, and nothing is taken out.
    """

    def __init__(self, screen: Screen, columns: np.ndarray):
        self._genes = np.zeros(0, int)
        usable = screen.reference & (screen.size > 0)
        sampled = usable & (np.cumsum(usable) <= _SAMPLE_CELLS)
        if sampled.sum() < _MIN_CELLS or screen.design.continuous:
            return
        genes = np.flatnonzero(np.isin(columns, screen.by_detection[:_MAX_GENES]))
        rates = screen.rates(columns[genes]).take(sampled)
        common = rates.getnnz(axis=0) >= _MIN_DETECTED * sampled.sum()
        n_axes = min(_AXES, common.sum() // _GENES_PER_AXIS)
        if n_axes < 1:
            return
        values = _residuals(screen, sampled, dense(rates[:, common].astype(np.float32)))
        predicted = np.empty_like(values)
        predicted[::2] = _Factors.fit(values[1::2], n_axes).predict(values[::2])
        predicted[1::2] = _Factors.fit(values[::2], n_axes).predict(values[1::2])
        self._factors = _Factors.fit(values, n_axes)
        self._genes = genes[common]
        self._explained = _explained(values, predicted)
        self._spread = np.maximum(self._factors.predict(values).std(axis=0), 1e-6)
        # These read the factors with unit variance, as the reference cells have them.
        factors = values @ self._factors.readout
        variances, rotation = np.linalg.eigh(factors.T @ factors / len(factors))
        kept = variances > 1e-6
        self._standard = self._factors.readout @ (rotation[:, kept] / np.sqrt(variances[kept]))

    def adjust(self, cells: Comparison) -> np.ndarray:
        """Take the chance background out of a comparison, in place. Return the share of variance left."""
        shares = np.ones_like(cells.score)
        if not len(self._genes) or not self._explained.any():
            return shares
        for start in range(0, len(cells.score), _GROUPS_AT_ONCE):
            place = slice(start, start + _GROUPS_AT_ONCE), self._genes
            score = cells.score[place].astype(float)
            predicted, trust = self._chance(score)
            left = 1 - trust * self._explained
            removed = cells.null_variance[place] * (1 - left)
            step = trust * predicted * np.sqrt(np.minimum(cells.null_variance[place], cells.variance[place]))
            cells.score[place] = (score - trust * predicted) / np.sqrt(left)
            cells.change[place] -= step
            cells.unmixed[place] += step
            cells.variance[place] = np.maximum(cells.variance[place] - removed, left * cells.variance[place])
            cells.null_variance[place] *= left
            shares[place] = left
        return shares

    def _chance(self, score: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return what the other genes predict for each, and how far that can be put down to chance."""
        unchanged = score * _fade(score, *_FADE_GENE)
        for _ in range(_ROBUST_STEPS):
            predicted = self._factors.predict(unchanged)
            residual = score - predicted
            unchanged = predicted + residual * _fade(residual / np.sqrt(1 - self._explained), *_FADE_GENE)
        predicted = self._factors.predict(unchanged)
        chance = stats.chi2.sf(np.square(unchanged @ self._standard).sum(axis=1), self._standard.shape[1])
        trust = _fade(np.maximum(-special.ndtri(chance), 0), *_FADE_BACKGROUND)[:, None]
        trust = trust * _fade(predicted / self._spread, *_FADE_BACKGROUND) * (self._explained > 0)
        return predicted, trust * (score != 0)


def _fade(deviate: np.ndarray, start: float, end: float) -> np.ndarray:
    """Return 1 up to ``start``, 0 from ``end``, and a line between them."""
    return np.clip((end - np.abs(deviate)) / (end - start), 0, 1)


def _residuals(screen: Screen, sampled: np.ndarray, rates: np.ndarray) -> np.ndarray:
    """Return what each cell adds to a score: its weighted rate, less its stratum's and its covariates'."""
    weight = screen.weights(0.5)[sampled, None].astype(np.float32)
    # Replicates differ by more than chance, so that is no part of the background.
    codes = combinations(sampled.sum(), screen.stratum[sampled], screen.replicate[sampled])
    strata = one_hot(codes, codes.max() + 1).astype(np.float32)

    def centred(values: np.ndarray) -> np.ndarray:
        means = strata.T @ (weight * values) / np.maximum(strata.T @ weight, 1e-30)
        return weight * (values - strata @ means)

    values = centred(rates)
    covariates = centred(screen.covariates[sampled].astype(np.float32))
    values -= covariates @ (np.linalg.pinv(covariates) @ values)
    return values / np.maximum(values.std(axis=0), 1e-12)


def _explained(values: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """Return the share of each gene's variance that a prediction removes, less one standard error."""
    left = np.square(values - predicted)
    ratio = left.mean(axis=0)
    error = (left - ratio * np.square(values)).std(axis=0) / np.sqrt(len(values))
    share = np.where(values.any(axis=0), 1 - ratio - error, 0)
    return np.where(share >= _MIN_EXPLAINED, np.minimum(share, _MAX_EXPLAINED), 0)
