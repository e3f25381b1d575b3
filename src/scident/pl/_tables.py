"""Reading the tables that the figures draw, and choosing their rows."""

from __future__ import annotations

from collections.abc import Hashable, Iterable

import numpy as np
import pandas as pd

from scident._arguments import listing
from scident._keys import with_caution
from scident._labels import Labels, as_list, label_text, match_labels

from ._style import short


def flat(table: pd.DataFrame, source: str, *columns: str) -> pd.DataFrame:
    """Return a table with its index as columns, or say that it is not what ``source`` returns."""
    if not isinstance(table, pd.DataFrame):
        raise TypeError(f"Found a {type(table).__name__} in place of a table. Pass that of scident.{source}.")
    if named := [name for name in table.index.names if name is not None and name not in table]:
        table = table.reset_index(named)
    if missing := [column for column in columns if column not in table]:
        raise ValueError(f"The table has no column {listing(missing)}. Pass that of scident.{source}.")
    return table


def require_result(result: object, source: str, attribute: str) -> None:
    """Refuse anything but what ``source`` returns."""
    if isinstance(result, pd.DataFrame) or not hasattr(result, attribute):
        raise TypeError(f"Found a {type(result).__name__}. Pass all that scident.{source}(...) returned.")


def feature_of(table: pd.DataFrame) -> str:
    """Say what a table's rows measure."""
    return next((name for name in ("protein", "signature") if name in getattr(table, "columns", ())), "gene")


def as_genes(table: pd.DataFrame) -> pd.DataFrame:
    """Return a table of proteins or of signatures as if they were genes."""
    return table if (feature := feature_of(table)) == "gene" else table.rename(columns={feature: "gene"})


def measure(table: pd.DataFrame, of_controls: str) -> str:
    """Word what is drawn for what the table's rows are compared with."""
    if "reference_group" in table and len(table):
        return (
            of_controls.replace(" from controls", "")
            + f", less that in {short(table['reference_group'].iloc[0], 20)}"
        )
    references = table["reference"].unique() if "reference" in table else ["controls"]
    return of_controls.replace(
        "controls", short(references[0], 20) if len(references) == 1 else "the reference"
    )


def named(argument: str, wanted: Labels, column: pd.Series | pd.Index, where: str) -> list:
    """Return the values of a column that the user named, in the user's order."""
    values = {label_text(value): value for value in column.dropna().unique()}
    return [values[text] for text in match_labels(argument, wanted, filter(None, values), where)]


def named_targets(table: pd.DataFrame, perturbations: Labels) -> list:
    """Return the targets that the user named."""
    return named("perturbations", perturbations, table["perturbation"], "the table's targets")


def named_genes(table: pd.DataFrame, genes: Labels) -> list:
    """Return the genes that the user named, by symbol or by identifier."""
    wanted = as_list(genes)
    if "gene_id" in table:
        rows = table[table["gene_id"].isin(wanted)]
        symbols = dict(zip(rows["gene_id"], rows["gene"], strict=True))
        wanted = [symbols.get(name, name) for name in wanted]
    return named("genes", wanted, table["gene"], "the tested genes")


def one_group(table: pd.DataFrame, group: Hashable | None) -> pd.DataFrame:
    """Return the rows of the group that the user named, which a table of several groups needs."""
    if "group" not in table:
        if group is not None:
            raise ValueError(f"group={group!r}, but the table has no groups. Run its analysis with groupby.")
        return table
    groups = table["group"].unique() if group is None else named("group", group, table["group"], "its groups")
    if len(groups) > 1:
        raise ValueError(f"The table is by group. Pass one of these as group: {listing(groups)}.")
    return table[table["group"].isin(groups)]


def rows_of(table: pd.DataFrame, column: str, values: Iterable[object]) -> pd.DataFrame:
    """Return the rows with these values, in the values' order, with the column as plain objects."""
    order = pd.Index(list(values), dtype=object)
    part = table[table[column].isin(order)].astype({column: object})
    return part.iloc[order.get_indexer(part[column]).argsort(kind="stable")].reset_index(drop=True)


def row_names(table: pd.DataFrame, column: str = "perturbation") -> pd.Series:
    """Name each row's target, with its group if the table is by group."""
    names = table[column].astype(str)
    if column == "programme" and "caution" in table:
        names = names.combine(table["caution"], with_caution)
    return names + " in " + table["group"].astype(str) if "group" in table else names


def row_noun(table: pd.DataFrame) -> str:
    """Say what :func:`row_names` names."""
    return "target and group" if "group" in table else "target"


def evidence(tests: pd.DataFrame) -> pd.Series:
    """Return each test's -log10 p."""
    return -np.log10(tests["pvalue"].astype(float).clip(1e-300))


def prominence(tests: pd.DataFrame) -> pd.Series:
    """Return what makes a gene a leading one: the size of its shrunk log2 fold change, times -log10 p.

    With few donors, the p-value alone picks small and steady changes. The size alone picks rare genes.
    """
    change = tests.get("log2_fold_change_shrunk", tests["log2_fold_change"])
    return change.astype(float).abs() * evidence(tests)


def in_turns(table: pd.DataFrame, by: str, n_rows: int) -> pd.DataFrame:
    """Keep so many rows, in their order. The values of ``by`` take turns to bring their first ones."""
    turn = table.groupby(by, observed=True, sort=False).cumcount()
    return table[turn.rank(method="first").to_numpy() <= n_rows]


def wide(table: pd.DataFrame, rows: str, columns: str, values: str) -> pd.DataFrame:
    """Spread a column into a table whose rows and columns are in order of first appearance."""
    plain = table.astype({rows: object, columns: object})
    spread = plain.pivot(index=rows, columns=columns, values=values)
    return spread.loc[plain[rows].unique(), plain[columns].unique()]
