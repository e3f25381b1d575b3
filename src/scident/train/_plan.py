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

from ._objective import Objective
from ._optimiser import Optimiser
from ._schedule import Schedule


class TrainingPlan(LightningModule):
    """Runs steps, and after each round of them validates, records and consults the schedule.

    A Lightning epoch is one round. Nothing is read back from the device within it.

    Attributes
    ----------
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
        validation: list[tuple[Batch, list[int]]],
        lr: float,
        labels: Tensor,
    ):
        super().__init__()
        self.module, self.objective, self.schedule = module, objective, schedule
        self.validation, self.lr, self.labels = validation, lr, labels
        self.rounds: dict[int, dict[str, float]] = {}
        self.held_out = pd.DataFrame()
        self.last_finite = deepcopy(module.state_dict())
        self._records: list[dict[str, Tensor]] = []

    def configure_optimizers(self) -> torch.optim.Optimizer:
        """Return the optimiser, whose rates are set in each step."""
        self._optimiser = Optimiser(self.module, self.labels)
        return self._optimiser.adam

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        """Move a batch, without Lightning's slower search for its tensors."""
        return batch[0].to(device), batch[1]

    def training_step(self, batch: tuple[Batch, list[int]], batch_idx: int) -> Tensor:
        """Return the step's loss, and move the multipliers."""
        step = self.global_step
        self._optimiser.prepare(self.lr * self.schedule.lr_factor(step))
        loss, record = self.objective.loss(
            self.module, self.module(*batch), batch[1], self.schedule.kl_weight(step)
        )
        self.objective.ascend(self.module, record)
        self._records.append({name: value.detach() for name, value in record.items()})
        return loss

    def on_train_epoch_end(self) -> None:
        """Close a round."""
        training, held_out = _table(self._records), self._validate()
        self._records.clear()
        self._optimiser.flush()
        self._require_finite(training)
        self._require_finite(held_out)
        self.last_finite, self.held_out = deepcopy(self.module.state_dict()), held_out

        weights = [name for name in training if name.endswith(("_weight", "_multiplier"))]
        self.rounds[self.global_step] = {
            **training.drop(columns=weights).mean().add_suffix("_train"),
            **held_out.drop(columns=weights).mean().add_suffix("_validation"),
            **training[weights].mean(),
            "learning_rate": self.lr * self.schedule.lr_factor(self.global_step - 1),
        }
        met = self.constraints(training)["met"].all()
        self.schedule.observe(self.global_step, held_out["loss"].mean(), met)
        if self.global_step >= self.schedule.end:
            self.trainer.should_stop = True

    def constraints(self, values: pd.DataFrame) -> pd.DataFrame:
        """Judge each constraint on several batches: it is met unless two standard errors above its bound."""
        bounds = pd.Series(self.objective.bounds, dtype=float)
        table = values[bounds.index]
        result = pd.DataFrame({"bound": bounds, "value": table.mean(), "standard_error": table.sem()})
        return result.assign(met=~(result["value"] - 2 * result["standard_error"].fillna(0) > bounds))

    @torch.no_grad()
    def _validate(self) -> pd.DataFrame:
        self.module.eval()
        # The same noise in every round makes small gains visible.
        with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
            torch.manual_seed(0)
            records = [
                self.objective.loss(self.module, self.module(batch.to(self.device), sizes), sizes, 1.0)[1]
                for batch, sizes in self.validation
            ]
        self.module.train()
        return _table(records)

    def _require_finite(self, values: pd.DataFrame) -> None:
        bad = np.argwhere(~np.isfinite(values.to_numpy()))
        if len(bad):
            raise FloatingPointError(
                f"Training diverged by step {self.global_step}: {values.columns[bad[0, 1]]} is not finite. "
                f"The model keeps the weights of step {max(self.rounds, default=0)}. "
                f"Train again with a learning rate under lr={self.lr:g}."
            )


def _table(records: list[dict[str, Tensor]]) -> pd.DataFrame:
    values = torch.stack([value for record in records for value in record.values()]).view(len(records), -1)
    return pd.DataFrame(values.cpu().double().numpy(), columns=list(records[0]))
