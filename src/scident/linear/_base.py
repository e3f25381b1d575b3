"""What the linear estimators share: their checks, and the way to and from an AnnData."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from anndata import AnnData
from numpy.typing import ArrayLike
from scipy import sparse
from sklearn.base import TransformerMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted, validate_data
from tqdm.auto import trange

from scident._arguments import listing, require_whole
from scident._counts import checked_counts, checked_values, looks_like_counts
from scident._gene_names import gene_positions, require_unique_genes, selected_genes
from scident._labels import Labels, clean_labels, obs_column
from scident._rows import Matrix
from scident._saving import SavedEstimator
from scident._screen import control_labels

from ._moments import Moments, moments, project

# Loops that end within this many seconds show no progress bar.
QUIET_SECONDS = 2
_TARGET_SUM = 1e4


class Linear(TransformerMixin, SavedEstimator):
    """An estimator that maps rows by ``(X - mean_) @ weights_``."""

    _key: ClassVar[str]
    mean_: np.ndarray
    weights_: np.ndarray
    components_: np.ndarray

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.allow_nan = True
        return tags

    def transform(self, X: Matrix) -> np.ndarray:
        """Return each row's coordinates. No label is needed."""
        check_is_fitted(self)
        return project(self._checked(X), self.mean_, self.weights_)

    def embed(self, adata: AnnData, *, key_added: str | None = None) -> None:
        """Put every cell's coordinates in ``obsm["X_" + key]``, and the components in ``varm[key]``.

        The key is ``cpca``, ``pcpca``, ``msfa`` or ``fixed_fa``, unless ``key_added`` names another. Genes
        are matched by name, and read as :meth:`fit_anndata` read them.
        """
        check_is_fitted(self, "genes_", msg="Call fit_anndata first, which records the genes.")
        key, coordinates = key_added or self._key, self.transform(self._read(adata))
        components = pd.DataFrame(self.components_.T, self.genes_).reindex(adata.var_names).to_numpy()
        adata.obsm, adata.varm = {**adata.obsm, f"X_{key}": coordinates}, {**adata.varm, key: components}

    def _checked(self, X: Matrix, reset: bool = False, **options: Any) -> Matrix:
        if reset:
            self.__dict__.pop("genes_", None)
        kinds = {"accept_sparse": "csr", "dtype": [np.float64, np.float32], "ensure_all_finite": "allow-nan"}
        return validate_data(self, X, reset=reset, **kinds, **options)

    def _require_room(self, **sizes: int) -> None:
        require_whole(1, **sizes)
        if sum(sizes.values()) > self.n_features_in_:
            asked = " and ".join(f"{name}={size}" for name, size in sizes.items())
            raise ValueError(f"{asked} is too many for n_features={self.n_features_in_}. Ask for fewer.")

    def _fit_cells(self, adata: AnnData, layer: str | None, normalize: bool | None, fit: Any) -> Self:
        matrix, columns = checked_values(adata, layer), selected_genes(adata)
        require_unique_genes(adata.var_names)
        if normalize is None and looks_like_counts(matrix):
            raise ValueError(
                "The values look like raw counts, and a linear model needs normalised ones. Pass "
                "normalize=True to take log1p of counts per 10,000, or normalize=False to leave them."
            )
        genes = np.array(adata.var_names if columns is None else adata.var_names[columns], object)
        fit(_values(adata, layer, genes, bool(normalize)))
        self.genes_, self.layer_, self.normalize_ = genes, layer or "", bool(normalize)
        self.embed(adata)
        return self

    def _read(self, adata: AnnData) -> Matrix:
        return _values(adata, self.layer_ or None, self.genes_, self.normalize_)


class TargetAndBackground(Linear):
    """An estimator of what a target varies in, and a background does not."""

    def fit_anndata(
        self,
        adata: AnnData,
        *,
        perturbation_key: str,
        control: Labels,
        layer: str | None = None,
        normalize: bool | None = None,
    ) -> Self:
        """Fit perturbed cells against controls, on the selected genes, and :meth:`embed` all cells.

        With ``normalize=True``, counts are scaled to 10,000 over those genes, and ``log1p`` is taken. If the
        values are raw counts, ``normalize`` must be set: pass ``False`` to use them as they are.
        """
        labels, controls = control_labels(adata, perturbation_key, control)
        is_control = np.asarray(labels.isin(controls))
        target = np.asarray(labels.notna()) & ~is_control
        return self._fit_cells(
            adata, layer, normalize, lambda x: self.fit(x[target], background=x[is_control])
        )

    def _moments(self, X: Matrix, background: Matrix | None) -> tuple[Moments, np.ndarray]:
        """Return the target's moments, and the background's covariance, which is zero if there is none."""
        target = moments(self._checked(X, reset=True, ensure_min_samples=2))
        self._require_room(n_components=self.n_components)
        if background is None:
            return target, np.zeros_like(target.covariance)
        return target, moments(self._checked(background, ensure_min_samples=2)).covariance


class Grouped(Linear):
    """An estimator of several groups, fitted by expectation maximisation."""

    max_iter: int
    tol: float

    def fit_anndata(
        self, adata: AnnData, *, group_key: str, layer: str | None = None, normalize: bool | None = None
    ) -> Self:
        """Fit the cells that have a group, on the selected genes, and :meth:`embed` all cells.

        With ``normalize=True``, counts are scaled to 10,000 over those genes, and ``log1p`` is taken. If the
        values are raw counts, ``normalize`` must be set: pass ``False`` to use them as they are.
        """
        labels = clean_labels(obs_column(adata, "group_key", group_key))
        return self._fit_cells(adata, layer, normalize, lambda x: self.fit(x, labels))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        return tags

    def _groups(self, X: Matrix, y: ArrayLike | None, reset: bool = False) -> dict[str, Moments]:
        """Return each group's moments. Rows with no group are left out."""
        X = self._checked(X, reset=reset, ensure_min_samples=1 + reset)
        labels = self._labels(y, X.shape[0])
        if not len(labels.categories):
            raise ValueError("y gives no row a group.")
        overall = np.ravel(X.mean(axis=0)) if sparse.issparse(X) else pd.DataFrame(X).mean().to_numpy()
        return {
            name: moments(X[np.asarray(labels == name)], np.nan_to_num(overall)) for name in labels.categories
        }

    def _labels(self, y: ArrayLike | None, n_rows: int) -> pd.Categorical:
        if y is None:
            raise ValueError(f"{type(self).__name__} requires y to be passed, but the target y is None.")
        if len(labels := clean_labels(np.ravel(np.asarray(y, object)))) != n_rows:
            raise ValueError(f"y has {len(labels)} groups for {n_rows} rows. Pass one for each.")
        return labels

    def _positions(self, names: Any) -> np.ndarray:
        positions = pd.Index(self.groups_).get_indexer(list(names))
        if (positions < 0).any():
            raise ValueError(f"y has groups that were not fitted: {listing(set(names) - set(self.groups_))}.")
        return positions

    def _iterate(self, steps: Iterator[float]) -> None:
        """Take steps, each of which yields the mean log likelihood, until it stops rising."""
        require_whole(1, max_iter=self.max_iter)
        values = [-np.inf]
        for _ in trange(self.max_iter, desc="Fitting", delay=QUIET_SECONDS, leave=False):
            values.append(next(steps))
            if values[-1] - values[-2] < self.tol * self.n_features_in_:
                break
        else:
            warnings.warn(
                f"No convergence in max_iter={self.max_iter} steps. Raise it.", ConvergenceWarning, 3
            )
        self.log_likelihoods_, self.n_iter_ = np.array(values[1:]), len(values) - 1


def _values(adata: AnnData, layer: str | None, genes: np.ndarray, normalize: bool) -> Matrix:
    matrix = (
        checked_counts(adata, layer, allow_fractional=True) if normalize else checked_values(adata, layer)
    )
    matrix = matrix if sparse.issparse(matrix) else matrix[:]
    if adata.var_names.tolist() != genes.tolist():
        matrix = matrix[:, gene_positions(adata.var_names, genes, "adata lacks genes that were fitted")]
    if not normalize:
        return sparse.csr_matrix(matrix) if sparse.issparse(matrix) else np.asarray(matrix)
    matrix = sparse.csr_matrix(matrix, dtype=np.float32)
    return (sparse.diags(_TARGET_SUM / np.maximum(np.ravel(matrix.sum(axis=1)), 1e-12)) @ matrix).log1p()
