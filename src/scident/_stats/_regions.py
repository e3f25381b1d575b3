"""The search for a region of the background in which a response differs from that elsewhere."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy import special

from ._moderation import shrunken

# The counts are weighted as if they had this dispersion. Any value gives a valid test.
_DISPERSION = 0.3
# Their weights allow for this share of ambient RNA.
_AMBIENT = 0.05
_FITTING_STEPS = 4
_RIDGE_STEPS = 12
_DECOYS = 20
# A region holds one of these shares of the cells.
_SHARES = np.array([0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.65, 0.8, 0.9])
# Before the data are seen, this share of the genes differs in a region, by a log change of this variance.
_DIFFERING = 0.02
_VARIANCE = 0.4


class Proposal(NamedTuple):
    """Where the response may differ, and in which genes.

    Attributes
    ----------
    height, inside
        For each cell: how far its place has more of that difference, and whether it is in the region.
    genes
        For each gene, its log change in the region less that elsewhere.
    """

    height: np.ndarray
    inside: np.ndarray
    genes: np.ndarray


class RegionSearch:
    r"""What is left of some counts if each gene has one fold change in all cells.

    With :math:`b_g` that log change, :math:`T_i` the label and :math:`\mu_{ig}` what a control expects at
    a cell's place, the residual is :math:`y_{ig} e^{-b_g T_i} - \mu_{ig}`. At any place it has one mean
    under both labels, even if :math:`\mu` is wrong.

    Parameters
    ----------
    counts, size, treated
        Cells by genes, the size factors, and which cells have the target.
    clusters, axes
        Cells by overlapping clusters, with rows that sum to 1, and by standardised coordinates. The
        labels and the responding genes must have had no say in them.
    contrast
        Each cell's label, less what its stratum and its place predict of that.
    """

    def __init__(
        self,
        counts: np.ndarray,
        size: np.ndarray,
        treated: np.ndarray,
        clusters: np.ndarray,
        axes: np.ndarray,
        contrast: np.ndarray,
    ):
        self._contrast = contrast.astype(np.float32)
        self._treated = treated
        self._basis = np.c_[axes, 2 * clusters]
        self._starts = np.c_[clusters == clusters.max(axis=1, keepdims=True), axes > 1, axes < -1]
        ratio, expected = _one_fold_change(counts, size, treated, clusters.astype(np.float32))
        scale = np.where(treated[:, None], 1 / ratio, np.float32(1))
        share = np.float32(treated.mean())
        weight = 1 / ((1 - share) / ratio + share + np.float32(_DISPERSION) * expected)
        self._residual = weight * (counts * scale - expected)
        self._residual -= _ambient(self._residual, weight, expected, size, treated, self._contrast)
        self._information = weight * expected
        # Few cells understate a rare gene's noise, and the model understates that of an outlier.
        modelled = weight * self._information * (scale + np.float32(_DISPERSION) * expected)
        self._noise = (np.square(self._residual) + modelled) / 2
        self._log_ratio = np.log(ratio)

    def propose(self, seen: np.ndarray) -> Proposal:
        """Choose by the labels of the ``seen`` cells: a rough region, its genes, and then its shape."""
        contrast = self._contrast * seen
        height = self._height(self._best(self._starts, contrast)[1], contrast)
        regions = height[:, None] >= np.quantile(height, 1 - _SHARES)
        best, genes = self._best(regions, contrast)
        return Proposal(height, regions[:, best], genes)

    def scores(self, proposal: Proposal) -> np.ndarray:
        """Return cells by scores. The first has a higher mean with the target if the proposal is right.

        In the others the genes have random signs. They show how much guides or replicates differ in a score.
        """
        inside = proposal.inside.astype(np.float32)
        rows = np.square(self._contrast) * np.array([inside, np.ones_like(inside)])
        # By the region's share of each gene's counts, an error in its overall change cancels.
        own, whole = rows @ self._information + rows @ self._residual
        share = np.clip(own / np.maximum(whole, 1e-9), 0, 1)
        signs = np.random.default_rng(0).choice([-1, 1], (len(share), _DECOYS))
        # The signs are dealt by the genes' weights, so that the order of the genes has no say.
        signs = np.c_[np.ones(len(share)), signs[np.argsort(np.argsort(np.abs(proposal.genes)))]]
        genes = (signs * proposal.genes[:, None]).astype(np.float32)
        return inside[:, None] * (self._residual @ genes) - self._residual @ (genes * share[:, None])

    def leak(self, proposal: Proposal, amount: np.ndarray) -> np.ndarray:
        """Return what the first score would owe to cells that lie in the region *because* they responded.

        Many genes that each changed too little to show still tell, together, which cells responded. Cells
        that escaped at random then pass for a region. But the target would have more cells there than the
        controls do, in a proportion that the cells' ``amount`` of response gives.
        """
        response = self._residual @ proposal.genes.astype(np.float32)
        return excess_covariance(response, amount, self._treated) * (proposal.inside - proposal.inside.mean())

    def _best(self, regions: np.ndarray, contrast: np.ndarray) -> tuple[int, np.ndarray]:
        """Return the column with the most evidence, and the posterior means of its genes' differences.

        Those are a multiple of the overall changes, and a sparse remainder.
        """
        rows = np.c_[np.ones(len(regions), bool), regions].T.astype(np.float32)
        score = (rows * contrast) @ self._residual
        information, noise = ((rows * contrast**2) @ x + 1e-9 for x in (self._information, self._noise))
        share = information[1:] / information[0]
        slope = np.maximum(information[1:] * (1 - share), 1e-6).astype(float)
        difference = (score[1:] - share * score[0]) / slope
        variance = ((1 - share) ** 2 * noise[1:] + share**2 * np.abs(noise[0] - noise[1:]) + 1e-6) / slope**2

        overall = self._log_ratio + score[0] / information[0]
        error = np.sqrt(noise[0]) / information[0]
        pooled = shrunken(overall, error)
        doubt = error**2 + pooled**2
        precision = (pooled**2 / variance).sum(axis=1) + 1
        multiple = (pooled * difference / variance).sum(axis=1) / precision
        along = multiple[:, None] * pooled
        # A gene that changes only in the region also shows in its overall change, by the region's share.
        weight = 1 / variance + share**2 / doubt
        rest = ((difference - along) / variance + share * (overall - pooled) / doubt) / weight
        kept = _VARIANCE * weight / (_VARIANCE * weight + 1)
        odds = special.logit(_DIFFERING) + (kept * rest**2 * weight + np.log1p(-kept)) / 2
        evidence = (multiple**2 * precision - np.log(precision)) / 2 + np.logaddexp(0, odds).sum(axis=1)
        best = int(evidence.argmax())
        return best, (along + special.expit(odds) * kept * rest)[best]

    def _height(self, genes: np.ndarray, contrast: np.ndarray) -> np.ndarray:
        """Regress the response in these genes on the places, with a ridge for each column (MacKay 1992)."""
        genes = (genes / (np.abs(genes).max() + 1e-30)).astype(np.float32)
        information = contrast**2 * (self._information @ genes**2) + 1e-30
        basis = self._basis - information @ self._basis / information.sum()
        score = contrast * (self._residual @ genes)
        dispersion = score @ score / information.sum() + 1e-30
        gram = basis.T * information @ basis / dispersion
        products = score @ basis / dispersion
        ridge = np.full(len(gram), np.trace(gram) / len(gram) + 1e-30)
        limit = 1e3 * ridge
        for _ in range(_RIDGE_STEPS):
            covariance = np.linalg.inv(gram + np.diag(ridge))
            slopes = covariance @ products
            ridge = np.clip(1 / (slopes**2 + np.diag(covariance)), limit / 1e9, limit)
        return basis @ slopes


def excess_covariance(values: np.ndarray, amount: np.ndarray, treated: np.ndarray) -> float:
    """Return the covariance in a target's cells, less that in the controls."""
    own, control = (np.cov(values[side], amount[side], ddof=0)[0, 1] for side in (treated, ~treated))
    return float(own - control)


def _ambient(
    residual: np.ndarray,
    weight: np.ndarray,
    expected: np.ndarray,
    size: np.ndarray,
    treated: np.ndarray,
    contrast: np.ndarray,
) -> np.ndarray:
    """Return what the residuals owe to one side having more ambient RNA, which is like the mean cell.

    A few such counts are a large fold change wherever a gene is off, as in another cell type.
    """
    mean = np.outer(size / size.sum(), expected.sum(axis=0))
    toward = mean - expected
    precise = toward / (expected + _AMBIENT * mean)
    toward *= weight
    pull = contrast @ np.einsum("ij,ij->i", precise, residual)
    information = contrast * treated @ np.einsum("ij,ij->i", precise, toward)
    return pull / max(information, np.float32(1)) * treated[:, None] * toward


def _one_fold_change(
    counts: np.ndarray, size: np.ndarray, treated: np.ndarray, clusters: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each gene's fold change within clusters, and cells by genes of what a control expects."""
    size = size.astype(np.float32)
    sides = [clusters.T * side for side in (~treated, treated)]
    control, own = (side @ counts for side in sides)
    exposure = [(side @ size)[:, None] + 1e-6 for side in sides]
    ratio = np.ones(counts.shape[1], np.float32)
    for _ in range(_FITTING_STEPS):
        rate = (control + own) / (exposure[0] + ratio * exposure[1])
        sums = [(x * rate).sum(axis=0) + 0.5 for x in exposure]
        ratio = (own.sum(axis=0) + 0.5) / sums[1] * sums[0] / (control.sum(axis=0) + 0.5)
    rate = (control + own) / (exposure[0] + ratio * exposure[1])
    return ratio, size[:, None] * (clusters @ rate) + np.float32(1e-6)
