"""Whitening by a diagonal plus a low rank, which needs no genes-by-genes matrix."""

from __future__ import annotations

from copy import copy

import numpy as np
from scipy import sparse

from scident._rows import slicer
from scident._workers import each, runs

from ._indicators import dense, one_hot
from ._loops import add_quadratic, arrays, column_moments
from ._stream import Stream

_RANK = 50
_BLOCK_ENTRIES = 2**21
# This share of the mean variance is added to each gene's, so that no single count can make an axis.
_VARIANCE_FLOOR = 0.05


class Whitening:
    """Scales genes to unit variance, then shrinks the leading principal components to the rest's level.

    Parameters
    ----------
    sample
        Cells by genes, sparse or dense. Products are taken in its precision.
    batch
        Cells by batches, one-hot, if there are several. Variance is measured within batch.
    n_steps
        Of the power iteration that finds the components. A test is valid even if it has not converged.
    to_edge
        Shrink only as far as the largest component that noise would have. With more genes than cells, an
        effect that is a leading component would otherwise end up smaller than noise.

    Attributes
    ----------
    centres
        Each batch's mean.
    """

    def __init__(
        self,
        sample: sparse.csr_matrix | np.ndarray,
        batch: sparse.csr_matrix | None = None,
        n_steps: int = 3,
        to_edge: bool = True,
    ):
        n_cells, n_genes = sample.shape
        member = one_hot(np.zeros(n_cells, int), 1) if batch is None else batch
        sums = dense(member.T.astype(sample.dtype) @ sample)
        self.centres = centres = sums / np.maximum(member.getnnz(axis=0), 1)[:, None]
        squares = (
            column_moments(sample)[2]
            if sparse.issparse(sample)
            else np.square(sample).sum(axis=0, dtype=float)
        )
        variance = np.maximum(squares - member.getnnz(axis=0) @ centres**2, 0) / n_cells
        self.scale = (variance + _VARIANCE_FLOOR * variance.mean() + 1e-12) ** -0.5

        parts = runs(n_cells, _BLOCK_ENTRIES * n_cells // max(sample.size, 1))
        read = slicer(sample)

        def covariance_times(block: np.ndarray) -> np.ndarray:
            scaled = self.scale[:, None] * block
            origins = centres @ scaled
            scaled = np.ascontiguousarray(scaled, sample.dtype)

            def of_cells(part: slice) -> np.ndarray:
                rows = read(part.start, part.stop)
                return rows.T @ (rows @ scaled - member[part] @ origins).astype(sample.dtype)

            total = sum(each(of_cells, parts, "Whitening", here=True), np.zeros(scaled.shape))
            return self.scale[:, None] * total / n_cells

        # With few cells, the leading components are those cells and not a property of the genes.
        rank = max(1, min(_RANK, n_genes, n_cells // 20))
        # The start is drawn for the genes in the order of their variances, so their own order has no say.
        basis = np.random.default_rng(0).normal(size=(n_genes, rank))[np.argsort(np.argsort(variance))]
        for _ in range(n_steps):
            basis = np.linalg.qr(covariance_times(basis))[0]
        values, rotation = np.linalg.eigh(basis.T @ covariance_times(basis))
        rest = (
            max(values[0], 1e-6)
            if rank == n_genes
            else (variance @ self.scale**2 - values.sum()) / (n_genes - rank)
        )
        rest = max(rest, min(values[0] / 2, 1.0), 1e-6)
        self.scale /= np.sqrt(rest)
        self.components = basis @ rotation
        level = rest * (1 + to_edge * np.sqrt(n_genes / n_cells)) ** 2
        self.shrinkage = 1 - np.sqrt(level / np.maximum(values, level))

    def in_single_precision(self) -> Whitening:
        """Return the same whitening, for rows that are to stay in single precision."""
        other = copy(self)
        vars(other).update({name: values.astype(np.float32) for name, values in vars(self).items()})
        return other

    def _shrink(self, rows: np.ndarray) -> np.ndarray:
        return rows - (rows @ self.components * self.shrinkage) @ self.components.T

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        """Whiten rows of expression."""
        return self._shrink(rows * self.scale)

    def weights(self, directions: np.ndarray) -> np.ndarray:
        """Turn rows in the whitened space into the gene weights, as columns, that project on them."""
        return (self._shrink(directions) * self.scale).T

    def squared_norms(self, values: Stream, batch: np.ndarray) -> np.ndarray:
        """Return the squared length of each whitened row of ``values - centres[batch]``."""
        centres = self.centres
        precision = self.scale**2
        directions = self.scale[:, None] * self.components
        pulls = -2 * centres * precision
        offsets = centres**2 @ precision
        origins = centres @ directions
        factor = np.ascontiguousarray(directions, values.read(np.zeros(1, int)).dtype)
        removed = 1 - (1 - self.shrinkage) ** 2

        def compute(part: np.ndarray, block: sparse.csr_matrix) -> np.ndarray:
            along = block @ factor - origins[batch[part]]
            plain = offsets[batch[part]]
            add_quadratic(*arrays(block), precision, pulls, batch[part], plain)
            return plain - along**2 @ removed

        return values.map(compute, task="Measuring the cells")
