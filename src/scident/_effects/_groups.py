"""The sets of cells that are tested, with all that the layout says about each."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy import sparse

from scident._screen import Layout, Matching

from ._samples import Replication

NO_GENES = np.zeros(0, int)


class Group(NamedTuple):
    """Some cells, such as a target's or a guide's.

    Attributes
    ----------
    imbalance, size
        How far its covariates exceed the reference's, and the number of cells whose mean would be as precise.
    strata
        The weight of each stratum in its change.
    guide_load
        The weight, in its change, of the variance between guides: the sum of their squared weights.
    replication
        Its replicates, or ``None`` if they do not compare it with the reference.
    target
        The position of its target, or -1 for controls.
    inflation, others
        In a regression on all groups that share its cells, its own change has the first coefficient, and
        the others' cells come with theirs.
    own_genes, neighbours, lost
        Positions among the tested genes: of those that it targets, of those near them, and of those on a
        part of the cut chromosome that its cells lost. A change in these is no response.
    fold
        For a control guide, the fold that is left out of the variance between guides.
    offset, offset_variance
        For a test of gene sets: what its genes say to take out of each change, and the variance of that.
    """

    cells: np.ndarray
    imbalance: np.ndarray
    size: float
    strata: np.ndarray
    guide_load: float
    replication: Replication | None
    target: int
    inflation: float = 1
    others: tuple[tuple[float, np.ndarray], ...] = ()
    own_genes: np.ndarray = NO_GENES
    neighbours: np.ndarray = NO_GENES
    lost: np.ndarray = NO_GENES
    fold: int | None = None
    offset: np.ndarray | float = 0
    offset_variance: np.ndarray | float = 0

    @property
    def local_genes(self) -> np.ndarray:
        """The genes that it changes by where they lie."""
        return np.unique(np.r_[self.own_genes, self.neighbours, self.lost])


def groups_of(
    layout: Layout,
    member: sparse.csr_matrix,
    rows: np.ndarray | None = None,
    unmixing: sparse.csr_matrix | None = None,
    **genes: sparse.csr_matrix,
) -> list[Group]:
    """Describe these ``rows`` of ``member``, which is groups by cells.

    All matrices have its rows. ``genes`` are named for the fields that they fill.
    """
    rows = np.arange(member.shape[0]) if rows is None else rows
    member = member.sorted_indices()
    cells = np.split(member.indices, member.indptr[1:-1])
    matching = Matching.of(member[rows], layout.terms())
    loads = matching.concentration(layout.guide_assignment)
    sizes = matching.unadjusted().size
    strata = (matching.taken * matching.reference.by_stratum.getnnz(axis=1)).astype(np.float32)
    samples = None if layout.replicates is None else layout.replicates.samples(member[rows], layout.reference)
    groups = []
    for k, row in enumerate(rows):
        replication = Replication(*(x[k] for x in samples)) if samples and samples.df[k] else None
        terms = matching.imbalance[k], sizes[k], strata[k], loads[k]
        group = Group(cells[row], *terms, replication, layout.target[cells[row][0]])
        if unmixing is not None and (linked := unmixing[row]).nnz > 1:
            others = [(x, cells[j]) for j, x in zip(linked.indices, linked.data, strict=True) if j != row]
            group = group._replace(inflation=unmixing[row, row], others=tuple(others))
        own = {name: x.indices[x.indptr[row] : x.indptr[row + 1]] for name, x in genes.items()}
        groups.append(group._replace(**own))
    return groups
