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
    require_one_sample_a_cell(screen)
    unit = screen.plan.replicate_key or design.guide_key or design.batch_key
    groups = [screen.groups(adata, key) for key in as_list(groupby)]
    groups += [
        clean_labels(adata.obs[key])[screen.rows]
        for key in [*as_list(unit), *design.categorical_covariate_keys]
    ]
    groups += [] if screen.times is None else [screen.times.labels]
    sample = combinations(len(screen.rows), screen.target, *(x.codes for x in groups))
    kept = np.all(
        [x.notna() for x in groups[: len(as_list(groupby))]] or [np.ones(len(sample), bool)], axis=0
    )
    sample[kept] = combinations(kept.sum(), sample[kept])
    sample[~kept] = -1
    member = membership(sample, sample.max() + 1)

    cells = adata.obs.iloc[screen.rows[kept]].loc[
        :, lambda x: ~x.columns.astype(str).str.startswith(("scident_", "_scvi"))
    ]
    by_sample = cells.groupby(sample[kept])
    obs = by_sample.first().loc[:, by_sample.nunique(dropna=False).max() == 1]
    obs[design.continuous_covariate_keys] = (
        cells[design.continuous_covariate_keys].astype(float).groupby(sample[kept]).mean()
    )
    first = member.indices[member.indptr[:-1]]
    labels = np.r_[screen.targets, design.control[:1]][screen.target[first]]
    obs = obs.drop(columns=["perturbation", "n_cells", "size_factor"], errors="ignore")
    obs.insert(0, "perturbation", pd.Categorical(labels, [design.control[0], *screen.targets]))
    obs = obs.assign(n_cells=member.getnnz(axis=1), size_factor=member @ screen.size)
    obs.index = pd.Index([f"sample_{k + 1}" for k in range(len(obs))])

    counts = member @ screen.values(np.arange(len(screen.genes)))
    var = screen.var.loc[:, lambda x: ~x.columns.astype(str).str.startswith("scident_")]
    bulk = AnnData(counts if design.allow_fractional_counts else counts.astype(np.int64), obs, var.copy())
    logs = np.log1p(
        counts[:, screen.by_detection[:_PCA_GENES]] / np.maximum(obs[["size_factor"]].to_numpy(), 1e-9)
    )
    axes, lengths, _ = np.linalg.svd(logs - logs.mean(axis=0), full_matrices=False)
    bulk.obsm["X_pca"] = (axes * lengths)[:, :_COMPONENTS]
    bulk.uns["pca"] = {"variance_ratio": lengths[:_COMPONENTS] ** 2 / max(lengths @ lengths, 1e-30)}
    return bulk


def require_one_sample_a_cell(screen: Screen) -> None:
    """Refuse a screen whose cells carry several targets."""
    if screen.moi == "high":
        raise ValueError(
            "At high MOI a cell carries several targets, so their samples would share cells, and a "
            "pseudobulk would count those twice. To sum each label as a whole, set moi='low'."
        )
