"""Size factors: how deeply each cell was sequenced, measured so that a strong response does not move it."""

from __future__ import annotations

import numpy as np

# No gene counts for more than the one at this rank: 2% of the genes, or up to ten in a panel.
_CAPPED_SHARE = 0.02
_CAPPED_IN_PANEL = 10
# A gene whose share differs by this much in natural logs, between perturbed cells and controls, counts half.
_RESPONSE = 0.4
_MIN_EXPECTED = 10


def gene_weights(totals: np.ndarray, *, are_proteins: bool) -> np.ndarray:
    """Return each gene's weight in a cell's size, from its total count. The most abundant genes are capped.

    A few antibodies take most of a panel's counts, so proteins are capped at their median.
    """
    n_detected = np.count_nonzero(totals)
    if not n_detected:
        raise ValueError("Every cell has a count of zero for every gene. Load the raw counts.")
    rank = int(max(_CAPPED_SHARE * n_detected, min(_CAPPED_IN_PANEL, n_detected / 4)))
    cap = np.sort(totals)[::-1][n_detected // 2 if are_proteins else rank]
    return cap / np.maximum(totals, cap)


def response_free_weights(control: np.ndarray, perturbed: np.ndarray, *, are_proteins: bool) -> np.ndarray:
    """Return the same with the genes that respond strongly faded out, given both sides' total counts.

    A model takes these. Its sizes are then free of the response and need no label, so they serve new cells.
    """
    totals = control + perturbed
    weights = gene_weights(totals, are_proteins=are_proteins)
    measured = np.minimum(control.sum(), perturbed.sum()) * totals / totals.sum() >= _MIN_EXPECTED
    if measured.sum() < 3:
        return weights
    change = np.log((perturbed[measured] + 0.5) / (control[measured] + 0.5))
    weights[measured] /= 1 + ((change - np.median(change)) / _RESPONSE) ** 4
    return weights
