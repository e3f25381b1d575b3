"""Whether a target changed the mix of the kinds of cell, and which kinds moved. No counts are read."""

from __future__ import annotations

from collections.abc import Callable
from copy import copy
from typing import NamedTuple

import numpy as np
from scipy import sparse

from scident._keys import OK
from scident._screen import Layout, Matching, Reference, combinations, dense, membership

from ._abundance_cells import NO_INFORMATION, KindCounts, Odds, predicted_shares
from ._abundance_units import ReplicateCounts, guide_posterior, widen
from ._guide_level import MIN_GUIDES, usable_guides
from ._tails import qvalues, simes, two_sided

# A kind that differs from the others at this level is no longer used to measure them by.
_STEADY_LEVEL = 0.02
# With fewer guides than this, their number in a cell says more about which they are than about the cell.
_MANY_GUIDES = 20
_BINS_PER_DOUBLING = 4
_ACTIVE_LEVEL = 0.05


class MixTests(NamedTuple):
    """Targets by kinds, with changes in natural logs. All but ``n_cells`` are NaN for an untested target.

    Attributes
    ----------
    share, share_control
        The kind's share of the target's cells and of its reference, with the same weights on the strata.
    change, variance, pvalue
        The log odds ratio of the kind against the other ``steady`` kinds. Of two kinds, each is measured
        against the other. A kind that neither side has gets no change, and a p-value of 1.
    any_kind
        For each target, the p-value for the mix being unchanged.
    steady
        Marks the kinds that are taken to be unchanged. They are more than half of those that occur.
    status
        For each target, the status of ``Layout.compare`` among the cells that have a kind.
    """

    n_cells: np.ndarray
    share: np.ndarray
    share_control: np.ndarray
    change: np.ndarray
    variance: np.ndarray
    pvalue: np.ndarray
    any_kind: np.ndarray
    unit: str
    steady: np.ndarray
    status: np.ndarray

    @property
    def informative(self) -> np.ndarray:
        """Mark the kinds for which there was something to compare."""
        return self.variance < NO_INFORMATION


def mix_tests(layout: Layout, kind: np.ndarray) -> MixTests:
    """Test the share of each kind in each target. ``kind`` numbers the layout's cells; -1 leaves one out."""
    counted = np.ones(len(layout.guides), bool)
    tests = _tests(layout, kind, counted)
    # Among cells with so many guides, those of an active target would crowd out the guide that is tested.
    if _counts_guides(layout) and (active := qvalues(tests.any_kind) <= _ACTIVE_LEVEL).any():
        return _tests(layout, kind, ~layout.guides["perturbation"].isin(layout.targets[active]).to_numpy())
    return tests


def _counts_guides(layout: Layout) -> bool:
    return layout.moi == "high" and len(layout.guides) >= _MANY_GUIDES


def _tests(layout: Layout, kind: np.ndarray, counted: np.ndarray) -> MixTests:
    """At high MOI, cells are compared with those that have as many of the ``counted`` guides."""
    unmixing = layout.unmixing
    kinds = membership(kind, kind.max() + 1).T.tocsr()
    kind = np.where(layout.terms().weight > 0, kind, -1)
    layout = _comparable(layout, kind >= 0, counted)
    member = _within(layout.assignment.T, kind >= 0)
    status = layout.compare(member, unmixing.diagonal())["status"].to_numpy()
    tested = np.flatnonzero(status == OK)
    terms = layout.terms((kind >= 0) * 1.0)
    guides = _control_guides(layout, terms)
    unit = "replicate" if layout.replicates is not None else "cell" if guides is None else "guide"

    n_cells = dense(member @ kinds).astype(int)
    values = np.full((5, *n_cells.shape), np.nan)
    any_kind = np.full(len(status), np.nan)
    steady = np.zeros(n_cells.shape, bool)
    if len(tested):
        predicted = predicted_shares(terms, kinds)
        matching = Matching.of(member, terms)
        counts = KindCounts(matching, member, kinds, predicted, unmixing)
        if guides is not None:
            between_guides = _between_guides(guides, terms, kinds, predicted)
            concentration = matching.rows(tested).concentration(layout.guide_assignment)[:, None]
        if layout.replicates is not None:
            samples = ReplicateCounts(
                layout, layout.replicates, member[tested], kinds, predicted, counts.tilt[tested]
            )

        def compare(rows: np.ndarray, against: np.ndarray) -> Odds:
            odds = counts.odds(tested[rows], against)
            if guides is not None:
                odds = widen(odds, concentration[rows], between_guides)
            return odds if layout.replicates is None else samples.widen(odds, rows, against)

        occurs = (counts.share + counts.baseline)[tested] > 0
        odds, steady[tested], any_kind[tested] = _against_steady_kinds(compare, occurs)
        shares = counts.share[tested], counts.baseline[tested]
        values[:, tested] = *shares, odds.change, odds.variance, two_sided(odds.score)
    share, share_control, change, variance, pvalue = values
    return MixTests(n_cells, share, share_control, change, variance, pvalue, any_kind, unit, steady, status)


def _against_steady_kinds(
    compare: Callable[[np.ndarray, np.ndarray], Odds], occurs: np.ndarray
) -> tuple[Odds, np.ndarray, np.ndarray]:
    """Set aside the kind that differs most from the others, and test again, while most kinds remain.

    Return the last tests, the kinds that remain, and Simes' p-value of the first tests, which chose nothing.
    """
    steady = occurs.copy()
    rows = np.arange(len(steady))
    odds = compare(rows, steady)
    informative = odds.variance < NO_INFORMATION
    informative[:, 0] |= ~informative.any(axis=1)
    any_kind = simes(np.where(informative, two_sided(odds.score), np.nan))
    while True:
        evidence = np.abs(odds.score[rows]) * steady[rows]
        has_room = 2 * (steady[rows].sum(axis=1) - 1) > occurs[rows].sum(axis=1)
        moved = has_room & (two_sided(evidence.max(axis=1)) < _STEADY_LEVEL)
        rows = rows[moved]
        if not len(rows):
            return odds, steady, any_kind
        steady[rows, evidence[moved].argmax(axis=1)] = False
        for array, part in zip(odds, compare(rows, steady[rows]), strict=True):
            array[rows] = part


def _within(member: sparse.spmatrix, cells: np.ndarray) -> sparse.csr_matrix:
    member = sparse.csr_matrix(member.multiply(cells))
    member.eliminate_zeros()
    return member


def _comparable(layout: Layout, kept: np.ndarray, counted: np.ndarray) -> Layout:
    """Return the layout with only the kept cells in its reference, and with the strata that a mix needs."""
    layout = copy(layout)
    layout.reference = layout.reference & kept
    # A kind that takes up more guides, or in which more are detected, would seem to grow under each of them.
    if _counts_guides(layout):
        n_guides = layout.guide_assignment @ counted
        bins = np.round(_BINS_PER_DOUBLING * np.log2(1 + n_guides)).astype(int)
        layout.stratum = combinations(len(bins), layout.stratum, bins)
    return layout


def _control_guides(layout: Layout, terms: Reference) -> sparse.csr_matrix | None:
    """Return the control guides with enough cells, as guides by cells, or ``None`` if they are too few."""
    member = _within(layout.guide_assignment.T.tocsr()[layout.guides["is_control"].to_numpy()], terms.cells)
    enough = usable_guides(layout, member, terms)
    return member[enough] if enough.sum() >= MIN_GUIDES else None


def _between_guides(
    guides: sparse.csr_matrix, terms: Reference, kinds: sparse.csr_matrix, predicted: np.ndarray
) -> np.ndarray:
    n_guides = guides.shape[0]
    apart = sparse.identity(n_guides, format="csr")
    counts = KindCounts(Matching.of(guides, terms), guides, kinds, predicted, apart)
    odds = counts.odds(np.arange(n_guides), np.ones(counts.share.shape, bool))
    return guide_posterior(odds, guides.getnnz(axis=1) / terms.cells.sum())
