"""Each group against its reference in each gene, with donors, animals or wells as the unit."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy import sparse

from scident._screen import Replicates, Screen, combinations, membership
from scident._workers import runs

from ._cell_level import GeneModel
from ._mixtures import likelihoods

_SCALING_STEPS = 20
_FITTING_STEPS = 6
_MAX_STEP = 2
_BLOCK_ENTRIES = 2**24


class SampleSums:
    """The pseudobulk of each group, and of the reference, in each replicate. A group's is summed on need.

    A sample has what is ``observed``, what its strata and covariates make ``expected``, the two parts of the
    observed sum's variance, from ``counting`` and from its cells' ``spread``, and its weights' ``mass``.
    """

    def __init__(self, screen: Screen, replicates: Replicates, member: sparse.csr_matrix, genes: GeneModel):
        self._replicates = replicates
        self._genes = genes
        self._rates = screen.rates(genes.columns)
        self._size = screen.size
        self._per_cell = np.c_[screen.inverse_size, screen.covariates]
        self._strata = screen.terms().strata
        self.samples = replicates.samples(member, screen.reference)
        matched = np.isin(screen.stratum, screen.stratum[screen.reference])
        everyone = sparse.vstack([member, sparse.csr_matrix(screen.reference * 1.0)], "csr")
        group, cell = sparse.csr_matrix(everyone.multiply(matched)).nonzero()
        sample = combinations(len(cell), group, replicates.code[cell])
        self._member = sparse.csr_matrix(
            (np.ones(len(cell)), (sample, cell)), (sample.max() + 1, len(matched))
        )
        self._place = np.full((everyone.shape[0], len(replicates.block)), -1)
        self._place[group, replicates.code[cell]] = sample
        self._inside = member @ screen.reference > 0
        self._profile = np.zeros((self._strata.shape[1], len(genes.columns)))
        for level, exponent in enumerate(genes.exponents):
            some = genes.level == level
            self._profile[:, some] = _stratum_rates(screen, replicates, genes.columns[some], exponent)
        self._of_reference = self._sums(-1)

    def _sums(self, group: int) -> np.ndarray:
        """Return the five sums by replicates by genes, with zeros where a replicate lacks the group."""
        genes = self._genes
        held = np.flatnonzero(self._place[group] >= 0)
        cells = self._member[self._place[group, held]]
        size = self._size[cells.indices]
        weighted = [
            sparse.csr_matrix((size**exponent, cells.indices, cells.indptr), cells.shape)
            for exponent in genes.exponents
        ]
        observed = np.split(sparse.vstack(weighted, "csr") @ self._rates, len(weighted))
        sums = np.zeros((5, self._place.shape[1], len(genes.columns)))
        for level, member in enumerate(weighted):
            some = np.flatnonzero(genes.level == level)
            mass = np.maximum(member.sum(axis=1).A, 1e-30)
            offset = (member @ self._per_cell)[:, 1:] / mass @ genes.slopes[:, some]
            squares = member.power(2)
            parts = [
                observed[level][:, some],
                member
                @ self._strata
                @ self._profile[:, some]
                * np.exp(np.clip(offset, -_MAX_STEP, _MAX_STEP)),
                (squares @ self._per_cell)[:, :1],
                squares.sum(axis=1).A * genes.dispersion[some],
                mass,
            ]
            for total, part in zip(sums, parts, strict=True):
                total[held[:, None], some] = part
        return sums

    def regression(self, group: int) -> SampleRegression:
        """Return the samples that compare one group with its reference."""
        own, rest = (np.flatnonzero(side[group]) for side in self.samples[:2])
        of_group = self._sums(group)
        of_rest = self._of_reference[:, rest] - of_group[:, rest] * self._inside[group]
        observed, expected, counting, spread, mass = np.maximum(np.hstack([of_group[:, own], of_rest]), 0)
        mass = np.maximum(mass, 1e-30)
        replicate = np.r_[own, rest]
        paired = self.samples.paired[group]
        block = replicate if paired else self._replicates.block[replicate]
        covariates = self._replicates.covariates[replicate, : 0 if paired else None]
        return SampleRegression(
            observed=observed,
            expected=np.maximum(expected, 1e-30),
            count_step=counting / mass,
            spread=spread / mass**2 + 1e-12,
            block=np.unique(block, return_inverse=True)[1],
            columns=np.c_[covariates, np.arange(len(replicate)) < len(own)],
        )


def _stratum_rates(
    screen: Screen, replicates: Replicates, columns: np.ndarray, exponent: float
) -> np.ndarray:
    """Fit strata beside samples by iterative proportional fitting, so neither takes up the other."""
    weight = screen.weights(exponent)
    label = screen.target if screen.moi == "low" else 0 * screen.stratum
    codes = combinations(len(weight), label, replicates.code), screen.stratum
    samples, strata = (sparse.csr_matrix(membership(x, x.max() + 1).multiply(weight)) for x in codes)
    table = samples @ strata.sign().T
    profiles = []
    for run in runs(len(columns), _BLOCK_ENTRIES // samples.shape[0]):
        sums = sparse.vstack([samples, strata], "csr") @ screen.rates(columns[run]) + 1e-9
        by_sample, by_stratum = np.split(sums, [samples.shape[0]])
        profile = np.ones(by_stratum.shape)
        for _ in range(_SCALING_STEPS):
            level = by_sample / np.maximum(table @ profile, 1e-30)
            profile = by_stratum / np.maximum(table.T @ level, 1e-30)
        profiles.append(profile)
    return np.hstack(profiles)


class Estimate(NamedTuple):
    r"""A log fold change for each gene, whose variance is ``sampling + load * alpha``."""

    change: np.ndarray
    sampling: np.ndarray
    load: np.ndarray


class SampleRegression(NamedTuple):
    r"""A log-linear model of samples by genes, with an intercept for each block. The last column is tested.

    A sum with mean :math:`\mu` has the variance :math:`c \mu + (\kappa + \alpha) \mu^2`. The ``count_step``
    :math:`c` and the ``spread`` :math:`\kappa` are known from the cells, and :math:`\alpha` is the variance
    between replicates. DESeq2 has the same model, and must estimate :math:`\kappa + \alpha` from the samples.
    """

    observed: np.ndarray
    expected: np.ndarray
    count_step: np.ndarray
    spread: np.ndarray
    block: np.ndarray
    columns: np.ndarray

    def estimate(self, alpha: np.ndarray | float) -> Estimate:
        """Fit each gene at its variance between replicates."""
        response, noise = self._fit(alpha)
        weight = 1 / (noise + alpha)
        tested = self._residualise(response, weight)[1]
        coefficients = weight * tested / np.maximum((weight * tested**2).sum(axis=0), 1e-30)
        squares = coefficients**2
        return Estimate(
            (coefficients * response).sum(axis=0), (squares * noise).sum(axis=0), squares.sum(axis=0)
        )

    def likelihood(self, grid: np.ndarray) -> np.ndarray:
        """Return genes by grid: the restricted likelihood of the variance between replicates."""
        response, noise = self._fit(np.median(grid))
        logs = []
        for alpha in grid:
            weight = 1 / (noise + alpha)
            residual, _, log_determinant = self._residualise(response, weight)
            logs.append((np.log(weight) - weight * residual**2).sum(axis=0) - log_determinant)
        return likelihoods(np.transpose(logs) / 2)

    def _fit(self, alpha: np.ndarray | float) -> tuple[np.ndarray, np.ndarray]:
        """Return the working response of reweighted least squares, and its variance within samples."""
        # Half a count for each side, shared out by size, keeps a side with no counts finite.
        treated = self.columns[:, -1:] > 0
        side = np.where(treated, *((self.expected * x).sum(axis=0) for x in (treated, ~treated)))
        floor = np.minimum(
            *((self.count_step * self.expected / side**2 * x).sum(axis=0) for x in (treated, ~treated))
        )
        observed = self.observed + self.expected * floor / 2 + 1e-30
        log_rate = np.log((observed + self.count_step / 2) / self.expected)
        for _ in range(_FITTING_STEPS):
            fitted = self.expected * np.exp(log_rate)
            noise = self.count_step / fitted + self.spread
            response = log_rate + observed / fitted - 1
            step = response - self._residualise(response, 1 / (noise + alpha))[0] - log_rate
            log_rate = log_rate + np.clip(step, -_MAX_STEP, _MAX_STEP)
        return response, noise

    def _residualise(
        self, response: np.ndarray, weight: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the residuals, the tested column's own, and the log determinant of the normal equations."""
        blocks = np.eye(self.block.max() + 1)[self.block].T
        totals = blocks @ weight
        log_determinant = np.log(totals).sum(axis=0)
        vectors = [*self.columns.T[:, :, None], response]
        vectors = [x - (blocks @ (weight * x) / totals)[self.block] for x in vectors]
        for j in range(len(vectors) - 1):
            length = np.maximum((weight * vectors[j] ** 2).sum(axis=0), 1e-12 * totals.sum(axis=0))
            log_determinant += np.log(length)
            for later in vectors[j + 1 :]:
                later -= vectors[j] * (weight * vectors[j] * later).sum(axis=0) / length
        return vectors[-1], vectors[-2], log_determinant
