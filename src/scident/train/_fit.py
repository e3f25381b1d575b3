"""Running a training plan."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from tqdm.auto import tqdm

from ._plan import TrainingPlan
from ._sampling import TrainingBatches


@contextmanager
def seeded(seed: int | None) -> Iterator[None]:
    """Seed torch for the block and restore its generators afterwards; with ``None``, leave them running."""
    with torch.random.fork_rng(range(torch.cuda.device_count()), enabled=seed is not None):
        if seed is not None:
            torch.manual_seed(seed)
        yield


class _Progress(Callback):
    """Counts steps. The total appears once the schedule knows it."""

    def __init__(self) -> None:
        self.bar = tqdm(desc="Training", unit=" steps", mininterval=1)

    def on_train_epoch_start(self, trainer: Trainer, plan: Any) -> None:
        if plan.rounds:
            last = plan.rounds[trainer.global_step]
            shown = {name: f"{last[f'{name}_validation']:.4g}" for name in ["loss", *plan.objective.bounds]}
            self.bar.set_postfix(shown, refresh=False)
        if not plan.schedule.early_stopping or plan.schedule.end < plan.schedule.max_steps:
            self.bar.total = plan.schedule.end

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        self.bar.update()

    def on_train_end(self, *_: Any) -> None:
        self.bar.close()

    def on_exception(self, *_: Any) -> None:
        self.bar.close()


def fit(
    plan: TrainingPlan,
    batches: TrainingBatches,
    *,
    accelerator: str,
    device: int | None,
    enable_progress_bar: bool,
    callbacks: Sequence[Callback],
) -> None:
    """Train on one device. If that fails or is interrupted, the weights are those of the last good round."""
    with _quiet_lightning():
        trainer = Trainer(
            accelerator=accelerator,
            devices=1 if device is None else [device],
            max_epochs=-1,
            max_steps=plan.schedule.max_steps,
            callbacks=[*callbacks, *([_Progress()] if enable_progress_bar else [])],
            logger=False,
            enable_checkpointing=False,
            enable_model_summary=False,
            enable_progress_bar=False,
        )
        try:
            trainer.fit(plan.train(), batches)
        except BaseException:
            plan.module.load_state_dict(plan.last_finite)
            raise
        finally:
            plan.module.zero_grad()
            plan.module.eval().to(trainer.strategy.root_device)


@contextmanager
def _quiet_lightning() -> Iterator[None]:
    """Hide Lightning's banners and tips, which say nothing about the fit."""
    logger = logging.getLogger("lightning.pytorch.utilities.rank_zero")
    level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*LeafSpec")
            yield
    finally:
        logger.setLevel(level)
