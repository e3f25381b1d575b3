"""The loss of a model of several groups."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy.optimize import nnls
from torch import Tensor

from scident.module import ContrastiveModule, Terms
from scident.nn import cka, squared_mmd

from ._objective import Objective

# The ridge shares the weight evenly between equal gradients.
_RIDGE = 1e-5
_ACTIVE_SET_STEPS = 8


@dataclass(frozen=True)
class GroupObjective(Objective):
    """The groups' ELBOs, with bounds on the mean CKA within groups and the mean MMD around a ring of them."""

    def loss(
        self, module: ContrastiveModule, terms: Terms, sizes: Sequence[int], kl_weight: float
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the loss of a step, and the values to record."""
        kl = terms.kl_background + self.salient_kl_weight * terms.kl_salient
        n = len(sizes)
        weights = mgda_weights(terms.gram) if self.weighting == "mgda" else kl.new_full([n], 1 / n)
        elbo = -(terms.reconstruction + terms.kl_background + terms.kl_salient).detach()
        record = {
            "reconstruction_loss": terms.reconstruction.detach().mean(),
            "loss": (terms.reconstruction + kl).detach().mean(),
        }
        for g in range(n):
            record[f"elbo_{g}"] = elbo[g]
            record[f"group_{g}_weight"] = weights[g]
        shared, private = (block.split(list(sizes)) for block in terms.means)
        ring = range(n if n > 2 else 1)
        measures = {
            "cka": lambda: torch.stack(
                [cka(*pair, self.kernel, self.estimator) for pair in zip(shared, private, strict=True)]
            ).mean(),
            "mmd": lambda: torch.stack([squared_mmd(shared[g], shared[g - 1]) for g in ring]).mean(),
        }
        return self._constrain(module, weights @ (terms.reconstruction + kl_weight * kl), record, measures)


def mgda_weights(gram: Tensor) -> Tensor:
    """Return the weights, summing to 1, that make a mix of gradients with these inner products shortest.

    Non-negative least squares with the sum as one more equation has the same answer, up to its scale.

    >>> mgda_weights(torch.diag(torch.tensor([1.0, 2.0, 2.0]))).numpy().round(3).tolist()
    [0.5, 0.25, 0.25]
    """
    if not gram.is_cpu:
        return _active_set_weights(gram)
    matrix = gram.double().numpy()
    n = len(gram)
    if not 0 < np.trace(matrix) < np.inf:
        return gram.new_full([n], 1 / n)
    root = np.linalg.cholesky(matrix / np.trace(matrix) + _RIDGE * np.eye(n)).T
    weights = nnls(np.vstack([root, np.ones(n)]), np.eye(n + 1)[-1])[0]
    return gram.new_tensor(weights / weights.sum())


def _active_set_weights(gram: Tensor) -> Tensor:
    """Solve the same problem in a fixed number of steps, so that nothing is read back from a GPU."""
    eye = torch.eye(len(gram), dtype=torch.double, device=gram.device)
    matrix = gram / gram.trace().clamp_min(1e-30) + _RIDGE * eye
    active = torch.ones_like(eye[0])
    for _ in range(_ACTIVE_SET_STEPS):
        system = torch.where(torch.outer(active, active) > 0, matrix, eye)
        weights = torch.linalg.solve_ex(system, active).result
        active = torch.where(active > 0, weights > 0, matrix @ weights < 1).double()
    weights = weights.clamp_min(0)
    return (weights / weights.sum()).to(gram)
