"""Norman et al. 2019, prepared as in the contrastiveVI paper."""

from __future__ import annotations

import gzip
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import anndata
import h5py
import numpy as np
import pandas as pd
import scanpy as sc
from scipy import sparse

from scident._arguments import require_choice, require_whole

from ._download import Remote, fetch
from ._norman_labels import PROGRAMME_OF, perturbation_label

SCPERTURB = Remote(
    "https://zenodo.org/records/13350497/files/NormanWeissman2019_filtered.h5ad",
    "sha256:efde6f5301fe256725dce1d980f37bd96a13481a9a16135515897368e631affc",
)
_GEO_PREFIX = "https://ftp.ncbi.nlm.nih.gov/geo/series/GSE133nnn/GSE133344/suppl/GSE133344_filtered_"
GEO = {
    "matrix": Remote(_GEO_PREFIX + "matrix.mtx.gz", "md5:afca755d856729ee2bac1a6e23bf67df"),
    "genes": Remote(_GEO_PREFIX + "genes.tsv.gz", "md5:60729d19b3ace133d1ae1c5ecc99d86e"),
    "barcodes": Remote(_GEO_PREFIX + "barcodes.tsv.gz", "md5:cd5ca4ace0399f6b1060f342f6051927"),
    "identities": Remote(_GEO_PREFIX + "cell_identities.csv.gz", "md5:5011c6e2cafc61c46a60f6ad061f90c4"),
}

# Either source holds 362 million entries, of which the protocol keeps a third. Both are read in pieces.
_GENES_AT_ONCE = 1000
_ENTRIES_AT_ONCE = 5_000_000


def norman_2019(
    *,
    source: Literal["scperturb", "geo"] = "scperturb",
    n_top_genes: int | None = 2000,
    data_dir: str | os.PathLike[str] | None = None,
) -> anndata.AnnData:
    """Load the CRISPRa screen of Norman et al. 2019 (GSE133344): controls and the six gene programmes.

    Cells with no guide identity or with the control pair ``NegCtrl1_NegCtrl0`` are dropped. Of the rest,
    the controls and the 77 labels that have a programme are kept: 33,820 cells by the published protocol.
    There is no doublet or coverage filter.

    Parameters
    ----------
    source
        scPerturb's h5ad (699 MB) or the four files on GEO.
    n_top_genes
        How many ``seurat_v3`` variable genes to keep, chosen on the kept cells; ``None`` keeps all.
    data_dir
        Where downloads are kept: by default ``$SCIDENT_DATA_DIR``, else the system's cache.

    Returns
    -------
    Raw counts in ``X``, with ``obs["perturbation"]``, ``obs["gene_program"]``, ``obs["gemgroup"]`` (the
    lane), ``obs["guide_id"]`` and ``obs["total_counts"]`` (over all genes).
    """
    require_choice("source", source, ("scperturb", "geo"))
    if n_top_genes is not None:
        require_whole(1, n_top_genes=n_top_genes)
    if source == "scperturb":
        adata = _read_scperturb(fetch(SCPERTURB, data_dir))
    else:
        adata = _read_geo(**{name: fetch(remote, data_dir) for name, remote in GEO.items()})
    adata.obs["total_counts"] = np.asarray(adata.X.sum(axis=1)).ravel()
    if n_top_genes is None:
        return adata
    sc.pp.highly_variable_genes(adata, n_top_genes=n_top_genes, flavor="seurat_v3", check_values=False)
    return adata[:, adata.var["highly_variable"]].copy()


def _select_cells(identities: pd.Series, lanes: pd.Series) -> tuple[np.ndarray, pd.DataFrame]:
    """Return the positions of the cells that the protocol keeps, and their annotation."""
    obs = pd.DataFrame({"guide_id": identities.astype(object), "gemgroup": lanes}).rename_axis(None)
    obs["perturbation"] = obs["guide_id"].map(perturbation_label)
    obs["gene_program"] = obs["perturbation"].map(PROGRAMME_OF)
    kept = np.flatnonzero(obs["gene_program"].notna())
    return kept, obs.iloc[kept].astype({"gemgroup": int}).astype("category")


def _read_scperturb(path: Path) -> anndata.AnnData:
    with h5py.File(path) as file:
        cells, var = anndata.io.read_elem(file["obs"]), anndata.io.read_elem(file["var"])
        kept, obs = _select_cells(cells["guide_id"], cells["gemgroup"])
        matrix = anndata.io.sparse_dataset(file["X"])
        starts = range(0, len(var), _GENES_AT_ONCE)
        counts = sparse.hstack([matrix[:, i : i + _GENES_AT_ONCE][kept].astype(np.float32) for i in starts])
    return anndata.AnnData(sparse.csr_matrix(counts), obs=obs, var=var)


def _read_geo(matrix: Path, genes: Path, barcodes: Path, identities: Path) -> anndata.AnnData:
    var = pd.read_csv(genes, sep="\t", names=["ensembl_id", "symbol"], keep_default_na=False)
    var.index = anndata.utils.make_index_unique(pd.Index(var.pop("symbol").to_numpy()))
    order = pd.read_csv(barcodes, header=None)[0]
    cells = pd.read_csv(identities, index_col="cell_barcode").reindex(order)
    kept, obs = _select_cells(cells["guide_identity"], cells["gemgroup"])
    row_of = np.full(len(order), -1, np.int32)
    row_of[kept] = np.arange(len(kept))
    rows, columns, values = map(np.concatenate, zip(*_kept_entries(matrix, row_of), strict=True))
    return anndata.AnnData(
        sparse.csr_matrix((values, (rows, columns)), (len(obs), len(var))), obs=obs, var=var
    )


def _kept_entries(matrix: Path, row_of: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yield ``(row, column, count)`` of a genes-by-cells Matrix Market file, for cells that have a row."""
    with gzip.open(matrix, "rb") as stream:
        while stream.readline().startswith(b"%"):  # the comments, and then the line of sizes
            pass
        for chunk in pd.read_csv(stream, sep=" ", header=None, dtype=np.int32, chunksize=_ENTRIES_AT_ONCE):
            gene, cell, count = chunk.to_numpy().T
            row = row_of[cell - 1]
            yield row[row >= 0], gene[row >= 0] - 1, count[row >= 0].astype(np.float32)
