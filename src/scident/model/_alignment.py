"""Which perturbed cells' backgrounds are made like which controls'."""

from __future__ import annotations

import numpy as np
from anndata import AnnData

from scident._frame import by_label
from scident._screen import CellTable, FittedDesign
from scident.module import ContrastiveModule

# A label is aligned by itself if its prior mean lies so many standard deviations of noise from the controls.
_STRONG = 2
# A batch holds a few cells of each of so many strata, or groups, and too few of more.
_MAX_LEVELS = 16


def alignment(
    adata: AnnData, design: FittedDesign, module: ContrastiveModule, cells: CellTable, rows: np.ndarray
) -> np.ndarray:
    """Return each cell's donor, if the design is paired, and its label, if that has a strong response.

    Pooled, one donor's or one target's leak can hide behind the others'.
    """
    codes = np.zeros((len(cells.size), 2), int)
    layout = by_label(adata, design, rows)
    if layout.plan.paired:
        codes[layout.rows, 0] = layout.replicate % _MAX_LEVELS
    lengths = module.prior.fixed_mean.norm(dim=1).cpu().numpy()
    evidence = lengths * (lengths >= _STRONG) * np.bincount(cells.labels[rows], minlength=len(lengths))
    strong = np.argsort(-evidence, kind="stable")[: _MAX_LEVELS // len(np.unique(codes[rows, 0]))]
    codes[:, 1] = np.isin(cells.labels, strong[evidence[strong] > 0]) * (cells.labels + 1)
    return codes
