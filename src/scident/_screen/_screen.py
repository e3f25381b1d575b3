"""A design bound to an AnnData, checked once."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from scident._counts import count_matrix, matrix_name, require_no_logarithms
from scident._features import are_proteins, gene_mask, gene_symbols
from scident._keys import GENOME, LIBRARY, MIN_TARGET_CELLS
from scident._labels import as_list
from scident._passes import copies
from scident._rows import sliceable, stamp
from scident._selection import Cells

from ._aims import Aims
from ._cells import CellTable
from ._design import Design
from ._indicators import combinations
from ._layout import DEPTH, CellLabels, Layout, factor
from ._limits import Need, require_within_limits, room_for_genes
from ._loops import column_moments, row_sums
from ._plan import Plan
from ._sizes import gene_weights
from ._store import FaultyValueError, Store
from ._stream import Stream
from ._values import checked_matrix, feature_moments, given_sizes

# The axes in which targets differ are sought among the genes that this share of the cells has.
_COMMON_SHARE = 0.01
# Two cells with so many genes never have the same counts by chance. This share of copies biases a test.
_TELLING_GENES = 30
_MAX_COPIES = 0.02


class Screen(Layout):
    """A layout with its counts. It holds a copy of both, which later changes to the AnnData do not reach.

    The cells are in an order that their counts set, so that no result depends on the order of the file.
    If they are a part of a ``whole`` screen, their counts are not checked again.

    Attributes
    ----------
    var, genes
        The genes, without guides or antibodies, and the names by which they are shown.
    expressed, common
        The positions of the genes that are detected in 10 cells, and in 1% of the cells as well.
    detected, by_detection
        The share of the cells that has each gene, and the genes' positions with the largest share first.
    aims
        The targets' own genes and places.
    checksum
        Of the cells' counts and labels, in any order.
    size, is_sized_by_counts
        Each cell's size factor, which is 1 at the median and 0 for an empty cell, and whether it is measured.
    """

    def __init__(
        self,
        adata: AnnData,
        design: Design,
        indices: Cells = None,
        further: np.ndarray | None = None,
        plan: Plan | None = None,
        whole: Screen | None = None,
        all_labels: CellLabels | None = None,
    ):
        self._whole = whole
        self._is_gene: np.ndarray
        super().__init__(adata, design, indices, further, plan, all_labels)
        self._source = {} if whole or all_labels else _source(adata, design)
        self.var = adata.var[self._is_gene]
        self.genes = gene_symbols(self.var)
        self.aims: Aims = Aims(adata, self, self.var) if whole is None else whole.aims
        self._counts = Stream(self._cells, self.rows, CellTable.counts)
        n_detected = np.full(len(self.genes), len(self.rows))
        size = np.ones(len(self.rows))
        self.is_sized_by_counts = not design.continuous and design.size_factor_key is None
        if not design.continuous:
            n_detected, totals, _ = self._counts.sum(
                lambda _, x: column_moments(x), task="Counting the genes"
            )
            weights = gene_weights(totals, are_proteins=are_proteins(adata))
            size = self._counts.map(lambda _, x: row_sums(x, weights), task="Measuring depth")
        if design.size_factor_key is not None:
            size = given_sizes(adata, design.size_factor_key, self.rows, size > 0)
        self._has_counts = size > 0
        self.size = size / np.median(size[size > 0])
        if self.moi == "high" and not design.continuous:
            # Guides are detected more often in deep cells, so those that lack a target are the shallower.
            self._numbers[DEPTH] = self.log_size
        vars(self).pop("control_guides", None)
        self._follow_plan()
        self.detected = n_detected / len(self.rows)
        self.expressed = _at_least(n_detected, MIN_TARGET_CELLS)
        self.by_detection = np.lexsort([_name_ranks(self.var), -n_detected])
        common = _at_least(n_detected, max(MIN_TARGET_CELLS, _COMMON_SHARE * len(self.rows)))
        self.common = np.intersect1d(common, self.by_detection[: room_for_genes(len(self.targets))])

    def require_made_from(self, adata: AnnData) -> None:
        """Refuse an AnnData whose cells, genes, counts or design's columns are no longer this screen's."""
        again = "Run scident.tl.prepare again."
        if not adata.obs_names.equals(self.cell_names):
            raise ValueError(f"The screen was prepared from other cells than these. {again}")
        now = _source(adata, self.design)
        if changed := [name for name, digest in self._source.items() if now.get(name) != digest]:
            raise ValueError(f"{changed[0]} has changed since the screen was prepared. {again}")

    @property
    def log_size(self) -> np.ndarray:
        """The log of each cell's size. An empty cell has that of the smallest."""
        return np.log(np.maximum(self.size, self.size[self._has_counts].min()))

    def _order(self, adata: AnnData, rows: np.ndarray) -> np.ndarray:
        self._is_gene = (
            gene_mask(adata) & ~self.design.guides_among_genes(adata)
            if self._whole is None
            else self._whole._is_gene
        )
        self._cells: CellTable = self._read(adata, rows) if self._whole is None else self._whole._cells
        fingerprints = self._cells.matrix.fingerprints[rows]
        labels = pd.util.hash_array(np.asarray(self.labels.categories, object))[self.labels.codes[rows]]
        self.checksum = f"{pd.util.hash_array(fingerprints ^ labels).sum():x}"
        return rows[np.lexsort([pd.util.hash_array(adata.obs_names.to_numpy(object)[rows]), fingerprints])]

    def _read(self, adata: AnnData, rows: np.ndarray) -> CellTable:
        """Within a run, a screen of some of the cells shares the whole one's copy of the counts."""
        columns = None if self._is_gene.all() else np.flatnonzero(self._is_gene)
        stores = copies(count_matrix(adata, self.design.layer))
        store = next((x for x in stores if x.has_columns(columns)), None)
        if store is None:
            store = self._stored(adata, rows, columns)
            stores.add(store)
        moments = np.array(feature_moments(store, None, rows), np.float32) if self.design.continuous else None
        return CellTable.of_counts(store, None, moments)

    def _stored(self, adata: AnnData, rows: np.ndarray, columns: np.ndarray | None) -> Store:
        design = self.design
        labels = self.labels[rows].remove_unused_categories().categories.difference(design.control)
        n_targets = len(labels if self.moi == "low" else set().union(*map(design.parts, labels)))
        require_within_limits(len(rows), 1, n_targets)
        codes = (factor(adata, design, key, rows).codes[rows] for key in design.factor_keys)
        n_strata = combinations(len(rows), *codes).max() + 1
        matrix = sliceable(count_matrix(adata, design.layer))
        Need.of_tests(matrix, len(rows), n_targets, n_strata).require(
            f"Testing {len(rows):,} cells",
            "use fewer cores (NUMBA_NUM_THREADS), or take the targets in parts, each with the controls",
        )
        label = np.full(adata.n_obs, -1)
        label[rows] = self.labels.codes[rows]
        try:
            store = Store(matrix, columns, label, design, _name_ranks(adata.var[self._is_gene]))
        except FaultyValueError:
            store = None
        if store is None:
            checked_matrix(adata, design)  # says where the value is, and what to do
            raise OSError("The counts changed while they were read.")
        if design.allow_fractional_counts:
            require_no_logarithms(adata, design.layer)
        _require_each_cell_once(adata, store, label)
        return store

    @cached_property
    def own_genes(self) -> sparse.csr_matrix:
        """Targets by genes: those that they aim at."""
        return self.aims.own_genes(self.targets)

    @property
    def has_guides(self) -> bool:
        """Whether the design names guides, or the targets name genes."""
        return self.design.guide_key is not None or self.own_genes.nnz > 0

    @cached_property
    def neighbours(self) -> sparse.csr_matrix:
        """Targets by genes: the others that lie near those. There are none without a genome."""
        return self.aims.neighbours(self.targets)

    def split(self, adata: AnnData, key: str) -> dict[str, Screen]:
        """Return a screen for each label of a column whose cells hold something to compare."""
        groups = self.groups(adata, key)
        plan = self.plan
        if self.are_replicates(groups):
            plan = replace(plan, unit="guide", replicate_key=None, paired=None)
        screens = {}
        for name in groups.categories:
            cells = np.asarray(groups == name)
            if self.can_compare(cells):
                screens[name] = self.part(adata, cells, plan)
        return screens

    def can_compare(self, cells: np.ndarray) -> bool:
        """Say whether some of the cells hold both the reference and a target."""
        counted = self._has_counts[cells]
        return bool(self.reference[cells][counted].any() and not self.control[cells][counted].all())

    def against(self, adata: AnnData, reference: str, targets: Iterable[str]) -> Screen:
        """Return the screen of these targets' cells, with those of another target as its reference."""
        cells = self.labels[self.rows].isin([reference, *targets])
        plan = replace(self.plan, reference=reference, excluded_guides=[])
        return self.part(adata, cells, plan)

    def part(
        self, adata: AnnData, cells: np.ndarray, plan: Plan, further: np.ndarray | None = None
    ) -> Screen:
        """Return the screen of some of these cells."""
        return Screen(adata, self.design, self.rows[cells], further, plan, self, self.all_labels)

    def of_values(self, adata: AnnData, cells: np.ndarray, values: np.ndarray) -> Screen:
        """Return a screen of some of these cells, which has these continuous values in place of genes."""
        rows = self.rows[cells]
        uncounted: dict[str, Any] = {"layer": None, "size_factor_key": None, "allow_fractional_counts": False}
        design = replace(Design(**self.design.keywords), continuous=True, **uncounted)
        var = pd.DataFrame(index=[f"value {k}" for k in range(values.shape[1])])
        panel = AnnData(sparse.csr_matrix(values, dtype=np.float32), var=var)
        panel.obs = adata.obs.iloc[rows]
        return Screen(panel, design, None, self.further[rows], self.plan, None, self.all_labels.take(rows))

    def values(self, columns: np.ndarray) -> Stream:
        """Return these genes' counts, or standardised values if they are continuous."""
        read = _standardised if self.design.continuous else CellTable.counts
        return Stream(self.cells(columns), self.rows, read)

    def expression(self, columns: np.ndarray) -> Stream:
        """Return ``log1p(count / size)`` for these genes."""
        return Stream(self.cells(columns), self.rows)

    def cells(self, columns: np.ndarray) -> CellTable:
        """Return the counts of these genes, with the size factors."""
        sizes = np.ones(len(self._cells.size), np.float32)
        sizes[self.rows] = np.where(self._has_counts, self.size, 1)
        moments = None if self._cells.moments is None else self._cells.moments[:, columns]
        return replace(self._cells, columns=columns, size=sizes, moments=moments)


def _require_each_cell_once(adata: AnnData, store: Store, label: np.ndarray) -> None:
    """Copies of a cell agree perfectly, so every chance difference between labels would seem certain."""
    rows = np.flatnonzero((label >= 0) & (store.lengths >= _TELLING_GENES))
    hashes = pd.Series(store.fingerprints[rows])
    copies = rows[hashes.duplicated()]
    n_copies = np.bincount(label[copies], minlength=label.max() + 1)
    if ((n_copies > 2) & (n_copies > _MAX_COPIES * np.bincount(label[label >= 0]))).any():
        first, second = adata.obs_names[rows[hashes == store.fingerprints[copies[0]]][:2]]
        raise ValueError(
            f"{len(copies):,} cells have exactly the counts of another, as {second!r} has those of "
            f"{first!r}. They would count twice. Was a sample added twice? Keep each cell once."
        )


def column_hash(column: pd.Series | pd.Index) -> int:
    """Hash a column's values with their places. Text and categories hash alike."""
    return pd.util.hash_pandas_object(pd.Series(column.array).dropna()).sum()


def _source(adata: AnnData, design: Design) -> dict[str, object]:
    """Hash the counts, the genes' names, and each column that the design names."""
    keys = [key for name, value in design.keywords.items() if "_key" in name for key in as_list(value)]
    columns = {"adata.var_names": adata.var_names}
    columns |= {f"adata.obs[{key!r}]": adata.obs[key] for key in keys if key in adata.obs}
    hashes: dict[str, object] = {name: column_hash(column) for name, column in columns.items()}
    for key in GENOME, LIBRARY:
        hashes[f"adata.uns[{key!r}]"] = pd.util.hash_pandas_object(adata.uns.get(key, pd.Series([]))).sum()
    return hashes | {matrix_name(design.layer): stamp(count_matrix(adata, design.layer))}


def _name_ranks(var: pd.DataFrame) -> np.ndarray:
    """Return each gene's place among the sorted names, which its place in the file does not change."""
    return np.argsort(np.argsort(var.index.astype(str), kind="stable"))


def _standardised(cells: CellTable, rows: np.ndarray) -> sparse.csr_matrix:
    assert cells.moments is not None
    mean, spread = cells.moments
    return sparse.csr_matrix(cells.read(rows)[0].toarray() - mean / spread)


def _at_least(n_detected: np.ndarray, minimum: float) -> np.ndarray:
    """Return the genes that are detected in so many cells or, in a tiny screen, the most detected."""
    return np.flatnonzero(n_detected >= min(minimum, n_detected.max()))
