"""Running a training plan on Lightning."""

from __future__ import annotations

import logging
import signal
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.utilities.exceptions import SIGTERMException
from tqdm.auto import tqdm

from ._cores import sharing_cores
from ._hardware import Hardware, usable_gpus_only
from ._plan import TrainingPlan


@contextmanager
def seeded(seed: int | None) -> Iterator[None]:
    """Seed torch for the block and restore its generators afterwards; with ``None``, leave them running.

    This does not start CUDA, so the GPUs' generators are included only if it has been started.
    """
    gpus = torch.cuda.default_generators
    with torch.random.fork_rng(range(len(gpus)), enabled=seed is not None):
        if seed is not None:
            for generator in torch.default_generator, *gpus:
                generator.manual_seed(int(seed))
        yield


class _Progress(Callback):
    """Counts steps. The total appears once the schedule knows it."""

    def __init__(self, plan: TrainingPlan, shown: bool):
        self.bar = tqdm(desc="Training", unit=" steps", mininterval=1, initial=plan.step, disable=not shown)

    def on_train_epoch_start(self, trainer: Trainer, plan: Any) -> None:
        if plan.rounds:
            last = plan.rounds[plan.step]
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


def fit(plan: TrainingPlan, hardware: Hardware, progress: bool, callbacks: Sequence[Callback]) -> None:
    """Take the steps that are left. After a failure or an interrupt, the last good weights stay."""
    if hardware.on_gpu:
        torch.cuda.init()  # for the generators that are seeded below
    with usable_gpus_only(), _quiet_lightning(), sharing_cores() as waiting:
        trainer = Trainer(
            **hardware.arguments(),
            max_epochs=-1,
            max_steps=plan.schedule.end - plan.step,
            callbacks=[*callbacks, *([] if hardware.on_gpu else waiting)],
            logger=False,
            enable_checkpointing=False,
            enable_model_summary=False,
            enable_progress_bar=False,
            use_distributed_sampler=False,
        )
        try:
            if plan.step < plan.schedule.end:
                trainer.callbacks.append(_Progress(plan, progress and trainer.is_global_zero))  # type: ignore[attr-defined]
                # The plan itself reports values that are not finite, and names the term.
                with seeded(plan.seed + trainer.global_rank), np.errstate(over="ignore", invalid="ignore"):
                    trainer.fit(plan.train())
        except BaseException as error:
            if not isinstance(error, Exception):  # it was stopped, and did not fail
                plan.save()
            plan.module.load_state_dict(plan.last_finite)
            if isinstance(error, SIGTERMException):  # Lightning's own exit says that all went well
                raise SystemExit(128 + signal.SIGTERM) from None
            raise
        finally:
            plan.batches.close()
            plan.module.zero_grad()
            plan.module.eval().to(trainer.strategy.root_device)


@contextmanager
def _quiet_lightning() -> Iterator[None]:
    """Hide Lightning's banners and tips, which say nothing about the fit."""
    logger = logging.getLogger("lightning.pytorch")
    level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*LeafSpec")
            warnings.filterwarnings("ignore", "GPU available but not used")
            # What replaces this argument of DDP is missing from the older releases of torch.
            warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")
            yield
    finally:
        logger.setLevel(level)
