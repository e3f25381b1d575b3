"""Doses as people type them, and labels that hold a drug with its dose, such as ``Dex@100nM``."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pandas as pd

from scident._arguments import listing
from scident._labels import clean_labels, is_no_call, looks_like_control, match_labels, named_columns

from ._vocabulary import Vocabulary

_MARK = "@"
# Single precision keeps this many digits of what was typed.
_DIGITS = 6
_DOSE = re.compile(
    r"(?P<number>\d[\d.,]*|[.,]\d+)(?P<power>e[-+]?\d+)?[\s_]*(?P<unit>(?:[^\W\d_]|%)[\w%/ ]*)?"
)
_THOUSANDS = re.compile(r"[1-9]\d{0,2}(,\d{3})+(\.\d*)?")
# These are thousands if the point is no decimal mark.
_DOTTED = re.compile(r"(?<![\d.,])[1-9]\d{0,2}(\.\d{3})+(?![\d.eE])")
_NO_DOSE = re.compile(r"veh|none|pbs|water|h2o|medium|media|etoh|ethanol|saline|unstim(ulated)?")
_DASHES = ("-", "\N{EN DASH}", "\N{EM DASH}")
_PREFIXES = {"f": 1e-15, "p": 1e-12, "n": 1e-9, "u": 1e-6, "m": 1e-3, "": 1.0, "k": 1e3}
_AMOUNT = re.compile(r"(?P<prefix>[fpnumk]|mc|)(?P<what>m|mol|g|i?u|gy)(?:/(?P<per>[numd]?l|kg))?")
_SPELLED = {"molar": "m", "millimolar": "mm", "micromolar": "um", "nanomolar": "nm", "picomolar": "pm"}
_IN_MILLILITRES = {"nl": 1e-6, "ul": 1e-3, "ml": 1.0, "dl": 1e2, "l": 1e3}
# The units that labels write with a prefix.
_SCALED = ("M", "g/ml", "g/kg", "g", "mol")


class Dose(NamedTuple):
    """An amount in a unit with no prefix. A bare number has the unit ``""``.

    >>> [str(Dose.read(text)) for text in ("0.1 µM", "100nM", "1e-7 mol/L", "2,5 ug/L", "1e-3", "DMSO")]
    ['100nM', '100nM', '100nM', '2.5ng/ml', '0.001', '0']
    """

    amount: float
    unit: str = ""

    @staticmethod
    def read(text: str) -> Dose:
        """Read a dose, or raise an error that says what is wrong with it."""
        if re.search(r"\d\s*M[Ii]?U\b", text):
            raise ValueError("its M may mean milli or mega. Write mU, or the number of units")
        plain = unicodedata.normalize("NFKC", text).casefold().replace("\N{GREEK SMALL LETTER MU}", "u")
        plain = re.sub(r"(?<=\d)[ '\N{RIGHT SINGLE QUOTATION MARK}](?=\d{3}(?!\d))", "", plain)
        plain = re.sub(r"(?<=\d)(p|pt|point)(?=\d)", ".", plain)  # as in the name of a file
        if _NO_DOSE.fullmatch(plain) or looks_like_control(plain):
            return Dose(0.0)
        if re.match(r"[-\N{MINUS SIGN}]\s*[\d.,]", plain):
            raise ValueError("it is negative. If the column holds logarithms, give the doses themselves")
        # Only an area or a volume has digits, as in J/m2.
        if (found := _DOSE.fullmatch(plain)) is None or re.match(r"[^/]*\d", found["unit"] or ""):
            raise ValueError("it is not a number with or without a unit, such as 0.5 or 10 uM")
        factor, unit = _base_unit((found["unit"] or "").replace(" ", ""))
        amount = _rounded(float(_decimal(found["number"]) + (found["power"] or "")) * factor)
        if not np.isfinite(amount):
            raise ValueError("it is not finite")
        return Dose(amount, unit if amount else "")

    @property
    def usual_unit(self) -> tuple[float, str]:
        """The size and the name of the unit in which the amount is from 1 to 999."""
        if self.unit not in _SCALED:
            return 1.0, self.unit
        prefix = max(
            (x for x in "pnum" if _PREFIXES[x] <= self.amount), key=_PREFIXES.__getitem__, default="f"
        )
        prefix = prefix if self.amount < 1 else ""
        return _PREFIXES[prefix], prefix + self.unit

    def __str__(self) -> str:
        size, unit = self.usual_unit
        return np.format_float_positional(_rounded(self.amount / size), trim="-") + unit


def _rounded(value: float) -> float:
    return float(f"{value:.{_DIGITS}g}")


def _decimal(number: str) -> str:
    """Return the number with a decimal point, and with nothing between its thousands."""
    if _THOUSANDS.fullmatch(number):
        if number.count(",") == 1 and "." not in number:
            meanings = number.replace(",", ""), number.replace(",", ".")
            raise ValueError(f"its comma may mean {meanings[0]} or {meanings[1]}. Write one of those")
        return number.replace(",", "")
    if number.count(",") + number.count(".") > 1:
        raise ValueError("its number has several points or commas")
    return number.replace(",", ".")


def _base_unit(unit: str) -> tuple[float, str]:
    """Return a unit's size in its kind's base unit, and that. A unit that is not known is its own kind."""
    unit = _SPELLED.get(unit, unit)
    if (found := _AMOUNT.fullmatch(unit)) is None:
        return 1.0, unit
    size = _PREFIXES[found["prefix"].replace("mc", "u")]
    what = {"m": "M", "u": "U", "iu": "U", "gy": "Gy"}.get(found["what"], found["what"])
    if found["per"] not in _IN_MILLILITRES:
        return size, what + "/kg" * (found["per"] == "kg")
    size /= _IN_MILLILITRES[found["per"]]
    return (size * 1e3, "M") if what in ("M", "mol") else (size, f"{what}/ml")


def _split(piece: str) -> tuple[str, Dose | None]:
    """Return the drug and the dose of one name. It has a dose only if that is spelled as a label's is."""
    drug, mark, text = piece.rpartition(_MARK)
    try:
        dose = Dose.read(text)
    except ValueError:
        return piece, None
    return (drug, dose) if mark and dose.amount and str(dose) == text else (piece, None)


def respelled(piece: str) -> str:
    """Spell a drug at a dose as its label is, whatever the unit that was typed."""
    drug, mark, text = piece.rpartition(_MARK)
    try:
        return f"{drug.strip()}{mark}{Dose.read(text.strip())}" if mark else piece
    except ValueError:
        return piece


def with_units(doses: pd.Series, obs: pd.DataFrame) -> pd.Series:
    """Return the doses with the units of a column such as ``dose_unit``."""
    stem = re.sub(r"(?i)[ _.]?(value|amount)$", "", str(doses.name))
    stems = [doses.name, stem, *["dose", ""] * bool(re.search("(?i)dose|conc", stem))]
    keys = named_columns(obs.columns, [f"{name}{word}" for name in stems for word in ("unit", "units")])
    if not keys:
        return doses
    numbers, units = clean_labels(doses), clean_labels(obs[keys[0]])
    pairs, cell = np.unique(np.c_[numbers.codes, units.codes], axis=0, return_inverse=True)
    texts = []
    for number, unit in zip(np.r_[numbers.categories, None][pairs[:, 0]], pairs[:, 1], strict=True):
        is_bare = (
            number is not None
            and unit >= 0
            and number[-1].isdigit()
            and units.categories[unit] not in _DASHES
        )
        texts.append(f"{number} {units.categories[unit]}" if is_bare else number)
    return pd.Series(np.array(texts, object)[cell.ravel()], doses.index, name=doses.name)


def _without_dotted_thousands(texts: pd.Index, where: str) -> list[str]:
    """Only the other doses can tell whether 1.000 is one or a thousand."""
    dotted = [text for text in texts if _DOTTED.search(text)]
    others = " ".join(text for text in texts if text not in dotted)
    if not dotted or re.search(r"\d\.\d", others):
        return [*texts]
    if re.search(r"\d,\d", " ".join(texts)) or any(re.search(r"\.\d{3}\.\d", text) for text in dotted):
        return [_DOTTED.sub(lambda number: number[0].replace(".", ""), text) for text in texts]
    if re.search(r"[1-9]", others) and (padded := [text for text in dotted if re.search(r"\.\d\d0", text)]):
        raise ValueError(
            f"{where} has {listing(padded, 3)}, whose point may part thousands or decimals. Write thousands "
            "with no separator, and decimals with no zeros at their end."
        )
    return [*texts]


def dosed_labels(drugs: pd.Categorical, doses: pd.Series, vocabulary: Vocabulary) -> pd.Categorical:
    """Return each cell's drug and dose as one label. A drug at dose 0 gets the first control's label."""
    where = f"dose_key={doses.name!r}"
    typed = clean_labels(doses)
    texts = [
        *(None if text in _DASHES else text for text in _without_dotted_thousands(typed.categories, where)),
        None,
    ]
    pairs, cell = np.unique(np.c_[drugs.codes, typed.codes], axis=0, return_inverse=True)
    labels: list[str | None] = []
    units: dict[str, dict[str | None, str | None]] = {}
    for drug_code, dose_code in pairs:
        drug = None if drug_code < 0 else drugs.categories[drug_code]
        if drug is None or not _takes_dose(drug, vocabulary):
            labels.append(drug)
            continue
        text = texts[dose_code]
        try:
            parts = _doses_of_parts(drug, text, vocabulary)
        except ValueError as error:
            raise ValueError(f"{where} has {text!r} for {drug!r}, and {error}.") from None
        given = {part: dose for part, dose in parts.items() if dose is None or dose.amount}
        for part, dose in given.items():
            units.setdefault(part, {})[None if dose is None else dose.unit] = text
        names = [part if dose is None else f"{part}{_MARK}{dose}" for part, dose in given.items()]
        labels.append(drug if text is None else vocabulary.join(names) or vocabulary.first_control)
    if not any(label and vocabulary.control_name(label) for label in labels):
        # Vehicle wells may have no drug's name. Beside other controls, such cells may be ones with no call.
        for k, text in enumerate(texts[code] for code in pairs[:, 1]):
            is_unnamed = labels[k] is None or str(labels[k]).casefold() == "none"
            if is_unnamed and text is not None and _is_zero(text):
                labels[k] = vocabulary.first_control
    _require_one_unit(units, where)
    _require_named_control(drugs.categories, labels, vocabulary)
    categories = pd.Categorical(labels)
    return pd.Categorical.from_codes(categories.codes[cell.ravel()], categories.categories.astype(object))


def _is_zero(text: str) -> bool:
    try:
        return not Dose.read(text).amount
    except ValueError:
        return False


def _takes_dose(label: str, vocabulary: Vocabulary) -> bool:
    """Controls and cells with no call take none, and nor does a label that holds its dose already."""
    if vocabulary.control_name(label) or is_no_call(label) or not (parts := vocabulary.parts(label)):
        return False
    return all(_split(part)[1] is None for part in parts)


def _doses_of_parts(label: str, text: str | None, vocabulary: Vocabulary) -> dict[str, Dose | None]:
    """A combination has one dose for all its drugs, or one for each, as in ``1 uM + 10 nM``."""
    pieces = vocabulary.pieces(label)
    doses: list[Dose | None] = [None] * len(pieces)
    if text is not None:
        texts = vocabulary.pieces(re.sub(r"(?<=\d[eE])\+(?=\d)", "", text))
        doses = [*map(Dose.read, texts if len(texts) == len(pieces) else [text] * len(pieces))]
    parts = vocabulary.parts(label)
    return {piece: dose for piece, dose in zip(pieces, doses, strict=True) if piece in parts}


def _require_one_unit(units: dict[str, dict[str | None, str | None]], where: str) -> None:
    """``units`` has, for each drug, an example of each kind of unit."""
    for drug, examples in units.items():
        if len(examples) == 1:
            continue
        if None in examples:
            raise ValueError(
                f"{where} is blank for some cells of {drug!r}, whose others have a dose. Write 0 if they got "
                "only the vehicle. Otherwise fill in the dose, or drop the cells."
            )
        cause = "bare numbers with units" if "" in examples else "units that cannot be converted"
        raise ValueError(
            f"{where} mixes {cause} for {drug!r}: {listing(examples.values())}. Give all its doses in "
            "units of one kind."
        )


def _require_named_control(drugs: pd.Index, labels: list[str | None], vocabulary: Vocabulary) -> None:
    """Cells at dose 0 make the control's name occur, which must not hide that it is misspelled."""
    if not any(map(vocabulary.control_name, drugs)):
        names = [_split(label)[0] for label in labels if label and label != vocabulary.first_control]
        if any(map(looks_like_control, names)):
            match_labels("control", vocabulary.first_control, drugs, "the column of perturbations")


def dose_table(labels: Iterable[str], vocabulary: Vocabulary) -> pd.DataFrame:
    """Return the ``drug``, ``dose`` and ``dose_unit`` of the labels that have one dose, by drug and dose.

    A drug's unit is the usual one for its middle dose.
    """
    series: dict[str, dict[str, Dose]] = {}
    for label in labels:
        parts = dict(map(_split, vocabulary.parts(label)))
        doses = set(parts.values())
        if len(doses) == 1 and (dose := doses.pop()) is not None:
            series.setdefault(vocabulary.join(sorted(parts)), {})[label] = dose
    rows: dict[str, tuple[str, float, str]] = {}
    for drug, members in sorted(series.items()):
        ordered = sorted(members, key=members.__getitem__)
        size, unit = members[ordered[len(ordered) // 2]].usual_unit
        rows |= {label: (drug, _rounded(members[label].amount / size), unit) for label in ordered}
    return pd.DataFrame(list(rows.values()), list(rows), ["drug", "dose", "dose_unit"]).astype(
        {"dose": float}
    )
