"""Where a target's cells and its controls lie in the background, by the genes that it did not change."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from scident._screen import Screen, combinations, dense
from scident._stats._moderation import shrunken

from ._background import Encoder, centred, principal_axes, slopes, soft_clusters
from ._engine import Engine

# A gene has no say in the cells' places if its shrunk change is so many standard errors between cells.
_MOVED = 0.25
# This share of the genes always has: those that changed least.
_MIN_STEADY = 0.25
# No count is over so many times the gene's third highest on either side, so that no one cell sets a fit.
_OUTLYING = 3
# The deeper side is thinned if the other has under this share of its depth.
_EVEN_DEPTH = 0.9
# At least this share of a target's cells is taken to respond.
_MIN_RESPONDING = 0.1


class Placed(NamedTuple):
    """Some cells' counts and size factors, with their standardised ``axes`` and their ``clusters``.

    ``leak`` is the factor on a test's variance for what is left of the response in those places.
    """

    counts: np.ndarray
    size: np.ndarray
    axes: np.ndarray
    clusters: np.ndarray
    leak: float


def placed(
    engine: Engine,
    target: str,
    cells: np.ndarray,
    treated: np.ndarray,
    genes: np.ndarray,
    encoder: Encoder | None,
) -> Placed:
    """Place these cells, and read these genes but those that the target changes by where they lie."""
    screen = engine.settled
    tests = engine.genes.rows(engine.rows[target])
    score = tests.change / np.sqrt(tests.between_cells)
    evidence = np.zeros(len(screen.genes))
    evidence[engine.columns] = np.abs(shrunken(score, np.ones(len(score))))
    local = engine.local_genes[screen.targets.get_loc(target)].indices
    evidence[local] = np.inf
    genes = np.setdiff1d(genes, local) if len(np.setdiff1d(genes, local)) else genes
    is_steady = evidence <= max(_MOVED, np.quantile(evidence[genes], _MIN_STEADY, method="higher"))

    read = genes if encoder is None else np.union1d(genes, encoder.columns)
    counts, size = _alike_in_depth(screen, cells, treated, read, is_steady[read])

    def expression(columns: np.ndarray) -> np.ndarray:
        return np.log1p(counts[:, read.searchsorted(columns)] / size[:, None])

    technical = combinations(
        len(cells), screen.batch[cells], screen.replicate[cells] * bool(screen.plan.paired)
    )
    label = centred(treated[:, None] * 1.0, screen.stratum[cells])[:, 0]
    values = centred(expression(genes), technical)
    amount = _amounts(values[:, ~is_steady[genes]], treated)
    axes, removed = _unmoved(_components(values[:, is_steady[genes]], treated, amount), label)
    places = axes
    if encoder is not None:
        values = expression(encoder.columns)
        moved = ~is_steady[encoder.columns]
        values[:, moved] = np.maximum(_fitted(values[:, moved], axes, ~treated), 0)
        places, from_model = _unmoved(centred(encoder.encode(values, np.log(size)), technical), label)
        axes = np.c_[axes, places]
        removed = max(removed, from_model)
    # If a share p of the cells responds, this is 1 / p - 1. The direction is known that much worse.
    spread = np.clip(amount[treated].var() - amount[~treated].var(), 0, 1 / _MIN_RESPONDING - 1)
    axes = axes / (axes.std(axis=0) + 1e-12)
    return Placed(
        counts[:, read.searchsorted(genes)], size, axes, soft_clusters(places), 1 + removed * spread
    )


def _alike_in_depth(
    screen: Screen, cells: np.ndarray, treated: np.ndarray, genes: np.ndarray, is_steady: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return counts with no outlier, and their size factors, in which the two sides are equally deep.

    Deeper cells are placed more surely, so a place would otherwise mean something else on each side.
    """
    counts = dense(screen.values(genes).read(cells)).astype(np.float32)
    third = [np.sort(counts[side], axis=0)[-min(3, side.sum())] for side in (treated, ~treated)]
    np.minimum(counts, _OUTLYING * (np.maximum(*third) + 1), out=counts)
    weights = is_steady / (1 + counts.mean(axis=0))
    size = counts @ weights if screen.is_sized_by_counts else screen.size[cells]
    # What the covariates explain of the difference is adjusted for, and must not be taken out twice.
    covariates = screen.covariates[cells]
    due = covariates @ slopes(np.log(size + 0.1 * size.mean() + 1e-9), covariates, treated * 1)
    means = [(size[side].mean() + 1e-9) / np.exp(due[side].mean()) for side in (treated, ~treated)]
    ratio = means[0] / means[1]
    if (kept := min(ratio, 1 / ratio)) < _EVEN_DEPTH:
        deeper = treated == (ratio > 1)
        fraction, whole = np.modf(counts[deeper])
        counts[deeper] = np.random.default_rng(0).binomial(whole.astype(int), kept) + kept * fraction
        size = np.where(deeper, kept * size, size)
    if screen.is_sized_by_counts:
        size = counts @ weights + 1
    return counts, (size / np.median(size)).astype(np.float32)


def _amounts(moved: np.ndarray, treated: np.ndarray) -> np.ndarray:
    """Return how far each cell responded in these genes. The target's mean is 1 above the others'."""
    change = moved[treated].mean(axis=0) - moved[~treated].mean(axis=0)
    weights = change / (moved.var(axis=0) + 1e-6)
    return moved @ weights / (change @ weights + 1e-12)


def _components(steady: np.ndarray, treated: np.ndarray, amount: np.ndarray) -> np.ndarray:
    """Project the steady genes on axes that were fitted without what follows each cell's own response."""
    response = np.c_[treated, treated * amount].astype(np.float32)
    rest = steady - (response - response.mean(axis=0)) @ slopes(steady, response, 0 * treated)
    return steady @ principal_axes(rest)[0]


def _unmoved(places: np.ndarray, label: np.ndarray) -> tuple[np.ndarray, float]:
    """Take out the direction in which the labels differ on average, and return how much of it was real.

    Many genes that each changed too little to show still tell, together, which cells responded. Cells that
    escaped at random would then pass for a region. The share that is not noise is James and Stein's.
    """
    difference = label @ places
    gram = places.T @ places
    ridge = (1e-4 * gram.trace() / len(gram) + 1e-12) * np.eye(len(gram))
    reading = np.linalg.solve(gram + ridge, difference)
    square = reading @ difference + 1e-30
    real = max(1 - len(gram) * np.square(label).mean() / square, 0)
    return places - real * np.outer(places @ reading, difference) / square, real


def _fitted(values: np.ndarray, axes: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Predict values from the axes, by their regression in some rows."""
    design = np.c_[np.ones(len(axes)), axes]
    return design @ np.linalg.lstsq(design[rows], values[rows])[0]
