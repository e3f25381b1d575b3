"""What each guide and each target did to its own gene and to the others, and whether siblings agree."""

from __future__ import annotations

import numpy as np
import pandas as pd
from scipy import sparse

from scident._keys import OK
from scident._screen import Matching, membership

from ._engine import Engine
from ._genes import GeneTests
from ._tails import simes

_GUIDES_AT_ONCE = 2000
# Siblings set a direction to agree with if their squared shift is this many times its noise.
_CLEAR_SHIFT = 1.5
_EVIDENCE = ["own_gene", "own_log2_fold_change", "own_standard_error", "own_pvalue", "pvalue"]


def target_evidence(engine: Engine) -> pd.DataFrame:
    """Return, by target, its own gene's change and the ``pvalue`` for no other gene having changed."""
    table = engine.table[["n_cells", "status"]]
    if not engine.tested.any():
        return table.reindex(columns=[*table, *_EVIDENCE])
    targets = np.flatnonzero(engine.tested)
    matching = engine.cleaned.match_targets(engine.distances.reference).rows(targets)
    distances = engine.distances.without_genes(matching, engine.screen.own_genes[targets])[0]
    return table.join(_evidence(engine, engine.genes, targets, distances).set_axis(table.index[targets]))


def guide_evidence(engine: Engine) -> pd.DataFrame:
    """Return the same for each targeting guide, by its row in the screen's table, and its ``agreement``."""
    if engine.design.guide_key is not None:
        engine = Engine(engine.screen.by_guide(), engine.columns)
    screen = engine.cleaned
    rows = np.flatnonzero(~screen.guides["is_control"])
    target = screen.targets.get_indexer(screen.guides["perturbation"][rows])
    member = screen.guide_assignment.T.tocsr()[rows]
    table = screen.compare(member)[["n_cells", "status"]].set_axis(rows)
    # A guide is no more estimable than its target.
    table["status"] = table["status"].where(engine.tested[target], engine.table["status"].to_numpy()[target])
    tested = np.flatnonzero(table["status"] == OK)
    parts = [
        pd.DataFrame(columns=[*_EVIDENCE, "agreement", "agreement_error", "echo", "echo_error"], dtype=float)
    ]
    # Siblings stay in one part.
    part = (
        np.cumsum(np.bincount(target[tested], minlength=len(screen.targets)))[target[tested]]
        // _GUIDES_AT_ONCE
    )
    for some in (tested[part == k] for k in np.unique(part)):
        own = screen.own_genes[target[some]]
        matching = Matching.of(member[some], engine.distances.reference)
        distances, shifts = engine.distances.without_genes(matching, own)
        evidence = _evidence(engine, engine.test_genes(member[some]), target[some], distances)
        noise = engine.distances.noise(matching)
        parts.append(
            evidence.join(_agreement(shifts, *noise, matching.size, target[some])).set_axis(rows[some])
        )
    return table.join(pd.concat(parts[1:] or parts))


def _evidence(engine: Engine, tests: GeneTests, targets: np.ndarray, distances: np.ndarray) -> pd.DataFrame:
    rows = []
    for group, own in enumerate(engine.screen.own_genes[targets][:, engine.columns]):
        pvalues = tests.pvalue[group].copy()
        pvalues[own.indices] = 1
        others = max(float(simes(pvalues)), tests.any_gene[group])
        row = {
            "pvalue": simes(np.array([others, distances[group] if engine.unit != "replicate" else np.nan]))
        }
        # A gene that neither side has is not measured. Of a combination's genes, the least changed counts.
        seen = [j for j in own.indices if tests.cells.mean[group, j] + tests.cells.baseline[group, j] > 0]
        if seen:
            gene = max(seen, key=tests.pvalue[group].item)
            row |= {
                "own_gene": engine.screen.genes[engine.columns[gene]],
                "own_log2_fold_change": tests.change[group, gene] / np.log(2),
                "own_standard_error": np.sqrt(tests.variance[group, gene]) / np.log(2),
                "own_pvalue": tests.pvalue[group, gene],
            }
        rows.append(row)
    return pd.DataFrame(rows, columns=_EVIDENCE).astype(
        dict.fromkeys(_EVIDENCE[1:], float) | {"own_gene": object}
    )


def _agreement(
    shifts: np.ndarray, own_noise: np.ndarray, shared_noise: np.ndarray, size: np.ndarray, target: np.ndarray
) -> pd.DataFrame:
    """Regress each guide's whitened shift on its siblings' mean, with the noise taken out of both products.

    The ``echo`` is the reverse: how much of a guide's shift its siblings have.
    ``own_noise`` is what a guide's cells add to its squared shift. The reference, which siblings share,
    adds ``shared_noise``.
    """
    family = membership(target, target.max() + 1)
    siblings = (family.T @ family - sparse.identity(len(target))) @ sparse.diags(size)
    total = siblings @ np.ones(len(target))
    siblings = sparse.diags(1 / np.maximum(total, 1e-30)) @ siblings
    mean = siblings @ shifts
    # Each side: its shifts, the noise in their squared length, and its cells.
    own = shifts, own_noise + shared_noise, size
    others = mean, siblings.power(2) @ own_noise + shared_noise, np.maximum(total, 1e-30)
    columns = {}
    for name, (x, noise, n_x), (y, _, n_y) in ("agreement", others, own), ("echo", own, others):
        square = np.square(x).sum(axis=1)
        # In many dimensions the noise is large, and well known.
        clear = (total > 0) & (square - noise > noise * min(_CLEAR_SHIFT, 20 / np.sqrt(x.shape[1])))
        signal = np.where(clear, square - noise, np.nan)
        columns[name] = ((x * y).sum(axis=1) - shared_noise) / signal
        columns[f"{name}_error"] = np.sqrt(square * (1 / n_y + columns[name] ** 2 / n_x)) / signal
    return pd.DataFrame(columns)
