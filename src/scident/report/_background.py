"""What the report says of where the targets act, and of which way they moved their cells."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import pandas as pd

from scident._keys import IN_SOME_CELLS, SHIFT

from ._wording import counted, named, some

if TYPE_CHECKING:
    from ._results import Results

_NAMED_MARKERS = 3
# Over this ratio of the two strengths, neither side is said to respond more.
_ALIKE = 0.9


def heterogeneity(results: Results) -> str:
    """Say which responses depend on the cell, and in which cells they are largest."""
    if results.heterogeneity is None:
        return ""
    targets = results.heterogeneity.targets
    if not (n_tested := targets["pvalue"].count()):
        return ""
    parts = [f"{row.Index}{_region(row)}" for row in targets[targets["status"] == IN_SOME_CELLS].itertuples()]
    return (
        f"With no annotation, the response depends on the cell for {len(parts):,} of "
        f"{counted(n_tested, 'tested perturbation')}{named(parts, 1, '; ')}."
    )


def _region(row: Any) -> str:
    if pd.isna(row.strength) or pd.isna(row.strength_elsewhere):
        return ""
    cells = f"the {row.share_responding:.0%} of cells{_high_in(' high in ', row.markers) or ' in one region'}"
    if row.strength_elsewhere > _ALIKE * row.strength:
        return f" (about as large, but different, in {cells})"
    elsewhere = f"{row.strength_elsewhere:.2f}" if row.strength_elsewhere else "none found"
    return f" (typical log2 change {row.strength:.2f} in {cells}, and {elsewhere} elsewhere)"


def shifts(results: Results) -> str:
    """Say which targets moved their cells along a gradient, and how much of their change that is."""
    if results.shifts is None or not len(moved := results.shifts[results.shifts["status"] == SHIFT]):
        return ""
    parts = []
    for row in moved.sort_values("share", ascending=False, kind="stable").itertuples():
        way = _high_in("toward cells high in ", row.toward) or _high_in("from cells high in ", row.away_from)
        parts.append(f"{row.Index} ({way}: {row.share:.0%} of its change)")
    opening = f"{counted(len(parts), 'perturbation')} moved cells along a gradient of the controls"
    return f"{opening}{named(parts, 1, '; ')}."


def _high_in(opening: str, markers: Any) -> str:
    return "" if pd.isna(markers) else opening + some(markers.split(", ")[:_NAMED_MARKERS])
