"""The course of training."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from scident._arguments import require_choice

from ._panel import canvas, title_and_key
from ._style import BLUE, RED

if TYPE_CHECKING:
    from scident.model import MOCOcVAE

_PANELS = {
    "elbo": "evidence lower bound (ELBO)",
    "cka": "CKA between the blocks",
    "mmd": "squared MMD of the backgrounds",
    "hsic": "HSIC between the blocks",
    "total_correlation": "total correlation",
    "mgda_weight": "weight of controls",
    "cka_multiplier": "CKA multiplier",
    "mmd_multiplier": "MMD multiplier",
    "learning_rate": "learning rate",
}
# What follows a panel's name in the history, with its label, colour, and marker and line.
_CURVES = {
    "": (None, BLUE, ".-"),
    "_train": ("training", BLUE, "x--"),
    "_validation": ("held out", BLUE, ".-"),
    "_control_train": ("controls, training", BLUE, "x--"),
    "_control_validation": ("controls, held out", BLUE, ".-"),
    "_perturbed_train": ("perturbed, training", RED, "x--"),
    "_perturbed_validation": ("perturbed, held out", RED, ".-"),
}


def training_curves(model: MOCOcVAE, *, panel: str = "elbo", ax: Axes | None = None) -> Axes:
    """Draw one measure over the course of training, to see whether it settled.

    Parameters
    ----------
    model
        A trained model.
    panel
        ``"elbo"``, for controls and for perturbed cells; a constraint, with its bound if it has one:
        ``"cka"``, ``"mmd"``, ``"hsic"`` or ``"total_correlation"``; or ``"cka_multiplier"``,
        ``"mmd_multiplier"``, ``"mgda_weight"`` or ``"learning_rate"``. A model has those that it used.
    ax
        Where to draw. By default, in a new figure.
    """
    if model.history is None:
        raise RuntimeError("The model is not trained. Call model.train() first.")
    history = pd.concat(model.history.values(), axis=1)
    require_choice(
        "panel", panel, [name for name in _PANELS if any(name + end in history for end in _CURVES)]
    )
    with canvas(ax, 15) as ax:
        for ending, (label, colour, line) in _CURVES.items():
            if panel + ending in history:
                ax.plot(history[panel + ending].dropna(), line, color=colour, markersize=4, label=label)
        if panel in model.objective.bounds:
            ax.axhline(model.objective.bounds[panel], color="black", linestyle=":", label="bound")
        ax.set(xlabel="training step", ylabel=_PANELS[panel])
        ax.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        title_and_key(ax, "Training")
    return ax
