"""Checked cells, with their counts and size factors."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from scipy import sparse

from scident._rows import Matrix, read_rows
from scident._workers import each

from ._loops import row_sums

if TYPE_CHECKING:
    from ._store import Store

BLOCK_CELLS = 1024
# A buffer holds about this many stored entries, of eight bytes each.
BUFFER_ENTRIES = 2**25
_SAMPLED_CELLS = 64


def fingerprint_keys(n_genes: int) -> np.ndarray:
    """Return what each gene's count is multiplied by, in the sum that a cell's fingerprint hashes."""
    return (pd.util.hash_array(np.arange(n_genes, dtype=np.int64)) % 2**30).astype(float)


def hashed(sums: np.ndarray, size: np.ndarray) -> np.ndarray:
    """Return the fingerprints of cells with these sums and sizes."""
    return pd.util.hash_array(pd.util.hash_array(sums) ^ size.view(np.uint32))


@dataclass
class CellTable:
    """The rows of an AnnData as the model reads them.

    Attributes
    ----------
    matrix
        The counts, which are never written to.
    columns
        Where the model's genes are in ``matrix``; ``None`` if they are all there in order.
    size
        Size factor over its median at setup.
    categories, continuous
        Covariates, as level codes and standardised values.
    labels
        Position of each cell's label among the model's; -1 if it has none or a new one.
    control
        Whether each cell is a control.
    moments
        For continuous values, each feature's mean and standard deviation; ``None`` for counts.
    by_label
        Whether each label is a group of its own in training. Otherwise there are controls, and the rest.
    copy
        A run's copy of a matrix that is on disk. It is read in place of the file, for the genes.
    """

    matrix: Matrix
    columns: np.ndarray | None
    size: np.ndarray
    categories: np.ndarray
    continuous: np.ndarray
    labels: np.ndarray
    control: np.ndarray
    moments: np.ndarray | None = None
    by_label: bool = False
    copy: Store | None = None

    @classmethod
    def of_counts(cls, matrix: Matrix, columns: np.ndarray | None, moments: np.ndarray | None) -> CellTable:
        """Return a table with a size of 1, and no label or covariate."""
        n = matrix.shape[0]
        none = np.zeros((n, 0))
        return cls(
            matrix, columns, np.ones(n, np.float32), none, none, np.full(n, -1), np.zeros(n, bool), moments
        )

    @property
    def n_genes(self) -> int:
        """The number of the model's genes."""
        return self.matrix.shape[1] if self.columns is None else len(self.columns)

    @cached_property
    def capacity(self) -> int:
        """How many of these cells a buffer holds."""
        sample = self.counts(np.linspace(0, len(self.size) - 1, _SAMPLED_CELLS).astype(int))
        return max(1, BUFFER_ENTRIES * _SAMPLED_CELLS // max(sample.nnz, _SAMPLED_CELLS))

    def counts(self, rows: np.ndarray) -> sparse.csr_matrix:
        """Copy these cells' values of the model's genes."""
        if self.copy is not None:
            columns = np.arange(self.n_genes) if self.columns is None else self.columns
            if (own := self.copy.places(columns)) is not None:
                return self.copy.read_rows(rows, own)
        return read_rows(self.matrix, rows, self.columns)

    def groups(self, rows: np.ndarray) -> list[np.ndarray]:
        """Split rows into the groups that have an ELBO each."""
        if self.by_label:
            return [rows[self.labels[rows] == label] for label in np.unique(self.labels[rows])]
        return [rows[self.control[rows]], rows[~self.control[rows]]]

    def read(
        self, rows: np.ndarray, counts: sparse.csr_matrix | None = None
    ) -> tuple[sparse.csr_matrix, np.ndarray]:
        """Return these cells' counts, and ``log1p(count / size)`` for each stored entry.

        Continuous values come over their standard deviation, and again with the mean in place of NaN.
        If the rows' ``counts`` are at hand, they are not read again.
        """
        counts = self.counts(rows) if counts is None else counts
        if self.moments is not None:
            mean, spread = self.moments[:, counts.indices]
            counts.data /= spread
            return counts, np.where(np.isnan(counts.data), mean / spread, counts.data)
        return counts, np.log(1 + counts.data / np.repeat(self.size[rows], np.diff(counts.indptr)))

    def map(self, compute: Callable[[np.ndarray], np.ndarray], rows: np.ndarray, task: str) -> np.ndarray:
        """Return what ``compute`` gives for each row. All cores take blocks, in the quickest order."""
        order = np.argsort(rows if self.copy is None else self.copy.rank[rows])
        found = np.concatenate([*each(compute, [*self.blocks(rows[order])], task, here=True)])
        return found[np.argsort(order)]

    @staticmethod
    def blocks(rows: np.ndarray, size: int = BLOCK_CELLS) -> Iterator[np.ndarray]:
        """Cut rows into runs that are small enough to read at once."""
        return (rows[start : start + size] for start in range(0, len(rows), size))

    def fingerprints(self, rows: np.ndarray) -> np.ndarray:
        """Hash each cell's counts and size. Saved models hold these, so the formula must not change."""
        keys = fingerprint_keys(self.n_genes)
        sums = self.map(lambda block: row_sums(self.counts(block), keys), rows, "Hashing the cells")
        return hashed(sums, self.size[rows])

    def shuffled(self, rows: np.ndarray) -> np.ndarray:
        """Order rows by a hash of their counts, so that no split or sample depends on a seed or the file."""
        return rows[np.argsort(self.fingerprints(rows), kind="stable")]

    def gene_moments(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each gene's mean count at size 1, and the mean and variance of its expression."""
        sums = np.zeros((3, 1))
        for block in self.blocks(np.sort(rows)):
            counts, expression = self.read(block)
            parts = counts.data, expression, expression.astype(float) ** 2
            sums = sums + [np.bincount(counts.indices, part, counts.shape[1]) for part in parts]
        mean, square = sums[1:] / len(rows)
        # Half a count keeps the logarithm of a silent gene finite.
        return (sums[0] + 0.5) / self.size[rows].sum(dtype=float), mean, np.maximum(square - mean**2, 0)
