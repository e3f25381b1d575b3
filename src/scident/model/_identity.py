"""Recognising the cells of a training run in data that may have been edited, renamed, reordered or subset.

Nothing identifies a cell alone: screens share names, users edit counts, and in a small panel many cells have
equal counts. So each kind of match is believed only if the data hold more of it than unrelated cells would.
"""

from __future__ import annotations

import logging
import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from scident._screen import CellTable, FittedDesign

logger = logging.getLogger(__name__)

# A cell that could be either of two takes the higher role, so it is never held out by mistake.
UNUSED, VALIDATION, TRAINING = range(3)

_BARCODE = re.compile("[ACGT]{8,}")
_SKETCH_BITS = 8
# The sketches of the same cells correlate above the first value, and those of other cells below the second.
_SAME_CELLS = 0.1
_OTHER_CELLS = 0.25
_STANDARD_ERRORS = 3
# If this share of the unknown cells is then found by its counts, the cells have been renamed.
_RENAMED_SHARE = 0.05


@dataclass(frozen=True)
class Identities:
    """What tells cells apart. None of it depends on a size factor.

    Attributes
    ----------
    name, barcode, counts, label
        A hash of each, for every cell. The barcode is the name without what merging samples adds to it.
    sketch
        Cells by random projections of their log counts. Unlike a hash, these survive an edit.
    """

    name: np.ndarray
    barcode: np.ndarray
    counts: np.ndarray
    label: np.ndarray
    sketch: np.ndarray

    @classmethod
    def of(cls, adata: AnnData, design: FittedDesign, cells: CellTable) -> Identities:
        """Describe every cell of ``adata``. Saved models hold these, so the formulas must not change."""
        rows = np.arange(adata.n_obs)
        unscaled = replace(cells, size=np.ones(len(rows), np.float32))
        labels = design.read_labels(adata) if design.perturbation_key in adata.obs else [np.nan] * len(rows)
        genes = _hash(design.genes)
        weights = (genes >> np.uint64(34)).astype(float) + 1  # 30 bits, so that sums of counts are exact
        signs = 2.0 * ((genes[:, None] >> np.arange(_SKETCH_BITS, dtype=np.uint64)) & np.uint64(1)) - 1

        def described(block: np.ndarray) -> np.ndarray:
            values, expression = unscaled.read(block)
            values.data = np.nan_to_num(values.data)
            sums = values @ weights
            values.data = expression
            return np.c_[sums, values @ signs]

        found = cells.map(described, rows, "Describing the cells")
        counts = pd.util.hash_array(found[:, 0].copy())
        barcodes = map(_barcode, adata.obs_names)
        return cls(_hash(adata.obs_names), _hash(barcodes), counts, _hash(labels), found[:, 1:])

    def record(self, training: np.ndarray, validation: np.ndarray) -> dict[str, Any]:
        """Return a split of these cells as plain data, with one bit of each projection."""
        role = np.full(len(self.name), UNUSED, np.uint8)
        role[validation] = VALIDATION
        role[training] = TRAINING
        sketch = np.packbits(self.sketch > np.median(self.sketch, axis=0), axis=1)
        return vars(self) | {"sketch": sketch, "role": role}

    def roles(self, split: dict[str, Any]) -> np.ndarray:
        """Return the role that each of these cells had in a recorded split."""
        search = _Search(self, split)
        search.by_identifier(self.name, split["name"])
        search.by_identifier(self.barcode, split["barcode"])
        if len(self.name) == len(split["name"]):
            positions = np.arange(len(self.name), dtype=np.uint64)
            search.by_identifier(positions, positions)
        n_unknown = search.unknown.sum()
        search.by_content(_pair(self.counts, self.label), _pair(split["counts"], split["label"]))
        search.by_content(self.counts, split["counts"])
        renamed = search.unknown.sum() < (1 - _RENAMED_SHARE) * n_unknown
        if renamed and search.unknown.any() and (split["role"][search.missing] == TRAINING).any():
            logger.warning(
                "%d cells may be training cells whose names and counts have both changed, and are counted as "
                "such. Restore the names to tell them apart.",
                search.unknown.sum(),
            )
            search.role[search.unknown] = TRAINING
        return search.role


class _Search:
    """Pairs the cells that are still ``unknown`` with the recorded ones that are still ``missing``."""

    def __init__(self, cells: Identities, split: dict[str, Any]):
        self._cells = cells
        self._split = split
        self.role = np.full(len(cells.name), UNUSED, np.uint8)
        self.unknown = np.ones(len(cells.name), bool)
        self.missing = np.ones(len(split["name"]), bool)

    def by_identifier(self, found: np.ndarray, recorded: np.ndarray) -> None:
        """Match on a name or a position, where the counts are equal too or, over many cells, similar."""
        counts = self._cells.counts
        exact = _pair(recorded, self._split["counts"])
        shared = self._matches(found, recorded)
        decoys = _pair(found[shared], np.random.default_rng(0).permutation(counts[shared]))
        n_equal = self._matches(_pair(found, counts), exact).sum()
        if _beyond_chance(n_equal, np.isin(decoys, exact).sum(), shared.sum()):
            self._link(_pair(found, counts), exact)

        correlation, margin = self._sketch_correlation(found, recorded)
        if correlation - margin > _SAME_CELLS:
            self._link(found, recorded)
        elif correlation + margin > _OTHER_CELLS:  # too few cells to tell
            self._raise_roles(found, recorded)

    def by_content(self, found: np.ndarray, recorded: np.ndarray) -> None:
        """Match on hashes that other cells may share, as often as the recorded ones share them."""
        twin_rate = pd.Index(recorded).duplicated(keep=False).mean()
        n_unknown = self.unknown.sum()
        if _beyond_chance(self._matches(found, recorded).sum(), twin_rate * n_unknown, n_unknown):
            self._link(found, recorded)

    def _matches(self, found: np.ndarray, recorded: np.ndarray) -> np.ndarray:
        return self.unknown & np.isin(found, recorded[self.missing])

    def _raise_roles(self, found: np.ndarray, recorded: np.ndarray) -> None:
        for role in VALIDATION, TRAINING:
            matched = self.unknown & np.isin(found, recorded[self.missing & (self._split["role"] == role)])
            self.role[matched] = np.maximum(self.role[matched], role)

    def _link(self, found: np.ndarray, recorded: np.ndarray) -> None:
        matched = self._matches(found, recorded)
        self._raise_roles(found, recorded)
        self.unknown &= ~matched
        self.missing &= ~np.isin(recorded, found[matched])

    def _sketch_correlation(self, found: np.ndarray, recorded: np.ndarray) -> tuple[float, float]:
        """Correlate paired cells within labels, whose effects two screens share. Add a margin of error."""
        candidates = np.flatnonzero(self.missing & ~pd.Index(recorded).duplicated(keep=False))
        partner = pd.Index(recorded[candidates]).get_indexer(found)
        rows = np.flatnonzero(self.unknown & (partner >= 0))
        partners = candidates[partner[rows]]
        labels = self._split["label"][partners]
        degrees_of_freedom = len(rows) - len(np.unique(labels))
        if not degrees_of_freedom:
            return 0.0, np.inf
        now = pd.DataFrame(self._cells.sketch[rows])
        then = pd.DataFrame(np.unpackbits(self._split["sketch"][partners], axis=1), dtype=float)
        now, then = (table - table.groupby(labels).transform("mean") for table in (now, then))
        scale = np.sqrt((now**2).sum() * (then**2).sum())
        if not scale.all():
            return 0.0, np.inf
        return float(((now * then).sum() / scale).mean()), 2 / np.sqrt(degrees_of_freedom)


def _beyond_chance(n_matched: int, n_expected: float, n_cells: int) -> bool:
    """Say whether every cell matches, or more than chance gives. Both numbers have Poisson errors."""
    return n_matched == n_cells or n_matched > n_expected + _STANDARD_ERRORS * np.sqrt(2 * n_expected)


def _barcode(name: str) -> str:
    """Return the bases in a cell's name, or the name if it has none.

    >>> _barcode("lane2_AAACCTGAGCGT-1")
    'AAACCTGAGCGT'
    """
    return "".join(_BARCODE.findall(name)) or name


def _hash(values: Any) -> np.ndarray:
    return pd.util.hash_array(np.array([str(value) for value in values], object))


def _pair(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return pd.util.hash_array(first) ^ second
