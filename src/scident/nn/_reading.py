"""Reading a cell's programmes from its counts, given what its background predicts."""

from __future__ import annotations

import torch
from torch import Tensor, nn

_STEPS = 2
# In the search, a programme is taken to be this many noise units from zero, or so.
_RANGE = 5.0
# The part of the variance between a label's cells that is not the noise of counting.
_SPREAD = 0.1
_MAX_LOG_MEAN = 20.0


class Reader(nn.Module):
    r"""The posterior mean of the programmes' axes, for a cell whose label is not known. Nothing is trained.

    The log likelihood of :math:`s`, with log means :math:`\eta_0 + W s`, is taken to be quadratic about its
    peak :math:`\hat s`, with curvature :math:`J`. Under the prior :math:`N(\mu_e, I)` the posterior mean is
    :math:`(J + I)^{-1} (J \hat s + \mu_e)`, and that is averaged over the labels :math:`e` as far as each
    fits the cell.

    Attributes
    ----------
    genes
        The positions of the genes that are read.
    trust
        For each programme, this reading's share in the posterior mean. The rest is the encoder's.
    states, shares
        The labels' means, and the share of the cells that has each.
    """

    genes: Tensor
    trust: Tensor
    states: Tensor
    shares: Tensor

    def __init__(self, genes: Tensor, trust: Tensor, states: Tensor, shares: Tensor):
        super().__init__()
        self.register_buffer("genes", genes.clone())
        self.register_buffer("trust", trust.float().clone())
        self.register_buffer("states", states.float().clone())
        self.register_buffer("shares", shares.float().clone())

    def forward(
        self, counts: Tensor, log_mean: Tensor, weights: Tensor, dispersion: Tensor | float
    ) -> Tensor:
        """Take cells by genes, their log means as controls, and programmes by genes."""
        n = len(weights)
        eye = torch.eye(n, device=counts.device)
        pairs = (weights[:, None] * weights).flatten(0, 1).T
        # As in any generalised linear model, the first step starts from the counts themselves.
        mean = (counts + log_mean.clamp(-_MAX_LOG_MEAN, _MAX_LOG_MEAN).exp()) / 2
        shift = mean.log() - log_mean
        for step in range(_STEPS):
            damping = 1 / (1 + dispersion * mean)
            precision = mean * damping * (1 + dispersion * counts) * damping
            curvature = (precision @ pairs).view(-1, n, n)
            pull = (precision * shift + (counts - mean) * damping) @ weights.T
            if step < _STEPS - 1:
                shift = _solve(curvature + eye / _RANGE**2, pull[..., None])[..., 0] @ weights
                mean = (log_mean + shift).clamp(-_MAX_LOG_MEAN, _MAX_LOG_MEAN).exp()

        widened = _solve(eye + _SPREAD * curvature, torch.cat([curvature, pull[..., None]], dim=2))
        squares = (self.states[:, :, None] * self.states[:, None]).flatten(1)
        fit = widened[..., n] @ self.states.T - widened[..., :n].flatten(1) @ squares.T / 2
        centre = (fit + self.shares.log()).softmax(dim=1) @ self.states
        return self.trust * _solve(curvature + eye, (pull + centre)[..., None])[..., 0]


def _solve(matrices: Tensor, right: Tensor) -> Tensor:
    """Solve without the check of the result, for which a GPU would have to be waited for."""
    return torch.linalg.solve_ex(matrices, right).result
