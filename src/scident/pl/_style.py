"""What the figures of results share. They are narrow, so that their text stays legible on a phone."""

from __future__ import annotations

from collections.abc import Iterable

from matplotlib import pyplot as plt
from matplotlib.axes import Axes
from matplotlib.figure import Figure

WIDTH = 4.6
RED, BLUE, GREY = "#c0392b", "#1f6fb2", "#8a8f98"

_ROW = 0.21
_MAX_CHARACTERS = 20


def short(name: object, limit: int = _MAX_CHARACTERS) -> str:
    """Put a name on one line, and cut the middle out of a long one.

    >>> short("a" * 15 + "b" * 15)
    'aaaaaaaaaaaa…bbbbbbb'
    """
    text = "".join(filter(str.isprintable, " ".join(str(name).split())))
    return text if len(text) <= limit else f"{text[: limit - 8]}…{text[-7:]}"


def panel(height: float = 3.2) -> tuple[Figure, Axes]:
    """Return one plain panel."""
    figure, ax = plt.subplots(figsize=(WIDTH, height), layout="constrained")
    ax.spines[["top", "right"]].set_visible(False)
    return figure, ax


def rows_panel(names: Iterable[object]) -> tuple[Figure, Axes]:
    """Return a panel with a row for each name, from the top, at heights 0, 1, 2 and so on."""
    labels = [short(name) for name in names]
    figure, ax = panel(1.3 + _ROW * max(len(labels), 3))
    ax.set_yticks(range(len(labels)), labels, parse_math=False)
    ax.set_ylim(max(len(labels), 1) - 0.4, -0.6)
    return figure, ax


def title(figure: Figure, text: str) -> None:
    """Set a title that may hold users' text."""
    figure.suptitle(text, fontsize="medium", fontweight="bold", parse_math=False)


def count(shown: int, total: int, noun: str) -> str:
    """Say how many are shown.

    >>> count(30, 3000, "targets"), count(3, 3, "targets")
    ('Top 30 of 3,000 targets', 'All targets')
    """
    return f"All {noun}" if shown == total else f"Top {shown} of {total:,} {noun}"


def legend(figure: Figure) -> None:
    """Put the legend under the panel, where it hides nothing."""
    if handles := [h for ax in figure.axes for h in ax.get_legend_handles_labels()[0]]:
        figure.legend(handles=handles, loc="outside lower center", ncols=3, frameon=False, columnspacing=1)
