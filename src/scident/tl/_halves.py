"""Whether each programme is found again in both halves of a screen."""

from __future__ import annotations

import warnings

import numpy as np
import pandas as pd
from anndata import AnnData

from scident._frame import Frame, fit_frame
from scident._screen import Design, Screen

from ._comparison import compare_programmes

# Each half has at most so many controls, and the cells of so many labels: those that shift the most.
_MAX_CONTROLS = 10_000
_MAX_LABELS = 500


def repeating(adata: AnnData, screen: Screen, frame: Frame, *, use_labels: bool) -> pd.Series:
    """Fit each half anew. A programme repeats if its closest one in each is shared between the two."""
    labels = pd.Series(screen.labels[screen.rows], screen.rows).astype(object)
    turn = labels.groupby(labels).cumcount() + labels.factorize()[0] % 2
    is_control = labels.isin(screen.design.control)
    kept = ~is_control
    evidence = np.square(frame.means).sum(axis=1) * frame.n_cells
    if (placed := labels.isin(evidence[evidence > 0].nlargest(_MAX_LABELS).index)).any():
        kept = placed
    kept |= is_control & (turn < 2 * _MAX_CONTROLS)
    design = Design(**screen.design.keywords)
    found = pd.Series(False, frame.means.columns)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Confounded design")
            first, second = (
                fit_frame(
                    adata, design, labels.index[kept & (turn % 2 == k)].to_numpy(), use_labels=use_labels
                )
                for k in range(2)
            )
        if first.n_axes and second.n_axes:
            shared = compare_programmes(first, second).matches.query("status == 'shared'")
            closest = (
                compare_programmes(frame, half).correlations.abs().idxmax(axis=1) for half in (first, second)
            )
            pairs = {*zip(shared["programme_a"], shared["programme_b"], strict=True)}
            found[:] = [pair in pairs for pair in zip(*closest, strict=True)]
    except ValueError:  # a half has too few cells, or too few genes, to show anything
        pass
    return found
