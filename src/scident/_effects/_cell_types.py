"""Cell types, where the design names none: clusters of control cells that a dip in density separates."""

from __future__ import annotations

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.metrics import homogeneity_score

from scident._screen import Clusters, Screen, combinations, dense, membership, one_hot

_SAMPLE_CELLS = 4000
_MARKERS = 3
# Clusters are donors or conditions, and no cell types, if the design holds this share of their information.
_DESIGNED = 0.5


def one_type(screen: Screen) -> pd.Categorical:
    """Return the cells as of a single type."""
    return pd.Categorical.from_codes(0 * screen.stratum, ["all cells"])


def find_cell_types(screen: Screen) -> pd.Categorical:
    """Return each cell's type. There is one category if the controls form no groups."""
    everyone = one_type(screen)
    # At high MOI the reference holds perturbed cells, whose responses would pass for types.
    reference = screen.reference & screen.control & (screen.size > 0)
    sampled = reference & (np.cumsum(reference) <= _SAMPLE_CELLS)
    if screen.design.continuous or not Clusters.can_fit(sampled.sum(), len(screen.common)):
        return everyone
    sample = screen.expression(screen.common).take(sampled)
    batches = one_hot(screen.batch, screen.batch.max() + 1)
    clusters = Clusters(sample, batches[sampled])
    designed = combinations(len(screen.rows), screen.stratum, screen.replicate)
    if _information(clusters.cell_type[clusters.sampled], designed[sampled]) > _DESIGNED:
        batches = one_hot(designed, designed.max() + 1)
        clusters = Clusters(sample, batches[sampled])
    if not clusters.cell_type.any():
        return everyone
    variable = screen.expression(screen.common[clusters.columns])
    scores = variable.map(lambda rows, x: clusters.project(x, batches[rows]), task="Finding cell types")
    carried = screen.assignment.T
    unlike = carried @ clusters.is_far(scores, reference) > carried.getnnz(axis=1) / 2
    codes = clusters.follow(scores, np.where(np.r_[unlike, False][screen.target], screen.target, -1))
    names = _names(sample, codes[sampled], clusters.cell_type.max() + 1, screen.genes[screen.common])
    return pd.Categorical.from_codes(codes, names)


def _information(cell_type: np.ndarray, codes: np.ndarray) -> float:
    """Return the share of the types' entropy that some codes explain."""
    return homogeneity_score(cell_type, codes) if np.ptp(cell_type) else 0.0


def _names(sample: sparse.csr_matrix, cell_type: np.ndarray, n_cell_types: int, genes: pd.Index) -> list[str]:
    """Name each type for the genes in which it most exceeds every other."""
    member = membership(cell_type, n_cell_types)
    means = dense(member @ sample) / np.maximum(member.getnnz(axis=1), 1)[:, None]
    names = []
    for k in range(n_cell_types):
        lead = means[k] - np.delete(means, k, axis=0).max(axis=0)
        names.append(f"type {k + 1} ({', '.join(genes[np.argsort(-lead, kind='stable')[:_MARKERS]])})")
    return names
