"""The Lightning module that trains every variant."""

from __future__ import annotations

from copy import deepcopy
from typing import Any

import numpy as np
import pandas as pd
import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from scident.module import Batch, ContrastiveModule

from ._checkpoint import Checkpoint
from ._objective import Objective
from ._optimiser import Optimiser
from ._sampling import TrainingBatches
from ._schedule import Schedule


class TrainingPlan(LightningModule):
    """Runs steps, and after each round of them validates, records and consults the schedule.

    A Lightning epoch is one round. Nothing is read back from the device within it.

    Attributes
    ----------
    step
        The number of steps taken, by the run that is resumed too.
    rounds
        The recorded means of each round, by the number of steps taken at its end.
    held_out
        The last round's values, with one row per validation batch.
    """

    def __init__(
        self,
        module: ContrastiveModule,
        objective: Objective,
        schedule: Schedule,
        batches: TrainingBatches,
        validation: list[tuple[Batch, list[int]]],
        *,
        lr: float,
        labels: Tensor,
        seed: int,
        mixed_precision: bool,
        checkpoint: Checkpoint | None,
    ):
        super().__init__()
        self.module = module
        self.objective = objective
        self.schedule = schedule
        self.batches = batches
        self.validation = validation
        self.lr = lr
        self.labels = labels
        self.seed = seed
        self._mixed_precision = mixed_precision
        self._checkpoint = checkpoint
        self.step = 0
        self.held_out = pd.DataFrame()
        self.rounds: dict[int, dict[str, float]] = {}
        self._records: list[dict[str, Tensor]] = []
        self._saved = state = checkpoint.saved["state"] if checkpoint and checkpoint.saved else None
        if state:
            module.load_state_dict(state["module"])
            # A field that an earlier release did not save takes its default, at which that run began.
            schedule.__dict__ = dict(state["schedule"])
            self.rounds = state["rounds"]
            self.held_out = pd.DataFrame(state["held_out"])
            self.step = max(self.rounds, default=0)
        self._unsaved: dict[str, Any] | None = None
        self.last_finite = deepcopy(module.state_dict())

    def __setattr__(self, name: str, value: Any) -> None:
        # Lightning sets this 45 times a step, and each time torch would check whether it is a weight.
        (object if name == "_current_fx_name" else LightningModule).__setattr__(self, name, value)

    def setup(self, stage: str) -> None:
        """Check that all processes start from the same step."""
        strategy = self.trainer.strategy
        if not strategy.reduce_boolean_decision(self.step == strategy.broadcast(self.step)):
            raise ValueError("The processes found different checkpoints. Put the file on a shared disk.")

    def train_dataloader(self) -> TrainingBatches:
        """Return this process's batches, from the next step on."""
        self.batches.start(self.device, self.step, self.global_rank)
        return self.batches

    def on_train_start(self) -> None:
        """Put the processes in one state, and the noise where a resumed run left it."""
        # Each process computed its own buffers, and two machines may round differently.
        for buffer in self.module.buffers():
            buffer.copy_(self.trainer.strategy.broadcast(buffer.cpu()))
        self.validation = [(batch.to(self.device), sizes) for batch, sizes in self.validation]
        if self._saved:
            self._generator().set_state(self._saved["noise"][self.global_rank])
        else:
            self._keep_state()

    def _generator(self) -> torch.Generator:
        on_cpu = self.device.type == "cpu"
        return torch.default_generator if on_cpu else torch.cuda.default_generators[self.device.index]

    def configure_optimizers(self) -> torch.optim.Optimizer:
        """Return the optimiser, whose rates are set in each step."""
        self._optimiser = Optimiser(self.module, self.labels)
        if self._saved:
            self._optimiser.adam.load_state_dict(self._saved["optimiser"])
        return self._optimiser.adam

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        """Move a batch, without Lightning's slower search for its tensors."""
        moved = batch[0].to(device)
        return moved.halved() if self._mixed_precision else moved, batch[1]

    def training_step(self, batch: tuple[Batch, list[int]], batch_idx: int) -> Tensor:
        """Return the step's loss, and move the multipliers."""
        self._optimiser.prepare(self.lr * self.schedule.lr_factor(self.step))
        terms = self.module(*batch)
        terms = terms._replace(gram=self._mean(terms.gram))
        loss, record = self.objective.loss(self.module, terms, batch[1], self.schedule.kl_weight(self.step))
        measured = {name: self._mean(record[name]) for name in self.objective.bounds}
        self.objective.ascend(self.module, measured, self.schedule.pace.ascent)
        self.step += 1
        self._records.append({name: value.detach() for name, value in record.items()})
        return loss

    def _mean(self, values: Tensor) -> Tensor:
        """Average over the processes. Lightning does so in place, so it is given a copy."""
        if self.trainer.world_size == 1:
            return values
        return self.trainer.strategy.reduce(values.detach().clone(), reduce_op="mean")

    def on_train_epoch_end(self) -> None:
        """Close a round."""
        training = self._table(self._records)
        held_out = self._validate()
        self._records.clear()
        self._optimiser.flush()
        self._require_finite(training)
        self._require_finite(held_out)
        self.last_finite = deepcopy(self.module.state_dict())
        self.held_out = held_out

        weights = [name for name in training if name.endswith(("_weight", "_multiplier"))]
        row = {
            **training.drop(columns=weights).mean().add_suffix("_train"),
            **held_out.drop(columns=weights).mean().add_suffix("_validation"),
            **training[weights].mean(),
            "learning_rate": self.lr * self.schedule.lr_factor(self.step - 1),
        }
        self.rounds[self.step] = {name: float(value) for name, value in row.items()}
        met = self.constraints(training, self.schedule.pace.slack)["met"].all()
        self.schedule.observe(self.step, float(held_out["loss"].mean()), met)
        if self.step >= self.schedule.end:
            self.trainer.should_stop = True
        self._keep_state()
        if self._checkpoint and (self._checkpoint.due or self.trainer.should_stop):
            self.save()

    def _keep_state(self) -> None:
        """Copy the state between two rounds, which is the one that a run that is stopped goes on from."""
        if self._checkpoint is None:
            return
        own = self._generator().get_state()
        noise = [self.trainer.strategy.broadcast(own, rank) for rank in range(self.trainer.world_size)]
        state = {
            "module": self.module.state_dict(),
            "optimiser": self._optimiser.adam.state_dict(),
            "schedule": vars(self.schedule),
            "rounds": self.rounds,
            "held_out": self.held_out.to_dict("list"),
            "noise": noise,
        }
        self._unsaved = deepcopy(state) if self.trainer.is_global_zero else None

    def save(self) -> None:
        """Write the checkpoint of the last whole round, unless it is written."""
        if self._checkpoint and self._unsaved:
            self._checkpoint.write(self._unsaved)
        self._unsaved = None

    def constraints(self, values: pd.DataFrame, slack: float = 1.0) -> pd.DataFrame:
        """Judge each constraint on several batches: it is met unless two standard errors above its bound."""
        bounds = slack * pd.Series(self.objective.bounds, dtype=float)
        table = values[bounds.index]
        result = pd.DataFrame({"bound": bounds, "value": table.mean(), "standard_error": table.sem()})
        return result.assign(met=~(result["value"] - 2 * result["standard_error"].fillna(0) > bounds))

    @torch.no_grad()
    def _validate(self) -> pd.DataFrame:
        self.module.eval()
        # The same noise in every round makes small gains visible.
        with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
            self._generator().manual_seed(0)
            records = [
                self.objective.loss(self.module, self.module(batch, sizes), sizes, 1.0)[1]
                for batch, sizes in self.validation
            ]
        self.module.train()
        return self._table(records)

    def _require_finite(self, values: pd.DataFrame) -> None:
        bad = np.argwhere(~np.isfinite(values.to_numpy()))
        if len(bad):
            raise FloatingPointError(
                f"Training diverged by step {self.step}: {values.columns[bad[0, 1]]} is not finite. "
                f"The model keeps the weights of step {max(self.rounds, default=0)}. "
                f"Train again with a learning rate under lr={self.lr:g}."
            )

    @torch.no_grad()
    def _table(self, records: list[dict[str, Tensor]]) -> pd.DataFrame:
        """Return the means over the processes, on which they all take the same decisions."""
        values = self._mean(torch.stack([value for record in records for value in record.values()]))
        return pd.DataFrame(values.view(len(records), -1).cpu().double().numpy(), columns=list(records[0]))
