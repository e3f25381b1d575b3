"""Each sample's summed counts, for a design that another program must fit."""

from __future__ import annotations

import numpy as np
import pandas as pd
from anndata import AnnData

from scident._labels import Labels, as_list, clean_labels
from scident._screen import Screen, combinations, membership
from scident._selection import Cells

from ._inputs import DesignOrModel, engine_of, given_design

_PCA_GENES = 2000
_COMPONENTS = 10


def pseudobulk(
    adata: AnnData, model: DesignOrModel, *, groupby: Labels | None = None, indices: Cells = None
) -> AnnData:
    """Sum the raw counts of each sample, to take them to DESeq2, edgeR or limma.

    A sample is the cells of one label in one replicate. Without replicates it is those of one guide or,
    without guides, of one batch. Times and categorical covariates part the samples further.

    Parameters
    ----------
    adata, model, indices
        As in :func:`hits`. The MOI must be low, so that each cell is in one sample.
    groupby
        One ``obs`` column or several, such as the cell type or the lane, that part the samples further.

    Returns
    -------
    Samples by genes. The samples have names that R keeps as they are. ``obs`` has ``perturbation``, in which
    all controls have one label, and every column of ``adata`` that has one value in each sample. It also has
    the means of the continuous covariates, ``n_cells``, and ``size_factor``, the sum of the cells' size
    factors. ``obsm["X_pca"]`` has the principal components of the log counts.

    Examples
    --------
    >>> import scident
    >>> adata = scident.datasets.demo_screen(n_cells=1000)
    >>> bulk = pseudobulk(adata, scident.Design(perturbation_key="perturbation", control="control"))
    >>> bulk.n_obs, int(bulk.obs["n_cells"].sum())
    (9, 1000)
    """
    design = given_design(model)
    design.require_counts("tl.pseudobulk")
    screen = engine_of(adata, model, indices).screen
    if screen.moi == "high":
        raise ValueError(
            "At high MOI a cell carries several targets, so their samples would share cells, and a "
            "pseudobulk would count those twice. To sum each label as a whole, set moi='low'."
        )
    sample = _samples(adata, screen, as_list(groupby))
    member = membership(sample, sample.max() + 1)
    by_sample = _own_columns(adata.obs).iloc[screen.rows].groupby(np.where(sample < 0, np.nan, sample))
    obs = by_sample.first().loc[:, by_sample.nunique(dropna=False).max() == 1]
    for key in design.continuous_covariate_keys:
        obs[key] = member @ adata.obs[key].to_numpy()[screen.rows].astype(float) / member.getnnz(axis=1)
    target = screen.target[member.indices[member.indptr[:-1]]]
    obs = obs.drop(columns="perturbation", errors="ignore")
    obs.insert(0, "perturbation", pd.Categorical.from_codes(target + 1, [design.control[0], *screen.targets]))
    obs = obs.assign(n_cells=member.getnnz(axis=1), size_factor=member @ screen.size)
    obs.index = pd.Index([f"sample_{k + 1}" for k in range(len(obs))])

    counts = member @ screen.values(np.arange(len(screen.genes)))
    kind = float if design.allow_fractional_counts else np.int64
    bulk = AnnData(counts.astype(kind), obs, _own_columns(screen.var).copy())
    rates = counts[:, screen.by_detection[:_PCA_GENES]] / np.maximum(obs[["size_factor"]].to_numpy(), 1e-9)
    axes, lengths, _ = np.linalg.svd(np.log1p(rates) - np.log1p(rates).mean(axis=0), full_matrices=False)
    bulk.obsm["X_pca"] = (axes * lengths)[:, :_COMPONENTS]
    bulk.uns["pca"] = {"variance_ratio": lengths[:_COMPONENTS] ** 2 / max(lengths @ lengths, 1e-30)}
    return bulk


def _samples(adata: AnnData, screen: Screen, groupby: list[str]) -> np.ndarray:
    """Return each cell's sample, or -1 if it has no group."""
    design = screen.design
    unit = screen.plan.replicate_key or design.guide_key or design.batch_key
    groups = [screen.groups(adata, key).codes for key in groupby]
    keys = [*as_list(unit), *design.categorical_covariate_keys]
    codes = [screen.target, *groups, *(clean_labels(adata.obs[key]).codes[screen.rows] for key in keys)]
    codes += [] if screen.times is None else [screen.times.labels.codes]
    kept = np.min([np.zeros_like(screen.target), *groups], axis=0) == 0
    sample = np.full(len(kept), -1)
    sample[kept] = combinations(kept.sum(), *(x[kept] for x in codes))
    return sample


def _own_columns(table: pd.DataFrame) -> pd.DataFrame:
    return table.loc[:, ~table.columns.astype(str).str.startswith(("scident_", "_scvi"))]
