"""What each replicate adds to a contrast, and how much the replicates differ in it.

A contrast's error is a sum over replicates. Each one's part is added up over the terms before it is squared,
as in a cluster-robust variance. So what a donor does alike in two cell types, or on two days, cancels.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from scident._screen import membership
from scident._stats._moderation import ERRATIC_SHARE, VARIANCES, likelihoods, posterior, refitted, typical
from scident._stats._units import Estimate, Replicated, with_replicates

from ._groups import Group
from ._procedure import Procedure
from ._samples import compared

_TINY = 1e-30
# The terms' priors count as this many genes in a contrast's.
_PRIOR_GENES = 20


class Influence(NamedTuple):
    """One term's samples.

    Attributes
    ----------
    replicate, is_own
        Each sample's replicate, by name, and whether it is the target's.
    reference
        What tells whether two terms have the same reference cells.
    df, weight, residual, noise
        The samples' :class:`Errors`.
    prior, abundance
        Of the variance between replicates, as ``VARIANCES`` by features, and the features' mean counts.
    """

    replicate: pd.Index
    is_own: np.ndarray
    reference: int
    paired: bool
    are_sets: bool
    df: np.ndarray
    weight: np.ndarray
    residual: np.ndarray
    noise: np.ndarray
    prior: np.ndarray
    abundance: np.ndarray

    def features(self, which: np.ndarray) -> Influence:
        """Select features."""
        by_feature = "weight", "residual", "noise", "prior", "abundance"
        return self._replace(**{name: getattr(self, name)[..., which] for name in by_feature})


def influence(test: Procedure, group: Group, shift: float) -> Influence | None:
    """Fit a group's samples as its test did. Return ``None`` if that did not use any."""
    if group.replication is None or (prior := test.priors.get(group.replication.paired)) is None:
        return None
    samples, regression, replicate = compared(
        test.cells.sides(group.cells), group.replication, test.crowding.change + group.offset + shift
    )
    alpha = typical(posterior(samples.likelihood(regression), prior))
    paired = group.replication.paired
    names = test.cells.screen.replicate_names[replicate]
    facts = names, regression.columns[:, -1] > 0, id(test.cells), paired, test.cells.are_sets
    return Influence(*facts, *samples.errors(regression, alpha, paired), prior.T, test.cells.model.mean)


def between_replicates(estimate: Estimate, terms: Sequence[Influence], weights: np.ndarray) -> Estimate:
    """Allow for the replicates in a contrast whose ``weights`` are terms by features."""
    names = pd.Index(np.concatenate([term.replicate for term in terms])).unique()
    error, noise, load, apart, df = np.zeros((5, len(names), weights.shape[1]))
    references: dict[int, np.ndarray] = {}
    for term, weight in zip(terms, weights, strict=True):
        member = membership(names.get_indexer(term.replicate), len(names)).toarray()
        own = member * term.is_own
        weight = weight * term.weight
        error += member @ (weight * term.residual)
        noise += own @ (weight**2 * term.noise)
        load += own @ weight**2
        apart += member @ weight**2
        df += (member * term.df) @ weight**2
        shared = references.setdefault(term.reference, np.zeros((2, *error.shape)))
        shared[0] += (member - own) @ weight
        shared[1] = np.maximum(shared[1], (member - own) @ term.noise)
    n_responding = load.any(axis=1).sum()
    for weight, of_cells in references.values():
        noise += weight**2 * of_cells
        load += weight**2
    # Controls that cancel out of the contrast say nothing of its variance.
    df *= np.minimum(len(terms) * load / (apart + _TINY), 1) / (apart + _TINY)
    variances = (noise + alpha * load + _TINY for alpha in VARIANCES)
    likelihood = likelihoods(
        np.transpose([-(df * (np.log(x) + error**2 / x)).sum(axis=0) / 2 for x in variances])
    )
    prior = np.mean([term.prior.T for term in terms], axis=0)
    flat = ERRATIC_SHARE * (not all(x.paired for x in terms)) + 1 / (len(prior) + 1)
    prior = refitted(likelihood, prior, terms[0].abundance, _PRIOR_GENES, flat)
    fit = Replicated(estimate.change, noise.sum(axis=0), load.sum(axis=0), likelihood, error, n_responding)
    return with_replicates(estimate, fit, prior, terms[0].are_sets)
