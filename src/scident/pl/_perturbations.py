"""Perturbations by axes."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib import pyplot as plt
from matplotlib.figure import Figure
from scipy.cluster.hierarchy import leaves_list, linkage

from scident._arguments import require_whole
from scident._screen import Layout

if TYPE_CHECKING:
    from scident.model import MOCOcVAE


def perturbation_axes(adata: AnnData, model: MOCOcVAE, *, max_perturbations: int = 50) -> Figure:
    """Draw each perturbation's mean salient shift from the controls of its own lanes.

    Similar perturbations are side by side, and those that are not estimable are left out.
    Of more than ``max_perturbations``, those with the most evidence of a shift are shown.
    """
    require_whole(1, max_perturbations=max_perturbations)
    layout = Layout(adata, model.design)
    salient = np.asarray(model.get_latent_representation(adata, layout.rows))
    shifts = pd.DataFrame(layout.shifts(salient), layout.targets).dropna()
    if not len(shifts):
        raise ValueError("No perturbation has controls in its lanes, so there is no shift to show.")
    evidence = np.square(shifts).sum(axis=1) * layout.target_table()["n_matched"][shifts.index]
    shown = shifts.loc[evidence.nlargest(max_perturbations).index]
    if len(shown) > 2:
        shown = shown.iloc[leaves_list(linkage(shown, "average", optimal_ordering=True))]

    figure, ax = plt.subplots(
        figsize=(3.5 + 0.35 * shown.shape[1], 1.6 + 0.2 * len(shown)), layout="constrained"
    )
    limit = shown.abs().max(axis=None)
    image = ax.imshow(shown, cmap="RdBu_r", vmin=-limit, vmax=limit, aspect="auto")
    ax.set_yticks(range(len(shown)), shown.index, parse_math=False)
    ax.set_xticks(range(shown.shape[1]), [str(j + 1) for j in range(shown.shape[1])])
    ax.set(xlabel="salient axis", title=f"{len(shown)} of {len(shifts)} perturbations")
    figure.colorbar(image, label="mean shift from controls")
    return figure
