"""Cells as they would be under another treatment."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from anndata import AnnData

from scident._arguments import require_fraction, require_positive, require_whole
from scident._gene_names import listed_genes
from scident._keys import BLOCKS
from scident._labels import match_labels
from scident._selection import Cells, cell_positions

from ._inputs import design_of

if TYPE_CHECKING:
    from scident.model import MOCOcVAE

_BLOCK_ENTRIES = 2**23


def counterfactual(
    adata: AnnData,
    model: MOCOcVAE,
    *,
    to: Hashable | None = None,
    indices: Cells = None,
    gene_list: str | Sequence[str] | None = None,
    interval: float = 0.9,
    n_samples: int = 100,
    seed: int = 0,
) -> AnnData:
    """Predict cells' expression as controls, or under another perturbation.

    A cell keeps its background, batch and covariates. As a control, its salient latent is zero. Under a
    perturbation, that latent is drawn from the cells of ``adata`` that have this label.

    Parameters
    ----------
    adata, model
        The cells, and their trained model.
    to
        A label of ``adata``. By default, the control.
    indices
        The cells to predict.
    gene_list
        The genes to predict, of the model's.
    interval
        The share of the draws between ``low`` and ``high``. It covers doubt about the cell's state, and how
        the perturbation's cells differ. It leaves out count noise, and doubt about the model's weights.
    n_samples, seed
        The number of draws, and their seed.

    Returns
    -------
    A new AnnData of expected counts at median depth. ``X`` is the prediction, ``layers["low"]`` and
    ``layers["high"]`` are its interval, and ``layers["factual"]`` is the cell as it is. ``var`` has the
    ``log2_fold_change`` from the cells as they are to the prediction.
    """
    design = design_of(model)
    design.require_counts("tl.counterfactual")
    require_positive(interval=interval)
    require_fraction(interval=interval)
    require_whole(2, n_samples=n_samples)
    rows, labels = cell_positions(adata.obs_names, indices), design.read_labels(adata)
    known, where = labels.categories.union(design.control), f"adata.obs[{design.perturbation_key!r}]"
    names = design.control[:1] if to is None else match_labels("to", to, known, where)
    if len(names) > 1:
        raise ValueError(f"to={to!r} names several labels. Pass one.")
    genes = pd.Index(design.genes)
    genes = genes if gene_list is None else genes[listed_genes(genes, gene_list, "the model")]

    decode, rng = model.get_decoder(adata, rows, gene_list=gene_list), np.random.default_rng(seed)
    own = [
        model.get_latent_representation(adata, rows, representation_kind=b, return_dist=True) for b in BLOCKS
    ]
    donors = None
    if names[0] not in design.control:
        donors = model.get_latent_representation(adata, np.flatnonzero(labels == names[0]), return_dist=True)
    perturbed = ~labels.isin(design.control)[rows]

    def draw(posterior: Sequence[np.ndarray] | np.ndarray, cells: np.ndarray) -> np.ndarray:
        return rng.normal(posterior[0][cells], np.sqrt(posterior[1][cells]))

    results = np.zeros((4, len(rows), len(genes)), np.float32)
    step = max(1, _BLOCK_ENTRIES // (n_samples * len(design.genes)))
    for part in np.split(np.arange(len(rows)), range(step, len(rows), step)):
        cells = np.repeat(part, n_samples)
        background, salient = draw(own[0], cells), draw(own[1], cells) * perturbed[cells, None]
        other = 0 * salient if donors is None else draw(donors, rng.integers(len(donors[0]), size=len(cells)))
        factual, predicted = (
            decode(background, s, cells).reshape(len(part), n_samples, -1) for s in (salient, other)
        )
        ends = np.quantile(predicted, [(1 - interval) / 2, (1 + interval) / 2], axis=1)
        results[:, part] = predicted.mean(axis=1), factual.mean(axis=1), *ends
    change = np.log2(results[0].mean(axis=0) / results[1].mean(axis=0))
    return AnnData(
        results[0],
        obs=adata.obs.iloc[rows].copy(),
        var=pd.DataFrame({"log2_fold_change": change}, genes),
        layers=dict(zip(("factual", "low", "high"), results[1:], strict=True)),
        uns={"to": names[0], "interval": interval},
    )
