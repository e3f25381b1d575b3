"""The chance that the gene test finds a change, in an experiment of another size with this screen's noise."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import special

from scident._stats._contrast import signed_deviance
from scident._stats._fdr import deviate, power_weights
from scident._stats._hypothesis import Hypothesis
from scident._stats._moderation import VARIANCES, averaged_pvalues, likelihoods, posterior
from scident._stats._score import EE, WE, A, E, side_dispersion

from ._engine import Engine
from ._procedure import BROAD_WEIGHT
from ._samples import compared

# The variance between replicates is read from so many targets.
_TARGETS = 5
# What a new experiment's replicates would show is drawn so many times for each gene.
_DRAWS = 13
_LATTICE = 5
_STEPS = 8


@dataclass(frozen=True)
class Size:
    """An experiment. Cells and guides are those of one target, and ``depth`` is relative to the screen's.

    ``n_calls`` is the number of pairs of a target and a gene that it lists, which sets how strict the FDR is.
    A gene that changes ``alone`` is listed only if it makes its target a hit too.
    """

    n_cells: float
    n_controls: float
    n_guides: float | None
    n_replicates: float | None
    n_targets: float
    depth: float
    n_calls: float
    alone: bool = False


class Test(NamedTuple):
    """What the test in an experiment of one size asks of each gene.

    Attributes
    ----------
    limit, spread
        Draws by genes: the score between cells that makes a call, and that score's standard deviation.
    step, dispersion
        The two sides by genes: the variance of a mean of 1 that is due to counting, and to cells differing.
    """

    limit: np.ndarray
    spread: np.ndarray
    step: np.ndarray
    dispersion: np.ndarray
    hypothesis: Hypothesis

    def power(self, change: float) -> np.ndarray:
        """Return each gene's chance of being called, if it changes this much in log2."""
        excess = np.sign(change) * max(abs(change) - self.hypothesis.min_effect, 0)
        mean = np.array([[2.0**excess], [1.0]]) * np.ones_like(self.step)
        step = self.step * 2.0 ** np.array([[excess - change], [0]])
        score = signed_deviance(np.array([[1.0], [-1.0]]), mean, step, self.dispersion)
        signs = {"two-sided": (1, -1), "greater": (1,), "less": (-1,)}[self.hypothesis.alternative]
        return np.sum([special.ndtr((x * score - self.limit) / self.spread) for x in signs], axis=0).mean(
            axis=0
        )


class Noise:
    """How much some tested ``genes`` vary: by counting, between cells, between guides and between replicates.

    Attributes
    ----------
    size
        The screen's own, with its median target.
    """

    def __init__(self, engine: Engine, genes: np.ndarray, n_calls: int):
        self._genes = genes
        self._is_whole = len(genes) == len(engine.columns)
        test = engine.test
        cells = test.cells
        screen = engine.settled
        moments = cells.by_stratum(*cells.reference[:2])
        total = moments.sum(axis=0) + 1e-30
        n_controls = cells.n_reference.sum()
        # A gene that no control has is given half a count.
        step = total[WE] / total[E] ** 2
        self._counting = n_controls * step / np.maximum(total[A] / total[E], step / 2)
        dispersion = side_dispersion(moments, cells.model.dispersion, counts=True)
        self._dispersion = n_controls * dispersion * total[EE] / total[E] ** 2
        self._detected = screen.detected[engine.columns]

        groups = engine.targets
        self._inflation = np.median([test.inflation(group) for group in groups])
        n_cells = engine.table["n_matched"][engine.tested].median()
        n_guides = n_replicates = None
        self._guides = None if test.guides is None else test.guides.posteriors[None]
        if self._guides is not None:
            sizes = screen.guide_assignment[screen.reference][:, screen.control_guides].getnnz(axis=0)
            self._control_load = np.square(sizes / n_controls).sum()
            load = np.median([group.guide_load for group in groups])
            n_guides = max(1 / max(load - self._control_load, 1e-3), 1)
        self._paired = bool(screen.plan.paired)
        some = [x for x in groups if x.replication and x.replication.paired == self._paired]
        self._prior = test.priors.get(self._paired) if some else None
        if self._prior is not None:
            units = [(x, x.replication) for x in some[:: -(-len(some) // _TARGETS)] if x.replication]
            fits = [compared(cells.sides(x.cells), own, test.crowding.change)[:2] for x, own in units]
            self._replicates = np.mean([posterior(x.likelihood(fit), self._prior) for x, fit in fits], axis=0)
            n_replicates = np.median([own.own.sum() for _, own in units])
            self._more_controls = np.median([own.rest.sum() for _, own in units]) - n_replicates
        n_controls -= n_cells * (screen.moi == "high")
        self.size = Size(n_cells, n_controls, n_guides, n_replicates, engine.tested.sum(), 1, n_calls)

    def test(
        self, size: Size, hypothesis: Hypothesis, fdr: float, some: np.ndarray | slice = slice(None)
    ) -> Test:
        """Return the test of the genes, or of ``some`` of them, in an experiment of this size."""
        genes = self._genes[some]
        n_cells = np.array([[size.n_cells], [size.n_controls]]) / self._inflation
        step, dispersion = self._counting[genes] / size.depth / n_cells, self._dispersion[genes] / n_cells
        noise = (step + dispersion).sum(axis=0)
        detected = 1 - (1 - self._detected) ** size.depth
        weights = power_weights(min(size.n_cells, size.n_controls) * detected)[genes] ** self._is_whole
        room = size.n_calls / size.n_targets
        if size.alone and self._is_whole:
            room = min(room, 1 - BROAD_WEIGHT * hypothesis.is_plain)
        level = fdr * np.minimum(room * weights / len(self._genes), 1)
        level = np.minimum(level * (1 if hypothesis.alternative == "two-sided" else 2), 1)
        limit, spread = deviate(level)[None], np.ones((1, len(level)))
        if self._guides is not None and size.n_guides is not None:
            load = (1 / size.n_guides + self._control_load) / noise
            limit, spread = _between(level, spread[0], load, self._guides[genes], self._guides[genes], 0)
        if self._prior is not None and (n := size.n_replicates) is not None:
            n_rest = n + max(self._more_controls, 0) * (not self._paired)
            df = n - 1 if self._paired else n + n_rest - 2
            load = (1 / n + 1 / n_rest) / noise
            base = np.square(spread).mean(axis=0)
            limit, spread = _between(level, base, load, self._replicates[genes], self._prior[genes], df)
        return Test(limit, spread, step, dispersion, hypothesis)


def _between(
    level: np.ndarray, base: np.ndarray, load: np.ndarray, truth: np.ndarray, prior: np.ndarray, df: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return draws by genes: the score that reaches a p-value of ``level``, and the score's true spread.

    The score's variance is ``base + load * alpha``. Each draw takes ``alpha`` from ``truth``, and the scatter
    of units with ``df`` degrees of freedom, from which the test would estimate it with its ``prior``.
    """
    variances = base[:, None] + load[:, None] * VARIANCES
    cumulative = truth.cumsum(axis=1)[:, :-1]
    limits: list[np.ndarray] = []
    spreads = []
    for draw in range(_DRAWS):
        first, second = (np.array([draw, draw * _LATTICE % _DRAWS]) + 0.5) / _DRAWS
        true = base + load * VARIANCES[(cumulative < first).sum(axis=1)]
        if df or not limits:
            scatter = true[:, None] * (special.chdtri(df, second) if df else 0)
            weights = posterior(likelihoods(-(df * np.log(variances) + scatter / variances) / 2), prior)
            low, high = np.log(deviate(level) + 1e-9) + np.log(variances[:, [0, -1]].T) / 2
            for _ in range(_STEPS):
                middle = (low + high) / 2
                is_enough = (
                    averaged_pvalues(np.exp(middle) / np.sqrt(base), load / base, weights, VARIANCES) <= level
                )
                low, high = np.where(is_enough, [low, middle], [middle, high])
        limits.append(np.exp((low + high) / 2))
        spreads.append(np.sqrt(true))
    return np.array(limits), np.array(spreads)
