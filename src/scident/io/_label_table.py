"""A table with a header, as people and spreadsheets save it."""

from __future__ import annotations

import csv
import io
import re
import unicodedata
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from scident._arguments import closest, listing
from scident._gene_names import PAIR_GENES, pair_columns
from scident._labels import label_text, named_columns

from ._lines import read_sheets

_DELIMITERS = ",\t;| "
_TITLE_ROWS = 30
_BARCODE_NAME = re.compile(r".*barcodes?|(cells?|obs|row)?[ _.]?(bc|cb|ids?|names?|index)?", re.IGNORECASE)


class MissingColumnError(ValueError):
    """No line of a table names the column that it must have."""


def read_pairs(path: Path) -> pd.DataFrame:
    """Read a table of targets and genes, indexed by line number."""
    rows = LabelTable(path, PAIR_GENES, "The gene").rows
    if not pair_columns(rows.columns):
        raise ValueError(f"{path} needs the columns 'perturbation' and 'gene', and has: {listing(rows)}.")
    return rows


def as_text(table: pd.DataFrame) -> pd.DataFrame:
    """Return a DataFrame as a file's rows would be. An index that names the rows becomes a column."""
    is_named = any(table.index.names) or not pd.api.types.is_integer_dtype(table.index)
    table = table.reset_index(drop=not is_named).rename(columns=str)
    return table.astype(object).map(lambda value: label_text(value) or "")


class LabelTable:
    """Delimited text or a spreadsheet, with a header. Labels are kept as typed, so ``007`` is not 7.

    Parameters
    ----------
    path
        The file.
    keys
        The names that one column may have, the best first. The header is the first line with one of them.
        Of several names, any spelling will do. With none, the header is the first full line. Of a
        workbook, the first sheet with such a header is read.
    argument
        What a message calls that column.

    Attributes
    ----------
    rows
        The table, indexed by line number.
    key
        That column's name in the table.
    """

    def __init__(self, path: Path, keys: Sequence[str], argument: str):
        self.path = path.expanduser()
        failures: list[ValueError] = []
        for lines in read_sheets(self.path):
            try:
                self._delimiter, start, self.key = self._find_header(lines, keys, argument)
                self.rows = self._name_columns(self._read(lines, start))
                break
            except MissingColumnError as error:
                failures.append(error)
            except (csv.Error, pd.errors.ParserError) as error:
                raise ValueError(
                    f"{path} could not be read as a table ({error}). Save it as CSV UTF-8."
                ) from error
        else:
            raise failures[0]
        if self.rows.empty:
            raise ValueError(f"{path} has a header and no rows.")

    def _find_header(self, lines: list[str], keys: Sequence[str], argument: str) -> tuple[str, int, str]:
        """Return the delimiter and the line that make a key a column's name, and that name."""
        widest = 0
        first_full: tuple[str, int, list[str]] = ("", 0, [])
        for delimiter in "\t" if self.path.suffix.lower() == ".xlsx" else _DELIMITERS:
            rows = [_fields(line, delimiter) for line in lines[: _TITLE_ROWS + 1]]
            width = int(np.median([len(row) for row in rows if row][-5:] or [0]))
            for number, row in enumerate(rows):
                found = (
                    named_columns(row, keys) if len(keys) > 1 else [x for x in row if x in map(_tidy, keys)]
                )
                # R leaves the barcodes without a name.
                if width > 1 and len(row) >= width - 1 and found and (row[1:] or not number):
                    return delimiter, number, found[0]
            if width > max(widest, 1) and (delimiter != " " or not widest):
                widest = width
                full = (
                    n for n, row in enumerate(rows) if sum(map(bool, row)) >= max(width - 1, 2 if n else 1)
                )
                number = next(full, 0)
                first_full = delimiter, number, rows[number]
        if widest and not keys:
            return first_full[0], first_full[1], ""
        if not keys:
            raise MissingColumnError(
                f"{self.path} is not a table with several columns. Save it as CSV UTF-8."
            )
        columns = closest(keys[0], filter(None, first_full[2]), 30)
        if argument.isidentifier():
            raise MissingColumnError(
                f"{argument}={keys[0]!r} is not a column of {self.path}, which has: {columns}."
            )
        raise MissingColumnError(
            f"{argument} is not a column of {self.path}, which has: {columns}. "
            f"Name it one of: {listing(keys, 4)}."
        )

    def _read(self, lines: list[str], start: int) -> pd.DataFrame:
        """Return the header and the rows that are not blank, by line number. Past a row's end is NaN."""
        lines = lines[start:]
        widths = {len(row) for row in csv.reader(lines, delimiter=self._delimiter) if row}
        # Several spaces line columns up, unless each line has just one for each gap: then they mark a blank.
        single_spaces = self._delimiter == " " and widths == {len(_fields(lines[0], " "))}
        table = pd.read_csv(
            io.StringIO("".join(lines)),
            sep=self._delimiter,
            names=range(max(widths) + 1),
            dtype=object,
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=not single_spaces,
            engine="python",  # it tells a blank value from the end of a row
        ).dropna(axis=1, how="all")
        breaks = table.apply(lambda column: column.str.count("\n")).sum(axis=1).astype(int)
        table = table.set_axis(start + (1 + breaks).cumsum()).map(_tidy, na_action="ignore")
        return table[table.fillna("").ne("").any(axis=1)]

    def _name_columns(self, table: pd.DataFrame) -> pd.DataFrame:
        header = table.iloc[0].dropna().tolist()
        rows = table.iloc[1:]
        filled = rows.fillna("").ne("")
        # R leaves the barcodes without a name, so every row has one value more than the header.
        one_more = rows.notna().sum(axis=1).eq(len(header) + 1).all()
        if one_more and filled.iloc[:, -1].any():
            header = ["", *header]
        n_values = (filled * (filled.columns + 1)).max(axis=1)
        if len(long := n_values[n_values > len(header)]):
            raise ValueError(
                f"Line {long.index[0]} of {self.path} has {long.iloc[0]} values for {len(header)} columns. "
                f"Put quotes around a value that holds {self._delimiter!r}."
            )
        # A slash would start a group in an h5ad file.
        names = pd.Index([name.replace("/", "_") or f"column_{j + 1}" for j, name in enumerate(header)])
        if names.has_duplicates:
            raise ValueError(
                f"{self.path} has two columns named {listing(names[names.duplicated()])}. Keep one."
            )
        named = np.flatnonzero(header)
        # Such a header cannot be told from a full one if a spreadsheet pads it, or the last column is blank.
        spare = filled.iloc[:, named[-1] + 1 :].any(axis=None) or (one_more and header[0])
        self._doubtful_name = names[0] if spare and not _BARCODE_NAME.fullmatch(header[0]) else None
        # A column with no name may be row numbers, so it comes last in the search for the barcodes.
        order = [*named, *(j for j in range(named[-1]) if not header[j])]
        return rows[order].fillna("").set_axis(names[order], axis=1).apply(_without_point)

    def names_barcodes(self, column: str) -> bool:
        """Say whether a column's name says that it holds the cells."""
        return bool(_BARCODE_NAME.fullmatch(column)) and column.casefold().startswith(
            ("cell", "bar", "bc", "cb")
        )

    def counts_rows(self, column: str) -> bool:
        """Say whether a column just numbers the rows, from 0 or from 1."""
        values = self.rows[column]
        if values.iloc[0] not in ("0", "1"):
            return False
        return values.tolist() == [str(number + int(values.iloc[0])) for number in range(len(values))]

    def require_aligned(self, barcodes: str) -> None:
        """Refuse a header that lacks the name of the barcodes, and was padded at its other end."""
        if barcodes == self._doubtful_name:
            raise ValueError(
                f"{self.path} has the barcodes under {barcodes!r}, and a last column with no name, so each "
                "name may belong one column to the right. Name every column, with 'barcode' for the first."
            )

    def one_row_a_cell(self, rows: pd.DataFrame, numeric_keys: Collection[str]) -> pd.DataFrame:
        """Return the matched rows, whose column ``""`` has each cell's position, indexed by that position."""
        numeric = rows.columns.intersection(list(numeric_keys))
        rows = rows.assign(**{key: self.numbers(rows[key]) for key in numeric}).drop_duplicates()
        if len(twice := rows.index[rows[""].duplicated()]):
            first = rows.index[rows[""] == rows.loc[twice[0], ""]][0]
            raise ValueError(
                f"Line {twice[0]} of {self.path} lists the cell of line {first} again, with other values. "
                "Give each cell one row, with a label such as A+B for two targets. A table with a row for "
                "each cell and guide is for calls=."
            )
        return rows.set_index("")

    def numbers(self, column: pd.Series) -> pd.Series:
        """Read some rows of a column as numbers, which may have a decimal comma."""
        text = column
        grouped = r"[1-9]\d{0,2}[.,]\d{3}"
        marked = column[column.str.contains("[.,]")]
        # Only other values can tell whether the mark in 1,234 parts thousands or decimals.
        unsure = marked.str.fullmatch(grouped).all() and (
            self._delimiter == ";" or marked.str.contains(",").any()
        )
        if not marked.str.contains(".", regex=False).any():
            text = column.str.replace(",", ".")
        numbers = pd.to_numeric(text, errors="coerce").astype(float)
        bad = marked.index if unsure and len(marked) else column.index[~np.isfinite(numbers)]
        if len(bad):
            raise ValueError(
                f"Line {bad[0]} of {self.path} has {listing([column[bad[0]]])} under {column.name!r}, "
                "which is not clearly a number. Write numbers with no thousands separator, as in 1234.5."
            )
        return numbers


def _without_point(column: pd.Series) -> pd.Series:
    """Undo the 1.0 that whole numbers are saved with beside a blank. If every value has it, it was typed."""
    whole = column.str.fullmatch(r"(\d+(\.0)?)?").all()
    return column.str.removesuffix(".0") if whole and not column.str.endswith(".0").all() else column


def _tidy(text: str) -> str:
    return unicodedata.normalize("NFC", text).strip()


def _fields(line: str, delimiter: str) -> list[str]:
    """Return a line's values, tidied, without the empty ones at its end."""
    row = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    fields = [_tidy(field) for field in row]
    while fields and not fields[-1]:
        fields.pop()
    return fields
