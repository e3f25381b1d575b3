"""What a trained model says about its own fit."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from scident._arguments import listing
from scident._frame import Frame
from scident._screen import CellTable

from ._identifiability import Identifiability, assess
from ._probe import probe
from ._report import FitReport, count_active_axes
from ._setup import label_table
from ._sizes import LatentSizes, suggest_sizes
from ._training import Training


class Findings(Training):
    """The reports on a contrastive fit."""

    salient_prior: str
    frame_: dict[str, Any] | None = None

    @property
    def frame(self) -> Frame | None:
        """The frame that was supplied, or fitted in training; ``None`` if there is none."""
        return None if self.frame_ is None else Frame.from_dict(self.frame_)

    def report(self) -> FitReport:
        """Return the outcome of training: convergence, constraints, active axes and each label's status."""
        outcome = self._outcome()
        table = pd.DataFrame(outcome["perturbations"]).rename_axis(self.design.perturbation_key)
        return FitReport(
            n_steps=outcome["n_steps"],
            converged=outcome["converged"],
            constraints=pd.DataFrame(outcome["constraints"]),
            n_active_axes=outcome["n_active_axes"],
            n_salient_latent=self.module.prior.fixed_mean.shape[1],
            n_validation=outcome["n_validation"],
            perturbations=table,
            truncated=self.frame_ is not None and self.frame_["truncated"],
        )

    def identifiability(self) -> Identifiability:
        """Say which salient directions the theory identifies for this fit, and why."""
        outcome, report, notes = self._outcome(), self.report(), []
        if (frame := self.frame) is not None and (tied := frame.axes["tied"]).any():
            notes.append(
                f"The axes {listing(tied.index[tied])} have neighbours of near-equal strength. They repeat "
                "across seeds, but a frame from other cells may mix them: share this one."
            )
        if (
            not self.design.continuous
            and self.module.head.log_shape is not None
            and self.init_params_["non_kwargs"]["nb_shape"] is None
        ):
            notes.append("The proof takes the negative binomial shapes as known, and here they are learned.")
        if not report.converged:
            notes.append("Training stopped before it converged, and the theory is about the optimum.")
        sizes = np.array(outcome["training_sizes"])
        return assess(self.module.prior, sizes, outcome["probe"], report.constraints, notes)

    def suggest_latent_sizes(self) -> LatentSizes:
        """Say how many axes of each block held-out cells need. Ask a model that was given plenty."""
        return suggest_sizes(self._outcome()["probe"], self.module.prior.fixed_mean.shape[1], self.frame)

    def _concerns(self) -> list[str]:
        return self.report().concerns()

    def _salient_means(self, cells: CellTable, rows: np.ndarray) -> np.ndarray:
        ordered, back = np.unique(rows, return_inverse=True)  # a file is quick to read in order
        return np.concatenate(self._map(lambda batch: self.module.inference(batch)[1].mean, cells, ordered))[
            back
        ]

    def _assess(self, cells: CellTable, training: np.ndarray, validation: np.ndarray) -> dict[str, Any]:
        def salient(rows: np.ndarray) -> list[np.ndarray]:
            means = self._salient_means(cells, rows)
            return [means[cells.control[rows]], means[~cells.control[rows]]]

        n_active = count_active_axes(salient(training[:50_000]), salient(validation))
        if self.frame is not None and self.salient_prior == "fixed":
            n_active = max(n_active, self.frame.n_axes)  # these passed a test of their own, on more cells
        perturbed = training[~cells.control[training]]
        return {
            "n_active_axes": n_active,
            "n_validation": len(validation),
            "perturbations": label_table(self.adata, self.design),
            "probe": probe(self.module, cells, validation),
            "training_sizes": np.bincount(
                cells.labels[perturbed], minlength=len(self.design.labels)
            ).tolist(),
        }
