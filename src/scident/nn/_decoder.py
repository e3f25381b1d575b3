"""The decoder's hidden layers."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor, nn

_SLOPE = 0.2


class Decoder(nn.Module):
    """Linear layers of one width with LeakyReLU and no normalisation.

    For fixed covariates the map is piecewise affine, and injective where the weights have full rank.
    The identifiability theorem asks for both.

    Parameters
    ----------
    n_latent
        Size of the two latent blocks together.
    n_hidden, n_layers
        Width and number of the layers.
    n_levels
        Number of levels of each categorical covariate.
    n_continuous
        Number of continuous covariates.
    linear
        Use one layer and no LeakyReLU.
    """

    first_level: Tensor
    fixed_levels: Tensor

    def __init__(
        self,
        n_latent: int,
        n_hidden: int,
        n_layers: int,
        n_levels: Sequence[int],
        n_continuous: int,
        linear: bool = False,
    ):
        super().__init__()
        self.n_direct = 0  # so many salient axes are also passed on as they are, before the hidden units
        self.first = nn.Linear(n_latent + n_continuous, n_hidden)
        self.level_effects = nn.Parameter(torch.zeros(sum(n_levels), n_hidden), bool(n_levels))
        self.register_buffer("first_level", torch.tensor([0, *accumulate(n_levels)][:-1], dtype=torch.long))
        self.register_buffer("fixed_levels", None)  # marks the effects that training must not move
        layers = [
            m for _ in range(n_layers - 1) for m in (nn.Linear(n_hidden, n_hidden), nn.LeakyReLU(_SLOPE))
        ]
        self.rest = nn.Identity() if linear else nn.Sequential(nn.LeakyReLU(_SLOPE), *layers)

    def forward(
        self,
        background: Tensor,
        salient: Tensor,
        categories: Tensor,
        continuous: Tensor,
        *,
        levels: Tensor | None = None,
    ) -> Tensor:
        """Return the last hidden layer. If ``levels`` is given, only those that it marks have an effect."""
        hidden = self.first(torch.cat([background, salient, continuous], dim=1))
        if len(self.first_level):
            effects: Tensor = self.level_effects
            if self.fixed_levels is not None:
                effects = torch.where(self.fixed_levels[:, None], effects.detach(), effects)
            if levels is not None:
                effects = effects * levels[:, None]
            hidden = hidden + nn.functional.embedding(categories + self.first_level, effects).sum(1)
        return torch.cat([salient[:, : self.n_direct], self.rest(hidden)], dim=1)
