"""Every automatic choice of an analysis, as plain data."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from scident._arguments import listing

_FORMAT_VERSION = 1

Unit = Literal["cell", "guide", "replicate"]


@dataclass(frozen=True, kw_only=True, repr=False)
class Plan:
    """How a screen is analysed. Each choice is made once, and every analysis follows it. Print it to read it.

    To make a choice yourself, set the argument of :class:`scident.Design` that has the same name.

    Attributes
    ----------
    moi
        At ``"low"`` a target is compared with the controls, and at ``"high"`` with all cells that lack it.
    unit
        What a test takes to vary independently: the ``"cell"``, the ``"guide"`` or the ``"replicate"``.
    replicate_key, paired
        The column of the replicates, and whether targets are compared within each. ``None`` without any.
    strata, covariates
        The columns within whose values cells are compared, and those that are adjusted for by regression.
    size_factor_key
        The column with each cell's depth, or ``None`` if it is measured from the counts.
    adjust_for_guides
        Whether the number of guides in a cell is a covariate.
    active_targets
        At high MOI, the targets whose response changes their cells' total count, the strongest first. Each
        has the log of the factor that takes this out of the covariate depth.
    excluded_guides
        The control guides that have an effect of their own, and so do not count as controls.
    cell_type_key, cell_types
        The column of cell types, or ``None`` if they were sought in the controls, and their names.
    reference
        The target that others are compared with, or ``None`` for the controls.
    reasons
        For a choice that the design does not make obvious, a sentence on why it was made.
    """

    moi: Literal["low", "high"]
    unit: Unit
    replicate_key: str | None
    paired: bool | None
    strata: list[str]
    covariates: list[str]
    size_factor_key: str | None
    adjust_for_guides: bool
    cell_type_key: str | None
    # These are None until the counts have been read.
    active_targets: dict[str, float] | None = None
    excluded_guides: list[str] | None = None
    cell_types: list[str] | None = None
    reference: str | None = None
    reasons: dict[str, str] = field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        """Return the plan as plain data, with a format version."""
        return {"format_version": _FORMAT_VERSION, **asdict(self)}

    def choices(self) -> dict[str, str]:
        """Return each choice in words."""
        is_high = self.moi == "high"
        reference = "all cells that lack the target" if is_high else "the control cells"
        if self.excluded_guides and not is_high:
            reference += f", without the guides {listing(self.excluded_guides)}"
        unit = {"cell": "cells", "guide": "guides, by how far the control guides differ"}.get(self.unit)
        pairing = "each with its own controls (paired)" if self.paired else "not paired throughout"
        covariates = [*map(repr, self.covariates), *["depth"] * is_high]
        covariates += ["the number of guides in a cell"] * self.adjust_for_guides
        depth = self.size_factor_key
        choices = {
            "Reference": f"{reference} ({self.moi} MOI)",
            "Unit": unit or f"replicates, from {self.replicate_key!r}, {pairing}",
            "Compared within": listing(self.strata) if self.strata else "all cells together",
            "Adjusted for": ", ".join(covariates) or "no continuous covariate",
            "Size factors": "from the genes that did not change" if depth is None else f"from {depth!r}",
        }
        if self.cell_types is not None:
            source = "found in the controls" if self.cell_type_key is None else f"from {self.cell_type_key!r}"
            several = len(self.cell_types) > 1
            choices["Cell types"] = f"{len(self.cell_types)}, {source}" if several else "not told apart"
        return choices

    def __repr__(self) -> str:
        lines = [f"{name}: {choice}." for name, choice in self.choices().items()]
        return "\n  ".join(["Plan", *lines, *self.reasons.values()])
