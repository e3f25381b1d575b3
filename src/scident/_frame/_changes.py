"""The table that programmes are found in: each label's change in each gene, with its noise."""

from __future__ import annotations

from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from scident._effects import Engine, GeneTests
from scident._scratch import unload
from scident._screen import Whitening

from ._shared_noise import shared_slopes

_UNKNOWN = 1e6
_RARE_GENE_LEVEL = 0.05
# The background is never taken to explain more of a gene's variance between cells than this.
_MAX_EXPLAINED = 0.9
# The controls' variance is the median over this many targets' tests.
_REFERENCE_LABELS = 500


class Changes(NamedTuple):
    r"""Rows by genes, where a row is a label or, last of all, the controls.

    A row's log change :math:`\eta` is measured with the variance ``counting`` :math:`e^{-\eta}` + ``cells`` +
    ``between``, and with an error ``slopes @ b`` that is shared between genes: by chance, its cells have the
    mean background :math:`b`, whose variance on each axis is one over ``n_cells``.

    Attributes
    ----------
    change
        The natural log of the fold change, with half a count added.
    ratio
        The fold change itself, which may be zero.
    counting, cells, between
        The variance that is due to counting, to cells differing, and to guides or replicates differing.
    slopes
        Genes by background axes: the change in the log rate for one standard deviation.
    mixing
        The same for the axes in which targets move the cells, if a cell has several. By chance, a row's cells
        carry more of another target. That adds to its error, but must not pass for background: a programme
        lies along it.
    n_cells
        For each row.
    relative
        Whether the size factors come from these counts, so that a response can shift all of its row.
    """

    change: np.ndarray
    ratio: np.ndarray
    counting: np.ndarray
    cells: np.ndarray
    between: np.ndarray
    slopes: np.ndarray
    mixing: np.ndarray
    n_cells: np.ndarray
    relative: bool


class ChangeTable:
    """The changes of an engine's tested targets. Only the rows that are asked for are ever in memory.

    Attributes
    ----------
    columns
        The positions of the common genes, and of any that clearly changed.
    n_cells
        For each target.
    """

    def __init__(self, engine: Engine, whiten: Whitening):
        self._tests = tests = engine.genes
        least = reduce(np.minimum, (run.pvalue.min(axis=0) for _, run in tests.in_runs()))
        changed = least < _RARE_GENE_LEVEL / tests.pvalue.size
        self._kept = np.flatnonzero(changed | np.isin(engine.columns, engine.screen.common))
        self.columns = engine.columns[self._kept]
        self.n_cells = engine.table["n_matched"][engine.tested].to_numpy(float)
        self._n_controls = engine.settled.reference.sum()
        self._slopes, self._mixing = shared_slopes(engine.screen, self.columns, whiten)
        some = np.arange(len(self.n_cells))[:: -(-len(self.n_cells) // _REFERENCE_LABELS)]
        self._ratio_of_controls, self._counting_of_controls, self._of_controls = self._controls(some)
        self._local_genes = engine.local_genes[engine.tested][:, self.columns]
        self._relative = engine.design.size_factor_key is None

    def _controls(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the controls' ratio, and their variance that is due to counting and to cells differing.

        The ratio is 1, or 0 in a gene that they lack, where changes are measured from half a count.

        A few controls that lack a gene's highest cells give it both a low mean and a low variance. So their
        cells' variance is pooled with that of a typical target.
        """
        tests = self._tests
        step = self._take(tests.count_step, rows) * tests.reference_step[rows, None]
        seen = self._take(tests.baseline, rows)
        baseline = np.maximum(seen, step / 2) + 1e-30
        ratio, counting = (np.median(x / baseline, axis=0) for x in (seen, step))
        own = np.maximum(np.median(self._take(tests.reference_variance, rows), axis=0) - counting, 0)
        per_cell = np.median(self._take(tests.cell_variance, rows) * self.n_cells[rows, None], axis=0)
        share = self._n_controls / (self._n_controls + np.median(self.n_cells[rows]))
        return ratio, counting, share * own + (1 - share) * per_cell / self._n_controls

    def _take(self, table: np.ndarray, rows: np.ndarray) -> np.ndarray:
        values = table[rows][:, self._kept]
        unload(table)
        return values

    def rows(self, rows: np.ndarray) -> Changes:
        """Return the targets at these positions, and the controls."""
        return self._of(self._tests, rows, self.n_cells[rows], self._local_genes[rows].toarray())

    def of_others(self, tests: GeneTests, n_cells: np.ndarray) -> Changes:
        """Return the same for groups that aim at no gene, such as control guides."""
        return self._of(tests, np.arange(len(n_cells)), n_cells, np.zeros((len(n_cells), 1), bool))

    def _of(self, cells: GeneTests, rows: np.ndarray, n_cells: np.ndarray, local: np.ndarray) -> Changes:
        take = partial(self._take, rows=rows)
        change = take(cells.change)
        count_step = take(cells.count_step)
        n_cells = np.append(n_cells, self._n_controls)
        # A gene that no control has is given half a count.
        least = count_step * n_cells[:-1, None] / self._n_controls / 2
        baseline = np.maximum(take(cells.baseline), least) + 1e-30
        of_cells = np.vstack([take(cells.cell_variance), self._of_controls])
        explained = np.square(self._slopes).sum(axis=1) / n_cells[:, None]
        # What a guide does to its own gene and those around it is no part of the response.
        own = np.pad(local, ((0, 1), (0, 0)))

        def with_controls(values: np.ndarray, value: np.ndarray | float) -> np.ndarray:
            return np.vstack([values, np.full(values.shape[1], value)], dtype=np.float32)

        return Changes(
            change=with_controls(change, 0),
            ratio=with_controls(take(cells.mean) / baseline, self._ratio_of_controls),
            counting=with_controls(count_step / baseline, self._counting_of_controls),
            cells=np.maximum(of_cells - explained, (1 - _MAX_EXPLAINED) * of_cells)
            + np.where(own, _UNKNOWN, 1e-12).astype(np.float32),
            between=with_controls(take(cells.unit_variance), 0),
            slopes=self._slopes,
            mixing=self._mixing,
            n_cells=n_cells,
            relative=self._relative,
        )
