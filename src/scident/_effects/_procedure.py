"""The test of one group of cells in every gene, and in all genes together."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeVar

import numpy as np

from scident._scratch import stacked
from scident._screen import membership
from scident._stats._distance import Distance, between_folds, between_guides, between_samples
from scident._stats._fdr import Z, deviate, simes, two_sided
from scident._stats._moderation import ERRATIC_SHARE, VARIANCES, fit_priors, posterior, typical
from scident._stats._normalisation import RESOLUTION, size_shift
from scident._stats._regression import Pseudobulk, Regression
from scident._stats._units import Estimate, Replicated, with_replicates, with_unit
from scident._workers import each, runs

from ._cells import CellTest, Offset, Sides
from ._crowding import Crowding, crowding, sampled, sampled_groups
from ._finer_types import FinerTypes
from ._groups import NO_GENES, Group, groups_of
from ._results import GeneTests
from ._samples import compared
from ._shifts import ShiftSpace

Summary = TypeVar("Summary")

_LEVEL = 0.05
# Of the hit test's error rate, this share goes to the shift in all genes, whose p-value falls the faster.
BROAD_WEIGHT = 0.25
# The prior of the variance between replicates is fitted to this many groups at most.
_PRIOR_GROUPS = 20
# A task holds groups with about so many cells, each in one gene.
_TASK_ENTRIES = 2**23
NO_INFORMATION = 1e6


class GuideNoise(NamedTuple):
    """What the control guides say of the differences between guides.

    Attributes
    ----------
    posteriors
        Genes by ``VARIANCES``: from all the guides, under the key ``None``, and without each fold.
    shifts, fold
        Guides by views by what :func:`between_guides` takes, and each guide's fold.
    """

    posteriors: Mapping[int | None, np.ndarray]
    shifts: np.ndarray
    fold: np.ndarray


class Cellwise(NamedTuple):
    """One group's genes, with cells as the unit. Means are over what the null model expects.

    ``null_variance`` is that of the change if there is none, and ``unmixed`` is what was taken out of the
    change as due to other groups in the same cells.
    """

    estimate: Estimate
    null_variance: np.ndarray
    mean: np.ndarray
    baseline: np.ndarray
    step: np.ndarray
    reference_step: np.ndarray
    cell_variance: np.ndarray
    reference_variance: np.ndarray
    unmixed: np.ndarray


class Shift(NamedTuple):
    """A group's shift in the broad genes: its ``folds``, with each one's share of it, in units of one cell.

    ``size`` is the number of cells whose mean would be as precise.
    """

    folds: np.ndarray
    share: np.ndarray
    size: float


class Outcome(NamedTuple):
    """All that the test of one group found. ``shift`` is whitened, and lacks the target's own genes.

    ``discounted`` is the part of each gene's change that was put down to the size factors or to finer types.
    """

    tests: GeneTests
    cells: Cellwise
    shift: Shift
    distances: list[Distance]
    discounted: np.ndarray


class _Between(NamedTuple):
    samples: Pseudobulk
    regression: Regression
    alpha: np.ndarray


_Estimator = Callable[[Offset], tuple[Cellwise, Estimate, _Between | None]]


@dataclass(frozen=True)
class Procedure:
    """The one test that every analysis is made of.

    Attributes
    ----------
    guides
        ``None`` if guides are not a unit.
    priors
        Of the variance between replicates, for paired groups and for others. Without one,
        such groups are tested between cells.
    finer
        Only where the strata hold inferred cell types.
    """

    cells: CellTest
    space: ShiftSpace
    guides: GuideNoise | None = None
    priors: Mapping[bool, np.ndarray] = field(default_factory=dict)
    crowding: Crowding = field(default_factory=Crowding)
    finer: FinerTypes | None = None

    def with_crowding(self, of_genes: Crowding | None = None) -> Procedure:
        """Measure what a guide that does nothing shows, which is then taken out of every group."""
        screen = self.cells.screen
        if not screen.plan.adjust_for_guides:
            return self
        member, n_controls = sampled_groups(screen)
        if not member.nnz:
            return self
        groups = groups_of(screen, member)
        found = self.summaries(groups, lambda _, x: (x.tests.change + x.tests.shift, x.tests.variance))
        change, variance = map(np.array, zip(*found, strict=True))
        adjustment = np.array([group.imbalance for group in groups]) @ self.cells.model.slopes
        size = np.array([group.size for group in groups])
        return replace(self, crowding=crowding(change, variance, adjustment, size, n_controls, of_genes))

    def of_control_guides(self) -> tuple[GeneTests, np.ndarray] | None:
        """Return the tests of some control guides and their numbers of cells, if there are any."""
        screen = self.cells.screen
        member = sampled(screen, screen.guide_assignment.T.tocsr()[screen.kept_guides])
        if not member.shape[0]:
            return None
        return self.whole(groups_of(screen, member)), member.getnnz(axis=1)

    def with_priors(self, groups: Sequence[Group]) -> Procedure:
        """Fit the priors that these groups need. Donors differ far more than their responses do."""

        def likelihood(group: Group) -> np.ndarray:
            assert group.replication is not None
            sides = self.cells.sides(group.cells)
            return Pseudobulk.likelihood(*compared(sides, group.replication, self.crowding.change)[:2])

        priors = dict(self.priors)
        for paired, some in self.for_priors(groups).items():
            found = np.stack([*each(likelihood, some, "Replicates")])
            priors[paired] = fit_priors(found, self.cells.model.mean, ERRATIC_SHARE * (not paired))
        return replace(self, priors=priors)

    def for_priors(self, groups: Sequence[Group]) -> dict[bool, list[Group]]:
        """Return some of the paired groups, and some of the others, unless their prior is fitted already."""
        kinds = {True, False} - self.priors.keys()
        alike = {
            paired: [x for x in groups if x.replication and x.replication.paired == paired]
            for paired in kinds
        }
        return {paired: some[:: len(some) // _PRIOR_GROUPS + 1] for paired, some in alike.items() if some}

    def estimator(self, group: Group) -> tuple[Sides, list[tuple[float, Sides]], _Estimator]:
        """Sum a group's cells and those of the groups that share them. Return its test, given an offset."""
        sides = self.cells.sides(group.cells)
        others = [(weight, self.cells.sides(cells)) for weight, cells in group.others]
        taken, borrowed = _taken(sides, group, others, self.crowding.change)

        def genes(offset: Offset) -> tuple[Cellwise, Estimate, _Between | None]:
            cells = self._between_cells(group, sides, taken, borrowed, offset)
            estimate = self.between_guides(group, cells)
            return cells, *self._between_replicates(group, sides, cells, estimate, offset)

        return sides, others, genes

    def run(self, group: Group) -> Outcome:
        """Test one group."""
        sides, others, genes = self.estimator(group)
        offset = self.crowding.change
        # A response changes the cells' totals, so the size factors are corrected once a gene has changed.
        cells, estimate, between = genes(offset)
        shift = uncertainty = 0.0
        if self.cells.screen.is_sized_by_counts and simes(estimate.pvalue / self.cells.weights) <= _LEVEL:
            abundance = self.cells.model.mean * (cells.mean + cells.baseline)
            shift, uncertainty = size_shift(estimate.change, estimate.variance, abundance)
            cells, estimate, between = genes(offset + shift)
            estimate = estimate.widened(uncertainty)

        explained = (
            0 * estimate.change if self.finer is None else self.finer.share(group.cells, *estimate[:2])
        )
        if explained.any():
            score = estimate.score * (1 - explained)
            estimate = estimate._replace(score=score, pvalue=two_sided(score))

        moved = _folds(sides, shift, group, others, offset)
        found = []
        local = group.local_genes
        for without in [NO_GENES, local][: 1 + bool(len(local))]:
            kept = ~np.isin(self.cells.broad, without)
            whitened = moved._replace(folds=self.space(moved.folds * kept))
            distances = self._distances(group, whitened, between, kept)
            pvalues = np.delete(estimate.pvalue / self.cells.weights, without)
            any_gene = float(simes(pvalues)) if len(pvalues) else 1
            pvalue = any_gene if explained.any() else _joined(any_gene, distances)
            found.append((any_gene, pvalue, *self._effect(whitened, distances, pvalue)))

        whole = [*found[0][:2], found[-1][1], *found[0][2:], *found[-1][2:]]
        # Where many genes respond, the size factors have an error that all genes share.
        tests = self.tests(cells, estimate, whole, shift, uncertainty + min(abs(shift), RESOLUTION) ** 2)
        return Outcome(tests, cells, whitened, distances, shift + explained * estimate.change)

    def tests(
        self, cells: Cellwise, estimate: Estimate, whole: list[float], shift: float, uncertainty: float
    ) -> GeneTests:
        """Return a group's results. ``whole`` has those of all its features together."""
        unit = self.cells.model.mean
        return GeneTests(
            *estimate,
            unit * cells.mean * np.exp((estimate.change - cells.estimate.change) * self.cells.counts),
            unit * cells.baseline,
            unit * cells.step,
            cells.cell_variance,
            cells.reference_variance,
            np.maximum(estimate.variance - cells.estimate.variance, 0),
            *np.array([*whole, shift, uncertainty, np.median(cells.reference_step / (cells.step + 1e-150))]),
        )

    def inflation(self, group: Group) -> float:
        """Return the factor by which covariates, and other groups in its cells, raise a group's variance."""
        return (1 + self._slope_noise(group)) * abs(group.inflation)

    def _slope_noise(self, group: Group) -> float:
        """Return the variance that the covariates' slopes add to a change, over that of the cells."""
        noise = float(group.imbalance @ np.linalg.solve(self.cells.gram, group.imbalance))
        return max(noise, self.crowding.noise) * group.size

    def _between_cells(
        self, group: Group, sides: Sides, taken: np.ndarray, borrowed: np.ndarray, shift: Offset
    ) -> Cellwise:
        score = sides.score(shift)
        own, rest = score[:2]
        inflation = self.inflation(group)
        baseline = np.maximum(rest.mean - taken, 0) if self.cells.counts else rest.mean - taken
        null_variance = score.variance * inflation
        silent = null_variance <= 0
        z = (own.mean - baseline) / np.sqrt(np.where(silent, np.inf, null_variance))
        z = sides.tails(z, score, shift)
        if self.cells.counts:
            # Half a count is added to the lower side, and as much to the other, which keeps the sign.
            floor = np.where(own.mean < baseline, own.step, rest.step) / 2 + 1e-12
            # Taking out other targets leaves their noise in the baseline, which matters beside a large rise.
            floor += np.maximum(np.sqrt(borrowed) - baseline, 0)
            raised = baseline + floor
            change = np.log((own.mean + floor) / raised)
            unmixed = np.log(raised / (rest.mean + floor))
            counting = own.step / (own.mean + floor)
            of_reference = np.maximum(rest.step / raised + rest.spread, borrowed / (raised**2 * inflation))
            null_variance = null_variance / (score.pooled**2 + 1e-150)
        else:
            change, unmixed, counting, of_reference = own.mean - baseline, -taken, 0 * taken, rest.spread
        variance = np.clip((counting + own.spread + of_reference) * inflation, 1e-12, NO_INFORMATION)
        return Cellwise(
            Estimate(change, variance, z, two_sided(z)),
            np.where(silent, NO_INFORMATION, null_variance),
            own.mean,
            baseline,
            own.step,
            rest.step,
            own.spread * inflation,
            of_reference * inflation,
            unmixed,
        )

    def between_guides(self, group: Group, cells: Cellwise) -> Estimate:
        """Add the variance between guides, if they are a unit."""
        if self.guides is None:
            return cells.estimate
        change, variance, score = cells.estimate[:3]
        weights = self.guides.posteriors[group.fold]
        variance = variance + group.guide_load * (weights @ VARIANCES)
        return with_unit(change, variance, score, group.guide_load / cells.null_variance, weights)

    def _between_replicates(
        self, group: Group, sides: Sides, cells: Cellwise, estimate: Estimate, shift: Offset
    ) -> tuple[Estimate, _Between | None]:
        if group.replication is None or (prior := self.priors.get(group.replication.paired)) is None:
            return estimate, None
        samples, regression, replicate = compared(sides, group.replication, shift)
        likelihood = samples.likelihood(regression)
        alpha = typical(posterior(likelihood, prior))
        change, sampling, load = samples.coefficient(regression, alpha)
        change = np.where(cells.null_variance < NO_INFORMATION, change - cells.unmixed, 0)
        each_sample = samples.errors(regression, alpha, group.replication.paired)
        errors = membership(replicate, replicate.max() + 1) @ (each_sample.weight * each_sample.residual)
        fit = Replicated(change, sampling, load, likelihood, errors, group.replication.own.sum())
        return with_replicates(estimate, fit, prior, self.cells.are_sets), _Between(
            samples, regression, alpha
        )

    def _distances(
        self, group: Group, shift: Shift, between: _Between | None, kept: np.ndarray
    ) -> list[Distance]:
        """Test the shift in each view. It must stand out between cells, guides and replicates."""
        noise = abs(group.inflation) / shift.size
        if between is not None:
            broad = self.cells.broad
            mean, step, spread = (x[:, broad] for x in between.samples[:3])
            variance = step + spread + between.alpha[broad]
            weight = 1 / np.median(variance / np.median(variance, axis=0), axis=1)
            samples = self.space((mean - 1) * self.cells.typical[broad] * kept)
        distances = []
        for k, view in enumerate(self.space.views(group.target)):
            bias = self._slope_noise(group) * noise
            found = between_folds(view(shift.folds), shift.share, noise, bias, view.spectrum)
            if self.guides is not None:
                others = self.guides.shifts[self.guides.fold != group.fold, k]
                found = between_guides(found, group.guide_load, others)
            if between is not None:
                coarse = between_samples(view(samples), weight, between.regression)
                found = Distance(min(found.square, coarse.square), *np.maximum(found[1:], coarse[1:]))
            distances.append(found)
        return distances

    def _effect(self, shift: Shift, distances: list[Distance], pvalue: float) -> tuple[float, float, float]:
        """Return the shift's length in standard deviations of the reference, with its interval.

        No test of so many cells reaches a deviate ``z`` unless the length is about ``z`` standard errors.
        That is the floor for a response of a few genes, which the noise of all the others would hide.
        """
        # The shift along some axes is a lower limit for the whole shift.
        ends = np.max([distance.interval(Z) for distance in distances], axis=0)
        ends = np.sqrt(np.maximum(ends, 0)) / self.space.spread(shift.folds.sum(axis=0))
        z = float(deviate(np.array(pvalue)))
        least = np.array([np.sqrt(max(z * z - 1, 0)), z - Z, z + Z]) / np.sqrt(shift.size)
        effect, low, high = np.maximum(ends, least)
        return effect, low if pvalue < _LEVEL else 0.0, high

    def summaries(
        self, groups: Sequence[Group], summarise: Callable[[Group, Outcome], Summary]
    ) -> Iterator[Summary]:
        """Test each group, and keep only what ``summarise`` makes of the outcome."""
        n_entries = len(self.cells.columns) * sum(len(group.cells) for group in groups)
        parts = runs(len(groups), _TASK_ENTRIES * len(groups) // max(n_entries, 1))

        def tested(run: slice) -> list[Summary]:
            cells = np.concatenate([group.cells for group in groups[run]])
            test = replace(self, cells=self.cells.holding(cells))
            return [summarise(group, test.run(group)) for group in groups[run]]

        for found in each(tested, parts, "Testing genes"):
            yield from found

    def whole(self, groups: Sequence[Group]) -> GeneTests:
        """Return all the results of one group or more."""
        found = self.summaries(groups, lambda _, outcome: [x[None] for x in outcome.tests.compact()])
        return GeneTests(*stacked(found, len(groups)))


def _joined(any_gene: float, distances: list[Distance]) -> float:
    """Return the hit test's p-value, by Simes' rule with weights (Benjamini and Hochberg 1997)."""
    broad = float(simes(np.array([distance.pvalue for distance in distances])))
    return min(any_gene / (1 - BROAD_WEIGHT), broad / BROAD_WEIGHT, max(any_gene, broad))


def _taken(sides: Sides, group: Group, others: list[tuple[float, Sides]], offset: Offset) -> np.ndarray:
    """Return what other groups in the same cells take from the baseline, and the variance of that."""
    taken, variance = np.zeros((2, sides.test.width))
    for weight, other in [(group.inflation - 1, sides), *others] if others else ():
        score = other.score(offset)
        taken += weight * (score.own.mean - score.rest.mean)
        variance += weight**2 * score.variance
    return np.array([taken, variance])


def _folds(
    sides: Sides, shift: float, group: Group, others: list[tuple[float, Sides]], offset: Offset
) -> Shift:
    def of(sides: Sides, shift: Offset) -> Shift:
        scores, precision = sides.folds(shift)
        sizes = (precision / sides.test.typical[sides.test.broad]).mean(axis=1)
        size = max(float(sizes.sum()), 1e-3)
        return Shift(scores / size, sizes / size, size)

    own = of(sides, offset + shift)
    linked = [(group.inflation - 1, sides), *others] if others else ()
    return own._replace(folds=own.folds + sum(weight * of(other, offset).folds for weight, other in linked))
