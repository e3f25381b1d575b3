"""What a screen's design can and cannot show, before any training."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from scident._arguments import listing
from scident._effects import Engine
from scident._keys import FEW_CELLS, FEW_REPLICATES, MIN_TARGET_CELLS, NOT_ESTIMABLE, OK
from scident._labels import clean_labels
from scident._screen import Design, Layout, one_hot

from ._inputs import DesignOrModel

_PLACEHOLDERS = ("unassigned", "unknown", "none", "doublet", "multiplet", "ambiguous", "no guide")
_SAMPLE_NAME = re.compile(
    r"donor|patient|subject|individual|sample|replicate|animal|mouse|(?<![a-z])well|orig.ident", re.I
)
_MAX_SAMPLES = 400
_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
_DATE = rf"\d\d?-{_MONTH}|{_MONTH}-\d\d"


@dataclass(frozen=True, repr=False)
class Audit:
    """Who is in the screen. Print it to read it.

    Attributes
    ----------
    targets
        By label: ``n_cells``, ``n_guides``, ``n_lanes``, ``n_matched`` (cells with controls in their stratum)
        and ``status``: ``ok``, ``few cells``, ``few replicates`` or ``not estimable``.
    guides
        For each ``perturbation`` and ``guide``, controls included: ``n_cells`` and ``is_control``.
    lanes
        By lane: ``n_controls``, ``n_perturbed`` and ``n_unassigned``.
    concerns
        A sentence for each thing to look into.
    moi, replicates
        The multiplicity of infection, ``low`` or ``high``, and the number of replicates with their pairing.
    """

    targets: pd.DataFrame
    guides: pd.DataFrame
    lanes: pd.DataFrame
    concerns: list[str]
    moi: str = "low"
    replicates: str = ""

    @property
    def summary(self) -> str:
        """The screen's size, in a sentence."""
        total = self.lanes.sum()
        return (
            f"Perturbations: {len(self.targets):,}, with a median of {self.targets['n_cells'].median():,.0f} "
            f"cells. Controls: {total['n_controls']:,} cells. Unassigned: {total['n_unassigned']:,} cells. "
            f"Lanes: {len(self.lanes)}. MOI: {self.moi}."
            + f" Replicates: {self.replicates}."
            * bool(self.replicates)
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
    Perturbations: 8, with a median of 365 cells. Controls: 1,080 cells. Unassigned: 0 cells. ...
    """
    layout = design.screen if isinstance(design, Engine) else Layout(adata, Design.of(design, keywords))
    key = layout.design.batch_key
    lane = clean_labels(np.full(adata.n_obs, "all") if key is None else adata.obs[key])
    control = layout.labels.isin(layout.design.control)
    roles = {
        "n_controls": control,
        "n_perturbed": layout.labels.notna() & ~control,
        "n_unassigned": layout.labels.isna(),
    }
    lanes = pd.DataFrame(roles).groupby(np.asarray(lane)).sum().rename_axis("lane")
    guides = layout.guides
    targets = layout.target_table()
    targets.insert(1, "n_guides", guides["perturbation"].value_counts().reindex(targets.index, fill_value=0))
    by_lane = layout.assignment.T @ one_hot(lane.codes[layout.rows], len(lane.categories))
    targets.insert(2, "n_lanes", by_lane.getnnz(axis=1).astype(int))
    replicates = ""
    if layout.replicates is not None:
        replicates = (
            f"{len(layout.replicates.block)}, {'paired' if layout.replicates.paired else 'not paired'}"
        )
    concerns = _concerns(layout, targets, lanes) + _undeclared_samples(adata, layout)
    return Audit(targets, guides, lanes, concerns, layout.moi, replicates)


def _undeclared_samples(adata: AnnData, layout: Layout) -> list[str]:
    """Point out columns that are named like samples, or that split a label's cells as samples do."""
    design = layout.design
    if layout.replicates is not None:
        return []
    declared = {design.perturbation_key, design.guide_key, *design.factor_keys}
    found = []
    for name, column in adata.obs.items():
        if name in declared or str(name).startswith("scident_") or not 1 < column.nunique() <= _MAX_SAMPLES:
            continue
        codes = clean_labels(column).codes[layout.rows]
        table = pd.crosstab(codes[codes >= 0], layout.target[codes >= 0])
        table = table[table.sum(axis=1) >= MIN_TARGET_CELLS] > 0
        nested = len(table) and (table.sum(axis=1) == 1).all() and (table.sum(axis=0) > 1).sum() > 1
        if (nested and design.guide_key is None) or (len(table) > 1 and _SAMPLE_NAME.search(str(name))):
            found.append(name)
    advice = (
        f"These columns look like samples: {listing(found)}. The cells of one donor, animal or well are not "
        "independent, so name its column as replicate_key (--replicate-key), or a column of guides as "
        "guide_key (--guide-key). Otherwise differences between them count as effects."
    )
    return [advice] if found else []


def _concerns(layout: Layout, targets: pd.DataFrame, lanes: pd.DataFrame) -> list[str]:
    guides = layout.guides
    names, status = targets.index, targets["status"]
    folded, tested = names.str.casefold(), status == OK
    found = {
        "Confounded with a lane, a covariate or another target, and so not estimable": names[
            status == NOT_ESTIMABLE
        ],
        f"Under {MIN_TARGET_CELLS} matched cells or controls, and so not tested": names[status == FEW_CELLS],
        "Too few replicates to tell an effect from their differences, and so not tested": names[
            status == FEW_REPLICATES
        ],
        "Tested without the cells whose lane and covariates have no controls": names[
            tested & (targets["n_matched"] < targets["n_cells"])
        ],
        "Seen in one lane only": names[tested & (targets["n_lanes"] == 1) & (len(lanes) > 1)],
        f"Lanes with under {MIN_TARGET_CELLS} controls": lanes.index[
            (lanes["n_controls"] < MIN_TARGET_CELLS) & (layout.moi == "low")
        ],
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
