"""The peers of the gene test. It runs in their own environment, with pysceptre and PyDESeq2 installed.

Usage: python benchmarks/gene_peers.py METHOD CELLS.h5ad RESULT.csv. The design is in the cells' ``uns``.
"""

import json
import sys

import anndata
import numpy as np
import pandas as pd


def deseq2(adata, design):
    """Sum by sample and label. Samples are paired where they hold both, and lanes are a factor otherwise."""
    from pydeseq2.dds import DeseqDataSet
    from pydeseq2.ds import DeseqStats

    obs = adata.obs.astype({"perturbation": str, "sample": str})
    paired = obs.groupby("sample")["perturbation"].nunique().min() > 1
    obs["block"] = obs["sample"] if paired else obs.get(design["batch_key"], "all")
    groups = obs.groupby(["sample", "perturbation"])
    samples = groups[["block"]].first().reset_index().astype(str).rename(index=str)
    counts = [np.ravel(adata.X[groups.indices[key]].sum(axis=0)) for key in groups.size().index]
    data = DeseqDataSet(
        counts=pd.DataFrame(np.array(counts, int), samples.index, adata.var_names),
        metadata=samples,
        design="~block + perturbation" if samples["block"].nunique() > 1 else "~perturbation",
        n_cpus=1,
        quiet=True,
    )
    data.deseq2()
    for label in sorted(set(samples["perturbation"]) - {"control"}):
        test = DeseqStats(data, contrast=["perturbation", label, "control"], n_cpus=1, quiet=True)
        test.summary()
        columns = {"log2FoldChange": "log2_fold_change", "lfcSE": "standard_error", "padj": "qvalue"}
        yield (
            test.results_df.rename(columns=columns)
            .rename_axis("gene")
            .reset_index()
            .assign(perturbation=label)
        )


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
    yield result.rename(columns=columns).assign(log2_fold_change=np.log2(result["fold_change"]))


if __name__ == "__main__":
    method, source, target = sys.argv[1:]
    adata = anndata.read_h5ad(source)
    tables = {"PyDESeq2": deseq2, "pysceptre": sceptre}[method](adata, json.loads(adata.uns["design"]))
    pd.concat(tables).to_csv(target, index=False)
