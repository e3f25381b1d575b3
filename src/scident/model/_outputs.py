"""What a trained model says about cells."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import sparse as pydata_sparse
import torch
from anndata import AnnData
from torch import Tensor

from scident._arguments import require_choice, require_positive, require_whole
from scident._gene_names import listed_genes
from scident._keys import BLOCKS
from scident._labels import Labels, match_labels
from scident._screen import CellTable
from scident._selection import Cells, cell_positions
from scident.module import Batch, ContrastiveModule
from scident.train import batches_in_order, seeded

from ._base import ScreenModel

_BATCH_SIZE = 512

Decode = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]


class Outputs(ScreenModel):
    """The methods that read a trained model. They share these arguments.

    adata
        Any cells with the model's genes, in any order; by default the data it was set up with.
    indices
        Positions, a boolean mask or cell names. Rows come back in the order asked.
    batch_size
        Cells computed at once, which bounds the memory used.
    seed
        Fixes the random draws. If ``None``, they come from torch's global generator.
    """

    module: ContrastiveModule
    blocks: ClassVar[tuple[str, str]] = BLOCKS

    def get_latent_representation(
        self,
        adata: AnnData | None = None,
        indices: Cells = None,
        *,
        representation_kind: str = "salient",
        give_mean: bool = True,
        return_dist: bool = False,
        batch_size: int = _BATCH_SIZE,
        seed: int | None = None,
    ) -> np.ndarray | tuple[np.ndarray, np.ndarray]:
        """Return one block for each cell: posterior means, one draw, or ``(means, variances)``.

        The encoders see no label. So the salient value of a control is an estimate from its counts, near
        zero and not exactly zero, and shows how far noise alone moves a cell.
        """
        require_choice("representation_kind", representation_kind, self.blocks)
        if return_dist and not give_mean:
            raise ValueError(
                "give_mean=False asks for a draw and return_dist=True for the distribution. Pick one."
            )

        def compute(batch: Batch) -> Tensor:
            posterior = self.module.inference(batch)[self.blocks.index(representation_kind)]
            if return_dist:
                return torch.stack([posterior.mean, posterior.log_variance.exp()], dim=1)
            return posterior.mean if give_mean else posterior.sample()

        values = np.concatenate(
            self._map(compute, *self._select(adata, indices, labelled=False), batch_size, seed)
        )
        return (values[:, 0].copy(), values[:, 1].copy()) if return_dist else values

    def get_normalized_expression(
        self,
        adata: AnnData | None = None,
        indices: Cells = None,
        *,
        gene_list: str | Sequence[str] | None = None,
        as_control: bool = False,
        transform_batch: Labels | None = None,
        library_size: float = 1.0,
        n_samples: int | None = None,
        return_mean: bool = True,
        batch_size: int = _BATCH_SIZE,
        seed: int | None = None,
    ) -> pd.DataFrame | np.ndarray:
        """Return each cell's expected counts at one size factor, as cells by genes.

        A control is decoded with a salient latent of zero. Any other cell, labelled or not, has its own.

        Parameters
        ----------
        gene_list
            The genes to return, in this order.
        as_control
            Set every cell's salient latent to zero, which takes the perturbation out.
        transform_batch
            Decode in this batch, or average over these, in place of the cell's own.
        library_size
            The size factor. With the default size factors, 1 gives shares of the cell's counts.
        n_samples
            Posterior draws to decode. If ``None``, the posterior means are decoded.
        return_mean
            If false, return the draws as an array of samples by cells by genes.
        """
        require_positive(library_size=library_size)
        if n_samples is not None:
            require_whole(1, n_samples=n_samples)
        elif not return_mean:
            raise ValueError("return_mean=False returns posterior draws. Say how many with n_samples.")
        genes, batches = self._genes(gene_list), self._batch_codes(transform_batch)
        scale = library_size / self.design.median_size

        def decode(latents: list[Tensor], batch: Batch) -> Tensor:
            hidden = [
                self.module.generative(latents[0], latents[1], _in_batch(batch, code)) for code in batches
            ]
            return scale * self.module.head.mean(torch.stack(hidden))[..., genes].mean(0)

        def compute(batch: Batch) -> Tensor:
            posteriors = self.module.inference(batch)
            if n_samples is None:
                return decode([p.mean for p in posteriors], batch)
            draws = (decode([p.sample() for p in posteriors], batch) for _ in range(n_samples))
            return sum(draws, torch.zeros(())) / n_samples if return_mean else torch.stack(list(draws))

        cells, rows = self._select(adata, indices, labelled=not as_control)
        cells.control |= as_control
        values = np.concatenate(self._map(compute, cells, rows, batch_size, seed), axis=-2)
        if not return_mean:
            return values
        return pd.DataFrame(values, self._data(adata).obs_names[rows], self.get_var_names()[genes])

    def get_elbo(
        self,
        adata: AnnData | None = None,
        indices: Cells = None,
        *,
        return_mean: bool = True,
        batch_size: int = _BATCH_SIZE,
        seed: int | None = None,
    ) -> float | np.ndarray:
        """Return the evidence lower bound, as a mean or for each cell. Higher is better.

        Controls have the controls' bound, and all other cells the perturbed cells'. Both carry the full
        KL terms and no penalty, whatever the training objective.
        """
        values = -self._losses(adata, indices, batch_size, seed).sum(axis=1)
        return float(values.mean()) if return_mean else values

    def get_reconstruction_error(
        self,
        adata: AnnData | None = None,
        indices: Cells = None,
        *,
        return_mean: bool = True,
        batch_size: int = _BATCH_SIZE,
        seed: int | None = None,
    ) -> dict[str, float | np.ndarray]:
        """Return the negative log likelihood under the key ``"reconstruction_loss"``, as scvi-tools does."""
        values = self._losses(adata, indices, batch_size, seed)[:, 0]
        return {"reconstruction_loss": float(values.mean()) if return_mean else values}

    def posterior_predictive_sample(
        self,
        adata: AnnData | None = None,
        indices: Cells = None,
        *,
        n_samples: int = 1,
        gene_list: str | Sequence[str] | None = None,
        batch_size: int = _BATCH_SIZE,
        seed: int | None = None,
    ) -> pydata_sparse.GCXS:
        """Draw new counts for each cell: sparse cells by genes, and by samples if there are several."""
        require_whole(1, n_samples=n_samples)
        genes = self._genes(gene_list)

        def compute(batch: Batch) -> Tensor:
            background, salient = self.module.inference(batch)
            hidden = (
                self.module.generative(background.sample(), salient.sample(), batch) for _ in range(n_samples)
            )
            return torch.stack(
                [self.module.head.sample(h, batch.log_size)[:, genes] for h in hidden], -1
            ).squeeze(2)

        parts = self._map(
            compute, *self._select(adata, indices), batch_size, seed, pydata_sparse.COO.from_numpy
        )
        return pydata_sparse.concatenate(parts).asformat("gcxs")

    def get_decoder(
        self,
        adata: AnnData | None = None,
        indices: Cells = None,
        *,
        gene_list: str | Sequence[str] | None = None,
    ) -> Decode:
        """Return ``decode(background, salient, cells)``: expected counts at median depth for any latents.

        Each row of the two blocks takes the batch and covariates of its entry in ``cells``, which are
        positions among ``indices``.
        """
        (table, rows), genes = self._select(adata, indices, labelled=False), self._genes(gene_list)

        @torch.inference_mode()
        def decode(background: np.ndarray, salient: np.ndarray, cells: np.ndarray) -> np.ndarray:
            latents = (np.asarray(block, np.float32) for block in (background, salient))
            inputs = *latents, table.categories[rows[cells]], table.continuous[rows[cells]]
            hidden = self.module.decoder(*(torch.tensor(x, device=self.module.device) for x in inputs))
            return self.module.head.mean(hidden)[:, genes].cpu().numpy()

        return decode

    def _select(
        self, adata: AnnData | None, indices: Cells, labelled: bool = True
    ) -> tuple[CellTable, np.ndarray]:
        if not self.is_trained_:
            raise RuntimeError("The model is not trained. Call model.train() first.")
        adata = self._data(adata)
        rows = cell_positions(adata.obs_names, indices)
        return self.design.read(adata, rows, labelled=labelled), rows

    @torch.inference_mode()
    def _map(
        self,
        compute: Callable[[Batch], Tensor],
        cells: CellTable,
        rows: np.ndarray,
        batch_size: int = _BATCH_SIZE,
        seed: int | None = None,
        store: Callable[[np.ndarray], Any] = np.asarray,
    ) -> list:
        require_whole(1, batch_size=batch_size)
        device = self.module.device
        with seeded(seed):
            return [
                store(compute(b.to(device)).cpu().numpy()) for b in batches_in_order(cells, rows, batch_size)
            ]

    def _losses(self, adata: AnnData | None, indices: Cells, batch_size: int, seed: int | None) -> np.ndarray:
        def compute(batch: Batch) -> Tensor:
            return torch.stack(self.module.cell_losses(batch), dim=1)

        return np.concatenate(self._map(compute, *self._select(adata, indices), batch_size, seed)).astype(
            float
        )

    def _genes(self, gene_list: str | Sequence[str] | None) -> np.ndarray | slice:
        if gene_list is None:
            return slice(None)
        return listed_genes(pd.Index(self.design.genes), gene_list, "the model")

    def _batch_codes(self, transform_batch: Labels | None) -> Sequence[int | None]:
        if transform_batch is None:
            return [None]
        if (key := self.design.batch_key) is None:
            raise ValueError("transform_batch needs a model that was set up with a batch_key.")
        levels = self.design.levels[key]
        return [
            levels.index(name) for name in match_labels("transform_batch", transform_batch, levels, repr(key))
        ]


def _in_batch(batch: Batch, code: int | None) -> Batch:
    if code is None:
        return batch
    categories = batch.categories.clone()
    categories[:, 0] = code
    return batch._replace(categories=categories)
