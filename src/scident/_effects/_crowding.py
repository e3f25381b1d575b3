"""Which targets must not be among a cell's number of guides, because that would bias the others' tests."""

from __future__ import annotations

import numpy as np
from scipy import sparse

from scident._stats._fdr import qvalues, two_sided

_LEVEL = 0.05
# A bias of so many standard errors matters.
_BIAS = 0.25


def clear_scores(score: np.ndarray) -> sparse.csr_matrix:
    """Return one target's normal deviates as a row, with zeros for those that are not significant."""
    return sparse.csr_matrix(np.where(qvalues(two_sided(score)) <= _LEVEL, score, 0))


def crowding(plain: sparse.csr_matrix, adjusted: sparse.csr_matrix, n_cells: np.ndarray) -> np.ndarray:
    """Return each target's largest deviate in a feature that it would bias in the others, or 0.

    Among cells with as many guides, one guide is there in place of another. So adjusting for their number
    takes the mean of all targets' effects from each. Not adjusting adds the effect of taking up guides. A
    target's own effects are those that both sets of :func:`clear_scores`, as targets by features, agree on.
    """
    own = sparse.csr_matrix(plain.multiply(plain.multiply(adjusted) > 0))
    biased = np.abs(n_cells / n_cells.sum() @ own) > _BIAS
    return abs(own.multiply(biased)).max(axis=1).toarray()[:, 0]
