"""What keeps several processes in step. With one process, nothing here does anything."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, distributed, nn


class Ranks:
    """The processes of one training run.

    Attributes
    ----------
    own, size
        This process's number, and how many there are.
    """

    def __init__(self, own: int = 0, size: int = 1):
        self.own, self.size = own, size

    def mean(self, values: Tensor) -> Tensor:
        """Average over the processes. Each gets the same bits."""
        if self.size == 1:
            return values
        total = values.detach().clone()
        distributed.all_reduce(total)
        return total / self.size

    def gather(self, value: Any) -> list[Any]:
        """Return each process's value."""
        values = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value)
        return values

    @torch.no_grad()
    def copy_buffers(self, module: nn.Module) -> None:
        """Take the first process's buffers. Each computed its own, and two machines may round differently."""
        if self.size > 1:
            for buffer in module.buffers():
                distributed.broadcast(buffer, 0)
