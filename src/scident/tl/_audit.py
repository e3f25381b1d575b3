"""What a screen's design can and cannot show, before any training."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from scident._arguments import listing
from scident._keys import FEW_CELLS, MIN_TARGET_CELLS, NOT_ESTIMABLE, OK
from scident._labels import clean_labels
from scident._screen import Design, Layout, one_hot

from ._inputs import DesignOrModel

_PLACEHOLDERS = ("unassigned", "unknown", "none", "doublet", "multiplet", "ambiguous", "no guide")
_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
_DATE = rf"\d\d?-{_MONTH}|{_MONTH}-\d\d"


@dataclass(frozen=True, repr=False)
class Audit:
    """Who is in the screen. Print it to read it.

    Attributes
    ----------
    targets
        By label: ``n_cells``, ``n_guides``, ``n_lanes``, ``n_matched`` (cells with controls in their stratum)
        and ``status``: ``ok``, ``few cells`` or ``not estimable``.
    guides
        For each ``perturbation`` and ``guide``, controls included: ``n_cells`` and ``is_control``.
    lanes
        By lane: ``n_controls``, ``n_perturbed`` and ``n_unassigned``.
    concerns
        A sentence for each thing to look into.
    """

    targets: pd.DataFrame
    guides: pd.DataFrame
    lanes: pd.DataFrame
    concerns: list[str]

    @property
    def summary(self) -> str:
        """The screen's size, in a sentence."""
        total = self.lanes.sum()
        return (
            f"Perturbations: {len(self.targets):,}, with a median of {self.targets['n_cells'].median():,.0f} "
            f"cells. Controls: {total['n_controls']:,} cells. Unassigned: {total['n_unassigned']:,} cells. "
            f"Lanes: {len(self.lanes)}."
        )

    def __repr__(self) -> str:
        return "\n".join([self.summary, *self.concerns])


def audit(adata: AnnData, design: DesignOrModel | None = None, **keywords: Any) -> Audit:
    """Count cells by target, guide and lane, and name what the design confounds. Only ``obs`` is read.

    Pass a :class:`scident.Design`, a model, or the keywords of a design.

    Examples
    --------
    >>> import scident
    >>> audit(scident.datasets.demo_screen(), perturbation_key="perturbation", control="control")
    Perturbations: 8, with a median of 365 cells. Controls: 1,080 cells. Unassigned: 0 cells. Lanes: 1.
    """
    layout = design if isinstance(design, Layout) else Layout(adata, Design.of(design, keywords))
    key = layout.design.batch_key
    lane = clean_labels(np.full(adata.n_obs, "all") if key is None else adata.obs[key])
    control = layout.labels.isin(layout.design.control)
    roles = {
        "n_controls": control,
        "n_perturbed": layout.labels.notna() & ~control,
        "n_unassigned": layout.labels.isna(),
    }
    lanes = pd.DataFrame(roles).groupby(np.asarray(lane)).sum().rename_axis("lane")
    guides = layout.guides.assign(is_control=layout.guides["perturbation"].isin(layout.design.control))
    targets = layout.target_table()
    for place, name, codes in (1, "n_guides", layout.guide), (2, "n_lanes", lane.codes[layout.rows]):
        seen = layout.assignment.T @ one_hot(codes, codes.max() + 1)
        targets.insert(place, name, seen.getnnz(axis=1).astype(int))
    return Audit(targets, guides, lanes, _concerns(targets, guides, lanes))


def _concerns(targets: pd.DataFrame, guides: pd.DataFrame, lanes: pd.DataFrame) -> list[str]:
    names, status = targets.index, targets["status"]
    folded, tested = names.str.casefold(), status == OK
    found = {
        "Confounded with a lane or covariate that has no controls, and so not estimable": names[
            status == NOT_ESTIMABLE
        ],
        f"Under {MIN_TARGET_CELLS} matched cells or controls, and so not tested": names[status == FEW_CELLS],
        "Tested without the cells whose lane and covariates have no controls": names[
            tested & (targets["n_matched"] < targets["n_cells"])
        ],
        "Seen in one lane only": names[tested & (targets["n_lanes"] == 1) & (len(lanes) > 1)],
        f"Lanes with under {MIN_TARGET_CELLS} controls": lanes.index[lanes["n_controls"] < MIN_TARGET_CELLS],
        "Guides that appear under several labels": guides["guide"][guides["guide"].duplicated()].unique(),
        "Labels that differ only in case, and count as different targets": names[
            folded.duplicated(keep=False)
        ],
        "Labels that count as perturbations, and should be blank if they mean no assignment": names[
            folded.isin(_PLACEHOLDERS)
        ],
        "Labels that look like gene names which a spreadsheet turned into dates": names[
            folded.str.fullmatch(_DATE)
        ],
    }
    return [f"{problem}: {listing(which)}." for problem, which in found.items() if len(which)]
