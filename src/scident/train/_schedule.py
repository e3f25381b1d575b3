"""When to warm up, cool down and stop. Everything is counted in steps, so it suits any number of cells."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

ROUND = 100

_LR_WARMUP = 30
_KL_WARMUP = 200
_PATIENCE = 200
_MIN_GAIN = 5e-4
_COOL_DOWN = 0.3


@dataclass
class Schedule:
    """Warm up, hold the learning rate until validation stalls with the constraints met, then cool down.

    A constraint that still fails after twice the steps of the first stall is given up on.

    Attributes
    ----------
    max_steps
        Training ends here at the latest, cooled down.
    min_steps
        The cool-down does not begin early before this step.
    early_stopping
        If false, all ``max_steps`` are taken.
    warm
        Whether the KL terms have their full weight from the first step.
    """

    max_steps: int
    min_steps: int = 0
    early_stopping: bool = True
    warm: bool = False
    end: int = field(init=False)
    stalled_at: int | None = field(default=None, init=False)
    _best: tuple[float, int] = field(default=(math.inf, 0), init=False)

    def __post_init__(self) -> None:
        self.end = self.max_steps
        self._kl_warmup = 0 if self.warm else min(_KL_WARMUP, self.max_steps // 2)

    def kl_weight(self, step: int) -> float:
        """Return the weight of the KL terms."""
        return min(1.0, (step + 1) / (self._kl_warmup + 1))

    def lr_factor(self, step: int) -> float:
        """Return the share of the full learning rate."""
        return max(0.0, min(1.0, (step + 1) / _LR_WARMUP, (self.end - step) / (_COOL_DOWN * self.end)))

    def observe(self, step: int, validation_loss: float, constraints_met: bool) -> None:
        """Take note of a round's result, which may bring the end forward."""
        if step < self._kl_warmup:
            return
        if validation_loss + _MIN_GAIN * abs(validation_loss) < self._best[0]:
            self._best = validation_loss, step
        if step - self._best[1] < _PATIENCE or step < self.min_steps:
            return
        self.stalled_at = self.stalled_at or step
        if self.early_stopping and (constraints_met or step >= 2 * self.stalled_at):
            self.end = min(self.end, ROUND * math.ceil(step / (1 - _COOL_DOWN) / ROUND))
