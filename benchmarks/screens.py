"""The data sets of the benchmarks."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import anndata
import numpy as np
import scanpy as sc

from scident import datasets
from scident.model import MOCOcVAE

DATA = Path(os.environ.get("SCIDENT_BENCHMARK_DATA", Path(__file__).resolve().parents[2] / "shared" / "data"))


@dataclass(frozen=True)
class Screen:
    """How to load a data set, and what is known about it. Controls are labelled ``control``."""

    load: Callable[[], anndata.AnnData]
    n_latent: int = 10
    n_salient: int | None = None
    cluster_key: str | None = None
    background_key: str | None = None
    size_factor_key: str | None = None
    full_grid: bool = False

    def model(self, adata, setup=None, **options):
        roles = {"perturbation_key": "perturbation", "control": "control"}
        MOCOcVAE.setup_anndata(adata, size_factor_key=self.size_factor_key, **roles, **(setup or {}))
        return MOCOcVAE(adata, n_background_latent=self.n_latent, n_salient_latent=self.n_salient, **options)


@cache
def kang():
    local = DATA / "kang2018_ifnb.h5ad"
    adata = datasets.kang_2018(local if local.exists() else None)
    sc.pp.highly_variable_genes(adata, n_top_genes=2000, flavor="seurat_v3")
    return adata[:, adata.var["highly_variable"]].copy()


def spike_in(seed=0, **options):
    return datasets.spike_in_screen(kang(), seed=seed, **options)


def opposite_responses(cells, reversed_types, n_genes, seed=0):
    """One perturbation that moves some genes one way in some cell types, and the other way in the rest."""
    adata = datasets.spike_in_screen(
        cells(),
        n_programmes=1,
        targets_per_programme=1,
        genes_per_programme=n_genes,
        control_fraction=0.5,
        seed=seed,
    )
    reverse = adata.obs["cell_type"].isin(reversed_types)
    adata.obs["perturbation"] = np.where(adata.obs.pop("responder") == reverse, "control", "treated")
    del adata.obs["programme"]
    return adata


def norman_23_whole():
    return anndata.read_h5ad(DATA / "norman2019_23genes.h5ad")


def norman_23():
    adata = norman_23_whole()
    return adata[(adata.obs["gene_program"] != "unassigned") | adata.obs["is_control"]].copy()


def papalexi():
    return anndata.read_h5ad(DATA / "papalexi2021_sceptre.h5ad")


def simulator(n_latent=5, full_grid=False, **options):
    load = partial(datasets.simulate, **options)
    return Screen(load, n_latent, n_latent, size_factor_key="size_factor", full_grid=full_grid)


# Salient means at 0, and at 3 along each axis.
MEANS = 3 * np.eye(6, 5, -1)

SCREENS = {
    "spike-in": Screen(spike_in, cluster_key="programme", background_key="cell_type", full_grid=True),
    "kang": Screen(kang, background_key="cell_type", full_grid=True),
    "opposite-responses": Screen(
        partial(opposite_responses, kang, ["CD14 Mono", "CD16 Mono", "DC"], 100), background_key="cell_type"
    ),
    "opposite-simulated": Screen(
        partial(opposite_responses, partial(datasets.demo_screen, n_cells=8000), ["D"], 40),
        background_key="cell_type",
    ),
    "null-targets": Screen(partial(spike_in, n_null_targets=6), cluster_key="programme"),
    "simulator": simulator(full_grid=True),
    "simulator-2x": simulator(n_latent=10, full_grid=True),
    "6-environments": simulator(environments=MEANS),
    "3-environments": simulator(environments=MEANS[:3]),
    "1-environment": simulator(environments=MEANS[1:2]),
    "shifted-background": simulator(environments=MEANS[1:2], background_shift=[2, 0, 0, 0, 0]),
    "norman-23": Screen(
        norman_23, cluster_key="gene_program", size_factor_key="total_counts", full_grid=True
    ),
    "norman": Screen(datasets.norman_2019, cluster_key="gene_program", full_grid=True),
    "papalexi": Screen(papalexi, cluster_key="perturbation", size_factor_key="total_counts"),
}
