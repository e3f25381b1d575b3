"""Kang et al. 2018: blood cells with and without interferon beta."""

from __future__ import annotations

import os

import anndata
from scipy import sparse

from scident._labels import obs_column

from ._download import Remote, fetch

PERTPY = Remote(
    "https://exampledata.scverse.org/pertpy/kang_2018.h5ad",
    "sha256:e6a5adac64dcdeb36eaba27db49b63e0c64bb0ed4a64c6705971506b41c39830",
)


def kang_2018(
    path: str | os.PathLike[str] | None = None, *, data_dir: str | os.PathLike[str] | None = None
) -> anndata.AnnData:
    """Load the PBMCs of Kang et al. 2018 (GSE96583), with all their genes.

    Each condition was its own 10x run, so there is no batch that could be corrected for.

    Parameters
    ----------
    path
        An h5ad to read in place of the download: pertpy's, or one that has ``obs["perturbation"]``.
    data_dir
        Where pertpy's file (38 MB) is kept: by default ``$SCIDENT_DATA_DIR``, else the system's cache.

    Returns
    -------
    Raw counts in ``X``, ``obs["perturbation"]`` (``control`` or ``IFNB``), ``obs["cell_type"]`` and
    ``obs["donor"]``.
    """
    adata = anndata.read_h5ad(fetch(PERTPY, data_dir) if path is None else path)
    if "perturbation" not in adata.obs:
        label = obs_column(adata, "the condition column", "label").astype("category")
        adata.obs["perturbation"] = label.cat.rename_categories({"ctrl": "control", "stim": "IFNB"})
        adata.obs = adata.obs.rename(columns={"replicate": "donor"})
    adata.X = sparse.csr_matrix(adata.X, dtype="float32")
    return adata
