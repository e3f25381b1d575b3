"""The loops of the test between cells. A *slot* is the cells of one group in one stratum."""

from __future__ import annotations

from typing import NamedTuple

import numba
import numpy as np

# Genes are taken in tiles, whose sums stay in the processor's nearest cache.
TILE = 128
# Where the sum of ``weight**k * rate**j`` is kept, as ``Skj``.
S11, S21, S22, S31, S32, S33, S41, S42, S43, S44 = range(10)
N_SUMS = 10
# The totals of some cells are the sums of four powers of the weights, and of ``weight**2 / size``.
N_TOTALS = 5

_loop = numba.njit(cache=True, nogil=True, error_model="numpy", fastmath={"arcp", "contract"})


class Terms(NamedTuple):
    """Groups by genes: sums over each group's slots, which ``CellTest`` explains."""

    mean: np.ndarray
    baseline: np.ndarray
    pooled: np.ndarray
    variance: np.ndarray
    third: np.ndarray
    fourth: np.ndarray
    step: np.ndarray
    spread: np.ndarray
    reference_step: np.ndarray
    reference_spread: np.ndarray
    squares: np.ndarray
    products: np.ndarray


N_TERMS = len(Terms._fields)


class Tiles(NamedTuple):
    """Genes dealt into tiles, such that those of one tile have the same weights.

    Attributes
    ----------
    place
        Each gene's position, counted through all tiles.
    level
        Each tile's column of the weights.
    """

    place: np.ndarray
    level: np.ndarray

    @classmethod
    def of(cls, level: np.ndarray) -> Tiles:
        """Deal out genes with these levels."""
        n_tiles = -(-np.bincount(level) // TILE)
        place = np.zeros(len(level), np.uint32)
        for each, first in enumerate(np.cumsum(n_tiles) - n_tiles):
            place[level == each] = first * TILE + np.arange((level == each).sum())
        return cls(place, np.repeat(np.arange(len(n_tiles)), n_tiles))

    def tiled(self, values: np.ndarray) -> np.ndarray:
        """Turn an array whose last axis is the genes into one whose first is the tiles."""
        padded = np.zeros((*values.shape[:-1], len(self.level) * TILE))
        padded[..., self.place] = values
        return np.ascontiguousarray(np.moveaxis(padded.reshape(*values.shape[:-1], -1, TILE), -2, 0))

    def untiled(self, values: np.ndarray) -> np.ndarray:
        """Turn an array whose last two axes are the tiles and their genes into one by genes."""
        return values.reshape(*values.shape[:-2], -1).take(self.place.astype(np.intp), axis=-1)


@_loop
def by_tile(
    offsets: np.ndarray, genes: np.ndarray, values: np.ndarray, place: np.ndarray, n_tiles: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Sort rows of CSR by tile. Return each tile's start, the values, and ``row * TILE + gene in tile``."""
    starts = np.zeros(n_tiles + 1, np.uint64)
    for entry in range(len(genes)):
        starts[place[genes[entry]] // TILE + 1] += 1
    starts = np.cumsum(starts)
    filled = starts.copy()
    keys = np.empty(len(genes), np.uint32)
    rates = np.empty_like(values)
    for row in range(len(offsets) - 1):
        for entry in range(offsets[row], offsets[row + 1]):
            position = place[genes[entry]]
            tile = np.uint32(position // TILE)
            at = filled[tile]
            keys[at] = row * TILE + position % TILE
            rates[at] = values[entry]
            filled[tile] = at + np.uint64(1)
    return starts, keys, rates


@numba.njit(inline="always")
def _add_powers(sums: np.ndarray, gene: int, w: float, rate: float) -> None:
    x = w * rate
    wx = w * x
    xx = x * x
    sums[S11, gene] += x
    sums[S21, gene] += wx
    sums[S22, gene] += xx
    sums[S31, gene] += w * wx
    sums[S32, gene] += wx * x
    sums[S33, gene] += xx * x
    sums[S41, gene] += w * w * wx
    sums[S42, gene] += wx * wx
    sums[S43, gene] += wx * xx
    sums[S44, gene] += xx * xx


@_loop
def power_sums(
    starts: np.ndarray,
    keys: np.ndarray,
    rates: np.ndarray,
    level: np.ndarray,
    weight: np.ndarray,
    slot: np.ndarray,
    n_slots: int,
) -> np.ndarray:
    """Return tiles by slots by sums by genes, for what :func:`by_tile` gave. ``weight`` is levels by rows."""
    sums = np.zeros((len(level), n_slots, N_SUMS, TILE))
    for tile in range(len(level)):
        for entry in range(starts[tile], starts[tile + 1]):
            row = keys[entry] // TILE
            _add_powers(sums[tile, slot[row]], keys[entry] % TILE, weight[level[tile], row], rates[entry])
    return sums


@_loop
def add_slots(
    starts: np.ndarray,
    keys: np.ndarray,
    rates: np.ndarray,
    level: np.ndarray,
    weight: np.ndarray,
    slots: np.ndarray,
    own_totals: np.ndarray,
    pooled_totals: np.ndarray,
    strata: np.ndarray,
    dispersion: np.ndarray,
    carried: np.ndarray,
    terms: np.ndarray,
) -> None:
    """Add to ``terms``, which is terms by groups by tiles by genes, the slots that end among these rows.

    Parameters
    ----------
    starts, keys, rates, level, weight
        As in :func:`power_sums`, with the rows in the order of their slots.
    slots
        For each: the row before which it ends, its group, its stratum, and 1 if it is outside the reference.
    own_totals, pooled_totals
        Levels by slots by totals: of its cells, and of those with the reference's.
    strata
        The reference's :func:`power_sums`.
    carried
        Tiles by sums by genes, of a slot that began in earlier rows. It is replaced for the next rows.
    """
    own = np.empty((N_SUMS, TILE))
    group_terms = np.zeros((N_TERMS, TILE))
    for tile in range(len(level)):
        w = weight[level[tile]]
        _copy(carried[tile], own)
        entry = starts[tile]
        for slot in range(len(slots) + 1):
            end = slots[slot, 0] if slot < len(slots) else len(w)
            while entry < starts[tile + 1] and keys[entry] < end * TILE:
                _add_powers(
                    own, np.uint32(keys[entry] % TILE), w[np.uint32(keys[entry] // TILE)], rates[entry]
                )
                entry += np.uint64(1)
            if slot == len(slots):
                break
            _, group, stratum, outside = slots[slot]
            totals = own_totals[level[tile], slot], pooled_totals[level[tile], slot]
            _add_slot(own, strata[tile, stratum], float(outside), *totals, dispersion[tile], group_terms)
            if slot + 1 == len(slots) or slots[slot + 1, 1] != group:
                for term in range(N_TERMS):
                    for gene in range(TILE):
                        terms[term, group, tile, gene] += group_terms[term, gene]
                        group_terms[term, gene] = 0
        _copy(own, carried[tile])


@numba.njit(inline="always")
def _copy(source: np.ndarray, target: np.ndarray) -> None:
    for k in range(N_SUMS):
        for gene in range(TILE):
            target[k, gene] = source[k, gene]


@_loop
def _add_slot(
    own_sums: np.ndarray,
    reference_sums: np.ndarray,
    outside: float,
    own: np.ndarray,
    pooled: np.ndarray,
    dispersion: np.ndarray,
    terms: np.ndarray,
) -> None:
    """Add one slot to a tile's terms, and clear its sums."""
    # With shapes that are known as it is compiled, the loop takes several genes at once.
    a = own_sums.reshape((N_SUMS, TILE))
    b = reference_sums.reshape((N_SUMS, TILE))
    out = terms.reshape((N_TERMS, TILE))
    mass, own_squares, own_counting = own[0], own[1], own[4]
    t1, t2, t3, t4 = pooled[0], pooled[1], pooled[2], pooled[3]
    rest_squares = t2 - own_squares
    rest_counting = pooled[4] - own_counting
    share = mass / t1
    precision = share * (t1 - mass)
    drawn = share * (1 - share)
    unevenness = t2 / t1**2
    own_unevenness = own_squares / mass**2
    for gene in range(TILE):
        first = b[S11, gene] + outside * a[S11, gene]
        rate = first / t1
        # The central moments of weight * rate, by Horner's rule.
        second = 2 * (b[S21, gene] + outside * a[S21, gene]) - rate * t2
        second = max(b[S22, gene] + outside * a[S22, gene] - rate * second, 0.0)
        third = 3 * (b[S31, gene] + outside * a[S31, gene]) - rate * t3
        third = 3 * (b[S32, gene] + outside * a[S32, gene]) - rate * third
        third = b[S33, gene] + outside * a[S33, gene] - rate * third
        fourth = 4 * (b[S41, gene] + outside * a[S41, gene]) - rate * t4
        fourth = 6 * (b[S42, gene] + outside * a[S42, gene]) - rate * fourth
        fourth = 4 * (b[S43, gene] + outside * a[S43, gene]) - rate * fourth
        fourth = b[S44, gene] + outside * a[S44, gene] - rate * fourth
        # Shallow cells are noisier, so the variance is divided between the sides as a count model has it.
        of_own = own_counting + dispersion[gene] * rate * own_squares + 1e-30
        of_rest = rest_counting + dispersion[gene] * rate * rest_squares + 1e-30
        split = ((1 - share) ** 2 * of_own + share**2 * of_rest) / (of_own + of_rest)
        floored = rate + 1e-12
        out[0, gene] += (1 - share) * a[S11, gene]
        out[1, gene] += share * max(first - a[S11, gene], 0.0)
        out[2, gene] += precision * rate
        out[3, gene] += second / (1 - unevenness) * split
        out[4, gene] += drawn * third
        out[5, gene] += drawn * (fourth - 3 * unevenness * second**2)
        out[6, gene] += (1 - share) ** 2 * own_counting * floored
        out[7, gene] += (1 - share) ** 2 * own_squares * floored**2
        out[8, gene] += share**2 * rest_counting * floored
        out[9, gene] += share**2 * rest_squares * floored**2
        out[10, gene] += (1 - own_unevenness) * (a[S22, gene] - a[S11, gene] / mass * own_counting)
        # If only one cell has the gene, this is rounding, and no product of two cells.
        products = a[S11, gene] ** 2 - a[S22, gene]
        out[11, gene] += own_unevenness * (products if products > 1e-12 * a[S22, gene] else 0.0)
    for k in range(N_SUMS):
        for gene in range(TILE):
            a[k, gene] = 0
