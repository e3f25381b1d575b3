"""Gaussians over a latent block."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ._loops import in_loops


class Gaussian(NamedTuple):
    """One Gaussian with independent axes per cell."""

    mean: Tensor
    log_variance: Tensor

    def sample(self) -> Tensor:
        """Draw once for each cell, differentiably."""
        return torch.addcmul(self.mean, torch.exp(self.log_variance / 2), torch.randn_like(self.mean))

    def kl(self, prior: Gaussian | None = None) -> Tensor:
        """Return each cell's Kullback-Leibler divergence from its prior, by default the standard normal."""
        mean, log_variance = self
        if prior is not None:
            mean = (mean - prior.mean) * torch.exp(prior.log_variance / -2)
            log_variance = log_variance - prior.log_variance
        return (mean.square() + log_variance.exp() - log_variance - 1).sum(1) / 2

    def draw_and_kl(self, sizes: Sequence[int], prior: Gaussian | None = None) -> tuple[Tensor, Tensor]:
        """Return :meth:`sample`, and the mean of :meth:`kl` over each run of cells."""
        if in_loops(self.mean):
            return _DrawAndKl.apply(sizes, *self, *(prior or (None, None)))
        return self.sample(), torch.stack([part.mean() for part in self.kl(prior).split(list(sizes))])


class _DrawAndKl(torch.autograd.Function):
    """The arrays are so small that the number of torch's operations is all of their cost."""

    @staticmethod
    def forward(ctx: Any, sizes: Sequence[int], *inputs: Tensor | None) -> tuple[Tensor, Tensor]:
        zero = np.zeros(1, np.float32)
        mean, log_variance, centre, log_width = (zero if x is None else x.detach().numpy() for x in inputs)
        noise = np.exp(log_variance / 2) * torch.randn(mean.shape).numpy()
        pull = (mean - centre) * np.exp(-log_width)
        log_ratio = log_variance - log_width
        excess = np.exp(log_ratio) - 1
        ctx.arrays = (noise, pull, excess)
        ctx.sizes = np.array(sizes)
        terms = np.ravel(pull * (mean - centre) + excess - log_ratio)
        totals = np.add.reduceat(terms, (ctx.sizes.cumsum() - ctx.sizes) * mean.shape[1])
        return torch.from_numpy(mean + noise), torch.from_numpy((totals / (2 * ctx.sizes)).astype(np.float32))

    @staticmethod
    def backward(ctx: Any, of_draw: Tensor, of_kl: Tensor) -> tuple[Tensor | None, ...]:
        noise, pull, excess = ctx.arrays
        draw = of_draw.numpy()
        share = np.repeat((of_kl.numpy() / ctx.sizes).astype(np.float32), ctx.sizes)[:, None]
        slopes = draw + share * pull, (draw * noise + share * excess) / 2
        of_centre = torch.from_numpy(-share * pull) if ctx.needs_input_grad[3] else None
        return None, *map(torch.from_numpy, slopes), of_centre, None
