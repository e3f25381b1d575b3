"""Perturbations by axes."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes
from scipy.cluster.hierarchy import leaves_list, linkage

from scident._arguments import require_whole
from scident._keys import axis_names
from scident._labels import Labels
from scident._screen import Layout

from ._marks import heat_map
from ._style import count
from ._tables import named

if TYPE_CHECKING:
    from scident.model import MOCOcVAE


def perturbation_axes(
    adata: AnnData,
    model: MOCOcVAE,
    perturbations: Labels | None = None,
    *,
    max_perturbations: int = 50,
    ax: Axes | None = None,
) -> Axes:
    """Draw each target's mean response along the model's salient axes, from the controls of its own lanes.

    Parameters
    ----------
    adata, model
        The cells, and their trained model.
    perturbations
        The targets to draw, in this order. By default similar targets are side by side, and those that are
        not estimable are left out.
    max_perturbations
        The most targets, if none is named. Those with the most evidence of a response are shown.
    ax
        Where to draw. By default, in a new figure.
    """
    require_whole(1, max_perturbations=max_perturbations)
    layout = Layout(adata, model.design)
    salient = np.asarray(model.get_latent_representation(adata, layout.rows))
    shifts = pd.DataFrame(layout.shifts(salient), layout.targets, axis_names(salient.shape[1])).dropna()
    if not len(shifts):
        raise ValueError("No perturbation has controls in its lanes, so there is no response to show.")
    # Programmes are shown as activities. A spare axis takes the scale of the weakest.
    frame = model.frame
    scale = "distance from controls (s.d.)"
    if frame is not None and frame.units is not None:
        shifts /= frame.units.reindex(shifts.columns, fill_value=frame.units.min())
        scale = "activity, as the model reads it"
    if perturbations is None:
        evidence = np.square(shifts).sum(axis=1) * layout.target_table()["n_matched"][shifts.index]
        shown = shifts.loc[evidence.nlargest(max_perturbations).index]
        if len(shown) > 2:
            shown = shown.iloc[leaves_list(linkage(shown, "average", optimal_ordering=True))]
    else:
        shown = shifts.loc[named("perturbations", perturbations, shifts.index, "the estimable targets")]
    return heat_map(
        ax,
        shown.rename_axis(index="target", columns="axis"),
        title=f"Salient axes: {count(len(shown), len(shifts), 'targets')}",
        scale=scale,
    )
