"""A table of genes or guides, with their places on the genome."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pandas as pd

from scident._arguments import listing
from scident._labels import named_columns
from scident._places import BUILD, build_in, chromosomes, places_in

from ._label_table import LabelTable, as_text

Table: TypeAlias = str | os.PathLike[str] | pd.DataFrame

_CHROMOSOMES = (
    "chr",
    "chrom",
    "chromosome",
    "chromosome_name",
    "chromosome_scaffold_name",
    "seqname",
    "seqnames",
)
_STARTS = ("start", "chrom_start", "start_position", "position", "pos", "cut_site")
_ENDS = ("end", "chrom_end", "end_position", "stop")
_PLACES = ("locus", "coordinates", "location", "region", "position")
# What is not known, such as the place of a control guide.
_BLANK = r"(?i)|[-.?]|na|n/a|#n/a|nan|none|null|<na>"
_GROUPED = r"[1-9]\d{0,2}(?:[,.'\s]\d{3})+"


class PlacedTable:
    """A file or a DataFrame, whose ``rows`` are text. A header may end in a build or a unit."""

    def __init__(self, table: Table | LabelTable):
        self._file = None
        if isinstance(table, pd.DataFrame):
            self.name, self.rows = "the table", as_text(table)
        else:
            self._file = table if isinstance(table, LabelTable) else LabelTable(Path(table), [], "")
            self.name, self.rows = self._file.path.name, self._file.rows
        stated = self.rows[named_columns(self.rows, ("build", "assembly", "genome", "genome_build"))]
        self.build = build_in([self.name, *self.rows, *pd.unique(stated.to_numpy().ravel())])
        self._headers = pd.Series(
            self.rows.columns, self.rows.columns.str.replace(rf"{BUILD}|\(.*\)", "", regex=True)
        )

    def column(self, names: Sequence[str], prefixes: Sequence[str] = ("",)) -> pd.Series:
        """Return the first column with one of these names that has any value; otherwise blanks."""
        for header in named_columns(self._headers.index, [x + name for x in prefixes for name in names]):
            if len(alike := self._headers[[header]]) > 1:
                raise ValueError(
                    f"{self.name} has the columns {listing(alike)}. Keep those of the genome's build."
                )
            column = self.rows[alike.iloc[0]]
            if not (is_blank := column.str.fullmatch(_BLANK)).all():
                return column.mask(is_blank, "")
        return pd.Series("", self.rows.index, object)

    def numbers(self, column: pd.Series) -> pd.Series:
        """Read a column of amounts, which may be percentages, or reads with marks between thousands."""
        text = column[column != ""].str.removesuffix("%").str.strip()
        is_counted = (
            re.search("(?i)read|count", str(column.name)) and text.str.fullmatch(rf"\d+|{_GROUPED}").all()
        )
        plain = self._finite if self._file is None else self._file.numbers
        return (self.positions if is_counted else plain)(text).reindex(column.index)

    def positions(self, column: pd.Series) -> pd.Series:
        """Read a column of whole numbers. A blank is NaN."""
        text = column[column != ""]
        digits = text.mask(text.str.fullmatch(_GROUPED), text.str.replace(r"\D", "", regex=True))
        return self._finite(digits).reindex(column.index)

    def _finite(self, text: pd.Series) -> pd.Series:
        numbers = pd.to_numeric(text, errors="coerce").astype(float)
        if len(bad := text[~np.isfinite(numbers)]):
            raise ValueError(
                f"Line {bad.index[0]} of {self.name} has {listing(bad[:1])} under {text.name!r}, which is no "
                "number. Write one, or leave it blank."
            )
        return numbers

    def places(self, prefixes: Sequence[str]) -> pd.DataFrame:
        """Return each row's ``chromosome``, ``start`` and ``end``, from the first prefix that has them."""
        found = places_in(self.column(_PLACES, prefixes))
        for prefix in prefixes[::-1]:
            chromosome = self.column(_CHROMOSOMES, [prefix, *prefixes])
            if chromosome.ne("").any():
                start, end = (self.positions(self.column(names, [prefix])) for names in (_STARTS, _ENDS))
                own = pd.DataFrame({"chromosome": chromosomes(chromosome), "start": start, "end": end})
                found = found.mask(chromosome.ne("") & start.notna(), own, axis=0)
        return found.assign(end=found["end"].fillna(found["start"]))

    def chromosomes(self) -> pd.Series:
        """Return each row's chromosome."""
        return chromosomes(self.column(_CHROMOSOMES))
