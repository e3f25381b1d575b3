"""Where a target's cells and its controls lie in the background, by the genes that it did not change."""

from __future__ import annotations

import numpy as np

from scident._screen import Screen, combinations, dense, principal_axes
from scident._stats._moderation import shrunken
from scident._stats._regions import excess_covariance

from ._background import Encoder, centred, evenly_deep, soft_clusters
from ._engine import Engine

# A gene has no say in the cells' places if its shrunk change is so many standard errors between cells.
_MOVED = 0.25
# If that leaves under this share of the genes, the limit is raised, but not to that of a clear change.
_MIN_STEADY = 0.25
_CLEARLY_MOVED = 2.5
# No count is over so many times the gene's third highest on either side, so that no one cell sets a fit.
_OUTLYING = 3
# The amounts of response have this variance if a fifth of the cells escaped. Less tells little of a slope.
_MIN_SPREAD = 0.25


class Compared:
    """Some of a target's cells and of their controls, in the ``genes`` but those that it changes by position.

    Attributes
    ----------
    counts, size
        Cells by genes, and the size factors.
    amount
        How far each cell responded. The target's mean is 1 above the controls'.
    """

    def __init__(
        self,
        engine: Engine,
        target: str,
        cells: np.ndarray,
        treated: np.ndarray,
        genes: np.ndarray,
        encoder: Encoder | None,
    ):
        screen = engine.settled
        tests = engine.genes.rows(engine.rows[target])
        score = np.zeros(len(screen.genes))
        score[engine.columns] = tests.change / np.sqrt(tests.between_cells)
        local = engine.local_genes[screen.targets.get_loc(target)].indices
        genes = np.setdiff1d(genes, local) if len(np.setdiff1d(genes, local)) else genes
        read = genes if encoder is None else np.union1d(genes, encoder.columns)
        self._is_local = np.isin(read, local) & ~np.isin(read, genes)
        self._own = read.searchsorted(genes)
        self._encoder = encoder and encoder._replace(columns=read.searchsorted(encoder.columns))
        is_steady = self._steady(score[read])
        counts, self.size = _alike_in_depth(screen, cells, treated, read, is_steady)
        self.counts = counts[:, self._own]

        self._treated = treated
        self._stratum = screen.stratum[cells]
        self._technical = combinations(
            len(cells), screen.batch[cells], screen.replicate[cells] * bool(screen.plan.paired)
        )
        self._expression = np.log1p(counts / self.size[:, None])
        self._values = centred(self._expression[:, self._own], self._technical)
        within = centred(self._expression, self._stratum)
        self._spread = within.std(axis=0) + 1e-6
        self.amount = _amounts(within[:, ~is_steady], treated)

    def places(self, seen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return all cells' standardised axes and clusters, by the genes that are steady in those seen."""
        label = np.zeros(len(seen), np.float32)
        label[seen] = centred(self._treated[seen, None] * 1.0, self._stratum[seen])[:, 0]
        is_steady = self._steady(label @ self._expression / (self._spread * np.linalg.norm(label) + 1e-9))
        steady = self._values[:, is_steady[self._own]]
        axes = places = steady @ principal_axes(steady)[0]
        if self._encoder is not None:
            columns, encode = self._encoder
            values = self._expression[:, columns]
            moved = ~is_steady[columns]
            values[:, moved] = np.maximum(_fitted(values[:, moved], axes, ~self._treated), 0)
            places = centred(encode(values, np.log(self.size)), self._technical)
            axes = np.c_[axes, places]
        return axes / (axes.std(axis=0) + 1e-12), soft_clusters(places)

    def _steady(self, score: np.ndarray) -> np.ndarray:
        """Mark the genes that have a say in the places, by their changes in standard errors."""
        evidence = np.where(self._is_local, np.inf, np.abs(shrunken(score, np.ones(len(score)))))
        least, limit = np.quantile(evidence[self._own], [0, _MIN_STEADY], method="higher")
        return evidence <= max(least, np.clip(limit, _MOVED, _CLEARLY_MOVED))


def _alike_in_depth(
    screen: Screen, cells: np.ndarray, treated: np.ndarray, genes: np.ndarray, is_steady: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return counts with no outlier, and their size factors, in which the two sides are equally deep."""
    counts = dense(screen.values(genes).read(cells)).astype(np.float32)
    third = [np.sort(counts[side], axis=0)[-min(3, side.sum())] for side in (treated, ~treated)]
    np.minimum(counts, _OUTLYING * (np.maximum(*third) + 1), out=counts)
    weights = is_steady / (1 + counts.mean(axis=0))
    # The design's own size factors hold the response, whose share of a cell differs between cell types.
    size = counts @ weights + 1
    amount = _amounts(np.log1p(counts[:, ~is_steady] * (np.median(size) / size)[:, None]), treated)
    # Depth that goes with a cell's response must stay, so that cells that escaped remain like controls.
    own = excess_covariance(size, amount, treated) / max(amount[treated].var(), _MIN_SPREAD)
    gap = size[treated].mean() - size[~treated].mean()
    size[treated] *= 1 - np.clip(own, min(gap, 0), max(gap, 0)) / size[treated].mean()
    counts = evenly_deep(counts, size, treated, screen.covariates[cells])[0]
    size = counts @ weights + 1
    return counts, (size / np.median(size)).astype(np.float32)


def _amounts(moved: np.ndarray, treated: np.ndarray) -> np.ndarray:
    """Return how far each cell responded in these genes. The target's mean is 1 above the others'."""
    change = moved[treated].mean(axis=0) - moved[~treated].mean(axis=0)
    weights = change / (moved.var(axis=0) + 1e-6)
    return moved @ weights / (change @ weights + 1e-12)


def _fitted(values: np.ndarray, axes: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Predict values from the axes, by their regression in some rows."""
    design = np.c_[np.ones(len(axes)), axes]
    return design @ np.linalg.lstsq(design[rows], values[rows])[0]
