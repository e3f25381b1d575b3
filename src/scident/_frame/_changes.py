"""The table that programmes are found in: each label's change in each gene, with its noise."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from scident._effects import Comparison, Engine
from scident._screen import Screen, Whitening, combinations

BACKGROUND_AXES = 15
GENES_PER_AXIS = 10
_UNKNOWN = 1e6
_RARE_GENE_LEVEL = 0.05
# The background is never taken to explain more of a gene's variance between cells than this.
_MAX_EXPLAINED = 0.9


class Changes(NamedTuple):
    r"""Rows by genes, where a row is a label or, last of all, the controls.

    A row's log change :math:`\eta` is measured with the variance ``counting`` :math:`e^{-\eta}` + ``cells`` +
    ``between``, and with an error ``slopes @ b`` that is shared between genes: by chance, its cells have the
    mean background :math:`b`, whose variance on each axis is one over ``n_cells``.

    Attributes
    ----------
    change
        The natural log of the fold change, with half a count added.
    ratio
        The fold change itself, which may be zero.
    counting, cells, between
        The variance that is due to counting, to cells differing, and to guides or replicates differing.
    slopes
        Genes by background axes: the change in the log rate for one standard deviation.
    n_cells
        For each row.
    relative
        Whether the size factors come from these counts, so that a response can shift all of its row.
    """

    change: np.ndarray
    ratio: np.ndarray
    counting: np.ndarray
    cells: np.ndarray
    between: np.ndarray
    slopes: np.ndarray
    n_cells: np.ndarray
    relative: bool

    def rows(self, labels: np.ndarray) -> Changes:
        """Keep the marked labels, and the controls."""
        kept = np.append(labels, True)
        return self._replace(
            **{
                name: part[kept]
                for name, part in self._asdict().items()
                if name not in ("slopes", "relative")
            }
        )

    @classmethod
    def of(cls, engine: Engine, whiten: Whitening) -> tuple[np.ndarray, Changes]:
        """Return the common genes and any that clearly changed, with the table of the tested targets."""
        tests = engine.genes
        changed = tests.pvalue.min(axis=0) < _RARE_GENE_LEVEL / tests.pvalue.size
        kept = changed | np.isin(engine.columns, engine.screen.common)
        columns = engine.columns[kept]
        change = tests.change[:, kept]
        cells = Comparison(*(part[:, kept] for part in tests.cells))
        n_controls = engine.cleaned.reference.sum()
        n_cells = np.append(engine.table["n_matched"][engine.tested], n_controls).astype(float)
        # A gene that no control has is given half a count.
        baseline = np.maximum(cells.baseline, cells.count_step * n_cells[:-1, None] / n_controls / 2) + 1e-30
        slopes = _background_slopes(engine.screen, columns, whiten)
        of_cells = np.vstack([cells.cell_variance, np.median(cells.reference_variance, axis=0)])
        explained = np.square(slopes).sum(axis=1) / n_cells[:, None]

        # What a guide does to its own gene is the perturbation, and no part of the response to it.
        own = np.pad(engine.screen.own_genes[engine.tested][:, columns].toarray(), ((0, 1), (0, 0)))

        def with_controls(values: np.ndarray, value: float) -> np.ndarray:
            return np.vstack([values, np.full(values.shape[1], value)], dtype=np.float32)

        return columns, cls(
            change=with_controls(change, 0),
            ratio=with_controls(cells.mean / baseline * np.exp(change - cells.change), 1),
            counting=with_controls(cells.count_step / baseline, 0),
            cells=np.maximum(of_cells - explained, (1 - _MAX_EXPLAINED) * of_cells)
            + np.where(own, _UNKNOWN, 1e-12).astype(np.float32),
            between=with_controls(np.maximum(tests.variance[:, kept] - cells.variance, 0), 0),
            slopes=slopes,
            n_cells=n_cells,
            relative=engine.design.size_factor_key is None,
        )


def _background_slopes(screen: Screen, columns: np.ndarray, whiten: Whitening) -> np.ndarray:
    """Return genes by the leading axes in which cells of one label and stratum differ."""
    groups = combinations(len(screen.rows), screen.target, screen.stratum)
    directions = whiten.scale[:, None] * whiten.components
    scores = screen.expression(screen.common).map(lambda _, block: block @ directions)
    scores -= pd.DataFrame(scores).groupby(groups).transform("mean").to_numpy()
    variances, rotation = np.linalg.eigh(scores.T @ scores / len(scores))
    n_axes = min(BACKGROUND_AXES, len(screen.common) // GENES_PER_AXIS)
    scores = scores @ (rotation / np.sqrt(np.maximum(variances, 1e-12)))[:, ::-1][:, :n_axes]
    weight = screen.weights(0.5)
    sums = sparse.csr_matrix(np.c_[weight, scores * weight[:, None]].T) @ screen.rates(columns)
    return (sums[1:] / np.maximum(sums[0], 1e-30)).T
