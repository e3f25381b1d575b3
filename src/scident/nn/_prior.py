"""The salient prior: one Gaussian for each label."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from ._posterior import Gaussian


class LabelPrior(nn.Module):
    """Independent Gaussians whose means are fixed, or learned where that is asked. All start standard.

    The last row, which label -1 selects, stays standard. It serves cells with no label or a new one.
    """

    fixed_mean: Tensor
    log_variance: Tensor
    is_learned: Tensor

    def __init__(self, n_labels: int, n_latent: int, learnable: bool):
        super().__init__()
        self._learnable = learnable
        shape = (n_labels + 1, n_latent)
        self.register_buffer("fixed_mean", torch.zeros(shape))
        self.register_buffer("log_variance", torch.zeros(shape))
        self.register_buffer("is_learned", torch.zeros(shape, dtype=torch.bool))
        self.learned_mean = nn.Parameter(torch.zeros(shape), learnable)

    def fix(self, means: Tensor) -> None:
        """Set each label's mean. NaN marks an entry to learn."""
        self.is_learned[:-1] = means.isnan()
        self.fixed_mean[:-1] = means.nan_to_num(0)

    def forward(self, labels: Tensor) -> Gaussian:
        """Return each cell's prior."""
        mean = self.fixed_mean
        if self._learnable:
            mean = torch.where(self.is_learned, self.learned_mean, mean)
        rows = labels % len(mean)
        # On a GPU, the gradient of index_select adds up a label's cells in an order that changes.
        return Gaussian(*(nn.functional.embedding(rows, x) for x in (mean, self.log_variance)))
