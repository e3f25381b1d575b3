"""A question's rows for each feature: in all cells together, or by group."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import pandas as pd

from scident._effects import Effects, Listing
from scident._keys import OK
from scident._stats._fdr import adjustment
from scident._stats._hypothesis import Hypothesis

from ._gene_table import GeneTable
from ._question import Question

# Marks, as some effects' comparisons by their features, the rows to give.
Choice = Callable[[Effects], np.ndarray]


def chosen(listed: np.ndarray | None = None, pairs: tuple[pd.Index, np.ndarray] | None = None) -> Choice:
    """Choose all rows, those of the ``listed`` features, or ``pairs`` of a comparison and a feature."""

    def wanted(effects: Effects) -> np.ndarray:
        marks = np.full(effects.measured.shape, pairs is None)
        if listed is not None:
            marks &= np.isin(effects.columns, listed)
        if pairs is not None:
            place = np.array(
                [effects.table.index.get_indexer(pairs[0]), pd.Index(effects.columns).get_indexer(pairs[1])]
            )
            marks[*place[:, (place >= 0).all(axis=0)]] = True
        return marks & effects.measured

    return wanted


def pair_rows(effects: Effects, names: pd.Series, genes: np.ndarray, hypothesis: Hypothesis) -> pd.DataFrame:
    """Return the estimate and the test of each of some comparisons in one gene, or NaN."""
    row = pd.Index([*effects.rows]).get_indexer(names)
    column = pd.Index(effects.columns).get_indexer(genes)
    known = (row >= 0) & (column >= 0)
    change, variance, score, baseline = values = np.full((4, len(row)), np.nan)
    if known.any():
        tests = effects.genes
        parts = tests.change, tests.variance, tests.score, tests.baseline
        values[:, known] = [x[row[known], column[known]] for x in parts]
    columns = {
        "log2_fold_change": change / np.log(2),
        "standard_error": np.sqrt(variance) / np.log(2),
        "mean_control": baseline,
        "pvalue": hypothesis.pvalues(change, variance, score),
        "surely_small": hypothesis.is_small(change, variance),
    }
    return pd.DataFrame(columns, names.index)


def feature_rows(question: Question, hypothesis: Hypothesis, choice: Choice | None = None) -> pd.DataFrame:
    """Return the table of :func:`genes`."""
    choice = choice or chosen()
    if question.groups is None:
        table = GeneTable(question.whole, choice(question.whole), hypothesis).whole()
        return question.described(table, table["perturbation"])
    table = rows_by_group(question, hypothesis, choice)
    if question.reference_group is None:
        feature = question.whole.names.get_indexer(table["gene"])
        differs = np.full(len(table), np.nan)
        ends = np.searchsorted(table["perturbation"].cat.codes, np.arange(len(question.index) + 1))
        for start, stop, compared in zip(ends[:-1], ends[1:], question.differences, strict=True):
            differs[start:stop] = np.r_[compared.by_gene, np.nan][feature[start:stop]]
        once = ~table.duplicated(["perturbation", "gene"]).to_numpy() & ~np.isnan(differs)
        table["pvalue_differs"] = differs
        table["qvalue_differs"] = adjustment(differs[once])(differs)
    return with_agreement(table, question) if question.groups.are_replicates else table


def rows_by_group(question: Question, hypothesis: Hypothesis, choice: Choice) -> pd.DataFrame:
    """Return each group's rows, with q-values over them all."""
    parts = {name: (effects, choice(effects)) for name, effects in question.by_group.items()}
    listing = Listing(parts.values(), hypothesis)
    status = question.layout["status"]
    asked = status.index.isin(question.index[choice(question.whole).any(axis=1)], level="perturbation")
    untested = status[asked & (status != OK)].reset_index().assign(surely_small=False)
    tables = []
    for name, part in parts.items():
        table = GeneTable(*part, hypothesis, listing).whole()
        table.insert(0, "group", pd.Categorical.from_codes(np.zeros(len(table), np.int8), [name]))
        tables.append(table.dropna(subset="gene") if table["gene"].hasnans else table)
    tables.append(untested)
    orders = {"perturbation": question.index, "group": status.index.unique("group")}
    table = _in_order(tables, {key: names.rename(None) for key, names in orders.items()})
    return question.described(table, table["perturbation"])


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
