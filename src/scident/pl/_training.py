"""The course of training."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pandas as pd
from matplotlib import pyplot as plt
from matplotlib.figure import Figure

if TYPE_CHECKING:
    from scident.model import MOCOcVAE


_MEASURES = {
    "elbo_control": "ELBO of controls",
    "elbo_perturbed": "ELBO of perturbed cells",
    "cka": "CKA between the blocks",
    "mmd": "Squared MMD of the backgrounds",
    "hsic": "HSIC between the blocks",
    "total_correlation": "Total correlation",
}
_WEIGHTS = {
    "mgda_weight": "Weight of controls",
    "cka_multiplier": "CKA multiplier",
    "mmd_multiplier": "MMD multiplier",
}


def training_curves(model: MOCOcVAE) -> Figure:
    """Draw both ELBOs, each constraint against its bound, the multipliers and the MGDA weight, by step."""
    if model.history is None:
        raise RuntimeError("The model is not trained. Call model.train() first.")
    history = pd.concat(model.history.values(), axis=1)
    measures = {name: title for name, title in _MEASURES.items() if f"{name}_train" in history}
    weights = {name: title for name, title in _WEIGHTS.items() if name in history}
    figure, grid = plt.subplots(2, len(measures), figsize=(3.2 * len(measures), 5), layout="constrained")
    for ax, (name, title) in zip(grid[0], measures.items(), strict=True):
        for cells, label in ("train", "training"), ("validation", "held out"):
            ax.plot(history[f"{name}_{cells}"], ".-", label=label)
        if name in model.objective.bounds:
            ax.axhline(model.objective.bounds[name], color="black", linestyle=":", label="bound")
        ax.set(title=title, xlabel="step")
        ax.legend(frameon=False)
    # Each multiplier goes under its constraint.
    places = {"mgda_weight": 0} | {f"{name}_multiplier": column for column, name in enumerate(measures)}
    for name, title in weights.items():
        grid[1, places[name]].plot(history[name], ".-")
        grid[1, places[name]].set(title=title, xlabel="step")
    grid[1, 1].plot(history["learning_rate"], ".-")
    grid[1, 1].set(title="Learning rate", xlabel="step")
    for ax in grid[1]:
        if not ax.lines:
            ax.remove()
    return figure
