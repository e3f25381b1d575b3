"""A screen's files, read into one AnnData."""

from __future__ import annotations

import os
import warnings
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from anndata import AnnData

from scident._arguments import closest, listing
from scident._features import gene_mask
from scident._keys import ABSENT, GENOME, HASHTAG_KEY, NOTES
from scident._labels import as_list, clean_labels
from scident._notes import add_notes
from scident._rows import file_stamp

from ._barcodes import SEQUENCE, Barcodes, NoBarcodesError
from ._calls import CALL_COLUMN, call_table, called_guides, listed_calls, with_calls
from ._formats import reading
from ._genome import read_genome, store_genome
from ._guide_table import store_library
from ._h5ad import read_obs
from ._inputs import Inputs
from ._label_table import LabelTable
from ._lanes import LANE, join
from ._library import guide_table, require_targets, settled, targets_from
from ._modalities import CALLS, KINDS, store
from ._positions import PlacedTable, Table
from ._raw_counts import move_to_x
from ._samples import SampleSheet, Sheet
from ._sources import Format, find_sources, lane_names
from ._storable import set_columns

File = str | os.PathLike[str]


def read_screen(
    paths: File | Iterable[File],
    *,
    guides: File | None = None,
    calls: File | Iterable[File] | None = None,
    labels: File | Iterable[File] | None = None,
    samples: Sheet | None = None,
    genome: Table | None = None,
    layer: str | None = None,
) -> AnnData:
    """Read a screen as the sequencing pipeline left it, with one input for each lane.

    :doc:`/input` lists the formats, and how tables are matched to cells. A single large h5ad file or zarr
    store stays on disk.

    Parameters
    ----------
    paths
        Cell Ranger's ``outs`` folders, 10x h5 files, folders from GEO, Parse, STARsolo, kallisto or
        alevin-fry, h5ad or h5mu files, zarr stores, loom files or tables of counts.
    guides
        A table of guides and their targets. By default, targets come from Cell Ranger's
        ``feature_reference.csv``, or from the counts' own file. It may have the columns of
        :func:`add_library` too.
    calls
        Guide calls that another program made: tables, a column of ``obs``, or a layer of a MuData's guides.
    labels
        Tables of barcodes, and of columns to add to ``obs``.
    samples
        A sample sheet, as a CSV or xlsx file or a table: a row for each lane, sample, well or hashtag, with
        columns to add to its cells.
    genome
        Where the genes lie, as in :func:`add_genome`.
    layer
        The layer with the counts. By default they are looked for in ``X``, the layers and ``raw``.

    Returns
    -------
    The cells, with the genes' counts in ``X`` and these slots, as far as the input has them:

    ``obs["lane"]``
        The input, or the ending of the barcode. With several inputs, cell names start with the input's.
    ``obsm["guide_counts"]``, ``obsm["guide_calls"]``
        The guides' UMIs and the given calls, as CSR matrices of cells by guides.
    ``obs["scident_guide_call"]``
        The given calls as text, if they say of some cells only that they have several guides.
    ``uns["guide_names"]``, ``uns["guide_targets"]``, ``uns["guide_target_ids"]``
        The guides, their targets and those genes' identifiers, in the order of those columns.
    ``obsm["protein_counts"]``, ``uns["protein_names"]``
        The antibodies' UMIs, and their names.
    ``obs["hashtag"]``, ``obsm["hashtag_counts"]``, ``uns["hashtag_names"]``
        Each cell's hashtag, or ``doublet`` or ``unassigned``, and the hashtags' UMIs and names.
    ``uns["scident_notes"]``
        A sentence for everything that was inferred.
    """
    files = ScreenFiles(
        _files(paths),
        guides=guides,
        calls=_files(calls),
        labels=_files(labels),
        samples=samples,
        genome=genome,
    )
    adata = files.read(layer)
    if layer is not None:
        move_to_x(adata, layer)
    return adata


def _files(given: File | Iterable[File] | None) -> list[File]:
    return [given] if isinstance(given, str | os.PathLike) else list(() if given is None else given)


class ScreenFiles:
    """The files of a screen. Paths and tables are checked at once, since the counts can take minutes.

    Parameters
    ----------
    paths, guides, calls, labels, samples, genome
        As in :func:`read_screen`.
    perturbation_key
        The column by which the header of the labels is recognised.
    numeric_keys
        The columns of the labels that hold numbers. All others stay text.

    Attributes
    ----------
    sample_keys
        After :meth:`read`, the columns that tell apart the samples of one lane.
    """

    def __init__(
        self,
        paths: Sequence[File],
        *,
        guides: File | None = None,
        calls: Sequence[File] = (),
        labels: Sequence[File] = (),
        samples: Sheet | None = None,
        genome: Table | None = None,
        perturbation_key: str | None = None,
        numeric_keys: Collection[str] = (),
    ):
        self.sources = find_sources(paths)
        self.names = lane_names(self.sources)
        self._stamps = [file_stamp(source.path) for source in self.sources]
        self._sheet = None if samples is None else SampleSheet.read(samples, numeric_keys)
        keys = [
            key for key in as_list(perturbation_key) if self._sheet is None or key not in self._sheet.rows
        ]
        self.labels = [LabelTable(Path(path), keys, "perturbation_key") for path in labels]
        self.sample_keys: list[str] = []
        self._numeric_keys = numeric_keys
        self._guides = None if guides is None else guide_table(Path(guides))
        self._genome = None if genome is None else read_genome(genome)
        is_slot = len(calls) == 1 and not Path(calls[0]).expanduser().is_file()
        self._call_slot = str(calls[0]) if is_slot else None
        self._call_tables = [] if is_slot else [call_table(Path(path)) for path in calls]

    @property
    def title(self) -> str:
        """A short name for the screen."""
        first = self.sources[0]
        if len(self.sources) == 1 and first.run.parent == first.path.parent:
            return first.path.name
        names = list(self.names.values())
        return ", ".join(names) if len(names) <= 4 else f"{names[0]} and {len(names) - 1} more"

    @property
    def paths(self) -> list[Path]:
        """After :meth:`read`, the matrices and the files that were found beside them."""
        return [path for source in self.sources for path in (source.path, *sorted(source.companions))]

    def preview(self) -> pd.DataFrame | None:
        """Return columns in which to check keys and labels, if they are known before the counts are read."""
        source = self.sources[0]
        is_single = len(self.sources) == 1 and source.format in (Format.H5AD, Format.ZARR, Format.H5)
        if not is_single or self._sheet is not None or source.in_run("aggregation.csv"):
            return None
        with reading(source):
            own = pd.DataFrame() if source.format is Format.H5 else read_obs(source.path)
        added = pd.concat([table.rows for table in self.labels] or [own], ignore_index=True)
        columns = [*dict.fromkeys([*added.columns, *own.columns])]
        return added.reindex(columns=columns).rename(index=str) if len(added) else None

    def read(
        self, layer: str | None = None, *, find_counts: bool = True, needed_keys: Collection[str] = ()
    ) -> AnnData:
        """Return the cells. One that the labels lack is unassigned, or dropped if it needs a key of them."""
        notes: list[str] = []
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Variable names are not unique")  # they are numbered below
            inputs = self._inputs(layer, find_counts and layer is None, notes)
            parts = inputs.parts
            cells = [(name, part.genes.obs_names) for name, part in parts if part.genes is not None]
            barcodes = cells[0][1].append([names for _, names in cells[1:]])
            lanes = np.repeat([name for name, _ in cells], [len(names) for _, names in cells])
            # It refuses repeated names, which a single input may have as long as no table refers to them.
            finder = Barcodes(barcodes, lanes) if len(parts) > 1 or self.labels or self._call_tables else None
            screen = join(parts, notes) if len(parts) > 1 else parts[0][1]
        for source, before in zip(self.sources, self._stamps, strict=True):
            if file_stamp(source.path) != before:
                raise OSError(f"{source.path} changed while it was read. Run again when it is complete.")
        adata: AnnData = screen.genes
        _number_repeated_genes(adata, notes)
        if len(set(lanes)) > 1:
            names = clean_labels(adata.obs[LANE]).categories
            notes.insert(0, f"The inputs were read as {len(names)} lanes: {listing(names)}.")
        sheets = [] if self._sheet is None else [self._sheet]
        listed = np.ones(adata.n_obs, bool)
        if finder is not None and self.labels:
            if self._is_sample_sheet(finder):
                sheets.append(SampleSheet.read(self.labels[0], self._numeric_keys))
            else:
                listed = self._add_labels(adata, finder, needed_keys, notes)
        for sheet in sheets:
            sheet.describe(adata, notes, str(lanes[0]), inputs.aliases)
        self.sample_keys = inputs.sample_keys
        screen.guides = self._with_calls(adata, screen.guides, finder, notes)
        self._add_targets(screen.guides, notes)
        if screen.guides is not None:
            screen.guides.var = settled(screen.guides.var, adata.var[gene_mask(adata)], notes)
        store(adata, screen)
        if len(inputs.absent):
            adata.uns[ABSENT] = inputs.absent
        beside = zip(("guides", "antibodies", "hashtags"), (getattr(screen, x) for x in KINDS), strict=True)
        if found := [f"{kind} ({part.n_vars:,})" for kind, part in beside if part is not None]:
            notes.append(
                f"The {adata.n_obs:,} cells also have {' and '.join(found)}, kept apart from the genes."
            )
        adata.uns.pop(NOTES, None)  # an earlier run's could contradict this one's
        add_notes(adata, *notes)
        self._add_places(adata, screen.guides)
        return adata if listed.all() else adata[listed].to_memory(copy=True)

    def _inputs(self, layer: str | None, find_counts: bool, notes: list[str]) -> Inputs:
        calls = [table.rows[table.key] for table in self._call_tables]
        return Inputs(
            self.sources,
            self.names,
            notes,
            layer=layer,
            find_counts=find_counts,
            library=self._guides,
            called=called_guides(pd.concat(calls)) if calls else set(),
            call_column=self._call_slot,
            sheets=[] if self._sheet is None else [self._sheet.rows],
            labelled_hashtags=any(HASHTAG_KEY in x.rows and _has_barcodes(x) for x in self.labels),
        )

    def _is_sample_sheet(self, finder: Barcodes) -> bool:
        """Say whether the one table of labels has rows for samples, and none for cells."""
        try:
            finder.barcode_column(self.labels[0])
        except NoBarcodesError:
            return len(self.labels) == 1 and not _has_barcodes(self.labels[0])
        return False

    def _add_labels(
        self, adata: AnnData, finder: Barcodes, needed_keys: Collection[str], notes: list[str]
    ) -> np.ndarray:
        """Add the tables' columns, and return which cells stay."""
        matched = zip(self.labels, finder.match(self.labels, notes), strict=True)
        rows = pd.concat([table.one_row_a_cell(found, self._numeric_keys) for table, found in matched])
        columns = rows.reindex(range(adata.n_obs)).items()
        set_columns(
            adata, {name: x.to_numpy() if x.dtype == float else clean_labels(x) for name, x in columns}
        )
        listed = np.isin(np.arange(adata.n_obs), rows.index)
        if listed.all():
            return listed
        needed = rows.columns.intersection(list(needed_keys))
        fate = f" They have no {needed[0]!r}, and are left out." if len(needed) else ""
        notes.append(f"{(~listed).sum():,} cells are not in the table of labels.{fate}")
        return listed | needed.empty

    def _with_calls(
        self, adata: AnnData, guides: AnnData | None, finder: Barcodes | None, notes: list[str]
    ) -> AnnData | None:
        slot = self._call_slot
        if self._call_tables or slot not in (None, CALL_COLUMN):
            adata.obs = adata.obs.drop(columns=CALL_COLUMN, errors="ignore")  # it spells out earlier calls
        if finder is not None and self._call_tables:
            matched = zip(self._call_tables, finder.match(self._call_tables, notes), strict=True)
            calls = pd.concat([listed_calls(table, rows, notes) for table, rows in matched])
            names = dict.fromkeys(table.path.name for table in self._call_tables)
            notes.append(f"The guide calls are those of {', '.join(names)}.")
            return with_calls(guides, calls, adata)
        if slot is None:
            return guides
        layers = [] if guides is None else list(filter(None, guides.layers))
        if guides is not None and slot in layers:
            notes.append(f"The guide calls are those of the guides' layer {slot!r}.")
            guides.layers[CALLS] = guides.layers[slot]
            return guides
        if slot not in adata.obs:
            raise FileNotFoundError(
                f"calls={slot!r} is no file, no column of the cells and no layer of the guides. The "
                f"closest are: {closest(slot, [*adata.obs, *layers])}."
            )
        notes.append(f"The guide calls are those of the column {slot!r}.")
        return with_calls(guides, adata.obs[slot].reset_index(drop=True), adata)

    def _add_places(self, adata: AnnData, guides: AnnData | None) -> None:
        if self._genome is not None:
            adata.uns.pop(GENOME, None)
        if self._guides is not None:
            aliases = {} if guides is None else dict(zip(guides.var["name"], guides.var_names, strict=True))
            if not store_library(adata, PlacedTable(self._guides), aliases) and guides is None:
                raise ValueError(
                    f"{self._guides.path} gives the targets of guides, but the counts have no features of "
                    "the type CRISPR Guide Capture. Name the guides' counts as a further input, or pass "
                    "calls=."
                )
        if self._genome is not None:
            store_genome(adata, self._genome)

    def _add_targets(self, guides: AnnData | None, notes: list[str]) -> None:
        if self._guides is None or guides is None:
            return
        guides.var = targets_from(self._guides, guides.var)
        require_targets(guides.var["target"], self._guides)
        notes.append(f"The guides' targets are the column {self._guides.key!r} of {self._guides.path.name}.")


def _has_barcodes(table: LabelTable) -> bool:
    is_named = any(map(table.names_barcodes, table.rows))
    return is_named or bool(table.rows.iloc[0].str.contains(SEQUENCE).any())


def _number_repeated_genes(adata: AnnData, notes: list[str]) -> None:
    if len(repeated := adata.var_names[adata.var_names.duplicated()].unique()):
        adata.var_names = adata.var_names.astype(str)
        adata.var_names_make_unique()
        notes.append(f"These gene names repeat, and were numbered from the second on: {listing(repeated)}.")
