"""Multi-study factor analysis."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import linalg
from sklearn.utils.validation import check_is_fitted

from scident._rows import Matrix

from ._base import Grouped
from ._moments import Moments, log_likelihood, posterior, project, top_axes

_NOISE_FLOOR = 1e-4


class MultiStudyFactorAnalysis(Grouped):
    r"""Find the factors that several groups of cells share, and those that are private to each.

    This is multi-study factor analysis (De Vito et al. 2019). A cell of group :math:`g` has
    :math:`x = \mu_g + \Phi z + \Lambda_g s + \epsilon_g`, with shared factors :math:`z`, private factors
    :math:`s`, and noise that is independent between features. Each block is identified up to a rotation.

    Parameters
    ----------
    n_shared, n_private
        The lengths of :math:`z` and :math:`s`.
    max_iter, tol
        Fitting ends when a step adds under ``tol`` to the mean log likelihood of a value.

    Attributes
    ----------
    components_, private_components_
        :math:`\Phi^\top`, and :math:`\Lambda_g^\top` for each of ``groups_``.
    means_, noise_variance_
        Groups by features.
    """

    _key = "msfa"

    def __init__(self, n_shared: int = 2, n_private: int = 2, *, max_iter: int = 2000, tol: float = 1e-7):
        self.n_shared, self.n_private, self.max_iter, self.tol = n_shared, n_private, max_iter, tol

    def fit(self, X: Matrix, y: ArrayLike) -> Self:
        """Fit to rows whose groups are ``y``."""
        groups = self._groups(X, y, reset=True)
        self._require_room(n_shared=self.n_shared, n_private=self.n_private)
        self.groups_, self.means_ = (
            np.array(list(groups), object),
            np.array([g.mean for g in groups.values()]),
        )
        shares = np.array([g.n for g in groups.values()]) / sum(g.n for g in groups.values())
        self._iterate(self._steps(list(groups.values()), shares))

        # For a row of unknown group, the groups' means and private factors are further nuisance factors.
        self.mean_, root = shares @ self.means_, np.sqrt(shares)
        nuisance = [
            *(root[:, None, None] * self.private_components_),
            root[:, None] * (self.means_ - self.mean_),
        ]
        loadings = np.vstack([self.components_, *nuisance]).T
        self.weights_ = posterior(loadings, shares @ self.noise_variance_)[0][:, : self.n_shared]
        return self

    def factors(self, X: Matrix, y: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """Return the shared and the private factors of rows whose groups are known; NaN for the others.

        :meth:`transform` gives the shared factors without the groups, a little less precisely.
        """
        check_is_fitted(self)
        X = self._checked(X)
        labels, values = (
            self._labels(y, X.shape[0]),
            np.full((X.shape[0], self.n_shared + self.n_private), np.nan),
        )
        for name, g in zip(labels.categories, self._positions(labels.categories), strict=True):
            rows, weights = (
                np.asarray(labels == name),
                posterior(self._loadings(g), self.noise_variance_[g])[0],
            )
            values[rows] = project(X[rows], self.means_[g], weights)
        return values[:, : self.n_shared], values[:, self.n_shared :]

    def _loadings(self, group: int) -> np.ndarray:
        return np.vstack([self.components_, self.private_components_[group]]).T

    def _steps(self, groups: list[Moments], shares: np.ndarray) -> Iterator[float]:
        p, variances = self.n_shared, np.array([np.diag(g.covariance) for g in groups])
        pooled = shares @ variances
        pooled = np.where(pooled > 0, pooled, 1)
        self._start([g.covariance for g in groups], np.sqrt(pooled))
        self.noise_variance_ = np.maximum(variances / 2, _NOISE_FLOOR * pooled)
        while True:
            cross, second = [], []
            for g, group in enumerate(groups):
                weights, covariance = posterior(self._loadings(g), self.noise_variance_[g])
                cross.append(group.covariance @ weights)
                second.append(covariance + weights.T @ cross[g])
            xz, zz, precision = np.array(cross), np.array(second), shares[:, None] / self.noise_variance_
            # Shared loadings solve one system for each feature, with the private ones profiled out.
            slopes = np.linalg.solve(zz[:, p:, p:], zz[:, p:, :p])
            left = np.einsum("gf,gij->fij", precision, zz[:, :p, :p] - zz[:, :p, p:] @ slopes)
            right = np.einsum("gf,gfi->fi", precision, xz[..., :p] - xz[..., p:] @ slopes)
            self.components_ = np.linalg.solve(left, right[..., None])[..., 0].T
            self.private_components_ = np.linalg.solve(
                zz[:, p:, p:], xz[..., p:].transpose(0, 2, 1) - zz[:, p:, :p] @ self.components_
            )
            loadings = np.array([self._loadings(g) for g in range(len(groups))])
            explained = (loadings * (2 * xz - loadings @ zz)).sum(axis=2)
            self.noise_variance_ = np.maximum(variances - explained, _NOISE_FLOOR * pooled)
            parts = zip(groups, loadings, self.noise_variance_, strict=True)
            yield shares @ [log_likelihood(group.covariance, *model) for group, *model in parts]

    def _start(self, covariances: list[np.ndarray], spread: np.ndarray) -> None:
        """Start the shared factors where the groups' leading subspaces overlap most."""
        scaled = [covariance / np.outer(spread, spread) for covariance in covariances]
        bases = [top_axes(matrix, self.n_shared + self.n_private)[1] for matrix in scaled]
        shared = linalg.svd(np.hstack(bases), full_matrices=False)[0][:, : self.n_shared]
        strength = np.min([(shared * (matrix @ shared)).sum(axis=0) for matrix in scaled], axis=0)
        shared *= np.sqrt(np.maximum(strength, 1e-6))
        private = [top_axes(matrix - shared @ shared.T, self.n_private) for matrix in scaled]
        self.components_ = shared.T * spread
        self.private_components_ = np.array(
            [(v * np.sqrt(np.maximum(w, 1e-6))).T * spread for w, v in private]
        )
