"""pysceptre, which runs in an environment of its own.

Usage: python benchmarks/gene_peers.py CELLS.h5ad RESULT.csv. The design is in the cells' ``uns``.
"""

import json
import sys

import anndata
import numpy as np
import pandas as pd


def sceptre(adata, design):
    """sceptre's default covariates, depth and detected genes, with the design's own."""
    from pysceptre import run_discovery_analysis

    obs = adata.obs
    depth = obs[design["size_factor_key"]] if design["size_factor_key"] else np.ravel(adata.X.sum(axis=1))
    lanes = pd.get_dummies(obs[design["batch_key"]] if design["batch_key"] else np.zeros(len(obs)))
    covariates = [
        lanes,
        np.log1p(depth),
        np.log1p(adata.X.getnnz(axis=1)),
        obs[design["continuous_covariate_keys"]],
    ]
    labels = obs["perturbation"].astype(str)
    high = design["moi"] == "high" or labels.str.count(r"\+").max() > 1
    carried = labels.str.get_dummies("+") if high else pd.get_dummies(labels)
    cells = {name: np.flatnonzero(column) for name, column in carried.items()}
    controls = cells.pop("control")
    pairs = pd.MultiIndex.from_product([adata.var_names, cells], names=["response_id", "grna_target"])
    # sceptre tests a pair only if the gene is detected in 7 of the target's cells.
    detected = np.array([adata.X[rows].getnnz(axis=0) for rows in cells.values()]).T.ravel()
    result = run_discovery_analysis(
        adata.X.T.tocsr(),
        list(adata.var_names),
        np.column_stack(covariates).astype(float),
        cells,
        pairs[detected >= 7].to_frame(index=False),
        moi="high" if high else "low",
        ntc_grna_cells=None if high else {"control": controls},
        seed=0,
    )
    columns = {"response_id": "gene", "grna_target": "perturbation", "p_value": "pvalue"}
    return result.rename(columns=columns).assign(log2_fold_change=np.log2(result["fold_change"]))


if __name__ == "__main__":
    source, target = sys.argv[1:]
    adata = anndata.read_h5ad(source)
    sceptre(adata, json.loads(adata.uns["design"])).to_csv(target, index=False)
