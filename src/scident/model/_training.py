"""Training a model, and the record that it leaves."""

from __future__ import annotations

import logging
import os
import warnings
from collections.abc import Sequence
from dataclasses import asdict
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from lightning.pytorch import Callback

from scident._arguments import (
    require_at_least,
    require_fraction,
    require_positive,
    require_whole,
)
from scident._frame import CellTypes
from scident._screen import CellTable
from scident._selection import Cells
from scident._workers import with_progress_option
from scident.nn import MIN_CELLS
from scident.train import (
    ROUND,
    Checkpoint,
    Hardware,
    Schedule,
    TrainingBatches,
    TrainingPlan,
    describe_run,
    fit,
    stratified_split,
    validation_batches,
)

from ._format_1 import design_of_checkpoint
from ._setup import training_cells
from ._splits import with_split

if TYPE_CHECKING:
    from ._base import ScreenModel

logger = logging.getLogger(__name__)

_MAX_STEPS = 20_000
# Training may stop once it has seen this many cells of the largest group, and genes start from as many.
_ENOUGH_CELLS = 100_000


@with_progress_option
def train(
    model: ScreenModel,
    max_epochs: int | None,
    *,
    max_steps: int | None,
    early_stopping: bool,
    indices: Cells,
    validation_size: float,
    batch_size: int,
    lr: float,
    checkpoint: str | os.PathLike[str] | None,
    checkpoint_interval: float,
    accelerator: str,
    devices: int | Sequence[int],
    num_nodes: int,
    mixed_precision: bool,
    progress: bool,
    callbacks: Sequence[Callback],
) -> None:
    """Check the options, split the cells, fit the module and record the outcome."""
    require_whole(MIN_CELLS, batch_size=batch_size)
    require_positive(lr=lr, validation_size=validation_size)
    require_fraction(validation_size=validation_size)
    require_at_least(0, checkpoint_interval=checkpoint_interval)
    hardware = Hardware(accelerator, devices, num_nodes)
    limits = {k: v for k, v in {"max_epochs": max_epochs, "max_steps": max_steps}.items() if v is not None}
    require_whole(1, **limits)
    file = None if checkpoint is None else Checkpoint(checkpoint, checkpoint_interval)

    if model.design.reference_width is not None:
        if model.outcome_ is None:
            raise ValueError("adata is set up as a query. Call setup_anndata to fit a model of its own.")
        if model.module.decoder.fixed_levels.all():
            logger.warning("The query has no new lane or level, so there is nothing to train.")
            return
    of_format_1 = file is not None and file.version == 1
    if of_format_1 and model.outcome_ is None:
        model._rebuild(design_of_checkpoint(model.design, model._data(None)))
    cells, rows = training_cells(model._data(None), model.design, indices)
    training, validation = stratified_split(cells, rows, validation_size)
    done = model.outcome_["n_steps"] if model.outcome_ else 0
    types = cache(partial(CellTypes, cells, training))
    if not done:
        genes = model.design.genes
        model._plan(cells, training, types, of_format_1)
        if model.design.genes != genes:
            cells = model.design.read(model._data(None), rows)
    if file:
        options = {"max_epochs": max_epochs, "max_steps": max_steps, "batch_size": batch_size, "lr": lr}
        options |= {"early_stopping": early_stopping, "devices": hardware.n_processes}
        options["accelerator"] = hardware.arguments()["accelerator"]
        done = _claim(model, file, options, cells, training, done)
    splits = with_split(model, cells, training, validation)
    if not done:
        model.module.start_from(*map(torch.from_numpy, cells.gene_moments(training[:_ENOUGH_CELLS])))
        model._start(cells, training)
    rng = np.random.default_rng([model.seed, 1, done])
    aligned = model._alignment(cells, rows, types)
    if file and not file.aligns_groups:
        aligned = np.minimum(aligned, 0)
    del types  # it may hold another copy of the counts
    batches = TrainingBatches(cells, training, batch_size, ROUND, rng, hardware.n_processes, aligned)
    per_unit = {"max_epochs": batches.steps_per_pass, "max_steps": 1}
    # A learned mean moves only when its label's cells are seen.
    needed = batches.steps_per_pass
    if not model.module.prior.is_learned.any():
        needed = min(needed, -(-_ENOUGH_CELLS // (batch_size * hardware.n_processes)))
    limit = min((n * per_unit[k] for k, n in limits.items()), default=max(_MAX_STEPS, 2 * needed))
    schedule = Schedule(
        int(limit),
        needed,
        bool(early_stopping),
        warm=done > 0 or model._needs_prior_at_once(),
        quick=model.module.is_quick_to_train,
    )
    plan = TrainingPlan(
        model.module,
        model.objective,
        schedule,
        batches,
        validation_batches(cells, validation, aligned, rng),
        lr=float(lr),
        labels=torch.from_numpy(cells.labels[training[~cells.control[training]]]),
        seed=int(rng.integers(2**31)),
        mixed_precision=mixed_precision,
        checkpoint=file,
    )
    if plan.step:
        logger.warning("Going on from step %d, which %s holds.", plan.step, checkpoint)
    try:
        fit(plan, hardware, progress, callbacks)
    finally:
        if plan.rounds:
            model.splits_ = splits
            _record(model, plan, cells, training, validation, done)
    for concern in model._concerns():
        warnings.warn(concern, stacklevel=4)


def _claim(
    model: ScreenModel,
    file: Checkpoint,
    options: dict[str, Any],
    cells: CellTable,
    training: np.ndarray,
    done: int,
) -> int:
    """Check that a checkpoint is of this run, and return the steps that the model had before the run."""
    settings = model.init_params_["non_kwargs"]
    if file.saved and model._seed_was_drawn:
        model.seed = settings["seed"] = int(file.saved["run"]["seed"])
    options = settings | asdict(model.objective) | options
    return file.claim(describe_run(options, model.seed, cells, training), done)


def _record(
    model: ScreenModel,
    plan: TrainingPlan,
    cells: CellTable,
    training: np.ndarray,
    validation: np.ndarray,
    done: int,
) -> None:
    """Keep the history and the outcome on the model, as plain data."""
    earlier = [row for row in model.history_ or [] if row["step"] <= done]
    model.history_ = earlier + [{"step": done + step} | row for step, row in plan.rounds.items()]
    model.train_indices_ = np.sort(training)
    model.validation_indices_ = np.sort(validation)
    model.test_indices_ = np.setdiff1d(np.arange(len(cells.size)), np.r_[training, validation])
    model.is_trained_ = True
    if model.design.reference_width is not None:  # the rest is about the encoders, which did not move
        model._outcome()["n_steps"] = done + max(plan.rounds)
        return
    model.outcome_ = {
        "n_steps": done + max(plan.rounds),
        "converged": plan.schedule.stalled_at is not None and max(plan.rounds) >= plan.schedule.end,
        "constraints": plan.constraints(plan.held_out).drop(columns="met").to_dict(),
    } | model._assess(cells, training, validation)
