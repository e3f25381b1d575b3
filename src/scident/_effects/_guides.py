"""What each guide and each target did to its own gene and to the others, and whether siblings agree."""

from __future__ import annotations

from itertools import groupby

import numpy as np
import pandas as pd
from scipy import sparse, special

from scident._keys import MIN_TARGET_CELLS, OK
from scident._screen import Screen, combinations, membership
from scident._stats._distance import Spectrum, cross_products
from scident._stats._fdr import Z

from ._engine import Engine
from ._groups import Group, groups_of
from ._procedure import Outcome, Shift
from ._results import GeneTests

# Siblings set a direction to agree with if their squared shift is this many standard errors.
_CLEAR_SHIFT = 8
_OWN = ["own_gene", "own_log2_fold_change", "own_standard_error", "own_pvalue"]
_EVIDENCE = [*_OWN, "neighbour", "neighbour_log2_fold_change", "neighbour_pvalue", "pvalue"]
# A neighbour counts only if so few of the distant genes moved as far, for each neighbour that was looked at.
_STANDS_OUT = 0.05
_AGREEMENT = ["agreement", "agreement_error", "reverse", "reverse_error"]
# A guide is judged where it has no sibling beside it, if that is this share of its cells.
_MIN_ALONE = 0.25


def target_evidence(engine: Engine) -> pd.DataFrame:
    """Return, by target, its own gene's change and the ``pvalue`` for no other gene having changed."""
    table = engine.table[["n_cells", "status"]]
    if not engine.tested.any():
        return table.reindex(columns=[*table, *_EVIDENCE])
    rows = (tests.rows(row) for _, tests in engine.genes.in_runs() for row in range(len(tests.any_gene)))
    found = [*map(_local, engine.targets, rows)]
    # A loss shows in the tests, so its targets are tested again without its genes.
    lost = engine.losses.genes[engine.tested][:, engine.columns]
    again = np.flatnonzero(lost.getnnz(axis=1))
    groups = [engine.targets[row]._replace(lost=lost[row].indices) for row in again]
    for row, (values, _) in zip(again, engine.test.summaries(groups, _summary), strict=True):
        found[row] = values
    return table.join(_evidence(engine, found).set_axis(table.index[engine.tested]))


def guide_evidence(engine: Engine) -> pd.DataFrame:
    """Return the same for each targeting guide, by its row in the screen's table, and its ``agreement``."""
    screen = engine.screen
    guides = screen.guides[~screen.guides["is_control"]]
    carried = screen.guide_assignment.T.tocsr()[guides.index]
    target = screen.targets.get_indexer(guides["perturbation"])
    parts, part_target, part = _parts_by_guides(screen, carried, target)
    table = _part_evidence(engine, parts, part_target, np.unique(part))
    return table.loc[part].set_axis(guides.index).assign(n_cells=guides["n_cells"])


def evidence_without(engine: Engine, guides: pd.Index) -> pd.DataFrame:
    """Return :func:`target_evidence` for these guides' targets, from their other cells if there are any."""
    screen = engine.screen
    owner = membership(screen.targets.get_indexer(screen.guides["perturbation"][guides]), len(screen.targets))
    dropped = (owner @ screen.guide_assignment[:, guides].T).sign()
    parts = sparse.vstack([screen.assignment.T - dropped, dropped], "csr")
    filled = np.flatnonzero(parts.getnnz(axis=1))
    target = filled % len(screen.targets)
    wanted = np.flatnonzero(np.isin(filled, owner.nonzero()[0]))
    table = _part_evidence(engine, parts[filled], target, wanted)
    return table.drop(columns=_AGREEMENT).set_axis(screen.targets[target[wanted]])


def _parts_by_guides(
    screen: Screen, carried: sparse.csr_matrix, target: np.ndarray
) -> tuple[sparse.csr_matrix, np.ndarray, np.ndarray]:
    """Divide each target's cells by which of its guides they carry, given as guides by cells.

    Return parts by cells, each part's target, and the part by which each guide is judged. That is the cells
    with no sibling or, where those are few, as in a vector with two guides, its commonest set of siblings.
    A target's other cells are one more part.
    """
    of_target, cell = screen.assignment.T.tocsr().nonzero()
    guide, guide_cell = carried.nonzero()
    entries = pd.MultiIndex.from_arrays([of_target, cell])
    entry = entries.get_indexer(pd.MultiIndex.from_arrays([target[guide], guide_cell]))
    # A set of guides is known by the sum of their hashes.
    signature = np.zeros(len(cell), np.uint64)
    np.add.at(signature, entry, pd.util.hash_array(guide + 1))
    code = combinations(len(cell), of_target, pd.factorize(signature)[0])
    sets = pd.DataFrame({"guide": guide, "code": code[entry], "alone": np.bincount(entry)[entry] == 1})
    sets = sets.groupby(["guide", "code", "alone"]).size().reset_index(name="n_cells")
    enough = np.maximum(MIN_TARGET_CELLS, _MIN_ALONE * carried.getnnz(axis=1))[sets["guide"]]
    sets["alone"] &= sets["n_cells"] >= enough
    chosen = sets.sort_values(["guide", "alone", "n_cells"]).groupby("guide")["code"].last().to_numpy()

    part = combinations(len(cell), of_target, (code + 1) * np.isin(code, chosen))
    parts = sparse.csr_matrix((np.ones(len(cell)), (part, cell)), (part.max() + 1, len(screen.rows)))
    first_of_part = np.unique(part, return_index=True)[1]
    first_of_code = np.unique(code, return_index=True)[1]
    return parts, of_target[first_of_part], part[first_of_code[chosen]]


def _part_evidence(
    engine: Engine, parts: sparse.csr_matrix, target: np.ndarray, wanted: np.ndarray
) -> pd.DataFrame:
    """Test the ``wanted`` rows of ``parts``, which divides every target's cells, each free of the others."""
    screen = engine.settled
    unmixing = screen.unmixing_of(parts, target)
    table = screen.compare(parts, unmixing.diagonal())[["n_cells", "status"]]
    # A part is no more estimable than its target.
    table["status"] = table["status"].where(engine.tested[target], engine.table["status"].to_numpy()[target])
    table = table.loc[wanted]
    tested = wanted[table["status"] == OK]
    if not len(tested):
        return table.join(pd.DataFrame(columns=[*_EVIDENCE, *_AGREEMENT], dtype=float))
    lost = engine.losses.genes[target][:, engine.columns]
    groups = groups_of(screen, parts, tested, unmixing, lost=lost, **engine.aimed(target))
    outcomes = engine.test.with_priors(groups).summaries(groups, _summary)
    found, agreement = [], []
    for _, family in groupby(zip(target[tested], outcomes, strict=True), lambda pair: pair[0]):
        rows, shifts = zip(*(outcome for _, outcome in family), strict=True)
        found += rows
        agreement += _agreements(shifts, engine.test.space.spectrum)
    evidence = _evidence(engine, found).join(pd.DataFrame(agreement, columns=_AGREEMENT))
    return table.join(evidence.set_axis(tested))


def _summary(group: Group, outcome: Outcome) -> tuple[list[float], Shift]:
    return _local(group, outcome.tests), outcome.shift


def _local(group: Group, tests: GeneTests) -> list[float]:
    """Return the values of ``_EVIDENCE``, with genes as positions and changes in natural logs."""
    # A gene that neither side has is not measured. Of a combination's genes, the least changed counts.
    seen = [gene for gene in group.own_genes if tests.mean[gene] + tests.baseline[gene] > 0]
    if not seen:
        return [-1, np.nan, np.nan, np.nan, *_neighbour(group, tests, -1), float(tests.other_genes)]
    gene = max(seen, key=tests.pvalue.item)
    own = gene, tests.change[gene], np.sqrt(tests.variance[gene]), tests.pvalue[gene]
    return [*own, *_neighbour(group, tests, 1 if tests.score[gene] > Z else -1), float(tests.other_genes)]


def _neighbour(group: Group, tests: GeneTests, sign: int) -> list[float]:
    """Return the neighbour that moved most surely this way, its change, and a p-value for any doing so.

    A broad response moves neighbours as it moves other genes, which says nothing of the guide's reach.
    """
    if not len(near := np.setdiff1d(group.neighbours, group.lost)):
        return [-1, np.nan, np.nan]
    score = sign * tests.score.astype(float)
    gene = near[score[near].argmax()]
    n_far = len(score) - len(group.local_genes)
    n_further = (np.delete(score, group.local_genes) >= score[gene]).sum()
    stands_out = n_further * len(near) <= _STANDS_OUT * n_far
    return [gene, tests.change[gene], min(len(near) * special.ndtr(-score[gene]), 1) if stands_out else 1]


def _evidence(engine: Engine, rows: list[list[float]]) -> pd.DataFrame:
    table = pd.DataFrame(rows, columns=_EVIDENCE, dtype=float)
    names = np.append(engine.screen.genes[engine.columns].to_numpy(object), np.nan)
    table[["own_log2_fold_change", "own_standard_error", "neighbour_log2_fold_change"]] /= np.log(2)
    genes = {
        name: pd.Series(names[table[name].astype(int)], dtype=object) for name in ("own_gene", "neighbour")
    }
    return table.assign(**genes)


def _agreements(shifts: tuple[Shift, ...], cells: Spectrum) -> list[list[float]]:
    """Regress each guide's shift on its siblings' mean, and theirs on its own, each with a standard error."""
    if len(shifts) < 2:
        return [[np.nan] * len(_AGREEMENT)]
    folds, shares, sizes = map(np.array, zip(*shifts, strict=True))
    siblings = sizes * (1 - np.eye(len(sizes)))
    means = siblings / siblings.sum(axis=1, keepdims=True)
    own = np.eye(len(sizes)), sizes
    others = means, siblings.sum(axis=1)
    product = cross_products(folds, shares)
    found = []
    for (x, x_size), (y, y_size) in (others, own), (own, others):
        signal = product(x, x)
        signal[signal <= _CLEAR_SHIFT * np.sqrt(2 * cells.second) / x_size] = np.nan
        slope = product(x, y) / signal
        found += [slope, np.sqrt((signal + cells.first / x_size) * (1 / y_size + slope**2 / x_size)) / signal]
    return np.transpose(found).tolist()
