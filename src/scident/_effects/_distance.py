"""Is a group's mean expression further from its reference than noise would put it?"""

from __future__ import annotations

import numpy as np
import pandas as pd
from scipy import sparse, stats

from scident._screen import Matching, Screen, combinations, dense

from ._null import Null, Resampling, ShiftVariance
from ._space import Space

_FOLDS = 10
_TAIL = 0.025
# Cells are weighted by their size to this power, which suits rare and abundant genes alike.
_EXPONENT = 0.5
_SAMPLE_CELLS = 2000
_MAX_LEVERAGE = 0.9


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
    """

    def __init__(self, screen: Screen, guides: sparse.csr_matrix | None):
        self._screen = screen
        self.reference = screen.terms(screen.weights(_EXPONENT))
        self._space = Space(screen.scaled_rates, screen.stratum, screen.reference)
        # One view leaves out each fold of the targets, and the last, for control guides, leaves out none.
        self._n_folds = min(_FOLDS, len(screen.targets))
        axes = self._space.axes(screen.target, screen.target % self._n_folds, self._n_folds)
        self._bases = list(axes) if screen.moi == "low" and screen.replicates is None else []
        self._norms = np.column_stack([self._space.norms, self._space.norms_along(self._bases)])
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
        self._guides = None
        if guides is not None:
            matching = Matching.of(guides, self.reference)
            statistic = self._measure(self._space.shift(matching), matching)[0]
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

    def without_genes(self, matching: Matching, genes: sparse.csr_matrix) -> tuple[np.ndarray, np.ndarray]:
        """Leave out some genes, given as groups by genes, and return p-values and whitened shifts."""
        shift = matching.shift(self._space.values)
        shift[genes[:, self._screen.common].nonzero()] = 0
        shift = self._space.whiten(shift)
        null = self._variance().widen(self._resampling.null(matching.size), self._load(matching))
        return null.pvalue(self._measure(shift, matching)[0])[:, 0], shift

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

    def _measure(self, shift: np.ndarray, matching: Matching) -> tuple[np.ndarray, np.ndarray]:
        """Return the statistic and its denominator, as groups by views."""
        noise = matching.noise(self._norms)
        squares = [np.square(part).sum(axis=1) for part in (shift, *(shift @ b.T for b in self._bases))]
        return np.column_stack(squares) / np.maximum(noise, 1e-30), noise

    def _judge(self, matching: Matching, null: Null, view: np.ndarray) -> pd.DataFrame:
        shift = self._space.shift(matching)
        statistic, noise = self._measure(shift, matching)
        # A group with no axes to be seen along has the first view twice.
        has_axes = np.array([False, *(len(basis) > 0 for basis in self._bases)])
        second = view * has_axes[view] if self._bases else 0 * view
        pair = np.arange(len(shift))[:, None], np.column_stack([0 * second, second])
        null = Null(*(part[pair] for part in null))
        statistic = statistic[pair]
        noise = noise[pair]
        along = null.mean / np.maximum(matching.size, 1)[:, None]
        if self._screen.replicates is not None:
            scatter, scatter_along, dimensions = self._between_replicates(matching, shift).T[:, :, None]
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
        spread = self._control_spread(shift)
        # The shift within some axes is a lower limit for the whole shift.
        table = pd.DataFrame(
            {name: np.sqrt(np.maximum(x.max(axis=1), 0)) / spread for name, x in ends.items()}
        )
        return table.assign(all_genes=pvalues[:, 0], shared_axes=np.where(second, pvalues[:, 1], np.nan))

    def _between_replicates(self, matching: Matching, shift: np.ndarray) -> np.ndarray:
        """Return groups by three: the replicates' noise in a squared shift, along it, and its dimensions.

        This is the cluster-robust (sandwich) variance, with Bell and McCaffrey's correction for leverage.
        """
        screen = self._screen
        assert screen.replicates is not None
        code = screen.replicates.code
        strata = self.reference.strata
        ones = np.ones(len(code))
        rest = self.reference.by_stratum.tocoo()
        slot = combinations(rest.nnz, rest.row, code[rest.col])
        first = np.unique(slot, return_index=True)[1]
        own = matching.own.tocoo()
        sample = combinations(own.nnz, own.row, code[own.col])
        start = np.unique(sample, return_index=True)[1]
        weights = sparse.csr_matrix(
            (np.r_[own.data, rest.data], (np.r_[sample, len(start) + slot], np.r_[own.col, rest.col])),
            (len(start) + len(first), len(code)),
        )
        sums = dense(sparse.vstack([weights, self.reference.by_stratum], "csr") @ self._space.values)
        means = sums[weights.shape[0] :] / np.maximum(self.reference.by_stratum @ ones, 1e-30)[:, None]
        # Each row gets its summed weight beside its sums.
        sums = np.c_[self._space.whiten(sums[: weights.shape[0]] - weights @ strata @ means), weights @ ones]
        by_replicate = screen.replicates.cells.T.tocsc()
        rows = []
        for group, direction in enumerate(_directions(shift)):
            mine = np.flatnonzero(own.row[start] == group)
            added = by_replicate[:, own.col[start[mine]]] @ sums[mine]
            taken = by_replicate[:, rest.col[first]].multiply(matching.taken[group, rest.row[first]])
            taken = taken @ sums[len(start) :]
            share = added[:, -1] / added[:, -1].sum()
            leverage = np.clip(np.maximum(share, taken[:, -1]), 0, _MAX_LEVERAGE)
            residuals = (added - taken - np.outer(share, added.sum(axis=0)))[:, :-1]
            residuals /= np.sqrt(1 - leverage)[:, None]
            gram = residuals @ residuals.T
            # The noise is itself estimated, which counts like fewer directions.
            overlap = np.square(np.triu(gram, 1)).sum() * 2 * (1 + 3 / np.count_nonzero(leverage))
            dimensions = max(gram.trace() ** 2 / max(overlap, 1e-30), 0.5)
            rows.append([gram.trace(), np.square(residuals @ direction).sum(), dimensions])
        return np.array(rows)

    def _control_spread(self, shift: np.ndarray) -> np.ndarray:
        """Return the standard deviation of the reference cells along each whitened shift."""
        along = pd.DataFrame(self._sample @ _directions(shift).T.astype(np.float32))
        strata = along.groupby(self._screen.stratum[self._sampled])
        squares = np.square(along - strata.transform("mean")).sum().to_numpy()
        # A gene that no control has would otherwise give an infinite effect.
        return np.sqrt((squares + 0.01) / max(len(along) - strata.ngroups, 1))


def _directions(shift: np.ndarray) -> np.ndarray:
    return shift / np.maximum(np.linalg.norm(shift, axis=1, keepdims=True), 1e-30)
