"""Probabilistic contrastive PCA."""

from __future__ import annotations

from typing import Self

import numpy as np
from sklearn.utils.validation import check_is_fitted

from scident._arguments import require_fraction, require_whole
from scident._rows import Matrix

from ._base import TargetAndBackground
from ._moments import log_likelihood, moments, posterior, top_axes


class ProbabilisticContrastivePCA(TargetAndBackground):
    r"""Contrastive PCA as a probability model, which can also score cells and simulate new ones.

    The model :math:`x = \mu + W z + \sigma \epsilon` is made to fit the target and not the background. It
    maximises the target's mean log likelihood minus :math:`\gamma` times the background's (Li et al. 2020).
    That is probabilistic PCA of :math:`(C_\text{target} - \gamma\, C_\text{background}) / (1 - \gamma)`.

    Parameters
    ----------
    n_components
        The length of :math:`z`.
    gamma
        The contrast, from 0, which gives probabilistic PCA, to under 1.

    Attributes
    ----------
    components_, noise_variance_
        :math:`W^\top` and :math:`\sigma^2`.
    """

    _key = "pcpca"

    def __init__(self, n_components: int = 2, *, gamma: float = 0.7):
        self.n_components, self.gamma = n_components, gamma

    def fit(self, X: Matrix, y: object = None, *, background: Matrix | None = None) -> Self:
        """Fit to the target ``X``. With no ``background`` this is probabilistic PCA. ``y`` is not used."""
        require_fraction(gamma=self.gamma)
        (_, mean, target), other = self._moments(X, background)
        contrast = target if background is None else (target - self.gamma * other) / (1 - self.gamma)
        values, vectors = top_axes(contrast, self.n_components)
        n_left, floor = len(target) - self.n_components, 1e-9 * np.trace(target) + 1e-30
        noise = (np.trace(contrast) - values.sum()) / n_left if n_left else 0
        if min(noise, values[-1]) < -floor:
            raise ValueError(f"With gamma={self.gamma} the background outweighs the target. Lower gamma.")
        self.mean_, self.noise_variance_ = mean, float(max(noise, floor))
        self.components_ = (vectors * np.sqrt(np.maximum(values - self.noise_variance_, 0))).T
        self.weights_ = posterior(self.components_.T, np.full(len(mean), self.noise_variance_))[0]
        return self

    def score(self, X: Matrix, y: object = None) -> float:
        """Return the rows' mean log likelihood."""
        check_is_fitted(self)
        _, mean, covariance = moments(self._checked(X), self.mean_)
        scatter = covariance + np.outer(mean - self.mean_, mean - self.mean_)
        return log_likelihood(scatter, self.components_.T, np.full(len(mean), self.noise_variance_))

    def sample(self, n_samples: int, *, seed: int | None = None) -> np.ndarray:
        """Draw rows like the target's."""
        check_is_fitted(self)
        require_whole(1, n_samples=n_samples)
        rng = np.random.default_rng(seed)
        means = self.mean_ + rng.normal(size=(n_samples, self.n_components)) @ self.components_
        return rng.normal(means, np.sqrt(self.noise_variance_))
