"""Reading a cell's programmes from its counts, given what its background predicts."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

_STEPS = 3
# In the search, a programme is taken to be this many noise units from zero, or so.
_RANGE = 5.0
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
    levels
        Marks the covariates' levels that the reading allows for. A query's own are not among them, so that
        fitting their effects moves no embedding.
    """

    genes: Tensor
    trust: Tensor
    states: Tensor
    shares: Tensor
    levels: Tensor

    def __init__(self, genes: Tensor, trust: Tensor, states: Tensor, shares: Tensor, levels: Tensor):
        super().__init__()
        self.register_buffer("genes", genes.clone())
        self.register_buffer("trust", trust.float().clone())
        self.register_buffer("states", states.float().clone())
        self.register_buffer("shares", shares.float().clone())
        self.register_buffer("levels", levels.clone())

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

        squares = (self.states[:, :, None] * self.states[:, None]).flatten(1)
        fit = pull @ self.states.T - curvature.flatten(1) @ squares.T / 2
        centre = (fit + self.shares.log()).softmax(dim=1) @ self.states
        return self.trust * _solve(curvature + eye, (pull + centre)[..., None])[..., 0]

    def mix(self, means: Tensor) -> tuple[Tensor, Tensor]:
        r"""Take the states as a mixture prior, for posteriors with these means.

        A posterior's divergence from the mixture is at most :math:`-\log \sum_k \pi_k \exp(-KL_k)`. That is
        its divergence from one Gaussian, whose mean is returned, plus the second value.
        """
        states = pad(self.states, (0, means.shape[1] - self.states.shape[1]))
        fit = self.shares.log() - (means[:, None] - states).square().sum(dim=2) / 2
        centre = fit.softmax(dim=1) @ states
        return centre, -fit.logsumexp(dim=1) - (means - centre).square().sum(dim=1) / 2


def _solve(matrices: Tensor, right: Tensor) -> Tensor:
    """Solve without the check of the result, for which a GPU would have to be waited for."""
    return torch.linalg.solve_ex(matrices, right).result
