"""The optimal transport map to a standard normal."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor, nn

from scident._arguments import require_whole

from ._base import Bijection, Flow

_PIECES = 3
_NEWTON_STEPS = 100
_HALVINGS = 30


class TransportMap(Flow):
    """The normalising flow that moves the cells least: the optimal transport to a standard normal.

    Use it for an embedding whose axes share a scale. It does not depend on the order of the axes, but does on
    their relative scale. For :math:`N(m, S)` it is :math:`S^{-1/2} (x - m)`.

    The map is the gradient of one convex potential, a quadratic plus a sum of log-sum-exp terms. By Brenier's
    theorem, only one such map takes the data to a standard normal, so fits agree. Stacking two would lose
    that guarantee.

    Parameters
    ----------
    n_hidden
        The number of log-sum-exp terms.
    max_steps, seed, progress
        The most training steps; the seed of the weights, the split and the batches; whether to show a bar.
    """

    def __init__(self, *, n_hidden: int = 32, max_steps: int = 10_000, seed: int = 0, progress: bool = True):
        self.n_hidden = n_hidden
        self.max_steps = max_steps
        self.seed = seed
        self.progress = progress

    def _build(self, covariance: np.ndarray) -> Bijection:
        require_whole(1, n_hidden=self.n_hidden)
        return _Gradient(covariance, self.n_hidden)


class _Gradient(Bijection):
    """The potential is written in ``x @ balance``, which keeps it convex and evens out the axes."""

    def __init__(self, covariance: np.ndarray, n_hidden: int):
        super().__init__()
        d = len(covariance)
        values, vectors = np.linalg.eigh(covariance)
        self.balance = torch.tensor(vectors * values**-0.25 @ vectors.T)
        # The typical spread of an axis, which frees the fit from the units of the data.
        self.unit = float(np.exp(np.log(values).mean() / 2))
        self.factor = nn.Parameter(torch.randn(d, d) / 10 / d**0.5)
        self.shift = nn.Parameter(torch.zeros(d))
        self.slopes = nn.Parameter(torch.randn(n_hidden, _PIECES, d) / d**0.5)
        self.offsets = nn.Parameter(torch.randn(n_hidden, _PIECES))
        self.log_heights = nn.Parameter(torch.full((n_hidden,), -1 - float(np.log(n_hidden))))

    def _derivatives(self, x: Tensor) -> tuple[Tensor, Tensor]:
        root = self.balance @ (self.factor.tril(-1) + self.factor.diagonal().exp().diag())
        slopes = self.slopes @ self.balance / self.unit**0.5
        heights = self.unit * self.log_heights.exp()
        shares = (torch.einsum("nd,hpd->nhp", x, slopes) + self.offsets).softmax(-1)
        means = torch.einsum("nhp,hpd->nhd", shares, slopes)
        outer = (heights[:, None, None, None] * slopes[..., None] * slopes[:, :, None]).flatten(0, 1)
        bend = torch.tensordot(shares.flatten(1), outer, 1) - means.mT @ (heights[:, None] * means)
        return x @ root @ root.T + heights @ means + self.shift, root @ root.T + bend

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        gradient, hessian = self._derivatives(x)
        return gradient, torch.linalg.slogdet(hessian)[1]

    def inverse(self, z: Tensor) -> Tensor:
        """Solve by Newton's method, halving each row's step until its error falls."""
        x = torch.zeros_like(z)
        for _ in range(_NEWTON_STEPS):
            gradient, hessian = self._derivatives(x)
            error = (gradient - z).norm(dim=1)
            if not (unsolved := error > 1e-9 * (1 + z.norm(dim=1))).any():
                return x
            step = torch.linalg.solve(hessian, z - gradient) * unsolved[:, None]
            for _ in range(_HALVINGS):
                if not (
                    worse := unsolved & ((self._derivatives(x + step)[0] - z).norm(dim=1) >= error)
                ).any():
                    break
                step[worse] /= 2
            x = x + step
        raise FloatingPointError(
            "The transport map could not be inverted. Scale the axes alike, and fit again."
        )
