"""Each drug's dose response: in every gene, in the programmes, and in its responding genes together."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pandas as pd

from scident._keys import FEW_CELLS, FEW_REPLICATES, MIN_TARGET_CELLS, NOT_ESTIMABLE, OK
from scident._screen import MAX_INFLATION
from scident._stats._fdr import qvalues
from scident._stats._hill import Curves
from scident._stats._moderation import ERRATIC_SHARE, VARIANCES, fit_priors, typical, vague_prior

from ._dose_curve import dose_means, fit_curves, without_blocks
from ._dose_trend import Trend, best_shape, relative, shape_likelihoods, trend_test
from ._dose_wells import TINY, Series, Wells
from ._procedure import Procedure

FEW_DOSES = "few doses"
NO_TREND = "no trend found"
BRACKETED = "EC50 found"
NOT_BRACKETED = "EC50 not bracketed"
CURVE_COLUMNS = ["ec50", "ec50_low", "ec50_high", "hill", "max_effect", "highest_dose_effect"]
_LAYOUT = ["n_doses", "n_wells", "n_cells", "status"]
_MIN_CURVE_DOSES = 3
# The prior of the variance between wells is fitted to this many drugs at most.
_PRIOR_DRUGS = 20
_LEADING_GENES = 200
# A score s is fitted as the rate 1 + s times this. So near 1, the model of rates is an additive one.
_SCORE_STEP = 1e-5


class Responses(NamedTuple):
    """A ``table`` with a row for each feature, and features by doses: the points and the fitted curve."""

    table: pd.DataFrame
    effect: np.ndarray
    standard_error: np.ndarray
    fitted: np.ndarray


class Drug(NamedTuple):
    """One drug. ``doses`` has each ``dose`` with its ``n_wells`` and ``n_cells``.

    ``together`` has one row, for its leading genes as a whole.
    """

    doses: pd.DataFrame
    genes: Responses
    together: Responses
    programmes: Responses


class DoseStudy:
    """The drugs of a screen.

    Attributes
    ----------
    table
        Each drug's ``dose_unit``, ``n_doses``, ``n_wells``, ``n_cells`` and ``status``, which is ``ok`` if
        it can be tested.
    """

    def __init__(self, test: Procedure):
        screen = test.cells.screen
        self._wells = Wells(test)
        self._has_replicates = screen.replicates is not None
        labels = screen.design.doses(screen.targets)
        self._labels = {
            drug: (screen.targets.get_indexer(rows.index), rows["dose"].to_numpy())
            for drug, rows in labels.groupby("drug")
        }
        units = labels.groupby("drug")["dose_unit"].first()
        rows = [*map(self._describe, self._labels)]
        self.table = pd.DataFrame(rows, units.index.rename("perturbation"), _LAYOUT)
        self.table.insert(0, "dose_unit", units)
        self.tested = self.table.index[self.table["status"] == OK]
        if len(self.tested):
            some = [self._series(drug)[0] for drug in self.tested[:: -(-len(self.tested) // _PRIOR_DRUGS)]]
            likelihood = np.stack([best_shape(shape_likelihoods(series, VARIANCES)) for series in some])
            self._prior = fit_priors(likelihood, test.cells.model.mean, ERRATIC_SHARE)

    def _describe(self, drug: str) -> tuple[int, int, int, str]:
        targets, doses = self._labels[drug]
        wells = np.isin(self._wells.target, targets)
        n_cells = self._wells.n_cells[wells].sum()
        status = FEW_DOSES if len(doses) < 2 else self._status(drug)
        return len(doses), wells.sum(), n_cells, status

    def _status(self, drug: str) -> str:
        if (found := self._wells.layout(*self._labels[drug])) is None:
            return NOT_ESTIMABLE
        series, wells = found
        if np.bincount(series.level > 0, self._wells.n_cells[wells]).min() < MIN_TARGET_CELLS:
            return FEW_CELLS
        if len(series.doses) <= 2:
            return FEW_DOSES
        if series.df < 2:
            return FEW_REPLICATES
        rank = series.level[:, None] * 1.0
        left = np.square(series.nuisance.residuals(rank, np.ones_like(rank))).mean()
        return OK if left * MAX_INFLATION > rank.var() else NOT_ESTIMABLE

    def _series(self, drug: str) -> tuple[Series, np.ndarray]:
        found = self._wells.layout(*self._labels[drug])
        assert found is not None
        return relative(self._wells.measured(*found)), found[1]

    def trend(self, drug: str) -> Trend:
        """Only test one drug's genes."""
        return trend_test(self._series(drug)[0], VARIANCES, self._prior)

    def analyse(self, drug: str, programmes: np.ndarray, fdr: float) -> Drug:
        """Test one drug and fit its curves. ``programmes`` is genes by programmes, in log2 fold changes."""
        series, wells = self._series(drug)
        trend = trend_test(series, VARIANCES, self._prior)
        alpha = typical(trend.weights, VARIANCES)
        qvalue = qvalues(trend.pvalue)
        # The leading genes stand for the drug, which may have a trend at another FDR than they have.
        leading = np.argsort(trend.pvalue, kind="stable")[: np.clip((qvalue <= fdr).sum(), 1, _LEADING_GENES)]
        some = np.union1d(np.flatnonzero(qvalue <= fdr), leading)
        chosen = series.features(some)
        curves, alpha[some] = fit_curves(chosen, VARIANCES, self._prior[some], alpha[some], chosen.rate)
        means = dose_means(series, alpha)
        change, error = (values / np.log(2) for values in means.log_ratios())
        genes = _responses(series.doses, curves, some, change, error, 1 / np.log(2))
        genes.table["pvalue"] = trend.pvalue

        rates = without_blocks(series, means, alpha)
        # A gene leads partly because its wells agree by chance, so it is taken to vary as its peers do.
        alpha = np.maximum(alpha, typical(self._prior, VARIANCES))
        together = self._together(rates, alpha, change, leading, genes.fitted[leading, -1])
        # Those genes were chosen for their trend, so the test is that of all genes.
        together.table["pvalue"] = trend.any_feature
        n_cells = np.bincount(series.level, self._wells.n_cells[wells]).astype(int)
        doses = pd.DataFrame({"dose": series.doses, "n_wells": np.bincount(series.level), "n_cells": n_cells})
        by_programme = self._scores(rates, alpha, change, programmes)
        if not self._has_replicates:
            # Programmes that were found with cells as the unit may be one well's noise.
            by_programme.table["pvalue"] = by_programme.table["pvalue"].clip(lower=trend.any_feature)
        return Drug(doses[1:], genes, together, by_programme)

    def _together(
        self, genes: Series, alpha: np.ndarray, change: np.ndarray, leading: np.ndarray, sizes: np.ndarray
    ) -> Responses:
        """Fit one curve to the leading genes, weighted by the ``sizes`` of their responses.

        Sizes that share the noise of one dose would pull the EC50 toward it. So they are measured again,
        along the common curve.
        """
        pattern = np.zeros((len(alpha), 1))
        for _ in range(2):
            pattern[leading, 0] = sizes / (np.sqrt(np.square(sizes).mean()) + TINY)
            found = self._scores(genes, alpha, change, pattern)
            curve = np.r_[0, found.fitted[0]][genes.level, None]
            sizes = genes.nuisance.residuals(curve, np.ones_like(curve))[:, 0] @ genes.rate[:, leading]
        return found

    def _scores(
        self, genes: Series, alpha: np.ndarray, change: np.ndarray, patterns: np.ndarray
    ) -> Responses:
        """Regress each well's genes on these patterns, and treat each coefficient as a feature.

        A coefficient is linear in the rates, so it has the EC50 of its genes. It is then scaled to agree
        with the regression of their log2 fold changes, ``change``, at the dose where it is largest.
        """
        if not patterns.shape[1]:
            none = np.zeros((0, len(genes.doses) - 1))
            return Responses(pd.DataFrame(columns=[*CURVE_COLUMNS, "pvalue"], dtype=float), none, none, none)
        precision = 1 / ((genes.count_step + genes.spread).mean(axis=0) + alpha)
        weighted = precision[:, None] * patterns
        coefficients = weighted @ np.linalg.pinv(patterns.T @ weighted)
        steps = _SCORE_STEP / np.log(2) * coefficients
        of_cells = np.maximum(genes.own_noise @ steps**2, (genes.count_step + genes.spread) @ steps**2)
        factor = self._wells.correlation_factor(coefficients)
        # Wells differ gene by gene. As far as the genes move together, so does their whole response.
        together = np.square(alpha**0.5 * (genes.rate - genes.rate[genes.level == 0].mean(axis=0)) @ steps)
        of_wells = (alpha * np.maximum(genes.rate, 1) ** 2) @ steps**2 + (1 - 1 / factor) * together
        noise = of_cells * factor + of_wells + TINY
        rate = 1 + (genes.rate - 1) @ steps
        series = relative(Series(*genes[:4], rate, 0 * noise, noise, noise))

        grid = VARIANCES * _SCORE_STEP**2
        prior = vague_prior(np.median(noise, axis=0), grid)
        trend = trend_test(series, grid, prior)
        curves, alpha = fit_curves(series, grid, prior, typical(trend.weights, grid), genes.rate @ steps)
        effect, error = (values / _SCORE_STEP for values in dose_means(series, alpha).log_ratios())
        rows = np.arange(len(effect))
        largest = np.abs(effect).argmax(axis=1)
        ratio = (coefficients.T @ change)[rows, largest] / (effect[rows, largest] + TINY)
        clear = (np.abs(effect) > 3 * error)[rows, largest] & (ratio > 0)
        scale = np.where(clear, ratio, 1)[:, None]
        found = _responses(series.doses, curves, rows, effect * scale, error * scale, scale / _SCORE_STEP)
        found.table["pvalue"] = trend.pvalue
        return found


def _responses(
    doses: np.ndarray,
    curves: Curves,
    rows: np.ndarray,
    effect: np.ndarray,
    error: np.ndarray,
    scale: np.ndarray | float,
) -> Responses:
    """Tabulate the curves of these rows. ``scale`` turns a natural log ratio into an effect."""
    bracketed = (curves.low >= doses[1]) & (curves.high <= doses[-1]) & (len(doses) > _MIN_CURVE_DOSES)
    effects = scale * np.log(np.c_[curves.fitted[:, 1:], curves.top] / curves.bottom[:, None])
    whole = np.where(bracketed, 1, np.nan)
    columns = [curves.ec50 * whole, curves.low, curves.high, curves.slope * whole, effects[:, -1] * whole]
    values = np.full((len(effect), len(CURVE_COLUMNS)), np.nan)
    values[rows] = np.column_stack([*columns, effects[:, -2]])
    fitted = np.full(effect.shape, np.nan)
    fitted[rows] = effects[:, :-1]
    return Responses(pd.DataFrame(values, columns=CURVE_COLUMNS), effect, error, fitted)
