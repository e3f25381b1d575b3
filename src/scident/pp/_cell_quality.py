"""Poor cells, by depth, detected genes and mitochondrial share."""

from __future__ import annotations

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse, stats

from scident._arguments import listing
from scident._rows import Matrix, row_blocks

from ._guide_library import gene_spellings, measured_genes

LOW_DEPTH = "low depth"
FEW_GENES = "few genes"
HIGH_MITOCHONDRIAL = "high mitochondrial share"
CAUSES = (LOW_DEPTH, FEW_GENES, HIGH_MITOCHONDRIAL)

# A poor cell is this many robust standard deviations from its lane's median, and differs by this factor.
_DEVIATIONS = 3
_FOLD = {LOW_DEPTH: 5, FEW_GENES: 4, HIGH_MITOCHONDRIAL: 2}
_HEALTHY_MITOCHONDRIAL = 0.1
# With fewer genes, the data are a panel, whose counts say more about the cell's state than its quality.
_PANEL_GENES = 2000
_PANEL_FOLD = 20
# More than this share of a lane is a population, and not a set of outliers.
_POPULATION = 0.1
_FAMILY_ERROR = 0.01


def measure_cells(adata: AnnData, counts: Matrix | None) -> pd.DataFrame | None:
    """Return each cell's ``depth``, ``n_genes`` and ``mitochondrial`` UMIs, or ``None`` without counts."""
    is_gene = measured_genes(adata)
    if counts is None or not is_gene.any():
        return None
    is_mitochondrial = np.any([names.str.upper().str.startswith("MT-") for names in gene_spellings(adata)], 0)
    columns = np.column_stack([is_gene, is_gene & is_mitochondrial]).astype(np.float32)
    measures = np.zeros((adata.n_obs, 3))
    for start, block in row_blocks(counts):
        if not (np.isfinite(block.data) & (block.data >= 0)).all():
            return None
        rows = slice(start, start + block.shape[0])
        measures[rows, :2] = block @ columns
        detected = sparse.csr_matrix((block.data > 0, block.indices, block.indptr), block.shape)
        measures[rows, 2] = detected @ columns[:, 0]
    return pd.DataFrame(measures, columns=["depth", "mitochondrial", "n_genes"])


def poor_cells(
    adata: AnnData,
    measures: pd.DataFrame,
    lanes: pd.Categorical,
    of_targets: sparse.csr_matrix,
    targets: pd.Index,
    notes: list[str],
) -> dict[str, np.ndarray]:
    """Mark the poor cells for each cause. A population and a target's own phenotype are spared."""
    log_depth = np.log1p(measures["depth"])
    n_genes = int(measured_genes(adata).sum())
    if n_genes < _PANEL_GENES:
        notes.append(
            f"The {n_genes:,} genes are a panel, so cells were judged by a lenient bound on depth only."
        )
        outliers = {LOW_DEPTH: _far_above(-log_depth, lanes, _PANEL_FOLD)}
    else:
        log_share = np.log1p(measures["mitochondrial"]) - log_depth
        outliers = {
            LOW_DEPTH: _far_above(-log_depth, lanes, _FOLD[LOW_DEPTH]),
            FEW_GENES: _far_above(-np.log1p(measures["n_genes"]), lanes, _FOLD[FEW_GENES]),
            HIGH_MITOCHONDRIAL: _far_above(log_share, lanes, _FOLD[HIGH_MITOCHONDRIAL])
            & (measures["mitochondrial"] > _HEALTHY_MITOCHONDRIAL * measures["depth"]).to_numpy(),
        }
    poor = {}
    for cause, outlying in outliers.items():
        share = np.bincount(lanes.codes, outlying) / np.bincount(lanes.codes)
        crowded = share > _POPULATION
        if crowded.any():
            notes.append(
                f"Cells with {cause} were kept in the lanes {listing(lanes.categories[crowded], 3)}, where "
                f"they are over {_POPULATION:.0%} of all and may be a cell type."
            )
        flagged = outlying & ~crowded[lanes.codes]
        affected = _enriched(of_targets, flagged, np.where(crowded, 0, share)[lanes.codes])
        if affected.any():
            notes.append(
                f"Cells with {cause} were kept for {listing(targets[affected], 5)}, where they are so common "
                "that this may be the phenotype."
            )
        poor[cause] = flagged & (of_targets @ affected.astype(np.float32) == 0)
    poor[LOW_DEPTH] |= (measures["depth"] == 0).to_numpy() & (n_genes >= _PANEL_GENES)
    return poor


def _far_above(log_values: pd.Series, lanes: pd.Categorical, fold: float) -> np.ndarray:
    deviation = log_values - log_values.groupby(lanes.codes).transform("median")
    spread = deviation.abs().groupby(lanes.codes).transform("median") / stats.norm.ppf(0.75)
    return (deviation > np.maximum(_DEVIATIONS * spread, np.log(fold))).to_numpy()


def _enriched(of_targets: sparse.csr_matrix, flagged: np.ndarray, chance: np.ndarray) -> np.ndarray:
    """Mark the targets with over twice the flagged cells that their lanes predict, beyond doubt."""
    observed = of_targets.T @ flagged.astype(np.float32)
    expected = of_targets.T @ chance.astype(np.float32)
    return stats.poisson.sf(observed - 1, 2 * expected) < _FAMILY_ERROR / max(of_targets.shape[1], 1)
