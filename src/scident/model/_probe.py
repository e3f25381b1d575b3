"""Measurements of a trained module on held-out cells. They are saved with it, so reports need no data."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from scident._screen import CellTable
from scident.module import Batch, ContrastiveModule
from scident.train import make_batch

_MAX_CELLS = 1000
_JACOBIAN_CELLS = 200
# An axis whose posterior means vary less than this, against a prior variance of 1, carries nothing.
DEAD_VARIANCE = 0.01


def probe(module: ContrastiveModule, cells: CellTable, held_out: np.ndarray) -> dict[str, Any]:
    """Return plain data: a value for each axis, background first, and the decoder's conditioning.

    ``variance`` is the spread of the posterior means, about zero for the salient block. ``gain`` is the log
    likelihood per cell that is lost when the axis is held at that centre. ``slope`` and ``slope_error``
    regress the salient means on the prior's.
    """
    perturbed = held_out[~cells.control[held_out]]
    batch = make_batch(cells, perturbed[:_MAX_CELLS]).to(module.device)
    with torch.no_grad():
        background, salient = (posterior.mean for posterior in module.inference(batch))
        latents = torch.cat([background, salient], dim=1)
        prior = module.salient_prior(salient, batch)[0].mean
        centre = torch.cat([background.mean(0), torch.zeros_like(salient[0])])
        variance = (latents - centre).square().mean(0)

        def loss(values: Tensor) -> Tensor:
            hidden = _decode(module, values, batch)
            return module.head.group_losses(hidden, batch.counts, batch.log_size, [len(hidden)])[0]

        held = torch.eye(len(centre), dtype=torch.bool, device=centre.device)
        gain = torch.cat([loss(torch.where(axis, centre, latents)) for axis in held]) - loss(latents)
        scale = prior.square().sum(0).clamp_min(1e-12)
        slope = (salient * prior).sum(0) / scale
        error = ((salient - slope * prior).square().mean(0) / scale).sqrt()
    few = make_batch(cells, perturbed[:_JACOBIAN_CELLS]).to(module.device)
    return {
        "variance": variance.tolist(),
        "gain": gain.tolist(),
        "slope": slope.tolist(),
        "slope_error": error.tolist(),
        "decoder_conditioning": _conditioning(
            module, latents[:_JACOBIAN_CELLS], few, variance >= DEAD_VARIANCE
        ),
    }


def _decode(module: ContrastiveModule, latents: Tensor, batch: Batch) -> Tensor:
    n_salient = module.prior.fixed_mean.shape[1]
    return module.generative(latents[:, :-n_salient], latents[:, -n_salient:], batch)


def _conditioning(module: ContrastiveModule, latents: Tensor, batch: Batch, live: Tensor) -> float:
    """Return the worst cell's ratio of least to greatest singular value of d(log mean) / d(live axes)."""
    if not live.any():
        return 0.0
    # Cells do not interact, so the Jacobian of their sum holds each one's.
    hidden = torch.autograd.functional.jacobian(lambda x: _decode(module, x, batch).sum(0), latents)
    last = np.linalg.qr(module.head.rows().detach()[:-1].T.cpu().double().numpy(), mode="r")
    values = np.linalg.svd(last @ hidden[..., live].transpose(0, 1).cpu().double().numpy(), compute_uv=False)
    return float((values[:, -1] / np.maximum(values[:, 0], 1e-300)).min())
