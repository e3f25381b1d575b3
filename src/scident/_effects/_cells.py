"""Groups of cells against the reference, with cells as the unit."""

from __future__ import annotations

from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse

from scident._screen import Screen, combinations, membership, one_hot
from scident._stats import _score
from scident._stats._fdr import power_weights
from scident._stats._null_model import Cells, CountModel, ValueModel, Weighted, count_slopes, value_slopes
from scident._stats._score import N_BINS, N_MOMENTS, NORMAL_LIMIT, Score
from scident._stats._set_model import SetModel
from scident._workers import each, runs

# Cells are made dense in blocks of so many entries.
_BLOCK_ENTRIES = 2**21
# Dispersions and slopes are fitted to a sample of so many entries, and of so many cells at the least.
_SAMPLE_ENTRIES = 2**25
_SAMPLE_CELLS = 4000
# The shift in all genes together is taken in so many of the most detected, and in so many folds of the cells.
_BROAD_GENES = 4000
N_FOLDS = 16
# No cell weighs more than one that is so many times as deep as this quantile of the cells.
_DEEPEST = 3
_DEEP = 0.98

# The log of a factor on size factors: one for all genes, or one for each.
Offset = np.ndarray | float
Model = CountModel | ValueModel | SetModel


class Sums(NamedTuple):
    """What some cells hold.

    Attributes
    ----------
    slots, moments
        Each combination of a stratum and a replicate that occurs, and its moments by genes.
    pieces, totals
        The same for a stratum and a fold, with the first two moments of the broad genes.
    """

    slots: np.ndarray
    moments: np.ndarray
    pieces: np.ndarray
    totals: np.ndarray


class CellTest:
    """The null model of a screen's genes, and the sums of its reference.

    It is fitted unless ``like`` gives a model and its ``gram``. A model of gene sets makes those the
    features.

    Attributes
    ----------
    width, n_reference
        The number of features, and that of the reference's cells in each stratum.
    broad
        The positions, among the tested ``columns``, of the genes in which a shift is measured.
    weights
        Each gene's share of the error rate.
    slot_stratum, slot_replicate
        For each slot.
    typical
        What a cell expects of each gene, with its weight.
    gram
        Of the covariates, in the cells that their slopes were fitted to.
    """

    def __init__(self, screen: Screen, columns: np.ndarray, like: tuple[Model, np.ndarray] | None = None):
        self.screen = screen
        self.columns = columns
        self.counts = not screen.design.continuous
        self._values = screen.values(columns)
        self._scaling = np.minimum(
            _DEEPEST * np.quantile(screen.size[screen.size > 0], _DEEP) / np.exp(screen.log_size), 1
        )
        self._log_size = screen.log_size + np.log(self._scaling)
        self._stratum = stratum = screen.stratum
        strata = membership(stratum, stratum.max() + 1)
        self._covariates = screen.covariates - (strata @ screen.covariates / strata.sum(axis=1).A)[stratum]
        self._slot = combinations(len(stratum), stratum, screen.replicate)
        first = np.unique(self._slot, return_index=True)[1]
        self.slot_stratum = stratum[first]
        self.slot_replicate = screen.replicate[first]
        ranked = screen.by_detection[np.isin(screen.by_detection, screen.common)]
        self.broad = np.flatnonzero(np.isin(columns, ranked[:_BROAD_GENES]))
        n_cells = min(np.median(screen.assignment.getnnz(axis=0)), screen.reference.sum())
        self.weights = power_weights(n_cells * screen.detected[columns])
        self._block_cells = max(_BLOCK_ENTRIES // len(columns), 1)
        self.usable = screen.size > 0
        self.model, self.gram = like or self._fit()
        self.width = len(self.model.mean)
        self.are_sets = isinstance(self.model, SetModel)
        if self.are_sets:
            self.broad = self.broad[:0]
            self.weights = np.ones(self.width)
        self._scale = self.model.typical**-0.5
        self.typical = np.bincount(stratum) @ self.model.typical / len(stratum)

        reference = np.flatnonzero(screen.reference & self.usable)
        reference = reference[np.argsort(stratum[reference], kind="stable")]
        self.n_reference = np.bincount(stratum[reference], minlength=strata.shape[0])
        self._fold = np.zeros(len(stratum), int)
        self._fold[reference] = np.arange(len(reference)) % N_FOLDS
        self.reference, self._bins = self._sum_reference(reference)
        self._by_stratum = self.by_stratum(self.reference.slots, self.reference.moments)

    def _fit(self) -> tuple[Model, np.ndarray]:
        screen = self.screen
        n_cells = max(_SAMPLE_ENTRIES // len(self.columns), _SAMPLE_CELLS)
        cells = np.flatnonzero(self.usable)
        slopes, gram = self._slopes(cells, n_cells)
        strata = membership(self._stratum, self._stratum.max() + 1)
        if not self.counts:
            sums = self._values.sum(lambda part, block: _seen_sums(strata[:, part], block.toarray()))
            return ValueModel(sums[0] / np.maximum(sums[1], 1), slopes), gram
        sums = sparse.vstack([strata, sparse.csr_matrix(screen.reference * 1.0)], "csr") @ self._values
        rate = sums[:-1] / np.maximum(strata @ screen.size, 1e-30)[:, None]
        exposure = strata @ (screen.size * screen.reference)
        level = (sums[-1] + 0.5) / (exposure @ rate + 0.5)
        mean = level * (exposure @ rate) / max(exposure.sum(), 1e-30)
        sample = self._read(cells[:n_cells])

        def fitted(run: slice) -> CountModel:
            part = sample._replace(values=sample.values[:, run])
            return CountModel.fit(rate[:, run], level[run], mean[run], part, slopes[:, run])

        parts = each(fitted, self._gene_runs(sample), "Fitting the genes")
        return CountModel(*map(np.hstack, zip(*parts, strict=True))), gram

    def _slopes(self, cells: np.ndarray, n_cells: int) -> tuple[np.ndarray, np.ndarray]:
        """Fit them within the largest groups of one label and stratum, so that they take up no effect."""
        screen = self.screen
        if not self._covariates.shape[1]:
            return np.zeros((0, len(self.columns)), np.float32), np.zeros((0, 0))
        group = screen.alike[cells]
        chosen = np.argsort(-np.bincount(group)[group], kind="stable")[:n_cells]
        group = combinations(len(chosen), group[chosen])
        sample = self._read(cells[chosen])._replace(stratum=group)
        member = membership(group, group.max() + 1)
        centred = sample.covariates - (member @ sample.covariates / member.sum(axis=1).A)[group]
        fit = count_slopes if self.counts else value_slopes

        def fitted(run: slice) -> np.ndarray:
            return fit(sample._replace(values=sample.values[:, run], covariates=centred))

        slopes = np.hstack([*each(fitted, self._gene_runs(sample), "Fitting the covariates")])
        return slopes, centred.T @ centred + np.eye(centred.shape[1])

    def _gene_runs(self, sample: Cells) -> list[slice]:
        return runs(len(self.columns), _BLOCK_ENTRIES // len(sample.stratum))

    def _read(self, cells: np.ndarray) -> Cells:
        terms = self._stratum[cells], self._log_size[cells], self._covariates[cells]
        values = self._values.read(cells)
        if (self._scaling[cells] < 1).any():
            values = sparse.diags(self._scaling[cells], dtype=np.float32) @ values
        return Cells(values, *terms)

    def holding(self, cells: np.ndarray) -> CellTest:
        """Return this test with the counts of these cells in memory, if they are few."""
        other = copy(self)
        other._values = self._values.holding(cells)
        return other

    def blocks(self, cells: np.ndarray) -> Iterator[tuple[slice, Weighted]]:
        """Yield runs of these cells, with what they observed and expect."""
        for run in runs(len(cells), self._block_cells):
            yield run, self.model.weighted(self._read(cells[run]))

    def residuals(self, cells: np.ndarray, genes: np.ndarray) -> np.ndarray:
        """Return these cells by some of the tested genes, less their own mean."""
        parts = [(block.observed[:, genes], block.expected[:, genes]) for _, block in self.blocks(cells)]
        observed, expected = map(np.vstack, zip(*parts, strict=True))
        return observed - expected * (observed.sum(axis=0) / (expected.sum(axis=0) + 1e-30))

    def label_residuals(self, member: sparse.csr_matrix) -> np.ndarray:
        """Return roughly what each group's residuals in the broad genes sum to, from their plain counts."""
        model = self.model
        assert not isinstance(model, SetModel)
        sums = member @ self.screen.values(self.columns[self.broad])
        exposure = member.multiply(self.screen.size) @ one_hot(self._stratum, len(self.n_reference))
        scale = 1 if isinstance(model, ValueModel) else model.weight[:, self.broad].mean(axis=0)
        return np.nan_to_num(sums - exposure @ model.centre[:, self.broad]) * scale

    def _sums(self, cells: np.ndarray, fold: np.ndarray, kept: list | None) -> Sums:
        slots, slot = np.unique(self._slot[cells], return_inverse=True)
        pieces, piece = np.unique(self._stratum[cells] * N_FOLDS + fold, return_inverse=True)
        moments = np.zeros((len(slots), N_MOMENTS, self.width))
        totals = np.zeros((len(pieces), 2, len(self.broad)), np.float32)
        for run, block in kept or self.blocks(cells):
            _score.add_moments(*block, slot[run], moments)
            _score.add_totals(*block[:2], self.broad, piece[run], totals)
        if isinstance(self.model, SetModel):
            self.model.settle(moments)
        return Sums(slots, moments, pieces, totals)

    def _histograms(
        self, cells: np.ndarray, genes: np.ndarray, kept: list | None
    ) -> tuple[np.ndarray, np.ndarray]:
        strata, row = np.unique(self._stratum[cells], return_inverse=True)
        bins = np.zeros((len(strata), len(genes), N_BINS, 3), np.float32)
        scale = self._scale[np.ix_(strata, genes)]
        for run, block in kept or self.blocks(cells):
            _score.add_bins(*block[:2], genes, row[run], scale, bins)
        return strata, bins

    def _sum_reference(self, cells: np.ndarray) -> tuple[Sums, np.ndarray]:
        def summed(run: slice) -> tuple[Sums, np.ndarray, np.ndarray]:
            kept = [*self.blocks(cells[run])]
            bins = self._histograms(cells[run], np.arange(self.width), kept)
            return self._sums(cells[run], self._fold[cells[run]], kept), *bins

        n_strata = len(self.n_reference)
        slots = np.unique(self._slot[cells])
        moments = np.zeros((len(slots), N_MOMENTS, self.width))
        totals = np.zeros((n_strata * N_FOLDS, 2, len(self.broad)), np.float32)
        bins = np.zeros((n_strata, self.width, N_BINS, 3), np.float32)
        for part, strata, found in each(
            summed, runs(len(cells), 2 * self._block_cells), "Summing the reference"
        ):
            moments[slots.searchsorted(part.slots)] += part.moments
            totals[part.pieces] += part.totals
            bins[strata] += found
        return Sums(slots, moments, np.arange(len(totals)), totals), bins

    def by_stratum(self, slots: np.ndarray, moments: np.ndarray) -> np.ndarray:
        """Add up the slots of each stratum that occurs."""
        first = np.unique(self.slot_stratum[slots], return_index=True)[1]
        return moments if len(first) == len(slots) else np.add.reduceat(moments, first)

    def resized(self, sums: np.ndarray, shift: Offset, genes: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Return sums as they would be if the log of each size factor were higher by ``shift``.

        Continuous values are lower by that much.
        """
        if not np.any(shift):
            return sums
        shift = np.broadcast_to(shift, self.width)[genes]
        if isinstance(self.model, ValueModel):
            return _score.lowered(sums, shift)
        return _score.resized(sums, np.exp(shift), self.model.exponent[genes])

    def moments(self, cells: np.ndarray, shift: Offset) -> tuple[np.ndarray, np.ndarray]:
        """Return the slots of any cells, and their moments."""
        cells = cells[self.usable[cells]]
        sums = self._sums(cells, 0 * cells, None)
        return sums.slots, self.resized(sums.moments, shift)

    def sides(self, cells: np.ndarray) -> Sides:
        """Sum those of these cells that have a reference. They are wholly inside it, or wholly outside."""
        inside = bool(self.screen.reference[cells[0]])
        cells = cells[self.usable[cells]]
        n_own = np.bincount(self._stratum[cells], minlength=len(self.n_reference))
        n_rest = self.n_reference - inside * n_own
        cells = cells[n_rest[self._stratum[cells]] > 0]
        cells = cells[np.argsort(self._stratum[cells], kind="stable")]
        stratum = self._stratum[cells]
        # A cell is dealt to a fold that holds a reference cell of its stratum.
        start = (np.cumsum(self.n_reference) - self.n_reference)[stratum]
        dealt = start + (np.arange(len(cells)) - start) % np.minimum(self.n_reference[stratum], N_FOLDS)
        kept = [*self.blocks(cells)] if len(cells) <= self._block_cells else None
        own = self._sums(cells, self._fold[cells] if inside else dealt % N_FOLDS, kept)
        rest = self._by_stratum[np.flatnonzero(self.n_reference).searchsorted(np.unique(stratum))]
        totals = self.reference.totals[own.pieces]
        if inside:
            rest = _less(rest, self.by_stratum(own.slots, own.moments), self.counts)
            totals = _less(totals, own.totals, self.counts)
        return Sides(self, cells, inside, own, rest, totals, kept)


def _seen_sums(member: sparse.csr_matrix, values: np.ndarray) -> np.ndarray:
    return np.array([member @ np.nan_to_num(values), member @ np.isfinite(values)])


def _less(whole: np.ndarray, part: np.ndarray, counts: bool) -> np.ndarray:
    """Subtract sums. What only rounding leaves is zero."""
    left = whole - part
    return left * ((left if counts else np.abs(left)) > 64 * np.finfo(left.dtype).eps * np.abs(whole))


@dataclass(frozen=True)
class Sides:
    """A group's sums, and those of its reference by stratum and by piece. A ``shift`` resizes the group."""

    test: CellTest
    cells: np.ndarray
    inside: bool
    own: Sums
    rest: np.ndarray
    rest_totals: np.ndarray
    kept: list | None

    def score(self, shift: Offset = 0) -> Score:
        """Compare the sides in every gene."""
        test = self.test
        own = self.test.resized(test.by_stratum(self.own.slots, self.own.moments), shift)
        return _score.score(own, self.rest, test.model.dispersion, test.counts)

    def tails(self, z: np.ndarray, score: Score, shift: Offset) -> np.ndarray:
        """Turn standardised scores into normal deviates; large ones by their permutation distribution."""
        genes = np.flatnonzero(np.abs(z) > NORMAL_LIMIT)
        if not len(genes):
            return z
        strata, own = self.test._histograms(self.cells, genes, self.kept)
        rest = np.array([self.test._bins[k].take(genes, axis=0) for k in strata])
        if self.inside:
            rest -= own
        if np.any(shift):
            totals = own[..., 1:].transpose(0, 2, 3, 1).reshape(-1, 2, len(genes))
            totals = self.test.resized(totals, shift, genes)
            own[..., 1:] = totals.reshape(-1, N_BINS, 2, len(genes)).transpose(0, 3, 1, 2)
        exact = _score.tails(z[genes], np.sqrt(score.variance[genes]) * score.precision[genes], own, rest)
        if np.any(shift) and not self.test.counts:
            # A shift's error can take values past the end of what any shuffle would give.
            exact = np.clip(exact, -np.abs(z[genes]), np.abs(z[genes]))
        z = z.copy()
        z[genes] = exact
        return z

    def folds(self, shift: Offset = 0) -> np.ndarray:
        """Return the score against the reference's same fold, and its precision, as folds by broad genes."""
        own = self.test.resized(self.own.totals, shift, self.test.broad)
        found = np.zeros((2, N_FOLDS, own.shape[2]), np.float32)
        _score.add_fold_scores(own, self.rest_totals, self.own.pieces % N_FOLDS, found)
        return found

    def by_slot(self, shift: Offset) -> tuple[tuple[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]:
        """Return the slots and moments of the group, and of all the reference that is not in it."""
        slots, moments = self.test.reference[:2]
        if self.inside:
            moments = moments.copy()
            place = slots.searchsorted(self.own.slots)
            moments[place] = _less(moments[place], self.own.moments, self.test.counts)
        return (self.own.slots, self.test.resized(self.own.moments, shift)), (slots, moments)
