"""Time a peer of ``scale.py``, in the peers' own environment. Reading the file and compiling do not count.

Usage: python benchmarks/scale_peers.py illico|pysceptre CELLS.h5ad. It prints its figures as JSON.
"""

import json
import os
import resource
import sys
import time
from functools import partial

import anndata
import gene_peers
import numpy as np
from scipy import sparse

# pysceptre takes a part of the screen: so many targets with all the controls, and every so-manieth gene.
N_TARGETS = 100
GENE_STEP = 40


def subset(adata, n_targets, genes):
    labels = adata.obs["perturbation"]
    return adata[labels.isin([*labels.cat.categories[:n_targets], "control"])].copy()[:, genes].copy()


def illico(adata):
    """Wilcoxon's test of normalised counts against the controls, on all cores. It takes no covariates."""
    from illico import asymptotic_wilcoxon

    depth = np.ravel(adata.X.sum(axis=1))
    adata.X = sparse.csr_matrix(sparse.diags(np.median(depth) / depth) @ adata.X, dtype=np.float32).log1p()
    adata.X.sort_indices()
    return adata, lambda cells: asymptotic_wilcoxon(cells, True, "perturbation", "control", os.cpu_count())


def pysceptre(adata):
    """Its discovery analysis with the same covariates, on all cores."""
    import pysceptre

    pysceptre.run_discovery_analysis = partial(pysceptre.run_discovery_analysis, n_jobs=os.cpu_count())
    adata.obs["depth"] = np.ravel(adata.X.sum(axis=1))
    part = subset(adata, N_TARGETS, np.arange(0, adata.n_vars, GENE_STEP))
    design = {"size_factor_key": "depth", "batch_key": "lane", "continuous_covariate_keys": ["stress"]}
    return part, lambda cells: next(gene_peers.sceptre(cells, design | {"moi": "low"}))


if __name__ == "__main__":
    adata, test = {"illico": illico, "pysceptre": pysceptre}[sys.argv[1]](anndata.read_h5ad(sys.argv[2]))
    test(subset(adata, 1, np.arange(20)))
    wall = time.perf_counter()
    cpu = sum(os.times()[:4])
    figures = {"pairs": len(test(adata))}
    figures |= {"seconds": time.perf_counter() - wall, "CPU seconds": sum(os.times()[:4]) - cpu}
    print(json.dumps(figures | {"peak GB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9}))
