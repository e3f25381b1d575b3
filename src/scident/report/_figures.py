"""Putting the figures of :mod:`scident.pl` on the page."""

from __future__ import annotations

import base64
import io
import warnings
from typing import TYPE_CHECKING, Any

from matplotlib import pyplot as plt
from matplotlib.axes import Axes

from scident import pl
from scident.pl._style import short

from ._targets import cluster_names

if TYPE_CHECKING:
    from scident.tl import Programmes

    from ._results import Results

# Text stays text, which the browser draws in any script. The salt makes equal figures equal files.
STYLE = {"svg.fonttype": "none", "svg.hashsalt": "scident", "font.size": 11}


def image(drawn: Axes) -> str:
    """Return a figure as the address of an image, in which a browser runs nothing."""
    figure: Any = drawn.figure
    stream = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(stream, format="svg", dpi=150, metadata={"Date": None})
    plt.close(figure)
    return "data:image/svg+xml;base64," + base64.b64encode(stream.getvalue()).decode()


def named_clusters(results: Results, programmes: Programmes) -> Axes:
    """Draw the hits by programmes, with the clusters named as they are on the rest of the page."""
    ax = pl.programmes(programmes, max_rows=25)
    names = cluster_names(results).reindex(programmes.clusters.index, fill_value="")
    notes = {f"cluster {number}": name for number, name in zip(programmes.clusters, names, strict=True)}
    for text in ax.texts:
        if text.get_text() in notes:
            text.set_text(short(notes[text.get_text()]))
    return ax
