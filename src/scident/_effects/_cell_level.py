"""Each group against its reference in each gene, with cells as the unit. Only sums over cells are needed."""

from __future__ import annotations

from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from scipy import sparse

from scident._screen import EXPONENTS, Matching, Screen, Stream, arrays
from scident._workers import runs

from ._slots import N_SUMS, N_TERMS, S11, S22, TILE, Terms, Tiles, add_slots, by_tile, power_sums
from ._tails import normal_score

# Groups are tested in blocks of about so many pairs with a gene, and finished in runs that fit in a cache.
_BLOCK_PAIRS = 2**18
_CACHED_PAIRS = 2**14
# A group's own dispersion is averaged with the reference's, which counts as this many counts.
_PRIOR_COUNTS = 30
_MAX_DISPERSION = 1e3
_MAX_OFFSET = 3


class GeneModel(NamedTuple):
    r"""What the cells say about each gene, whichever groups are tested.

    A negative binomial rate has the variance :math:`m / s + \kappa m^2` in a cell of size :math:`s`. Its
    inverse is the best weight, and is close to :math:`s^{1 / (1 + \kappa m)}`. Unlike the inverse itself, a
    power weights a shallow sample's cells just as it would the same cells sequenced deeply.

    Attributes
    ----------
    exponents, level
        The powers in use, and each gene's position among them.
    dispersion
        Between reference cells of one stratum, a rate's variance beyond counting, over its squared mean.
    slopes
        Covariates by genes: the change in the log rate for a standard deviation.
    unexplained
        The share of the variance between cells that the covariates leave.
    strata, totals
        The reference's sums, as ``power_sums`` gives them, and its totals as levels by strata by totals.
    """

    columns: np.ndarray
    exponents: np.ndarray
    level: np.ndarray
    dispersion: np.ndarray
    slopes: np.ndarray
    unexplained: np.ndarray
    tiles: Tiles
    strata: np.ndarray
    totals: np.ndarray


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


_models: WeakKeyDictionary[Screen, GeneModel] = WeakKeyDictionary()


def gene_model(screen: Screen, columns: np.ndarray) -> GeneModel:
    """Fit these genes, unless they were the last to be fitted in this screen."""
    if screen not in _models or not np.array_equal(_models[screen].columns, columns):
        _models[screen] = _fitted(screen, columns)
    return _models[screen]


def _fitted(screen: Screen, columns: np.ndarray) -> GeneModel:
    rates = screen.rates(columns)
    plain = Tiles.of(np.zeros(len(columns), int))
    sums, totals = _reference_sums(screen, rates, plain, np.ones(1))
    first, second = (plain.untiled(sums[:, :, k].swapaxes(0, 1)) for k in (S11, S22))
    mass, squares, _, _, counting = totals[0].T[:, :, None]
    mass = np.maximum(mass, 1e-30)
    unevenness = squares / mass**2
    # Two unbiased terms, whose ratio is one plus the dispersion.
    dispersion = _dispersion(
        ((1 - unevenness) * (second - first / mass * counting)).sum(axis=0),
        (unevenness * (first**2 - second)).sum(axis=0),
    )
    del sums, first, second
    mean = screen.mean_rates(columns)
    best = 1 / (1 + dispersion * mean)
    choice = np.abs(best[:, None] - EXPONENTS).argmin(axis=1) * (not screen.design.continuous)
    used, level = np.unique(choice, return_inverse=True)
    exponents = EXPONENTS[used]

    n_covariates = screen.covariates.shape[1]
    slopes = np.zeros((n_covariates, len(columns)))
    unexplained = np.ones(len(columns))
    if n_covariates:
        slopes = screen.rate_sums.slopes[choice, :, columns].T / np.maximum(mean, 1e-30)
        explained = np.einsum("ag,gab,bg->g", slopes, screen.rate_sums.covariance[choice], slopes)
        counting = np.array([np.average(screen.inverse_size, weights=screen.weights(x)) for x in exponents])
        total = dispersion + counting[level] / np.maximum(mean, 1e-30) + 1e-30
        unexplained = np.maximum(1 - np.minimum(explained, dispersion) / total, 0.1)
    tiles = Tiles.of(level)
    sums, totals = _reference_sums(screen, rates, tiles, exponents)
    return GeneModel(columns, exponents, level, dispersion, slopes, unexplained, tiles, sums, totals)


def _totals(weight: np.ndarray, inverse_size: np.ndarray, slot: np.ndarray, n_slots: int) -> np.ndarray:
    """Return levels by slots by totals, given the weights as levels by cells."""
    powers = ((w, w * w, w * w * w, (w * w) ** 2, w * w * inverse_size) for w in weight)
    return np.array([np.column_stack([np.bincount(slot, x, n_slots) for x in some]) for some in powers])


def _reference_sums(
    screen: Screen, rates: Stream, tiles: Tiles, exponents: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    size = screen.size
    stratum = screen.stratum
    n_strata = stratum.max() + 1
    cells = np.flatnonzero(screen.reference & (size > 0))

    def summed(part: np.ndarray, block: sparse.csr_matrix) -> tuple[np.ndarray, np.ndarray]:
        present, slot = np.unique(stratum[part], return_inverse=True)
        entries = by_tile(*arrays(block), tiles.place, len(tiles.level))
        return present, power_sums(
            *entries, tiles.level, size[part] ** exponents[:, None], slot, len(present)
        )

    sums = np.zeros((len(tiles.level), n_strata, N_SUMS, TILE))
    by_stratum = cells[np.argsort(stratum[cells], kind="stable")]
    for _, (present, found) in rates.each(summed, by_stratum, "Summing the reference"):
        sums[:, present] += found
    weight = size[cells] ** exponents[:, None]
    return sums, _totals(weight, screen.inverse_size[cells], stratum[cells], n_strata)


def _dispersion(squares: np.ndarray, products: np.ndarray) -> np.ndarray:
    ratio = np.divide(squares, products, out=np.ones_like(squares), where=products > 1e-12 * np.abs(squares))
    return np.clip(ratio - 1, 0, _MAX_DISPERSION)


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
    columns
        The genes.
    unmixing
        Groups by groups: what frees each of the others in its cells.
    """

    def __init__(
        self,
        screen: Screen,
        member: sparse.csr_matrix,
        columns: np.ndarray,
        unmixing: sparse.csr_matrix | None = None,
    ):
        self.genes = gene_model(screen, columns)
        self._rates = screen.rates(columns)
        self._member = member
        self._unmixing = sparse.identity(member.shape[0], format="csr") if unmixing is None else unmixing
        self._size = screen.size
        self._inverse_size = screen.inverse_size
        self._stratum = screen.stratum
        self._reference = screen.reference
        imbalances = []
        inflations = []
        for exponent in self.genes.exponents if screen.covariates.size else self.genes.exponents[:1]:
            matching = Matching.of(member, screen.terms(screen.weights(exponent)))
            imbalances.append(matching.imbalance)
            inflations.append(matching.inflation * np.abs(self._unmixing.diagonal()))
        self._matched = matching.taken > 0
        self._imbalance = np.stack(imbalances, axis=1)
        self._inflation = np.column_stack(inflations)

    @property
    def groups_at_once(self) -> int:
        """How many groups to :meth:`compare` in one call."""
        return max(min(_BLOCK_PAIRS // len(self.genes.columns), self._rates.groups_at_once(self._member)), 1)

    def compare(self, groups: np.ndarray) -> Comparison:
        """Test every gene in these groups. Only their cells are read, and those of groups mixed with them."""
        genes = self.genes
        unmixing = self._unmixing[groups]
        used = np.union1d(groups, unmixing.indices)
        tiled, total, share = self._terms(used)
        own = np.searchsorted(used, groups)
        unmixing = unmixing[:, used]
        others = unmixing - sparse.identity(len(used), format="csr")[own]
        others.eliminate_zeros()

        level = np.minimum(genes.level, self._inflation.shape[1] - 1)
        slopes = genes.slopes * (level == np.arange(self._inflation.shape[1])[:, None, None])
        offset = self._imbalance[used].reshape(len(used), -1) @ slopes.reshape(-1, len(level))
        offset = np.clip(offset, -_MAX_OFFSET, _MAX_OFFSET)
        taken = borrowed = np.zeros((len(groups), 1))
        if others.nnz:
            mean, baseline, _, variance = genes.tiles.untiled(tiled[:4])
            taken = others @ ((mean - baseline * np.exp(offset)) / total[:, genes.level])
            borrowed = others.power(2) @ (np.maximum(variance, 1e-30) / total[:, genes.level] ** 2)

        found = np.empty((len(Comparison._fields), len(groups), len(level)), np.float32)
        for run in runs(len(groups), _CACHED_PAIRS // len(level)):
            rows = own[run]
            part = _comparison(
                Terms(*genes.tiles.untiled(tiled[:, rows])),
                total=total[rows].take(genes.level, axis=1),
                share=share[rows].take(genes.level, axis=1),
                offset=offset[rows],
                factor=self._inflation[groups[run]].take(level, axis=1) * genes.unexplained,
                taken=taken[run],
                borrowed=borrowed[run],
                dispersion=genes.dispersion,
            )
            for array, values in zip(found, part, strict=True):
                array[run] = values
        return Comparison(*found)

    def _terms(self, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the tiled terms and, as groups by levels, the summed precision and the group's share."""
        genes = self.genes
        tiles = genes.tiles
        group, cell = self._member[groups].nonzero()
        matched = self._matched[groups[group], self._stratum[cell]] & (self._size[cell] > 0)
        code = group[matched].astype(int) * self._matched.shape[1] + self._stratum[cell[matched]]
        order = np.lexsort([cell[matched], code])
        cell = cell[matched][order]
        codes, first, slot, n_cells = np.unique(code[order], True, True, True)
        group, stratum = np.divmod(codes, self._matched.shape[1])
        outside = ~self._reference[cell[first]]
        slots = np.column_stack([first + n_cells, group, stratum, outside])
        weight = self._size[cell] ** genes.exponents[:, None]
        own = _totals(weight, self._inverse_size[cell], slot, len(slots))
        pooled = genes.totals[:, stratum] + own * outside[:, None]

        terms = np.zeros((N_TERMS, len(groups), len(tiles.level), TILE))
        carried = np.zeros((len(tiles.level), N_SUMS, TILE))
        dispersion = tiles.tiled(genes.dispersion)
        for run in runs(len(cell), self._rates.block_cells):
            ending = slice(*np.searchsorted(slots[:, 0], [run.start, run.stop], "right"))
            add_slots(
                *by_tile(*arrays(self._rates.read(cell[run])), tiles.place, len(tiles.level)),
                tiles.level,
                np.ascontiguousarray(weight[:, run]),
                slots[ending] - [run.start, 0, 0, 0],
                np.ascontiguousarray(own[:, ending]),
                np.ascontiguousarray(pooled[:, ending]),
                genes.strata,
                dispersion,
                carried,
                terms,
            )
        share = own[..., 0] / pooled[..., 0]
        precision = share * (pooled[..., 0] - own[..., 0])
        total, shares = (
            np.column_stack([np.bincount(group, row, len(groups)) for row in x])
            for x in (precision, precision * share)
        )
        total = np.maximum(total, 1e-30)
        return terms, total, np.clip(shares / total, 1e-9, 1 - 1e-9)


def _comparison(
    terms: Terms,
    *,
    total: np.ndarray,
    share: np.ndarray,
    offset: np.ndarray,
    factor: np.ndarray,
    taken: np.ndarray,
    borrowed: np.ndarray,
    dispersion: np.ndarray,
) -> Comparison:
    """Turn sums over slots into tests.

    The covariates move the log baseline by ``offset``, and multiply variances by ``factor``. Other groups in
    the same cells take ``taken`` from the baseline, and add the variance ``borrowed``.
    """
    mean = terms.mean / total
    pooled = np.maximum(terms.pooled / total, 1e-30)
    variance = np.maximum(terms.variance, 1e-30)
    third = terms.third / (variance * np.sqrt(variance))
    fourth = terms.fourth / variance**2

    # The covariates' log-linear form is a guess, so its second order is doubt.
    doubt = np.square(offset**2) / 4
    mixed = terms.baseline / total * np.exp(offset)
    baseline = np.maximum(mixed - taken, 0)
    null_variance = variance / (total * pooled) ** 2 * factor + doubt
    silent = (pooled <= 1e-30) | (null_variance < 1e-14)
    z = (mean - baseline) * np.exp(-offset * (1 - share)) / (pooled * np.sqrt(null_variance))
    z[silent] = 0
    score = normal_score(z, third, fourth, share)

    # For each side: what one count adds to its mean, and the weight of its dispersion.
    per_count = 1 / (total**2 * (pooled + 1e-12))
    per_square = per_count / (pooled + 1e-12)
    step = terms.step * per_count
    reference_step = terms.reference_step * per_count
    # Half a count is added to the lower side, and as much to the other, which keeps the sign.
    floor = np.where(mean < baseline, step, reference_step) / 2 + 1e-12
    # Taking out other targets leaves their noise in the baseline, which matters beside a large rise.
    floor += np.maximum(np.sqrt(borrowed) - baseline, 0)
    raised = baseline + floor
    seen = mean / (mean + _PRIOR_COUNTS * step + 1e-30)
    own_dispersion = _dispersion(terms.squares, terms.products)
    of_cells = terms.spread * per_square * (seen * own_dispersion + (1 - seen) * dispersion)
    of_reference = reference_step / raised + terms.reference_spread * per_square * dispersion
    of_reference = np.maximum(of_reference, borrowed / (raised**2 * factor))
    null_variance[silent] = 1e6
    return Comparison(
        mean=mean,
        baseline=baseline,
        score=score,
        null_variance=null_variance,
        change=np.log((mean + floor) / raised),
        variance=(step / (mean + floor) + of_cells + of_reference) * factor + doubt,
        count_step=step,
        cell_variance=of_cells * factor + doubt,
        reference_variance=of_reference * factor,
        unmixed=np.log(raised / (mixed + floor)),
    )
