"""The pseudobulk of donors, animals or wells."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from scident._screen import combinations
from scident._stats._regression import Pseudobulk, Regression, stratum_levels
from scident._stats._score import AA, AE, EE, WE, A, E, side_dispersion

from ._cells import CellTest, Offset, Sides


class Replication(NamedTuple):
    """Which replicates hold a group, and which its reference. In a ``paired`` one, each is a block."""

    own: np.ndarray
    rest: np.ndarray
    df: int
    paired: bool


def pseudobulk(
    test: CellTest, labels: Sequence[tuple[np.ndarray, np.ndarray]], replicate: np.ndarray
) -> tuple[Pseudobulk, np.ndarray, np.ndarray]:
    """Sum the slots and moments of each label by ``replicate``, which has a number for each slot.

    Return the samples, with each one's position among the labels and its first slot.
    """
    label = np.repeat(np.arange(len(labels)), [len(slots) for slots, _ in labels])
    slots, moments = map(np.concatenate, zip(*labels, strict=True))
    sample = combinations(len(slots), label, replicate[slots])
    first = np.unique(sample, return_index=True)[1]
    member = np.eye(len(first))[:, sample]
    levels = np.ones(1)
    if test.counts:
        levels = stratum_levels(moments[:, A], moments[:, E], sample, test.slot_stratum[slots])
    expected = member @ (moments[:, E] * levels) + 1e-30
    dispersion = np.array([side_dispersion(own, test.model.dispersion, test.counts) for _, own in labels])
    mean = member @ moments[:, A] / expected
    repeated = (member @ (moments[:, EE] * levels**2) + 1e-40) / expected**2
    squares = (member @ moments[:, AA] - 2 * mean * (member @ (moments[:, AE] * levels))) / expected**2
    samples = Pseudobulk(
        mean=mean,
        step=member @ (moments[:, WE] * levels) / expected**2,
        spread=dispersion[label[first]] * repeated + 1e-12,
        own_noise=np.maximum(squares + mean**2 * repeated, 0) / np.maximum(1 - repeated, 0.5),
        counts=test.counts,
    )
    return samples, label[first], slots[first]


def compared(
    sides: Sides, replication: Replication, shift: Offset = 0
) -> tuple[Pseudobulk, Regression, np.ndarray]:
    """Return the samples that compare a group with its reference, their design matrix and replicates."""
    test = sides.test
    replicates = test.screen.replicates
    assert replicates is not None
    labels = []
    for (slots, moments), held in zip(sides.by_slot(shift), replication[:2], strict=True):
        used = held[test.slot_replicate[slots]] & moments[:, E].any(axis=1)
        labels.append((slots[used], moments[used]))
    samples, label, slot = pseudobulk(test, labels, test.slot_replicate)
    replicate = test.slot_replicate[slot]
    return samples, Regression(*replicates.design(replicate, replication.paired, label == 0)), replicate
