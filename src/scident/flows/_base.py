"""What every flow does: fitting by maximum likelihood, both directions, density and sampling."""

from __future__ import annotations

import math
import warnings
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_array, check_is_fitted
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from tqdm.auto import tqdm

from scident._arguments import require_whole
from scident._saving import SavedEstimator
from scident.train import Schedule, seeded, usable_gpus_only

MIN_ROWS = 20
_BATCH = 256
_BLOCK = 4096
_ROUND = 50
_LEARNING_RATE = 5e-3
_VALIDATION_SHARE = 0.15


class Bijection(nn.Module):
    """A map of centred rows. ``forward`` returns the latents and the log determinant of its Jacobian."""

    def inverse(self, z: Tensor) -> Tensor:
        """Undo ``forward``."""
        raise NotImplementedError

    def to_normal(self, z: Tensor) -> tuple[Tensor, Tensor | float]:
        """Map the prior to a standard normal, with the log determinant."""
        return z, 0.0

    def from_normal(self, u: Tensor) -> Tensor:
        """Undo :meth:`to_normal`."""
        return u

    def log_prob(self, x: Tensor) -> Tensor:
        """Return the log density of each row."""
        z, first = self(x)
        u, second = self.to_normal(z)
        return first + second - (u.square() + math.log(2 * math.pi)).sum(1) / 2


class Flow(SavedEstimator):
    """An estimator of a bijection. All methods take and return arrays of rows."""

    max_steps: int
    seed: int
    progress: bool

    def _build(self, covariance: np.ndarray) -> Bijection:
        raise NotImplementedError

    def fit(self, X: Any, y: object = None) -> Self:
        """Fit until the likelihood of held-out rows stalls, and keep the best weights. ``y`` is not used."""
        require_whole(1, max_steps=self.max_steps)
        require_whole(0, seed=self.seed)
        X = check_array(X, dtype=float, ensure_min_samples=MIN_ROWS)
        covariance = np.atleast_2d(np.cov(X.T))
        spread = np.sqrt(np.diag(covariance))
        if not spread.all() or np.linalg.eigvalsh(covariance / np.outer(spread, spread))[0] < 1e-10:
            raise ValueError(
                "An axis is constant, or follows from the others, so the rows have no density. Drop it."
            )
        # Sorting first makes the fit the same for any order of the rows.
        rows = torch.tensor(np.random.default_rng(self.seed).permutation(X[np.lexsort(X.T)]) - X.mean(axis=0))
        n_held_out = min(math.ceil(_VALIDATION_SHARE * len(X)), _BLOCK)
        with seeded(self.seed), usable_gpus_only():
            weights = self._train(self._build(covariance).double(), rows[n_held_out:], rows[:n_held_out])
        self.n_features_in_ = X.shape[1]
        self.mean_ = X.mean(axis=0)
        self.covariance_ = covariance
        self.weights_ = weights.numpy()
        return self

    def _train(self, network: Bijection, training: Tensor, held_out: Tensor) -> Tensor:
        optimiser = torch.optim.Adam(network.parameters(), fused=True)
        schedule = Schedule(self.max_steps, warm=True)
        best = (math.inf, torch.empty(0))
        step = 0
        with tqdm(desc="Fitting", unit=" steps", disable=not self.progress, mininterval=1) as bar:
            while True:
                if step % _ROUND == 0 or step >= schedule.end:
                    with torch.no_grad():
                        loss = -network.log_prob(held_out).mean().item()
                        if not step:
                            start = loss
                        if loss < best[0]:
                            best = loss, parameters_to_vector(network.parameters())
                    # The schedule judges relative gains, so the loss is put on a scale that has no units.
                    schedule.observe(step, loss - start + training.shape[1], constraints_met=True)
                if step >= schedule.end:
                    break
                optimiser.param_groups[0]["lr"] = _LEARNING_RATE * schedule.lr_factor(step)
                optimiser.zero_grad()
                (-network.log_prob(training[torch.randint(len(training), (_BATCH,))]).mean()).backward()
                optimiser.step()
                step += 1
                bar.update()
        if schedule.stalled_at is None:
            warnings.warn(f"No convergence in max_steps={self.max_steps}. Raise it.", ConvergenceWarning, 3)
        return best[1]

    def network(self) -> Bijection:
        """Return the fitted torch module, which maps rows less ``mean_``."""
        check_is_fitted(self)
        with seeded(0):
            network = self._build(self.covariance_).double().requires_grad_(False)
        vector_to_parameters(torch.tensor(self.weights_), network.parameters())
        return network

    def _blocks(self, values: Any, centre: bool) -> tuple[Tensor, ...]:
        values = check_array(values, dtype=float)
        if values.shape[1] != self.n_features_in_:
            raise ValueError(f"The rows have {values.shape[1]} axes, and the flow has {self.n_features_in_}.")
        return torch.tensor(values - centre * self.mean_).split(_BLOCK)

    def forward(self, X: ArrayLike, *, normal: bool = False) -> np.ndarray:
        """Map rows to their latents; with ``normal``, on to a standard normal if the prior is not one."""
        network = self.network()
        latents = (network(block)[0] for block in self._blocks(X, centre=True))
        return torch.cat([network.to_normal(z)[0] if normal else z for z in latents]).numpy()

    def inverse(self, Z: ArrayLike, *, normal: bool = False) -> np.ndarray:
        """Undo :meth:`forward`."""
        network = self.network()
        latents = (network.from_normal(block) if normal else block for block in self._blocks(Z, centre=False))
        return torch.cat([network.inverse(z) for z in latents]).numpy() + self.mean_

    def log_prob(self, X: ArrayLike) -> np.ndarray:
        """Return the log density of each row."""
        network = self.network()
        return torch.cat([network.log_prob(block) for block in self._blocks(X, centre=True)]).numpy()

    def sample(self, n_samples: int, *, seed: int | None = None) -> np.ndarray:
        """Draw rows."""
        check_is_fitted(self)
        require_whole(1, n_samples=n_samples)
        return self.inverse(
            np.random.default_rng(seed).normal(size=(n_samples, self.n_features_in_)), normal=True
        )
