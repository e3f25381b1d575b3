"""Labels that differ from the controls for a reason other than their perturbation."""

from __future__ import annotations

import numpy as np
import pandas as pd
from scipy import stats

from scident._effects import Engine
from scident._keys import FEW_REPLICATES, NOT_ESTIMABLE
from scident._screen import Reference, Screen
from scident._stats._fdr import qvalues

_IMBALANCE_LEVEL = 1e-3
_EMPTY_SIZE = 1e-3
_FDR = 0.05
_UNTESTABLE = FEW_REPLICATES, NOT_ESTIMABLE


def suspects(layout: Screen) -> np.ndarray:
    """Mark the targets whose shift may be due to replicates, to depth or to a covariate alone."""
    values = np.c_[layout.covariates, np.log(np.maximum(layout.size, _EMPTY_SIZE))]
    bare = Reference(layout.control, layout.stratum, np.ones(len(values)), values[:, :0], layout.stratum)
    matching = layout.match_targets(bare)
    scores = (
        np.square(matching.shift(values)) * matching.size[:, None] / np.maximum(values.var(axis=0), 1e-12)
    )
    imbalanced = scores.max(axis=1) > stats.chi2.isf(_IMBALANCE_LEVEL / scores.size, 1)
    return imbalanced | (layout.replicates is not None)


def explained_labels(engine: Engine, suspect: np.ndarray) -> pd.Index:
    """Return the suspects that change no gene, by a test that allows for what they differ in.

    The frame's own test shuffles cells, which takes any difference between the labels' cells for an effect.
    """
    if not suspect.any():
        return engine.screen.targets[:0]
    unproven = engine.table["status"].isin(_UNTESTABLE).to_numpy().copy()
    if engine.tested.any():
        unproven[engine.tested] = qvalues(engine.genes.any_gene) > _FDR
    return engine.screen.targets[suspect & unproven]
