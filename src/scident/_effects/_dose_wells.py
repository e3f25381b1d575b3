"""The wells of a dose study, and the weighted regression that its tests and its curves share."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from scident._screen import Screen, Stream, combinations, membership, one_hot
from scident._workers import runs

_BLOCK_PAIRS = 2**22
_SCALING_STEPS = 20
_MAX_OFFSET = 2
# A cell's weight is its size to this power, which suits both rare and abundant genes.
_EXPONENT = 0.75
_SAMPLE_CELLS = 1000
TINY = 1e-30


class Equations(NamedTuple):
    """The normal equations of some columns, free of blocks and covariates. Features are the last axis."""

    gram: np.ndarray
    products: np.ndarray
    squares: np.ndarray
    log_determinant: np.ndarray


class Series(NamedTuple):
    r"""One drug's wells and the control wells of their blocks, by features such as genes.

    A well whose ``rate`` has the mean :math:`\mu` has the variance :math:`c \mu + (\kappa + \alpha) \mu^2`.
    The ``count_step`` :math:`c` and the ``spread`` :math:`\kappa` are known from the cells, and
    :math:`\alpha` is the variance between wells.

    Attributes
    ----------
    doses, level
        The doses in rising order, from 0, and each well's position among them.
    block, covariates
        Each well's plate or donor, and the continuous covariates that belong to wells.
    own_noise
        The variance of each rate, as the well's own cells show it.
    """

    doses: np.ndarray
    level: np.ndarray
    block: np.ndarray
    covariates: np.ndarray
    rate: np.ndarray
    count_step: np.ndarray
    spread: np.ndarray
    own_noise: np.ndarray

    @property
    def df(self) -> int:
        """The number of wells, less the blocks and the covariates."""
        return len(self.level) - self.block.max() - 1 - self.covariates.shape[1]

    @property
    def blocks(self) -> np.ndarray:
        """Blocks by wells."""
        return np.eye(self.block.max() + 1)[:, self.block]

    def features(self, which: np.ndarray) -> Series:
        """Select features."""
        return Series(*self[:4], *(values[:, which] for values in self[4:]))

    def centred(self, values: np.ndarray, weight: np.ndarray) -> np.ndarray:
        """Return the residuals of a weighted regression on the blocks and the covariates."""
        blocks = self.blocks
        totals = blocks @ weight
        vectors = [*self.covariates.T[:, :, None], values]
        vectors = [x - (blocks @ (weight * x) / totals)[self.block] for x in vectors]
        for j, vector in enumerate(vectors[:-1]):
            length = (weight * vector**2).sum(axis=0) + TINY
            for later in vectors[j + 1 :]:
                later -= vector * (weight * vector * later).sum(axis=0) / length
        return vectors[-1]

    def equations(self, values: np.ndarray, weight: np.ndarray, columns: np.ndarray) -> Equations:
        """Regress values on ``columns``, which is wells by columns and the same for all features."""
        blocks = self.blocks
        totals = blocks @ weight
        columns = np.c_[self.covariates, columns].T
        centred = values - (blocks @ (weight * values) / totals)[self.block]
        weighted = weight * centred
        sums = _times(blocks[:, None] * columns, weight)
        gram = _times(columns[:, None] * columns, weight)
        gram -= np.einsum("big,bjg->ijg", sums / totals[:, None], sums)
        products = columns @ weighted
        squares = np.einsum("wg,wg->g", weighted, centred)
        log_determinant = np.log(totals).sum(axis=0)
        for _ in self.covariates.T:
            pivot = np.maximum(gram[0, 0], TINY)
            slopes = gram[0, 1:] / pivot
            log_determinant += np.log(pivot)
            squares = squares - products[0] ** 2 / pivot
            products = products[1:] - slopes * products[0]
            gram = gram[1:, 1:] - slopes[:, None] * gram[0, 1:]
        return Equations(gram, products, squares, log_determinant)


def _times(tables: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Sum over the wells, in one matrix product."""
    return (tables.reshape(-1, len(weight)) @ weight).reshape(*tables.shape[:-1], -1)


class Wells:
    """Each well's rate of each gene, over what its strata and its cells' covariates predict.

    A well is a label's cells in one replicate. With no replicates, each label is one well, and so are the
    controls of the batches that share treated wells.

    Attributes
    ----------
    target, block, n_cells
        Each well's position among the screen's targets, which is -1 for controls; its block, within which
        wells are compared; and its number of cells.
    abundance
        Each gene's mean count in a cell of median depth.
    """

    def __init__(self, screen: Screen, columns: np.ndarray):
        self._screen = screen
        weight = screen.weights(_EXPONENT) * (screen.reference | ~screen.control)
        replicate = _linked(screen.target, screen.stratum)[screen.stratum]
        if screen.replicates is not None:
            replicate = screen.replicates.code
        cells = np.flatnonzero(weight)
        well = np.full(len(weight), -1)
        well[cells] = combinations(len(cells), screen.target[cells] + 1, replicate[cells])
        first = cells[np.unique(well[cells], return_index=True)[1]]
        self.target = screen.target[first]
        self.block = _linked(well, screen.stratum)[screen.stratum[first]]
        self.n_cells = np.bincount(well[cells])
        self._covariates = np.zeros((len(first), 0))
        if screen.replicates is not None:
            self._covariates = screen.replicates.covariates[replicate[first]]

        member = membership(well, len(first)).multiply(weight).tocsr()
        self._means = sparse.csr_matrix(sparse.diags(1 / (member @ np.ones(len(weight)))) @ member)
        self._strata = membership(screen.stratum, screen.stratum.max() + 1).multiply(weight).tocsr()
        self._exposure = member @ self._strata.sign().T
        centred = screen.covariates - (self._means @ screen.covariates)[well]
        # Slopes are fitted within wells, where a well's own covariate has none.
        varying = (centred**2 * weight[:, None]).sum(axis=0) > 0.05 * weight.sum()
        self._slopes = np.linalg.pinv(centred[:, varying] * np.sqrt(weight)[:, None]) * np.sqrt(weight)
        self._imbalance = self._means @ screen.covariates[:, varying]

        sample = np.flatnonzero(screen.reference & (weight > 0))[:_SAMPLE_CELLS]
        streams = (screen.rates(columns[run]) for run in runs(len(columns), _BLOCK_PAIRS // len(first)))
        parts = [(*self._sums(rates, weight), rates.read(sample).astype(float)) for rates in streams]
        *arrays, samples = zip(*parts, strict=True)
        self._rate, self._count_step, self._spread, self._own_noise, mean = map(np.hstack, arrays)
        self.abundance = mean[0]
        self._sample = sparse.hstack(samples, "csr") @ sparse.diags(1 / (self.abundance + TINY))
        self._sample_strata = one_hot(combinations(len(sample), screen.stratum[sample]), len(sample))

    def _sums(self, rates: Stream, weight: np.ndarray) -> tuple[np.ndarray, ...]:
        means = self._means
        squared = means.power(2)
        unevenness = (squared @ np.ones(len(weight)))[:, None]
        step = (squared @ self._screen.inverse_size)[:, None]
        sides = [means, squared, self._strata, sparse.csr_matrix(self._slopes), sparse.csr_matrix(weight)]
        ends = np.cumsum([side.shape[0] for side in sides])
        mean, crossed, by_stratum, slopes, total = np.split(sparse.vstack(sides, "csr") @ rates, ends[:-1])
        second = squared @ rates.squared()
        own_noise = np.maximum(second - 2 * mean * crossed + mean**2 * unevenness, 0)
        own_noise /= np.maximum(1 - unevenness, 0.5)
        # Over the control wells, the ratio of these two unbiased terms is one plus the cells' dispersion.
        mass = (self.target < 0) * self.n_cells**2.0
        squares = mass @ ((1 - unevenness) * (second - mean * step))
        products = mass @ (unevenness * (mean**2 - second))
        ratio = np.divide(squares, products, out=np.ones_like(squares), where=products > 1e-9 * abs(squares))
        overall = total[0] / weight.sum()
        offset = self._imbalance @ slopes / (overall + TINY)
        expected = self._expected(by_stratum + 1e-9, mean) * np.exp(
            np.clip(offset, -_MAX_OFFSET, _MAX_OFFSET)
        )
        spread = unevenness * np.clip(ratio - 1, 0, 1e3)
        return mean / expected, step / expected, spread, own_noise / expected**2, overall[None]

    def _expected(self, by_stratum: np.ndarray, mean: np.ndarray) -> np.ndarray:
        """Fit strata beside wells by iterative proportional fitting, so that neither takes up the other."""
        exposure = self._exposure
        mass = np.asarray(exposure.sum(axis=1))
        profile = np.ones(by_stratum.shape)
        for _ in range(_SCALING_STEPS if exposure.getnnz(axis=1).max() > 1 else 0):
            level = (mean * mass + 1e-9) / (exposure @ profile)
            profile = by_stratum / np.maximum(exposure.T @ level, TINY)
        return exposure @ profile / mass

    def series(self, targets: np.ndarray, doses: np.ndarray) -> tuple[Series, np.ndarray] | None:
        """Return the series of these targets, which have these doses, and its wells.

        Doses that no chain of blocks links to the controls are left out. If that is all, there is no series.
        """
        dose = np.full(len(self._screen.targets) + 1, np.nan)
        dose[np.r_[targets, -1]] = np.r_[doses, 0]
        dose = dose[self.target]
        wells = np.flatnonzero(~np.isnan(dose))
        level = np.unique(dose[wells], return_inverse=True)[1]
        chain = _linked(level, self.block[wells])[self.block[wells]]
        wells = wells[np.isin(chain, chain[dose[wells] == 0])]
        wells = wells[np.isin(self.block[wells], self.block[wells][dose[wells] > 0])]
        if not len(wells):
            return None
        levels, level = np.unique(dose[wells], return_inverse=True)
        block = np.unique(self.block[wells], return_inverse=True)[1]
        arrays = self._rate, self._count_step, self._spread, self._own_noise
        covariates = _independent(self._covariates[wells], block)
        return Series(levels, level, block, covariates, *(x[wells] for x in arrays)), wells

    def correlation_factor(self, coefficients: np.ndarray) -> np.ndarray:
        """Return how far the genes' correlation between cells raises the variance of their weighted sums."""
        strata = self._sample_strata
        n_cells = np.maximum(strata.getnnz(axis=0), 1)[:, None]
        used = coefficients.any(axis=1)
        sample = self._sample[:, used]
        scores = sample @ coefficients[used]
        together = (scores**2).sum(axis=0) - ((strata.T @ scores) ** 2 / n_cells).sum(axis=0)
        apart = np.ravel(sample.power(2).sum(axis=0)) - (strata.T @ sample).power(2).T @ (1 / n_cells[:, 0])
        return np.maximum(together / np.maximum(apart @ coefficients[used] ** 2, TINY), 1)


def _linked(group: np.ndarray, place: np.ndarray) -> np.ndarray:
    """Number the places so that those that share a group, directly or through others, have one number."""
    shared = membership(group, group.max() + 1) @ one_hot(place, place.max() + 1)
    return connected_components(shared.T @ shared)[1]


def _independent(covariates: np.ndarray, block: np.ndarray) -> np.ndarray:
    """Return a basis of what the covariates add to the blocks."""
    blocks = np.eye(block.max() + 1)[block]
    centred = covariates - blocks @ (blocks.T @ covariates / blocks.sum(axis=0)[:, None])
    basis, lengths, _ = np.linalg.svd(centred, full_matrices=False)
    return basis[:, lengths > 1e-6]
