"""Gene sets, with any signs or weights, as people save them."""

from __future__ import annotations

import csv
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pandas as pd

from scident._arguments import listing
from scident._labels import label_text, named_columns

from ._label_table import LabelTable
from ._lines import read_sheets

GeneSets: TypeAlias = (
    str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | Mapping[str, Iterable[str]] | pd.DataFrame
)
Members: TypeAlias = list[tuple[str, float]]

_FORMAT = (
    "Each line needs a set's name, a description and then its genes, with tabs between them. Or use a table "
    "with the columns 'signature' and 'gene'."
)
_NUMBER = re.compile(r"[-+]?\d*\.?\d+([eE][-+]?\d+)?")
# The spellings of human symbols and Ensembl's identifiers, of mouse symbols, and of Entrez numbers.
_STYLES = (r"[A-Z][A-Z0-9orf.-]*", r"[A-Z][a-z][a-z0-9.-]*", r"\d+")
_DESCRIPTION = re.compile(
    r"(?i)na|n\.a\.|none|null|desc\w*|custom|manual|R-[A-Z]{3}-\d+|(WP|M|GO|DOID)\d{3,}"
)
_MINUS = "\N{MINUS SIGN}"
_MOST = 0.8
# The headers of a table with a row for each gene of a set, with those of decoupler, Seurat and scanpy.
_SET = ["signature", "gene_set", "set", "set_name", "pathway", "term", "gs_name", "programme", "module"]
_SET += ["cell_type", "cluster", "group", "source", "name"]
_GENE = ["gene", "genes", "gene_symbol", "symbol", "gene_name", "target", "names", "gene_id"]
_WEIGHT = ["weight", "mor", "sign", "direction", "regulation", "log2_fold_change", "log2FC", "logFC"]
_WEIGHT += ["logfoldchanges", "avg_log2FC", "avg_logFC"]
_DIRECTIONS = {"up": 1, "+": 1, "positive": 1, "down": -1, "dn": -1, "-": -1, "negative": -1}


def read_gene_sets(gene_sets: GeneSets) -> dict[str, list[str]]:
    """Return the genes of each set, from a file, a list of files, a mapping or a table.

    A file may be text, gzipped text or xlsx, in one of three forms:

    - GMT: each line holds a set's name, a description and its genes, with tabs between them. The descriptions
      may be left out, and commas may part the genes.
    - A table with the column ``gene``, and perhaps ``signature`` and ``weight``. The weights may be ``up``
      and ``down``. The tables of decoupler and msigdbr are read as they are.
    - One gene in each line, perhaps with its weight. The set is named for the file.

    :func:`scident.tl.signatures` also reads a weight or a sign after a gene, as in ``MX1,1.0`` or ``TCF7-``.
    Empty sets are left out.

    Examples
    --------
    >>> read_gene_sets({"interferon": ["ISG15", "MX1 ", "ISG15"], "empty": []})
    {'interferon': ['ISG15', 'MX1']}
    """
    return {name: [*genes] for name, genes in read_signatures(gene_sets).items()}


def read_signatures(gene_sets: GeneSets) -> dict[str, dict[str, float]]:
    """Return the weight of each gene of each set."""
    sets: dict[str, dict[str, float]] = {}
    for place, name, members in _entries(gene_sets):
        genes: dict[str, float] = {}
        for gene, weight in members:
            if genes.setdefault(gene, weight) != weight:
                raise ValueError(f"{place} has {gene!r} with two weights in the set {name!r}. Keep one.")
        if genes and sets.setdefault(name, genes) != genes:
            raise ValueError(f"{place} repeats the set {name!r} with other genes. Give each set one name.")
    if not sets:
        raise ValueError("gene_sets holds no set with a gene.")
    return sets


def _entries(gene_sets: GeneSets) -> Iterator[tuple[str, str, Members]]:
    """Yield where each set is, its name and its genes."""
    if isinstance(gene_sets, pd.DataFrame):
        yield from _rows(gene_sets, "gene_sets", "signature")
    elif isinstance(gene_sets, Mapping):
        for name, genes in gene_sets.items():
            if isinstance(genes, str) or not isinstance(genes, Iterable):
                raise TypeError(f"gene_sets has {genes!r} under {name!r}. Give each set a list of genes.")
            has_weights = isinstance(genes, Mapping) or (
                isinstance(genes, pd.Series) and genes.dtype.kind in "if" and genes.index.dtype.kind != "i"
            )
            weighted = dict(genes).items() if has_weights else ((gene, 1) for gene in genes)  # type: ignore[arg-type]
            yield "gene_sets", str(name), _members(weighted, "gene_sets")
    elif isinstance(gene_sets, str | os.PathLike):
        yield from _lines(Path(gene_sets).expanduser())
    elif isinstance(gene_sets, Sequence):
        for path in gene_sets:
            yield from _entries(path)
    else:
        raise TypeError(
            f"gene_sets is a {type(gene_sets).__name__}. Pass GMT files, or a mapping from names to genes."
        )


def _members(weighted: Iterable[tuple[object, object]], place: str) -> Members:
    """Read each weight, and the sign that a gene may have before or after it."""
    members = []
    for gene, given in weighted:
        if text := (label_text(gene) or "").replace(_MINUS, "-"):
            word = str(given).strip().casefold().replace(_MINUS, "-").replace(",", ".")
            weight = float(word) if _NUMBER.fullmatch(word) else _DIRECTIONS.get(word, np.nan)
            if np.isnan(weight):
                raise ValueError(
                    f"{place} has the weight {given!r} for {text!r}. Use a number, or up or down."
                )
            members.append((text.strip("+- "), -weight if "-" in (text[0], text[-1]) else weight))
    return [member for member in members if member[0]]


def _rows(table: pd.DataFrame, place: str, name: str) -> Iterator[tuple[str, str, Members]]:
    """Read a table with a row for each gene. Without a column of sets, it is one set with this ``name``."""
    sets, genes, weights = (named_columns(table.columns, names)[:1] for names in (_SET, _GENE, _WEIGHT))
    if not genes:
        raise ValueError(f"{place} needs the column 'gene', and perhaps 'signature' and 'weight'.")
    is_one_set = not sets or table[sets[0]].nunique() == 1
    for key, column in table.drop(columns=sets + genes + weights).items():
        words = column.dropna().astype(str).str.strip().str.casefold()
        is_signed = words.isin(_DIRECTIONS).any() or (pd.to_numeric(words, errors="coerce") < 0).any()
        if (is_signed and not weights) or (
            not is_signed and is_one_set and 1 < words.nunique() <= len(words) / 2
        ):
            role = "weight" if is_signed else "signature"
            raise ValueError(
                f"The column {key!r} of {place} may be each gene's {role}. Rename it {role!r}, or remove it."
            )
    names = table[sets[0]].map(label_text).ffill().fillna(name) if sets else [name] * len(table)
    spellings = pd.Index(names, dtype=object).unique()
    if len(twins := spellings[spellings.str.casefold().str.rstrip(".").duplicated(keep=False)]):
        raise ValueError(f"{place} has the sets {listing(twins)}. If they are one, spell them alike.")
    for label, rows in table.groupby(np.asarray(names), sort=False):
        weighted = zip(rows[genes[0]], rows[weights[0]] if weights else [1] * len(rows), strict=True)
        yield place, label, _members(weighted, place)


def _lines(path: Path) -> Iterator[tuple[str, str, Members]]:
    lines = read_sheets(path)[0]
    words = [
        [word.strip(' "') for word in re.split("[\t;,]", line.strip())]
        for line in lines
        if line.strip()[:1] not in "#"
    ]
    stem = path.name.partition(".")[0]
    if words and all(len(row) == 1 and " " not in row[0] for row in words[1:]) and len(words[0]) == 1:
        yield (
            str(path),
            stem,
            _members(((x, 1) for (x,) in words if not named_columns([x], _GENE)), str(path)),
        )
        return
    if words and all(len(row) == 2 and _NUMBER.fullmatch(row[1]) and not row[0].isdigit() for row in words):
        yield str(path), stem, _members(((gene, weight) for gene, weight in words), str(path))
        return
    if ".gmt" not in path.suffixes and any(named_columns(row, _GENE) for row in words[:3]):
        yield from _rows(LabelTable(path, _GENE, "The gene").rows, str(path), stem)
        return
    delimiter = next((mark for mark in "\t;," if any(mark in line for line in lines)), "\t")
    rows = {}
    for number, line in enumerate(lines, start=1):
        # A quote that is never closed is part of a description.
        line = line.replace('"', "") if line.count('"') % 2 else line
        row = [field.strip() for field in next(csv.reader([line], delimiter=delimiter), [])]
        if not any(row) or (not any(row[1:]) and row[0].startswith("#")):
            continue
        if len(row) < 2 or not row[0]:
            raise ValueError(f"Line {number} of {path} is not a line of a GMT file. {_FORMAT}")
        rows[number] = row[0], _genes(row[1:2]), _genes(row[2:])
    if not any(genes or len(second) > 1 for _, second, genes in rows.values()):
        raise ValueError(f"{path} is not a GMT file. {_FORMAT}")
    undescribed = _lacks_descriptions([(name, [*dict(a)], [*dict(b)]) for name, a, b in rows.values()])
    for number, (name, second, genes) in rows.items():
        yield f"Line {number} of {path}", name, second * undescribed + genes


def _genes(fields: list[str]) -> Members:
    """Part genes at commas too. A number after a gene's name is its weight."""
    genes: list[tuple[str, object]] = []
    for field in fields:
        first, *others = (piece.strip(' "') for piece in re.split("[,;]", field))
        is_weighted = len(others) == 1 and _NUMBER.fullmatch(others[0]) and not (first + others[0]).isdigit()
        genes += [(first, others[0])] if is_weighted else [(gene, 1) for gene in (first, *others)]
    return _members(genes, "gene_sets")


def _lacks_descriptions(sets: list[tuple[str, list[str], list[str]]]) -> bool:
    """Say whether the second field of most lines is spelled as a gene is, and as the line's other genes."""

    def holds_genes(name: str, second: list[str], genes: list[str]) -> bool:
        styles = {*map(_style, genes or second)} - {None}
        return bool(second) and all(
            _style(word) in styles and word != name and not _DESCRIPTION.fullmatch(word) for word in second
        )

    seconds = {tuple(second) for _, second, _ in sets}
    is_source = len(sets) > 2 and len(seconds) == 1  # such as KEGG, on every line
    return not is_source and sum(holds_genes(*entry) for entry in sets) > _MOST * len(sets)


def _style(word: str) -> str | None:
    return next((style for style in _STYLES if re.fullmatch(style, word)), None)
