"""Screens with a known answer to where a target acts, and to whether it moved cells. The cells are real."""

from functools import cache
from typing import NamedTuple

import anndata
import numpy as np
import pandas as pd
import planted
import scanpy as sc
from planted import design
from scipy import sparse

from scident import Design

N_GENES = 2000
N_CHANGED = 60
SHARE = 0.2


class Planted(NamedTuple):
    """The cells, their design, targets by genes of true log2 fold changes, and each target's kind.

    ``obs["region"]`` marks the cells in which a target of the kind ``in some cells`` acts.
    """

    adata: anndata.AnnData
    design: Design
    truth: pd.DataFrame
    kinds: pd.Series


@cache
def source(name):
    """Untreated cells, with their leading principal components, within types, in ``obsm["gradients"]``."""
    if name == "THP-1":
        adata = planted.inert()
        adata.obs["cell_type"] = "THP-1"
    else:
        adata = planted.blood(cell_type={"blood": None, "monocytes": "CD14 Mono"}[name])
        adata = adata[:, np.sort(np.argsort(-adata.X.getnnz(axis=0), kind="stable")[:N_GENES])].copy()
    values = sc.pp.log1p(sc.pp.normalize_total(adata, inplace=False)["X"]).toarray()
    groups = adata.obs[["cell_type", "sample"]].astype(str).agg(" ".join, axis=1).to_numpy()
    values -= pd.DataFrame(values).groupby(groups).transform("mean").to_numpy()
    depth = np.log(np.ravel(adata.X.sum(axis=1)))
    depth -= pd.Series(depth).groupby(groups).transform("mean").to_numpy()
    values -= np.outer(depth, depth @ values / (depth @ depth))
    scores = sc.pp.pca(values, n_comps=2)
    adata.obsm["gradients"] = scores / scores.std(axis=0)
    return adata


def screen(rng, cells, kinds, n_cells, *, region="gradient", size=1.0, tilt=0.3, unit="cell"):
    """Give each kind a target with so many cells.

    ``in some cells`` moves 60 genes by ``size`` in a fifth of the cells: at one end of a gradient, or the
    naive T cells. ``in all cells`` moves them everywhere, and ``dense`` moves every gene a little. ``shift``
    changes no count, but takes its cells from further along a gradient, by ``tilt`` standard deviations.
    ``mix`` has three times the odds of monocytes. ``half escape`` is ``dense``, twice as strong, in a random
    half of its cells.
    """
    adata = source(cells).copy()
    along = adata.obsm["gradients"][:, rng.integers(2)] * rng.choice([-1, 1])
    inside = along > np.quantile(along, 1 - SHARE)
    if region == "type":
        inside = (adata.obs["cell_type"] == "CD4 Naive T").to_numpy()
    adata.obs["region"] = inside
    names = [f"T{k:02}" for k in range(len(kinds))]
    truth = pd.DataFrame(0.0, names, adata.var_names)
    code = np.full(adata.n_obs, len(kinds))
    odds = {
        "shift": np.exp(tilt * along.clip(-3, 3)),
        "mix": 1 + 2.0 * (adata.obs["cell_type"] == "CD14 Mono"),
    }
    spreads = {"dense": 0.25, "half escape": 0.5}
    # Controls are set aside first, so that they do not lack the cells that a target takes.
    free = rng.random(adata.n_obs) > 0.3
    control = ~free
    for k in np.argsort([kind in odds for kind in kinds], kind="stable"):
        chance = free * np.asarray(odds.get(kinds[k], 1.0))
        chosen = rng.choice(adata.n_obs, n_cells, replace=False, p=chance / chance.sum())
        code[chosen] = k
        free[chosen] = False
        if kinds[k].startswith("in "):
            genes = planted.pick(adata[inside], rng, N_CHANGED, 0.15, 10)
            truth.iloc[k, genes] = size * rng.choice([-1.0, 1.0], N_CHANGED)
        elif kinds[k] in spreads:
            truth.iloc[k] = rng.normal(0, spreads[kinds[k]], adata.n_vars)
    adata.obs["perturbation"] = np.array([*names, "control"])[code]
    effects = np.vstack([truth, np.zeros(adata.n_vars)])
    kind = np.array([*kinds, ""])[code]
    spared = ((kind == "in some cells") & ~inside) | ((kind == "half escape") & (rng.random(len(kind)) < 0.5))
    planted.thin(adata, rng, effects - effects.max(axis=0), np.where(spared, len(kinds), code))
    adata = adata[control | (code < len(kinds))].copy()
    adata.X = sparse.csr_matrix(adata.X)
    keywords = {"size_factor_key": "total_counts"} if cells == "THP-1" else {}
    if unit == "guide":
        adata.obs["guide"] = adata.obs["perturbation"] + "_" + rng.integers(4, size=adata.n_obs).astype(str)
        keywords |= {"guide_key": "guide"}
    keywords |= {"replicate_key" if unit == "replicate" else "batch_key": "sample"}
    return Planted(adata, design(**keywords), truth, pd.Series(kinds, names))
