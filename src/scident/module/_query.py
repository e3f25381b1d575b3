"""A frozen reference that has room for new lanes."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from scident.nn import Gaussian

from ._batch import Batch
from ._contrastive import ContrastiveModule


class QueryModule(ContrastiveModule):
    """Only the decoder's effects of new covariate levels are trained.

    ``level_offsets`` holds, for each new level, where the encoder puts its controls. That is taken off the
    salient means, so a lab's own bias does not look like a perturbation.
    """

    level_offsets: Tensor

    def __init__(self, **options: Any):
        super().__init__(**options)
        n_levels = len(self.requires_grad_(False).decoder.level_effects.requires_grad_())
        self.decoder.fixed_levels = torch.ones(n_levels, dtype=torch.bool)
        self.register_buffer("level_offsets", torch.zeros(n_levels, options["n_salient_latent"]))

    def inference(self, batch: Batch) -> tuple[Gaussian, Gaussian]:
        """Return the reference's posteriors, with the salient one centred on the cell's own lane."""
        background, salient = super().inference(batch)
        offset = self.level_offsets[batch.categories + self.decoder.first_level].sum(1)
        return background, salient._replace(mean=salient.mean - offset)
