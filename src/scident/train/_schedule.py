"""When to warm up, cool down and stop. Everything is counted in steps, so it suits any number of cells."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import NamedTuple

ROUND = 100

_LR_WARMUP = 30


class Pace(NamedTuple):
    """How soon a run warms up, stalls and cools.

    Attributes
    ----------
    kl_warmup
        The steps in which the KL terms reach their full weight.
    patience, min_gain
        Validation has stalled after so many steps without this relative gain.
    cool_down
        The share of the run in which the learning rate falls.
    slack
        The cool-down waits for a constraint that is over so many times its bound.
    ascent
        The factor on the rates at which the constraints' multipliers move.
    """

    kl_warmup: int
    patience: int
    min_gain: float
    cool_down: float
    slack: float
    ascent: float


# Weak programmes emerge from random weights slowly, and hardly show in the loss while they do.
_SEARCHING = Pace(kl_warmup=200, patience=200, min_gain=5e-4, cool_down=0.3, slack=1.0, ascent=1.0)
# The noise of high rates raises the loss and the constraints' values, until a long cool-down takes it away.
_QUICK = Pace(kl_warmup=100, patience=100, min_gain=2e-3, cool_down=0.5, slack=2.0, ascent=2.0)


@dataclass
class Schedule:
    """Warm up, hold the learning rate until validation stalls with the constraints met, then cool down.

    A constraint that still fails after twice the steps of the first stall is given up on.

    Attributes
    ----------
    max_steps
        Training ends here at the latest, cooled down.
    min_steps
        The cool-down does not begin early before this step. A quick run's counts toward it.
    early_stopping
        If false, all ``max_steps`` are taken.
    warm
        Whether the KL terms have their full weight from the first step.
    quick
        Whether the salient axes are known from the start, so that no programme is left to emerge.
    """

    max_steps: int
    min_steps: int = 0
    early_stopping: bool = True
    warm: bool = False
    quick: bool = False
    end: int = field(init=False)
    stalled_at: int | None = field(default=None, init=False)
    _best: tuple[float, int] = field(default=(math.inf, 0), init=False)

    def __post_init__(self) -> None:
        self.end = self.max_steps
        self._kl_warmup = 0 if self.warm else min(self.pace.kl_warmup, self.max_steps // 2)

    @property
    def pace(self) -> Pace:
        """The pace of this kind of run."""
        return _QUICK if self.quick else _SEARCHING

    def kl_weight(self, step: int) -> float:
        """Return the weight of the KL terms."""
        return min(1.0, (step + 1) / (self._kl_warmup + 1))

    def lr_factor(self, step: int) -> float:
        """Return the share of the full learning rate."""
        cooling = (self.end - step) / (self.pace.cool_down * self.end)
        return max(0.0, min(1.0, (step + 1) / _LR_WARMUP, cooling))

    def observe(self, step: int, validation_loss: float, constraints_met: bool) -> None:
        """Take note of a round's result, which may bring the end forward."""
        if step < self._kl_warmup:
            return
        if validation_loss + self.pace.min_gain * abs(validation_loss) < self._best[0]:
            self._best = validation_loss, step
        earliest = self.min_steps * (1 - self.quick * self.pace.cool_down)
        if step - self._best[1] < self.pace.patience or step < earliest:
            return
        self.stalled_at = self.stalled_at or step
        if self.early_stopping and (constraints_met or step >= 2 * self.stalled_at):
            self.end = min(self.end, ROUND * math.ceil(step / (1 - self.pace.cool_down) / ROUND))
