"""The triangular monotone flow."""

from __future__ import annotations

from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

from scident._arguments import require_choice, require_whole

from ._base import Bijection, Flow

_STEPS = 6
_N_PARAMETERS = 2 + 3 * _STEPS
_BISECTIONS = 60


class TriangularFlow(Flow):
    """A normalising flow that takes the axes in turn, for an embedding whose axes have an order, as in PCA.

    Latent ``j`` rises with axis ``j``, and depends on no later axis. Only one such map takes the data to a
    fixed prior (Xi 2022, theorem 5.12), so fits agree. It depends on the order of the axes.

    Parameters
    ----------
    prior
        ``"normal"``, or ``"independent"`` for learned marginals. That is nonlinear ICA, which identifies each
        latent up to an increasing function (proposition 5.13).
    n_hidden
        Width of the network that conditions each axis on the earlier ones.
    max_steps, seed, progress
        The most training steps; the seed of the weights, the split and the batches; whether to show a bar.

    Examples
    --------
    >>> rows = np.random.default_rng(0).normal(size=(200, 2))
    >>> flow = TriangularFlow(progress=False).fit(rows)
    >>> np.allclose(flow.inverse(flow.forward(rows)), rows)
    True
    """

    def __init__(
        self,
        prior: Literal["normal", "independent"] = "normal",
        *,
        n_hidden: int = 32,
        max_steps: int = 10_000,
        seed: int = 0,
        progress: bool = True,
    ):
        self.prior = prior
        self.n_hidden = n_hidden
        self.max_steps = max_steps
        self.seed = seed
        self.progress = progress

    def _build(self, covariance: np.ndarray) -> Bijection:
        require_choice("prior", self.prior, ("normal", "independent"))
        require_whole(1, n_hidden=self.n_hidden)
        return _Triangular(covariance, self.n_hidden, self.prior == "independent")


def _parts(parameters: Tensor) -> tuple[Tensor, ...]:
    shift, log_scale, height, slope, place = parameters.split([1, 1, _STEPS, _STEPS, _STEPS], dim=-1)
    places = torch.linspace(-2, 2, _STEPS, dtype=parameters.dtype) + place
    return (
        shift,
        (4 * torch.tanh(log_scale / 4)).exp(),
        nn.functional.softplus(height - 4),
        (3 * torch.tanh(slope / 3)).exp(),
        places,
    )


def _rise(x: Tensor, parts: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
    """Apply a line plus smooth steps to each entry, and return the slope too."""
    shift, scale, height, slope, place = parts
    u = (x[..., None] - shift) * scale
    steps = torch.tanh(slope * (u - place))
    return u[..., 0] + (height * steps).sum(-1), scale[..., 0] * (
        1 + (height * slope * (1 - steps**2)).sum(-1)
    )


def _solve(y: Tensor, parts: tuple[Tensor, ...]) -> Tensor:
    """Invert :func:`_rise` by bisection. The steps' heights bracket the answer."""
    shift, scale, reach = parts[0][..., 0], parts[1][..., 0], parts[2].sum(-1)
    low, high = shift + (y - reach) / scale, shift + (y + reach) / scale
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        above = _rise(middle, parts)[0] > y
        low, high = torch.where(above, low, middle), torch.where(above, middle, high)
    return (low + high) / 2


class _Triangular(Bijection):
    """Cholesky whitening, which is triangular too, and then one monotone function for each axis."""

    def __init__(self, covariance: np.ndarray, n_hidden: int, learn_marginals: bool):
        super().__init__()
        d = len(covariance)
        self.root = torch.tensor(np.linalg.cholesky(covariance))
        self.earlier = torch.ones(d, d).tril(-1)[..., None]
        self.first = nn.Parameter(torch.randn(d, d, n_hidden) / d**0.5)
        self.second = nn.Parameter(torch.randn(d, n_hidden, n_hidden) / n_hidden**0.5)
        self.biases = nn.Parameter(torch.randn(2, d, 1, n_hidden) / 2)
        self.last = nn.Parameter(torch.randn(d, n_hidden, _N_PARAMETERS) / 1000)
        self.offsets = nn.Parameter(torch.zeros(d, _N_PARAMETERS))
        self.marginals = nn.Parameter(torch.zeros(d, _N_PARAMETERS)) if learn_marginals else None

    def _conditioned(self, x: Tensor) -> Tensor:
        hidden = nn.functional.silu(x @ (self.first * self.earlier) + self.biases[0])
        hidden = nn.functional.silu(hidden @ self.second + self.biases[1])
        return (hidden @ self.last).transpose(0, 1) / 2 + self.offsets

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        x = torch.linalg.solve_triangular(self.root.T, x, upper=True, left=False)
        z, slopes = _rise(x, _parts(self._conditioned(x)))
        return z, slopes.log().sum(1) - self.root.diagonal().log().sum()

    def inverse(self, z: Tensor) -> Tensor:
        x = torch.zeros_like(z)
        for j in range(z.shape[1]):
            x[:, j] = _solve(z[:, j], _parts(self._conditioned(x)[:, j]))
        return x @ self.root.T

    def to_normal(self, z: Tensor) -> tuple[Tensor, Tensor | float]:
        if self.marginals is None:
            return z, 0.0
        u, slopes = _rise(z, _parts(self.marginals))
        return u, slopes.log().sum(1)

    def from_normal(self, u: Tensor) -> Tensor:
        return u if self.marginals is None else _solve(u, _parts(self.marginals))
