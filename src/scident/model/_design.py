"""What setup learns about a screen, and how any AnnData is then read against it."""

from __future__ import annotations

import logging
import warnings
from dataclasses import dataclass

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from scident._checks import (
    Cells,
    Labels,
    as_list,
    by_row,
    cell_positions,
    clean_labels,
    complete_labels,
    control_labels,
    gene_positions,
    listing,
    numeric_column,
    obs_column,
    require_unique_genes,
    require_within_limits,
    selected_genes,
)
from scident.train import MIN_GROUP, CellTable

from ._values import cell_sizes, checked_matrix, feature_moments

logger = logging.getLogger(__name__)

# The size, relative to the median, that stands in for that of a cell with no counts.
_EMPTY_SIZE = 1e-3
# Every step takes a batch of each group, and MGDA compares all pairs of them.
_MAX_GROUPS = 50
# What stands for the empty place of a pair, besides the control labels.
_FILLERS = ("", "control", "ctrl")


@dataclass(frozen=True)
class Design:
    """The roles of an AnnData's columns, and their levels and scales. It holds plain data only.

    Attributes
    ----------
    labels
        Every perturbation label, controls included, with its number of cells.
    levels
        The levels of each categorical covariate, the batch first.
    scales
        The mean and standard deviation of each continuous covariate.
    confounded
        The labels that share no level of some covariate with the controls, and that covariate.
    control
        The labels of the controls. If there are none, every label is a group with a block of its own.
    moments
        For continuous values, the features' means and their standard deviations; ``None`` for counts.
    reference_width
        For a query, the width of the reference's decoder; otherwise ``None``.
    """

    genes: list[str]
    layer: str | None
    allow_fractional_counts: bool
    perturbation_key: str
    labels: dict[str, int]
    control: list[str]
    batch_key: str | None
    size_factor_key: str | None
    median_size: float
    levels: dict[str, list[str]]
    scales: dict[str, tuple[float, float]]
    confounded: dict[str, str]
    guide_key: str | None = None
    pair_separator: str = "+"
    moments: list[list[float]] | None = None
    reference_width: int | None = None

    @classmethod
    def learn(
        cls,
        adata: AnnData,
        *,
        perturbation_key: str,
        control: Labels,
        layer: str | None,
        batch_key: str | None,
        size_factor_key: str | None,
        categorical_covariate_keys: Labels | None,
        continuous_covariate_keys: Labels | None,
        allow_fractional_counts: bool,
        guide_key: str | None = None,
        pair_separator: str = "+",
        continuous: bool = False,
        grouped: bool = False,
        genes: list[str] | None = None,
    ) -> Design:
        """Check a screen and describe it. If it is ``grouped``, there are no controls.

        ``genes`` takes the place of the marks of ``select_genes``.
        """
        if grouped:
            labels, controls = clean_labels(obs_column(adata, "group_key", perturbation_key)), list[str]()
        else:
            labels, controls = control_labels(adata, perturbation_key, control)
        if continuous and (size_factor_key is not None or allow_fractional_counts):
            raise ValueError("size_factor_key and allow_fractional_counts are for counts. Leave them out.")
        if guide_key is not None:
            obs_column(adata, "guide_key", guide_key)
        if not isinstance(pair_separator, str) or not pair_separator:
            raise ValueError(f"pair_separator={pair_separator!r} is not usable. Pass text, such as '+'.")
        is_control, labelled = np.asarray(labels.isin(controls)), labels.codes >= 0
        _require_groups(labels[labelled], controls, f"adata.obs[{perturbation_key!r}]")

        categorical, numeric = as_list(categorical_covariate_keys), as_list(continuous_covariate_keys)
        keys = pd.Index([perturbation_key, *as_list(batch_key), *categorical, *numeric])
        if keys.has_duplicates:
            raise ValueError(
                f"The column {keys[keys.duplicated()][0]!r} is given two roles. Keep one of them."
            )
        factors = {key: _factor(adata, key, batch_key) for key in [*as_list(batch_key), *categorical]}
        numbers = {key: numeric_column(adata, "continuous_covariate_keys", key) for key in numeric}

        require_unique_genes(adata.var_names)
        columns = (
            selected_genes(adata) if genes is None else gene_positions(adata.var_names, genes, "adata lacks")
        )
        n_genes = adata.n_vars if columns is None else len(columns)
        require_within_limits(adata.n_obs, n_genes, len(labels.categories) - len(controls))
        matrix = checked_matrix(adata, layer, allow_fractional_counts, continuous)
        sizes = np.ones(1) if continuous else cell_sizes(adata, matrix, columns, size_factor_key)[labelled]
        if not sizes.any():
            raise ValueError("Every cell has a count of zero for every gene. Load the raw counts.")
        return cls(
            genes=(adata.var_names if columns is None else adata.var_names[columns]).astype(str).tolist(),
            layer=layer,
            allow_fractional_counts=allow_fractional_counts,
            perturbation_key=perturbation_key,
            labels={label: int(n) for label, n in labels.value_counts().items()},
            control=controls,
            batch_key=batch_key,
            size_factor_key=size_factor_key,
            median_size=float(np.median(sizes[sizes > 0])),
            levels={
                key: factor[labelled].remove_unused_categories().categories.tolist()
                for key, factor in factors.items()
            },
            scales={key: (float(x.mean()), float(x.std()) or 1.0) for key, x in numbers.items()},
            confounded={
                label: key
                for key, factor in factors.items()
                for label in _unmatched(labels, factor, is_control)
            },
            guide_key=guide_key,
            pair_separator=pair_separator,
            moments=feature_moments(matrix, columns) if continuous else None,
        )

    @classmethod
    def of_genes(
        cls,
        genes: list[str],
        layer: str | None,
        allow_fractional: bool,
        size_key: str | None,
        median_size: float,
        moments: list[list[float]] | None,
    ) -> Design:
        """Return a design that reads counts and sizes, and no label."""
        return cls(
            genes,
            layer,
            allow_fractional,
            "",
            {},
            [],
            None,
            size_key,
            median_size,
            {},
            {},
            {},
            moments=moments,
        )

    @property
    def perturbations(self) -> list[str]:
        """The labels that are not controls."""
        return [label for label in self.labels if label not in self.control]

    def parts(self, label: str) -> frozenset[str]:
        """Return the targets that a label names: two for ``A+B``, and one for ``A`` or ``A+ctrl``."""
        fillers = {part.strip() for name in self.control for part in name.split(self.pair_separator)}
        parts = {part.strip() for part in label.split(self.pair_separator)}
        return frozenset(part for part in parts - fillers if part.casefold() not in _FILLERS)

    def require_counts(self, analysis: str) -> None:
        """Refuse continuous values, for which fold changes mean nothing."""
        if self.moments is not None:
            raise ValueError(
                f"{analysis} reports fold changes, and needs a model of counts. For continuous values, use "
                "tl.hits, and the differences of get_normalized_expression."
            )

    def announce(self, n_cells: int) -> None:
        """Tell the user of cells with no label, and of confounded labels."""
        if n_unlabelled := n_cells - sum(self.labels.values()):
            logger.warning(
                "%d of %d cells have no label in %r. They are left out of training, and still embedded.",
                n_unlabelled,
                n_cells,
                self.perturbation_key,
            )
        if self.confounded:
            keys, other = (
                listing(dict.fromkeys(self.confounded.values())),
                "control" if self.control else "other group",
            )
            warnings.warn(
                f"Confounded design: no {other} shares a level of {keys} with {listing(self.confounded)}. "
                "These effects are not estimable, since the model may credit them to that covariate. Add "
                "matched cells, or leave the covariate out and accept that the effects include it.",
                stacklevel=3,
            )

    def columns(self, adata: AnnData) -> np.ndarray | None:
        """Return where the model's genes are, or ``None`` if they are all there in order."""
        if adata.var_names.tolist() == self.genes:
            return None
        return gene_positions(adata.var_names, self.genes, "adata lacks genes that the model was set up with")

    def read_labels(self, adata: AnnData) -> pd.Categorical:
        """Return each cell's perturbation as clean text."""
        return clean_labels(
            obs_column(adata, "perturbation_key" if self.control else "group_key", self.perturbation_key)
        )

    def read(self, adata: AnnData, rows: np.ndarray, *, labelled: bool = True) -> CellTable:
        """Check an AnnData and line it up with this design, for use of the given rows. It is not changed.

        The labels are read only if ``labelled``, since the encoders do without.
        """
        matrix = by_row(
            checked_matrix(adata, self.layer, self.allow_fractional_counts, self.moments is not None)
        )
        columns = self.columns(adata)
        if columns is not None and sparse.issparse(matrix):
            matrix, columns = matrix[:, columns], None
        sizes = np.ones(adata.n_obs)
        if self.moments is None:
            sizes = cell_sizes(adata, matrix, columns, self.size_factor_key) / self.median_size
        labels = self.read_labels(adata) if labelled else clean_labels(np.full(adata.n_obs, np.nan))
        categories = np.zeros((adata.n_obs, len(self.levels)), np.int64)
        for codes, key in zip(categories.T, self.levels, strict=True):
            codes[:] = self._level_codes(adata, key, rows)
        continuous = np.zeros((adata.n_obs, len(self.scales)), np.float32)
        for values, (key, (mean, spread)) in zip(continuous.T, self.scales.items(), strict=True):
            values[:] = (numeric_column(adata, "continuous_covariate_keys", key) - mean) / spread
        return CellTable(
            matrix=matrix,
            columns=columns,
            size=np.where(sizes > 0, sizes, _EMPTY_SIZE).astype(np.float32),
            categories=categories,
            continuous=continuous,
            labels=labels.set_categories(list(self.labels)).codes.astype(np.int64),
            control=np.asarray(labels.isin(self.control)),
            moments=None if self.moments is None else np.array(self.moments, np.float32),
            by_label=not self.control,
        )

    def read_labelled(self, adata: AnnData, indices: Cells) -> tuple[CellTable, np.ndarray]:
        """Read the chosen cells that have a label, to fit on.

        Their rows come shuffled by a hash of their counts, so that a split or a sample of them depends
        neither on a seed nor on the order of the file.
        """
        labels = self.read_labels(adata)
        rows = np.unique(cell_positions(adata.obs_names, indices))
        rows = rows[labels.codes[rows] >= 0]
        cells = self.read(adata, rows)
        if len(new := labels[rows][cells.labels[rows] < 0].unique()):
            raise ValueError(
                f"The labels {listing(new)} were not there at setup. Set up a new model for them."
            )
        _require_groups(
            labels[rows].set_categories(list(self.labels)), self.control, "The selection of cells"
        )
        return cells, rows[np.argsort(cells.fingerprints(rows), kind="stable")]

    def _level_codes(self, adata: AnnData, key: str, rows: np.ndarray) -> np.ndarray:
        factor = _factor(adata, key, self.batch_key)
        codes = factor.set_categories(self.levels[key]).codes
        if len(new := factor[rows][codes[rows] < 0].unique()):
            raise ValueError(
                f"adata.obs[{key!r}] has levels that the model has not seen: {listing(new)}. They need query "
                "mapping: use MOCOcVAE.load_query_data(adata, model), or train on all the cells together."
            )
        return codes


def _require_groups(labels: pd.Categorical, controls: list[str], where: str) -> None:
    """Refuse groups with too few cells to train and validate on."""
    if not controls:
        counts = labels.value_counts()
        if not 2 <= len(counts) <= _MAX_GROUPS:
            raise ValueError(f"{where} gives {len(counts)} groups. Name a column with 2 to {_MAX_GROUPS}.")
        if len(small := counts.index[counts < MIN_GROUP]):
            raise ValueError(
                f"{where} gives under {MIN_GROUP} cells of {listing(small)}. Merge or drop them."
            )
        return
    is_control = labels.isin(controls)
    n_control, n_perturbed = int(is_control.sum()), int((~is_control).sum())
    if min(n_control, n_perturbed) < MIN_GROUP:
        raise ValueError(
            f"{where} gives {n_control} control and {n_perturbed} perturbed cells; each group needs "
            f"{MIN_GROUP} or more. Check the labels named in control."
        )


def _unmatched(labels: pd.Categorical, factor: pd.Categorical, is_control: np.ndarray) -> pd.Index:
    """Return the labels that share no level with the controls or, if there are none, with another label."""
    if is_control.any():
        matched = factor.isin(factor[is_control])
    else:
        matched = pd.Series(labels).groupby(factor.codes).transform("nunique").to_numpy() > 1
    return labels.categories.difference(labels[matched].dropna())


def _factor(adata: AnnData, key: str, batch_key: str | None) -> pd.Categorical:
    return complete_labels(adata, "batch_key" if key == batch_key else "categorical_covariate_keys", key)
