"""What a change is tested against: no change, a least change, or a change in one direction."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
from scipy import special

from scident._arguments import require_at_least, require_choice

from ._fdr import MIN_PVALUE, Z

Alternative = Literal["two-sided", "greater", "less"]

# With no least change given, a change of this size in log2 is the one to rule out.
SMALL_CHANGE = 0.5
# The square of Student's t over its degrees of freedom, in falling order.
_HEAVINESS = np.geomspace(1e9, 1e-6, 300)


@dataclass(frozen=True)
class Hypothesis:
    """``min_effect`` is in log2. Changes and their variances are in natural logs."""

    min_effect: float = 0
    alternative: Alternative = "two-sided"

    def __post_init__(self) -> None:
        require_at_least(0, min_effect=self.min_effect)
        require_choice("alternative", self.alternative, get_args(Alternative))

    @property
    def is_plain(self) -> bool:
        """Whether any change counts."""
        return self == Hypothesis()

    @property
    def small(self) -> float:
        """The log2 fold change that a change must stay under to be small."""
        return self.min_effect or SMALL_CHANGE

    def is_small(self, change: np.ndarray, variance: np.ndarray) -> np.ndarray:
        """Mark the changes whose 95% interval rules out a change that counts."""
        return self._along(change) + Z * np.sqrt(variance) < self.small * np.log(2)

    def _along(self, change: np.ndarray) -> np.ndarray:
        return {"two-sided": np.abs(change), "greater": change, "less": -change}[self.alternative]

    def of_scores(self, score: np.ndarray) -> np.ndarray:
        """Return the p-values of deviates against no change."""
        sides = 2 if self.alternative == "two-sided" else 1
        return np.maximum(sides * special.ndtr(-self._along(score.astype(float))), MIN_PVALUE)

    def pvalues(self, change: np.ndarray, variance: np.ndarray, score: np.ndarray) -> np.ndarray:
        """Return those of TREAT (McCarthy and Smyth 2009). ``score`` is the deviate against no change."""
        if not self.min_effect:
            return self.of_scores(score)
        least = self.min_effect * np.log(2)
        wald = np.abs(change, dtype=float) / np.sqrt(variance)
        plain = self._along(score).astype(float)

        def tail(limit: float) -> np.ndarray:
            found = _deviate((self._along(change) - limit) / np.sqrt(variance), wald, np.abs(plain))
            return special.ndtr(-np.minimum(found, plain if limit > 0 else np.inf))

        pvalue = tail(least)
        if self.alternative == "two-sided":
            pvalue = np.maximum(pvalue + tail(-least), 2 * special.ndtr(-plain))
        return np.clip(pvalue, MIN_PVALUE, 1)


def _deviate(distance: np.ndarray, wald: np.ndarray, score: np.ndarray) -> np.ndarray:
    """Turn a distance in standard errors into a normal deviate, given that ``wald`` of them gave ``score``.

    A lower score shows heavy tails, which are taken as those of Student's t. A higher one shows few counts.
    """
    ratio = np.where(wald > 1, score / np.maximum(wald, 1), 1)
    share = np.abs(distance) / np.maximum(wald, 1)
    heaviness = np.interp(ratio**2, np.log1p(_HEAVINESS) / _HEAVINESS, _HEAVINESS)
    heavy = ratio * np.maximum(wald, 1) * np.sqrt(np.log1p(heaviness * share**2) / np.log1p(heaviness))
    return np.where(ratio < 1, np.sign(distance) * heavy, distance * (1 + (ratio - 1) * np.minimum(share, 1)))
