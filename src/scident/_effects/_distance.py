"""Is a group's mean expression further from its reference than noise would put it?"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import pandas as pd
from scipy import sparse, stats

from scident._screen import Matching, Screen, one_hot

from ._null import Null, Resampling, ShiftVariance
from ._sandwich import Sandwich, directions
from ._space import Space

_FOLDS = 10
_TAIL = 0.025
# Cells are weighted by their size to this power, which suits rare and abundant genes alike.
_EXPONENT = 0.5
_SAMPLE_CELLS = 2000


class DistanceTest:
    """The statistic is a shift's squared length over what its own cells' lengths predict for it.

    It is taken in two *views*: all genes, and the axes in which other targets differ, where weak effects
    stand out. Those axes never saw the tested target or a control, so the labels cannot flatter it.

    Parameters
    ----------
    screen
        The cells.
    guides
        Control guides by cells, if there are enough of them to estimate how much guides differ.
    along_axes
        Whether to take the second view.
    like
        A test of the same cells in other strata, whose whitening and axes are used, and the only targets
        that will be tested.
    """

    def __init__(
        self,
        screen: Screen,
        guides: sparse.csr_matrix | None,
        along_axes: bool = True,
        like: tuple[DistanceTest, np.ndarray] | None = None,
    ):
        self._screen = screen
        self.reference = screen.terms(screen.weights(_EXPONENT))
        # One view leaves out each fold of the targets, and the last, for control guides, leaves out none.
        self._n_folds = min(_FOLDS, len(screen.targets))
        self._space: Space
        self._bases: list[np.ndarray]
        if like is None:
            wanted = np.ones(len(screen.rows), bool)
            self._space = Space(screen.scaled_rates, screen.stratum, screen.reference)
            axes = self._space.axes(screen.target, screen.target % self._n_folds, self._n_folds)
            self._bases = (
                list(axes) if along_axes and screen.moi == "low" and screen.replicates is None else []
            )
        else:
            wanted = np.r_[like[1], True][screen.target]
            self._space = Space(screen.scaled_rates, screen.stratum, screen.reference, like[0]._space, wanted)
            self._bases = like[0]._bases
        own_view = (screen.target % self._n_folds)[:, None] == np.arange(len(self._bases))
        along = self._space.norms_along(
            self._bases, own_view & wanted[:, None] | (screen.target < 0)[:, None]
        )
        self._norms = np.column_stack([self._space.norms, along])
        self._of_reference = np.vstack(
            [self.reference.by_stratum @ self._space.values, screen.scaled_slopes(_EXPONENT)]
        )
        self._sampled = self.reference.cells & (np.cumsum(self.reference.cells) <= _SAMPLE_CELLS)
        # With one control in each stratum, only all cells together show what chance does.
        if np.bincount(screen.stratum[self._sampled]).max() < 2:
            self._sampled = (self.reference.weight > 0) & (np.arange(len(screen.rows)) < _SAMPLE_CELLS)
        self._sample = self._space.cells(self._sampled)
        self._resampling = Resampling(
            [self._sample, *(self._sample @ basis.T.astype(np.float32) for basis in self._bases)],
            self._norms[self._sampled],
            screen.stratum[self._sampled],
            self.reference.weight[self._sampled],
        )
        self._sample, self._sample_df = _centred(self._sample, screen.stratum[self._sampled])
        self._sandwich = None
        if screen.replicates is not None:
            self._sandwich = Sandwich(self._space, self.reference, screen.replicates)
        self._guides = None
        if guides is not None:
            matching = Matching.of(guides, self.reference)
            statistic = self._squares(matching)[0] / np.maximum(matching.noise(self._norms), 1e-30)
            self._guides = statistic, self._resampling.null(matching.size), self._load(matching)

    def targets(self, tested: np.ndarray) -> pd.DataFrame:
        """Test the marked targets."""
        matching = self._screen.match_targets(self.reference).rows(tested)
        null = self._variance().widen(self._resampling.null(matching.size), self._load(matching))
        return self._judge(matching, null, 1 + np.flatnonzero(tested) % self._n_folds)

    def controls(self, member: sparse.csr_matrix, place: np.ndarray) -> pd.DataFrame:
        """Test groups of controls. ``place`` is each one's position among the guides, or -1."""
        matching = Matching.of(member, self.reference)
        null = self._resampling.null(matching.size)
        load = self._load(matching)
        widened = [self._variance(k).widen(null.rows([j]), load[[j]]) for j, k in enumerate(place)]
        view = np.full(len(place), self._n_folds + 1)
        return self._judge(matching, Null(*np.concatenate(widened, axis=1)), view)

    def without_genes(
        self, matching: Matching, genes: sparse.csr_matrix, siblings: sparse.csr_matrix | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Leave out some genes, given as groups by genes, and return p-values and three rows of products.

        With :math:`x` for the whitened shifts and :math:`y` for ``siblings @ x``, those are :math:`x^2`,
        :math:`x y` and :math:`y^2`.
        """
        genes = genes[:, self._screen.common]
        others = sparse.csr_matrix((genes.shape[0],) * 2) if siblings is None else siblings

        def products(run: slice, shift: Callable[..., np.ndarray]) -> np.ndarray:
            rows = np.arange(run.start, run.stop)
            used = np.union1d(rows, others[run].indices)
            shifts = shift(used, genes[used])
            x = shifts[np.searchsorted(used, rows)]
            y = others[run][:, used] @ shifts
            return np.array([np.einsum("ij,ij->i", *pair) for pair in ((x, x), (x, y), (y, y))])

        found = np.hstack(self._space.shifts(matching, self._of_reference, products))
        null = self._variance().widen(self._resampling.null(matching.size), self._load(matching))
        statistic = found[0] / np.maximum(matching.noise(self._space.norms), 1e-30)
        return Null(*(part[:, 0] for part in null)).pvalue(statistic), found

    def noise(self, matching: Matching) -> tuple[np.ndarray, np.ndarray]:
        """Return what each group's own cells add to its squared shift, and what its reference adds."""
        shared = matching.taken**2 @ (self.reference.by_stratum.power(2) @ self._space.norms)
        return matching.noise(self._space.norms) - shared, shared

    def _variance(self, without: int = -1) -> ShiftVariance:
        if self._guides is None:
            return ShiftVariance(*np.zeros((3, self._norms.shape[1])))
        statistic, null, load = self._guides
        others = np.arange(len(load)) != without
        return ShiftVariance.fit(statistic[others], null.rows(others), load[others])

    def _load(self, matching: Matching) -> np.ndarray:
        """Return the weight in each shift of the variance between guides, over that between cells."""
        return np.maximum(matching.concentration(self._screen.guide_assignment) * matching.size - 1, 0)

    def _squares(self, matching: Matching) -> list[np.ndarray]:
        """Return the shifts' squared lengths as groups by views, and the reference's spread along each.

        With replicates, what :class:`Sandwich` gives follows.
        """
        bases = self._bases
        sample = self._sample
        df = self._sample_df
        sandwich = self._sandwich

        def measure(run: slice, shift_of: Callable[..., np.ndarray]) -> list[np.ndarray]:
            shift = shift_of(run)
            squares = [np.square(part).sum(axis=1) for part in (shift, *(shift @ b.T for b in bases))]
            along = sample @ directions(shift).T.astype(np.float32)
            # A gene that no control has would otherwise give an infinite effect.
            spread = np.sqrt((np.square(along).sum(axis=0, dtype=float) + 0.01) / df)
            between = [] if sandwich is None else [sandwich(matching.rows(run), shift)]
            return [np.column_stack(squares), spread, *between]

        found = self._space.shifts(matching, self._of_reference, measure)
        return [np.concatenate(parts) for parts in zip(*found, strict=True)]

    def _judge(self, matching: Matching, null: Null, view: np.ndarray) -> pd.DataFrame:
        measured = self._squares(matching)
        squares, spread = measured[:2]
        noise = matching.noise(self._norms)
        statistic = squares / np.maximum(noise, 1e-30)
        # A group with no axes to be seen along has the first view twice.
        has_axes = np.array([False, *(len(basis) > 0 for basis in self._bases)])
        second = view * has_axes[view] if self._bases else 0 * view
        pair = np.arange(len(view))[:, None], np.column_stack([0 * second, second])
        null = Null(*(part[pair] for part in null))
        statistic = statistic[pair]
        noise = noise[pair]
        along = null.mean / np.maximum(matching.size, 1)[:, None]
        if self._sandwich is not None:
            scatter, scatter_along, dimensions = measured[2].T[:, :, None]
            null = null.raised(scatter / np.maximum(noise, 1e-30), dimensions)
            along = np.maximum(along, scatter_along)
        pvalues = null.pvalue(statistic)

        # The squared effect's estimate has variance a + b * truth. Its interval solves that for the truth.
        square = np.maximum(statistic - null.mean, 0) * noise
        a = null.variance * noise**2
        b = 4 * along

        def bound(z: np.ndarray | float) -> np.ndarray:
            return square + z * z * b / 2 + z * np.sqrt(a + b * square + (z * b) ** 2 / 4)

        low = bound(-stats.pearson3.isf(np.where(second, _TAIL / 2, _TAIL)[:, None], null.skew))
        ends = {"effect": square, "effect_low": low, "effect_high": bound(stats.norm.isf(_TAIL))}
        # The shift within some axes is a lower limit for the whole shift.
        table = pd.DataFrame(
            {name: np.sqrt(np.maximum(x.max(axis=1), 0)) / spread for name, x in ends.items()}
        )
        return table.assign(all_genes=pvalues[:, 0], shared_axes=np.where(second, pvalues[:, 1], np.nan))


def _centred(cells: np.ndarray, stratum: np.ndarray) -> tuple[np.ndarray, int]:
    """Return cells less their stratum's mean, and the degrees of freedom that are left."""
    _, code, sizes = np.unique(stratum, return_inverse=True, return_counts=True)
    means = one_hot(code, len(sizes)).T.astype(cells.dtype) @ cells / sizes[:, None].astype(cells.dtype)
    return cells - means[code], max(len(cells) - len(sizes), 1)
