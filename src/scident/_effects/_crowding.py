"""What a guide that does nothing shows at high MOI, once the number of guides in a cell is adjusted for.

Among cells with as many guides, one guide is there in place of another. So the adjustment takes the mean of
all guides' effects from each, and the guides that do nothing seem to do the opposite of those that work.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy import sparse, stats

from scident._keys import OK
from scident._screen import MIN_CONTROL_GUIDES, Layout
from scident._stats._fdr import two_sided

_LEVEL = 0.05
_MAX_GROUPS = 300
# At this FDR, the control guides overrule the other groups in a feature.
_OVERRULING = 0.001
_STEPS = 6
_MEDIAN_STEPS = 2


class Crowding(NamedTuple):
    """Each feature's ``change`` under a guide that does nothing, and its variance, in units of one cell's.

    ``n_own`` counts, for each group that was asked, the features in which it has an effect of its own.
    """

    change: np.ndarray | float = 0.0
    noise: float = 0.0
    n_own: np.ndarray | float = 0.0


def sampled_groups(layout: Layout) -> tuple[sparse.csr_matrix, int]:
    """Return some control guides and then targets, as groups by cells, and the number of the former."""
    members = layout.guide_assignment.T.tocsr()[layout.control_guides], layout.assignment.T.tocsr()
    parts = [sampled(layout, member) for member in members]
    return sparse.vstack(parts, "csr"), parts[0].shape[0]


def sampled(layout: Layout, member: sparse.csr_matrix) -> sparse.csr_matrix:
    """Return some of these groups that can be tested. Their cells decide, so that their names have no say."""
    rows = np.flatnonzero(layout.compare(member)["status"] == OK)
    order = np.argsort((member @ np.sin(np.arange(member.shape[1])))[rows], kind="stable")
    return member[rows[order[:: len(rows) // _MAX_GROUPS + 1]]]


def crowding(
    change: np.ndarray,
    variance: np.ndarray,
    adjustment: np.ndarray,
    size: np.ndarray,
    n_controls: int,
    of_genes: Crowding | None = None,
) -> Crowding:
    """Return each feature's mean change over the groups that show no effect of their own in it.

    The first three arrays are groups by features, with the control guides first. ``adjustment`` is what the
    covariates took from each change. A group with many effects has more that are too small to see, so it has
    little say in any feature. If all have many, the adjustment is undone, since nothing shows its need.

    Gene sets show effects that none of their genes does. Given what the same groups showed in the genes,
    each set is judged alone, so that it does not depend on the other sets.
    """
    # The last axis holds the features that are judged together.
    axis = -2 if of_genes is None else -1
    change, variance, adjustment = (np.expand_dims(x, axis) for x in (change, variance, adjustment))
    scale = np.median(variance, axis=0)
    controls = change[:n_controls]
    # One more group stands for a guide that shows nothing before the adjustment.
    idle = -adjustment.mean(axis=0, keepdims=True)
    anchor = np.median(controls if n_controls else idle, axis=0)
    # Most groups may share an effect, so the search starts from those that changed least.
    origin = anchor if n_controls >= MIN_CONTROL_GUIDES else -adjustment
    distance = ((np.square(change - origin) - variance) / scale).sum(axis=-1, keepdims=True)
    least = np.take_along_axis(change, distance.argsort(axis=0), 0)[: max((len(size) + 1) // 4, 3) - 1]
    centre = np.median(np.r_[idle, least], axis=0)
    change = np.r_[idle, change]
    error = np.sqrt(np.r_[scale[None], variance])
    size = np.r_[np.median(size), size][:, None, None]
    for step in range(_STEPS):
        score = (change - centre) / error
        own = _is_significant(score, _LEVEL)
        n_own = own.sum(axis=-1, keepdims=True) + (0 if of_genes is None else of_genes.n_own)
        say = np.broadcast_to(size / (1 + n_own), change.shape)
        if step < _MEDIAN_STEPS:
            median = np.quantile(change, 0.5, axis=0, weights=say, method="inverted_cdf")
            centre = np.where(np.abs(median - anchor) < np.abs(centre - anchor), median, centre)
        else:
            centre = np.average(change, axis=0, weights=say / np.square(1 + own * score**2))
    if n_controls >= MIN_CONTROL_GUIDES:
        spread = np.maximum(controls.var(axis=0, ddof=1), variance[:n_controls].mean(axis=0))
        score = (controls.mean(axis=0) - centre) / np.sqrt(spread / n_controls)
        centre = np.where(_is_significant(score, _OVERRULING), anchor, centre)
    if of_genes is not None:
        return of_genes._replace(change=centre.ravel())
    share = say[:, 0, 0] / say[:, 0, 0].sum()
    return Crowding(centre.ravel(), float(share**2 @ (1 / size.ravel())), n_own)


def _is_significant(score: np.ndarray, fdr: float) -> np.ndarray:
    pvalues = two_sided(score)
    return (pvalues if score.shape[-1] == 1 else stats.false_discovery_control(pvalues, axis=-1)) <= fdr
