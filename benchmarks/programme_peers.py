"""cNMF and perturbvi. It runs in their own environment.

Usage: python benchmarks/programme_peers.py METHOD CELLS.h5ad RESULT.npz. ``obs["fitted"]`` marks the cells to
fit, and ``uns["n_factors"]`` is the number of factors. Each returns genes by factors, and cells by factors.
"""

import sys
import tempfile
from pathlib import Path

import anndata
import numpy as np
import pandas as pd


def cnmf(adata, fitted, n_factors):
    """The consensus of ten factorisations, with its gene scores."""
    from cnmf import cNMF
    from sklearn.decomposition import non_negative_factorization

    with tempfile.TemporaryDirectory() as folder:
        adata[fitted].write_h5ad(source := Path(folder) / "counts.h5ad")
        run = cNMF(output_dir=folder, name="run")
        run.prepare(str(source), components=[n_factors], n_iter=10, seed=0, num_highvar_genes=adata.n_vars)
        run.factorize()
        run.combine()
        run.consensus(n_factors, density_threshold=2, show_clustering=False, build_ref=False)
        _, scores, spectra, _ = run.load_results(n_factors, density_threshold=2)
    counts = adata.X.toarray().astype(float)
    spread = counts[fitted].std(axis=0)
    spectra = spectra.loc[adata.var_names].to_numpy().T / spread
    usage = non_negative_factorization(counts / spread, H=spectra, n_components=n_factors, update_H=False)[0]
    return scores.loc[adata.var_names].to_numpy(), usage / np.maximum(usage.sum(axis=1, keepdims=True), 1e-12)


def perturbvi(adata, fitted, n_factors):
    """On standardised log counts, from which the annotated cell types and the depth are regressed out."""
    from perturbvi import infer

    counts = adata.X.toarray().astype(float)
    size = counts.sum(axis=1, keepdims=True)
    values = np.log1p(counts * np.median(size) / size)
    covariates = np.c_[pd.get_dummies(adata.obs["cell_type"], dtype=float), np.log(size)]
    values -= covariates @ np.linalg.lstsq(covariates[fitted], values[fitted])[0]
    values /= values[fitted].std(axis=0)
    guides = pd.get_dummies(adata.obs["perturbation"], dtype=float).drop(columns="control").to_numpy()
    result = infer(values[fitted], guides[fitted], z_dim=n_factors, l_dim=50, max_iter=100, verbose=False)
    weights = np.asarray(result.W).T
    return weights, values @ np.linalg.pinv(weights).T


if __name__ == "__main__":
    method, source, target = sys.argv[1:]
    adata = anndata.read_h5ad(source)
    fit = {"cNMF": cnmf, "perturbvi": perturbvi}[method]
    weights, scores = fit(adata, adata.obs["fitted"].to_numpy(), int(adata.uns["n_factors"]))
    np.savez(target, weights=weights, scores=scores)
