"""Columns that the design does not name, and that could pass for an effect."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pandas as pd

from scident._keys import MIN_TARGET_CELLS
from scident._screen import MAX_GROUPS, Screen, Whitening, combinations, dense, label_columns, membership
from scident._stats._fdr import qvalues

from ._abundance import composition

_SAMPLE_CELLS = 1500
_GENES = 2000
# A column explains expression from this many standard errors, and follows the labels at this FDR.
_EXPLAINS = 4
_FOLLOWS = 0.01
# Replicates in fewer groups than this are no wells of donors, but of two sexes or plates.
_MIN_DONORS = 3
# A column of numbers is a measurement, and names no groups, if this share of its values is rare.
_RARE_SHARE = 0.1


class Confounders(NamedTuple):
    """Columns that explain expression in controls: ``uneven`` over labels, or with ``nested`` replicates."""

    uneven: list[str]
    nested: list[str]


def confounders(screen: Screen, obs: pd.DataFrame) -> Confounders:
    """Look through these columns, which have a row for each of the screen's cells."""
    found = Confounders([], [])
    controls = np.flatnonzero(screen.reference & (screen.size > 0))[:_SAMPLE_CELLS]
    gram = None
    for key, codes in label_columns(obs, MAX_GROUPS):
        rare = np.bincount(codes + 1)[1:] < MIN_TARGET_CELLS
        if len(np.unique(codes[controls])) < 2 or (
            obs[key].dtype.kind in "fiu" and rare.mean() > _RARE_SHARE
        ):
            continue
        gram = _gram(screen, controls) if gram is None else gram
        of_samples = combinations(len(codes), screen.replicate, codes).max() == screen.replicate.max()
        # The units are replicates if the column is theirs, and otherwise cells of one replicate and stratum.
        unit = screen.replicate[controls] if of_samples else np.arange(len(controls))
        block = screen.batch if of_samples else combinations(len(codes), screen.stratum, screen.replicate)
        if _alike(gram, unit, block[controls], codes[controls]) < _EXPLAINS:
            continue
        if of_samples and codes.max() + 1 >= _MIN_DONORS:
            found.nested.append(key)
        elif (qvalues(composition(screen, codes).any_type) <= _FOLLOWS).any():
            found.uneven.append(key)
    return found


def _gram(screen: Screen, cells: np.ndarray) -> np.ndarray:
    sample = screen.expression(np.sort(screen.by_detection[:_GENES])).read(cells)
    whiten = Whitening(sample)
    values = whiten(dense(sample) - whiten.centres).astype(np.float32)
    return values @ values.T


def _alike(gram: np.ndarray, unit: np.ndarray, block: np.ndarray, codes: np.ndarray) -> float:
    """Return by how many standard errors units of one block are more alike if they share a code."""
    _, first, unit = np.unique(unit, return_index=True, return_inverse=True)
    means = membership(unit, len(first)).multiply(1 / np.bincount(unit)[:, None]).tocsr()
    block = block[first]
    centring = membership(block, block.max() + 1)
    gram = means @ (means @ gram).T
    for _ in range(2):
        gram = (gram - (centring @ gram / np.maximum(centring.sum(axis=1).A, 1))[block]).T
    pairs = (block[:, None] == block) & ~np.eye(len(block), dtype=bool)
    shared = (codes[first, None] == codes[first])[pairs]
    if shared.all() or not shared.any():
        return 0.0
    return (
        float(np.corrcoef(gram[pairs], shared)[0, 1] * np.sqrt(pairs.sum() / 2)) if gram[pairs].any() else 0.0
    )
