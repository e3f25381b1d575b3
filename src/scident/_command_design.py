"""The design of a run: the command's flags, and what is inferred where one is left out."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import pandas as pd
from anndata import AnnData
from scipy import sparse

from scident import pp
from scident._arguments import closest, listing
from scident._command_samples import with_samples
from scident._counts import count_matrix
from scident._keys import HASHTAG_KEY
from scident._labels import as_list, clean_labels, obs_column, usual_controls
from scident._notes import add_notes
from scident._passes import of_blocks
from scident._screen import Design, require_within_limits
from scident._stages import Stages
from scident.io._calls import CALL_COLUMN
from scident.io._lanes import LANE, has_lanes
from scident.io._library import NON_TARGETING
from scident.io._modalities import CALLS
from scident.io._screen_files import ScreenFiles
from scident.pp._guide_library import CONTROL, gene_names
from scident.report._digest import digest
from scident.report._reopening import SavedRun

_UNTREATED = "scident_untreated"


class Screening(NamedTuple):
    """The cells with their labels, the whole design, and any guide calls with the stage that made them."""

    adata: AnnData
    design: Design
    assignment: pp.GuideAssignment | None
    stages: dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Request:
    """What the flags say about a screen.

    Attributes
    ----------
    keywords
        The arguments of the design. ``perturbation_key`` and ``control`` may be ``None``.
    other_keys
        Further arguments that name columns.
    has_calls
        Whether the calls of another program were given.
    pool_lanes
        Compare cells across lanes.
    qc
        Leave out poor cells when guides are called.
    may_be_untreated
        Take cells with neither labels nor guides as controls.
    """

    keywords: Mapping[str, Any]
    other_keys: Mapping[str, Any]
    has_calls: bool = False
    pool_lanes: bool = False
    qc: bool = True
    may_be_untreated: bool = False

    def __post_init__(self) -> None:
        key = self.keywords["perturbation_key"]
        Design(**{**self.keywords, "perturbation_key": key or "perturbation"})  # it refuses flags that clash
        if key and self.has_calls:
            raise ValueError("--calls and --perturbation-key both say what each cell got. Pass one of them.")
        if not key and self.keywords["dose_key"]:
            raise ValueError("--dose-key needs --perturbation-key, the column that names each cell's drug.")
        if not key and self.keywords["pair_separator"] != "+":
            raise ValueError("--pair-separator is for the labels of --perturbation-key. Leave it out.")

    @property
    def numeric_keys(self) -> list[str]:
        """The columns that hold numbers."""
        return [*as_list(self.keywords["size_factor_key"]), *self.keywords["continuous_covariate_keys"]]

    def check(self, files: ScreenFiles) -> None:
        """Refuse what can be seen to be wrong before the counts are read."""
        key = self.keywords["perturbation_key"]
        for table in files.labels:
            has_mixes = "feature_call" in table.rows and table.rows["feature_call"].str.contains("[|]").any()
            if has_mixes and key in (None, "feature_call") and self.keywords["pair_separator"] != "|":
                raise ValueError(
                    f"{table.path} holds Cell Ranger's guide calls, in which each guide and each mix of "
                    "guides would count as a perturbation. Pass it as --calls, and leave out "
                    "--perturbation-key and --control."
                )
        if (columns := files.preview()) is not None:
            cells = AnnData(obs=columns)
            self._require_columns(cells, made_later=(LANE, HASHTAG_KEY))
            if key in columns and self.keywords["control"]:
                design = Design(**self.keywords)
                targets = {
                    part for label in design.read_labels(cells).categories for part in design.parts(label)
                }
                require_within_limits(cells.n_obs, 1, len(targets))

    def read(self, files: ScreenFiles, reuse: SavedRun | None = None) -> Screening:
        """Read the cells, and call their guides or take the calls from the results in ``reuse``."""
        keywords = dict(self.keywords)
        needed = [
            *as_list(keywords["batch_key"]),
            *keywords["categorical_covariate_keys"],
            *self.numeric_keys,
        ]
        find_counts = not keywords["allow_fractional_counts"]
        adata = files.read(keywords["layer"], find_counts=find_counts, needed_keys=needed)
        self._require_columns(adata)
        assignment = None
        stages = {}
        if (
            keywords["perturbation_key"] is None
            and self.may_be_untreated
            and "guide_counts" not in adata.obsm
        ):
            adata.obs[_UNTREATED] = CONTROL
            add_notes(adata, "All cells were taken as untreated. If some are not, name --perturbation-key.")
            keywords |= {"perturbation_key": _UNTREATED, "control": CONTROL}
            return Screening(adata, Design(**keywords), None, {})
        if keywords["perturbation_key"] is None:
            counts = count_matrix(adata, keywords["layer"])
            blocks = of_blocks(lambda _, block: digest(block), counts, "Taking the checksum")
            calling = Stages(adata, digest([*blocks]), reuse)
            options = {**keywords, "has_calls": self.has_calls, "qc": self.qc}
            found = calling.run("guide calls", options, lambda: {"assignment": self._call_guides(adata)})
            assignment = found["assignment"]
            stages = calling.done
            keywords |= {
                "perturbation_key": "perturbation",
                "control": CONTROL,
                "guide_key": keywords["guide_key"] or "guide",
                "moi": assignment.moi,
            }
        elif not keywords["control"]:
            keywords["control"] = _usual_controls(adata, Design(**keywords))
        design = with_samples(adata, Design(**keywords), [LANE, *files.sample_keys], pool=self.pool_lanes)
        return Screening(adata, design, assignment, stages)

    def _named_columns(self) -> list[tuple[str, str]]:
        arguments = {**self.keywords, **self.other_keys}.items()
        return [
            (name, key)
            for name, keys in arguments
            if name.endswith(("_key", "_keys", "groupby"))
            for key in as_list(keys)
        ]

    def _require_columns(self, cells: AnnData, made_later: Collection[str] = ()) -> None:
        key = self.keywords["perturbation_key"]
        if key and cells.obs.columns.difference([LANE]).empty and key not in (*cells.obs, *made_later):
            raise ValueError(
                "The counts have no cell labels. Pass --labels, a table of barcodes and perturbations, or "
                "--samples, a table with a row for each sample. Or, to call guides from their counts, leave "
                "out --perturbation-key and --control."
            )
        for argument, column in self._named_columns():
            is_called = not key and column in ("perturbation", "guide")  # calling the guides makes these
            if not is_called and column not in made_later:
                obs_column(cells, argument, column)

    def _call_guides(self, adata: AnnData) -> pp.GuideAssignment:
        if not self.has_calls and not ("guide_counts" in adata.obsm and "guide_names" in adata.uns):
            columns = f" The cells' columns are: {closest('perturbation', adata.obs)}." * (
                adata.obs.shape[1] > 0
            )
            raise ValueError(
                "The counts have no guides to call. Name the column of perturbations with "
                "--perturbation-key and its controls with --control, and add a table with --labels if the "
                f"cells lack that column. Or pass another program's guide calls with --calls.{columns}"
            )
        _require_guides_in_each_lane(adata, CALLS if self.has_calls else "guide_counts")
        calls = CALL_COLUMN if CALL_COLUMN in adata.obs else CALLS
        found = pp.assign_guides(
            adata,
            calls=calls if self.has_calls else None,
            # Capture differs by lane, pooled or not.
            batch_key=LANE if has_lanes(adata) else self.keywords["batch_key"],
            control=self.keywords["control"],
            moi=self.keywords["moi"],
            qc=self.qc,
            layer=self.keywords["layer"],
        )
        if found.moi == "low" and not (adata.obs["perturbation"] == CONTROL).any():
            raise ValueError(
                "No cell has only control guides. Name the controls' target or guides with --control, or "
                f"give them the target {NON_TARGETING} in a table for --guides. The targets are: "
                f"{closest(NON_TARGETING, found.guides['target'].dropna().unique())}."
            )
        return found


def _require_guides_in_each_lane(adata: AnnData, slot: str) -> None:
    """A lane whose guides are missing would lose all its cells, or at high MOI pass for controls."""
    if LANE not in adata.obs or not sparse.issparse(adata.obsm[slot]):
        return
    n_guides = (
        pd.Series(adata.obsm[slot].getnnz(axis=1)).groupby(clean_labels(adata.obs[LANE]), observed=True).sum()
    )
    if len(empty := n_guides.index[n_guides == 0]):
        raise ValueError(
            f"No cell of the lane {listing(empty)} has {slot.replace('_', ' ')}. "
            "Add them, or leave the lane out."
        )


def _usual_controls(adata: AnnData, design: Design) -> list[str]:
    key = design.perturbation_key
    labels = clean_labels(adata.obs[key]).categories
    parts = sorted({part.strip() for label in labels for part in label.split(design.pair_separator)})
    genes = gene_names(adata)
    notes: list[str] = []
    controls = usual_controls(labels, genes, notes) or usual_controls(parts, genes, notes)
    if not controls and design.control and design.typed_labels(adata).isin(design.control).any():
        add_notes(adata, "The cells at dose 0 were taken as controls.")
        return design.control
    if not controls:
        raise ValueError(
            f"No label of the column {key!r} is a usual name for a control. Name them with --control. "
            f"The labels are: {closest(CONTROL, labels)}."
        )
    add_notes(adata, f"These labels were taken as controls, by their names: {listing(controls)}.", *notes)
    return controls
