"""Each target's effect in the cells of the guides that worked.

A guide that is picked for its cells' low count of one gene would lend that luck to every gene that varies
with it. So the cells are dealt into folds, and each fold's guides are judged by the other folds alone.
"""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from scident._keys import OK
from scident._scratch import stacked
from scident._stats._fdr import Z, qvalues
from scident._workers import each

from ._effects import Effects
from ._engine import Engine
from ._groups import groups_of
from ._parts import Part
from ._results import GeneTests

_FOLDS = 5
# Only a target with an effect can show which of its guides lack it.
_LEVEL = 0.05
_CLEAR_OWN_GENE = 0.001
_LEADING_GENES = 200
# A guide with under half the effect of the stronger ones costs more power than its cells bring.
_WEAK = 0.5
_MAX_CHANGE = 2


class Working(NamedTuple):
    """The tests of the targets that lost a guide, and the share of each guide's cells that were kept."""

    effects: Part
    kept: np.ndarray


def working(engine: Engine, by_own_gene: bool) -> Working:
    """Choose each target's guides by its own gene if that shows their strength, or else by its response."""
    screen = engine.settled
    carried = screen.guide_assignment.T.tocsr()
    target = screen.targets.get_indexer(screen.guides["perturbation"])
    has_choice = np.bincount(target + 1, minlength=len(screen.targets) + 1)[1:] > 1
    # The guides of an arrayed screen are wells, whose luck all folds share.
    is_pooled = screen.replicates is None or screen.replicates.paired
    wanted = np.flatnonzero(has_choice & (engine.hits["pvalue"].to_numpy() <= _LEVEL) & is_pooled)
    local = engine.local_genes[:, engine.columns]

    def kept_cells(k: int) -> np.ndarray:
        row = engine.rows[screen.targets[k]]
        return _kept(engine, row, carried[target == k], local[k].indices, by_own_gene)

    member = screen.assignment.T.tolil()
    for k, cells in zip(wanted, each(kept_cells, [*wanted], "Choosing guides", here=True), strict=True):
        member.rows[k], member.data[k] = cells.tolist(), [1.0] * len(cells)
    member = member.tocsr()
    table = screen.compare(member, screen.unmixing.diagonal()).set_axis(screen.targets)
    tested = ((table["n_cells"] < engine.table["n_cells"]) & (table["status"] == OK)).to_numpy()
    rows = np.flatnonzero(tested)
    groups = groups_of(screen, member, rows, screen.unmixing, **engine.aimed()) if len(rows) else []
    share = np.ravel(member[target].multiply(carried).sum(axis=1)) / np.maximum(carried.getnnz(axis=1), 1)
    return Working(Part(engine, table, tested, groups), np.where(np.r_[tested, False][target], share, 1))


def _kept(
    engine: Engine, row: int, guides: sparse.csr_matrix, local: np.ndarray, by_own_gene: bool
) -> np.ndarray:
    """Return those of a target's cells that carry a guide which works in the other folds."""
    group = engine.targets[row]
    tests = engine.genes.rows(row)
    genes = group.own_genes[tests.pvalue[group.own_genes] <= _CLEAR_OWN_GENE * by_own_gene]
    # One guide's response may be off target, so it takes two to show what the target does.
    n_least = 1 if len(genes) else 2
    if not len(genes):
        others = np.delete(np.arange(len(tests.pvalue)), local)
        n_leading = np.clip((qvalues(tests.pvalue[others]) <= _LEVEL).sum(), 1, _LEADING_GENES)
        genes = others[np.argsort(tests.pvalue[others], kind="stable")[:n_leading]]
    test = engine.test.cells
    cells = group.cells[test.usable[group.cells]]
    direction = np.clip(tests.change[genes], -_MAX_CHANGE, _MAX_CHANGE)
    level = tests.baseline[genes] / test.model.mean[genes] * np.exp(tests.shift)
    parts = [(x.observed[:, genes], x.expected[:, genes] * level) for _, x in test.blocks(cells)]
    observed, expected = map(np.vstack, zip(*parts, strict=True))
    signal, size = (observed - expected) @ direction, expected @ direction**2

    member = guides[:, cells]
    turn = np.argsort(np.argsort(member.argmax(axis=0).A1, kind="stable")) % _FOLDS
    is_kept = np.ones(len(cells), bool)
    for fold in range(_FOLDS):
        works = _works(member[:, turn != fold], signal[turn != fold], size[turn != fold], n_least)
        is_kept[turn == fold] = works @ member[:, turn == fold] > 0
    return np.setdiff1d(group.cells, cells[~is_kept])


def _works(member: sparse.csr_matrix, signal: np.ndarray, size: np.ndarray, n_least: int) -> np.ndarray:
    """Mark the guides that are not weak by over a standard error. ``member`` is guides by cells."""
    totals = member @ size + 1e-30
    effect = member @ signal / totals
    residual = signal - size * (effect @ member) / np.maximum(member.getnnz(axis=0), 1)
    variance = residual @ residual / size.sum() / totals
    order = np.argsort(-effect, kind="stable")
    stronger = np.cumsum((totals * effect)[order]) / np.cumsum(totals[order])
    noise = variance[order][1:] + _WEAK**2 * (variance * totals)[0] / np.cumsum(totals[order])[:-1]
    works = np.ones(len(effect), bool)
    works[order[1:]] = effect[order][1:] + np.sqrt(noise) >= _WEAK * stronger[:-1]
    # Unless enough guides show the effect, it is not known to be the target's.
    if (works & (effect > Z * np.sqrt(variance))).sum() < n_least:
        works[:] = True
    return works * 1.0


class Replaced(Effects):
    """A screen's tests, with those of some of their cells in place of some targets'."""

    def __init__(self, whole: Engine, part: Part):
        self._whole = whole
        self._part = part
        self.table = whole.table
        self.tested = whole.tested
        self.columns = whole.columns

    @property
    def weights(self) -> np.ndarray:
        """The screen's."""
        return self._whole.weights

    @cached_property
    def genes(self) -> GeneTests:
        """Every gene in each target."""
        sources = ((self._part if name in self._part.rows else self._whole, name) for name in self.rows)
        rows = ([np.asarray(x)[None] for x in own.genes.rows(own.rows[name])] for own, name in sources)
        return GeneTests(*stacked(rows, len(self.rows)))
