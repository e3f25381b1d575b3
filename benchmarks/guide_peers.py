"""The peers of guide calling. It runs in an environment with crispat, or with geomux, pertpy, jax and optax.

Usage: python benchmarks/guide_peers.py METHOD GUIDES.h5ad... Each result is saved beside its input, and an
input that has one is skipped. ``uns["n_fitted"]`` is the number of guides that crispat's slow mixture fits.
"""

import sys
import tempfile
import time
from pathlib import Path

import anndata
import numpy as np
import pandas as pd


def from_lists(adata, cells, guides):
    called = np.zeros(adata.shape, bool)
    called[adata.obs_names.get_indexer(cells), adata.var_names.get_indexer(guides)] = True
    return called


def from_labels(adata, cells, labels, separator):
    guides = pd.Series(list(labels), list(cells)).str.split(separator, regex=False).explode()
    guides = guides[guides.isin(adata.var_names)]
    return from_lists(adata, guides.index, guides)


def run_crispat(adata, path, method, **keywords):
    with tempfile.TemporaryDirectory() as folder:
        method(str(path), output_dir=f"{folder}/", make_plots=False, **keywords)
        table = pd.read_csv(next(Path(folder).glob("assignments*.csv")), dtype=str)
    return from_lists(adata, table["cell"], table["gRNA"])


def peer(name):
    """Import a peer, outside the timing, and return its call with its default settings."""
    if name == "crispat-poisson-gauss":
        from crispat import ga_poisson_gauss

        return lambda adata, path: run_crispat(adata, path, ga_poisson_gauss, step=int(adata.uns["n_fitted"]))
    if name == "crispat-gauss":
        from crispat import ga_gauss

        return lambda adata, path: run_crispat(adata, path, ga_gauss, inference="em")
    if name == "geomux":
        from geomux import geomux

        def hypergeometric(adata, _):
            table = geomux(adata)
            return from_labels(adata, table["cell"], table["assignment"], "|")

        return hypergeometric
    from pertpy.preprocessing import GuideAssignment

    def mixture(adata, _):
        GuideAssignment().assign_mixture_model(adata, max_assignments_per_cell=adata.n_vars)
        return from_labels(adata, adata.obs_names, adata.obs["assigned_guide"].astype(str), "+")

    return mixture


if __name__ == "__main__":
    call = peer(sys.argv[1])
    for path in map(Path, sys.argv[2:]):
        result = path.with_suffix(f".{sys.argv[1]}.npz")
        if not result.exists():
            guides = anndata.read_h5ad(path)
            start = time.process_time()
            calls = call(guides, path)
            np.savez_compressed(result, called=calls, seconds=time.process_time() - start)
