"""The table of ``tl.genes``, made in runs of targets, so that it need never be in memory whole."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import h5py
import numpy as np
import pandas as pd
from anndata import AnnData
from anndata.io import write_elem

from scident._effects import Effects, Listing
from scident._features import symbol_column
from scident._scratch import unload
from scident._stats._fdr import adjustment
from scident._stats._hypothesis import Hypothesis
from scident._stats._moderation import shrunken
from scident._workers import each, runs
from scident.io import write_h5ad

from ._parquet import write_parquet, written

Result = TypeVar("Result")

# Marks, in ``attrs``, a table that lacks the rows of unchanged genes.
SHORTENED = "scident_shortened"

_CHANGES = ["log2_fold_change", "standard_error", "log2_fold_change_shrunk"]
_VALUES = [*_CHANGES, "mean_control", "score", "pvalue", "qvalue", "qvalue_screen", "surely_small"]
_WITHIN = ["log2_fold_change_within", "qvalue_within", "log2_fold_change_mix"]
_TWO_GUIDES = "qvalue_two_guides"
_BLOCK_PAIRS = 2**18
# A shortened table keeps so many genes of each target, and all genes of so many targets.
LEADING_GENES = 100
_LEADING_TARGETS = 200


class GeneTable:
    """The rows that a mask of some effects' comparisons by their features marks.

    A ``listing`` adjusts them together with the rows of other effects.
    """

    def __init__(
        self, effects: Effects, wanted: np.ndarray, hypothesis: Hypothesis, listing: Listing | None = None
    ):
        self._effects = effects
        self._wanted = wanted
        self._sizes = np.where(effects.tested, wanted.sum(axis=1), wanted.any(axis=1))
        self._row = np.cumsum(effects.tested) - 1
        self._all = np.arange(len(wanted), dtype=np.int32)
        self._shown = wanted.any(axis=0, where=effects.tested[:, None])
        self._listing = listing or Listing([(effects, wanted)], hypothesis)
        self._within = effects.beside()
        self._listing_within = Listing([] if self._within is None else [(self._within, wanted)], hypothesis)
        self._names = _VALUES + ["mean"] * effects.shows_means + _WITHIN * (self._within is not None)
        if (guides := effects.two_guides) is not None:
            self._names.append(_TWO_GUIDES)
            pvalues = np.concatenate([[], *(values[wanted[k]] for k, values in guides.genes.items())])
            self._two_guides = adjustment(pvalues, self._sizes[~np.isnan(guides.pvalue)].sum())

    def __len__(self) -> int:
        return int(self._sizes.sum())

    def n_tested(self, by: str) -> pd.Series:
        """Count the tests of each ``perturbation``, or of each ``gene``."""
        effects = self._effects
        if by == "perturbation":
            return pd.Series(self._sizes * effects.tested, effects.table.index)
        counts = self._wanted.sum(axis=0, where=effects.tested[:, None])
        return pd.Series(counts, effects.names[effects.columns])

    def _rows(self, run: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the target, the gene and the values of these targets' rows."""
        effects = self._effects
        target = np.repeat(run, self._sizes[run])
        gene = np.full(len(target), -1, np.int32)
        values = np.full((len(self._names), len(target)), np.nan)
        starts = np.cumsum(self._sizes[run]) - self._sizes[run]
        has_rows = effects.tested[run] & (self._sizes[run] > 0)
        for position, start in zip(run[has_rows], starts[has_rows], strict=True):
            tests = self._listing.tests(effects, self._row[position])
            some = np.flatnonzero(self._wanted[position])
            some = some[_best_first(tests.pvalue[some], tests.change[some] ** 2 / tests.variance[some])]
            error = np.sqrt(tests.variance)
            pvalue = tests.pvalue[some]
            place = slice(start, start + len(some))
            gene[place] = some
            columns = [
                tests.change[some] / np.log(2),
                error[some] / np.log(2),
                shrunken(tests.change, error)[some] / np.log(2),
                tests.baseline[some],
                tests.score[some],
                pvalue,
                qvalue := self._listing.qvalues(effects, tests, some),
                self._listing.plain(pvalue),
                self._listing.hypothesis.is_small(tests.change, tests.variance)[some],
                *[tests.mean[some]] * ("mean" in self._names),
            ]
            columns += self._beside(position, some, columns[0], qvalue)
            for row, column in zip(values, columns, strict=True):
                row[place] = column
        return target, gene, values

    def _beside(self, target: int, genes: np.ndarray, change: np.ndarray, qvalue: np.ndarray) -> list:
        """Return the columns of the change within cell types, and of two guides agreeing."""
        effects = self._effects
        columns: list = []
        if self._within is not None:
            columns = [np.nan] * len(_WITHIN)
            if (row := self._within.rows.get(effects.table.index[target])) is not None:
                tests = self._listing_within.tests(self._within, row)
                within = tests.change[genes] / np.log(2)
                columns = [within, self._listing_within.qvalues(self._within, tests, genes), change - within]
        if (guides := effects.two_guides) is not None:
            pvalues = guides.genes.get(target)
            found = guides.pvalue[target] if pvalues is None else self._two_guides(pvalues[genes])
            columns.append(np.maximum(found, qvalue))
        return columns

    def _each(self, of_run: Callable[[np.ndarray], Result], targets: np.ndarray) -> Iterator[Result]:
        parts = [targets[run] for run in runs(len(targets), _BLOCK_PAIRS // self._wanted.shape[1])]
        for rows in each(of_run, parts, "Ranking genes", here=True):
            for effects in self._effects, self._within:
                if effects is not None and effects.tested.any():
                    unload(*effects.genes)
            yield rows

    def _frame(self, rows: Sequence[np.ndarray]) -> pd.DataFrame:
        target, gene, values = rows
        effects = self._effects
        table = pd.DataFrame(values.T, columns=self._names, copy=False)
        table["surely_small"] = table["surely_small"] == 1
        columns = effects.columns[self._shown]
        codes = np.r_[np.cumsum(self._shown) - 1, -1].astype(np.int32)[gene]
        table.insert(0, "perturbation", pd.Categorical.from_codes(target, effects.table.index.rename(None)))
        table.insert(1, "gene", pd.Categorical.from_codes(codes, effects.names[columns].tolist()))
        if symbol_column(effects.var) is not None:
            identifiers = pd.Categorical(effects.var.index[columns].tolist())
            table.insert(2, "gene_id", identifiers.take(codes, allow_fill=True))
        table["unit"] = pd.Categorical.from_codes(np.minimum(gene, 0), [effects.unit])
        table["status"] = pd.Categorical(effects.table["status"])[target]
        return table

    def blocks(self) -> Iterator[pd.DataFrame]:
        """Yield the table in runs of whole targets."""
        return (self._frame(rows) for rows in self._each(self._rows, self._all) if len(rows[0]))

    def whole(self, targets: np.ndarray | slice = slice(None)) -> pd.DataFrame:
        """Return every row of these targets, which are given by their positions, in order."""
        chosen = self._all[targets]
        ends = np.zeros(len(self._all), int)
        ends[chosen] = np.cumsum(self._sizes[chosen])
        n_rows = self._sizes[chosen].sum()
        columns = (*np.empty((2, n_rows), np.int32), np.empty((len(self._names), n_rows)))

        def fill(run: np.ndarray) -> None:
            for column, part in zip(columns, self._rows(run), strict=True):
                column[..., ends[run[-1]] - part.shape[-1] : ends[run[-1]]] = part

        for _ in self._each(fill, chosen):
            pass
        return self._frame(columns)

    def shortened(self, fdr: float, path: Path | None = None) -> pd.DataFrame:
        """Return the rows within ``fdr``, each target's first, and all rows of the strongest targets.

        With a ``path``, every row is written there, as :meth:`write_parquet` does.
        """
        effects = self._effects
        strength = np.zeros(len(self._sizes))
        tested = np.flatnonzero(effects.tested)
        # scanpy's slot ranks the targets in the same way, and needs all rows of those that it takes.
        for run, tests in effects.genes.in_runs() if len(tested) else ():
            strength[tested[run]] = np.square(tests.score).sum(axis=1, where=self._wanted[tested[run]])
        room = np.full(len(strength), LEADING_GENES)
        room[np.argsort(-strength, kind="stable")[:_LEADING_TARGETS]] = self._wanted.shape[1]
        parts = []
        for target, gene, values in written(self._each(self._rows, self._all), path, self._frame):
            starts = np.searchsorted(target, np.arange(len(room), dtype=np.int32))
            rank = np.arange(len(target)) - starts[target]
            kept = (values[_VALUES.index("qvalue")] <= fdr) | (rank < room[target])
            parts.append((target[kept], gene[kept], values[:, kept]))
        table = self._frame([*map(np.hstack, zip(*parts, strict=True))])
        if len(table) < len(self):
            table.attrs[SHORTENED] = True
        return table

    def write_parquet(self, path: Path) -> None:
        """Write every row, with a row group for each run of targets."""
        write_parquet(map(self._frame, self._each(self._rows, self._all)), path)

    def write_matrix(self, path: Path) -> None:
        """Write an h5ad file of the tested targets by genes, whose ``X`` is ``log2_fold_change``."""
        effects = self._effects
        var = effects.var.iloc[effects.columns]
        write_h5ad(AnnData(obs=effects.table[effects.tested], var=var.copy()), path, overwrite=True)
        with h5py.File(path, "r+") as file:
            write_elem(file, "X", np.zeros((0, len(var)), np.float32))
            encoding = dict(file.pop("X").attrs)
            matrix = file.create_dataset("X", (effects.tested.sum(), len(var)), np.float32)
            matrix.attrs.update(encoding)
            for run, tests in effects.genes.in_runs():
                matrix[run] = (tests.change / np.log(2)).astype(np.float32)


def _best_first(pvalue: np.ndarray, score: np.ndarray) -> np.ndarray:
    """Return the order by p-value, and then by score. One sort is ten times as fast as ``np.lexsort``."""
    order = np.argsort(pvalue)
    equal = np.diff(pvalue[order]) == 0
    tied = np.flatnonzero(np.r_[equal, False] | np.r_[False, equal])
    genes = order[tied]
    order[tied] = genes[np.lexsort([genes, -np.abs(score[genes]), pvalue[genes]])]
    return order
