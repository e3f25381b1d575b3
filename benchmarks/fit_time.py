"""Seconds for a default fit and for the tests. Run it on a quiet machine, with each release to compare."""

import time

import pandas as pd
import store
from anndata import read_h5ad
from screens import DATA, papalexi, spike_in

from scident import datasets, pp, tl
from scident.model import MOCOcVAE


def clock(adata, max_steps=None):
    start = time.perf_counter()
    MOCOcVAE.setup_anndata(adata, perturbation_key="perturbation", control="control")
    model = MOCOcVAE(adata, seed=0)
    model.train(enable_progress_bar=False, max_steps=max_steps)
    fitted = time.perf_counter()
    tl.hits(adata, model)
    tl.genes(adata, model)
    return {"fit": fitted - start, "hits and genes": time.perf_counter() - fitted}


if __name__ == "__main__":
    clock(datasets.demo_screen(n_cells=400), max_steps=3)  # compiles the loops
    kang = read_h5ad(DATA / "kang2018_ifnb.h5ad")
    pp.select_genes(kang)
    rows = {"Kang": clock(kang), "spike-in": clock(spike_in(11)), "Papalexi": clock(papalexi())}
    store.report("fit-time", pd.DataFrame(rows).T.round(1).rename_axis("seconds, one run"))
