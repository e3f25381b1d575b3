"""Carrying a trained module over to a part of its genes."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from scident._screen import FittedDesign
from scident.module import ContrastiveModule
from scident.nn import Gaussian, GaussianHead

_CELLS = 8000
_BLOCK = 500
_RIDGE = 1e-3
_ENCODERS = ("background_encoder", "salient_encoder")
_BY_GENE = ("gene_weight", "gene_scale", "gene_centre", "anchor", "head.log_shape", "head.scale")


class Panel:
    """What a module expects of its genes, when only those at ``kept`` are measured.

    The reference's cells are not needed: its decoder simulates some.
    """

    @torch.no_grad()
    def __init__(self, module: ContrastiveModule, design: FittedDesign, kept: np.ndarray):
        self._module = module
        self._kept = torch.from_numpy(kept)
        self._missing = ~torch.isin(torch.arange(len(design.genes)), self._kept)
        labels = torch.multinomial(
            torch.tensor(list(design.labels.values()), dtype=torch.float), _CELLS, True
        )
        perturbed = torch.tensor([label not in design.control for label in design.labels])[labels, None]
        categories = torch.rand(_CELLS, len(design.levels)) * torch.tensor(
            [*map(len, design.levels.values())]
        )
        self._hidden = module.decoder(
            torch.randn(_CELLS, module.background_encoder.sizes[1]),
            Gaussian(*module.prior(labels)).sample() * perturbed,
            categories.long(),
            torch.randn(_CELLS, len(design.scales)),
        )

    @torch.no_grad()
    def share_of_counts(self) -> float:
        """Return the part of a typical cell's counts that falls on the kept genes."""
        means = self._module.head.mean(self._hidden[:_BLOCK])
        return 1 - float((means[:, self._missing].sum(1) / means.sum(1)).median())

    @torch.no_grad()
    def state(self, sizes: np.ndarray) -> dict[str, Tensor]:
        """Return the module's state for the kept genes, to read cells with size factors like these.

        Counting a missing gene as zero would look like a perturbation, and leaving it out would shrink every
        shift. So its part in the encoders' first layers is predicted from the kept genes' part.
        """
        state = {name: value.clone() for name, value in self._module.state_dict().items()}
        state |= {name: value[self._kept] for name, value in state.items() if name.endswith(_BY_GENE)}
        state["head.weight"] = state["head.weight"][:, self._kept]
        if self._module.reader is not None:
            state["head.programmes"] = state["head.programmes"][:, self._kept]
            state["reader.genes"] = torch.isin(self._kept, state["reader.genes"]).nonzero()[:, 0]
        if not self._missing.any():
            return state
        log_size = torch.from_numpy(sizes)[torch.randint(len(sizes), [_CELLS])].log()
        blocks = map(self._first_layers, self._hidden.split(_BLOCK), log_size.split(_BLOCK))
        known, lost = (torch.cat(parts).double() for parts in zip(*blocks, strict=True))
        known = torch.cat([known, log_size[:, None]], dim=1)
        spread = known.std(0) + 1e-4
        scaled = (known - known.mean(0)) / spread
        system = scaled.T @ scaled + _RIDGE * _CELLS * torch.eye(len(spread))
        slopes = torch.linalg.solve(system, scaled.T @ lost) / spread[:, None]
        intercepts = lost.mean(0) - known.mean(0) @ slopes

        scales = [state[f"{name}.gene_scale"][:, None] for name in _ENCODERS]
        weights = [
            state[f"{name}.gene_weight"] * scale for name, scale in zip(_ENCODERS, scales, strict=True)
        ]
        added = torch.vstack(
            [torch.cat(weights, dim=1).double() @ slopes[:-1], slopes[-1], intercepts]
        ).float()
        parts = added.split([weight.shape[1] for weight in weights], dim=1)
        for name, scale, part in zip(_ENCODERS, scales, parts, strict=True):
            state[f"{name}.gene_weight"] += part[:-2] / scale
            state[f"{name}.depth_weight"] += part[-2]
            state[f"{name}.bias"] += part[-1]
        return state

    def _first_layers(self, hidden: Tensor, log_size: Tensor) -> list[Tensor]:
        """Simulate cells, and return what the kept and the missing genes add to both first layers."""
        head = self._module.head
        draws = head.sample(hidden, log_size)
        values = (
            draws / head.scale
            if isinstance(head, GaussianHead)
            else (draws / log_size.exp()[:, None]).log1p()
        )
        encoders = [self._module.get_submodule(name) for name in _ENCODERS]
        return [
            torch.cat(
                [(values * e.gene_scale - e.gene_centre)[:, genes] @ e.gene_weight[genes] for e in encoders],
                1,
            )
            for genes in (self._kept, self._missing)
        ]
