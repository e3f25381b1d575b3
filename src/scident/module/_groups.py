"""One shared block, and a private block for each group."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from scident.nn import Gaussian

from ._batch import Batch
from ._contrastive import ContrastiveModule, Terms


class MultiGroupModule(ContrastiveModule):
    """The contrastive module, with its salient block cut into one part for each label.

    A cell uses only its own part. That part's prior mean is learned, so it can hold the group's offset.
    """

    def _own(self, values: Tensor, batch: Batch) -> Tensor:
        rows = torch.arange(len(values), device=values.device)
        return values.view(len(values), len(self.prior.fixed_mean) - 1, -1)[rows, batch.labels]

    def _salient_kl(self, salient: Gaussian, batch: Batch) -> Tensor:
        own, prior = (
            Gaussian(*(self._own(x, batch) for x in g)) for g in (salient, self.prior(batch.labels))
        )
        return own.kl(prior) * (batch.labels >= 0)

    def generative(self, background: Tensor, salient: Tensor, batch: Batch) -> Tensor:
        """Return the decoder's last hidden layer, with every other group's part set to zero."""
        size = salient.shape[1] // (len(self.prior.fixed_mean) - 1)
        owner = torch.arange(salient.shape[1], device=salient.device) // size
        return super().generative(background, salient * (owner == batch.labels[:, None]), batch)

    def forward(self, batch: Batch, sizes: Sequence[int]) -> Terms:
        """Return the loss terms of each run of cells, whose own parts stand for the salient block."""
        shared, private = self.inference(batch)
        samples = shared.sample(), private.sample()
        hidden = self.generative(*samples, batch)
        reconstruction, gram = self.head.group_losses(hidden, batch.counts, batch.log_size, sizes)
        kl_shared, kl_private = (
            torch.stack([part.mean() for part in kl.split(list(sizes))])
            for kl in (shared.kl(), self._salient_kl(private, batch))
        )
        means = (shared.mean, self._own(private.mean, batch))
        draws = (samples[0], self._own(samples[1], batch))
        return Terms(reconstruction, kl_shared, kl_private, gram, means, draws)
