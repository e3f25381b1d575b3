"""What a trained model says about its own fit."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch

from scident._arguments import listing
from scident._screen import CellTable
from scident.nn import LabelPrior

from ._identifiability import Identifiability, assess
from ._outputs import posterior_means
from ._probe import DEAD_VARIANCE, probe
from ._report import FitReport, count_active_axes
from ._setup import label_table

if TYPE_CHECKING:
    from ._mococvae import MOCOcVAE

# Active axes are proposed by so many training cells of each group, and tested in as many held-out ones.
_MAX_CELLS = 25_000


def fit_report(model: MOCOcVAE) -> FitReport:
    """Return the outcome of training."""
    outcome = model._outcome()
    table = pd.DataFrame(outcome["perturbations"]).rename_axis(model.design.perturbation_key)
    n_axes = model.module.prior.fixed_mean.shape[1]
    n_live = int((np.array(outcome["probe"]["variance"][-n_axes:]) >= DEAD_VARIANCE).sum())
    return FitReport(
        n_steps=outcome["n_steps"],
        converged=outcome["converged"],
        constraints=pd.DataFrame(outcome["constraints"]),
        n_active_axes=min(outcome["n_active_axes"], n_live),
        n_salient_latent=n_axes,
        n_validation=outcome["n_validation"],
        perturbations=table,
        truncated=model.frame_ is not None and model.frame_["truncated"],
    )


def identifiability(model: MOCOcVAE) -> Identifiability:
    """Apply the theory to a fit, and note the assumptions that it does not meet."""
    outcome = model._outcome()
    report = model.report()
    notes = []
    if (frame := model.frame) is not None and (tied := frame.axes["tied"]).any():
        notes.append(
            f"The axes {listing(tied.index[tied])} have neighbours of near-equal strength. They repeat "
            "across seeds, but a frame from other cells may mix them: share this one."
        )
    if (
        not model.design.continuous
        and model.module.head.log_shape is not None
        and model.init_params_["non_kwargs"]["nb_shape"] is None
    ):
        notes.append("The proof takes the negative binomial shapes as known, and here they are learned.")
    if not report.converged:
        notes.append("Training stopped before it converged, and the theory is about the optimum.")
    sizes = np.array(outcome["training_sizes"])
    prior = model.module.prior
    if frame is not None and model.salient_prior == "mixture":
        notes.append(
            "The prior's means are those of states that were found in the counts, and not of labels."
        )
        sizes = frame.n_cells.to_numpy()
        prior = LabelPrior(len(sizes), report.n_salient_latent, learnable=False)
        prior.fixed_mean[:-1, : frame.n_axes] = torch.tensor(frame.means.to_numpy())
    return assess(prior, sizes, outcome["probe"], report.constraints, notes)


def measure_fit(
    model: MOCOcVAE, cells: CellTable, training: np.ndarray, validation: np.ndarray
) -> dict[str, Any]:
    """Return, as plain data, what the reports need of the cells."""

    def salient(rows: np.ndarray) -> list[np.ndarray]:
        controls, perturbed = (group[:_MAX_CELLS] for group in cells.groups(rows))
        means = posterior_means(model.module, cells, np.r_[controls, perturbed])[1]
        return np.split(means, [len(controls)])

    n_active = count_active_axes(salient(training), salient(validation))
    if model.frame is not None and model.fits_frame:
        n_active = max(n_active, model.frame.n_axes)  # these passed a test of their own, on more cells
    perturbed = training[~cells.control[training]]
    return {
        "n_active_axes": n_active,
        "n_validation": len(validation),
        "perturbations": label_table(model.adata, model.design),
        "probe": probe(model.module, cells, validation),
        "training_sizes": np.bincount(cells.labels[perturbed], minlength=len(model.design.labels)).tolist(),
    }
