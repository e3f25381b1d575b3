"""Gene sets, from GMT files as people save them."""

from __future__ import annotations

import csv
import gzip
import os
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

GeneSets: TypeAlias = str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | Mapping[str, Iterable[str]]

_FORMAT = "Each line needs a set's name, a description and then its genes, with tabs between them."


def read_gene_sets(gene_sets: GeneSets) -> dict[str, list[str]]:
    """Return the genes of each set, from a GMT file, a list of such files, or a mapping.

    A line of a GMT file holds a set's name, a description and its genes, with tabs between them. The file may
    be gzipped. Empty sets are left out, and so is a weight after a gene, as in ``MX1,1.0``.

    Examples
    --------
    >>> read_gene_sets({"interferon": ["ISG15", "MX1 ", "ISG15"], "empty": []})
    {'interferon': ['ISG15', 'MX1']}
    """
    sets: dict[str, list[str]] = {}
    for place, name, members in _entries(gene_sets):
        genes = list(dict.fromkeys(filter(None, (str(gene).strip() for gene in members))))
        if genes and set(sets.setdefault(name, genes)) != set(genes):
            raise ValueError(f"{place} repeats the set {name!r} with other genes. Give each set one name.")
    if not sets:
        raise ValueError("gene_sets holds no set with a gene.")
    return sets


def _entries(gene_sets: GeneSets) -> Iterator[tuple[str, str, Iterable[str]]]:
    """Yield where each set is, its name and its genes."""
    if isinstance(gene_sets, Mapping):
        for name, genes in gene_sets.items():
            if isinstance(genes, str) or not isinstance(genes, Iterable):
                raise TypeError(f"gene_sets has {genes!r} under {name!r}. Give each set a list of genes.")
            yield "gene_sets", str(name), genes
    elif isinstance(gene_sets, str | os.PathLike):
        yield from _lines(Path(gene_sets).expanduser())
    elif isinstance(gene_sets, Sequence):
        for path in gene_sets:
            yield from _entries(path)
    else:
        raise TypeError(
            f"gene_sets is a {type(gene_sets).__name__}. Pass GMT files, or a mapping from names to genes."
        )


def _lines(path: Path) -> Iterator[tuple[str, str, list[str]]]:
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}.")
    try:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rt", encoding="utf-8-sig") as lines:
            rows = [[field.strip() for field in next(csv.reader([line], "excel-tab"))] for line in lines]
    except (UnicodeDecodeError, csv.Error, EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{path} is not a GMT file in UTF-8 ({error}). {_FORMAT}") from error
    if not any(any(row[2:]) for row in rows):
        raise ValueError(f"{path} is not a GMT file. {_FORMAT}")
    for number, row in enumerate(rows, start=1):
        if not any(row) or (len(row) == 1 and row[0].startswith("#")):
            continue
        if len(row) < 2 or not row[0]:
            raise ValueError(f"Line {number} of {path} is not a line of a GMT file. {_FORMAT}")
        yield f"Line {number} of {path}", row[0], [gene.split(",")[0] for gene in row[2:]]
