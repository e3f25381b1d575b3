"""Whitening by a diagonal plus a low rank, which needs no genes-by-genes matrix."""

from __future__ import annotations

import numpy as np
from scipy import sparse

from ._stream import Stream

_RANK = 50
# This share of the mean variance is added to each gene's, so that no single count can make an axis.
_VARIANCE_FLOOR = 0.05


class Whitening:
    """Scales genes to unit variance, then shrinks the leading principal components to the rest's level.

    Parameters
    ----------
    sample
        Cells by genes.
    member, centres
        Cells by batches, one-hot, and each batch's mean. Variance is measured within batch.
    n_steps
        Of the power iteration that finds the components.
    to_edge
        Shrink only as far as the largest component that noise would have. With more genes than cells, an
        effect that is a leading component would otherwise end up smaller than noise.
    """

    def __init__(
        self,
        sample: sparse.csr_matrix,
        member: sparse.csr_matrix,
        centres: np.ndarray,
        n_steps: int = 8,
        to_edge: bool = False,
    ):
        n_cells, n_genes = sample.shape
        squares = np.bincount(sample.indices, sample.data.astype(float) ** 2, n_genes)
        variance = np.maximum(squares - member.getnnz(axis=0) @ centres**2, 0) / n_cells
        self.scale = (variance + _VARIANCE_FLOOR * variance.mean() + 1e-12) ** -0.5

        def covariance_times(block: np.ndarray) -> np.ndarray:
            scaled = self.scale[:, None] * block
            return (
                self.scale[:, None] * (sample.T @ (sample @ scaled - member @ (centres @ scaled))) / n_cells
            )

        # With few cells, the leading components are those cells and not a property of the genes.
        rank = max(1, min(_RANK, n_genes, n_cells // 20))
        basis = np.random.default_rng(0).normal(size=(n_genes, rank))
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

    def _shrink(self, rows: np.ndarray) -> np.ndarray:
        return rows - (rows @ self.components * self.shrinkage) @ self.components.T

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        """Whiten rows of expression."""
        return self._shrink(rows * self.scale)

    def weights(self, directions: np.ndarray) -> np.ndarray:
        """Turn rows in the whitened space into the gene weights, as columns, that project on them."""
        return (self._shrink(directions) * self.scale).T

    def squared_norms(self, values: Stream, centres: np.ndarray, batch: np.ndarray) -> np.ndarray:
        """Return the squared length of each whitened row of ``values - centres[batch]``, sparsely."""
        precision, directions = self.scale**2, self.scale[:, None] * self.components
        pulls, offsets, origins = 2 * centres * precision, centres**2 @ precision, centres @ directions

        def compute(part: np.ndarray, block: sparse.csr_matrix) -> np.ndarray:
            entries = np.repeat(batch[part] * len(precision), np.diff(block.indptr)) + block.indices
            terms = block.data * (block.data * precision.take(block.indices) - pulls.take(entries))
            own = sparse.csr_matrix((terms, block.indices, block.indptr), block.shape)
            along = block @ directions - origins[batch[part]]
            plain = own @ np.ones(len(precision)) + offsets[batch[part]]
            return plain - along**2 @ (1 - (1 - self.shrinkage) ** 2)

        return values.map(compute)
