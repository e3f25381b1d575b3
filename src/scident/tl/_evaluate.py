"""All the scores of one embedding, as a table."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal

import numpy as np
import pandas as pd
from anndata import AnnData
from numpy.typing import ArrayLike

from scident import metrics
from scident._checks import (
    Cells,
    Labels,
    as_list,
    cell_positions,
    clean_labels,
    control_labels,
    obs_column,
    require_whole,
)
from scident._keys import BLOCKS, Block
from scident.model import MOCOcVAE

_METHODS: dict[str, Literal["pearson", "spearman"]] = {"cMCC-P": "pearson", "cMCC-S": "spearman"}


def evaluate(
    adata: AnnData,
    model: MOCOcVAE | Mapping[Block, ArrayLike],
    *,
    cluster_key: str | None = None,
    label_keys: Labels | None = None,
    perturbation_key: str | None = None,
    control: Labels | None = None,
    indices: Cells = None,
    max_cells: int = 50_000,
    seed: int = 0,
) -> pd.DataFrame:
    """Score how well the two blocks separate. Cells with no perturbation label are left out.

    Parameters
    ----------
    adata
        The cells. If ``obsm`` has ``true_background`` and ``true_salient``, delta-MCC is scored too.
    model
        A trained model, or the ``"background"`` and ``"salient"`` embeddings of any other.
    cluster_key
        The ``obs`` column that the salient block of perturbed cells should cluster by; by default the
        perturbation. A column with one value among those cells gives no rows.
    label_keys
        Further ``obs`` columns to look for in each block, such as cell type or lane.
    perturbation_key, control
        As in ``setup_anndata``. A model knows its own.
    indices
        The cells to score.
    max_cells
        Past this many cells, a random sample of them is scored.
    seed
        Seeds that sample, k-means and the classifier's folds.

    Returns
    -------
    One row per score, with ``metric``, ``block``, ``label``, ``value`` and ``chance``, which is the value
    for an embedding that knows nothing of the label, where there is one such value.
    """
    require_whole(1, max_cells=max_cells)
    if isinstance(model, MOCOcVAE):
        perturbation_key = perturbation_key or model.design.perturbation_key
        control = model.design.control if control is None else control
    if perturbation_key is None or control is None:
        raise ValueError(
            "Plain embeddings do not say which cells are controls. Pass perturbation_key and control."
        )
    labels, controls = control_labels(adata, perturbation_key, control)
    cluster_key = cluster_key or perturbation_key
    clusters = clean_labels(obs_column(adata, "cluster_key", cluster_key))
    others = {key: clean_labels(obs_column(adata, "label_keys", key)) for key in as_list(label_keys)}

    rows = np.unique(cell_positions(adata.obs_names, indices))
    rows = rows[labels.codes[rows] >= 0]
    if len(rows) > max_cells:
        rows = np.sort(np.random.default_rng(seed).choice(rows, max_cells, replace=False))
    perturbed = ~labels[rows].isin(controls)
    if min(perturbed.sum(), (~perturbed).sum()) < metrics.N_FOLDS:
        raise ValueError(
            f"The cells to score need {metrics.N_FOLDS} or more controls, and as many perturbed cells."
        )
    latents = {block: _latent(adata, model, block)[rows] for block in BLOCKS}
    background, salient = (values[perturbed] for values in latents.values())

    scores: list[tuple[str, str, str, float, float]] = []
    groups = clusters[rows][perturbed]
    if 1 < len(groups.dropna().unique()) < groups.notna().sum():
        scores += [
            ("ARI", "salient", cluster_key, metrics.ari(salient, groups, seed=seed), 0.0),
            ("NMI", "salient", cluster_key, metrics.nmi(salient, groups, seed=seed), np.nan),
            ("ASW", "salient", cluster_key, metrics.asw(salient, groups), np.nan),
        ]
    for name, method in _METHODS.items():
        scores.append((name, "both", "", metrics.cmcc(background, salient, method=method), np.nan))
    if all(f"true_{block}" in adata.obsm for block in BLOCKS):
        truth = [np.asarray(adata.obsm[f"true_{block}"])[rows][perturbed] for block in BLOCKS]
        scores.append(("delta-MCC", "both", "", metrics.delta_mcc(background, salient, *truth), 0.0))
    for name, values in [
        ("is perturbed", pd.Categorical(perturbed)),
        *((k, v[rows]) for k, v in others.items()),
    ]:
        chance = metrics.leakage_chance(pd.Series(values, name=name))
        for block, latent in latents.items():
            scores.append(("accuracy", block, name, metrics.label_leakage(latent, values, seed=seed), chance))
    return pd.DataFrame(scores, columns=["metric", "block", "label", "value", "chance"])


def _latent(adata: AnnData, model: MOCOcVAE | Mapping[Block, ArrayLike], block: Block) -> np.ndarray:
    if isinstance(model, MOCOcVAE):
        return np.asarray(model.get_latent_representation(adata, representation_kind=block))
    if block not in model or len(values := np.asarray(model[block])) != adata.n_obs:
        raise ValueError(
            f"model needs an embedding {block!r} with a row for each of the {adata.n_obs} cells."
        )
    return values
