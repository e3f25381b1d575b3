"""What shows in a block that should not."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import stats

from scident import metrics
from scident._keys import BLOCKS
from scident._labels import Labels, as_list, clean_labels, obs_column

from ._inputs import design_of

if TYPE_CHECKING:
    from scident.model import MOCOcVAE

_MAX_CELLS = 5000
_BINS = 5
_MAX_LEVELS = 20
# A leak explains this share of a block's variance, or takes a classifier this share of the way from chance to
# certainty, and is significant.
_LEAK_VARIANCE = 0.1
_LEAK_ACCURACY = 0.3
_LEVEL = 0.01


def trust(adata: AnnData, model: MOCOcVAE, *, keys: Labels | None = None, seed: int = 0) -> pd.DataFrame:
    """Measure how much the perturbation, the lane, the depth and other columns show in each block.

    It uses up to 5,000 labelled cells that the model did not train on. A column of many numbers is cut into
    fifths.

    Parameters
    ----------
    adata, model
        The cells, and their trained model.
    keys
        ``obs`` columns to look for, besides the batch and the covariates.
    seed
        Seeds the sample and the classifier's folds.

    Returns
    -------
    One row per ``column`` that varies, and ``block``.

    ``variance``
        The share of the block's variance that the column explains, less what chance would.
    ``accuracy``, ``chance``
        The balanced accuracy of a nearest-neighbour classifier that reads the column from the block.
    ``n_cells``, ``status``
        The status is ``expected`` where the column belongs, and ``few cells`` if it cannot be scored.
        Otherwise it is ``leak`` or ``clean``: the perturbation should stay out of the background, and
        everything else out of the salient block. A response that differs by cell type counts as a leak of
        cell type.
    """
    design = design_of(model)
    labels = design.read_labels(adata)
    named = dict.fromkeys([*design.levels, *design.scales, *as_list(keys)])
    others = {key: obs_column(adata, "keys", key) for key in named if key != design.perturbation_key}
    rows = np.flatnonzero(labels.notna())
    reading = model._reading(adata)
    rows = rows[~reading.trained_on(rows)]
    if not len(rows):
        raise ValueError("The model trained on all of these cells. Pass the whole screen, or new cells.")
    rows = np.random.default_rng(seed).permutation(rows)[:_MAX_CELLS]
    perturbed = ~labels.isin(design.control)
    columns = [
        ("is perturbed", "salient", pd.Series(perturbed)),
        (design.perturbation_key, "salient", pd.Series(labels).where(perturbed)),
        ("depth", "background", pd.Series(reading.cells(rows).size)),
        *((key, "background", values) for key, values in others.items()),
    ]
    latents = dict(zip(BLOCKS, reading.means(rows), strict=True))
    table = []
    for name, home, values in columns:
        levels = clean_labels(values.iloc[rows]) if home == "salient" else _levels(values.iloc[rows])
        if values.nunique() < 2:
            continue
        for block, latent in latents.items():
            score = _score(latent, levels.codes, seed)
            if block == home and score["status"] != "few cells":
                score["status"] = "expected"
            table.append({"column": name, "block": block, **score})
    return pd.DataFrame(
        table, columns=["column", "block", "variance", "accuracy", "chance", "n_cells", "status"]
    )


def _levels(values: pd.Series) -> pd.Categorical:
    labels = clean_labels(values)
    numbers = pd.to_numeric(pd.Series(labels, dtype=object), errors="coerce")
    named = isinstance(values.dtype, pd.CategoricalDtype) and len(labels.categories) < len(labels) / _BINS
    if named or len(labels.categories) <= _MAX_LEVELS or numbers.count() < labels.notna().sum():
        return labels
    return pd.Categorical(np.ceil(numbers.rank(pct=True) * _BINS))


def _score(latent: np.ndarray, codes: np.ndarray, seed: int) -> dict[str, object]:
    enough = (codes >= 0) & (np.bincount(codes + 1)[codes + 1] >= metrics.N_FOLDS)
    latent = latent[enough].astype(float)
    codes = codes[enough]
    sizes = np.unique(codes, return_counts=True)[1]
    n_levels = len(sizes)
    if n_levels < 2:
        return {"n_cells": len(codes), "status": "few cells"}
    within = np.square(latent - pd.DataFrame(latent).groupby(codes).transform("mean").to_numpy()).sum()
    df = len(codes) - n_levels
    total = latent.var(axis=0, ddof=1).sum()
    variance = max(1 - within / df / total, 0)
    accuracy = metrics.label_leakage(latent, codes, seed=seed)
    chance = 1 / n_levels
    # Both tests are rough, and only keep a handful of cells from raising an alarm.
    f_statistic = (total * (len(codes) - 1) - within) / (n_levels - 1) / (within / df + 1e-30)
    error = np.sqrt(chance * (1 - chance) * (1 / sizes).sum()) / n_levels
    leak = (variance > _LEAK_VARIANCE and stats.f.sf(f_statistic, n_levels - 1, df) < _LEVEL) or (
        accuracy - chance > max(_LEAK_ACCURACY * (1 - chance), stats.norm.isf(_LEVEL) * error)
    )
    return {
        "variance": variance,
        "accuracy": accuracy,
        "chance": chance,
        "n_cells": len(codes),
        "status": "leak" if leak else "clean",
    }
