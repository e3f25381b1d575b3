"""Each group against its reference in each gene, with cells as the unit. Only sums over cells are needed."""

from __future__ import annotations

from collections.abc import Iterator
from math import comb
from typing import NamedTuple

import numba
import numpy as np
from scipy import sparse

from scident._screen import Matching, Screen, combinations

from ._tails import normal_score

# A gene's cells are weighted by their size to one of these powers.
_EXPONENTS = np.array([0.25, 0.5, 0.75, 1])
_BLOCK_ENTRIES = 2**19
# A group's own dispersion is averaged with the reference's, which counts as this many counts.
_PRIOR_COUNTS = 30
_MAX_DISPERSION = 1e3
_MAX_OFFSET = 3
# Where the sum of ``weight**k * rate**j`` is kept.
_SUM = {
    (k, j): place
    for place, (k, j) in enumerate([(1, 1), *((k, j) for k in (2, 3, 4) for j in range(1, k + 1))])
}


class GeneBlock(NamedTuple):
    """Some genes' rates, as cells by genes, with the weights that suit them.

    Attributes
    ----------
    dispersion
        Between reference cells of one stratum, a rate's variance beyond counting, over its squared mean.
    slopes
        Covariates by genes: the change in the log rate for a standard deviation.
    """

    genes: np.ndarray
    rates: sparse.csr_matrix
    exponent: float
    mean: np.ndarray
    dispersion: np.ndarray
    slopes: np.ndarray


class Comparison(NamedTuple):
    """Groups by genes.

    Attributes
    ----------
    mean, baseline
        The group's rate, and what the reference predicts for it.
    score
        Their difference, as a standard normal deviate.
    null_variance
        The variance of their log ratio if the group has no effect.
    change, variance
        That log ratio, and its variance.
    count_step, cell_variance
        What one count adds to the mean, and the part of the variance that is due to the group's cells
        differing.
    reference_variance
        The part that is due to the reference.
    unmixed
        What was taken out of the log ratio, as due to other groups in the same cells.
    """

    mean: np.ndarray
    baseline: np.ndarray
    score: np.ndarray
    null_variance: np.ndarray
    change: np.ndarray
    variance: np.ndarray
    count_step: np.ndarray
    cell_variance: np.ndarray
    reference_variance: np.ndarray
    unmixed: np.ndarray


def gene_blocks(screen: Screen, columns: np.ndarray, n_sums: int) -> Iterator[GeneBlock]:
    r"""Read the genes in blocks for which ``n_sums`` sums each fit in memory.

    A negative binomial rate has the variance :math:`m / s + \kappa m^2` in a cell of size :math:`s`. Its
    inverse is the best weight, and is close to :math:`s^{1 / (1 + \kappa m)}`. Unlike the inverse itself, a
    power weights a shallow sample's cells just as it would the same cells sequenced deeply.
    """
    references = {exponent: screen.terms(screen.weights(exponent)) for exponent in _EXPONENTS}
    plain = references[1]
    strata = _Slots(plain.by_stratum.sign(), plain.weight, screen.inverse_size)
    start = 0
    for rates in screen.rates(columns).column_blocks(max(1, _BLOCK_ENTRIES // n_sums)):
        mean = plain.weight @ rates / plain.weight.sum()
        squares, products = (terms.sum(axis=0) for terms in strata.dispersion_terms(strata.sums(rates)))
        dispersion = _dispersion(squares, products)
        best = 1 / (1 + dispersion * mean)
        choice = np.abs(best[:, None] - _EXPONENTS).argmin(axis=1) * (not screen.design.continuous)
        for level in np.unique(choice):
            some = np.flatnonzero(choice == level)
            part = rates[:, some]
            slopes = references[_EXPONENTS[level]].slopes @ part / np.maximum(mean[some], 1e-30)
            yield GeneBlock(start + some, part, _EXPONENTS[level], mean[some], dispersion[some], slopes)
        start += rates.shape[1]


def _dispersion(squares: np.ndarray, products: np.ndarray) -> np.ndarray:
    ratio = np.divide(squares, products, out=np.ones_like(squares), where=products > 1e-12 * np.abs(squares))
    return np.clip(ratio - 1, 0, _MAX_DISPERSION)


class _Slots:
    """Sets of cells, given as slots by cells. ``totals`` sums four powers of the weights, and w**2 / size."""

    def __init__(self, member: sparse.csr_matrix, weight: np.ndarray, inverse_size: np.ndarray):
        self._by_cell = member.T.tocsr()
        self._weight = weight
        powers = np.column_stack([weight**k for k in range(1, 5)] + [weight**2 * inverse_size])
        self.totals = (member @ powers).T[:, :, None]

    def sums(self, rates: sparse.csr_matrix) -> np.ndarray:
        """Return the sums of ``_SUM``, by slots by genes."""
        sums = np.zeros((self._by_cell.shape[1], rates.shape[1], len(_SUM)))
        links = self._by_cell.indptr, self._by_cell.indices
        _add_powers(*links, self._weight, rates.indptr, rates.indices, rates.data, sums)
        return np.ascontiguousarray(sums.transpose(2, 0, 1))

    def dispersion_terms(self, sums: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return two unbiased terms whose ratio, summed over slots, is one plus the dispersion."""
        mass = np.maximum(self.totals[0], 1e-30)
        unevenness = self.totals[1] / mass**2
        first = sums[_SUM[1, 1]]
        second = sums[_SUM[2, 2]]
        return (1 - unevenness) * (second - first / mass * self.totals[4]), unevenness * (first**2 - second)


@numba.njit(cache=True, nogil=True)
def _add_powers(
    starts: np.ndarray,
    slots: np.ndarray,
    weight: np.ndarray,
    offsets: np.ndarray,
    genes: np.ndarray,
    rates: np.ndarray,
    sums: np.ndarray,
) -> None:
    for cell in range(len(weight)):
        w = weight[cell]
        for link in range(starts[cell], starts[cell + 1]):
            for entry in range(offsets[cell], offsets[cell + 1]):
                x = w * rates[entry]
                terms = (x, w * x, x * x, w * w * x, w * x * x, x**3, w**3 * x, (w * x) ** 2, w * x**3, x**4)
                target = sums[slots[link], genes[entry]]
                for place in range(10):
                    target[place] += terms[place]


class CellTest:
    r"""A stratified score test for a ratio of rates, with the variance and the tails of a permutation test.

    In stratum :math:`k`, a group has the summed weight :math:`Q_{gk}` and the mean rate :math:`m_{gk}`, and
    its reference has :math:`Q_{rk}` and :math:`m_{rk}`. With :math:`h_k = Q_{gk} Q_{rk} / (Q_{gk} + Q_{rk})`,
    the score is :math:`\sum_k h_k (m_{gk} - m_{rk})`, and the fold change is Mantel and Haenszel's
    :math:`\sum_k h_k m_{gk} / \sum_k h_k m_{rk}`. Cumulants are pooled over the group and its reference.

    Parameters
    ----------
    member
        Groups by cells. A group is wholly inside the reference, or wholly outside.
    unmixing
        Groups by groups: what frees each of the others in its cells.
    exponent
        Cells are weighted by their size to this power.
    """

    def __init__(
        self, screen: Screen, member: sparse.csr_matrix, unmixing: sparse.csr_matrix, exponent: float
    ):
        reference = screen.terms(screen.weights(exponent))
        matching = Matching.of(member, reference)
        self._unmixing = unmixing
        self._borrowed = (unmixing - sparse.identity(unmixing.shape[0])).power(2)
        self._imbalance = matching.imbalance
        self._inflation = (matching.inflation * np.abs(unmixing.diagonal()))[:, None]
        self._covariance = reference.gram / reference.weight.sum()
        self._counting = np.average(reference.weight * screen.inverse_size) / np.average(reference.weight)

        group, cell = member.nonzero()
        matched = (matching.taken[group, screen.stratum[cell]] > 0) & (reference.weight[cell] > 0)
        group = group[matched]
        cell = cell[matched]
        slot = combinations(len(cell), group, screen.stratum[cell])
        first = np.unique(slot, return_index=True)[1]
        slots = sparse.csr_matrix((np.ones(len(cell)), (slot, cell)), (len(first), member.shape[1]))
        self._own = _Slots(slots, reference.weight, screen.inverse_size)
        self._strata = _Slots(reference.by_stratum.sign(), reference.weight, screen.inverse_size)
        self._stratum = screen.stratum[cell[first]]
        self._outside = ~reference.cells[cell[first], None]
        self._by_group = sparse.csr_matrix(
            (np.ones(len(first)), (group[first], np.arange(len(first)))), (member.shape[0], len(first))
        )

    def _pooled(self, own: np.ndarray, strata: np.ndarray) -> np.ndarray:
        return strata[:, self._stratum] + own * self._outside

    def compare(self, block: GeneBlock) -> Comparison:
        """Test these genes in every group."""
        own_sums = self._own.sums(block.rates)
        sums = self._pooled(own_sums, self._strata.sums(block.rates))
        own = self._own.totals
        totals = self._pooled(own, self._strata.totals)
        rest = totals - own
        share = own[0] / totals[0]
        precision = share * rest[0]
        total = np.maximum(self._by_group @ precision, 1e-30)
        rate = sums[_SUM[1, 1]] / totals[0]
        mean = self._by_group @ (precision / own[0] * own_sums[_SUM[1, 1]]) / total
        baseline = self._by_group @ (share * np.maximum(sums[_SUM[1, 1]] - own_sums[_SUM[1, 1]], 0)) / total
        pooled = np.maximum(self._by_group @ (precision * rate) / total, 1e-30)

        # Shallow cells are noisier, so the variance is divided between the sides as a count model has it.
        second, third, fourth = _cumulants(sums, totals, rate)
        of_own, of_rest = (side[4] + block.dispersion * rate * side[1] + 1e-30 for side in (own, rest))
        split = ((1 - share) ** 2 * of_own + share**2 * of_rest) / (of_own + of_rest)
        variance = np.maximum(self._by_group @ (second * split), 1e-30)
        third = self._by_group @ (share * (1 - share) * third) / variance**1.5
        fourth = self._by_group @ (share * (1 - share) * fourth) / variance**2
        share = np.clip(self._by_group @ (precision * share) / total, 1e-9, 1 - 1e-9)

        # The covariates scale the baseline. Their log-linear form is a guess, so its second order is doubt.
        offset = np.clip(self._imbalance @ block.slopes, -_MAX_OFFSET, _MAX_OFFSET)
        doubt = offset**4 / 4
        mixed = baseline * np.exp(offset)
        baseline = np.maximum(mean - self._unmixing @ (mean - mixed), 0)
        factor = self._inflation * self._unexplained(block)
        null_variance = variance / (total * pooled) ** 2 * factor + doubt
        silent = (pooled <= 1e-30) | (null_variance < 1e-14)
        z = (mean - baseline) * np.exp(-offset * (1 - share)) / (pooled * np.sqrt(null_variance))
        score = normal_score(*(np.where(silent, 0, x) for x in (z, third, fourth)), share)

        def side(totals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            """Return what one count adds to a side's mean, and the weight of its dispersion."""
            weight = (precision / totals[0] / (self._by_group.T @ total)) ** 2
            shape = (rate + 1e-12) / (self._by_group.T @ (pooled + 1e-12))
            return tuple(self._by_group @ (weight * totals[i] * shape**k) for i, k in ((4, 1), (1, 2)))

        step, spread = side(own)
        reference_step, reference_spread = side(rest)
        # Half a count is added to the lower side, and as much to the other, which keeps the sign.
        floor = np.where(mean < baseline, step, reference_step) / 2 + 1e-12
        # Taking out other targets leaves their noise in the baseline, which matters beside a large rise.
        borrowed = self._borrowed @ (variance / total**2)
        floor += np.where(baseline**2 < borrowed, np.sqrt(borrowed) - baseline, 0)
        seen = mean / (mean + _PRIOR_COUNTS * step + 1e-30)
        own_dispersion = _dispersion(*(self._by_group @ x for x in self._own.dispersion_terms(own_sums)))
        of_cells = spread * (seen * own_dispersion + (1 - seen) * block.dispersion)
        of_reference = reference_step / (baseline + floor) + reference_spread * block.dispersion
        of_reference = np.maximum(of_reference, borrowed / (baseline + floor) ** 2 / factor)
        return Comparison(
            mean=mean,
            baseline=baseline,
            score=score,
            null_variance=np.where(silent, 1e6, null_variance),
            change=np.log((mean + floor) / (baseline + floor)),
            variance=(step / (mean + floor) + of_cells + of_reference) * factor + doubt,
            count_step=step,
            cell_variance=of_cells * factor + doubt,
            reference_variance=of_reference * factor,
            unmixed=np.log((baseline + floor) / (mixed + floor)),
        )

    def _unexplained(self, block: GeneBlock) -> np.ndarray:
        """Return the share of each gene's variance between cells that the covariates leave."""
        explained = np.minimum(
            (block.slopes * (self._covariance @ block.slopes)).sum(axis=0), block.dispersion
        )
        total = block.dispersion + self._counting / np.maximum(block.mean, 1e-30) + 1e-30
        return np.maximum(1 - explained / total, 0.1)


def _cumulants(sums: np.ndarray, totals: np.ndarray, rate: np.ndarray) -> list[np.ndarray]:
    """Return the second to fourth cumulants of ``weight * (rate - its mean)``, summed over the cells."""
    moments = []
    for k in 2, 3, 4:
        moment = totals[k - 1] * np.ones_like(rate)
        for j in range(1, k + 1):
            moment = comb(k, j) * sums[_SUM[k, j]] - rate * moment
        moments.append(moment)
    unevenness = totals[1] / totals[0] ** 2
    second = np.maximum(moments[0], 0)
    return [second / (1 - unevenness), moments[1], moments[2] - 3 * unevenness * second**2]


def compare(
    screen: Screen, member: sparse.csr_matrix, columns: np.ndarray, unmixing: sparse.csr_matrix | None = None
) -> Iterator[tuple[GeneBlock, Comparison]]:
    """Test these genes in each group, given as groups by cells, block by block."""
    unmixing = sparse.identity(member.shape[0], format="csr") if unmixing is None else unmixing
    tests: dict[float, CellTest] = {}
    n_slots = (member @ screen.terms().strata).nnz + screen.stratum.max() + 1
    for block in gene_blocks(screen, columns, n_slots):
        if block.exponent not in tests:
            tests[block.exponent] = CellTest(screen, member, unmixing, block.exponent)
        yield block, tests[block.exponent].compare(block)
