"""What the control guides show: how much guides differ, and which have an effect of their own."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from scident._screen import MIN_CONTROL_GUIDES, Layout
from scident._stats._fdr import simes
from scident._stats._guide_variance import GuideVariance
from scident._stats._moderation import fit_priors, posterior
from scident._workers import each

from ._cells import CellTest
from ._groups import Group, groups_of
from ._procedure import Cellwise, GuideNoise, Outcome, Procedure

# A control guide leaves the reference if it differs at this level, after Bonferroni's correction.
_OUTLIER_LEVEL = 0.01
_MAX_OUTLIER_SHARE = 0.25


def counted_guides(screen: Layout) -> np.ndarray:
    """Return the rows of the control guides that set the variance between guides; none if too few."""
    rows = screen.control_guides
    if screen.plan.unit == "cell" or len(rows) < MIN_CONTROL_GUIDES:
        return rows[:0]
    return screen.kept_guides


def with_guides(test: Procedure) -> Procedure:
    """Fit the variance between guides. Unless the plan names them, leave out those that stand apart."""
    screen = test.cells.screen
    is_open = screen.plan.excluded_guides is None
    room = int(_MAX_OUTLIER_SHARE * len(screen.control_guides)) * is_open
    status = screen.target_table()["status"]
    while len(rows := counted_guides(screen)) >= MIN_CONTROL_GUIDES:
        groups = groups_of(screen, screen.guide_assignment.T.tocsr()[rows])
        found = [*test.summaries(groups, _summary)]
        fitted = replace(test, guides=_noise(test.cells, groups, found))
        assert fitted.guides is not None
        if not room:
            return fitted
        pvalues = np.array(
            [
                simes(fitted.between_guides(group._replace(fold=fold), cells).pvalue)
                for group, fold, (cells, _) in zip(groups, fitted.guides.fold, found, strict=True)
            ]
        )
        worst = np.argsort(pvalues)[: min(room, (pvalues * len(rows) <= _OUTLIER_LEVEL).sum())]
        names = [*(screen.plan.excluded_guides or ()), *screen.guides["guide"].iloc[rows[worst]]]
        if not len(worst) or not (screen := screen.revised(excluded_guides=names)).target_table()[
            "status"
        ].equals(status):
            return fitted
        room -= len(worst)
        test = replace(
            test, cells=CellTest(screen, test.cells.columns, like=(test.cells.model, test.cells.gram))
        )
    return test


def _summary(group: Group, outcome: Outcome) -> tuple[Cellwise, list[list[float]]]:
    shifts = [[*x[:2], group.guide_load] for x in (outcome.distances[0], outcome.distances[-1])]
    return Cellwise(*outcome.cells[:2], *np.zeros((7, 0))), shifts


def guide_variance(test: CellTest, guides: list[Group], found: list[Cellwise]) -> GuideVariance:
    """Return the model of how these control guides differ, given each one's test between cells."""
    share = np.array([len(guide.cells) for guide in guides]) / test.screen.reference.sum()
    scores, variances = np.array([(x.estimate.score, x.null_variance) for x in found]).swapaxes(0, 1)
    return GuideVariance(scores, variances, share)


def _noise(
    test: CellTest, groups: list[Group], found: list[tuple[Cellwise, list[list[float]]]]
) -> GuideNoise:
    variance = guide_variance(test, groups, [cells for cells, _ in found])

    def fitted(fold: int | None) -> np.ndarray:
        likelihood = variance.likelihood(fold)
        # The tests read it by points of the grid.
        return np.asfortranarray(posterior(likelihood, fit_priors(likelihood, test.model.mean)))

    folds = [None, *range(variance.fold.max() + 1)]
    posteriors = dict(zip(folds, each(fitted, folds, "Guides", here=True), strict=True))
    return GuideNoise(posteriors, np.array([shift for _, shift in found]), variance.fold)
