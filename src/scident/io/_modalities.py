"""Parting genes from the guides and antibodies that share their matrix."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from scident._arguments import listing
from scident._counts import count_matrix
from scident._features import ANTIBODY, GUIDE, gene_mask, of_type
from scident._keys import TARGET_IDS
from scident._rows import Matrix, on_disk, row_blocks

CALLS = "guide_calls"

# The columns that may name a guide's target, the best first.
TARGET_COLUMNS = (
    "target_gene_name",
    "intended_target_name",
    "target",
    "target_gene",
    "target_name",
    "grna_target",
    "gene",
    "gene_symbol",
    "perturbation",
    "target_gene_id",
)
TARGET_ID = "target_gene_id"
NON_TARGETING = "Non-Targeting"


@dataclass
class Modalities:
    """Genes, guides and antibodies, each with its own cells and features.

    The guides' ``var`` has their ``name``, and their ``target``, which is blank if it is not known.
    It may have the ``target_gene_id`` too.
    """

    genes: AnnData | None
    guides: AnnData | None
    proteins: AnnData | None


def split_features(adata: AnnData, layer: str | None, notes: list[str]) -> Modalities:
    """Part a matrix by the types of its features. What :func:`store` has put in ``obsm`` is taken back."""
    is_guide = of_type(adata.var, GUIDE)
    is_antibody = of_type(adata.var, ANTIBODY)
    is_gene = ~is_guide if is_guide.all() else gene_mask(adata) & ~is_antibody
    counted = layer if is_gene.any() or layer in adata.layers else None
    found = Modalities(adata, _stored_guides(adata), _stored(adata, "protein"))
    if is_guide.any():
        found.guides = _guides(adata, is_guide, counted)
    if is_antibody.any():
        counts = _columns(count_matrix(adata, counted), is_antibody)
        found.proteins = _modality(counts, adata, adata.var_names[is_antibody])
    if len(others := adata.var_names[~(is_gene | is_guide | is_antibody)]):
        notes.append(f"Features that are no genes, guides or antibodies are not used: {listing(others, 3)}.")
    if not is_gene.any():
        found.genes = None
    elif not is_gene.all() and not on_disk(count_matrix(adata, layer)):
        found.genes = adata[:, is_gene].to_memory(copy=True)
        # Cell Ranger's tags of guides are blank for every gene.
        found.genes.var = found.genes.var.loc[:, found.genes.var.astype(object).ne("").any()]
    return found


def store(adata: AnnData, guides: AnnData | None, proteins: AnnData | None) -> None:
    """Write the guides and antibodies of these cells to ``obsm``, and their names to ``uns``."""
    for kind, part in ("guide", guides), ("protein", proteins):
        if part is not None:
            adata.uns[f"{kind}_names"] = part.var_names.to_numpy(object)
            if part.X is not None:
                adata.obsm[f"{kind}_counts"] = sparse.csr_matrix(part.X)
    if guides is not None and guides.var["target"].ne("").any():
        adata.uns["guide_targets"] = guides.var["target"].to_numpy(object)
        if TARGET_ID in guides.var:
            adata.uns[TARGET_IDS] = guides.var[TARGET_ID].fillna("").to_numpy(object)
    if guides is not None and CALLS in guides.layers:
        adata.obsm[CALLS] = sparse.csr_matrix(guides.layers[CALLS] > 0)


def _guides(adata: AnnData, chosen: np.ndarray, layer: str | None) -> AnnData:
    """Name guides by their ids, as Cell Ranger's calls do."""
    var = adata.var[chosen]
    ids = next((var[key] for key in ("guide_id", "gene_ids") if key in var), var.index)
    guides = _modality(_columns(count_matrix(adata, layer), chosen), adata, ids)
    guides.var["name"] = var.index.to_numpy(object)
    guides.var["target"] = ""
    for key in reversed([key for key in TARGET_COLUMNS if key in var]):
        targets = var[key].astype(object).fillna("").astype(str).str.strip().to_numpy(object)
        guides.var["target"] = np.where(targets != "", targets, guides.var["target"])
    if TARGET_ID in var:
        guides.var[TARGET_ID] = var[TARGET_ID].to_numpy(object)
    if "targeting" in var:  # the IGVF pipeline numbers the targets of its controls
        is_control = var["targeting"].astype(str).str.casefold().eq("false").to_numpy()
        guides.var.loc[is_control, "target"] = NON_TARGETING
    if chosen.all():
        for name in filter(None, adata.layers):
            guides.layers[name] = _columns(adata.layers[name], chosen)
    return guides


def _stored_guides(adata: AnnData) -> AnnData | None:
    if (guides := _stored(adata, "guide")) is None:
        return None
    targets = adata.uns.pop("guide_targets", [""] * guides.n_vars)
    if len(targets) != guides.n_vars:
        raise ValueError(
            f"The file has {guides.n_vars} guide_names and {len(targets)} guide_targets. Fix them."
        )
    guides.var["name"] = guides.var_names
    guides.var["target"] = np.asarray(targets, object)
    if len(ids := adata.uns.pop(TARGET_IDS, ())) == guides.n_vars:
        guides.var[TARGET_ID] = np.asarray(ids, object)
    if CALLS in adata.obsm:
        guides.layers[CALLS] = sparse.csr_matrix(adata.obsm.pop(CALLS))
    return guides


def _stored(adata: AnnData, kind: str) -> AnnData | None:
    counts = adata.obsm.get(f"{kind}_counts")
    names = adata.uns.get(f"{kind}_names", getattr(counts, "columns", None))
    if counts is None or names is None or len(names) != counts.shape[1]:
        return None
    del adata.obsm[f"{kind}_counts"]
    return _modality(sparse.csr_matrix(counts), adata, names)


def _modality(counts: sparse.csr_matrix, cells: AnnData, names: pd.Index | pd.Series) -> AnnData:
    part = AnnData(counts, cells.obs[[]], pd.DataFrame(index=pd.Index(list(map(str, names)))))
    part.var_names_make_unique()
    return part


def _columns(matrix: Matrix, chosen: np.ndarray) -> sparse.csr_matrix:
    return sparse.vstack([block[:, chosen] for _, block in row_blocks(matrix)], format="csr")
