"""The files of a run, and what writes each."""

from __future__ import annotations

import json
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from scident import io
from scident._files import write_csv, write_workbook
from scident._rows import on_disk, stamp

from . import _page
from ._folder import Writer
from ._reopening import ALL_GENES, ARCHIVE, CELLS, FOLD_CHANGES, MODEL, SAMPLES, save
from ._tables import TABLES, sheets, tables

if TYPE_CHECKING:
    from ._results import Results

PAGE = "report.html"
INTERIM_PAGE = "unfinished_report.html"
FRAME = "frame.json"
_PLAN = "plan.json"
_SUMMARY = "summary.txt"
_DIAGNOSTICS = "model_diagnostics.txt"
_WORKBOOK = "tables.xlsx"
_GENE_SETS = "programmes.gmt"
_GRAPH = "network.graphml"
_RECORD = "run.json"
_METHODS = "methods.md"

# Everything that a run may write.
OUTPUTS = (
    PAGE,
    INTERIM_PAGE,
    FRAME,
    ARCHIVE,
    _PLAN,
    _RECORD,
    _METHODS,
    _SUMMARY,
    _DIAGNOSTICS,
    _WORKBOOK,
    _GENE_SETS,
    _GRAPH,
    MODEL,
    CELLS,
    SAMPLES,
    ALL_GENES,
    FOLD_CHANGES,
    "genes_by_group.parquet",
    "group_interaction_genes.parquet",
    *(f"{name}.csv" for name in TABLES),
)


def writers(results: Results, title: str) -> dict[str, Writer]:
    """Return a writer for each file that these results have. The largest come last, should the disk fill."""
    found = tables(results)
    files: dict[str, Writer] = {f"{name}.csv": partial(write_csv, table) for name, table in found.items()}
    files[_SUMMARY] = lambda path: path.write_text(results.summary(), encoding="utf-8")
    if (plan := results.plan) is not None:
        files[_PLAN] = lambda path: path.write_text(json.dumps(plan.to_dict(), indent=1), encoding="utf-8")
    files[_METHODS] = lambda path: path.write_text(results.methods(), encoding="utf-8")
    files[_RECORD] = results.record.write
    # The page names the other files, all of which are listed by the time that it is written.
    files[PAGE] = lambda path: path.write_text(_page.render(results, title, beside=files), encoding="utf-8")
    if (diagnostics := results.diagnostics()) is not None:
        files[_DIAGNOSTICS] = lambda path: path.write_text(diagnostics, encoding="utf-8")
    files[_WORKBOOK] = lambda path: write_workbook(sheets(found, results.fdr), path)
    if results.programmes is not None:
        files[_GENE_SETS] = results.programmes.write_gmt
    if results.network is not None:
        files[_GRAPH] = partial(io.write_graph, results.network)
    if (frame := results.frame) is not None:
        files[FRAME] = frame.save
    if (model := results.model) is not None:
        files[MODEL] = lambda path: model.save(path.parent)
    files[ARCHIVE] = partial(save, results)
    if results.pseudobulk is not None:
        files[SAMPLES] = partial(io.write_h5ad, results.pseudobulk)
    if results.all_genes is not None:
        files[FOLD_CHANGES] = results.all_genes.write_matrix
        files[ALL_GENES] = results.all_genes.write_parquet
    elif len(found["genes"]) < len(results.genes):
        files[ALL_GENES] = partial(results.genes.to_parquet, index=False)
    for name, rows in (results.all_by_group or {}).items():
        files[f"{name}.parquet"] = rows.write_parquet
    if results.adata is not None:
        files[CELLS] = partial(_write_cells, results)
    return files


def interim_page(results: Results, title: str) -> Writer:
    """Return the writer of a page that has the tests, and says that the run is not finished."""
    return lambda path: path.write_text(_page.render(results, title, is_interim=True), encoding="utf-8")


def _write_cells(results: Results, path: Path) -> None:
    """Counts that stay on disk are copied from the input, which may have been replaced since the tests."""
    assert results.adata is not None
    io.write_h5ad(results.adata, path)
    counts = (
        results.adata.X if (layer := results.settings.get("layer")) is None else results.adata.layers[layer]
    )
    if results.counts_stamp is not None and on_disk(counts) and stamp(counts) != results.counts_stamp:
        raise OSError("the input's counts have changed since they were tested")
