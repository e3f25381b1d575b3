"""The decoder's last layer for continuous values."""

from __future__ import annotations

import math
from functools import partial

import torch
from torch import Tensor

from ._likelihood import CountHead, GroupSlopes, group_by_group
from ._rows import Rows

# Without a floor, one feature that a latent copies would have an unbounded likelihood.
_LOG_SD_RANGE = (-3.5, 5.0)


class GaussianHead(CountHead):
    """Values with mean :math:`W h + b` and one variance per feature. A NaN adds nothing to the likelihood.

    Batches hold values over ``scale``, each feature's standard deviation, and the likelihood is theirs.
    ``log_shape`` is the log of the noise's standard deviation in those units.
    """

    scale: Tensor

    def __init__(self, n_hidden: int, n_genes: int):
        super().__init__(n_hidden, n_genes, "nb")
        self.register_buffer("scale", torch.ones(n_genes))

    def start_from(self, mean_count: Tensor, mean_expression: Tensor) -> None:
        """Start at each feature's mean."""
        self.weight[-1].copy_(mean_expression)

    def bounded_log_shape(self) -> Tensor:
        """Return the log standard deviations as the likelihood uses them."""
        assert self.log_shape is not None
        return self.log_shape.clamp(*_LOG_SD_RANGE)

    def mean(self, hidden: Tensor) -> Tensor:
        """Return the expected values, in the data's units."""
        return self.log_rate(hidden) * self.scale

    def forward(self, hidden: Tensor, counts: Rows, log_size: Tensor) -> Tensor:
        """Return each cell's negative log likelihood."""
        return _losses(self.log_rate(hidden), counts, self.bounded_log_shape())[0].sum(1)

    def sample(self, hidden: Tensor, log_size: Tensor) -> Tensor:
        """Draw values, in the data's units."""
        mean = self.mean(hidden)
        return mean + torch.randn_like(mean) * self.bounded_log_shape().exp() * self.scale

    def _slopes(self, counts: Rows) -> GroupSlopes:
        return partial(group_by_group, _slopes)


def _losses(mean: Tensor, values: Rows, log_sd: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return each entry's loss, its standardised error, and whether it was seen."""
    dense = values.to_dense()
    seen = ~dense.isnan()
    error = (mean - dense.nan_to_num(0)) * seen / log_sd.exp()
    return error.square() / 2 + seen * (log_sd + math.log(2 * math.pi) / 2), error, seen


def _slopes(mean: Tensor, values: Rows, _: Tensor, log_sd: Tensor | None) -> tuple[Tensor, Tensor]:
    assert log_sd is not None
    losses, error, seen = _losses(mean, values, log_sd)
    mean.copy_(error / log_sd.exp())
    return losses.sum(), seen.sum(0) - error.square().sum(0)
