"""Whether a combination's log fold changes are the sum of its parts'."""

from __future__ import annotations

import numpy as np
import pandas as pd
from scipy import sparse, special, stats

from scident._keys import OK
from scident._screen import CONTINUOUS_STEP, Screen

from ._cell_level import Comparison
from ._engine import Engine
from ._genes import GeneTests
from ._null import Null
from ._tails import MIN_PVALUE, simes

COLUMNS = ["departure", "departure_low", "departure_high", "magnitude", "pvalue"]
SINGLE_MISSING = "single missing"

# A gene is compared if each side is expected to have this many counts of it.
_MIN_COUNTS = 10
# The departure is measured in the genes that respond most: those at this FDR, within these numbers.
_RESPONDING_LEVEL = 0.05
_MIN_GENES = 5
_MAX_GENES = 100
_SAMPLE_CELLS = 500


def pair_tests(engine: Engine) -> pd.DataFrame:
    """Return ``COLUMNS``, ``n_cells`` and ``status`` for each combination."""
    screen = engine.cleaned
    parts = [screen.design.parts(label) for label in screen.targets]
    singles = {min(names): target for target, names in enumerate(parts) if len(names) == 1}
    pairs = np.flatnonzero([len(names) > 1 for names in parts])
    table = (
        engine.table.iloc[pairs].drop(columns="n_matched").reindex(columns=[*COLUMNS, "n_cells", "status"])
    )
    if not len(pairs):
        return table

    member = screen.assignment.T.tocsr()
    status = engine.table["status"].to_numpy()
    sides: dict[str, list] = {}
    for pair, label in zip(pairs, table.index, strict=True):
        if not parts[pair] <= singles.keys():
            table.loc[label, "status"] = SINGLE_MISSING
            continue
        groups = [pair, *(singles[name] for name in sorted(parts[pair]))]
        table.loc[label, "status"] = next((word for word in status[groups] if word != OK), OK)
        if table.loc[label, "status"] == OK:
            sides[label] = groups
    if not sides:
        return table

    used = np.unique(np.concatenate(list(sides.values())))
    tests = engine.test_genes(member, sparse.identity(member.shape[0], format="csr"), used)
    cells = _CellSample(screen, sparse.vstack([member[used], screen.reference * 1.0], "csr"), engine.columns)
    replicates = screen.replicates
    df = (
        np.full(len(used), np.inf)
        if replicates is None
        else replicates.samples(member[used], screen.reference).df
    )
    for label in sides:
        rows = used.searchsorted(sides[label])
        table.loc[label, COLUMNS] = _departure(tests.rows(rows), cells, rows, df[rows].min())
    table[COLUMNS[:3]] /= CONTINUOUS_STEP if screen.design.continuous else np.log(2)
    return table


class _CellSample:
    """Some cells of each group, from which the genes' correlations are taken. The reference is the last."""

    def __init__(self, screen: Screen, member: sparse.csr_matrix, columns: np.ndarray):
        self._cells = [cells[:_SAMPLE_CELLS] for cells in np.split(member.indices, member.indptr[1:-1])]
        self._taken = np.unique(np.concatenate(self._cells))
        self._rates = screen.rates(columns).take(np.isin(np.arange(member.shape[1]), self._taken))
        self._stratum = screen.stratum

    def correlation(self, group: int, genes: np.ndarray) -> np.ndarray:
        """Return genes by genes, within strata."""
        cells = self._cells[group]
        values = pd.DataFrame(self._rates[np.searchsorted(self._taken, cells)][:, genes].toarray())
        centred = (values - values.groupby(self._stratum[cells]).transform("mean")).to_numpy()
        scaled = centred / np.maximum(np.linalg.norm(centred, axis=0), 1e-30)
        correlation = scaled.T @ scaled
        np.fill_diagonal(correlation, 1)
        return correlation


def _departure(tests: GeneTests, cells: _CellSample, rows: np.ndarray, df: float) -> list[float]:
    """Test the first group against the sum of the others. ``df`` is that of the replicates."""
    own = Comparison(*(array.astype(float) for array in tests.cells))
    typical = np.r_[own.mean, own.baseline[:1]].mean(axis=0)
    genes = np.flatnonzero(typical > _MIN_COUNTS * own.count_step.max(axis=0))
    if not len(genes):
        return [0, 0, np.inf, np.nan, 1]
    own = Comparison(*(array[:, genes] for array in own))
    # Half a count makes the log of a mean nearly unbiased.
    mean = own.mean + own.count_step / 2
    change = np.log(mean / (own.baseline + own.count_step.min(axis=0) / 20))
    if np.isfinite(df):
        change += tests.change[:, genes] - own.change
    signs = np.r_[1, -np.ones(len(rows) - 1)]
    departure = signs @ change

    # Counting noise is taken halfway, in logs, between the means seen and the nearest ones that add up.
    between = np.maximum(tests.variance[:, genes] - own.variance, 0)
    shared = own.reference_variance.mean(axis=0) * signs.sum() ** 2
    additive = change
    for _ in range(4):
        variances = own.count_step / (mean * np.exp((additive - change) / 2)) + own.cell_variance + between
        variance = variances.sum(axis=0) + shared + 1e-30
        additive = change - signs[:, None] * variances * departure / variance
    total_df = df * (variance / np.maximum(between.sum(axis=0), 1e-30)) ** 2
    pvalues = np.maximum(
        2 * special.stdtr(np.minimum(total_df, 1e9), -np.abs(departure) / variance**0.5), MIN_PVALUE
    )

    # The effects that add up are independent of the departure, so they may pick and weight the genes.
    effects = additive + shared / signs.sum() * -departure / variance
    strength = np.square(effects / np.sqrt(variances + own.reference_variance + 1e-30)).max(axis=0)
    evidence = np.minimum(stats.chi2.sf(strength, 1) * len(rows), 1)
    n_responding = (stats.false_discovery_control(evidence) <= _RESPONDING_LEVEL).sum()
    top = np.argsort(-strength)[: np.clip(n_responding, _MIN_GENES, _MAX_GENES)]
    spreads = np.sqrt(np.r_[variances, shared[None]][:, top] / variance[top])
    correlation = sum(
        np.outer(spread, spread) * cells.correlation(row, genes[top])
        for spread, row in zip(spreads, [*rows, -1], strict=True)
    )
    error = np.sqrt(variance[top])
    score = departure[top] / error
    direction = effects[0, top] / error
    along = direction @ score / np.sqrt(max(direction @ correlation @ direction, 1e-30))

    # The most precise genes count as much as the median one, so that a few cannot speak for all.
    root = np.minimum(error / np.median(error), 1)
    correlation *= np.outer(root, root)
    powers = np.linalg.eigvalsh(correlation)
    null = Null(powers.sum(), 2 * (powers**2).sum(), 8 * (powers**3).sum())
    square = np.sum((root * score) ** 2)
    joined = simes(np.array([simes(pvalues), 2 * special.ndtr(-abs(along)), null.pvalue(square)]))
    excess = max(square - null.mean, 0)
    crossed = 4 * excess * (root * score) @ correlation @ (root * score) / (square + 1e-30)
    margin = stats.norm.isf(0.025) * np.sqrt(null.variance + crossed)
    ends = np.sqrt(np.maximum([excess, excess - margin, excess + margin], 0) / np.sum((root / error) ** 2))
    expected = direction @ (change[1:, top].sum(axis=0) / error)
    magnitude = 1 + direction @ score / expected if n_responding and expected > 0 else np.nan
    # How replicates make genes vary together is not known, so with them only the genes' own tests count.
    return [*ends, magnitude, float(simes(pvalues) if np.isfinite(df) else joined)]
