"""The one panel that each figure is: its size, its rows, its title and its key."""

from __future__ import annotations

import textwrap
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from matplotlib import pyplot as plt
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.layout_engine import ConstrainedLayoutEngine

from ._style import PLAIN, short

# Lengths are in multiples of the font size, so that a figure keeps its shape under the user's style.
WIDTH = 22.0
HEIGHT = 17.0
ROW = 1.45
_ROOM_FOR_LABELS = 60
_LINE_CHARACTERS = 40
_KEY_CHARACTERS = 46
_SYMBOL_CHARACTERS = 4


@contextmanager
def canvas(ax: Axes | None, height: float = HEIGHT, width: float = WIDTH) -> Iterator[Axes]:
    """Give the axes to draw on: the user's, or new ones of this size in a figure that fits their labels."""
    if ax is not None:
        if not isinstance(ax, Axes):
            raise TypeError(f"ax is a {type(ax).__name__}. Pass one matplotlib Axes, such as axes[0].")
        ax.spines[["top", "right"]].set_visible(False)
        yield ax
        return
    inch = plt.rcParams["font.size"] / 72
    wanted = np.array([width, height]) * inch
    layout = ConstrainedLayoutEngine()
    figure, ax = plt.subplots(figsize=wanted + _ROOM_FOR_LABELS * inch, layout=layout)
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(False)
    try:
        yield ax
    except BaseException:
        plt.close(figure)
        raise
    with warnings.catch_warnings():
        # A letter that the font lacks is reported when the figure is shown or saved.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        # A colour bar's share of the figure follows the figure's size, so this takes two rounds.
        for _ in range(2):
            layout.execute(figure)
            size = figure.get_size_inches()
            figure.set_size_inches(*(size - size * ax.get_position().size + wanted))


def rows_height(n_rows: int, row: float = ROW) -> float:
    """Return the height of a panel with so many rows."""
    return max(n_rows * row, 4 * ROW)


def name_rows(ax: Axes, names: Iterable[object], noun: str, limit: int = 30) -> None:
    """Give a panel a row for each name, from the top, at heights 0, 1, 2 and so on."""
    labels = [short(name, limit) for name in names]
    ax.set_yticks(range(len(labels)), labels, **PLAIN)
    ax.set_ylim(max(len(labels), 1) - 0.4, -0.6)
    ax.set_ylabel(noun)


def stripe_rows(ax: Axes, n_rows: int) -> None:
    """Shade every other row, to show which row a point belongs to."""
    for y in range(0, n_rows, 2):
        ax.axhspan(y - 0.5, y + 0.5, color="#f2f2f2", linewidth=0, zorder=-1)


def note_rows(ax: Axes, notes: Iterable[str]) -> None:
    """Write a note to the right of each row that has one."""
    for row, note in enumerate(notes):
        if note:
            note_at(ax, row, note)


def note_at(ax: Axes, y: float, note: str) -> None:
    """Write a note to the right of the panel."""
    ax.text(1.02, y, note, transform=ax.get_yaxis_transform(), va="center", fontsize="small", **PLAIN)


def heading(ax: Axes, title: str, key: Sequence[Artist] | None = None) -> None:
    """Put the title over the panel, and under it the key, which by default lists what has a label."""
    handles = ax.get_legend_handles_labels()[0] if key is None else list(key)
    labels = [str(handle.get_label()) for handle in handles]
    n_lines = 0
    if handles:
        n_columns = max(n for n in range(1, len(labels) + 1) if n == 1 or _fits(labels, n))
        n_lines = -(-len(labels) // n_columns)
        legend = ax.legend(
            handles,
            labels,
            loc="lower left",
            bbox_to_anchor=(0, 1),
            ncols=n_columns,
            frameon=False,
            fontsize=0.85 * plt.rcParams["font.size"],
            borderpad=0,
            borderaxespad=0.4,
            handlelength=1.3,
            handletextpad=0.4,
            labelspacing=0.3,
            columnspacing=1,
        )
        plt.setp(legend.get_texts(), **PLAIN)
    pad = (0.8 + 1.25 * n_lines) * plt.rcParams["font.size"]
    lines = [textwrap.fill(line, _LINE_CHARACTERS) for line in title.splitlines()]
    ax.set_title("\n".join(lines), pad=pad, fontsize="medium", x=0, ha="left", **PLAIN)


def _fits(labels: list[str], n_columns: int) -> bool:
    columns = np.array_split([len(label) + _SYMBOL_CHARACTERS for label in labels], n_columns)
    return sum(column.max() for column in columns) <= _KEY_CHARACTERS
