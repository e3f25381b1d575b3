"""The table of ``tl.genes`` by group, made in runs of targets, so that it need never be in memory whole."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from scident._effects import Listing
from scident._keys import OK
from scident._stats._fdr import adjustment
from scident._stats._hypothesis import Hypothesis
from scident._workers import runs

from ._feature_rows import Choice, chosen, pair_rows
from ._gene_table import LEADING_GENES, SHORTENED, GeneTable
from ._parquet import written
from ._question import Question

_BLOCK_ROWS = 2**20


def feature_rows(question: Question, hypothesis: Hypothesis, choice: Choice | None = None) -> pd.DataFrame:
    """Return the table of :func:`genes`: in all cells together, or by group."""
    choice = choice or chosen()
    if question.groups is not None:
        return GroupedTable(question, hypothesis, choice).whole()
    table = GeneTable(question.whole, choice(question.whole), hypothesis).whole()
    return question.described(table, table["perturbation"])


class GroupedTable:
    """Each group's rows that a ``choice`` marks, with q-values over them all."""

    def __init__(self, question: Question, hypothesis: Hypothesis, choice: Choice):
        self.question = question
        self._parts = {name: (effects, choice(effects)) for name, effects in question.by_group.items()}
        listing = Listing(self._parts.values(), hypothesis)
        self._tables = {name: GeneTable(*part, hypothesis, listing) for name, part in self._parts.items()}
        status = question.layout["status"]
        asked = status.index.isin(question.index[choice(question.whole).any(axis=1)], level="perturbation")
        self._untested = status[asked & (status != OK)].reset_index().assign(surely_small=False)
        orders = {"perturbation": question.index, "group": status.index.unique("group")}
        self._orders = {key: names.rename(None) for key, names in orders.items()}

    def __len__(self) -> int:
        return len(self._untested) + sum(int(x.n_tested("perturbation").sum()) for x in self._tables.values())

    def plain(self, run: slice = slice(None)) -> pd.DataFrame:
        """Return the rows of a run of the comparisons, with nothing that compares the groups."""
        names = self.question.index[run]
        tables = []
        for group, (effects, _) in self._parts.items():
            table = self._tables[group].whole(np.flatnonzero(effects.table.index.isin(names)))
            table.insert(0, "group", pd.Categorical.from_codes(np.zeros(len(table), np.int8), [group]))
            tables.append(table.dropna(subset="gene") if table["gene"].hasnans else table)
        tables.append(self._untested[self._untested["perturbation"].isin(names)].copy())
        table = _in_order(tables, self._orders)
        return self.question.described(table, table["perturbation"])

    def whole(self, run: slice = slice(None)) -> pd.DataFrame:
        """Return those rows, with how the groups differ or, if they are replicates, agree."""
        question = self.question
        assert question.groups is not None
        table = self.plain(run)
        if question.reference_group is None:
            feature = question.whole.names.get_indexer(table["gene"])
            differs = np.full(len(table), np.nan)
            ends = np.searchsorted(table["perturbation"].cat.codes, np.arange(len(question.index) + 1))
            for start, stop, compared in zip(
                ends[:-1][run], ends[1:][run], question.differences[run], strict=True
            ):
                differs[start:stop] = np.r_[compared.by_gene, np.nan][feature[start:stop]]
            table["pvalue_differs"] = differs
            table["qvalue_differs"] = self._of_differences(differs)
        return with_agreement(table, question) if question.groups.are_replicates else table

    @cached_property
    def _of_differences(self) -> Callable[[np.ndarray], np.ndarray]:
        """Adjusts over the pairs of a comparison and a feature that have a row in any group."""
        question = self.question
        has_row = np.zeros((len(question.index), len(question.whole.names)), bool)
        for effects, wanted in self._parts.values():
            rows = question.index.get_indexer(effects.table.index[effects.tested])
            has_row[np.ix_(rows, effects.columns)] |= wanted[effects.tested]
        parts = (x.by_gene[row] for x, row in zip(question.differences, has_row, strict=True))
        return adjustment(np.concatenate([[], *(x[~np.isnan(x)] for x in parts)]))

    def blocks(self) -> Iterator[pd.DataFrame]:
        """Yield the table in runs of whole comparisons."""
        n_comparisons = len(self.question.index)
        return map(self.whole, runs(n_comparisons, _BLOCK_ROWS * n_comparisons // max(len(self), 1)))

    def shortened(self, fdr: float, path: Path | None = None) -> pd.DataFrame:
        """Return, in every group, the genes that lead in one, are within ``fdr`` in one, or differ within it.

        With a ``path``, every row is written there.
        """
        room = max(LEADING_GENES // len(self._orders["group"]), 1)
        parts = []
        for block in written(self.blocks(), path, lambda block: block):
            rank = block.groupby(["perturbation", "group"], observed=True).cumcount()
            is_found = (block.filter(["qvalue", "qvalue_differs"]) <= fdr).any(axis=1)
            pairs = [block[key].cat.codes for key in ("perturbation", "gene")]
            parts.append(block[(is_found | (rank < room)).groupby(pairs).transform("any")].copy())
        table = _in_order(parts, self._orders)
        if len(table) < len(self):
            table.attrs[SHORTENED] = True
        return table


def _in_order(tables: list[pd.DataFrame], orders: dict[str, pd.Index]) -> pd.DataFrame:
    """Join tables, sorted by the columns that have an order. They are emptied, to hold no column twice."""
    lengths = [len(table) for table in tables]
    labels = {key for table in tables for key in table.select_dtypes(["category", object])}

    def joined(key: str) -> pd.Series:
        parts = [
            x.pop(key) if key in x else pd.Series(np.nan, range(n))
            for x, n in zip(tables, lengths, strict=True)
        ]
        if key in labels:
            used = {name for part in parts for name in part.dropna().unique()}
            parts = [x.astype("category").cat.set_categories(orders.get(key, sorted(used))) for x in parts]
        return pd.concat([part for part in parts if len(part)] or parts[:1], ignore_index=True)

    others = dict.fromkeys(key for table in tables for key in table if key not in orders)
    columns = {key: joined(key) for key in orders}
    order = np.lexsort([column.cat.codes for column in columns.values()][::-1])
    rows = {key: (columns[key] if key in orders else joined(key)).array[order] for key in [*orders, *others]}
    return pd.DataFrame(rows, copy=False)


def with_agreement(table: pd.DataFrame, question: Question) -> pd.DataFrame:
    """Add, to rows by replicate, the change in all replicates together and how well they agree on it."""
    whole = question.whole
    overall = pair_rows(whole, table["perturbation"], whole.names.get_indexer(table["gene"]), Hypothesis())
    change = table["log2_fold_change"]
    by_feature = pd.DataFrame({"change": change, "agrees": change * overall["log2_fold_change"] > 0}).groupby(
        [table["perturbation"], table["gene"]], observed=True
    )
    return table.assign(
        overall_log2_fold_change=overall["log2_fold_change"],
        overall_standard_error=overall["standard_error"],
        n_agree=by_feature["agrees"].transform("sum").astype("Int64"),
        n_replicates=by_feature["change"].transform("count").astype("Int64"),
        spread=by_feature["change"].transform("std"),
    )
