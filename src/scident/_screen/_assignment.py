"""Which cells carry which targets and guides, with one label a cell or with several guides in each."""

from __future__ import annotations

from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse, special
from scipy.sparse.linalg import splu

from scident._keys import MIN_TARGET_CELLS

from ._design import Design
from ._indicators import dense, membership, one_hot
from ._matching import Matching, Reference
from ._vocabulary import Vocabulary

# The multiplicity of infection is high if this share of the perturbed cells has a chance mix of targets.
_MIXED_SHARE = 0.1
# A pair is there by chance if it has under this share of the cells of a typical single target.
_RARE_PAIR = 0.1
# Two targets are fitted jointly if their cells overlap beyond chance, in standard errors and in correlation.
_OVERLAP_SCORE = 4
_OVERLAP_CORRELATION = 0.02
_RIDGE = 1e-6
_NEGLIGIBLE = 1e-3
_GROUPS_AT_ONCE = 500


class Assignment(NamedTuple):
    """Cells by targets, and cells by guides. ``guides`` has ``perturbation``, ``guide`` and ``n_cells``."""

    targets: pd.Index
    of_targets: sparse.csr_matrix
    guides: pd.DataFrame
    of_guides: sparse.csr_matrix


def choose_moi(labels: pd.Categorical, design: Design) -> Literal["low", "high"]:
    """Tell chance mixes of targets, which are rare or long, from the planned pairs of a library."""
    counts = labels.value_counts()
    n_targets = np.array([len(design.parts(label)) for label in counts.index])
    single = counts[n_targets == 1].median() if (n_targets == 1).any() else 0
    mixed = (n_targets > 2) | ((n_targets == 2) & (counts < max(MIN_TARGET_CELLS, _RARE_PAIR * single)))
    # A drug study may hold a few planned triples.
    is_high = counts[mixed].sum() > _MIXED_SHARE * counts[n_targets > 0].sum() and mixed.sum() >= 10
    return "high" if is_high else "low"


def by_label(labels: pd.Categorical, guides: pd.Categorical, controls: list[str]) -> Assignment:
    """Make each label a target. Cells with no guide count as one guide, which has their label's name."""
    targets = labels.categories.difference(controls).rename("perturbation")
    names = pd.Series(labels, dtype=object)
    table = pd.DataFrame({"perturbation": names, "guide": pd.Series(guides, dtype=object)})
    table["guide"] = table["guide"].where(table["guide"].notna(), names)
    groups = table.groupby(["perturbation", "guide"])
    found, of_calls = _single_guides(groups.size())
    of_guides = one_hot(groups.ngroup().to_numpy(), groups.ngroups) @ of_calls
    return Assignment(
        targets,
        membership(labels.set_categories(targets).codes, len(targets)).T.tocsr(),
        found.assign(n_cells=of_guides.getnnz(axis=0).astype(int)),
        of_guides.sorted_indices(),
    )


def _single_guides(n_cells: pd.Series) -> tuple[pd.DataFrame, sparse.csr_matrix]:
    """Return the guides, and the calls by those, given the cells of each label and call.

    A call such as ``g1|g2`` is two guides that met by chance, if each has more cells alone. Otherwise it is
    one vector.
    """
    counts = n_cells.to_dict()
    calls = []
    for (label, call), n in counts.items():
        pieces = [(label, guide) for guide in call.split("|")]
        calls.append(pieces if all(counts.get(piece, 0) > n for piece in pieces) else [(label, call)])
    guides = pd.MultiIndex.from_tuples(sorted(set().union(*calls)), names=n_cells.index.names)
    columns = guides.get_indexer([guide for call in calls for guide in call])
    matrix = sparse.csr_matrix((np.ones(len(columns)), columns, np.cumsum([0, *map(len, calls)])))
    return guides.to_frame(index=False), matrix


def by_part(labels: pd.Categorical, guides: pd.Categorical, design: Design) -> Assignment:
    """Split labels such as ``A+B+C`` into targets.

    A guide belongs to the target that all of its cells carry, and is a control guide if there is none.
    """
    targets, of_targets = _split(labels, [design.parts(label) for label in labels.categories])
    barred = any("|" in name for name in guides.categories)
    vocabulary = Vocabulary([], "|") if barred else design.vocabulary
    pieces = [set(vocabulary.pieces(name)) - {""} for name in guides.categories]
    # A control's label that never stands beside another marks cells with no target, and is no guide.
    lone = set(design.control).difference(*(names for names in pieces if len(names) > 1))
    names, of_guides = _split(guides, [names - lone for names in pieces])
    n_cells = of_guides.getnnz(axis=0).astype(int)
    shared = (of_guides.T @ of_targets).tocoo()
    # Of several such targets, the one with the fewest cells is written last.
    whole = np.flatnonzero(shared.data == n_cells[shared.row])
    whole = whole[np.argsort(-of_targets.getnnz(axis=0)[shared.col[whole]], kind="stable")]
    owner = np.full(len(names), design.control[0], object)
    owner[shared.row[whole]] = targets[shared.col[whole]]
    table = pd.DataFrame({"perturbation": owner, "guide": names, "n_cells": n_cells})
    return Assignment(targets.rename("perturbation"), of_targets, table, of_guides)


def _split(labels: pd.Categorical, parts: list) -> tuple[pd.Index, sparse.csr_matrix]:
    """Return the names among the categories' parts, and cells by those names."""
    names = pd.Index(sorted(set().union(*parts)), dtype=object)
    columns = names.get_indexer([name for some in parts for name in some])
    offsets = np.cumsum([0, *map(len, parts), 0])  # the last row is for cells with no label
    table = sparse.csr_matrix((np.ones(len(columns)), columns, offsets), (len(parts) + 1, len(names)))
    return names, table[labels.codes.astype(int)].sorted_indices()


def usual_overlap(reference: Reference, assignment: sparse.csr_matrix) -> float:
    """Return how many cells two targets share on average, over what chance gives."""
    in_strata = dense(reference.by_stratum @ assignment)
    stratum_size = np.maximum(reference.by_stratum @ np.ones(assignment.shape[0]), 1)
    by_chance = (np.square(in_strata.sum(axis=1)) - np.square(in_strata).sum(axis=1)) @ (1 / stratum_size)
    n_targets = assignment.getnnz(axis=1)
    return reference.weight @ (n_targets * (n_targets - 1)) / max(by_chance, 1e-30)


def unmixing(
    matching: Matching,
    assignment: sparse.csr_matrix,
    usual: float,
    related: sparse.csr_matrix | None = None,
) -> sparse.csr_matrix:
    r"""Return the matrix that turns the targets' separate shifts into those of a joint regression.

    Let :math:`\Lambda_{tu}` be the excess of target :math:`u` among the cells of :math:`t`. The shift of
    :math:`t` holds that much of the effect of :math:`u`, so the joint effects are :math:`\Lambda^{-1}` times
    the shifts. The diagonal of that inverse is the variance inflation factor. The pairs that ``related``
    marks are fitted jointly however little they overlap. Others must differ both from chance and from the
    ``usual`` overlap, which adjusting for the number of guides has taken out already.
    """
    n_targets = assignment.shape[1]
    shared = sparse.csr_matrix(matching.own @ assignment)
    in_strata = dense(matching.reference.by_stratum @ assignment)
    n_shared = sparse.csr_matrix(assignment.T @ matching.reference.weighted(assignment.T).T)
    stratum_size = matching.reference.by_stratum @ np.ones(assignment.shape[0])
    lacking = np.maximum(1 - in_strata.sum(axis=0) / stratum_size.sum(), 0)
    blocks = np.array_split(np.arange(n_targets), -(-n_targets // _GROUPS_AT_ONCE))
    rows = []
    for some in blocks:
        excess = shared[some].toarray() - matching.taken[some] @ in_strata
        reverse = shared[:, some].toarray() - matching.taken @ in_strata[:, some]
        # Rare targets share a few cells by chance, where a normal approximation fails and the deviance holds.
        by_chance = (in_strata[:, some].T / np.maximum(stratum_size, 1)) @ in_strata
        deviance = 2 * np.min(
            [special.kl_div(n_shared[some].toarray(), x * by_chance) for x in {1, usual}], axis=0
        )
        linked = deviance > _OVERLAP_SCORE**2 * np.outer(lacking[some], lacking)
        linked &= excess * reverse.T > _OVERLAP_CORRELATION**2
        if related is not None:
            linked[related[some].nonzero()] = True
        linked[np.arange(len(some)), some] = False
        rows.append(sparse.csr_matrix(excess * linked))
    mixing = sparse.vstack(rows, "csr")
    factors = splu(sparse.csc_matrix(mixing + sparse.diags(1 + _RIDGE * (mixing.getnnz(axis=1) > 0))))
    inverses = (factors.solve(np.eye(n_targets, len(some), -some[0])) for some in blocks)
    return sparse.hstack([sparse.csc_matrix(x * (np.abs(x) > _NEGLIGIBLE)) for x in inverses], "csr")
