"""A predicted change."""

from __future__ import annotations

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from scident._arguments import require_whole
from scident._labels import Labels

from ._marks import intervals
from ._panel import canvas, name_rows, rows_height, title_and_key
from ._style import GREY, RED, short
from ._tables import named


def counterfactual(
    prediction: AnnData, *, genes: Labels | None = None, max_genes: int = 20, ax: Axes | None = None
) -> Axes:
    """Draw genes' expression as it is and as the model predicts it, averaged over the predicted cells.

    Parameters
    ----------
    prediction
        What :func:`scident.tl.counterfactual` returned.
    genes
        The genes to draw, in this order. By default, the ``max_genes`` that move most.
    ax
        Where to draw. By default, in a new figure.
    """
    require_whole(1, max_genes=max_genes)
    if "factual" not in getattr(prediction, "layers", ()):
        raise TypeError("prediction is not what scident.tl.counterfactual returned. Pass that.")
    layers = {"value": prediction.X} | {name: prediction.layers[name] for name in ("factual", "low", "high")}
    table = pd.DataFrame({name: layer.mean(axis=0) for name, layer in layers.items()}, prediction.var_names)
    names = (np.log1p(table["value"]) - np.log1p(table["factual"])).abs().nlargest(max_genes).index
    if genes is not None:
        names = named("genes", genes, table.index, "the predicted genes")
    shown = table.loc[names].assign(y=np.arange(len(names)))
    with canvas(ax, rows_height(len(shown))) as ax:
        name_rows(ax, shown.index, "gene")
        ax.plot(shown["factual"], shown["y"], "s", color=GREY, markersize=4.5, label="as they are")
        intervals(ax, shown, RED, label=f"predicted, {prediction.uns['interval']:.0%} interval")
        ax.set(xscale="log", xlabel="expected counts in a cell")
        ax.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        ax.xaxis.set_minor_formatter(NullFormatter())
        left, right = ax.get_xlim()
        ax.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if right < 100 * left else (1,)))
        title_and_key(ax, f"Cells as {short(prediction.uns['to'])}")
    return ax
