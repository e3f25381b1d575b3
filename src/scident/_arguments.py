"""Checks of plain arguments. Each error names the argument, the value found and the fix."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from difflib import SequenceMatcher
from numbers import Integral, Real

_NAME_LENGTH = 80


def listing(names: Iterable[object], limit: int = 10) -> str:
    """Quote the first few names, and count the rest. A long name is cut short.

    >>> listing("abc", limit=2)
    "'a', 'b' and 1 more"
    """
    texts = map(str, names)
    quoted = [repr(text[:_NAME_LENGTH] + "..." * (len(text) > _NAME_LENGTH)) for text in texts]
    rest = f" and {len(quoted) - limit} more" if len(quoted) > limit else ""
    return ", ".join(quoted[:limit]) + rest if quoted else "none"


def closest(name: object, candidates: Iterable[object], limit: int = 10) -> str:
    """List the candidates, the most similar to ``name`` first."""
    wanted = str(name).casefold()[:_NAME_LENGTH]
    return listing(
        sorted(candidates, key=lambda c: -SequenceMatcher(None, wanted, str(c).casefold()).ratio()), limit
    )


def require_choice(argument: str, value: object, choices: Collection[object]) -> None:
    """Refuse a value that is not one of the choices."""
    if value not in list(choices):
        raise ValueError(f"{argument}={value!r} is not known. Use one of: {closest(value, choices, 30)}.")


def require_at_least(minimum: float, **values: object) -> None:
    """Refuse anything but finite numbers from ``minimum`` up."""
    for argument, value in values.items():
        if not isinstance(value, Real) or not minimum <= float(value) < float("inf"):
            raise ValueError(f"{argument}={value!r} is out of range. Use a number from {minimum} up.")


def require_whole(minimum: int, **values: object) -> None:
    """Refuse anything but whole numbers from ``minimum`` up."""
    for argument, value in values.items():
        if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
            raise ValueError(f"{argument}={value!r} is out of range. Use a whole number from {minimum} up.")


def require_positive(**values: object) -> None:
    """Refuse anything but finite numbers above zero."""
    for argument, value in values.items():
        if not isinstance(value, Real) or not 0 < float(value) < float("inf"):
            raise ValueError(f"{argument}={value!r} is out of range. Use a number above 0.")


def require_rate(**values: object) -> None:
    """Refuse anything outside (0, 1)."""
    require_positive(**values)
    require_fraction(**values)


def require_fraction(**values: object) -> None:
    """Refuse anything outside [0, 1)."""
    for argument, value in values.items():
        if not isinstance(value, Real) or not 0 <= float(value) < 1:
            raise ValueError(f"{argument}={value!r} is out of range. Use a number from 0 to under 1.")


def rounded(value: float) -> str:
    """Write a number with two significant digits, as 1200 and not as 1.2e+03."""
    return f"{float(f'{value:.2g}'):g}"
