"""Factor analysis whose axes are pinned by fixed means."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import linalg
from sklearn.utils.validation import check_is_fitted

from scident._arguments import listing
from scident._labels import label_text
from scident._rows import Matrix

from ._base import Grouped
from ._moments import Moments, log_likelihood, posterior, top_axes

_NOISE_FLOOR = 1e-4


class FixedMeansFactorAnalysis(Grouped):
    r"""Factor analysis whose axes cannot rotate, because each condition's mean on them is given.

    A condition, such as a perturbation, is called an environment. A cell of environment :math:`e` has
    :math:`x = \alpha + F z + \epsilon`, with :math:`z \sim N(\mu_e, I)`. Given the means, the loadings
    :math:`F` are identified on the span of the means' differences (Xi 2022, appendix A.1.1). One environment
    more than there are factors can identify all of them.

    Parameters
    ----------
    means
        Each environment's :math:`\mu_e`: a table with the labels as its index, or a mapping.
    max_iter, tol
        Fitting ends when a step adds under ``tol`` to the mean log likelihood of a value.

    Attributes
    ----------
    components_, mean_, noise_variance_
        :math:`F^\top`, :math:`\alpha`, and each feature's noise.
    identified_
        Rows are an orthonormal basis of the identified latent directions. The rest can be turned or
        reflected.
    """

    _key = "fixed_fa"

    def __init__(
        self, means: pd.DataFrame | Mapping[str, Sequence[float]], *, max_iter: int = 2000, tol: float = 1e-8
    ):
        self.means, self.max_iter, self.tol = means, max_iter, tol

    def fit(self, X: Matrix, y: ArrayLike) -> Self:
        """Fit to rows whose environments are ``y``. :meth:`transform` is unbiased without them."""
        groups = self._groups(X, y, reset=True)
        shares, centres, within, means = self._summary(groups)
        self._require_room(n_components=means.shape[1])
        self.groups_, self.identified_ = np.array(list(groups), object), linalg.orth((means - means[0]).T).T
        self._iterate(self._steps(shares, centres, within, means))
        scaled = self.components_ / self.noise_variance_
        self.weights_ = scaled.T @ np.linalg.pinv(scaled @ self.components_.T)
        return self

    def score(self, X: Matrix, y: ArrayLike) -> float:
        """Return the mean log likelihood of rows, given their environments."""
        check_is_fitted(self)
        return self._score(*self._summary(self._groups(X, y)))

    def _summary(self, groups: dict[str, Moments]) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Return the environments' shares and centres, the covariance within them, and their latent means."""
        table = self.means
        if isinstance(table, Mapping):
            table = pd.DataFrame([np.atleast_1d(row) for row in table.values()], list(table))
        table = pd.DataFrame(table).rename(index=label_text).apply(pd.to_numeric, errors="coerce")
        usable = table.index[np.isfinite(table).all(axis=1) & ~table.index.duplicated(keep=False)]
        if missing := [name for name in groups if name not in usable]:
            raise ValueError(f"means needs one row of numbers for each of {listing(missing)}.")
        shares = np.array([group.n for group in groups.values()]) / sum(group.n for group in groups.values())
        within = sum(share * group.covariance for share, group in zip(shares, groups.values(), strict=True))
        centres = np.array([group.mean for group in groups.values()])
        return shares, centres, np.asarray(within), table.loc[list(groups)].to_numpy(float)

    def _score(self, shares: np.ndarray, centres: np.ndarray, within: np.ndarray, means: np.ndarray) -> float:
        gaps = centres - self.mean_ - means @ self.components_
        return log_likelihood(within + gaps.T * shares @ gaps, self.components_.T, self.noise_variance_)

    def _steps(
        self, shares: np.ndarray, centres: np.ndarray, within: np.ndarray, means: np.ndarray
    ) -> Iterator[float]:
        x, m, k = centres - shares @ centres, means - shares @ means, means.shape[1]
        total = np.diag(within) + shares @ x**2
        spread = np.sqrt(np.where(total > 0, total, 1))
        # Start from the principal axes, turned to fit the means: no step could undo a wrong reflection.
        values, vectors = top_axes(within / np.outer(spread, spread), k)
        axes = vectors * np.sqrt(np.maximum(values, 1e-6))
        loadings = spread[:, None] * axes @ linalg.polar(axes.T @ (x / spread).T * shares @ m)[0]
        noise = np.maximum(np.diag(within) / 2, _NOISE_FLOOR * spread**2)
        while True:
            weights, covariance = posterior(loadings, noise)
            z, cross = m + (x - m @ loadings.T) @ weights, within @ weights
            second, cross = covariance + weights.T @ cross + z.T * shares @ z, cross + x.T * shares @ z
            loadings = np.linalg.solve(second, cross.T).T
            noise = np.maximum(total - (loadings * cross).sum(axis=1), _NOISE_FLOOR * spread**2)
            self.components_, self.noise_variance_ = loadings.T, noise
            self.mean_ = shares @ (centres - means @ loadings.T)
            yield self._score(shares, centres, within, means)
