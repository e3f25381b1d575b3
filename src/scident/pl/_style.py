"""The colours and the wording that all figures share."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

# Okabe and Ito's colours, which stay apart under the common kinds of colour blindness.
RED = "#d55e00"
BLUE = "#0072b2"
GREEN = "#009e73"
ORANGE = "#e69f00"
GREY = "#8c8c8c"
FAINT = "#dcdcdc"
# For labels on a map: those colours, and three of Paul Tol's.
CATEGORIES = (BLUE, RED, GREEN, ORANGE, "#cc79a7", "#56b4e9", "#000000", "#882255", "#999933", "#332288")

# The colour and marker of each series in a panel. The markers tell them apart in black and white.
SERIES = ((BLUE, "o"), (RED, "s"), (GREEN, "^"), ("black", "D"))

# Without these, matplotlib reads a name with two dollar signs as a formula.
PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}

FOLD_CHANGE = "log2 fold change from controls"
DISTANCE = "distance from controls (s.d.)"
MAP_NAMES = {"background": "Background", "salient": "Response"}
STRENGTH = "r.m.s. log2 fold change"
ACTIVITY = "programme activity"

_MAX_CHARACTERS = 60


def short(name: object, limit: int = 30) -> str:
    """Put a name on one line, and cut the middle out of a long one.

    >>> short("a" * 15 + "b" * 15, 20)
    'aaaaaaaaaaaa…bbbbbbb'
    """
    text = "".join(filter(str.isprintable, " ".join(str(name).split())))
    tail = 2 * (limit - 1) // 5
    return text if len(text) <= limit else f"{text[: limit - tail - 1]}…{text[-tail:]}"


def distinct(names: Iterable[object], limit: int) -> list[str]:
    """Shorten names, but not so far that two become the same.

    >>> distinct(["chr1:100200-100900", "chr1:100300-100900", "a"], 8)
    ['chr1:1002…00900', 'chr1:1003…00900', 'a']
    """
    names = list(names)
    for length in range(limit, _MAX_CHARACTERS):
        if len({short(name, length) for name in names}) == len(set(names)):
            return [short(name, length) for name in names]
    return [short(name, limit) for name in names]


def count(shown: int, total: int, noun: str) -> str:
    """Say how many are shown.

    >>> count(30, 3000, "targets"), count(3, 3, "targets"), count(0, 0, "targets")
    ('30 of 3,000 targets', 'all targets', 'no targets')
    """
    if not total:
        return f"no {noun}"
    return f"all {noun}" if shown == total else f"{shown:,} of {total:,} {noun}"


def with_interval(label: str) -> str:
    """Say under an axis what the lines through the points are."""
    return f"{label}\nwith 95% interval"
