"""The same screen with labels that mean nothing, for checking every step of its analysis."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from anndata import AnnData

from scident._labels import as_list
from scident._screen import Screen

from ._engine import Engine
from ._results import GeneTests

_N_SHUFFLES = 4
_ATTEMPTS = 3
# A shuffle of a large screen takes so many of its targets, and so many of their cells and the reference's.
_MAX_TARGETS = 10
_MAX_CELLS = 10_000


class Shuffle(NamedTuple):
    """The tests of one shuffle, with its genes' positions and their shares of the error rate."""

    n_cells: int
    tests: GeneTests
    columns: np.ndarray
    weights: np.ndarray


def shuffles(adata: AnnData, engine: Engine) -> list[Shuffle]:
    """Return the tests of shuffled labels, which the engine keeps."""
    if engine.shuffles is None:
        others = shuffled(adata, engine)
        engine.shuffles = [Shuffle(len(x.screen.rows), x.genes, x.columns, x.weights) for x in others]
    return engine.shuffles


def shuffled(adata: AnnData, engine: Engine) -> Iterator[Engine]:
    """Yield engines of shuffled labels. Each starts from the counts, and finds its own size factors."""
    screen = engine.screen
    design = screen.design
    rng = np.random.default_rng(0)
    by_sample = screen.replicates is not None and screen.moi == "low"
    seen: set[tuple] = set()
    for attempt in range(_ATTEMPTS * _N_SHUFFLES if engine.tested.any() else 0):
        targets = rng.permutation(np.flatnonzero(engine.tested))[: 1 if by_sample else _MAX_TARGETS]
        cells, source = (_swap_samples if by_sample else _shuffle_cells)(screen, targets, rng)
        # A few samples can be swapped in only a few ways, and a repeat or a mirror image adds nothing.
        moved = screen.target[cells] != screen.target[source]
        halves = frozenset(frozenset(screen.replicate[cells[half]]) for half in (moved, ~moved))
        if len(seen) == _N_SHUFFLES or (key := (targets[0], halves if by_sample else attempt)) in seen:
            continue
        seen.add(key)
        rows = np.arange(adata.n_obs)
        rows[screen.rows[cells]] = screen.rows[source]
        keys = [design.perturbation_key, *as_list(design.guide_key), *as_list(design.dose_key)]
        obs = adata.obs.copy(deep=False)
        for name in keys:
            obs[name] = adata.obs[name].array[rows]
        controls = [name for name in design.control if name in screen.labels[rows]] or design.control
        # Swapped samples would look like guides with an effect, and leaving those out would undo the swap.
        plan = replace(screen.plan, excluded_guides=[]) if by_sample else screen.plan
        other = AnnData(obs=obs, var=adata.var)
        roles = replace(design, control=controls)
        found = Engine(Screen(other, roles, screen.rows[cells], plan=plan, whole=screen))
        found.tested = found.tested & found.table.index.isin(screen.targets[targets])
        if found.tested.any():
            yield found


def _shuffle_cells(
    screen: Screen, targets: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return some cells, and for each another of its stratum whose label it takes."""
    sides = [screen.reference, ~screen.reference & np.isin(screen.target, targets)]
    cells = np.concatenate([np.flatnonzero(side)[: _MAX_CELLS // (1 + sides[1].any())] for side in sides])
    stratum = screen.stratum[cells]
    return cells[np.argsort(stratum, kind="stable")], cells[np.lexsort([rng.random(len(cells)), stratum])]


def _swap_samples(
    screen: Screen, targets: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Match a target's samples with controls of their block, and swap half, so that a real effect cancels."""
    replicates = screen.replicates
    assert replicates is not None
    samples = replicates.samples(screen.assignment.T.tocsr()[targets], screen.reference)
    own, rest, _, paired = (x[0] for x in samples)
    block = np.arange(len(own)) if paired else replicates.block
    pairs = [
        (
            np.flatnonzero((screen.target == targets[0]) & (screen.replicate == first)),
            np.flatnonzero(screen.reference & (screen.replicate == second)),
        )
        for k in np.unique(block[own])
        for first, second in zip(
            *(rng.permutation(np.flatnonzero(x & (block == k))) for x in (own, rest)), strict=False
        )
    ]
    share = _MAX_CELLS / sum(len(cells) for pair in pairs for cells in pair)
    cells, source = [], []
    for pair, swapped in zip(pairs, rng.permutation(len(pairs)) % 2, strict=True):
        for side, other in zip(pair, pair[:: 1 - 2 * swapped], strict=True):
            cells.append(side[: int(np.ceil(share * len(side)))])
            source.append(np.resize(other, len(cells[-1])))
    return np.concatenate(cells), np.concatenate(source)
