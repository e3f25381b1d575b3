"""What a screen's design can and cannot show, before any training."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from scident._arguments import listing
from scident._effects import Engine, confounders
from scident._features import gene_mask, symbol_column
from scident._keys import (
    ABSENT,
    EXCLUDED,
    FEW_CELLS,
    FEW_REPLICATES,
    MIN_TARGET_CELLS,
    NOT_ESTIMABLE,
    NOTES,
    OK,
)
from scident._labels import as_list, clean_labels, has_unnamed_guides, looks_like_control, uncalled_levels
from scident._screen import Design, Layout, Screen, combinations, one_hot
from scident.io._lanes import lanes_by_ending

from ._inputs import DesignOrModel

_SAMPLE_NAME = re.compile(
    r"donor|patient|subject|individual|sample|replicate|animal|mouse|(?<![a-z])well|orig.ident", re.I
)
_MANY_MIXES = 10
_MAX_SAMPLES = 400
_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
_DATE = (
    rf"\d\d?[-. ]{_MONTH}([-. ]\d+)?|{_MONTH}-\d\d|"
    r"\d{4}-\d\d-\d\d( 00:00:00)?|\d\d?[/.]\d\d?[/.](\d\d){1,2}"
)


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
    notes
        A sentence for each thing that was inferred: here, in reading the files, or in calling the guides.
    left_out
        The cells that have no label: ``n_cells`` for each ``lane`` and ``cause``.
    """

    targets: pd.DataFrame
    guides: pd.DataFrame
    lanes: pd.DataFrame
    concerns: list[str]
    moi: str = "low"
    replicates: str = ""
    notes: list[str] = field(default_factory=list)
    left_out: pd.DataFrame = field(default_factory=pd.DataFrame)

    @property
    def summary(self) -> str:
        """The screen's size, in a sentence."""
        total = self.lanes.sum()
        n_lanes = len(self.lanes) - len(uncalled_levels(self.lanes.index, of_samples=True))
        return (
            f"Perturbations: {len(self.targets):,}, with a median of {self.targets['n_cells'].median():,.0f} "
            f"cells. Controls: {total['n_controls']:,} cells. Unassigned: {total['n_unassigned']:,} cells. "
            f"Lanes: {n_lanes}. MOI: {self.moi}." + f" Replicates: {self.replicates}." * bool(self.replicates)
        )

    def __repr__(self) -> str:
        return "\n".join([self.summary, *self.notes, *self.concerns])


def audit(adata: AnnData, design: DesignOrModel | None = None, **keywords: Any) -> Audit:
    """Count cells by target, guide and lane, and name what the design confounds.

    Pass a :class:`scident.Design`, a model, or the keywords of a design: only ``obs`` is then read. Given the
    result of :func:`prepare`, it also looks for columns that the design lacks, and that explain expression.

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
        pairing = "paired" if layout.replicates.paired else "not paired"
        replicates = f"{len(layout.replicates.block)}, {pairing}"
    used = lanes[lanes["n_controls"] + lanes["n_perturbed"] > 0]
    concerns = _concerns(layout, targets, used) + _undeclared_samples(adata, layout)
    concerns += _undeclared_lanes(adata, layout)
    if isinstance(design, Engine):
        concerns += _undeclared_columns(adata, design) + _empty_cells(design.screen)
    if len(dates := adata.var_names[adata.var_names.astype(str).str.casefold().str.fullmatch(_DATE)]):
        concerns.append(f"Gene names that a spreadsheet turned into dates: {listing(dates)}.")
    left_out = _left_out(adata, layout, lane)
    notes = _notes(adata, layout)
    if len(left_out) and (EXCLUDED in adata.obs or left_out["cause"].str.contains(" in ").any()):
        causes = left_out.groupby("cause")["n_cells"].sum().sort_values(ascending=False)
        listed = ", ".join(f"{cause} ({n:,})" for cause, n in causes.items())
        notes.append(f"Cells left out, by cause: {listed}.")
    n_multiplets = left_out["n_cells"] @ left_out["cause"].map(has_unnamed_guides).astype(int)
    if n_multiplets > len(layout.rows):
        concerns.append(
            f"Most cells were left out for having several guides: {n_multiplets:,}, against "
            f"{len(layout.rows):,} kept. If cells carry several by design, set moi to high (--moi high)."
        )
    return Audit(targets, guides, lanes, concerns, layout.moi, replicates, notes, left_out)


def _left_out(adata: AnnData, layout: Layout, lane: pd.Categorical) -> pd.DataFrame:
    cause = pd.Series(layout.design.typed_labels(adata), dtype=object)
    cause = cause.where(cause.notna(), np.asarray(layout.design.uncalled(adata), object))
    if EXCLUDED in adata.obs:
        cause = cause.where(cause.notna(), adata.obs[EXCLUDED].to_numpy(object))
    cells = pd.DataFrame({"lane": np.asarray(lane, object), "cause": cause.where(cause.notna(), "no label")})
    groups = cells[layout.labels.isna()].groupby(["lane", "cause"], dropna=False)
    counted = groups.size().reset_index(name="n_cells")
    if ABSENT not in adata.uns:
        return counted
    absent = adata.uns[ABSENT].astype({"lane": object, "cause": object})
    both = pd.concat([counted, absent]) if len(counted) else absent
    return both.groupby(["lane", "cause"], dropna=False)["n_cells"].sum().reset_index()


def _notes(adata: AnnData, layout: Layout) -> list[str]:
    design = layout.design
    typed = design.typed_labels(adata)
    meanings = pd.Series(layout.labels, dtype=object).groupby(np.asarray(typed, object)).first()
    respelled = meanings[meanings.notna() & (meanings != meanings.index)]
    is_control = respelled.isin(design.control)
    found = {
        "Read as no call, and left out": meanings.index[meanings.isna()],
        "Also read as controls": respelled.index[is_control],
        "Pooled with another spelling": respelled.index[~is_control & (layout.moi == "low")],
        "Left out of the genes, as guides, antibodies or the like": adata.var_names[
            ~gene_mask(adata) | design.guides_among_genes(adata)
        ],
    }
    notes = [f"{what}: {listing(which, 5)}." for what, which in found.items() if len(which)]
    if (column := symbol_column(adata.var)) is not None:
        notes.append(f"Genes are shown by their symbols, from the column {column!r}.")
    return [*map(str, adata.uns.get(NOTES, [])), *notes]


def _empty_cells(screen: Screen) -> list[str]:
    is_empty = screen.size == 0
    mostly = screen.targets[screen.assignment.T @ is_empty > screen.assignment.getnnz(axis=0) / 2]
    return [f"Most cells of these targets have no counts at all: {listing(mostly)}."] * bool(len(mostly))


def _undeclared_columns(adata: AnnData, engine: Engine) -> list[str]:
    roles = engine.design.keywords | {"planned_key": engine.plan.replicate_key}
    declared = [key for name, value in roles.items() if "_key" in name for key in as_list(value)]
    obs = adata.obs.drop(columns=declared).iloc[engine.screen.rows]
    uneven, nested, lack_controls = confounders(engine.settled, obs)
    found = {
        "These columns are uneven over the labels, and explain expression among the controls: {}. Their "
        "effect counts as the perturbations'. Name a batch as batch_key (--batch-key), a cell type as "
        "cell_type_key (--cell-type-key), and a technical measurement as a continuous covariate.": uneven,
        "Replicates that share a label and a value of these columns are alike: {}. If those are donors or "
        "animals, the replicates are not independent, so name the column as replicate_key (--replicate-key). "
        "Plates or runs belong in batch_key (--batch-key).": nested,
        "Some targets have values of these columns that no control has: {}. If that is a run or a plate, its "
        "effect counts as theirs, so name it as batch_key (--batch-key).": lack_controls,
    }
    return [advice.format(listing(keys)) for advice, keys in found.items() if keys]


def _undeclared_lanes(adata: AnnData, layout: Layout) -> list[str]:
    """Point out barcode endings that the design's columns do not tell apart."""
    endings = lanes_by_ending(adata.obs_names)
    if endings is None:
        return []
    groups = [layout.stratum, layout.replicate]
    if pd.Series(endings.codes[layout.rows]).groupby(groups).nunique().max() == 1:
        return []
    return [
        f"The barcodes have {len(endings.categories)} endings, which usually stand for lanes: "
        f"{listing(endings.categories, 5)}. Cells are compared across them. To compare within each, name the "
        "column of lanes as batch_key (--batch-key)."
    ]


def _undeclared_samples(adata: AnnData, layout: Layout) -> list[str]:
    """Point out columns that are named like samples, or that split a label's cells as samples do."""
    design = layout.design
    if layout.replicates is not None:
        return []
    declared = {design.perturbation_key, design.guide_key, design.cell_type_key, *design.factor_keys}
    found = []
    for name, column in adata.obs.items():
        if name in declared or str(name).startswith("scident_") or not 1 < column.nunique() <= _MAX_SAMPLES:
            continue
        codes = clean_labels(column).codes[layout.rows]
        if layout.times is not None and combinations(
            len(codes), codes, layout.times.labels.codes
        ).max() < len(layout.times.values):
            continue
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
    mixes = [name for name in names[status == FEW_CELLS] if len(layout.design.parts(name)) > 1]
    found = {
        "Rare mixes of targets; if cells carry several guides by design, set moi to high (--moi high)": mixes[
            : len(mixes) if len(mixes) >= _MANY_MIXES else 0
        ],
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
        "Labels that look like controls, and are tested as targets; add them to control if they are": names[
            [looks_like_control(name) for name in names]
        ],
        "Labels that look like gene names which a spreadsheet turned into dates": names[
            folded.str.fullmatch(_DATE)
        ],
    }
    return [f"{problem}: {listing(which)}." for problem, which in found.items() if len(which)]
