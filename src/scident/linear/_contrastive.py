"""Contrastive PCA."""

from __future__ import annotations

import warnings
from typing import Self

import numpy as np
from scipy import linalg
from sklearn.cluster import KMeans, SpectralClustering
from sklearn.metrics import silhouette_score
from tqdm.auto import tqdm

from scident._arguments import require_at_least
from scident._rows import Matrix

from ._base import QUIET_SECONDS, TargetAndBackground
from ._moments import project, top_axes

_CONTRASTS = np.logspace(-1, 3, 25)
_PROPOSALS = 4
_SAMPLE_ROWS = 2000
_CLUSTERS = (2, 3, 5, 8)


class ContrastivePCA(TargetAndBackground):
    r"""Find the axes along which perturbed cells (the target) vary, and controls (the background) do not.

    This is contrastive PCA (Abid et al. 2018). With :math:`C` for a covariance matrix, the axes are the
    leading eigenvectors of

    .. math:: C_\text{target} - \alpha\, C_\text{background}.

    Parameters
    ----------
    n_components
        The number of axes.
    alpha
        The contrast; 0 gives PCA. ``"auto"`` groups 25 contrasts from 0.1 to 1,000 by how alike their
        subspaces are, and proposes the most typical of each of four groups. Of those it takes the one under
        which the target is most clearly clustered, by the silhouette of k-means.
    standardize
        Scale each feature to unit variance, in the target and in the background apart. Use it when features
        have different units.

    Attributes
    ----------
    components_
        Axes by features, orthonormal.
    alpha_, alphas_
        The contrast used, and those proposed.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> target, background = rng.normal(0, [9, 3, 1], (500, 3)), rng.normal(0, [9, 1, 1], (500, 3))
    >>> int(ContrastivePCA(1, alpha=2).fit(target, background=background).components_.argmax())
    1
    """

    _key = "cpca"

    def __init__(self, n_components: int = 2, *, alpha: float | str = "auto", standardize: bool = False):
        self.n_components, self.alpha, self.standardize = n_components, alpha, standardize

    def fit(self, X: Matrix, y: object = None, *, background: Matrix | None = None) -> Self:
        """Fit to the target ``X``. With no ``background`` this is PCA. ``y`` is not used."""
        if self.alpha != "auto":
            require_at_least(0, alpha=self.alpha)
        (_, self.mean_, target), other = self._moments(X, background)
        scale = np.ones(len(target))
        if self.standardize:
            scale = _to_correlation(target)
            _to_correlation(other)

        def axes(alpha: float) -> np.ndarray:
            return top_axes(target - alpha * other, self.n_components)[1]

        if self.alpha == "auto" and background is not None:
            bases = [axes(alpha) for alpha in tqdm(_CONTRASTS, "Contrasts", delay=QUIET_SECONDS, leave=False)]
            proposed, rows = _typical(bases), self._checked(X)
            sample = rows[np.random.default_rng(0).permutation(rows.shape[0])[:_SAMPLE_ROWS]]
            best = max(
                proposed, key=lambda j: _clustering(project(sample, self.mean_, scale[:, None] * bases[j]))
            )
            self.alphas_, self.alpha_, basis = _CONTRASTS[proposed], float(_CONTRASTS[best]), bases[best]
        else:
            self.alpha_ = 0.0 if self.alpha == "auto" else float(self.alpha)
            self.alphas_, basis = np.array([self.alpha_]), axes(self.alpha_)
        self.components_, self.weights_ = basis.T, scale[:, None] * basis
        return self


def _to_correlation(covariance: np.ndarray) -> np.ndarray:
    """Rescale in place, and return each feature's factor. A constant feature gets zero."""
    variance = np.diag(covariance)
    scale = np.divide(1, np.sqrt(variance), out=np.zeros(len(variance)), where=variance > 0)
    covariance *= np.outer(scale, scale)
    return scale


def _typical(bases: list[np.ndarray]) -> list[int]:
    """Cluster subspaces by the product of the cosines of their angles, and return each cluster's medoid."""
    affinity = np.array([[linalg.svdvals(a.T @ b).prod() for a in bases] for b in bases]) + 1e-6
    groups = SpectralClustering(_PROPOSALS, affinity="precomputed", random_state=0).fit_predict(affinity)
    members = (np.flatnonzero(groups == group) for group in np.unique(groups))
    return sorted(int(own[affinity[np.ix_(own, own)].sum(axis=1).argmax()]) for own in members)


def _clustering(points: np.ndarray) -> float:
    """Return the best silhouette of k-means, on scaled axes, since one long axis passes for clusters."""
    points = points / (points.std(axis=0) + 1e-12)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Number of distinct clusters")
        splits = [
            KMeans(k, n_init=3, random_state=0).fit_predict(points) for k in _CLUSTERS if k < len(points)
        ]
    return max((silhouette_score(points, split) for split in splits if split.any()), default=0)
