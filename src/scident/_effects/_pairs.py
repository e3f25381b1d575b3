"""Whether a combination's log fold changes are the sum of its parts'."""

from __future__ import annotations

import numpy as np
import pandas as pd
from scipy import special, stats

from scident._keys import OK
from scident._stats._distance import gamma_tail
from scident._stats._fdr import Z, simes

from ._contrasts import Change, Term, contrast
from ._engine import Engine
from ._results import GeneTests

COLUMNS = ["departure", "departure_low", "departure_high", "magnitude", "pvalue"]
SINGLE_MISSING = "single missing"

# A gene is compared if each side is expected to have this many counts of it.
_MIN_COUNTS = 10
# The departure is measured in the genes that respond most: those at this FDR, within these numbers.
_RESPONDING_LEVEL = 0.05
_MIN_GENES = 5
_MAX_GENES = 100
_SAMPLE_CELLS = 500
# The singles' squared response must be this many standard errors to measure the pair's against.
_CLEAR = 10


def pair_tests(engine: Engine) -> pd.DataFrame:
    """Return ``COLUMNS``, ``n_cells`` and ``status`` for each combination."""
    screen = engine.screen
    parts = [screen.design.parts(label) for label in screen.targets]
    singles = {min(names): target for target, names in enumerate(parts) if len(names) == 1}
    pairs = np.flatnonzero([len(names) > 1 for names in parts])
    table = engine.table.iloc[pairs].reindex(columns=[*COLUMNS, "n_cells", "status"])
    if not len(pairs):
        return table

    status = engine.table["status"].to_numpy()
    row = np.cumsum(engine.tested) - 1
    for pair, label in zip(pairs, table.index, strict=True):
        if not parts[pair] <= singles.keys():
            table.loc[label, "status"] = SINGLE_MISSING
            continue
        groups = np.r_[pair, [singles[name] for name in sorted(parts[pair])]]
        table.loc[label, "status"] = next((word for word in status[groups] if word != OK), OK)
        if table.loc[label, "status"] == OK:
            table.loc[label, COLUMNS] = _departure(engine, row[groups])
    table[COLUMNS[:3]] /= 1 if screen.design.continuous else np.log(2)
    return table


def _correlation(engine: Engine, cells: np.ndarray, genes: np.ndarray) -> np.ndarray:
    """Return genes by genes, in some of these cells."""
    residuals = engine.test.cells.residuals(cells[:_SAMPLE_CELLS], genes).astype(float)
    scaled = residuals / np.maximum(np.linalg.norm(residuals, axis=0), 1e-30)
    correlation = scaled.T @ scaled
    np.fill_diagonal(correlation, 1)
    return correlation


def _magnitude(
    change: np.ndarray, variances: np.ndarray, of_reference: np.ndarray, weigh_by: np.ndarray
) -> float:
    """Return the slope of the first row on the sum of the others, without what their noise adds to it.

    A gene that only the first row changes has no say. The slope is NaN unless the sum is clear of its noise.
    """
    n_singles = len(change) - 1
    predicted = change[1:].sum(axis=0)
    shared = n_singles * of_reference.mean(axis=0)
    noise = (variances[1:].sum(axis=0) + n_singles * shared) / weigh_by
    square = np.sum(predicted**2 / weigh_by - noise)
    if square < _CLEAR * np.sqrt(2 * np.sum(noise**2)):
        return np.nan
    return float(np.sum((predicted * change[0] - shared) / weigh_by) / square)


def _departure(engine: Engine, rows: np.ndarray) -> list[float]:
    """Test the first of these targets against the sum of the others."""
    tests = engine.genes.rows(rows)
    typical = np.abs(np.r_[tests.mean, tests.baseline[:1]]).mean(axis=0)
    genes = np.flatnonzero(typical > _MIN_COUNTS * tests.count_step.max(axis=0))
    if not len(genes):
        return [0, 0, np.inf, np.nan, 1]
    own = GeneTests(*(array[:, genes].astype(float) if array.ndim > 1 else array for array in tests))
    change = own.change
    counting = own.count_step
    if not engine.design.continuous:
        # Half a count makes the log of a mean nearly unbiased.
        mean = own.mean + own.count_step / 2
        change = np.log(mean / (own.baseline + own.count_step.min(axis=0) / 20))
        counting = own.count_step / mean
    signs = np.r_[1, -np.ones(len(rows) - 1)]
    departure = signs @ change

    # Counting noise is taken halfway, in logs, between the means seen and the nearest ones that add up.
    between = own.unit_variance
    shared = own.reference_variance.mean(axis=0) * signs.sum() ** 2
    additive = change
    for _ in range(4):
        variances = counting * np.exp(np.clip(change - additive, -40, 40) / 2) + own.cell_variance + between
        variance = variances.sum(axis=0) + shared + 1e-30
        additive = change - signs[:, None] * variances * departure / variance
    names = engine.table.index[engine.tested][rows]
    pvalues = contrast([*map(Term, signs, (Change(engine, x) for x in names))], engine.columns[genes]).pvalue

    # The effects that add up are independent of the departure, so they may pick and weight the genes.
    effects = additive + shared / signs.sum() * -departure / variance
    strength = np.square(effects / np.sqrt(variances + own.reference_variance + 1e-30)).max(axis=0)
    evidence = np.minimum(stats.chi2.sf(strength, 1) * len(rows), 1)
    n_responding = (stats.false_discovery_control(evidence) <= _RESPONDING_LEVEL).sum()
    top = np.argsort(-strength)[: np.clip(n_responding, _MIN_GENES, _MAX_GENES)]
    spreads = np.sqrt(np.r_[variances, shared[None]][:, top] / variance[top])
    sides = [*(engine.targets[row].cells for row in rows), np.flatnonzero(engine.settled.reference)]
    correlation = sum(
        np.outer(spread, spread) * _correlation(engine, cells, genes[top])
        for spread, cells in zip(spreads, sides, strict=True)
    )
    error = np.sqrt(variance[top])
    score = departure[top] / error
    direction = effects[0, top] / error
    along = direction @ score / np.sqrt(max(direction @ correlation @ direction, 1e-30))

    # The most precise genes count as much as the median one, so that a few cannot speak for all.
    root = np.minimum(error / np.median(error), 1)
    correlation *= np.outer(root, root)
    powers = np.linalg.eigvalsh(correlation)
    square = np.sum((root * score) ** 2)
    noise = np.sqrt(2 * (powers**2).sum())
    broad = gamma_tail((square - powers.sum()) / noise, 8 * (powers**3).sum() / noise**3)
    joined = simes(np.array([simes(pvalues), 2 * special.ndtr(-abs(along)), broad]))
    excess = max(square - powers.sum(), 0)
    crossed = 4 * excess * (root * score) @ correlation @ (root * score) / (square + 1e-30)
    margin = Z * np.sqrt(noise**2 + crossed)
    ends = np.sqrt(np.maximum([excess, excess - margin, excess + margin], 0) / np.sum((root / error) ** 2))
    magnitude = _magnitude(change[:, top], variances[:, top], own.reference_variance[:, top], variance[top])
    # How replicates make genes vary together is not known, so with them only the genes' own tests count.
    pvalue = simes(pvalues) if engine.unit == "replicate" else joined
    # With nothing changed in any of them, there is nothing to depart from.
    return [*ends, magnitude, float(max(pvalue, simes(tests.any_change)))]
