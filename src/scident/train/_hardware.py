"""Which devices and processes train."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy

from scident._arguments import require_choice, require_whole

_COUNT_CARDS = "PYTORCH_NVML_BASED_CUDA_CHECK"


@contextmanager
def usable_gpus_only() -> Iterator[None]:
    """Make torch report CUDA as unavailable in the block, if the driver is too old for it.

    Importing Lightning tells torch to count the cards and not try the driver. Lightning and torch's
    optimisers then start CUDA even for work on a CPU, which fails with such a driver.
    """
    before = os.environ.get(_COUNT_CARDS, "0")
    os.environ[_COUNT_CARDS] = "0"
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "CUDA initialization")
            yield
    finally:
        os.environ[_COUNT_CARDS] = before


@dataclass(frozen=True)
class Hardware:
    """Where to train. The arguments are those of ``train``."""

    accelerator: str
    devices: int | Sequence[int]
    num_nodes: int

    def __post_init__(self) -> None:
        require_choice("accelerator", self.accelerator, ("auto", "cpu", "gpu", "cuda"))
        require_whole(1, devices=self._per_node, num_nodes=self.num_nodes)
        if self.accelerator in ("gpu", "cuda") and not self.on_gpu:
            raise ValueError(
                f"accelerator={self.accelerator!r} needs a CUDA GPU, and torch {torch.__version__} can use "
                "none. If this machine has one, update its driver, or install a build of torch that suits "
                "the driver. Otherwise use accelerator='cpu'."
            )

    @property
    def _per_node(self) -> int:
        return len(self.devices) if isinstance(self.devices, list | tuple) else self.devices  # type: ignore[return-value]

    @property
    def n_processes(self) -> int:
        """One for each device of each machine."""
        return self._per_node * self.num_nodes

    @property
    def on_gpu(self) -> bool:
        """Whether CUDA is used. Apple's GPUs never are, since they lack the likelihood's double precision."""
        with usable_gpus_only():
            return self.accelerator != "cpu" and torch.cuda.is_available()

    def arguments(self) -> dict[str, Any]:
        """Return those of Lightning's trainer."""
        arguments: dict[str, Any] = {
            "accelerator": "cuda" if self.on_gpu else "cpu",
            "devices": self.devices,
            "num_nodes": self.num_nodes,
        }
        if self.n_processes > 1:
            return arguments | {"strategy": DDPStrategy(broadcast_buffers=False)}
        # Lightning would otherwise take a lone process for one task of the cluster job that it runs in.
        return arguments | {"plugins": [LightningEnvironment()]}
