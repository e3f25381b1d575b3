"""Columns that the design does not name, and that could pass for an effect."""

from __future__ import annotations

from functools import cache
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
# Taking out the labels' means makes their replicates less alike, so fewer standard errors are asked of those.
_NESTS = 2.5
# Replicates in fewer groups than this are no wells of donors, but of two sexes or plates.
_MIN_DONORS = 3
# A column of numbers is a measurement, and names no groups, if this share of its values is rare.
_RARE_SHARE = 0.1
_DEPTH_CORRELATION = 0.5


class Confounders(NamedTuple):
    """Columns that are ``uneven`` over the labels, that hold ``nested`` replicates, or ``lack_controls``."""

    uneven: list[str]
    nested: list[str]
    lack_controls: list[str]


def confounders(screen: Screen, obs: pd.DataFrame) -> Confounders:
    """Look through these columns, which have a row for each of the screen's cells, and through its strata."""
    found = Confounders([], _nesting_strata(screen), [])
    controls = np.flatnonzero(screen.reference & (screen.size > 0))[:_SAMPLE_CELLS]
    gram = cache(lambda: _gram(screen, controls))
    thirds = _in_thirds(obs, screen.size)
    for key, codes in label_columns(obs.assign(**thirds), MAX_GROUPS):
        if _parts_targets_from_controls(screen, codes):
            found.lack_controls.append(key)
        if len(np.unique(codes[controls])) < 2:
            continue
        of_samples = combinations(len(codes), screen.replicate, codes).max() == screen.replicate.max()
        # The units are replicates if the column is theirs, and otherwise cells of one replicate and stratum.
        unit = screen.replicate[controls] if of_samples else np.arange(len(controls))
        block = screen.batch if of_samples else combinations(len(codes), screen.stratum, screen.replicate)
        if _alike(gram(), unit, block[controls], codes[controls]) < _EXPLAINS:
            continue
        if of_samples and codes.max() + 1 >= _MIN_DONORS:
            found.nested.append(key)
        # A real response changes measurements such as the mitochondrial share, but seldom in most targets.
        elif (qvalues(composition(screen, codes).any_type) <= _FOLLOWS).mean() > (key in thirds) / 2:
            found.uneven.append(key)
    return found


def _in_thirds(obs: pd.DataFrame, size: np.ndarray) -> dict[str, np.ndarray]:
    """Cut the columns that are measurements. Those of depth, which size factors allow for, stay whole."""
    thirds = {}
    for key, column in obs.select_dtypes("number").items():
        if (column.value_counts() < MIN_TARGET_CELLS).mean() > _RARE_SHARE:
            ranks = column.reset_index(drop=True).rank(pct=True)
            is_depth = abs(ranks.corr(pd.Series(size).rank())) > _DEPTH_CORRELATION
            thirds[str(key)] = np.ceil(3 * ranks).to_numpy() * (not is_depth)
    return thirds


def _parts_targets_from_controls(screen: Screen, codes: np.ndarray) -> bool:
    """Say whether some targets share the controls' values, and others have only values that they lack."""
    carried = screen.assignment.T
    share = carried @ ((codes < 0) | np.isin(codes, codes[screen.reference])) / carried.getnnz(axis=1)
    return bool(share.min() == 0 and share.max() == 1)


def _nesting_strata(screen: Screen) -> list[str]:
    """Return the declared columns in whose values a label's replicates are alike, beyond its mean effect."""
    if screen.replicates is None or screen.replicates.paired or not screen.factors:
        return []
    cells = np.flatnonzero(screen.size > 0)[:_SAMPLE_CELLS]
    label = screen.target[cells] + 1
    gram = _centred(_gram(screen, cells), label)
    sample = combinations(len(cells), screen.replicate[cells], label)
    return [k for k, x in screen.factors.items() if _alike(gram, sample, x.codes[cells], label) >= _NESTS]


def _centred(gram: np.ndarray, group: np.ndarray) -> np.ndarray:
    member = membership(group, group.max() + 1)
    for _ in range(2):
        gram = (gram - (member @ gram / np.maximum(member.sum(axis=1).A, 1))[group]).T
    return gram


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
    gram = _centred(means @ (means @ gram).T, block)
    pairs = (block[:, None] == block) & ~np.eye(len(block), dtype=bool)
    shared = (codes[first, None] == codes[first])[pairs]
    if shared.all() or not shared.any() or not gram[pairs].any():
        return 0.0
    return float(np.corrcoef(gram[pairs], shared)[0, 1] * np.sqrt(pairs.sum() / 2))
