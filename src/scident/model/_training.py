"""Training, and its record."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any, get_args

import numpy as np
import pandas as pd
import torch
from anndata import AnnData
from lightning.pytorch import Callback

from scident._checks import Cells, require_choice, require_fraction, require_positive, require_whole
from scident.module import ContrastiveModule
from scident.nn import GaussianHead, GeneLikelihood
from scident.stats import MIN_CELLS
from scident.train import (
    ROUND,
    CellTable,
    Objective,
    Schedule,
    TrainingBatches,
    TrainingPlan,
    fit,
    seeded,
    stratified_split,
    validation_batches,
)

from ._outputs import Outputs

_MAX_STEPS = 20_000


class Training(Outputs):
    """A model that trains. Its record is plain data, which any release can unpickle."""

    objective: Objective
    history_: list[dict[str, float]] | None
    outcome_: dict[str, Any] | None = None

    def _build(
        self,
        kind: type[ContrastiveModule],
        gene_likelihood: GeneLikelihood | None,
        decoder: str,
        seed: int | None,
        **options: Any,
    ) -> GeneLikelihood:
        """Check what all models are given, set ``seed`` and ``module``, and return the likelihood."""
        design, n_latent = self.design, options["n_background_latent"] + options["n_salient_latent"]
        likelihood = gene_likelihood or ("nb" if design.moments is None else "gaussian")
        require_choice("gene_likelihood", likelihood, get_args(GeneLikelihood))
        require_choice("decoder", decoder, ("piecewise", "linear"))
        if (likelihood == "gaussian") == (design.moments is None):
            raise ValueError(
                f"gene_likelihood={likelihood!r} does not suit the data. Set up with "
                f"continuous={design.moments is None}, or leave gene_likelihood out."
            )
        # In a model of groups, a cell has only one part of the salient block.
        if not design.control:
            n_latent -= options["n_salient_latent"] - options["n_salient_latent"] // len(design.labels)
        if n_latent > min(options["n_hidden"], len(design.genes)):
            raise ValueError(
                f"The two blocks have {n_latent} axes together, but with {len(design.genes)} genes and "
                f"n_hidden={options['n_hidden']} the decoder could not tell all the axes apart. Lower the "
                "latent sizes."
            )
        self.seed = int(torch.randint(2**31, ())) if seed is None else seed
        require_whole(0, seed=self.seed)
        with seeded(self.seed):
            self.module = kind(
                n_genes=len(design.genes),
                gene_likelihood=likelihood,
                linear_decoder=decoder == "linear",
                n_levels=[len(levels) for levels in design.levels.values()],
                n_continuous=len(design.scales),
                n_labels=len(design.labels),
                discriminator=self.objective.adversarial,
                **options,
            )
        if isinstance(self.module.head, GaussianHead) and design.moments is not None:
            self.module.head.scale.copy_(torch.tensor(design.moments[1]))
        return likelihood

    def train(
        self,
        max_epochs: int | None = None,
        *,
        max_steps: int | None = None,
        early_stopping: bool = True,
        indices: Cells = None,
        validation_size: float = 0.1,
        batch_size: int = 128,
        lr: float = 3e-3,
        accelerator: str = "auto",
        device: int | None = None,
        enable_progress_bar: bool = True,
        callbacks: Sequence[Callback] = (),
    ) -> None:
        """Train until the validation loss stalls with the constraints met. A second call trains on.

        Afterwards ``history`` has a table for each recorded value, by step.
        A constraint that held-out cells do not meet, and a lack of salient signal, are warnings.

        Parameters
        ----------
        max_epochs, max_steps
            An upper limit, in passes over the largest group or in steps. By default 20,000 steps, or two
            passes if that is more.
        early_stopping
            If false, train up to the limit.
        indices
            The cells to train and validate on; by default all that have a label.
        validation_size
            Share of each label's cells to hold out.
        batch_size
            Cells of each group in a step.
        lr
            Peak learning rate.
        accelerator, device
            Lightning's name for the hardware, and the number of the GPU to use.
        enable_progress_bar, callbacks
            As in Lightning, where an epoch is a round of 100 steps.
        """
        require_whole(MIN_CELLS, batch_size=batch_size)
        require_positive(lr=lr, validation_size=validation_size)
        require_fraction(validation_size=validation_size)
        limits = {
            k: v for k, v in {"max_epochs": max_epochs, "max_steps": max_steps}.items() if v is not None
        }
        require_whole(1, **limits)

        cells, rows = self.design.read_labelled(self._data(None), indices)
        training, validation = stratified_split(cells, rows, validation_size)
        done = self.outcome_["n_steps"] if self.outcome_ else 0
        if not done:
            self.module.start_from(*cells.gene_moments(training))
            self._start(cells, training)
        rng = np.random.default_rng([self.seed, 1, done])
        batches = TrainingBatches(cells, training, batch_size, ROUND, rng)
        per_unit = {"max_epochs": batches.steps_per_pass, "max_steps": 1}
        limit = min(
            (n * per_unit[k] for k, n in limits.items()), default=max(_MAX_STEPS, 2 * batches.steps_per_pass)
        )
        schedule = Schedule(
            limit, batches.steps_per_pass, early_stopping, warm=done > 0 or self._needs_prior_at_once()
        )
        plan = TrainingPlan(
            self.module,
            self.objective,
            schedule,
            validation_batches(cells, validation, rng),
            lr,
            torch.from_numpy(cells.labels[training[~cells.control[training]]]),
        )
        try:
            with seeded(int(rng.integers(2**31))):
                fit(
                    plan,
                    batches,
                    accelerator=accelerator,
                    device=device,
                    enable_progress_bar=enable_progress_bar,
                    callbacks=callbacks,
                )
        finally:
            if plan.rounds:
                self._record(plan, cells, training, validation)
        for concern in self._concerns():
            warnings.warn(concern, stacklevel=2)

    @property
    def history(self) -> dict[str, pd.DataFrame] | None:
        """A one-column table by step for each recorded value. A higher ELBO is better."""
        if self.history_ is None:
            return None
        table = pd.DataFrame(self.history_).set_index("step")
        return {name: table[[name]] for name in table}

    def was_trained_on(self, adata: AnnData | None = None, indices: Cells = None) -> np.ndarray:
        """Mark the cells that the frame or the weights were fitted to. They are known by their counts."""
        cells, rows = self._select(adata, indices, labelled=False)
        return np.isin(cells.fingerprints(rows), self._outcome()["trained_on"])

    def _outcome(self) -> dict[str, Any]:
        if self.outcome_ is None:
            raise RuntimeError("The model is not trained. Call model.train() first.")
        return self.outcome_

    def _record(
        self, plan: TrainingPlan, cells: CellTable, training: np.ndarray, validation: np.ndarray
    ) -> None:
        before = self.outcome_ or {"n_steps": 0, "trained_on": np.zeros(0, np.uint64)}
        self.history_ = (self.history_ or []) + [
            {"step": before["n_steps"] + step} | {name: float(value) for name, value in row.items()}
            for step, row in plan.rounds.items()
        ]
        self.train_indices_, self.validation_indices_ = np.sort(training), np.sort(validation)
        self.test_indices_ = np.setdiff1d(np.arange(len(cells.size)), np.r_[training, validation])
        self.is_trained_ = True

        self.outcome_ = {
            "n_steps": before["n_steps"] + max(plan.rounds),
            "converged": plan.schedule.stalled_at is not None and max(plan.rounds) >= plan.schedule.end,
            "constraints": plan.constraints(plan.held_out).to_dict(),
            "trained_on": np.union1d(before["trained_on"], cells.fingerprints(training)),
        } | self._assess(cells, training, validation)

    def _start(self, cells: CellTable, training: np.ndarray) -> None:
        """Prepare for the first step."""

    def _needs_prior_at_once(self) -> bool:
        """Say whether to do without the warm-up of the KL terms."""
        return False

    def _assess(self, cells: CellTable, training: np.ndarray, validation: np.ndarray) -> dict[str, Any]:
        """Return what else to record of the fit."""
        return {}

    def _concerns(self) -> list[str]:
        """Return what to warn of after training."""
        raise NotImplementedError
