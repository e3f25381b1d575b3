"""Minibatches of cells by genes, sparse for a CPU and dense for a GPU, and the first layer's product."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.nn.functional import embedding_bag

from scident._kernels import kernel


@dataclass(frozen=True, eq=False)
class SparseRows:
    """The three arrays of CSR, with no repeated entry."""

    offsets: np.ndarray
    genes: np.ndarray
    values: np.ndarray
    n_genes: int

    @classmethod
    def from_scipy(cls, matrix: sparse.csr_matrix) -> SparseRows:
        """Wrap a canonical CSR matrix."""
        return cls(
            matrix.indptr.astype(np.int32, copy=False),
            matrix.indices.astype(np.int32, copy=False),
            matrix.data.astype(np.float32, copy=False),
            matrix.shape[1],
        )

    def run(self, start: int, stop: int) -> SparseRows:
        """Return a run of rows, whose entries are not copied."""
        offsets = self.offsets[start : stop + 1]
        entries = slice(offsets[0], offsets[-1])
        return SparseRows(offsets - offsets[0], self.genes[entries], self.values[entries], self.n_genes)

    def _matrix(self) -> sparse.csr_matrix:
        shape = len(self.offsets) - 1, self.n_genes
        return sparse.csr_matrix((self.values, self.genes, self.offsets), shape)

    @cached_property
    def with_full_row(self) -> tuple[np.ndarray, np.ndarray]:
        """The offsets and genes of these rows and of one more, which has an entry for every gene."""
        end = np.int32(len(self.genes) + self.n_genes)
        return np.append(self.offsets, end), np.append(self.genes, np.arange(self.n_genes, dtype=np.int32))

    @cached_property
    def by_gene(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The offsets and cells of the transpose of :attr:`with_full_row`, and where each entry was."""
        return _transposed(*self.with_full_row, self.n_genes)

    def to_dense(self) -> Tensor:
        """Return the full matrix."""
        return torch.from_numpy(self._matrix().toarray())

    def columns(self, genes: Tensor) -> Tensor:
        """Return these genes' part of the full matrix."""
        return torch.from_numpy(self._matrix()[:, genes.numpy()].toarray())

    def to(self, device: torch.device) -> DenseRows:
        """Send the entries to a device, and spread them out there."""
        n_cells = len(self.offsets) - 1
        cells = np.repeat(np.arange(n_cells, dtype=np.int32), np.diff(self.offsets))
        row, column, values = (send(torch.from_numpy(x), device) for x in (cells, self.genes, self.values))
        return DenseRows(values.new_zeros(n_cells, self.n_genes).index_put_((row, column), values))

    def product(self, scale: Tensor, centre: Tensor, weight: Tensor) -> Tensor:
        """Return ``(rows * scale - centre) @ weight``, differentiable in the weight."""
        return _SparseProduct.apply(weight, self, scale.numpy(), centre.numpy())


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
    """The gradient is a product of the same kind. Torch's own would be ten times slower."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, rows: SparseRows, scale: np.ndarray, centre: np.ndarray) -> Tensor:
        # The centre is one more row, which is taken off the others.
        ctx.rows = rows
        ctx.values = np.concatenate([rows.values * scale.take(rows.genes), centre])
        product = _times(*rows.with_full_row, ctx.values, weight)
        return product[:-1] - product[-1]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        offsets, cells, entries = ctx.rows.by_gene
        upstream = torch.cat([upstream, -upstream.sum(0, keepdim=True)])
        return _times(offsets, cells, ctx.values.take(entries), upstream), None, None, None


def _times(offsets: np.ndarray, columns: np.ndarray, values: np.ndarray, dense: Tensor) -> Tensor:
    """Return a CSR matrix times a dense one. Of torch's ways to do that, this is by far the quickest."""
    starts, indices, weights = map(torch.from_numpy, (offsets[:-1], columns, values))
    return embedding_bag(indices, dense.detach(), starts, mode="sum", per_sample_weights=weights)


@kernel
def _transposed(
    offsets: np.ndarray, genes: np.ndarray, n_genes: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Sort the entries by gene. Unsigned positions spare the test for a negative index."""
    ends = np.zeros(n_genes + 2, np.int32)
    for gene in genes:
        ends[np.uint32(gene + 2)] += 1
    for slot in range(2, len(ends)):
        ends[slot] += ends[slot - 1]
    cells = np.empty_like(genes)
    entries = np.empty(len(genes), np.intp)
    for cell in range(len(offsets) - 1):
        for entry in range(np.uint32(offsets[cell]), np.uint32(offsets[cell + 1])):
            next_gene = np.uint32(genes[entry] + 1)
            place = np.uint32(ends[next_gene])
            cells[place] = cell
            entries[place] = entry
            ends[next_gene] += 1
    return ends[:-1], cells, entries
