"""Comparisons of labels, as people write them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import TypeAlias

import numpy as np
import pandas as pd

from scident._arguments import closest
from scident._labels import as_list, label_text

from ._design import Design
from ._doses import respelled

Weights: TypeAlias = dict[str, float]
Contrasts: TypeAlias = str | Iterable[str] | Mapping[str, str | Mapping[str, float]]

_COMMA = r"\s*,\s*"
# From the loosest to the tightest. A plus joins the targets of a combination, and is no operator.
_OPERATORS = (r"\s+(?:vs\.?|versus|against)\s+", r"\s+[-\u2212\u2013]\s+", _COMMA, "-")
_FORM = "Write a contrast as 'A vs B', with commas between labels to average, as in 'A, B vs C'."


class Reader:
    """Reads contrasts of these targets. The controls have no weight: they take up what the others leave."""

    def __init__(self, design: Design, targets: pd.Index):
        self._design = design
        self._targets = targets
        self._by_parts = {design.parts(label): label for label in targets}
        self._unknown: list[str] = []

    def label(self, argument: str, value: object) -> str | None:
        """Return the target that a user named, in any of its spellings, or ``None`` for the controls."""
        found = self._weights_of_label(label_text(value) or "")
        if found is None:
            raise ValueError(
                f"{argument} names {value!r}, which is no label of these cells. The closest are: "
                f"{closest(value, [*self._targets, *self._design.control])}."
            )
        return next(iter(found), None)

    def contrasts(self, given: Contrasts) -> dict[str, Weights]:
        """Return the weight of each target, by each contrast's name."""
        entries = given.items() if isinstance(given, Mapping) else map(self._named, as_list(given))
        found: dict[str, Weights] = {}
        for name, contrast in entries:
            weights = {label: x for label, x in self._weights(contrast).items() if abs(x) > 1e-9}
            if not weights:
                raise ValueError(f"The contrast {name!r} compares a label with itself. {_FORM}")
            if found.setdefault(str(name), weights) != weights:
                raise ValueError(f"Two contrasts are named {name!r}. Give each its own name.")
        if not found:
            raise ValueError("contrasts is empty. Leave it out to compare each target with the controls.")
        return found

    def _named(self, text: object) -> tuple[str, str]:
        if not isinstance(text, str):
            raise TypeError(f"contrasts holds {text!r}. {_FORM} Give weights as {{name: {{label: weight}}}}.")
        name, sign, contrast = (part.strip() for part in text.partition("="))
        return (name, contrast) if sign and name and self._parsed(text) is None else (text.strip(), text)

    def _weights(self, contrast: object) -> Weights:
        if isinstance(contrast, str):
            self._unknown = []
            if (found := self._parsed(contrast)) is None:
                known = [*self._targets, *self._design.control]
                raise ValueError(
                    f"The contrast {contrast!r} names {self._unknown[0]!r}, which is no cell's label. "
                    f"The closest are: {closest(self._unknown[0], known, 5)}. {_FORM}"
                )
            return found
        if not isinstance(contrast, Mapping) or not all(
            isinstance(x, Real) and np.isfinite(float(x)) for x in contrast.values()
        ):
            raise TypeError(
                f"contrasts holds {contrast!r}. {_FORM} Give weights as {{name: {{label: weight}}}}."
            )
        labels = [self.label("contrasts", label) for label in contrast]
        if None in labels and abs(sum(contrast.values())) > 1e-2:
            raise ValueError(
                f"The weights {contrast!r} do not sum to 0. Change them, or leave the controls out."
            )
        return _sum((x, {label: 1.0}) for label, x in zip(labels, contrast.values(), strict=True) if label)

    def _weights_of_label(self, text: str) -> Weights | None:
        if text in self._targets:
            return {text: 1.0}
        if self._design.vocabulary.control_name(text) or text.casefold() in ("control", "controls"):
            return {}
        label = self._by_parts.get(frozenset(map(self._spelled, self._design.parts(text))))
        return None if label is None else {label: 1.0}

    def _spelled(self, part: str) -> str:
        return part if self._design.dose_key is None else respelled(part)

    def _parsed(self, text: str) -> Weights | None:
        """Try each place to cut the text, since a label may hold a comma, a dash or brackets."""
        text = text.strip()
        if (found := self._weights_of_label(text)) is not None:
            return found
        for operator in _OPERATORS:
            if not (cuts := _cuts(operator, text)):
                continue
            if operator == _OPERATORS[0] and len(cuts) > 1:
                raise ValueError(
                    f"{text!r} has two comparisons. Give each as a contrast, or put them in brackets."
                )
            if operator == _COMMA and (items := self._listed(text)):
                return _sum((1 / len(items), item) for item in items)
            for before, after in reversed(cuts) if operator != _COMMA else ():
                if (left := self._parsed(before)) is not None and (right := self._parsed(after)) is not None:
                    return _sum([(1, left), (-1, right)])
            break
        if text[:1] + text[-1:] == "()" and (found := self._parsed(text[1:-1])) is not None:
            return found
        self._unknown.append(text)
        return None

    def _listed(self, text: str) -> list[Weights] | None:
        """Read labels with commas between them. A comma cuts only where a label ends."""
        for before, after in [*_cuts(_COMMA, text), (text, "")]:
            first = self._weights_of_label(before) if _cuts(_COMMA, before) else self._parsed(before)
            if first is not None and (others := self._listed(after) if after else []) is not None:
                return [first, *others]
        return None


def _cuts(operator: str, text: str) -> list[tuple[str, str]]:
    """Return the text before and after each operator that is outside brackets."""
    cuts = ((text[: x.start()], text[x.end() :]) for x in re.finditer(operator, text, re.I))
    return [cut for cut in cuts if cut[0].count("(") == cut[0].count(")")]


def _sum(terms: Iterable[tuple[float, Weights]]) -> Weights:
    total: Weights = {}
    for factor, weights in terms:
        for label, weight in weights.items():
            total[label] = total.get(label, 0) + float(factor) * weight
    return total
