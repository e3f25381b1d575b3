"""Whether a finding holds without any one guide, which may have hit something else."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from scipy import sparse

from scident._keys import OK
from scident._stats._fdr import simes

from ._groups import groups_of

if TYPE_CHECKING:
    from ._engine import Engine

# A target whose own p-value is above this has nothing that could hold.
_LEVEL = 0.05
# Two guides must agree in the target's leading genes, and not merely both do something.
_LEADING_GENES = 10


class TwoGuides(NamedTuple):
    """P-values for at most one guide having an effect: a partial conjunction (Benjamini and Heller 2008).

    Attributes
    ----------
    pvalue
        For each target; NaN unless two of its guides can be tested apart.
    genes
        By the position of each target that showed anything: the same for each gene. For the others it is 1.
    """

    pvalue: np.ndarray
    genes: dict[int, np.ndarray]


def two_guides(engine: Engine) -> TwoGuides | None:
    """Test each target again without each of its guides, and keep the largest p-value."""
    screen = engine.settled
    target = screen.targets.get_indexer(screen.guides["perturbation"])
    guides = np.flatnonzero(np.r_[engine.tested, False][target])
    target = target[guides]
    if engine.design.guide_key is None or not len(guides):
        return None
    whole = screen.assignment.T.tocsr()[target]
    member = sparse.csr_matrix(whole - whole.multiply(screen.guide_assignment.T.tocsr()[guides]))
    lacking = target[screen.compare(member)["status"] != OK]
    pvalue = np.full(len(screen.targets), np.nan)
    pvalue[np.setdiff1d(target, lacking)] = 1
    if np.isnan(pvalue).all():
        return None

    wanted = np.flatnonzero(((pvalue == 1) & (engine.hits["pvalue"].to_numpy() <= _LEVEL))[target])
    row = np.cumsum(engine.tested) - 1
    groups = [
        group._replace(inflation=engine.targets[row[k]].inflation, others=engine.targets[row[k]].others)
        for group, k in zip(groups_of(screen, member, wanted), target[wanted], strict=True)
    ]
    found = engine.test.with_priors(groups).summaries(
        groups, lambda _, x: (x.tests.score, x.tests.pvalue, x.tests.any_change)
    )
    pvalue[target[wanted]] = 0
    genes: dict[int, np.ndarray] = {}
    for k, (score, of_genes, of_target) in zip(target[wanted], found, strict=True):
        agreeing = np.where(score * engine.genes.score[row[k]] > 0, of_genes, 1)
        genes[k] = np.maximum(genes.get(k, engine.genes.pvalue[row[k]]), agreeing)
        pvalue[k] = max(pvalue[k], of_target, engine.genes.any_change[row[k]])
    for k, of_genes in genes.items():
        n_leading = max(_LEADING_GENES, (engine.genes.pvalue[row[k]] * len(of_genes) <= _LEVEL).sum())
        pvalue[k] = max(pvalue[k], simes(of_genes[np.argsort(engine.genes.pvalue[row[k]])[:n_leading]]))
    return TwoGuides(pvalue, genes)
