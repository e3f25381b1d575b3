"""Saving results so that they open again. The largest parts are files of their own, beside the archive."""

from __future__ import annotations

import shutil
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import pandas as pd
from anndata import AnnData
from pyarrow import parquet

from scident import io
from scident.io._formats import LOADED_ENTRIES

from ._archive import read_archive, write_archive
from ._digest import of_outputs
from ._manifest import MANIFEST, Manifest, checksum
from ._record import Record

if TYPE_CHECKING:
    from ._results import Results

ARCHIVE = "results.zip"
MODEL = "model/model.pt"
CELLS = "annotated.h5ad"
SAMPLES = "pseudobulk.h5ad"
ALL_GENES = "genes.parquet"
FOLD_CHANGES = "fold_changes.h5ad"


# The attributes that are files of their own. The cells come before the model, which is bound to them.
_BESIDE = {"adata": CELLS, "pseudobulk": SAMPLES, "model": MODEL}


def save(results: Results, path: Path) -> None:
    """Write the archive. Of a part that has its own file, it says only whether there was one."""
    values = {field.name: getattr(results, field.name) for field in fields(results)}
    stages = results.record.stages.items()
    whole = {name: x for name, x in stages if x["outputs"] == of_outputs(x, values, results.adata)}
    values["record"] = replace(results.record, stages=whole)
    values |= {name: values[name] is not None for name in _BESIDE}
    values["counts_stamp"] = None  # it is of the input, and reopened results read their own copy
    if (table := results.all_genes) is not None:
        counts = {by: table.n_tested(by) for by in ("perturbation", "gene")}
        values["all_genes"] = {"n_rows": len(table), "counts": counts}
    values["all_by_group"] = {name: len(rows) for name, rows in (results.all_by_group or {}).items()}
    write_archive(values, path)


class SavedRun:
    """The results in a folder. A file beside the archive is read only if it is the one that the run wrote."""

    def __init__(self, folder: Path):
        if not folder.is_dir():
            raise FileNotFoundError(f"There is no folder {folder}. Name the one that holds report.html.")
        if not (folder / ARCHIVE).exists():
            raise FileNotFoundError(
                f"{folder} has no {ARCHIVE}, which a finished run writes from scident 0.3 on. Run the "
                f"analysis again, or open each file by itself: the tables with pandas, {CELLS} with anndata, "
                "and the model with MOCOcVAE.load."
            )
        if not (folder / MANIFEST).exists():
            raise FileNotFoundError(
                f"{folder} has no {MANIFEST}, which says what belongs to the run. Copy it too."
            )
        self._folder = folder.absolute()
        self._checksums = Manifest.read(folder).last
        self._values = read_archive(self.file(ARCHIVE))
        self.record: Record = self._values["record"]

    def file(self, name: str) -> Path:
        """Return the path of one of the run's files."""
        file = self._folder / name
        if not file.is_file():
            raise FileNotFoundError(f"{file} is missing.")
        if checksum(file) != self._checksums.get(name):
            raise OSError(f"{file} has changed, or is of another run: {MANIFEST} does not list it as it is.")
        return file

    def read(self, name: str, adata: AnnData | None) -> Any:
        """Return an attribute of the results. A model is bound to ``adata``."""
        value = self._values[name]
        if name == "all_genes":
            return value and SavedGenes(self, ALL_GENES, **value)
        if name == "all_by_group":
            return {key: SavedTable(self, f"{key}.parquet", n).checked() for key, n in value.items()}
        if name not in _BESIDE:
            return value
        if not value:
            return None
        file = self.file(_BESIDE[name])
        if name != "model":
            return io.read_backed(file, load_up_to=LOADED_ENTRIES)
        from scident.model import MOCOcVAE

        return MOCOcVAE.load(file.parent, adata, accelerator="cpu")

    def attributes(self) -> dict[str, Any]:
        """Return all attributes, and warn of those whose file is gone."""
        found: dict[str, Any] = {}
        for name in {**_BESIDE, **self._values}:
            try:
                found[name] = self.read(name, found.get("adata"))
            except OSError as error:
                warnings.warn(f"{error} So results.{name} is None.", stacklevel=3)
                found[name] = None
        # A file's types may differ from those in memory. What was read is unedited all the same.
        if all(found[name] is not None for name in _BESIDE if self._values[name]):
            stages = {
                name: stage | {"outputs": of_outputs(stage, found, found["adata"])}
                for name, stage in self.record.stages.items()
            }
            found["record"] = replace(self.record, stages=stages)
        return found

    @cached_property
    def annotations(self) -> AnnData:
        """The annotated cells, without their counts."""
        cells = io.read_backed(self.file(CELLS))
        return AnnData(obs=cells.obs, var=cells.var, obsm=cells.obsm, varm=cells.varm, uns=cells.uns)


@dataclass(frozen=True)
class SavedTable:
    """All rows of a long table, which stay in a file of the run's folder."""

    run: SavedRun
    name: str
    n_rows: int

    def __len__(self) -> int:
        return self.n_rows

    def checked(self) -> Self:
        """Refuse a folder that no longer has the file."""
        self.run.file(self.name)
        return self

    def write_parquet(self, path: Path) -> None:
        """Copy the table."""
        shutil.copyfile(self.run.file(self.name), path)


@dataclass(frozen=True)
class SavedGenes(SavedTable):
    """A large screen's table of genes, with its matrix of fold changes. It stands for a GeneTable."""

    counts: dict[str, pd.Series]

    def checked(self) -> Self:
        """Refuse a folder that no longer has both files."""
        self.run.file(FOLD_CHANGES)
        return super().checked()

    def n_tested(self, by: str) -> pd.Series:
        """Count the tests of each ``perturbation``, or of each ``gene``."""
        return self.counts[by]

    def blocks(self) -> Iterator[pd.DataFrame]:
        """Yield the table in runs of whole targets."""
        with parquet.ParquetFile(self.run.file(ALL_GENES)) as file:
            for group in range(file.num_row_groups):
                yield file.read_row_group(group).to_pandas()

    def write_matrix(self, path: Path) -> None:
        """Copy the matrix of fold changes."""
        shutil.copyfile(self.run.file(FOLD_CHANGES), path)
