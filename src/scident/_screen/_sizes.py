"""Size factors: how deeply each cell was sequenced, measured so that a strong response does not move it."""

from __future__ import annotations

import numpy as np

# No gene counts for more than the one at this rank: 2% of the genes, or up to ten in a panel.
_CAPPED_SHARE = 0.02
_CAPPED_IN_PANEL = 10
# A gene whose share differs by this much in natural logs, between perturbed cells and controls, counts half.
_RESPONSE = 0.4

# A sample's median is over the genes of which it is expected to have this many counts.
_MIN_EXPECTED = 10
# The standard deviation, between cells, of what many genes share, such as the cell's kind.
_SHARED_SPREAD = 0.25
_SIGNIFICANT = 2.5
# A gene has clearly changed at this many standard errors, at a dispersion that is typical of single cells.
_CHANGED = 3.5
_DISPERSION = 1.0
_NORMAL_QUARTILE = 0.6744897501960817


def gene_weights(control: np.ndarray, perturbed: np.ndarray, *, are_proteins: bool) -> np.ndarray:
    """Return each gene's weight in a cell's size, from its total counts in controls and in perturbed cells.

    The most abundant genes are capped, and those that respond strongly are faded out. The size is linear in
    the counts and needs no label, so it also serves new cells. A few antibodies take most of a panel's
    counts, so proteins are capped at their median.
    """
    totals = control + perturbed
    n_detected = np.count_nonzero(totals)
    if not n_detected:
        raise ValueError("Every cell has a count of zero for every gene. Load the raw counts.")
    rank = int(max(_CAPPED_SHARE * n_detected, min(_CAPPED_IN_PANEL, n_detected / 4)))
    cap = np.sort(totals)[::-1][n_detected // 2 if are_proteins else rank]
    weights = cap / np.maximum(totals, cap)
    measured = np.minimum(control.sum(), perturbed.sum()) * totals / totals.sum() >= _MIN_EXPECTED
    if measured.sum() < 3:
        return weights
    change = np.log((perturbed[measured] + 0.5) / (control[measured] + 0.5))
    weights[measured] /= 1 + ((change - np.median(change)) / _RESPONSE) ** 4
    return weights


def sample_factor(observed: np.ndarray, expected: np.ndarray, n_cells: float, weights: np.ndarray) -> float:
    """Return what a sample's size factors must be multiplied by, for its unchanged genes to read as such.

    First the genes that clearly changed are taken out of the sizes. What bias is left shows in the median of
    the sample's ratios to its reference (Anders and Huber 2010). That median is noisy, and its noise would
    move all genes at once, so it is used only as far as it stands out from its standard error.

    >>> observed = np.r_[np.full(90, 120.0), np.full(10, 5.0)]
    >>> round(sample_factor(observed, np.full(100, 100.0), 1e4, np.ones(100)), 2)
    1.2
    """
    measured = expected >= _MIN_EXPECTED
    if measured.sum() < 3:
        return 1.0
    ratios = np.log((observed + 0.5) / (expected + 0.5))
    noise = np.sqrt(1 / (expected + 0.5) + _DISPERSION / n_cells)
    median = np.median(ratios[measured])
    unchanged = np.abs(ratios - median) < _CHANGED * noise
    total = np.log(((weights * unchanged) @ observed + 0.5) / ((weights * unchanged) @ expected + 0.5))

    ratios = ratios[measured]
    deviations = np.abs(ratios - median)
    spread = np.median(deviations) / _NORMAL_QUARTILE
    typical = ratios[deviations <= _SIGNIFICANT * spread]
    rest = np.median(typical) - total
    variance = np.pi / 2 * spread**2 / len(typical) + _SHARED_SPREAD**2 / n_cells
    kept = 1 - (_SIGNIFICANT**2 * variance / max(rest**2, 1e-30)) ** 2
    return float(np.exp(total + rest * max(kept, 0)))
