"""Whether a target's cells are rarer than they started out, with the control guides as the null."""

from __future__ import annotations

import numpy as np
import pandas as pd

from scident._screen import MIN_CONTROL_GUIDES, membership
from scident._stats._contrast import signed_deviance
from scident._stats._fdr import two_sided
from scident._stats._guide_variance import GuideVariance
from scident._stats._moderation import implied_variance, posterior, vague_prior
from scident._stats._units import Estimate, with_unit

# The guides within so many standard deviations of the median are taken as neutral.
_TYPICAL = 4
_MEDIAN_DEVIATION = 0.6745
# One variance serves all targets, so its grid must be finer than the genes'.
_SPREADS = np.geomspace(1e-5, 100, 100)
# Before the control guides are seen: the chances that they differ as typical guides do, less, or in any way.
_CHANCES = np.array([0.9, 0.099, 0.001])


def fitness(
    counts: np.ndarray, step: np.ndarray, weight: np.ndarray, target: np.ndarray, between_guides: bool
) -> pd.DataFrame:
    """Return each target's ``change`` in natural logs, with its ``error`` and ``pvalue``.

    Parameters
    ----------
    counts, step
        Guides by samples, such as the library or a day, and what one count adds in each sample.
    weight
        The weight of each sample's log in the change. They sum to zero.
    target
        Each guide's, as a number, or -1 for a control guide.
    between_guides
        Whether a change must exceed the differences between guides, and not only the noise of counting.
    """
    member = membership(target, target.max() + 1)
    own = member @ counts
    size = counts.sum(axis=1)
    controls = (target < 0) & (size > 0)
    found = cells = _against(own, counts[controls].sum(axis=0), step, weight)
    pvalue = cells.pvalue
    if between_guides:
        neutral, weights = _drift(counts, step, weight, controls)
        weights = np.tile(weights, (len(own), 1))
        own_load = member @ size**2 / np.maximum(member @ size, 1e-30) ** 2

        def compared(guides: np.ndarray) -> Estimate:
            change, variance, score, _ = _against(own, counts[guides].sum(axis=0), step, weight)
            load = own_load + np.square(size[guides] / size[guides].sum()).sum()
            wider = variance + load * (weights @ _SPREADS)
            return with_unit(
                change, wider, score, load / implied_variance(change, variance, score), weights, _SPREADS
            )

        # A target must differ from the controls, and stand out the same way among the neutral guides.
        found = compared(controls)
        stands_out = compared(neutral)
        pvalue = np.where(stands_out.score * cells.score > 0, np.maximum(stands_out.pvalue, pvalue), 1)
    return pd.DataFrame({"change": found.change, "error": np.sqrt(found.variance), "pvalue": pvalue})


def _drift(
    counts: np.ndarray, step: np.ndarray, weight: np.ndarray, controls: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Mark the neutral guides, and return the posterior of the variance between their changes.

    They are the control guides or, if those are few, all guides that changed about as most did.
    """

    def fitted(guides: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        found = _against(counts[guides], counts[guides].sum(axis=0) - counts[guides], step, weight)
        noise = implied_variance(*found[:3])
        share = counts[guides].sum(axis=1) / counts[guides].sum()
        model = GuideVariance(found.score[:, None], noise[:, None], share, _SPREADS)
        return model.likelihood()[0], vague_prior(np.median(noise)[None], _SPREADS)[0]

    typical = counts.sum(axis=1) > 0
    found = _against(counts[typical], counts.sum(axis=0), step, weight)
    noise = implied_variance(*found[:3]) + _SPREADS[:, None]
    deviations = np.abs(found.change - np.median(found.change)) / np.sqrt(noise)
    typical[typical] = deviations[(np.median(deviations, axis=1) <= _MEDIAN_DEVIATION).argmax()] <= _TYPICAL
    of_typical = posterior(*fitted(typical))
    if controls.sum() < MIN_CONTROL_GUIDES:
        return typical, of_typical
    likelihood, vague = fitted(controls)
    less = posterior(of_typical[::-1].cumsum()[::-1], vague)
    return controls, posterior(likelihood, _CHANCES @ [of_typical, less, vague])


def _against(own: np.ndarray, rest: np.ndarray, step: np.ndarray, weight: np.ndarray) -> Estimate:
    """Compare rows of counts with others, allowing only for counting."""
    means = np.vstack([own.T, np.broadcast_to(rest, own.shape).T])
    weights = np.broadcast_to(np.r_[weight, -weight][:, None], means.shape)
    steps = np.broadcast_to(np.r_[step, step][:, None], means.shape)
    raised = means + steps / 2
    change = (weights * np.log(raised)).sum(axis=0)
    score = signed_deviance(weights, means, steps, 0 * means)
    score *= score * change > 0
    return Estimate(change, (weights**2 * steps / raised).sum(axis=0), score, two_sided(score))
