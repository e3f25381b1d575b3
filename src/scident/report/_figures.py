"""Putting the figures of :mod:`scident.pl` on the page."""

from __future__ import annotations

import base64
import io
import warnings
from pathlib import Path
from typing import Any

from matplotlib import pyplot as plt
from matplotlib.axes import Axes

# Text stays text, which the browser draws in any script. The salt makes equal figures equal files.
STYLE = {"svg.fonttype": "none", "svg.hashsalt": "scident", "font.size": 11}


def save(drawn: Axes, file: Path | io.BytesIO) -> None:
    """Write a figure as SVG, and close it."""
    figure: Any = drawn.figure
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(file, format="svg", dpi=150, metadata={"Date": None})
    plt.close(figure)


def image(drawn: Axes) -> str:
    """Return a figure as the address of an image, in which a browser runs nothing."""
    stream = io.BytesIO()
    save(drawn, stream)
    return "data:image/svg+xml;base64," + base64.b64encode(stream.getvalue()).decode()
