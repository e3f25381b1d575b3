"""Reading ``obs`` columns as users save them."""

from __future__ import annotations

import re
from collections.abc import Collection, Container, Hashable, Iterable
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from scident._arguments import closest, listing

Labels = Hashable | Iterable[Hashable]

# What a missing value turns into under astype(str) and on export from R or a spreadsheet. "None" is not
# here: it is a common name for an untreated control.
_MISSING = frozenset({"", "nan", "NaN", "<NA>", "NA", "N/A", "#N/A"})

# The usual names of controls, with or without a number, as in NTg5, non-targeting_00012 or NegCtrl0_NegCtrl0.
_CONTROL_GUIDE = (
    r"ntc?|non?.?target(?:ing)?(?:.?control.?guide.?for.?(?:human|mouse))?|neg(?:ative)?.?(?:ctrl|control)"
    r"|scrambled?|safe.?(?:harbou?r|target(?:ing)?)|no_site|one_(?:intergenic|non.gene)(?:_site)?"
)
_CONTROL = rf"(?:sg.?)?(?:(?P<guide>{_CONTROL_GUIDE})|ctrl|control|dmso|vehicle|mock|untreated)"
_NUMBERED_CONTROL = re.compile(
    rf"(?:{_CONTROL}(?:[-_. ]?(?:ctrl|control|guide|s?g(?:rna)?))?[-_. |]?\d*_?){{1,2}}", re.I
)

_NO_GUIDE = re.compile(
    r"(un|not.?)(assigned|known|classified|determined|detected|called)|none|negative"
    r"|no.?(guide|s?grna|call)s?|\*",
    re.I,
)
_UNNAMED_GUIDES = re.compile(r"multiple|multiplets?|doublets?|ambiguous|ignore", re.I)
# A plus between underscores is the guide's strand.
_BETWEEN_GUIDES = re.compile(r"([|;,]|(?<![_(])\+(?![_)]))")
_MSIGDB_NAME = re.compile(r"(?:HALLMARK|REACTOME|KEGG|BIOCARTA|PID|WP|GO(?:BP|CC|MF)?)_([A-Z0-9_]+)")


def has_unnamed_guides(label: str) -> bool:
    """Say whether a call stands for guides that it does not name, which is not the same as none."""
    return bool(_UNNAMED_GUIDES.fullmatch(label))


def is_no_call(label: str) -> bool:
    """Say whether a label is one of the usual words for a cell whose guide is not known."""
    return bool(_NO_GUIDE.fullmatch(label)) or has_unnamed_guides(label)


def uncalled_levels(levels: Iterable[str], *, of_samples: bool) -> list[str]:
    """Return the levels of a column of samples, or of conditions, that say that a cell's is not known.

    >>> levels = ["IFN", "none", "Doublet", "Negative"]
    >>> uncalled_levels(levels, of_samples=True), uncalled_levels([*levels, "positive"], of_samples=False)
    (['none', 'Doublet', 'Negative'], ['Doublet'])
    """
    levels = list(levels)
    folded = {level.casefold() for level in levels}
    # A condition may be none, and a test negative. Cell Ranger calls a cell with no hashtag a blank.
    is_demultiplexed = of_samples or any(map(has_unnamed_guides, levels))
    real = {"negative"} if "positive" in folded or not is_demultiplexed else set()
    real |= set() if of_samples else {"none", "blank", "blanks"}
    words = [x for x in levels if is_no_call(x) or x.casefold() in ("blank", "blanks")]
    return [word for word in words if word.casefold() not in real]


def uncalled_cause(word: str, key: str) -> str:
    """Return why cells with such a level in a column are left out, as in ``doublet in donor``."""
    return f"{word} in {key}"


def guides_in(call: str | None, known: Container[str]) -> list[str]:
    """Split a call into guides. A known guide stays whole, whatever signs its name holds.

    >>> guides_in("A+1|B_+_2+C", {"A+1"})
    ['A+1', 'B_+_2', 'C']
    """
    if call is None or (call not in known and is_no_call(call)):
        return []
    pieces = _BETWEEN_GUIDES.split(call)
    names = []
    while pieces:
        whole = (n for n in range(len(pieces), 0, -2) if "".join(pieces[:n]).strip() in known)
        length = next(whole, 1)
        names.append("".join(pieces[:length]).strip())
        pieces = pieces[length + 1 :]
    return list(dict.fromkeys(filter(None, names)))


def looks_like_control(label: str) -> bool:
    """Say whether a label is a usual name for a control.

    >>> [looks_like_control(x) for x in ("Non-Targeting", "NTg5", "NegCtrl0_NegCtrl0", "DMSO_0", "NT5E")]
    [True, True, True, True, False]
    """
    return _NUMBERED_CONTROL.fullmatch(label) is not None


def usual_controls(labels: Iterable[str], genes: Collection[str], notes: list[str]) -> list[str]:
    """Return the labels with a usual name for a control. Beside other controls, a gene's name is a gene.

    >>> [usual_controls(labels, {"CTRL"}, []) for labels in (["A", "CTRL", "NT"], ["A", "CTRL"])]
    [['NT'], ['CTRL']]
    """
    usual = list(filter(looks_like_control, labels))
    certain = [label for label in usual if label not in genes]
    if certain and (doubtful := [label for label in usual if label in genes]):
        notes.append(
            f"These are measured genes, and were taken as targets: {listing(doubtful)}. "
            "If they are controls, name them with --control."
        )
    return certain or usual


def control_guide_family(label: str) -> str | None:
    """Return what the numbered control guides of one library share, or ``None`` for any other label.

    >>> [control_guide_family(name) for name in ("non-targeting_00012", "Non_Targeting_3", "DMSO_0")]
    ['nontargeting', 'nontargeting', None]
    """
    found = _NUMBERED_CONTROL.fullmatch(label)
    return re.sub("[^a-z]", "", found["guide"].casefold()) if found and found["guide"] else None


def named_columns(columns: Iterable[Hashable], names: Iterable[str]) -> list[Any]:
    """Return the columns that have these names, in their order, whatever their case and their gaps.

    >>> named_columns(["Target Gene ID", "note", "#Guide_Name"], ["guide_name", "target_gene_id"])
    ['#Guide_Name', 'Target Gene ID']
    """

    def letters(name: Hashable) -> str:
        return re.sub(r"[ _.#-]", "", str(name)).casefold()

    spelled = [(letters(column), column) for column in columns]
    return [column for name in map(letters, names) for spelling, column in spelled if spelling == name]


def obs_column(adata: AnnData, argument: str, key: str) -> pd.Series:
    """Return ``adata.obs[key]``, or say which columns exist."""
    if not isinstance(key, Hashable) or key not in adata.obs:
        columns = [c for c in adata.obs if not str(c).startswith("_sc")]
        raise ValueError(f"{argument}={key!r} is not in adata.obs, which has: {closest(key, columns, 30)}.")
    return adata.obs[key]


def label_text(value: object) -> str | None:
    """Spell a label in one way, or return ``None`` for a missing one.

    >>> [label_text(v) for v in (" KLF1 ", 3.0, True, float("nan"), "")]
    ['KLF1', '3', 'True', None, None]
    """
    if value is None or pd.isna(value):
        return None
    if isinstance(value, float | np.floating) and float(value).is_integer():
        value = int(value)
    text = (value.decode() if isinstance(value, bytes) else str(value)).strip()
    return None if text in _MISSING else text


def readable(name: str) -> str:
    """Put the name of one of MSigDB's gene sets in words, and leave any other as it is.

    >>> readable("HALLMARK_INTERFERON_GAMMA_RESPONSE"), readable("My_Set")
    ('interferon gamma response', 'My_Set')
    """
    return found[1].replace("_", " ").lower() if (found := _MSIGDB_NAME.fullmatch(name)) else name


def clean_labels(values: Iterable[object]) -> pd.Categorical:
    """Return labels as text, with sorted categories that all occur."""
    codes, uniques = pd.factorize(values if isinstance(values, pd.Series) else pd.Series(values))
    texts = pd.Categorical([*map(label_text, uniques), None])
    return pd.Categorical.from_codes(texts.codes[codes], texts.categories.astype(object))


def as_list(value: Labels | None) -> list:
    """Accept one item where several may be given."""
    if value is None:
        return []
    return [value] if isinstance(value, str | bytes) or not isinstance(value, Iterable) else list(value)


def match_labels(argument: str, wanted: Labels, labels: Iterable[str], where: str) -> list[str]:
    """Return the wanted labels as text, or list the closest ones that exist."""
    known = list(labels)
    matched = []
    for value in as_list(wanted):
        text = label_text(value)
        if text is None or text not in known:
            note = " It is read as a missing label; rename it." if text is None else ""
            raise ValueError(
                f"{argument}={value!r} is not a label in {where}.{note} "
                f"The closest are: {closest(value, known)}."
            )
        matched.append(text)
    if not matched:
        raise ValueError(
            f"{argument} is empty. Name at least one label of {where}: {closest('control', known)}."
        )
    return list(dict.fromkeys(matched))


def complete_labels(
    adata: AnnData, argument: str, key: str, rows: np.ndarray | slice = slice(None)
) -> pd.Categorical:
    """Return a whole column of labels, or name the first cell among ``rows`` that has none."""
    labels = clean_labels(obs_column(adata, argument, key))
    if (missing := labels.isna()[rows]).any():
        cell = np.arange(len(labels))[rows][missing].min()
        raise ValueError(
            f"{argument}={key!r} has no value for cell {adata.obs_names[cell]!r}. "
            "Fill in the value or drop the cell."
        )
    return labels


def numeric_column(
    adata: AnnData, argument: str, key: str, rows: np.ndarray | slice = slice(None)
) -> np.ndarray:
    """Return a whole column of numbers, or name the first cell among ``rows`` that has no finite one."""
    column = obs_column(adata, argument, key)
    values = pd.to_numeric(column.astype(object), errors="coerce").to_numpy(float, na_value=np.nan)
    if not (finite := np.isfinite(values[rows])).all():
        cell = np.arange(len(values))[rows][~finite].min()
        raise ValueError(
            f"{argument}={key!r} has {column.iloc[cell]!s} for cell {adata.obs_names[cell]!r}, "
            "and needs a finite number. Fill in the value or drop the cell."
        )
    return values
