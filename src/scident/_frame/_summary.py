"""The cells, reduced to a sum for each label."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import pandas as pd
from scipy import sparse

from scident._effects import LabelSums
from scident._screen import CellTable, Layout, Reference, Stream, Whitening, combinations, one_hot
from scident._workers import runs

_EXACT_STEPS = 8
_SAMPLE_CELLS = 30_000
_SAMPLE_CELLS_PER_LABEL = 5
# A table of labels by genes is built in runs of this many entries. A longer one is in single precision.
_RUN_ENTRIES = 2**22


class Summary:
    """The labels' contrasts, and a sample of the cells on which to permute them.

    Cells are compared within batch, which here is a stratum of the layout, and free of the continuous
    covariates. A batch with no controls is left out. All controls count as one label, the last.

    Parameters
    ----------
    layout
        The cells' strata and covariates.
    cells, rows
        The cells, in an order that has nothing to do with their labels.
    n_labels
        The number of labels that ``cells`` can have.
    exact
        Whiten fully, as principal axes need. Programmes only start from the whitened sums.
    """

    def __init__(
        self, layout: Layout, cells: CellTable, rows: np.ndarray, n_labels: int, exact: bool = False
    ):
        place = pd.Index(layout.rows).get_indexer(rows)
        matched = np.isin(layout.stratum[place], layout.stratum[layout.control])
        self.values = Stream(cells, rows[matched])
        self.n_groups = n_labels + 1
        self.batch = np.unique(layout.stratum[place[matched]], return_inverse=True)[1]
        self.n_batches = self.batch.max() + 1
        self.group = np.where(cells.control, n_labels, cells.labels)[rows[matched]]
        self.sizes = np.bincount(self.group, minlength=self.n_groups)
        covariates = pd.DataFrame(layout.covariates[place[matched]])
        self._covariates = (covariates - covariates.groupby(self.batch).transform("mean")).to_numpy(float)
        samples = combinations(len(self.batch), self.group, self.batch)
        terms = Reference(
            self.group == n_labels, self.batch, np.ones(len(samples)), self._covariates, samples
        )
        batches = one_hot(self.batch, self.n_batches).T
        totals = sparse.vstack([batches, sparse.csr_matrix(terms.slopes)]) @ self.values
        centres = totals[: self.n_batches] / np.bincount(self.batch)[:, None]
        self._slopes = totals[self.n_batches :]
        present = np.flatnonzero(self.sizes)
        self._runs = [present[run] for run in runs(len(present), _RUN_ENTRIES // cells.n_genes)]
        precision = np.float64 if self.n_groups * cells.n_genes <= _RUN_ENTRIES else np.float32

        # Large labels are capped, and small ones, whose sums are furthest from Gaussian, keep their size.
        rank = pd.Series(self.group).groupby(self.group).cumcount().to_numpy()
        limit = max(_SAMPLE_CELLS, _SAMPLE_CELLS_PER_LABEL * n_labels)
        self._picked = np.sort(np.argsort(rank, kind="stable")[:limit])
        picked = np.isin(np.arange(len(rank)), self._picked)
        self._sample = self.values.take_as_read(picked).astype(precision, copy=False)
        member = one_hot(self.batch[self._picked], self.n_batches)
        options = (_EXACT_STEPS, False) if exact else ()
        self.whiten = Whitening(self._sample, member, *options)

        norms = self.whiten.squared_norms(self.values, self.batch)
        self._norms = norms[self._picked]
        groups = one_hot(self.group, self.n_groups).T.tocsr()
        imbalance = groups @ self._covariates

        def adjusted(run: np.ndarray) -> np.ndarray:
            return groups[run] @ self.values - imbalance[run] @ self._slopes

        self.contrasts = self._contrasts(adjusted, centres, self.group, self.batch, norms)

    def _contrasts(
        self,
        sums_of: Callable[[np.ndarray], np.ndarray],
        centres: np.ndarray,
        group: np.ndarray,
        batch: np.ndarray,
        norms: np.ndarray,
    ) -> LabelSums:
        table = (one_hot(group, self.n_groups).T @ one_hot(batch, self.n_batches)).tocsr()
        sizes = np.maximum(np.bincount(group, minlength=self.n_groups), 1)
        whitened = np.zeros((self.n_groups, centres.shape[1]), self._sample.dtype)
        for run in self._runs:
            whitened[run] = self.whiten(sums_of(run) - table[run] @ centres) / np.sqrt(sizes[run, None])
        return LabelSums(whitened, np.bincount(group, norms, self.n_groups) / sizes)

    def shuffled(self, rng: np.random.Generator) -> np.ndarray:
        """Return the sample's labels, shuffled within batch."""
        batch = self.batch[self._picked]
        group = self.group[self._picked]
        group[np.lexsort([rng.random(len(batch)), batch])] = group[np.argsort(batch, kind="stable")]
        return group

    def relabelled(self, group: np.ndarray) -> LabelSums:
        """Return the contrasts of the sample with these labels."""
        groups = one_hot(group, self.n_groups).T.tocsr()

        def sums(run: np.ndarray) -> np.ndarray:
            # A label's cells are joined into one row, whose repeated entries add up as it is made dense.
            own = groups[run]
            cells = self._sample[own.indices]
            shape = own.shape[0], cells.shape[1]
            return sparse.csr_matrix((cells.data, cells.indices, cells.indptr[own.indptr]), shape).toarray()

        return self._contrasts(sums, self.whiten.centres, group, self.batch[self._picked], self._norms)

    def project(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Take a second pass, in the few dimensions of ``weights``.

        Returns each label's mean shift from the controls of the same batches, the covariance of cells about
        their label and batch, and the controls' mean.
        """
        values = self.values.map(lambda _, block: block @ weights) - self._covariates @ (
            self._slopes @ weights
        )
        control = self.group == self.n_groups - 1
        origin = values[control].mean(axis=0)
        values -= pd.DataFrame(values[control]).groupby(self.batch[control]).mean().to_numpy()[self.batch]
        shifts = one_hot(self.group, self.n_groups).T @ values / np.maximum(self.sizes, 1)[:, None]
        values -= shifts[self.group]
        return (
            shifts[:-1],
            values.T @ values / max(len(values) - int(np.count_nonzero(self.sizes)), 1),
            origin,
        )
