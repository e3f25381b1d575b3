"""Mean correlation coefficients between two embeddings of the same cells."""

from __future__ import annotations

from typing import Literal

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import linear_sum_assignment
from scipy.stats import rankdata

from scident._arguments import require_choice

from ._arrays import embedding

Method = Literal["pearson", "spearman"]


def _unit_columns(x: np.ndarray, method: Method = "pearson") -> np.ndarray:
    require_choice("method", method, ("pearson", "spearman"))
    x = rankdata(x, axis=0) if method == "spearman" else x
    centred = (x - x.mean(axis=0)) * (np.ptp(x, axis=0) > 0)
    norms = np.linalg.norm(centred, axis=0)
    return centred / np.where(norms > 0, norms, 1)


def correlations(a: ArrayLike, b: ArrayLike, *, method: Method = "pearson") -> np.ndarray:
    """Return the correlation of each axis of ``a`` (rows) with each of ``b``; 0 for a constant axis."""
    first = embedding("a", a)
    return _unit_columns(first, method).T @ _unit_columns(embedding("b", b, len(first)), method)


def mcc(a: ArrayLike, b: ArrayLike, *, method: Method = "pearson") -> float:
    """Score whether two embeddings have the same axes, by the mean correlation coefficient (MCC).

    Axes are matched one to one so that their mean absolute correlation is largest. 1 means the same axes, in
    any order and with any signs.

    >>> x = np.random.default_rng(0).normal(size=(50, 3))
    >>> round(mcc(x, -x[:, ::-1]), 6)
    1.0
    """
    strength = np.abs(correlations(a, b, method=method))
    return float(strength[linear_sum_assignment(strength, maximize=True)].mean())


def linear_correlations(source: ArrayLike, target: ArrayLike, *, method: Method = "pearson") -> np.ndarray:
    """Correlate each axis of ``target`` with its least-squares prediction; NaN for a constant axis."""
    x = _unit_columns(embedding("source", source))
    y = _unit_columns(embedding("target", target, len(x)))
    predicted = x @ np.linalg.lstsq(x, y, rcond=None)[0]
    values = (_unit_columns(predicted, method) * _unit_columns(y, method)).sum(axis=0)
    return np.where(y.any(axis=0), values, np.nan)


def linear_mcc(source: ArrayLike, target: ArrayLike, *, method: Method = "pearson") -> float:
    """Score how much of one embedding a linear map of another can reproduce, from 0 to 1.

    It is the mean correlation of each axis of ``target`` with its least-squares prediction.

    Constant axes of ``target`` are left out, so padding an embedding with them gains nothing. If all are
    constant, the result is NaN. The regression is scored in sample, where ``p`` unrelated axes on ``n``
    cells give about ``sqrt(p / n)``.
    """
    values = linear_correlations(source, target, method=method)
    return float("nan") if np.isnan(values).all() else float(np.nanmean(values))


def cmcc(background: ArrayLike, salient: ArrayLike, *, method: Method = "pearson") -> float:
    """Score how much of the salient block can be predicted from the background. Lower is cleaner.

    It is :func:`linear_mcc` from background to salient, called cMCC-P with Pearson's correlation and cMCC-S
    with Spearman's. Pass perturbed cells only.
    """
    return linear_mcc(background, salient, method=method)


def delta_mcc(
    background: ArrayLike,
    salient: ArrayLike,
    true_background: ArrayLike,
    true_salient: ArrayLike,
    *,
    method: Method = "pearson",
) -> float:
    """Score how well the true blocks of simulated cells were recovered. 1 is a full recovery with no leak.

    It is the mean :func:`linear_mcc` from each fitted block to its true one, minus the mean from each fitted
    block to the other true one. Pass perturbed cells only.
    """
    scores = [
        [linear_mcc(fitted, true, method=method) for true in (true_background, true_salient)]
        for fitted in (background, salient)
    ]
    return (scores[0][0] + scores[1][1] - scores[0][1] - scores[1][0]) / 2
