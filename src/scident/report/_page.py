"""Filling the page."""

from __future__ import annotations

import base64
import io
import os
import platform
import warnings
from collections.abc import Mapping
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

import jinja2
import pandas as pd
from matplotlib import pyplot as plt
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from scident import pl
from scident._files import new_file
from scident._keys import CONTROL_GUIDE

if TYPE_CHECKING:
    from ._results import Results

_PACKAGES = ("scident", "scvi-tools", "torch", "anndata", "scanpy", "numpy", "scipy", "pandas")
# Text stays text, which the browser draws in any script. The salt makes equal figures equal files.
_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "scident", "font.size": 11}


def write(
    results: Results,
    path: str | os.PathLike[str],
    *,
    title: str = "a screen",
    settings: Mapping[str, object] | None = None,
    overwrite: bool = False,
) -> None:
    """Write the report as one HTML file that needs no other file and no network.

    Parameters
    ----------
    results
        What to show.
    path, overwrite
        The file, and whether to replace one that exists.
    title
        The screen's name.
    settings
        Anything to record beside the model's settings.
    """
    recorded = {**_model_settings(results), "fdr": results.fdr, **results.settings, **(settings or {})}
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"number": _number, "image": _image}
    with plt.style.context(["default", _STYLE]), plt.ioff():
        page = environment.get_template("page.html").render(
            title=title,
            r=results,
            pl=pl,
            targets=results.targets(),
            control_guides=results.hits[results.hits["status"] == CONTROL_GUIDE],
            gene_sets={} if results.programmes is None else results.programmes.gene_sets(symbols=True),
            settings={name: value for name, value in recorded.items() if value is not None and value != []},
            versions={"Python": platform.python_version()} | {name: version(name) for name in _PACKAGES},
        )
    with new_file(path, overwrite) as file:
        file.write_text(page, encoding="utf-8")


def _model_settings(results: Results) -> dict[str, Any]:
    model = results.model
    if model is None:
        return {}
    return model.design.keywords | model.settings | {"salient_prior": model.salient_prior}


def _number(value: Any, style: str = ".2f") -> str:
    """Format a value, or leave a missing one blank.

    >>> [_number(v, "p") for v in (0.0123, 2e-5, 0.0, float("nan"))]
    ['0.012', '2e-05', '<1e-99', '']
    """
    if pd.isna(value):
        return ""
    if style == "p":
        return "<1e-99" if value < 1e-99 else format(value, ".0e" if value < 1e-3 else ".2g")
    return format(value, style)


def _image(drawn: Axes | Figure) -> str:
    """Return a figure as the address of an image, in which a browser runs nothing."""
    figure: Any = drawn.figure
    stream = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(stream, format="svg", dpi=150, metadata={"Date": None})
    plt.close(figure)
    return "data:image/svg+xml;base64," + base64.b64encode(stream.getvalue()).decode()
