"""What people mean by their labels: controls, cells with no call, and the spellings of a combination."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase

import numpy as np
import pandas as pd

from scident._arguments import listing
from scident._labels import control_guide_family, is_no_call, match_labels

# What stands for the empty place of a pair, besides the controls. CTRL and Ctrl are genes.
_FILLERS = ("", "control", "Control", "CONTROL", "ctrl")


class Vocabulary:
    """Reads labels, given the names or patterns of the controls and what joins a combination."""

    def __init__(self, control: Sequence[str], separator: str):
        self._control = control
        self._separator = separator
        # A plus joins nothing in (+)-JQ1, CCNE2_+_95907328, +IFN, CD4+ or "CD4+ T".
        plus = r"(?<=[^(_+\s])\+(?=[^)_+\s])|\s\+\s*(?=[^)_+\s])"
        self._joint = re.compile(plus if separator == "+" else re.escape(separator))
        self._pieces_of_controls = {piece for name in control for piece in self.pieces(name)}
        self._families = {family: name for name in control[::-1] if (family := control_guide_family(name))}
        self._patterns = [name for name in control if "*" in name]
        self._names: dict[str, str | None] = {}
        self._numbers = {_number(name): name for name in control if _number(name) is not None}

    def pieces(self, label: str) -> list[str]:
        """Cut a label where it joins names.

        >>> [Vocabulary([], "+").pieces(label) for label in ("A + B", "(+)-JQ1+A", "CD4+ T")]
        [['A', 'B'], ['(+)-JQ1', 'A'], ['CD4+ T']]
        """
        return [piece.strip() for piece in self._joint.split(label)]

    def join(self, names: Sequence[str]) -> str:
        """Return the label of a combination."""
        return self._separator.join(names)

    @property
    def first_control(self) -> str:
        """The label that a control is given if it has none of its own."""
        return self._control[0]

    def control_name(self, label: str) -> str | None:
        """Return the control that a label is, by its name, a pattern, its number or its family of guides."""
        if label not in self._names:
            self._names[label] = self._control_name(label)
        return self._names[label]

    def _control_name(self, label: str) -> str | None:
        if label in self._control:
            return label
        matching = (pattern for pattern in self._patterns if fnmatchcase(label, pattern))
        alike = self._numbers.get(_number(label)) or self._families.get(control_guide_family(label) or "")
        return next(matching, alike)

    def parts(self, label: str) -> frozenset[str]:
        """Return the targets that a label names: two for ``A+B``, and one for ``A`` or ``A+ctrl``."""
        pieces = set(self.pieces(label)) - self._pieces_of_controls
        return frozenset(x for x in pieces if x not in _FILLERS and not self.control_name(x))

    def require_controls(self, labels: pd.Index, where: str) -> None:
        """Refuse a control that does not occur, even as a part of a label, or whose spelling is in doubt."""
        names = {*labels, *(piece for label in labels for piece in self.pieces(label))}
        found = set(map(self.control_name, names))
        if (missing := [name for name in self._control if name not in found]) or not self._control:
            match_labels("control", missing, labels, where)
        folded = {name.casefold() for name in self._control}
        if twins := [
            label for label in labels if label.casefold() in folded and not self.control_name(label)
        ]:
            raise ValueError(
                f"{where} also has {listing(twins)}, which differs from a control label only in case. "
                "Add it to control, or rename it."
            )

    def meanings(self, labels: pd.Index, known: Collection[str] = ()) -> dict[str, str | None]:
        """Return the label that each stands for, or ``None`` for no call. ``known`` spellings are kept."""
        meanings: dict[str, str | None] = {}
        spellings = defaultdict(list)
        for label in labels:
            if label in known:
                meanings[label] = label
            elif (name := self.control_name(label)) or is_no_call(label):
                meanings[label] = name
            elif parts := self.parts(label):
                spellings[parts].append(label)
            else:
                meanings[label] = self.first_control if len(self.pieces(label)) > 1 else label
        usual = {self.parts(label): label for label in known} if spellings else {}
        for parts, alike in spellings.items():
            name = alike[0] if len(alike) == 1 else self.join(sorted(parts))
            meanings |= dict.fromkeys(alike, usual.get(parts, name))
        return meanings

    def read(self, labels: pd.Categorical, known: Collection[str] = ()) -> pd.Categorical:
        """Return what each cell's label stands for."""
        meanings = self.meanings(labels.categories, known)
        names = pd.Categorical([*map(meanings.get, labels.categories), None])
        return pd.Categorical.from_codes(names.codes[labels.codes], names.categories.astype(object))


def _number(label: str) -> float | None:
    """Return the value of a plain number, so that 0.0 names the label 0. 007 is a name."""
    return np.float64(label) if re.fullmatch(r"(0|[1-9]\d*)(\.\d+)?", label) else None
