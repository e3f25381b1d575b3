"""Lists and numbers in sentences."""

from __future__ import annotations

from collections.abc import Iterable


def some(names: Iterable[object], limit: int = 3, separator: str = ", ") -> str:
    """List the first few names.

    >>> some(["a", "b", "c", "d"], 2), some(["a", "b", "c"], 2)
    ('a, b and 2 more', 'a, b, c')
    """
    words = [str(name) for name in names]
    if len(words) <= limit + 1:
        return separator.join(words)
    return f"{separator.join(words[:limit])}{separator.strip(', ')} and {len(words) - limit:,} more"


def named(names: Iterable[object], limit: int = 3, separator: str = ", ") -> str:
    """List the first few names after a colon, or say nothing if there are none.

    >>> named(["a", "b"]), named([])
    (': a, b', '')
    """
    text = some(names, limit, separator)
    return f": {text}" if text else ""


def counted(n: int, noun: str) -> str:
    """Put a number before its noun.

    >>> counted(1, "gene"), counted(2000, "gene")
    ('1 gene', '2,000 genes')
    """
    return f"{n:,} {noun}" if n == 1 else f"{n:,} {noun}s"


def arrow(change: float) -> str:
    """Mark a rise or a fall."""
    return "↑" if change > 0 else "↓"
