"""Minibatches of sparse counts, and a linear layer that never makes them dense."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from ._cpu_kernels import centred_product, centred_product_slope


class SparseRows(NamedTuple):
    """A cells-by-genes matrix as the three arrays of CSR, with no repeated entry.

    The offsets may cover only some of the entries, so that a run of rows needs no copy.
    """

    offsets: Tensor
    genes: Tensor
    values: Tensor

    @classmethod
    def from_scipy(cls, matrix: sparse.csr_matrix) -> SparseRows:
        """Wrap a canonical CSR matrix."""
        return cls(
            torch.from_numpy(matrix.indptr.astype(np.int64)),
            torch.from_numpy(matrix.indices.astype(np.int32, copy=False)),
            torch.from_numpy(matrix.data.astype(np.float32, copy=False)),
        )

    def to_dense(self, n_genes: int) -> Tensor:
        """Return the full matrix."""
        n_rows = len(self.offsets) - 1
        # Entries outside the offsets land in a spare row at either end.
        row = torch.bucketize(
            torch.arange(len(self.values), device=self.values.device), self.offsets, right=True
        )
        dense = self.values.new_zeros(n_rows + 2, n_genes)
        dense[row, self.genes] = self.values
        return dense[1:-1]


def centred_matmul(rows: SparseRows, centre: Tensor, weight: Tensor) -> Tensor:
    """Return ``(rows - centre) @ weight``, differentiable in a weight of shape ``(n_genes, n_out)``."""
    if weight.is_cpu:
        return _CpuCentredMatmul.apply(weight, rows, centre)
    return (rows.to_dense(len(weight)) - centre) @ weight


class _CpuCentredMatmul(torch.autograd.Function):
    """Torch's ``embedding_bag`` sorts the entries for its backward pass, which is ten times slower."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, rows: SparseRows, centre: Tensor) -> Tensor:
        ctx.arrays, ctx.shape = [part.numpy() for part in (*rows, centre)], weight.shape
        out = weight.new_empty(len(rows.offsets) - 1, weight.shape[1])
        centred_product(*ctx.arrays, weight.detach().numpy(), out.numpy())
        return out

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        gradient = upstream.new_empty(ctx.shape)
        centred_product_slope(*ctx.arrays, upstream.contiguous().numpy(), gradient.numpy())
        return gradient, None, None
