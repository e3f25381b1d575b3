"""Adam, with the rate and the decay that each kind of weight needs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from scident.module import ContrastiveModule

# Shapes and prior means have far to move. The two matrices that decay would otherwise memorise cells.
_OPTIONS = {
    "head.log_shape": {"factor": 5.0},
    "prior.learned_mean": {"factor": 5.0},
    "head.weight": {"weight_decay": 0.3},
    "background_encoder.gene_weight": {"weight_decay": 0.5},
}

# Where the salient axes are known from the start, what is left to learn bears far higher rates. The first
# layer of the background encoder sums over all genes, so it takes small steps, and soon forgets their noise.
_QUICK_OPTIONS = {
    "head.log_shape": {"factor": 15.0},
    "head.weight": {"factor": 4.0},
    "background_encoder.gene_weight": {"factor": 0.5, "weight_decay": 8.0},
}
_QUICK_FACTOR = 3.0
# At those rates the decoder would soon memorise a small screen. Its decay stands for a fixed prior on its
# weights, so it is this over the number of perturbed cells, within the range.
_HEAD_PRIOR = 1000
_HEAD_DECAY_RANGE = (0.2, 2.0)
# Adam's usual memory of a thousand steps would let the large first gradients damp a whole short run.
_QUICK_BETA = 0.95

# Fixed means reward the salient encoder for memorising labels. Decay leaves it only what many cells agree on,
# and a low rate keeps the noise of the batches out. Both of its ends must decay, or one would grow to make up
# for the other. The decay grows with the room to memorise: the genes per perturbed cell, over the strength of
# the weakest axis if that is under the noise. With no fixed means, decay would only cost weak perturbations.
_ANCHORED_FACTOR = 0.1
_ANCHORED_DECAY = 150.0
_OUTPUT_DECAY = 9.0
_MAX_ROOM = 0.5


class _AdamW(torch.optim.AdamW):
    """Torch's fused AdamW, without the checks of each step, which take half as long as the update."""

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the weights that have a gradient."""
        loss = None if closure is None else closure()
        with torch.no_grad():
            for group in self.param_groups:
                if weights := [weight for weight in group["params"] if weight.grad is not None]:
                    self._update(weights, group)
        return loss

    def _update(self, weights: list[Any], group: dict[str, Any]) -> None:
        states = [self.state[weight] for weight in weights]
        for weight, state in zip(weights, states, strict=True):
            if not state:
                state["step"] = weight.new_zeros((), dtype=torch.float32)  # as the kernel reads it
                state["exp_avg"] = torch.zeros_like(weight)
                state["exp_avg_sq"] = torch.zeros_like(weight)
        steps = [state["step"] for state in states]
        torch._foreach_add_(steps, 1)
        torch._fused_adamw_(
            weights,
            [weight.grad for weight in weights],
            [state["exp_avg"] for state in states],
            [state["exp_avg_sq"] for state in states],
            [],
            steps,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            **{name: group[name] for name in ("lr", "weight_decay", "eps", "amsgrad", "maximize")},
        )

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the gradients."""
        for group in self.param_groups:
            for weight in group["params"]:
                weight.grad = None


class Optimiser:
    """Holds ``adam``, and does what it needs between steps. ``labels`` are those of the perturbed cells."""

    def __init__(self, module: ContrastiveModule, labels: torch.Tensor):
        quick = module.is_quick_to_train
        usual = _QUICK_FACTOR if quick else 1.0
        named = _OPTIONS | (_QUICK_OPTIONS if quick else {})
        options = {id(value): named[name] for name, value in module.named_parameters() if name in named}
        if quick:
            decay = float(np.clip(_HEAD_PRIOR / len(labels), *_HEAD_DECAY_RANGE))
            options[id(module.head.weight)] = named["head.weight"] | {"weight_decay": decay}
        means, n_cells = module.prior_means(labels.to(module.device))
        strengths = n_cells.to(means) @ means.square() / len(labels)
        self._encoder = module.salient_encoder
        axes = strengths > 0
        self._decay = None
        if axes.any() and self._encoder.gene_weight.requires_grad:
            room = min(
                len(self._encoder.gene_weight) / len(labels) / min(1.0, strengths[axes].min().item()),
                _MAX_ROOM,
            )
            self._decay = _ANCHORED_DECAY * room, axes
            options[id(self._encoder.gene_weight)] = {"factor": _ANCHORED_FACTOR * usual}
            last = self._encoder.network[-1].weight
            options[id(last)] = {"factor": usual, "weight_decay": _OUTPUT_DECAY * room}
        trained = [value for value in module.parameters() if value.requires_grad]
        groups = [{"params": [value], **options[id(value)]} for value in trained if id(value) in options]
        others = [value for value in trained if id(value) not in options]
        groups.append({"params": others, "factor": usual})
        self.adam = _AdamW(groups, betas=(0.9, _QUICK_BETA if quick else 0.999), weight_decay=0.0, fused=True)

    def prepare(self, lr: float) -> None:
        """Set the rates of the next step, and apply the decay that is not toward zero."""
        for group in self.adam.param_groups:
            group["lr"] = lr * group.get("factor", 1.0)
            if self._decay is not None and group["params"][0] is self._encoder.gene_weight:
                self._encoder.decay(min(1.0, group["lr"] * self._decay[0]), self._decay[1])

    @torch.no_grad()
    def flush(self) -> None:
        """Zero what is decaying toward the subnormal numbers, on which a step can take five times as long."""
        for value, state in self.adam.state.items():
            for tensor, floor in (value, 1e-10), (state["exp_avg"], 1e-30), (state["exp_avg_sq"], 1e-30):
                tensor.masked_fill_(tensor.abs() < floor, 0)
