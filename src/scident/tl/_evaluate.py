"""All the scores of one embedding, as a table."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd
from anndata import AnnData
from numpy.typing import ArrayLike
from sklearn import config_context

from scident import metrics
from scident._arguments import require_whole
from scident._keys import BLOCKS, Block
from scident._labels import Labels, as_list, clean_labels, obs_column
from scident._selection import Cells, cell_positions, embedding

from ._inputs import is_model, read_roles

if TYPE_CHECKING:
    from scident.model import MOCOcVAE

_METHODS: dict[str, Literal["pearson", "spearman"]] = {"cMCC-P": "pearson", "cMCC-S": "spearman"}
_MAX_LABELS = 200
# Megabytes of distances that the silhouette takes at once.
_WORKING_MEMORY = 128


def evaluate(
    adata: AnnData,
    model: MOCOcVAE | Mapping[Block, ArrayLike | str],
    *,
    cluster_key: str | None = None,
    label_keys: Labels | None = None,
    perturbation_key: str | None = None,
    control: Labels | None = None,
    indices: Cells = None,
    held_out: bool = True,
    max_cells: int = 50_000,
    seed: int = 0,
) -> pd.DataFrame:
    """Score how well the two blocks separate. Cells with no perturbation label are left out.

    Parameters
    ----------
    adata
        The cells. If ``obsm`` has ``true_background`` and ``true_salient``, delta-MCC is scored too.
    model
        A trained model, or the ``"background"`` and ``"salient"`` embeddings of any other, as arrays or
        ``obsm`` keys.
    cluster_key
        The ``obs`` column that the salient block of perturbed cells should cluster by; by default the
        perturbation. A column with one value among those cells, or under two cells a value, gives no rows.
        Past 200 values, the cells of a random 200 are scored.
    label_keys
        Further ``obs`` columns to look for in each block, such as cell type or lane.
    perturbation_key, control
        For plain embeddings, as in ``setup_anndata``.
    indices
        The cells to score.
    held_out
        Leave out the cells that the model was trained on, whose labels it could have memorised.
    max_cells
        Past this many cells, a random sample of them is scored.
    seed
        Seeds those samples, k-means and the classifier's folds.

    Returns
    -------
    One row per score, with ``metric``, ``block``, ``label``, ``value``, ``n_cells`` and ``chance``, which
    is the value for an embedding that knows nothing of the label, where there is one such value. An
    accuracy is NaN if too few of the scored cells have each value of the label.
    """
    require_whole(1, max_cells=max_cells)
    perturbation_key, labels, is_control = read_roles(adata, model, perturbation_key, control)
    cluster_key = cluster_key or perturbation_key
    clusters = clean_labels(obs_column(adata, "cluster_key", cluster_key))
    others = {key: clean_labels(obs_column(adata, "label_keys", key)) for key in as_list(label_keys)}

    rows = np.unique(cell_positions(adata.obs_names, indices))
    rows = rows[labels.codes[rows] >= 0]
    reading = model._reading(adata) if is_model(model) else None
    if held_out and reading is not None:
        rows = rows[~reading.trained_on(rows)]
    if len(rows) > max_cells:
        rows = np.sort(np.random.default_rng(seed).choice(rows, max_cells, replace=False))
    perturbed = ~is_control[rows]
    if min(perturbed.sum(), (~perturbed).sum()) < metrics.N_FOLDS:
        raise ValueError(
            f"Scoring needs {metrics.N_FOLDS} or more controls, and as many perturbed cells. Check indices; "
            "cells that a model trained on count only with held_out=False."
        )
    blocks = _given(adata, model, rows) if reading is None else reading.means(rows)
    latents = dict(zip(BLOCKS, blocks, strict=True))
    background, salient = (values[perturbed] for values in latents.values())

    scores: list[tuple[str, str, str, float, int, float]] = []
    groups = clusters[rows][perturbed]
    # Labels that most cells have to themselves, as at high MOI, would score well by chance.
    if 1 < len(groups.dropna().unique()) <= groups.notna().sum() / 2:
        groups = _some_labels(groups, seed)
        n = groups.notna().sum()
        with config_context(working_memory=_WORKING_MEMORY):
            scores += [
                ("ARI", "salient", cluster_key, metrics.ari(salient, groups, seed=seed), n, 0.0),
                ("NMI", "salient", cluster_key, metrics.nmi(salient, groups, seed=seed), n, np.nan),
                ("ASW", "salient", cluster_key, metrics.asw(salient, groups), n, np.nan),
            ]
    for name, method in _METHODS.items():
        scores.append(
            (name, "both", "", metrics.cmcc(background, salient, method=method), len(salient), np.nan)
        )
    if all(f"true_{block}" in adata.obsm for block in BLOCKS):
        truth = [embedding(adata, f"true_{block}")[rows][perturbed] for block in BLOCKS]
        scores.append(
            ("delta-MCC", "both", "", metrics.delta_mcc(background, salient, *truth), len(salient), 0.0)
        )
    for name, values in [
        ("is perturbed", pd.Categorical(perturbed)),
        *((k, v[rows]) for k, v in others.items()),
    ]:
        counts = values.value_counts().loc[lambda n: n >= metrics.N_FOLDS]
        for block, latent in latents.items():
            value = metrics.label_leakage(latent, values, seed=seed) if len(counts) > 1 else np.nan
            scores.append(("accuracy", block, name, value, counts.sum(), 1 / max(len(counts), 1)))
    return pd.DataFrame(scores, columns=["metric", "block", "label", "value", "n_cells", "chance"])


def _some_labels(labels: pd.Categorical, seed: int) -> pd.Categorical:
    """Leave the cells of all but some labels with none. k-means with thousands of clusters is too slow."""
    present = labels.remove_unused_categories().categories
    kept = np.sort(np.random.default_rng(seed).permutation(len(present))[:_MAX_LABELS])
    return labels.set_categories(present[kept])


def _given(adata: AnnData, embeddings: Any, rows: np.ndarray) -> list[np.ndarray]:
    for block in BLOCKS:
        if block not in embeddings:
            raise ValueError(f"model has no embedding under {block!r}. Pass one for each of {BLOCKS}.")
    return [embedding(adata, embeddings[block])[rows] for block in BLOCKS]
