"""Total correlation by the density-ratio trick."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.functional import softplus

_WIDTH = 64


class Discriminator(nn.Module):
    r"""Tells a cell's own pair :math:`(z, s)` from a pair of two cells.

    At its optimum the logit is :math:`\log q(z, s) - \log q(z) q(s)`, whose mean is the total correlation.
    """

    def __init__(self, n_latent: int):
        super().__init__()
        self.network = nn.Sequential(
            nn.Linear(n_latent, _WIDTH), nn.ReLU(), nn.Linear(_WIDTH, _WIDTH), nn.ReLU(), nn.Linear(_WIDTH, 1)
        )

    def forward(self, background: Tensor, salient: Tensor) -> tuple[Tensor, Tensor]:
        """Return the total correlation, which trains only the latents, and its own loss."""
        paired = torch.cat([background, salient], dim=1)
        crossed = torch.cat([background, salient.roll(1, 0)], dim=1)
        frozen = {name: value.detach() for name, value in self.network.named_parameters()}
        loss = softplus(-self.network(paired.detach())) + softplus(self.network(crossed.detach()))
        return functional_call(self.network, frozen, (paired,)).mean(), loss.mean() / 2
