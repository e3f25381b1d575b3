"""The space in which a shift of all genes together is measured."""

from __future__ import annotations

import numpy as np

from scident._screen import Whitening, one_hot
from scident._stats._distance import Spectrum

from ._cells import CellTest

_SAMPLE_CELLS = 2000
_GRAM_CELLS = 400
# The tests are valid under any whitening, so it need not converge.
_WHITENING_STEPS = 3


class ShiftSpace:
    """The broad genes' residuals, whitened with no use of the labels.

    If the size factors come from the counts, a change that all genes share means nothing, and is taken out.

    Attributes
    ----------
    spectrum
        Of the whitened cells.
    """

    def __init__(self, test: CellTest):
        cells = np.flatnonzero(test.usable)[:_SAMPLE_CELLS]
        sample = test.residuals(cells, test.broad)
        centre = np.zeros((1, len(test.broad)))
        self._whiten = Whitening(sample, one_hot(0 * cells, 1), centre, _WHITENING_STEPS, to_edge=True)
        common = self._whiten(test.typical[None, test.broad])[0]
        self._common = common / np.linalg.norm(common) * (test.screen.size_weights is not None)
        self.spectrum = Spectrum.of(self(sample[:_GRAM_CELLS]))
        reference = np.flatnonzero(test.usable & test.screen.reference)[:_GRAM_CELLS]
        self._reference = self(test.residuals(reference, test.broad)).astype(np.float32)

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        """Whiten rows of residuals."""
        rows = self._whiten(rows)
        return rows - np.outer(rows @ self._common, self._common)

    def spread(self, shift: np.ndarray) -> float:
        """Return the standard deviation of the reference cells along a whitened shift."""
        along = self._reference @ (shift / max(np.linalg.norm(shift), 1e-30)).astype(np.float32)
        # A gene that no control has would otherwise give an infinite effect.
        return float(np.sqrt((along @ along + 0.01) / max(len(along) - 1, 1)))
