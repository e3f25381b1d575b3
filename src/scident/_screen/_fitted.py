"""What a model learns about a screen at setup, and how any AnnData is then read against it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from scident._arguments import listing
from scident._counts import count_matrix
from scident._features import gene_mask
from scident._gene_names import gene_positions, require_unique_genes, selected_genes
from scident._labels import clean_labels, obs_column
from scident._passes import copy_of
from scident._rows import Matrix, by_row, on_disk, sliceable

from ._cells import CellTable
from ._design import Design
from ._layout import covariates, factor
from ._limits import require_within_limits
from ._values import checked_matrix, feature_moments, given_sizes, size_weights, weighted_totals

# The size, relative to the median, that stands in for that of a cell with no counts.
_EMPTY_SIZE = 1e-3
_LEARNED = (
    "genes",
    "labels",
    "median_size",
    "levels",
    "scales",
    "moments",
    "reference_width",
    "size_weights",
)


@dataclass(frozen=True, kw_only=True, repr=False)
class FittedDesign(Design):
    """A design with the genes, labels, levels and scales of the cells that it was set up on.

    If it names no control, every label is a group with a block of its own.

    Attributes
    ----------
    labels
        Every perturbation label, controls included, with its number of cells.
    levels
        The levels of each categorical covariate, the batch first.
    scales
        The mean and standard deviation of each continuous covariate.
    moments
        For continuous values, the features' means and their standard deviations.
    reference_width
        For a query, the width of the reference's decoder; otherwise ``None``.
    size_weights
        By gene, its weight in a cell's size factor and its share of all sizes. ``None`` stands for the plain
        total over the modelled genes, which models of format 1 were trained with.
    """

    genes: list[str]
    median_size: float
    labels: dict[str, int] = field(default_factory=dict)
    levels: dict[str, list[str]] = field(default_factory=dict)
    scales: dict[str, tuple[float, float]] = field(default_factory=dict)
    moments: list[list[float]] | None = None
    reference_width: int | None = None
    size_weights: dict[str, list[float]] | None = None

    @staticmethod
    def learn(adata: AnnData, design: Design, genes: list[str] | None = None) -> FittedDesign:
        """Check the cells and describe them. ``genes`` takes the place of the marks of ``select_genes``."""
        labels = design.read_labels(adata) if design.control else _groups(adata, design)
        everyone = np.arange(adata.n_obs)
        # Cells with no label are embedded too, so they need their covariates.
        factors = {key: factor(adata, design, key, everyone) for key in design.factor_keys}
        numbers = dict(
            zip(design.continuous_covariate_keys, covariates(adata, design, everyone).T, strict=True)
        )

        require_unique_genes(adata.var_names[gene_mask(adata)])
        columns = (
            selected_genes(adata) if genes is None else gene_positions(adata.var_names, genes, "adata lacks")
        )
        names = adata.var_names if columns is None else adata.var_names[columns]
        require_within_limits(adata.n_obs, len(names), len(labels.categories.difference(design.control)))
        matrix = checked_matrix(adata, design)
        control = labels.isin(design.control)
        weights = None
        if not design.continuous:
            weights = size_weights(adata, matrix, columns, np.c_[control, labels.notna() & ~control])
        fitted = FittedDesign(
            **design.keywords,
            genes=names.astype(str).tolist(),
            median_size=1.0,
            labels={label: int(n) for label, n in labels.value_counts().items()},
            levels={
                key: values[labels.notna()].remove_unused_categories().categories.tolist()
                for key, values in factors.items()
            },
            scales={key: (float(x.mean()), float(x.std()) or 1.0) for key, x in numbers.items()},
            moments=feature_moments(sliceable(matrix), columns, everyone) if design.continuous else None,
        )
        return fitted.with_sizes(adata, weights if design.size_factor_key is None else None)

    def with_sizes(self, adata: AnnData, weights: dict[str, list[float]] | None) -> FittedDesign:
        """Return this design with other ``size_weights``, and the median size that they give these cells."""
        design = replace(self, size_weights=weights)
        sizes = design._sizes(adata, count_matrix(adata, self.layer))[self.read_labels(adata).notna()]
        return replace(design, median_size=float(np.median(sizes[sizes > 0])))

    def with_genes(self, adata: AnnData, more: pd.Index) -> FittedDesign:
        """Return this design of counts with further genes, in the order of ``adata``."""
        if more.isin(self.genes).all():
            return self
        names = adata.var_names.astype(str)
        return replace(self, genes=names[names.isin(self.genes) | names.isin(more)].tolist())

    def _sizes(self, adata: AnnData, matrix: Matrix) -> np.ndarray:
        if self.continuous:
            return np.ones(adata.n_obs)
        table = pd.DataFrame.from_dict(
            self.size_weights or {gene: [1.0, 1.0] for gene in self.genes}, "index"
        )
        names = adata.var_names.astype(str).where(gene_mask(adata), "")
        # Where genes are missing, those that are there stand for the whole.
        present = table[1][table.index.isin(names)].sum() / table[1].sum()
        totals = weighted_totals(matrix, table[0].reindex(names, fill_value=0).to_numpy() / present)
        if self.size_factor_key is None:
            return totals
        return given_sizes(adata, self.size_factor_key, np.arange(adata.n_obs), totals > 0)

    def to_state(self) -> dict[str, Any]:
        """Return all of it as plain data, for a saved model."""
        return {"design": self.to_dict()} | {name: getattr(self, name) for name in _LEARNED}

    @staticmethod
    def from_state(state: Mapping[str, Any]) -> FittedDesign:
        """Undo :meth:`to_state`."""
        design = Design.from_dict(state["design"])
        return FittedDesign(**design.keywords, **{name: state[name] for name in _LEARNED})

    @property
    def perturbations(self) -> list[str]:
        """The labels that are not controls."""
        return [label for label in self.labels if label not in self.control]

    def columns(self, adata: AnnData) -> np.ndarray | None:
        """Return where the model's genes are, or ``None`` if they are all there in order."""
        if adata.var_names.tolist() == self.genes:
            return None
        return gene_positions(adata.var_names, self.genes, "adata lacks genes that the model was set up with")

    def _doses(self, adata: AnnData) -> pd.Series:
        """Doses stay bare numbers if the labels at setup had no unit."""
        has_units = self.doses(self.labels)["dose_unit"].ne("").any()
        return super()._doses(adata) if has_units else obs_column(adata, "dose_key", str(self.dose_key))

    def read_labels(self, adata: AnnData) -> pd.Categorical:
        """Return each cell's label, spelled as at setup. Other cells may lack some of the controls."""
        if not self.control:
            return _groups(adata, self)
        return self.vocabulary.read(self.typed_labels(adata), self.labels)

    def read(self, adata: AnnData, rows: np.ndarray, *, labelled: bool = True) -> CellTable:
        """Check an AnnData and line it up with this design, for use of the given rows. It is not changed.

        The labels are read only if ``labelled``, since the encoders do without.
        """
        matrix = by_row(checked_matrix(adata, self))
        columns = self.columns(adata)
        counts = count_matrix(adata, self.layer)
        sizes = self._sizes(adata, counts) / self.median_size
        if columns is not None and sparse.issparse(matrix):
            matrix = matrix[:, columns]
            columns = None
        labels = self.read_labels(adata) if labelled else clean_labels(np.full(adata.n_obs, np.nan))
        categories = np.zeros((adata.n_obs, len(self.levels)), np.int64)
        for codes, key in zip(categories.T, self.levels, strict=True):
            codes[:] = self._level_codes(adata, key, rows)
        mean, spread = np.reshape([*self.scales.values()], (-1, 2)).T
        return CellTable(
            matrix=matrix,
            columns=columns,
            size=np.where(sizes > 0, sizes, _EMPTY_SIZE).astype(np.float32),
            categories=categories,
            continuous=((covariates(adata, self, rows) - mean) / spread).astype(np.float32),
            labels=labels.set_categories(list(self.labels)).codes.astype(np.int64),
            control=np.asarray(labels.isin(self.control)),
            moments=np.array(self.moments, np.float32) if self.continuous else None,
            by_label=not self.control,
            copy=copy_of(counts) if on_disk(matrix) else None,
        )

    def _level_codes(self, adata: AnnData, key: str, rows: np.ndarray) -> np.ndarray:
        values = factor(adata, self, key, rows)
        codes = values.set_categories(self.levels[key]).codes
        unseen = (codes < 0) & np.isin(np.arange(len(codes)), rows)
        if unseen.any() and self.perturbation_key in adata.obs:
            # A level with no labelled cell cannot be trained on. Its cells are read as of the first level.
            unseen &= values.isin(values[self.read_labels(adata).notna()])
        if len(new := values[unseen].unique()):
            raise ValueError(
                f"adata.obs[{key!r}] has levels that the model has not seen: {listing(new)}. They need query "
                "mapping: use MOCOcVAE.load_query_data(adata, model), or train on all the cells together."
            )
        return np.maximum(codes, 0)


def _groups(adata: AnnData, design: Design) -> pd.Categorical:
    return clean_labels(obs_column(adata, "group_key", design.perturbation_key))
