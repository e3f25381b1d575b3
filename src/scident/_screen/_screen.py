"""A design bound to an AnnData, checked once."""

from __future__ import annotations

import re
from copy import copy
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from scident._counts import count_matrix
from scident._features import are_proteins, find_genes, gene_mask, gene_symbols
from scident._keys import MIN_TARGET_CELLS, TARGET_IDS
from scident._labels import as_list
from scident._rows import sliceable
from scident._selection import Cells
from scident._workers import each, runs

from ._cells import CellTable
from ._design import Design
from ._indicators import combinations, membership
from ._layout import MAX_INFLATION, Layout, factor, flexible, group_labels
from ._limits import Need, require_within_limits, room_for_genes
from ._loops import arrays, column_moments, rescale, row_sums
from ._sizes import gene_weights, sample_factor
from ._store import FaultyValueError, Store
from ._stream import Stream
from ._values import checked_matrix, feature_moments, given_sizes

# A continuous value x, in standard deviations, is tested as the rate 1 + x / 100. So near 1, ratios of means
# are differences, and the tests of counts serve unchanged.
CONTINUOUS_STEP = 0.01
# Cells are weighted by their size to one of these powers.
EXPONENTS = np.array([0.25, 0.5, 0.75, 1])
# The axes in which targets differ are sought among the genes that this share of the cells has.
_COMMON_SHARE = 0.01
# Samples are sized in blocks of so many pairs with a gene.
_BLOCK_PAIRS = 2**19
_MIN_LACKING = 0.1


class RateSums(NamedTuple):
    """What one pass over all cells gives for every gene's rate.

    Attributes
    ----------
    variance
        Between all cells; 0 for continuous values.
    slopes, covariance
        For the weights of each of ``EXPONENTS``: its slopes as covariates by genes, and their covariance.
    """

    variance: np.ndarray
    slopes: np.ndarray
    covariance: np.ndarray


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
    by_detection
        The positions of all genes, with the most often detected first.
    checksum
        Of the cells' counts and labels, in any order.
    cell_size
        Each cell's size factor, from its own counts. It is 1 at the median, and 0 for an empty cell.
    """

    def __init__(
        self,
        adata: AnnData,
        design: Design,
        indices: Cells = None,
        kinds: np.ndarray | None = None,
        whole: Screen | None = None,
    ):
        self._whole = whole
        super().__init__(adata, design, indices, kinds)
        self._source = _source(adata, design) if whole is None else {}
        self.var = adata.var[gene_mask(adata)]
        self.genes = gene_symbols(self.var)
        listed = zip(adata.uns.get("guide_targets", ()), adata.uns.get(TARGET_IDS, ()), strict=False)
        self._target_ids = {target: str(gene) for target, gene in listed if gene}
        self._counts = Stream(self._cells, self.rows, CellTable.counts)
        n_detected = np.full(len(self.genes), len(self.rows))
        size = np.ones(len(self.rows))
        if not design.continuous:
            sides = np.zeros((2, 3, len(self.genes)))
            for side, cells in zip(sides, (self.control, ~self.control), strict=True):
                side += self._counts.sum(lambda _, block: column_moments(block), cells, "Counting the genes")
            n_detected, self._totals, _ = sides.sum(axis=0)
            weights = self._gene_weights = gene_weights(*sides[:, 1], are_proteins=are_proteins(adata))
            size = self._counts.map(
                lambda _, block: row_sums(*arrays(block), weights), task="Measuring depth"
            )
        if design.size_factor_key is not None:
            size = given_sizes(adata, design.size_factor_key, self.rows, size > 0)
        self._has_counts = size > 0
        self.cell_size = size / np.median(size[size > 0])
        self._given_covariates = self.covariates
        self._adjust_for_depth()
        self.expressed = _at_least(n_detected, MIN_TARGET_CELLS)
        self.by_detection = np.argsort(-n_detected, kind="stable")
        common = _at_least(n_detected, max(MIN_TARGET_CELLS, _COMMON_SHARE * len(self.rows)))
        self.common = np.intersect1d(common, self.by_detection[: room_for_genes(len(self.targets))])

    def require_made_from(self, adata: AnnData) -> None:
        """Refuse an AnnData whose cells, genes or columns of the design are no longer this screen's."""
        again = "Run scident.tl.prepare again."
        if not adata.obs_names.equals(self.cell_names):
            raise ValueError(f"The screen was prepared from other cells than these. {again}")
        now = _source(adata, self.design)
        if changed := [name for name, digest in self._source.items() if now.get(name) != digest]:
            raise ValueError(f"{changed[0]} has changed since the screen was prepared. {again}")

    def _adjust_for_depth(self) -> None:
        """Guides are detected more often in deep cells, so those that lack a target are the shallower."""
        if self.moi == "high" and not self.design.continuous:
            depth = np.log(np.maximum(self.size, self.size[self._has_counts].min()))
            self.covariates = np.c_[self._given_covariates, flexible(depth[:, None])]

    def _order(self, adata: AnnData, rows: np.ndarray) -> np.ndarray:
        self._cells: CellTable = self._read(adata, rows) if self._whole is None else self._whole._cells
        fingerprints = self._cells.matrix.fingerprints[rows]
        labels = pd.util.hash_array(np.asarray(self.labels.categories, object))[self.labels.codes[rows]]
        self.checksum = f"{pd.util.hash_array(fingerprints ^ labels).sum():x}"
        return rows[np.argsort(fingerprints, kind="stable")]

    def _read(self, adata: AnnData, rows: np.ndarray) -> CellTable:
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
        genes = gene_mask(adata)
        columns = None if genes.all() else np.flatnonzero(genes)
        label = np.full(adata.n_obs, -1)
        label[rows] = self.labels.codes[rows]
        try:
            store = Store(matrix, columns, label, design)
        except FaultyValueError:
            store = None
        if store is None:
            checked_matrix(adata, design)  # says where the value is, and what to do
            raise OSError("The counts changed while they were read.")
        moments = np.array(feature_moments(matrix, columns), np.float32) if design.continuous else None
        return CellTable.of_counts(store, None, moments)

    @cached_property
    def own_genes(self) -> sparse.csr_matrix:
        """Targets by genes: those that the table of guides gives a target or, failing that, that it names."""
        parts = [(k, part) for k, label in enumerate(self.targets) for part in self.design.parts(label)]
        target = np.array([k for k, _ in parts], int)
        listed = find_genes(self.var, [self._target_ids.get(part, "") for _, part in parts])
        named = find_genes(self.var, [re.sub("(?i)_tss$", "", part) for _, part in parts])
        gene = np.where(listed >= 0, listed, named)
        return (membership(target, len(self.targets)) @ membership(gene, len(self.genes)).T).sign().tocsr()

    def split(self, adata: AnnData, key: str) -> dict[str, Screen]:
        """Return a screen for each label of a column whose cells hold something to compare."""
        design = replace(self.design, moi=self.moi)
        groups = group_labels(adata, self.design, key)[self.rows]
        screens = {}
        for name in groups.categories:
            cells = np.asarray(groups == name)
            counted = cells & self._has_counts
            if (counted & self.reference).any() and (counted & ~self.control).any():
                screens[name] = Screen(adata, design, self.rows[cells], whole=self)
        return screens

    def without(self, cells: np.ndarray) -> Screen:
        """Return the screen with the marked cells taken out of the reference."""
        screen = copy(self)
        screen.reference = self.reference & ~cells
        return screen

    def sized_by(self, parts: sparse.csr_matrix, unmixing: sparse.csr_matrix) -> Screen:
        """Return the screen with parts of the targets as its samples, so none is sized by another's effect.

        ``parts`` is parts by cells, and ``unmixing`` is from :meth:`unmixing_of`.
        """
        screen = copy(self)
        controls = self.guide_assignment[:, self.guides["is_control"].to_numpy()].T
        screen._samples = sparse.vstack([parts, controls], "csr") if self.moi == "low" else parts
        screen._sample_unmixing = unmixing
        for name in "size", "inverse_size", "rate_sums", "scaled_rates":
            vars(screen).pop(name, None)
        screen._adjust_for_depth()
        return screen

    def sizing_only(self, targets: np.ndarray, others: Screen) -> Screen:
        """Return the screen with these targets and the controls sized anew, and the rest as in another."""
        screen = copy(self)
        screen._samples = self._samples[np.r_[targets, True]]
        screen.size = np.where(screen._samples.getnnz(axis=0) > 0, screen.size, others.size)
        return screen

    @cached_property
    def _samples(self) -> sparse.csr_matrix:
        controls = sparse.csr_matrix(self.control * float(self.moi == "low"))
        return sparse.vstack([self.assignment.T, controls], "csr")

    @cached_property
    def _sample_unmixing(self) -> sparse.csr_matrix:
        return self.unmixing

    @cached_property
    def size(self) -> np.ndarray:
        """Each cell's size factor in a test: its own, times its sample's median of ratios to the reference.

        A sample is a target, or the controls, in one replicate.
        """
        if self.design.continuous or self.design.size_factor_key is not None:
            return self.cell_size
        replicate = self.replicate
        group, cell = self._samples.nonzero()
        codes = combinations(len(cell), group, replicate[cell])
        samples = sparse.csr_matrix((np.ones(len(cell)), (codes, cell)), (codes.max() + 1, len(self.rows)))
        reference = self.terms(self.cell_size)
        depth = reference.by_stratum @ np.ones(len(self.rows))
        rates = reference.by_stratum.sign() @ self._counts / np.maximum(depth, 1e-30)[:, None]
        samples = sparse.csr_matrix(samples.multiply(depth[self.stratum] > 0))
        exposure = reference.weighted(samples) @ reference.strata
        n_own = np.maximum(samples.getnnz(axis=1), 1)
        n_reference = np.maximum(exposure.sign() @ np.bincount(self.stratum, self.reference), 1)
        n_cells = 1 / (1 / n_own + 1 / n_reference)
        joint = sparse.identity(samples.shape[0], format="csr")
        if self.moi == "high":
            first = np.unique(codes, return_index=True)[1]
            joint = self._joint_excess(group[first], replicate[cell[first]], exposure, depth)
            n_cells /= np.maximum(np.abs(self._sample_unmixing.diagonal()), 1)[group[first]]
        counts = self._counts
        weights = self._gene_weights

        def factors(part: slice) -> list[float]:
            own = np.arange(part.start, part.stop)
            used = np.union1d(own, joint[part].indices)
            sums = samples[used] @ counts
            observed = sums[np.searchsorted(used, own)]
            expected = np.maximum(observed - joint[part][:, used] @ (sums - exposure[used] @ rates), 0)
            return list(map(partial(sample_factor, weights=weights), observed, expected, n_cells[part]))

        parts = runs(len(n_own), min(_BLOCK_PAIRS // len(weights), counts.groups_at_once(samples)))
        return self.cell_size * np.exp(samples.T @ np.log(np.concatenate([*each(factors, parts, "Sizing")])))

    def _joint_excess(
        self, group: np.ndarray, replicate: np.ndarray, exposure: sparse.csr_matrix, depth: np.ndarray
    ) -> sparse.csr_matrix:
        """Return samples by samples: what turns their counts' excess over all cells into each one's own.

        At high MOI the reference holds a sample's own cells, and those hold other targets. ``exposure`` is
        the summed size of samples by strata, and ``depth`` that of all cells by stratum.
        """
        own = np.maximum(exposure @ np.ones(len(depth)), 1e-30)
        lacking = np.maximum(1 - own / np.maximum(exposure.sign() @ depth, 1e-30), _MIN_LACKING)
        links = self._sample_unmixing[group][:, group].tocoo()
        weights = links.data * own[links.row] / (own * lacking)[links.col]
        # A sample that cannot be told from another has no excess of its own, and keeps its cells' sizes.
        weights *= np.abs(links.diagonal()[links.row]) <= MAX_INFLATION
        weights *= replicate[links.row] == replicate[links.col]
        return sparse.csr_matrix((weights, (links.row, links.col)), links.shape)

    @cached_property
    def inverse_size(self) -> np.ndarray:
        """What a rate of 1 gains in variance from counting, in each cell. Continuous values gain nothing."""
        counted = (self.size > 0) & (not self.design.continuous)
        return np.divide(1, self.size, out=np.zeros(len(self.rows)), where=counted)

    def weights(self, exponent: float) -> np.ndarray:
        """Return each cell's size to this power, with no weight for an empty cell."""
        return np.where(self.size > 0, self.size**exponent, 0)

    def rates(self, columns: np.ndarray, scale: np.ndarray | None = None) -> Stream:
        """Return ``count / size`` for these genes, times a scale for each. Its mean is free of depth.

        A missing continuous value reads as its stratum's reference does, so that it is no sign of an effect.
        """
        table = self._table(columns, self.size)
        if table.moments is None:
            return Stream(table, self.rows, partial(_count_rates, scale))
        stratum = np.zeros(len(table.size), int)
        stratum[self.rows] = self.stratum
        read = partial(_continuous_rates, scale, self._reference_means[:, columns], stratum)
        return Stream(table, self.rows, read)

    def mean_rates(self, columns: np.ndarray) -> np.ndarray:
        """Return these genes' mean :meth:`rates`, with cells weighted by their size."""
        if self.design.continuous:
            return (sparse.csr_matrix(self.size) @ self.rates(columns))[0] / self.size.sum()
        return self._totals[columns] / self.size.sum()

    @cached_property
    def _reference_means(self) -> np.ndarray:
        """Strata by features: the mean of the standardised values that are not missing."""
        assert self._cells.moments is not None
        mean, spread = self._cells.moments
        member = self.terms().by_stratum.tocsc()
        sums = np.zeros((2, member.shape[0], len(mean)))
        for part, block in self._counts.blocks():
            values = (block.toarray() - mean) / spread
            sums += member[:, part] @ np.nan_to_num(values), member[:, part] @ np.isfinite(values)
        return sums[0] / np.maximum(sums[1], 1)

    @cached_property
    def rate_sums(self) -> RateSums:
        """These do not depend on the reference."""
        n_genes = len(self.genes)
        n_covariates = self.covariates.shape[1]
        covariance = np.zeros((len(EXPONENTS), n_covariates, n_covariates))
        dtype = float if self.design.continuous else np.float32
        weights = np.zeros((len(self.rows), len(EXPONENTS), n_covariates), dtype)
        for k, exponent in enumerate(EXPONENTS if n_covariates else ()):
            reference = self.terms(self.weights(exponent))
            weights[:, k] = reference.slopes.T
            covariance[k] = reference.gram / reference.weight.sum()

        def summed(part: np.ndarray, block: sparse.csr_matrix) -> np.ndarray:
            slopes = (
                block.T @ weights[part].reshape(len(part), -1) if n_covariates else np.zeros((n_genes, 0))
            )
            return np.vstack([column_moments(block), slopes.T])

        sums = self.rates(np.arange(n_genes)).sum(summed, task="Fitting the genes")
        _, mean, square = sums[:3] / len(self.rows) * (not self.design.continuous)
        return RateSums(square - mean**2, sums[3:].reshape(len(EXPONENTS), n_covariates, n_genes), covariance)

    @property
    def _scale(self) -> np.ndarray:
        return (1 + self.rate_sums.variance[self.common]) ** -0.5

    @cached_property
    def scaled_rates(self) -> Stream:
        """The common genes' rates over the root of one plus their variance, so that none dominates."""
        return self.rates(self.common, self._scale)

    def scaled_slopes(self, exponent: float) -> np.ndarray:
        """Return the slopes of :attr:`scaled_rates`, with the weights of one of ``EXPONENTS``."""
        return self.rate_sums.slopes[EXPONENTS.searchsorted(exponent)][:, self.common] * self._scale

    def expression(self, columns: np.ndarray) -> Stream:
        """Return ``log1p(count / size)`` for these genes, with size factors that know no label."""
        return Stream(self.cells(columns), self.rows)

    def cells(self, columns: np.ndarray) -> CellTable:
        """Return the counts of these genes, with those size factors."""
        return self._table(columns, self.cell_size)

    def _table(self, columns: np.ndarray, size: np.ndarray) -> CellTable:
        sizes = np.ones(len(self._cells.size), np.float32)
        sizes[self.rows] = np.where(size > 0, size, 1)
        moments = None if self._cells.moments is None else self._cells.moments[:, columns]
        return replace(self._cells, columns=columns, size=sizes, moments=moments)


def _source(adata: AnnData, design: Design) -> dict[str, int]:
    """Hash the genes' names, and each column that the design names. Text and categories hash alike."""
    keys = [key for name, value in design.keywords.items() if "_key" in name for key in as_list(value)]
    columns = {"adata.var_names": adata.var_names}
    columns |= {f"adata.obs[{key!r}]": adata.obs[key] for key in keys if key in adata.obs}
    return {
        name: pd.util.hash_pandas_object(pd.Series(column.array).dropna()).sum()
        for name, column in columns.items()
    }


def _count_rates(scale: np.ndarray | None, cells: CellTable, rows: np.ndarray) -> sparse.csr_matrix:
    rates = cells.counts(rows)
    rescale(rates, cells.size[rows], scale)
    return rates


def _continuous_rates(
    scale: np.ndarray | None, fill: np.ndarray, stratum: np.ndarray, cells: CellTable, rows: np.ndarray
) -> sparse.csr_matrix:
    assert cells.moments is not None
    mean, spread = cells.moments
    values = cells.read(rows)[0].toarray() - mean / spread
    rates = 1 + CONTINUOUS_STEP * np.where(np.isnan(values), fill[stratum[rows]], values)
    return sparse.csr_matrix(rates if scale is None else rates * scale)


def _at_least(n_detected: np.ndarray, minimum: float) -> np.ndarray:
    """Return the genes that are detected in so many cells or, in a tiny screen, the most detected."""
    return np.flatnonzero(n_detected >= min(minimum, n_detected.max()))
