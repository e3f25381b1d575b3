"""From a cell's expression to a Gaussian over one latent block."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from ._posterior import Gaussian
from ._rows import Rows

_LOG_VARIANCE_RANGE = (-15.0, 5.0)
# This share of the mean variance is added to each gene's, so that scaling does not blow up rare genes.
_VARIANCE_FLOOR = 0.05


class Encoder(nn.Module):
    """A ReLU network beside a linear path to the mean. It sees expression and depth, and no label.

    Parameters
    ----------
    n_genes, n_latent
        Sizes of the input and the output.
    n_hidden, n_layers
        Width and number of the hidden layers.
    scaling
        Each gene is divided by its standard deviation to this power.
    """

    gene_scale: Tensor
    gene_centre: Tensor
    anchor: Tensor

    def __init__(self, n_genes: int, n_latent: int, n_hidden: int, n_layers: int, scaling: float):
        super().__init__()
        self.sizes = [n_hidden, n_latent]
        self.scaling = scaling
        self.register_buffer("gene_scale", torch.ones(n_genes))
        self.register_buffer("gene_centre", torch.zeros(n_genes))
        self.register_buffer("anchor", torch.zeros(n_genes, n_latent))
        # The first hidden layer and the linear path share one pass over the counts.
        first = torch.empty(n_genes, n_hidden).uniform_(-(n_genes**-0.5), n_genes**-0.5)
        self.gene_weight = nn.Parameter(torch.cat([first, torch.zeros(n_genes, n_latent)], dim=1))
        self.depth_weight = nn.Parameter(torch.zeros(n_hidden + n_latent))
        self.bias = nn.Parameter(torch.zeros(n_hidden + n_latent))
        layers = [m for _ in range(n_layers - 1) for m in (nn.Linear(n_hidden, n_hidden), nn.ReLU())]
        self.network = nn.Sequential(nn.ReLU(), *layers, nn.Linear(n_hidden, 2 * n_latent))

    def standardise(self, mean: Tensor, variance: Tensor) -> None:
        """Centre and scale the input by each gene's moments."""
        variance = variance.to(self.gene_scale.device)
        floored = variance + _VARIANCE_FLOOR * variance.mean() + 1e-12
        self.gene_scale.copy_(floored ** (-self.scaling / 2))
        self.gene_centre.copy_(mean.to(self.gene_scale.device) * self.gene_scale)

    @torch.no_grad()
    def start_as(self, weights: Tensor, origin: Tensor, share: Tensor) -> None:
        """Make the means ``share * (expression @ weights - origin)``, on the axes that have any weight."""
        weights = weights.to(self.anchor)
        origin = origin.to(self.anchor)
        share = share.to(self.anchor)
        n_hidden, n_latent = self.sizes
        self.anchor.copy_(share * weights / self.gene_scale[:, None])
        self.gene_weight[:, n_hidden:] = self.anchor
        self.bias[n_hidden:] = self.gene_centre @ self.anchor - share * origin
        for parameter in self.network[-1].parameters():
            parameter[:n_latent][weights.any(dim=0)] = 0

    @torch.no_grad()
    def decay(self, rate: float, axes: Tensor) -> None:
        """Shrink gene weights by this share: the hidden layer's to zero, the marked axes' to their start."""
        self.gene_weight.mul_(1 - rate * torch.cat([axes.new_ones(self.sizes[0]), axes]))
        self.gene_weight[:, self.sizes[0] :].add_(self.anchor, alpha=rate)

    def forward(self, expression: Rows, log_size: Tensor) -> Gaussian:
        """Return the approximate posterior of each cell."""
        first = expression.product(self.gene_scale, self.gene_centre, self.gene_weight)
        hidden, linear = first.add_(self.bias).addr_(log_size, self.depth_weight).split(self.sizes, dim=1)
        mean, log_variance = self.network(hidden).chunk(2, dim=1)
        return Gaussian(mean + linear, log_variance.clamp(*_LOG_VARIANCE_RANGE))
