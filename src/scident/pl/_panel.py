"""The one panel that each figure is: its size, its rows, its title and its key."""

from __future__ import annotations

import textwrap
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from matplotlib import pyplot as plt
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.transforms import Affine2D, ScaledTranslation

from ._style import PLAIN, distinct

# Lengths are in multiples of the font size, so that a figure keeps its shape under the user's style.
# At 8 points, the figure is as wide as a journal's column.
_FIGURE_WIDTH = 30.0
HEIGHT = 19.0
ROW = 1.35
_ROOM_FOR_LABELS = 60
_TITLE_CHARACTERS = 42
_LABEL_CHARACTERS = 30
_KEY_CHARACTERS = 52
_SYMBOL_CHARACTERS = 4
_TITLE: dict[str, Any] = {"fontsize": "medium", "fontweight": "bold", "horizontalalignment": "left", **PLAIN}


@contextmanager
def canvas(ax: Axes | None, height: float = HEIGHT, min_width: float = 16) -> Iterator[Axes]:
    """Give the axes to draw on: the user's, or new ones of this height in a figure that fits their labels."""
    if ax is not None:
        if not isinstance(ax, Axes):
            raise TypeError(f"ax is a {type(ax).__name__}. Pass one matplotlib Axes, such as axes[0].")
        ax.spines[["top", "right"]].set_visible(False)
        yield ax
        return
    inch = plt.rcParams["font.size"] / 72
    wanted = np.array([min_width, height]) * inch
    layout = ConstrainedLayoutEngine()
    figure, ax = plt.subplots(figsize=wanted + _ROOM_FOR_LABELS * inch, layout=layout)
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(False)
    try:
        yield ax
    except BaseException:
        plt.close(figure)
        raise
    with _measuring():
        wanted[1] = max(wanted[1], ax.yaxis.label.get_window_extent().height / figure.dpi)
        # Slanted names and the key overhang a narrow panel more than a wide one, so this takes two rounds.
        for _ in range(2):
            layout.execute(figure)
            width, height = figure.get_size_inches() * (1 - np.array(ax.get_position().size)) + wanted
            figure.set_size_inches(max(width, _FIGURE_WIDTH * inch), height)


@contextmanager
def _measuring() -> Iterator[None]:
    """Measure text in silence. A letter that the font lacks is reported when the figure is shown or saved."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def rows_height(n_rows: int, row: float = ROW) -> float:
    """Return the height of a panel with so many rows."""
    return max(n_rows * row, 4 * ROW)


def name_rows(ax: Axes, names: Iterable[object], noun: str) -> None:
    """Give a panel a row for each name, from the top, at heights 0, 1, 2 and so on."""
    # The name of a group, or of two things at once, needs more room than a gene's.
    labels = distinct(names, 36 if noun in ("group", "signature", "programme") or " and " in noun else 20)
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
    ax.text(1.02, y, note, transform=ax.get_yaxis_transform(), va="center", **PLAIN)


def colour_bar(ax: Axes, colours: ScalarMappable, label: str, extend: str) -> None:
    """Put a scale of colours under the panel's labels."""
    inch = plt.rcParams["font.size"] / 72
    top = _overhang(ax)[1] - 0.5 * inch
    panel: Any = ax.transAxes
    from_middle = ax.figure.dpi_scale_trans + ScaledTranslation(0.5, 0, panel)
    bar = ax.inset_axes((-6 * inch, top - 0.7 * inch, 12 * inch, 0.7 * inch), transform=from_middle)
    bar.grid(False)
    ax.figure.colorbar(colours, cax=bar, orientation="horizontal", label=label, extend=extend)


def title_and_key(ax: Axes, title: str, key: Sequence[Artist] | None = None) -> None:
    """Put the title over the panel, and under it the key, which by default lists what has a label.

    Both are placed by the panel's labels, so this comes last.
    """
    ax.set_xlabel(_wrapped(ax.get_xlabel(), _LABEL_CHARACTERS))
    left, bottom = _overhang(ax)
    inches = ax.figure.dpi_scale_trans
    text = ax.set_title(_wrapped(title, _TITLE_CHARACTERS), loc="center", **_TITLE)
    # Moved by its transform, which a later set_title resets.
    text.set_transform(
        Affine2D().translate(-0.5, 0) + text.get_transform() + ScaledTranslation(left, 0, inches)
    )
    if handles := ax.get_legend_handles_labels()[0] if key is None else list(key):
        labels = [str(handle.get_label()) for handle in handles]
        legend = ax.legend(
            handles,
            labels,
            loc="upper left",
            bbox_to_anchor=(0, 0),
            bbox_transform=ax.transAxes + ScaledTranslation(left, bottom, inches),
            ncols=max(n for n in range(1, len(labels) + 1) if n == 1 or _fits(labels, n)),
            frameon=False,
            fontsize="medium",
            borderpad=0,
            borderaxespad=0.5,
            handlelength=1.3,
            handletextpad=0.4,
            labelspacing=0.3,
            columnspacing=1,
        )
        plt.setp(legend.get_texts(), **PLAIN)


def _overhang(ax: Axes) -> tuple[float, float]:
    """Return how far the labels reach to the left of the panel and under it, in inches, as negatives."""
    with _measuring():
        boxes = [part.get_tightbbox() or ax.bbox for part in (ax.yaxis, ax.xaxis, *ax.child_axes)]
    bottom = min(box.y0 for box in boxes)
    return (boxes[0].x0 - ax.bbox.x0) / ax.figure.dpi, (bottom - ax.bbox.y0) / ax.figure.dpi


def _wrapped(text: str, n_characters: int) -> str:
    return "\n".join(textwrap.fill(line, n_characters) for line in text.splitlines())


def _fits(labels: list[str], n_columns: int) -> bool:
    columns = np.array_split([len(label) + _SYMBOL_CHARACTERS for label in labels], n_columns)
    return sum(column.max() for column in columns) <= _KEY_CHARACTERS
