"""What a trained model says about cells."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import sparse as pydata_sparse
import torch
from anndata import AnnData
from torch import Tensor

from scident._arguments import require_choice, require_positive, require_whole
from scident._gene_names import listed_genes
from scident._labels import Labels, match_labels
from scident._screen import CellTable, FittedDesign
from scident._selection import Cells, cell_positions
from scident.module import Batch, ContrastiveModule
from scident.train import batches_in_order, seeded

if TYPE_CHECKING:
    from ._base import ScreenModel

BATCH_SIZE = 512

Decode = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]


def latent_representation(
    model: ScreenModel,
    adata: AnnData | None,
    indices: Cells,
    *,
    representation_kind: str,
    give_mean: bool,
    return_dist: bool,
    batch_size: int,
    seed: int | None,
) -> np.ndarray | tuple[np.ndarray, np.ndarray]:
    """Return one block for each cell: posterior means, one draw, or means and variances."""
    require_choice("representation_kind", representation_kind, model.blocks)
    if return_dist and not give_mean:
        raise ValueError(
            "give_mean=False asks for a draw and return_dist=True for the distribution. Pick one."
        )

    def compute(batch: Batch) -> Tensor:
        posterior = model.module.inference(batch)[model.blocks.index(representation_kind)]
        if return_dist:
            return torch.stack([posterior.mean, posterior.log_variance.exp()], dim=1)
        return posterior.mean if give_mean else posterior.sample()

    values = np.concatenate(
        map_batches(
            model.module, compute, *select_cells(model, adata, indices, labelled=False), batch_size, seed
        )
    )
    return (values[:, 0].copy(), values[:, 1].copy()) if return_dist else values


def normalized_expression(
    model: ScreenModel,
    adata: AnnData | None,
    indices: Cells,
    *,
    gene_list: str | Sequence[str] | None,
    as_control: bool,
    transform_batch: Labels | None,
    library_size: float,
    n_samples: int | None,
    return_mean: bool,
    batch_size: int,
    seed: int | None,
) -> pd.DataFrame | np.ndarray:
    """Return each cell's expected counts at one size factor."""
    require_positive(library_size=library_size)
    if n_samples is not None:
        require_whole(1, n_samples=n_samples)
    elif not return_mean:
        raise ValueError("return_mean=False returns posterior draws. Say how many with n_samples.")
    genes = gene_columns(model.design, gene_list)
    batches = _batch_codes(model.design, transform_batch)
    scale = library_size / model.design.median_size

    def decode(latents: list[Tensor], batch: Batch) -> Tensor:
        hidden = [model.module.generative(latents[0], latents[1], _in_batch(batch, code)) for code in batches]
        return scale * model.module.head.mean(torch.stack(hidden))[..., genes].mean(0)

    def compute(batch: Batch) -> Tensor:
        posteriors = model.module.inference(batch)
        if n_samples is None:
            return decode([p.mean for p in posteriors], batch)
        draws = (decode([p.sample() for p in posteriors], batch) for _ in range(n_samples))
        return sum(draws, torch.zeros(())) / n_samples if return_mean else torch.stack(list(draws))

    cells, rows = select_cells(model, adata, indices, labelled=not as_control)
    cells.control |= as_control
    values = np.concatenate(map_batches(model.module, compute, cells, rows, batch_size, seed), axis=-2)
    if not return_mean:
        return values
    return pd.DataFrame(values, model._data(adata).obs_names[rows], model.get_var_names()[genes])


def posterior_predictive_sample(
    model: ScreenModel,
    adata: AnnData | None,
    indices: Cells,
    *,
    n_samples: int,
    gene_list: str | Sequence[str] | None,
    batch_size: int,
    seed: int | None,
) -> pydata_sparse.GCXS:
    """Draw new counts for each cell."""
    require_whole(1, n_samples=n_samples)
    genes = gene_columns(model.design, gene_list)

    def compute(batch: Batch) -> Tensor:
        background, salient = model.module.inference(batch)
        hidden = (
            model.module.generative(background.sample(), salient.sample(), batch) for _ in range(n_samples)
        )
        return torch.stack(
            [model.module.head.sample(h, batch.log_size)[:, genes] for h in hidden], -1
        ).squeeze(2)

    parts = map_batches(
        model.module,
        compute,
        *select_cells(model, adata, indices),
        batch_size,
        seed,
        pydata_sparse.COO.from_numpy,
    )
    return pydata_sparse.concatenate(parts).asformat("gcxs")


def decoder(
    model: ScreenModel, adata: AnnData | None, indices: Cells, *, gene_list: str | Sequence[str] | None
) -> Decode:
    """Return a function from latents to expected counts at median depth."""
    table, rows = select_cells(model, adata, indices, labelled=False)
    genes = gene_columns(model.design, gene_list)

    @torch.inference_mode()
    def decode(background: np.ndarray, salient: np.ndarray, cells: np.ndarray) -> np.ndarray:
        latents = (np.asarray(block, np.float32) for block in (background, salient))
        inputs = *latents, table.categories[rows[cells]], table.continuous[rows[cells]]
        hidden = model.module.decoder(*(torch.tensor(x, device=model.module.device) for x in inputs))
        return model.module.head.mean(hidden)[:, genes].cpu().numpy()

    return decode


def cell_losses(
    model: ScreenModel, adata: AnnData | None, indices: Cells, batch_size: int, seed: int | None
) -> np.ndarray:
    """Return cells by loss terms, the negative log likelihood first."""

    def compute(batch: Batch) -> Tensor:
        return torch.stack(model.module.cell_losses(batch), dim=1)

    return np.concatenate(
        map_batches(model.module, compute, *select_cells(model, adata, indices), batch_size, seed)
    ).astype(float)


def posterior_means(module: ContrastiveModule, cells: CellTable, rows: np.ndarray) -> list[np.ndarray]:
    """Return the posterior means of the two blocks, from one pass over the cells."""

    def compute(batch: Batch) -> Tensor:
        return torch.cat([posterior.mean for posterior in module.inference(batch)], dim=1)

    ordered, back = np.unique(rows, return_inverse=True)  # a file is quick to read in order
    means = np.concatenate(map_batches(module, compute, cells, ordered))
    return [block[back] for block in np.split(means, [module.background_encoder.sizes[1]], axis=1)]


def select_cells(
    model: ScreenModel, adata: AnnData | None, indices: Cells, labelled: bool = True
) -> tuple[CellTable, np.ndarray]:
    """Read cells for a trained model, and return them with the chosen rows."""
    if not model.is_trained_:
        raise RuntimeError("The model is not trained. Call model.train() first.")
    adata = model._data(adata)
    rows = cell_positions(adata.obs_names, indices)
    return model.design.read(adata, rows, labelled=labelled), rows


@torch.inference_mode()
def map_batches(
    module: ContrastiveModule,
    compute: Callable[[Batch], Tensor],
    cells: CellTable,
    rows: np.ndarray,
    batch_size: int = BATCH_SIZE,
    seed: int | None = None,
    store: Callable[[np.ndarray], Any] = np.asarray,
) -> list:
    """Return ``store(compute(batch))`` for each batch of the rows, in order."""
    require_whole(1, batch_size=batch_size)
    device = module.device
    with seeded(seed):
        return [store(compute(b.to(device)).cpu().numpy()) for b in batches_in_order(cells, rows, batch_size)]


def gene_columns(design: FittedDesign, gene_list: str | Sequence[str] | None) -> np.ndarray | slice:
    """Return where the listed genes are among the model's."""
    if gene_list is None:
        return slice(None)
    return listed_genes(pd.Index(design.genes), gene_list, "the model")


def _batch_codes(design: FittedDesign, transform_batch: Labels | None) -> Sequence[int | None]:
    if transform_batch is None:
        return [None]
    if (key := design.batch_key) is None:
        raise ValueError("transform_batch needs a model that was set up with a batch_key.")
    levels = design.levels[key]
    return [
        levels.index(name) for name in match_labels("transform_batch", transform_batch, levels, repr(key))
    ]


def _in_batch(batch: Batch, code: int | None) -> Batch:
    if code is None:
        return batch
    categories = batch.categories.clone()
    categories[:, 0] = code
    return batch._replace(categories=categories)
