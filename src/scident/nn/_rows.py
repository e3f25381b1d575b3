"""Minibatches of cells by genes, sparse for a CPU and dense for a GPU, and the first layer's product."""

from __future__ import annotations

from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from ._sparse_loops import centred_product, centred_product_slope


class SparseRows(NamedTuple):
    """The three arrays of CSR, with no repeated entry.

    The offsets may cover only some of the entries, so that a run of rows needs no copy.
    """

    offsets: Tensor
    genes: Tensor
    values: Tensor
    n_genes: int

    @classmethod
    def from_scipy(cls, matrix: sparse.csr_matrix) -> SparseRows:
        """Wrap a canonical CSR matrix."""
        return cls(
            torch.from_numpy(matrix.indptr.astype(np.int64)),
            torch.from_numpy(matrix.indices.astype(np.int32, copy=False)),
            torch.from_numpy(matrix.data.astype(np.float32, copy=False)),
            matrix.shape[1],
        )

    def arrays(self) -> list[np.ndarray]:
        """Return the three arrays, for the CPU's loops."""
        return [self.offsets.numpy(), self.genes.numpy(), self.values.numpy()]

    def run(self, start: int, stop: int) -> SparseRows:
        """Return a run of rows."""
        return self._replace(offsets=self.offsets[start : stop + 1])

    def to_dense(self) -> Tensor:
        """Return the full matrix."""
        # Entries outside the offsets land in a spare row at either end.
        row = torch.bucketize(
            torch.arange(len(self.values), device=self.values.device), self.offsets, right=True
        )
        dense = self.values.new_zeros(len(self.offsets) + 1, self.n_genes)
        dense[row, self.genes] = self.values
        return dense[1:-1]

    def columns(self, genes: Tensor) -> Tensor:
        """Return these genes' part of the full matrix."""
        offsets, all_genes, values = self.arrays()
        entries = slice(offsets[0], offsets[-1])
        shape = len(offsets) - 1, self.n_genes
        matrix = sparse.csr_matrix((values[entries], all_genes[entries], offsets - offsets[0]), shape)
        return torch.from_numpy(matrix[:, genes.numpy()].toarray())

    def to(self, device: torch.device) -> DenseRows:
        """Send the entries to a device, and spread them out there."""
        parts = (send(part, device) for part in (self.offsets, self.genes, self.values))
        return DenseRows(SparseRows._make([*parts, self.n_genes]).to_dense())

    def product(self, scale: Tensor, centre: Tensor, weight: Tensor) -> Tensor:
        """Return ``(rows * scale - centre) @ weight``, differentiable in the weight."""
        offsets, genes, values = self.arrays()
        return _SparseProduct.apply(
            weight, [offsets, genes, values * scale.numpy().take(genes), centre.numpy()]
        )


class DenseRows(NamedTuple):
    """A full matrix, whose shape the host knows without asking the device.

    ``precision`` is that of the first layer's product, which takes standardised values.
    """

    values: Tensor
    precision: torch.dtype = torch.float32

    def run(self, start: int, stop: int) -> DenseRows:
        """Return a run of rows."""
        return self._replace(values=self.values[start:stop])

    def to_dense(self) -> Tensor:
        """Return the full matrix."""
        return self.values

    def columns(self, genes: Tensor) -> Tensor:
        """Return these genes' part of it."""
        return self.values[:, genes]

    def to(self, device: torch.device) -> DenseRows:
        """Move the matrix."""
        return self._replace(values=send(self.values, device))

    def product(self, scale: Tensor, centre: Tensor, weight: Tensor) -> Tensor:
        """Return ``(rows * scale - centre) @ weight``."""
        return ((self.values * scale - centre).to(self.precision) @ weight.to(self.precision)).float()


Rows: TypeAlias = SparseRows | DenseRows


def send(values: Tensor, device: torch.device) -> Tensor:
    """Copy to a device. From pinned memory, the host need not wait for the work that is queued there."""
    if values.is_cpu and device.type == "cuda":
        return values.pin_memory().to(device, non_blocking=True)
    return values.to(device)


class _SparseProduct(torch.autograd.Function):
    """Torch's ``embedding_bag`` sorts the entries for its backward pass, which is ten times slower."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, arrays: list[np.ndarray]) -> Tensor:
        ctx.arrays = arrays
        ctx.shape = weight.shape
        out = weight.new_empty(len(arrays[0]) - 1, weight.shape[1])
        centred_product(*arrays, weight.detach().numpy(), out.numpy())
        return out

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        gradient = upstream.new_empty(ctx.shape)
        centred_product_slope(*ctx.arrays, upstream.contiguous().numpy(), gradient.numpy())
        return gradient, None
