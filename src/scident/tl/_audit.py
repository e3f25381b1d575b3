"""What a screen's design can and cannot show, before any training."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd
from anndata import AnnData

from scident._checks import Labels, complete_labels, control_labels, guide_codes, listing
from scident._keys import FEW_CELLS, MIN_TARGET_CELLS, NOT_ESTIMABLE

_PLACEHOLDERS = ("unassigned", "unknown", "none", "doublet", "multiplet", "ambiguous", "no guide")
_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
_DATE = rf"\d\d?-{_MONTH}|{_MONTH}-\d\d"


@dataclass(frozen=True, repr=False)
class Audit:
    """Who is in the screen. Print it to read it.

    Attributes
    ----------
    targets
        By label: ``n_cells``, ``n_guides``, ``n_lanes``, ``n_matched`` (cells with controls in their lane)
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


def audit(
    adata: AnnData,
    *,
    perturbation_key: str,
    control: Labels,
    batch_key: str | None = None,
    guide_key: str | None = None,
) -> Audit:
    """Count cells by target, guide and lane, and name what the design confounds. Only ``obs`` is read.

    The arguments are those of :meth:`~scident.model.MOCOcVAE.setup_anndata`.

    Examples
    --------
    >>> import scident
    >>> audit(scident.datasets.demo_screen(), perturbation_key="perturbation", control="control")
    Perturbations: 8, with a median of 365 cells. Controls: 1,080 cells. Unassigned: 0 cells. Lanes: 1.
    """
    labels, controls = control_labels(adata, perturbation_key, control)
    lane = (
        np.full(adata.n_obs, "all") if batch_key is None else complete_labels(adata, "batch_key", batch_key)
    )
    cells = pd.DataFrame({"perturbation": labels.astype(object), "lane": np.asarray(lane)})
    cells["n_controls"], cells["n_unassigned"] = labels.isin(controls), labels.isna()
    cells["n_perturbed"] = ~cells["n_controls"] & ~cells["n_unassigned"]
    if not cells["n_perturbed"].any():
        raise ValueError(
            f"adata.obs[{perturbation_key!r}] has only controls. Check the labels named in control."
        )
    lanes = cells.groupby("lane")[["n_controls", "n_perturbed", "n_unassigned"]].sum()
    guides = guide_codes(adata, guide_key, labels, np.flatnonzero(labels.notna()))[0]
    guides["is_control"] = guides["perturbation"].isin(controls)

    counts = cells[cells["n_perturbed"]].groupby(["perturbation", "lane"]).size().reset_index(name="n")
    counts["controls"] = counts["lane"].map(lanes["n_controls"])
    groups = counts.assign(matched=counts["n"] * (counts["controls"] > 0)).groupby("perturbation")
    targets = groups.agg(n_cells=("n", "sum"), n_lanes=("n", "size"), n_matched=("matched", "sum"))
    targets.insert(1, "n_guides", guides["perturbation"].value_counts())
    few = np.minimum(targets["n_matched"], groups["controls"].sum()) < MIN_TARGET_CELLS
    targets["status"] = np.select([targets["n_matched"] == 0, few], [NOT_ESTIMABLE, FEW_CELLS], "ok")
    return Audit(targets, guides, lanes, _concerns(targets, guides, lanes))


def _concerns(targets: pd.DataFrame, guides: pd.DataFrame, lanes: pd.DataFrame) -> list[str]:
    names, status = targets.index, targets["status"]
    folded, tested = names.str.casefold(), status == "ok"
    found = {
        "Confounded with a lane that has no controls, and so not estimable": names[status == NOT_ESTIMABLE],
        f"Under {MIN_TARGET_CELLS} matched cells or controls, and so not tested": names[status == FEW_CELLS],
        "Tested without the cells that are in lanes with no controls": names[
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
