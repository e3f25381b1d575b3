"""What each guide and each target did to its own gene and to the others, and whether siblings agree."""

from __future__ import annotations

import numpy as np
import pandas as pd
from scipy import sparse

from scident._keys import MIN_TARGET_CELLS, OK
from scident._screen import Matching, Screen, combinations, membership

from ._engine import Engine
from ._genes import GeneTests
from ._tails import simes

# Siblings set a direction to agree with if their squared shift is this many times its noise.
_CLEAR_SHIFT = 1.5
_EVIDENCE = ["own_gene", "own_log2_fold_change", "own_standard_error", "own_pvalue", "pvalue"]
_AGREEMENT = ["agreement", "agreement_error", "echo", "echo_error"]
# A guide is judged where it has no sibling beside it, if that is this share of its cells.
_MIN_ALONE = 0.25


def target_evidence(engine: Engine) -> pd.DataFrame:
    """Return, by target, its own gene's change and the ``pvalue`` for no other gene having changed."""
    table = engine.table[["n_cells", "status"]]
    if not engine.tested.any():
        return table.reindex(columns=[*table, *_EVIDENCE])
    targets = np.flatnonzero(engine.tested)
    matching = engine.cleaned.match_targets(engine.distances.reference).rows(targets)
    distances = engine.distances.without_genes(matching, engine.screen.own_genes[targets])[0]
    own = engine.screen.own_genes[targets][:, engine.columns]
    found = np.vstack([_gene_evidence(own[run], tests) for run, tests in engine.genes.in_runs()])
    return table.join(_evidence(engine, found, distances).set_axis(table.index[targets]))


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
    entry = pd.MultiIndex.from_arrays([of_target, cell]).get_indexer(
        pd.MultiIndex.from_arrays([target[guide], guide_cell])
    )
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
    unmixing = engine.screen.unmixing_of(parts, target)
    resized = engine.design.guide_key is not None
    if resized:
        engine = Engine(engine.screen.sized_by(parts, unmixing), engine.columns)
    screen = engine.cleaned
    table = screen.compare(parts, unmixing.diagonal())[["n_cells", "status"]]
    # A part is no more estimable than its target.
    table["status"] = table["status"].where(engine.tested[target], engine.table["status"].to_numpy()[target])
    table = table.loc[wanted]
    tested = wanted[table["status"] == OK]
    if not len(tested):
        return table.join(pd.DataFrame(columns=[*_EVIDENCE, *_AGREEMENT], dtype=float))
    own = screen.own_genes[target[tested]]
    own_tested = own[:, engine.columns]
    test, groups = engine.gene_test(parts, unmixing, tested)
    found = np.vstack([*test.summaries(groups, lambda run, tests: _gene_evidence(own_tested[run], tests))])
    distances = engine.distance_test(along_axes=False) if resized else engine.distances
    matching = Matching.of(parts, distances.reference).combine(unmixing).rows(tested)
    siblings, total = _siblings(target[tested], matching.size)
    pvalues, products = distances.without_genes(matching, own, siblings)
    agreement = _agreement(
        products, len(screen.common), *distances.noise(matching), matching.size, siblings, total
    )
    return table.join(_evidence(engine, found, pvalues).join(agreement).set_axis(tested))


def _gene_evidence(own_genes: sparse.csr_matrix, tests: GeneTests) -> np.ndarray:
    """Return groups by five: the own gene or -1, its change, variance and p-value, and the rest's p-value."""
    pvalues = np.array(tests.pvalue)
    pvalues[own_genes.nonzero()] = 1
    found = np.full((len(pvalues), 5), np.nan)
    found[:, 0] = -1
    found[:, 4] = np.maximum(simes(pvalues), tests.any_gene)
    for group, own in enumerate(np.split(own_genes.indices, own_genes.indptr[1:-1])):
        # A gene that neither side has is not measured. Of a combination's genes, the least changed counts.
        if seen := [j for j in own if tests.cells.mean[group, j] + tests.cells.baseline[group, j] > 0]:
            gene = max(seen, key=tests.pvalue[group].item)
            found[group, :4] = gene, *(x[group, gene] for x in (tests.change, tests.variance, tests.pvalue))
    return found


def _evidence(engine: Engine, of_genes: np.ndarray, distances: np.ndarray) -> pd.DataFrame:
    gene, change, variance, own_pvalue, others = of_genes.T
    names = np.append(engine.screen.genes[engine.columns].to_numpy(object), np.nan)
    values = [
        pd.Series(names[gene.astype(int)], dtype=object),
        change / np.log(2),
        np.sqrt(variance) / np.log(2),
        own_pvalue,
        others if engine.unit == "replicate" else simes(np.c_[others, distances]),
    ]
    return pd.DataFrame(dict(zip(_EVIDENCE, values, strict=True)))


def _siblings(target: np.ndarray, size: np.ndarray) -> tuple[sparse.csr_matrix, np.ndarray]:
    """Return guides by guides: the weights of the mean of each one's siblings, and their summed size."""
    family = membership(target, target.max() + 1)
    siblings = (family.T @ family - sparse.identity(len(target))) @ sparse.diags(size)
    total = siblings @ np.ones(len(target))
    return sparse.csr_matrix(sparse.diags(1 / np.maximum(total, 1e-30)) @ siblings), total


def _agreement(
    products: np.ndarray,
    n_genes: int,
    own_noise: np.ndarray,
    shared_noise: np.ndarray,
    size: np.ndarray,
    siblings: sparse.csr_matrix,
    total: np.ndarray,
) -> pd.DataFrame:
    """Regress each guide's whitened shift on its siblings' mean, with the noise taken out of both products.

    The ``echo`` is the reverse: how much of a guide's shift its siblings have.
    ``own_noise`` is what a guide's cells add to its squared shift. The reference, which siblings share,
    adds ``shared_noise``.
    """
    # Each side: its squared shift, the noise in that, and its cells.
    own = products[0], own_noise + shared_noise, size
    others = products[2], siblings.power(2) @ own_noise + shared_noise, np.maximum(total, 1e-30)
    columns = {}
    for name, (square, noise, n_x), (_, _, n_y) in ("agreement", others, own), ("echo", own, others):
        # In many dimensions the noise is large, and well known.
        clear = (total > 0) & (square - noise > noise * min(_CLEAR_SHIFT, 20 / np.sqrt(n_genes)))
        signal = np.where(clear, square - noise, np.nan)
        columns[name] = (products[1] - shared_noise) / signal
        columns[f"{name}_error"] = np.sqrt(square * (1 / n_y + columns[name] ** 2 / n_x)) / signal
    return pd.DataFrame(columns)
