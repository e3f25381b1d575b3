"""Perturbations by axes."""

from __future__ import annotations

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib import pyplot as plt
from matplotlib.figure import Figure
from scipy.cluster.hierarchy import leaves_list, linkage

from scident._checks import require_whole
from scident.model import MOCOcVAE


def perturbation_axes(adata: AnnData, model: MOCOcVAE, *, max_perturbations: int = 50) -> Figure:
    """Draw each perturbation's mean salient shift from the controls, with similar ones side by side.

    Of more than ``max_perturbations``, those with the most evidence of a shift are shown.
    """
    require_whole(1, max_perturbations=max_perturbations)
    labels = model.design.read_labels(adata)
    control = labels.isin(model.design.control)
    if not control.any() or not (labels.notna() & ~control).any():
        raise ValueError("adata needs both controls and perturbed cells to show a shift.")
    salient = pd.DataFrame(model.get_latent_representation(adata))
    groups = salient[~control].groupby(labels[~control], observed=True)
    shifts = groups.mean() - salient[control].mean()
    shown = shifts.loc[(np.square(shifts).sum(axis=1) * groups.size()).nlargest(max_perturbations).index]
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
