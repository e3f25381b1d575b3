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
from scident._counts import count_matrix
from scident._features import GENES, gene_mask, has_types
from scident._keys import NOTES
from scident._labels import as_list, clean_labels
from scident._notes import add_notes

from ._barcodes import Barcodes
from ._calls import CALL_COLUMN, call_table, listed_calls, with_calls
from ._formats import read_source, reading
from ._h5ad import read_obs
from ._label_table import LabelTable, MissingColumnError
from ._lanes import LANE, attach, join, lanes_by_ending, require_distinct
from ._modalities import CALLS, Modalities, split_features, store
from ._raw_counts import move_to_x, with_counts_in_x
from ._sources import Format, Source, find_sources, lane_names
from ._storable import set_columns
from ._targets import guide_table, require_targets, targets_from, with_symbols
from ._untyped import listed_types

File = str | os.PathLike[str]


def read_screen(
    paths: File | Iterable[File],
    *,
    guides: File | None = None,
    calls: File | Iterable[File] | None = None,
    labels: File | Iterable[File] | None = None,
    layer: str | None = None,
) -> AnnData:
    """Read a screen as the sequencing pipeline left it, with one input for each lane.

    :doc:`/input` lists the formats, and how tables are matched to cells. A single large h5ad file or zarr
    store stays on disk.

    Parameters
    ----------
    paths
        Cell Ranger's ``outs`` folders, 10x h5 files, folders of mtx files from 10x, GEO or Parse, h5ad or
        h5mu files, zarr stores, loom files or tables of counts.
    guides
        A table of guides and their targets. By default, targets come from Cell Ranger's
        ``feature_reference.csv``, or from the counts' own file.
    calls
        Guide calls that another program made: tables, a column of ``obs``, or a layer of a MuData's guides.
    labels
        Tables of barcodes, and of columns to add to ``obs``.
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
    ``uns["scident_notes"]``
        A sentence for everything that was inferred.
    """
    adata = ScreenFiles(_files(paths), guides=guides, calls=_files(calls), labels=_files(labels)).read(layer)
    if layer is not None:
        move_to_x(adata, layer)
    return adata


def _files(given: File | Iterable[File] | None) -> list[File]:
    return [given] if isinstance(given, str | os.PathLike) else list(() if given is None else given)


class ScreenFiles:
    """The files of a screen. Paths and tables are checked at once, since the counts can take minutes.

    Parameters
    ----------
    paths, guides, calls, labels
        As in :func:`read_screen`.
    perturbation_key
        The column by which the header of the labels is recognised.
    numeric_keys
        The columns of the labels that hold numbers. All others stay text.
    """

    def __init__(
        self,
        paths: Sequence[File],
        *,
        guides: File | None = None,
        calls: Sequence[File] = (),
        labels: Sequence[File] = (),
        perturbation_key: str | None = None,
        numeric_keys: Collection[str] = (),
    ):
        self.sources = find_sources(paths)
        self.names = lane_names(self.sources)
        self.labels = [
            LabelTable(Path(path), as_list(perturbation_key), "perturbation_key") for path in labels
        ]
        self._numeric_keys = numeric_keys
        self._guides = None if guides is None else guide_table(Path(guides))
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

    def preview(self) -> pd.DataFrame | None:
        """Return columns in which to check keys and labels, if they are known before the counts are read."""
        source = self.sources[0]
        if len(self.sources) > 1 or source.format not in (Format.H5AD, Format.ZARR, Format.H5):
            return None
        with reading(source):
            own = pd.DataFrame() if source.format is Format.H5 else read_obs(source.path)
        added = pd.concat([table.rows for table in self.labels] or [own], ignore_index=True)
        columns = added.columns.union([*own.columns, LANE], sort=False)
        return added.reindex(columns=columns).rename(index=str) if len(added) else None

    def read(
        self, layer: str | None = None, *, find_counts: bool = True, needed_keys: Collection[str] = ()
    ) -> AnnData:
        """Return the cells. One that the labels lack is unassigned, or dropped if it needs a key of them."""
        notes: list[str] = []
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Variable names are not unique")  # they are numbered below
            parts = self._parts(layer, find_counts and layer is None, notes)
            cells = [(name, part.genes.obs_names) for name, part in parts if part.genes is not None]
            barcodes = cells[0][1].append([names for _, names in cells[1:]])
            inputs = np.repeat([name for name, _ in cells], [len(names) for _, names in cells])
            # It refuses repeated names, which a single input may have as long as no table refers to them.
            finder = (
                Barcodes(barcodes, inputs) if len(parts) > 1 or self.labels or self._call_tables else None
            )
            screen = join(parts, notes) if len(parts) > 1 else parts[0][1]
        adata: AnnData = screen.genes
        _number_repeated_genes(adata, notes)
        listed = np.ones(adata.n_obs, bool)
        if finder is not None and self.labels:
            listed = self._add_labels(adata, finder, needed_keys, notes)
        self._describe_lanes(adata, len(set(inputs)), notes)
        guides = self._with_calls(adata, screen.guides, finder, notes)
        self._add_targets(guides, notes)
        if guides is not None:
            guides.var["target"] = with_symbols(guides.var["target"], adata.var[gene_mask(adata)], notes)
        store(adata, guides, screen.proteins)
        beside = {"guides": guides, "antibodies": screen.proteins}
        if found := [f"{kind} ({part.n_vars:,})" for kind, part in beside.items() if part is not None]:
            notes.append(
                f"The {adata.n_obs:,} cells also have {' and '.join(found)}, kept apart from the genes."
            )
        adata.uns.pop(NOTES, None)  # an earlier run's could contradict this one's
        add_notes(adata, *notes)
        return adata if listed.all() else adata[listed].to_memory(copy=True)

    def _parts(self, layer: str | None, find_counts: bool, notes: list[str]) -> list[tuple[str, Modalities]]:
        """Return each matrix of genes, with its guides and antibodies, after the name of its input."""
        parts: list[tuple[str, Modalities]] = []
        without_genes = []
        matrices = []
        for source in self.sources:
            name = self.names[source.run]
            for adata in read_source(source, notes, alone=len(self.sources) == 1):
                self._add_types(adata, source, notes)
                part = split_features(with_counts_in_x(adata, notes) if find_counts else adata, layer, notes)
                if part.guides is not None and self._guides is None:
                    _add_reference_targets(part.guides, source, notes)
                if part.genes is None and part.proteins is not None and len(self.sources) == 1 and not parts:
                    part = Modalities(adata, part.guides, None)  # a panel of antibodies is analysed by itself
                if part.genes is None:
                    without_genes.append((part, source, len(parts)))
                    continue
                counts = count_matrix(part.genes, layer)
                if source.sample is not None and len(self.sources) > len(self.names):
                    part.genes.obs["sample"] = source.sample
                    notes.append(
                        "The samples that Cell Ranger split each lane into are in the column 'sample'."
                    )
                if len(self.sources) > 1:
                    _add_lanes_by_ending(part.genes, source, [])
                parts.append((name, part))
                matrices.append((source.path, part.genes.obs_names, counts))
        if not parts:
            raise ValueError(f"{self.sources[0].path} has no genes. Name the counts of gene expression.")
        if len(matrices) > 1:
            require_distinct(matrices)
        hosts = [host for _, host in parts]
        for part, source, n_before in without_genes:
            attach(part, str(source.path), [*hosts[:n_before][::-1], *hosts[n_before:]])
        return parts

    def _add_types(self, adata: AnnData, source: Source, notes: list[str]) -> None:
        """Tell guides and antibodies from genes by the tables that list them, if the counts do not."""
        if has_types(adata.var):
            return
        reference = _feature_reference(source)
        tables = [LabelTable(reference, [], "") if reference else None, self._guides]
        for table in filter(None, tables):
            types = listed_types(adata.var, table, notes)
            if (types != GENES).any():
                adata.var["feature_types"] = types
                return

    def _describe_lanes(self, adata: AnnData, n_inputs: int, notes: list[str]) -> None:
        if n_inputs > 1:
            names = clean_labels(adata.obs[LANE]).categories
            notes.insert(0, f"The inputs were read as {len(names)} lanes: {listing(names)}.")
        else:
            _add_lanes_by_ending(adata, self.sources[0], notes)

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

    def _add_targets(self, guides: AnnData | None, notes: list[str]) -> None:
        if self._guides is None:
            return
        if guides is None:
            raise ValueError(
                f"{self._guides.path} gives the targets of guides, but the counts have no features of the "
                "type CRISPR Guide Capture. Name the guides' counts as a further input, or pass calls=."
            )
        guides.var = targets_from(self._guides, guides.var)
        require_targets(guides.var["target"], self._guides)
        notes.append(f"The guides' targets are the column {self._guides.key!r} of {self._guides.path.name}.")


def _feature_reference(source: Source) -> Path | None:
    return source.in_run("feature_reference.csv") if source.format in (Format.H5, Format.MTX) else None


def _add_reference_targets(guides: AnnData, source: Source, notes: list[str]) -> None:
    """Take the targets of Cell Ranger's feature reference, in which their columns are optional."""
    if (path := _feature_reference(source)) is not None:
        try:
            guides.var = targets_from(guide_table(path), guides.var)
        except MissingColumnError:
            notes.append(f"{path.name} names no targets.")
        else:
            notes.append("The guides' targets come from feature_reference.csv.")
    elif guides.var["target"].ne("").any():
        notes.append(
            f"The guides' targets come from the counts themselves, as {source.format.value} has them."
        )


def _add_lanes_by_ending(adata: AnnData, source: Source, notes: list[str]) -> None:
    if LANE in adata.obs:
        return
    aggregation = source.in_run("aggregation.csv") if source.format in (Format.H5, Format.MTX) else None
    if (lanes := lanes_by_ending(adata.obs_names, aggregation)) is not None:
        adata.obs[LANE] = lanes
        notes.append(
            f"The barcodes have {len(lanes.categories)} endings, which make the column {LANE!r}: "
            f"{listing(lanes.categories)}."
        )


def _number_repeated_genes(adata: AnnData, notes: list[str]) -> None:
    if len(repeated := adata.var_names[adata.var_names.duplicated()].unique()):
        adata.var_names = adata.var_names.astype(str)
        adata.var_names_make_unique()
        notes.append(f"These gene names repeat, and were numbered from the second on: {listing(repeated)}.")
