"""Whether a target's cells lie further along a gradient of the controls, such as the cell cycle."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from anndata import AnnData
from scipy import stats

from scident._screen import Clusters, combinations, dense, principal_axes
from scident._stats._fdr import simes, two_sided
from scident._stats._robust import cauchy_fit
from scident._workers import each

from ._background import SAMPLE_CELLS, background_genes, centred, slopes
from ._engine import Engine

# A gradient must be this many times as long as the longest axis of noise.
_ABOVE_NOISE = 1.1
# A gradient is a part of a target's direction from so many standard errors.
_CLEAR = 2


class Move(NamedTuple):
    """One target's shift.

    Attributes
    ----------
    size, error
        In standard deviations of the controls.
    share
        The part of the target's whole change that the shift explains.
    markers
        For each gene, how far it changes along that direction, in standard errors.
    """

    pvalue: float
    size: float
    error: float
    share: float
    markers: np.ndarray


class Gradients:
    """The principal axes of control cells of one type and stratum, free of depth and covariates.

    Attributes
    ----------
    genes, loadings
        The positions of some genes, and their log changes for a standard deviation along each gradient.
    """

    def __init__(self, engine: Engine):
        self._engine = engine
        screen = engine.settled
        self.genes = background_genes(screen)
        self.loadings = np.zeros((len(self.genes), 0))
        # At high MOI the reference holds perturbed cells, whose responses would pass for gradients.
        cells = np.flatnonzero(screen.reference & screen.control & (screen.size > 0))[:SAMPLE_CELLS]
        if not Clusters.can_fit(len(cells), len(self.genes)):
            return
        self._type = engine.cell_types.codes.astype(int)
        self._covariates = np.c_[screen.covariates, screen.log_size]
        self._cells = cells
        alike = combinations(len(cells), screen.stratum[cells], screen.replicate[cells], self._type[cells])
        counts = screen.values(self.genes).read(cells)
        values = dense(screen.expression(self.genes).read(cells)).astype(np.float32)
        covariates = self._covariates[cells]
        values -= covariates.astype(np.float32) @ slopes(values, covariates, alike)
        values = centred(values, alike)
        axes, lengths = principal_axes(values)
        noise = principal_axes(np.random.default_rng(0).permuted(values, axis=0), 1)[1]
        axes = axes[:, lengths > _ABOVE_NOISE * noise]
        self._axes = axes / (values @ axes).std(axis=0)
        along = values @ self._axes
        weighted = centred(dense(counts) / screen.size[cells, None], alike) * screen.size[cells, None]
        self.loadings = weighted.T @ along / (np.ravel(counts.sum(axis=0))[:, None] + 1)

    def positions(self) -> np.ndarray:
        """Return the screen's cells by gradients, measured from the controls of each cell's type."""
        along = self._engine.settled.expression(self.genes).map(
            lambda _, block: block @ self._axes, task="Placing the cells"
        )
        cells = self._cells
        along -= self._covariates @ slopes(along[cells], self._covariates[cells], self._type[cells])
        origins = np.zeros((self._type.max() + 2, along.shape[1]))
        origins[self._type[cells]] = along[cells] - centred(along[cells], self._type[cells])
        return along - origins[self._type]

    def moves(self, adata: AnnData) -> tuple[dict[str, Move], str]:
        """Test each target, and return the unit too. Both its cells and its genes must show a shift."""
        engine = self._engine
        genes = engine.beside() or engine
        if not self.loadings.size or not genes.tested.any():
            return {}, engine.unit
        placed = np.flatnonzero((engine.screen.size > 0) & (self._type >= 0))
        positions = self.positions()[placed]
        cells = engine.of_values(adata, placed, positions, genes.rows)
        if not cells.tested.any():
            return {}, engine.unit
        deviates = cells.deviates()
        changes = cells.genes.change * positions.std(axis=0)
        _ = genes.genes, engine.local_genes

        def move(target: str) -> Move:
            row = cells.rows[target]
            found = self._move(genes, target, changes[row], deviates[row])
            return found._replace(pvalue=max(found.pvalue, cells.genes.any_change[row]))

        return dict(
            zip(cells.rows, each(move, [*cells.rows], "Gradients", here=True), strict=True)
        ), cells.unit

    def _move(self, effects: Engine, target: str, of_cells: np.ndarray, deviate: np.ndarray) -> Move:
        """A response in a few of a gradient's genes moves the cells' scores, but not its other genes."""
        engine = self._engine
        tests = effects.genes.rows(effects.rows[target]).features(effects.columns.searchsorted(self.genes))
        kept = ~np.isin(self.genes, engine.local_genes[engine.screen.targets.get_loc(target)].indices)
        change = tests.change[kept]
        variance = tests.between_cells[kept]
        loadings = self.loadings[kept]
        fitted, errors = cauchy_fit(np.c_[loadings, np.ones(kept.sum())], change, variance)
        size = np.clip(fitted[:-1], np.minimum(of_cells, 0), np.maximum(of_cells, 0))
        error = np.maximum(errors[:-1], np.abs(of_cells) / (np.abs(deviate) + 1e-12))
        score = np.abs(size) / (error + 1e-30)
        shown = score >= min(_CLEAR, score.max())
        length = np.linalg.norm(fitted[:-1][shown]) + 1e-30
        direction = fitted[:-1] * shown / length
        whole, left = (
            np.square(x - fitted[-1]) @ (1 / variance) - len(x)
            for x in (change, change - loadings @ fitted[:-1])
        )
        return Move(
            float(simes(np.array([simes(two_sided(score)), stats.chi2.sf(score @ score, len(score))]))),
            length,
            float(np.linalg.norm(direction * error)),
            float(np.clip(1 - left / max(whole, 1e-30), 0, 1)),
            kept * (self.loadings @ direction) / np.sqrt(tests.between_cells),
        )
