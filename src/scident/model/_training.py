"""Training, and its record."""

from __future__ import annotations

import logging
import os
import warnings
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, get_args

import numpy as np
import pandas as pd
import torch
from anndata import AnnData
from lightning.pytorch import Callback

from scident._arguments import (
    require_at_least,
    require_choice,
    require_fraction,
    require_positive,
    require_whole,
)
from scident._screen import CellTable
from scident._selection import Cells
from scident.module import ContrastiveModule
from scident.nn import MIN_CELLS, GaussianHead, GeneLikelihood
from scident.train import (
    ROUND,
    Checkpoint,
    Hardware,
    Objective,
    Schedule,
    TrainingBatches,
    TrainingPlan,
    describe_run,
    fit,
    seeded,
    stratified_split,
    validation_batches,
)

from ._outputs import Outputs
from ._setup import training_cells

logger = logging.getLogger(__name__)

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
        likelihood = gene_likelihood or ("gaussian" if design.continuous else "nb")
        require_choice("gene_likelihood", likelihood, get_args(GeneLikelihood))
        require_choice("decoder", decoder, ("piecewise", "linear"))
        if (likelihood == "gaussian") != design.continuous:
            raise ValueError(
                f"gene_likelihood={likelihood!r} does not suit the data. Set up with "
                f"continuous={not design.continuous}, or leave gene_likelihood out."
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
        self._seed_was_drawn = seed is None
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
        checkpoint: str | os.PathLike[str] | None = None,
        checkpoint_interval: float = 30.0,
        accelerator: str = "auto",
        devices: int | Sequence[int] = 1,
        num_nodes: int = 1,
        mixed_precision: bool = False,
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
            Cells of each group in a step, on each device.
        lr
            Peak learning rate.
        checkpoint, checkpoint_interval
            A file for the state of the run, which is written this many seconds apart, and at the end. If it
            exists, the run that it holds is finished, with the result that it would have had.
        accelerator
            ``"cpu"`` or ``"cuda"``. By default a CUDA GPU is used if there is one.
        devices, num_nodes
            How many devices to use on each machine, or a list of the GPUs' numbers, and how many machines.
            Several train by Lightning's DDP, which runs your whole script once for each.
        mixed_precision
            On a GPU, take the encoders' first product in bfloat16. All else stays in float32 or better.
        enable_progress_bar, callbacks
            As in Lightning, where an epoch is a round of 100 steps.
        """
        require_whole(MIN_CELLS, batch_size=batch_size)
        require_positive(lr=lr, validation_size=validation_size)
        require_fraction(validation_size=validation_size)
        require_at_least(0, checkpoint_interval=checkpoint_interval)
        hardware = Hardware(accelerator, devices, num_nodes)
        limits = {
            k: v for k, v in {"max_epochs": max_epochs, "max_steps": max_steps}.items() if v is not None
        }
        require_whole(1, **limits)
        file = None if checkpoint is None else Checkpoint(checkpoint, checkpoint_interval)

        if self.design.reference_width is not None:
            if self.outcome_ is None:
                raise ValueError("adata is set up as a query. Call setup_anndata to fit a model of its own.")
            if self.module.decoder.fixed_levels.all():
                logger.warning("The query has no new lane or level, so there is nothing to train.")
                return
        cells, rows = training_cells(self._data(None), self.design, indices)
        training, validation = stratified_split(cells, rows, validation_size)
        done = self.outcome_["n_steps"] if self.outcome_ else 0
        if file:
            options = {"max_epochs": max_epochs, "max_steps": max_steps, "batch_size": batch_size, "lr": lr}
            options |= {"early_stopping": early_stopping, "devices": hardware.n_processes}
            options["accelerator"] = hardware.arguments()["accelerator"]
            done = self._claim(file, options, cells, training, done)
        if not done:
            self.module.start_from(*map(torch.from_numpy, cells.gene_moments(training)))
            self._start(cells, training)
        rng = np.random.default_rng([self.seed, 1, done])
        batches = TrainingBatches(cells, training, batch_size, ROUND, rng, hardware.n_processes)
        per_unit = {"max_epochs": batches.steps_per_pass, "max_steps": 1}
        limit = min(
            (n * per_unit[k] for k, n in limits.items()), default=max(_MAX_STEPS, 2 * batches.steps_per_pass)
        )
        schedule = Schedule(
            int(limit),
            batches.steps_per_pass,
            bool(early_stopping),
            warm=done > 0 or self._needs_prior_at_once(),
        )
        plan = TrainingPlan(
            self.module,
            self.objective,
            schedule,
            batches,
            validation_batches(cells, validation, rng),
            lr=float(lr),
            labels=torch.from_numpy(cells.labels[training[~cells.control[training]]]),
            seed=int(rng.integers(2**31)),
            mixed_precision=mixed_precision,
            checkpoint=file,
        )
        if plan.step:
            logger.warning("Going on from step %d, which %s holds.", plan.step, checkpoint)
        try:
            fit(plan, hardware, enable_progress_bar, callbacks)
        finally:
            if plan.rounds:
                self._record(plan, cells, training, validation, done)
        for concern in self._concerns():
            warnings.warn(concern, stacklevel=2)

    def _claim(
        self, file: Checkpoint, options: dict[str, Any], cells: CellTable, training: np.ndarray, done: int
    ) -> int:
        """Check that a checkpoint is of this run, and return the steps that the model had before the run."""
        settings = self.init_params_["non_kwargs"]
        if file.saved and self._seed_was_drawn:
            self.seed = settings["seed"] = int(file.saved["run"]["seed"])
        options = settings | asdict(self.objective) | options
        return file.claim(describe_run(options, self.seed, cells, training), done)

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
        self, plan: TrainingPlan, cells: CellTable, training: np.ndarray, validation: np.ndarray, done: int
    ) -> None:
        trained_on = self.outcome_["trained_on"] if self.outcome_ else np.zeros(0, np.uint64)
        earlier = [row for row in self.history_ or [] if row["step"] <= done]
        self.history_ = earlier + [{"step": done + step} | row for step, row in plan.rounds.items()]
        self.train_indices_, self.validation_indices_ = np.sort(training), np.sort(validation)
        self.test_indices_ = np.setdiff1d(np.arange(len(cells.size)), np.r_[training, validation])
        self.is_trained_ = True
        if self.design.reference_width is not None:  # the rest is about the encoders, which did not move
            self._outcome()["n_steps"] = done + max(plan.rounds)
            return
        self.outcome_ = {
            "n_steps": done + max(plan.rounds),
            "converged": plan.schedule.stalled_at is not None and max(plan.rounds) >= plan.schedule.end,
            "constraints": plan.constraints(plan.held_out).to_dict(),
            "trained_on": np.union1d(trained_on, cells.fingerprints(training)),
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
