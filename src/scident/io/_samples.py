"""Sample sheets: a row for each lane, sample, well or hashtag, whose columns go to that row's cells."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np
import pandas as pd
from anndata import AnnData

from scident._arguments import listing
from scident._keys import HASHTAG_KEY, UNASSIGNED
from scident._labels import clean_labels, named_columns, uncalled_levels
from scident._notes import add_notes

from ._label_table import LabelTable, as_text
from ._lanes import LANE, SAMPLE
from ._storable import set_columns

Sheet: TypeAlias = str | os.PathLike[str] | pd.DataFrame

# The columns that reading gives the cells, with the headers that a sheet may have for each.
_HEADERS = {
    HASHTAG_KEY: r"hash|hto|cmo|tag",
    SAMPLE: r"sample",
    LANE: r"lane|gem|channel|librar|input|run|file|folder|path|gsm|accession|pool",
}
_MAX_VALUES = 50_000
# Fewer cells than this share with a hashtag that the sheet lacks are wrong calls, and no sample.
_STRAY = 0.01


class _Link(NamedTuple):
    """A sheet's ``column`` that names the values of the cells' ``key``, each by its ``spelling`` there.

    Its ``rank`` is whether that is beyond doubt, whether it has whole names, whether its header says so, and
    how many values it names.
    """

    rank: tuple[bool, bool, bool, int]
    column: str
    key: str
    spelling: dict[str, str]


def add_samples(adata: AnnData, samples: Sheet) -> None:
    """Give each cell the columns of its row in a sample sheet, such as its donor, treatment, dose and day.

    :func:`read_screen` does this with ``samples=``. Use this function for cells that are read already.

    Parameters
    ----------
    adata
        The cells. They gain the columns in ``obs``, and one of the same name is kept as ``{name}_in_data``.
    samples
        A CSV or xlsx file, or a table, with a row for each lane, sample, well or hashtag. One of its columns,
        or several together, must name the values of columns of ``obs``.

    Examples
    --------
    >>> adata = AnnData(obs=pd.DataFrame({"well": ["A1", "A2", "A1"]}, ["a", "b", "c"]))
    >>> add_samples(adata, pd.DataFrame({"well": ["A01", "A02"], "drug": ["DMSO", "Dex"]}))
    >>> adata.obs["drug"].tolist()
    ['DMSO', 'Dex', 'DMSO']
    """
    notes: list[str] = []
    SampleSheet.read(samples).describe(adata, notes)
    add_notes(adata, *notes)


class SampleSheet:
    """The ``rows`` of a sheet as text, by line number. Its ``numbers`` are the columns that must be such."""

    def __init__(self, name: str, rows: pd.DataFrame, numbers: Mapping[str, pd.Series]):
        self.name = name
        self.rows = rows.drop_duplicates()
        self._numbers = numbers

    @classmethod
    def read(cls, sheet: Sheet | LabelTable, numeric_keys: Collection[str] = ()) -> SampleSheet:
        """Read a file, or take a table."""
        if isinstance(sheet, pd.DataFrame):
            numbers = sheet.reset_index(drop=True).rename(columns=str).select_dtypes("floating")
            return cls("the sample sheet", as_text(sheet), dict(numbers.items()))
        file = sheet if isinstance(sheet, LabelTable) else LabelTable(Path(sheet), [], "")
        numeric = file.rows.columns.intersection(list(numeric_keys))
        return cls(file.path.name, file.rows, {key: file.numbers(file.rows[key]) for key in numeric})

    def describe(
        self,
        adata: AnnData,
        notes: list[str],
        lane: str | None = None,
        aliases: Mapping[str, str] | None = None,
    ) -> None:
        """Add the columns. ``lane`` is that of cells with no such column, and a hashtag may have an alias."""
        cells = adata.obs if lane is None or LANE in adata.obs else adata.obs.assign(**{LANE: lane})
        links = self._links(cells, aliases or {})
        keys = pd.DataFrame({k: np.asarray(clean_labels(cells[x.key]), object) for k, x in enumerate(links)})
        spelled = pd.MultiIndex.from_arrays([keys[k].map(x.spelling) for k, x in enumerate(links)])
        row = pd.MultiIndex.from_frame(self.rows[[link.column for link in links]]).get_indexer(spelled)
        # A doublet is one in every column, so that it is left out whichever of them the design names.
        word = pd.Series(None, keys.index, object)
        for _, values in keys.items():
            words = uncalled_levels(values.dropna().unique(), of_samples=True)
            word = word.mask(values.isna(), UNASSIGNED).mask(values.isin(words), values)
        self._check_cover(keys[word.isna()], row[word.isna()], links, notes)
        word = word.where(word.notna(), UNASSIGNED)

        columns = {}
        for name, column in self.rows.items():
            if name in self._numbers:
                values = self._numbers[name][self.rows.index].to_numpy(float)
                # Cells with no row are in no test, and the model needs a number to embed them.
                columns[name] = np.r_[
                    values, np.nanmedian(np.r_[values, 0] if np.isnan(values).all() else values)
                ][row]
            elif not any(name == link.column == link.key and name in adata.obs for link in links):
                columns[name] = clean_labels(np.where(row < 0, word, column.to_numpy(object)[row]))
        set_columns(adata, columns)
        by = " and ".join(f"{link.column!r} to their {link.key!r}" for link in links)
        notes.append(
            f"The cells have these columns of {self.name}, by matching its {by}: {listing(columns)}."
        )

    def _links(self, cells: pd.DataFrame, aliases: Mapping[str, str]) -> list[_Link]:
        """Take the best column for the hashtag, the sample and the lane, and others until rows differ."""
        found: list[_Link] = []
        for key, column in cells.items():
            if 0 < column.nunique() <= _MAX_VALUES and not str(key).startswith("scident_"):
                values = clean_labels(column).categories
                values = values.drop(uncalled_levels(values, of_samples=True))
                found += filter(None, (self._link(name, key, values, aliases) for name in self.rows))
        found.sort(key=lambda link: link.rank, reverse=True)
        links = [link for key in _HEADERS for link in [x for x in found if x.key == key and x.rank[0]][:1]]
        # One column of names such as lane1_HTO2 may hold several keys, and one key may need several columns.
        for link in found:
            columns = list({x.column for x in links})
            if self._n_distinct([*columns, link.column]) > self._n_distinct(columns):
                links.append(link)
        # A sheet of one plate's wells says nothing of another plate's.
        for link in found if links else ():
            others = [cells[x.key].to_numpy(object) for x in links]
            if link.column == link.key and cells[link.key].groupby(others).nunique().max() > 1:
                links.append(link)
        for best in links:
            self._require_no_rival(best, found)
        named = [key for key in _HEADERS if key in cells]
        own = "; ".join(f"{key} {listing(clean_labels(cells[key]).categories, 4)}" for key in named)
        fix = f"The cells have: {own}." if own else f"The cells' columns are: {listing(cells)}."
        fix += " A column of numbers must have the name of the cells' own."
        if not links:
            raise ValueError(
                f"No column of {self.name} names the cells' lanes, samples, wells or hashtags. {fix}"
            )
        columns = list(dict.fromkeys(link.column for link in links))
        if (repeated := self.rows.duplicated(columns)).any():
            line = repeated.idxmax()
            raise ValueError(
                f"Line {line} of {self.name} has {listing(self.rows.loc[line, columns])} again, with other "
                f"values. Give each one row, or add a column that tells them apart. {fix}"
            )
        return [link for k, link in enumerate(links) if link.column not in [x.column for x in links[:k]]]

    def _require_no_rival(self, best: _Link, found: Sequence[_Link]) -> None:
        for other in (x for x in found if x.key == best.key and x.rank == best.rank):
            shared = best.spelling.keys() & other.spelling.keys()
            rows = set(zip(self.rows[best.column], self.rows[other.column], strict=True))
            if any((best.spelling[x], other.spelling[x]) not in rows for x in shared):
                raise ValueError(
                    f"In {self.name}, both {best.column!r} and {other.column!r} could name the cells' "
                    f"{best.key!r}, and they disagree. Give the right column that name."
                )

    def _n_distinct(self, columns: list[str]) -> int:
        return len(self.rows[list(set(columns))].drop_duplicates()) if columns else 0

    def _link(self, column: str, key: str, values: pd.Index, aliases: Mapping[str, str]) -> _Link | None:
        listed = self.rows[column][self.rows[column] != ""].unique()
        is_named = bool(named_columns([column], [key]) or re.search(_HEADERS.get(key, "$^"), column, re.I))
        # Any column of numbers could be mistaken for the lanes 1 and 2.
        if not is_named and all(re.fullmatch(r"[\d.,]+", text) for text in listed):
            return None
        spelling = _spellings(values, listed, aliases, in_parts=key in _HEADERS)
        n_matched = len(set(spelling.values()))
        if not spelling or (2 * len(spelling) < len(values) and 2 * n_matched < len(listed)):
            return None
        is_sure = is_named or len(spelling) == len(values) or n_matched >= max(len(listed), 2)
        is_whole = all(_words(y) in (_words(x), _words(aliases.get(x, x))) for x, y in spelling.items())
        return _Link((is_sure, is_whole, is_named, n_matched), column, key, spelling)

    def _check_cover(
        self, keys: pd.DataFrame, row: np.ndarray, links: Sequence[_Link], notes: list[str]
    ) -> None:
        """Refuse a lane with no row, and a sample with none beside a row with no cell, as a slip leaves."""
        lacking = keys[row < 0].value_counts()
        names = [" and ".join(dict.fromkeys(values)) for values in lacking.index]
        unused = self.rows.index.delete(row[row >= 0])
        of_lanes = all(link.key == LANE for link in links)
        is_sample = (lacking >= _STRAY * len(keys)).to_numpy()
        if (len(names) and of_lanes) or (is_sample.any() and (len(unused) or (row < 0).all())):
            spare = self.rows.loc[unused, [link.column for link in links]].agg(" and ".join, axis=1)
            raise ValueError(
                f"{self.name} has no row for {listing(names, 5)}"
                + (f", and no cell belongs to its {listing(spare, 5)}" if len(unused) else "")
                + ". Correct the names, add the rows, or leave those cells out of the input."
            )
        if names:
            notes.append(f"{lacking.sum():,} cells have no row in {self.name}, those of {listing(names, 5)}.")
        if len(unused):
            notes.append(
                f"{len(unused):,} rows of {self.name} belong to no cell. The first is line {unused[0]}."
            )


def _words(name: str) -> str:
    """Spell a name as its runs of letters and its numbers, so that ``HTO_01`` is ``hto1``."""
    runs = re.findall(r"[^\W\d_]+|\d+|[+-](?![^\W_])", name.casefold())
    return f" {' '.join(run.lstrip('0') or '0' for run in runs)} "


def _spellings(
    values: Collection[str], listed: Collection[str], aliases: Mapping[str, str], *, in_parts: bool
) -> dict[str, str]:
    """Return the sheet's spelling of each value that it has: the same, the same words, or a run of them.

    >>> _spellings(["GSM1_a", "GSM10_b", "lane3"], ["GSM1", "GSM10", "data/lane3/outs"], {}, in_parts=True)
    {'GSM1_a': 'GSM1', 'GSM10_b': 'GSM10', 'lane3': 'data/lane3/outs'}
    """
    by_words: dict[str, list[str]] = {}
    for text in listed:
        by_words.setdefault(_words(text), []).append(text)
    found = {}
    whole = {*map(_words, values)}
    for value in values:
        for name in dict.fromkeys([value, aliases.get(value, value)]):
            own = _words(name)
            fitting = [name] if name in by_words.get(own, ()) else by_words.get(own, [])
            if not fitting and in_parts:
                free = [words for words in by_words if words not in whole and words.strip()]
                inside = [words for words in free if words in own]
                longest = [x for x in inside if not any(x in other for other in inside if other != x)]
                fitting = [text for x in longest or [x for x in free if own in x] for text in by_words[x]]
            if len(fitting) == 1:
                found[value] = fitting[0]
                break
    # Beside a name that fits nothing, two values that share a part are more likely two samples than one.
    n_values = Counter(found.values())
    has_spare = len(n_values) < len(listed)
    return {x: y for x, y in found.items() if not has_spare or n_values[y] == 1 or _words(x) == _words(y)}
