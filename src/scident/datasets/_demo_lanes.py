"""The demo's screen, as Cell Ranger would leave it."""

from __future__ import annotations

import os
from pathlib import Path

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from ._cell_ranger import MATRIX, REFERENCE, random_barcodes, write_outs
from ._demo import demo_screen

LANES = ("lane1/outs", "lane2/outs")
LANE_FILES = tuple(f"{lane}/{name}" for lane in LANES for name in (MATRIX, REFERENCE))

# Invented genes. The two of one family set off the same programme, and QUIET1 changes only itself.
_FAMILIES = {"P1": "ALPHA", "P2": "BETA", "P3": "GAMMA", "P4": "DELTA"}
_QUIET = "QUIET1"
_FAILED_GUIDE = "ALPHA1_g3"
_N_CONTROL_GUIDES = 8
_REMAINING_RNA = 0.3
_ANTIBODIES = ("CD3", "CD4", "CD19", "CD45", "CD71", "CD86")


def write_demo_lanes(folder: str | os.PathLike[str], *, n_cells: int = 5000, seed: int = 0) -> AnnData:
    """Write two lanes of a CRISPRi screen, and return their cells with each one's true guide and target.

    Nine targets have three guides each, which knock down the target's own gene. ``ALPHA1_g3`` does nothing.
    The ``BETA`` targets also lower the protein CD71. Every cell has ambient guides, and a few have no guide
    of their own, or two.
    """
    rng = np.random.default_rng([seed, 1])
    adata = demo_screen(n_cells=n_cells, seed=seed)
    given = adata.obs["perturbation"].astype(str)
    target = (given.str[:2].map(_FAMILIES) + given.str[-1]).fillna("control").to_numpy(object)
    is_spare = target == "control"
    target[is_spare & (rng.random(n_cells) < 0.15)] = _QUIET
    targets = sorted(set(target) - {"control"})
    library = pd.Series(
        {f"{name}_g{number}": name for name in targets for number in (1, 2, 3)}
        | {f"NT_g{number + 1}": "control" for number in range(_N_CONTROL_GUIDES)}
    )
    working = library.drop(_FAILED_GUIDE)
    guide = np.array([rng.choice(working.index[working == name]) for name in target], object)
    guide[(target == "control") & (rng.random(n_cells) < 0.1)] = _FAILED_GUIDE

    counts = adata.X.toarray().astype(int)
    unmoved = np.flatnonzero(~adata.varm["true_log2_fold_change"].any(axis=1))
    # Weakly expressed, as regulators are, so that a knock-down is no programme by itself.
    own_genes = unmoved[np.argsort(np.abs(counts[:, unmoved].mean(axis=0) - 0.6))[: len(targets)]]
    symbols = adata.var_names.to_numpy(object, copy=True)
    symbols[own_genes] = targets
    for name, gene in zip(targets, own_genes, strict=True):
        counts[target == name, gene] = rng.binomial(counts[target == name, gene], _REMAINING_RNA)

    levels = rng.uniform(20, 120, len(_ANTIBODIES)) * rng.lognormal(0, 0.25, (n_cells, 1))
    levels[np.isin(target, ["BETA1", "BETA2"]), _ANTIBODIES.index("CD71")] /= 2
    cells = AnnData(
        sparse.csr_matrix(counts),
        pd.DataFrame({"guide": guide, "perturbation": library[guide].to_numpy()}, adata.obs_names),
        pd.DataFrame({"gene_ids": [f"SIM{number:05d}" for number in range(adata.n_vars)]}, symbols),
        obsm={
            "guide_counts": _guide_umis(library.index.get_indexer(guide), len(library), rng),
            "protein_counts": sparse.csr_matrix(rng.poisson(rng.gamma(8, levels / 8))),
        },
        uns={
            "guide_names": list(library.index),
            "guide_targets": list(library),
            "protein_names": _ANTIBODIES,
        },
    )
    for lane, rows in zip(LANES, np.array_split(np.arange(n_cells), len(LANES)), strict=True):
        part = cells[rows].copy()
        part.obs_names = random_barcodes(len(rows), rng)
        write_outs(part, Path(folder) / lane)
    return cells


def _guide_umis(carried: np.ndarray, n_guides: int, rng: np.random.Generator) -> sparse.csr_matrix:
    n_cells = len(carried)
    has = np.zeros((n_cells, n_guides))
    has[np.arange(n_cells), carried] = rng.random(n_cells) > 0.03
    doublets = np.flatnonzero(rng.random(n_cells) < 0.04)
    has[doublets, rng.integers(n_guides, size=len(doublets))] = 1
    ambient = rng.lognormal(np.log(0.25), 0.6, n_guides)
    rate = (ambient + has * rng.lognormal(np.log(150), 0.6, has.shape)) * rng.lognormal(0, 0.4, (n_cells, 1))
    return sparse.csr_matrix(rng.poisson(rate))
