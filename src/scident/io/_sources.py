"""Finding the count matrices in a path, and naming their lanes."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

import h5py

from scident._arguments import listing

ACCEPTED = (
    "Pass Cell Ranger's outs folder, a 10x h5 file, a folder with 10x's or Parse's mtx files, an h5ad or "
    "h5mu file, or a zarr store."
)

_MTX = re.compile(r"(.*?)(count_matrix|DGE|matrix)\.mtx(\.gz)?")
_UNFILTERED = re.compile(r"raw_(feature|gene|probe)_bc|unfiltered|molecule_info")
_TEXT = (".csv", ".tsv", ".tab", ".txt", ".xlsx")
# Where pipelines put the counts of the cells. The first that exists is read.
_PLACES = [
    f"{outs}{place}"
    for outs in ("", "outs/")
    for place in (
        "per_sample_outs/*",
        *(
            f"{folder}{sample}filtered_feature_bc_matrix{ending}"
            for folder in ("", "count/")
            for sample in ("", "sample_")
            for ending in (".h5", "")
        ),
        "filtered_gene_bc_matrices/*",
        "DGE_filtered",
        "all-sample/DGE_filtered",
        "guide_RNAs_filtered",
        "all-sample/guide_RNAs_filtered",
    )
]
# The part of a name that the pipeline chose, which is the same in every lane.
_STANDARD_NAME = re.compile(
    r"^(outs|count|multi|all-sample)$|(sample_)?(filtered|raw)_(feature|gene)_bc_matri(x|ces)(_h5)?$"
    r"|(DGE|guide_RNAs)_(un)?filtered$|^matrix$"
)


class Format(Enum):
    """A format of counts, as a message names it."""

    H5AD = "an h5ad file"
    ZARR = "a zarr store"
    MUDATA = "a MuData file"
    H5 = "a 10x h5 file"
    MTX = "a folder of mtx files"
    LOOM = "a loom file"
    TABLE = "a table of counts"


@dataclass(frozen=True)
class Source:
    """One count matrix.

    Attributes
    ----------
    path, format
        The file or the store. Of mtx files, it is the matrix.
    prefix
        What GEO puts before the names of the files that belong together.
    run
        The folder of the pipeline's run, or the matrix itself if it has a name of its own.
    sample
        The sample, if ``cellranger multi`` has split the lane.
    """

    path: Path
    format: Format
    prefix: str
    run: Path
    sample: str | None

    def beside(self, *names: str) -> Path | None:
        """Return the first of the matrix's companion files that exists, zipped or not."""
        folder = self.path.parent
        return _first(folder / f"{self.prefix}{name}{ending}" for name in names for ending in ("", ".gz"))

    def in_run(self, name: str) -> Path | None:
        """Return a file that Cell Ranger wrote in the same run, or that GEO lists beside the matrix."""
        folders = [folder for folder in self.path.parents if folder.is_relative_to(self.run)]
        places = ("", "crispr_analysis", "count", "multi/count")
        found = self.beside(name) or _first(folder / place / name for folder in folders for place in places)
        shared = [*self.path.parent.glob(f"*{name}"), *self.path.parent.glob(f"*{name}.gz")]
        return found or (shared[0] if len(shared) == 1 else None)


def find_sources(paths: Sequence[str | os.PathLike[str]]) -> list[Source]:
    """Return the matrices in the paths, without reading them."""
    if not paths:
        raise ValueError(f"No counts are named. {ACCEPTED}")
    sources = [source for path in paths for source in _sources_in(Path(path).expanduser())]
    seen = set()
    for source in sources:
        if source.path.resolve() in seen:
            raise ValueError(f"{source.path} is given twice, so its cells would count twice. Name it once.")
        seen.add(source.path.resolve())
    return sources


def lane_names(sources: Iterable[Source]) -> dict[Path, str]:
    """Name each run by as much of the end of its path as tells the runs apart."""
    runs = list(dict.fromkeys(source.run for source in sources))
    for depth in range(1, max(len(run.parts) for run in runs) + 1):
        names = ["_".join(run.parts[-depth:]) for run in runs]
        if len(set(names)) == len(runs):
            break
    return dict(zip(runs, names, strict=True))


def _sources_in(path: Path) -> list[Source]:
    if not path.exists():
        raise FileNotFoundError(f"There is no file {path}.")
    if path.is_file() or (path / "obs").is_dir():
        return [_source(path)]
    files = sorted(file for file in path.iterdir() if not file.name.startswith("."))
    matrices = [file for file in files if _MTX.fullmatch(file.name)]
    if plain := [file for file in matrices if not _prefix(file)]:
        return [_source(plain[0])]
    for place in _PLACES:
        if found := sorted(file for file in path.glob(place) if not file.name.startswith(".")):
            guides = [] if found[0].name != "DGE_filtered" else found[0].parent.glob("guide_RNAs_filtered")
            return [source for file in (*found, *guides) for source in _sources_in(file)]
    # A folder from GEO has a prefix for each lane, and may hold a lane in two forms.
    listed = [*matrices, *(file for file in files if file.suffix == ".h5")]
    by_run = {
        source.run: source for source in map(_source, listed) if not _UNFILTERED.search(source.path.name)
    }
    if by_run:
        return sorted(by_run.values(), key=lambda source: source.run)
    raise ValueError(
        f"{path} holds no filtered counts. It has: {listing(file.name for file in files)}. {ACCEPTED}"
    )


def _source(given: Path) -> Source:
    path = Path(os.path.abspath(given))  # links stay, since their names may be the lanes'
    kind = _format(given)
    stem = _prefix(path) if kind is Format.MTX else Path(path.name.removesuffix(".gz")).stem
    prefix = stem if kind is Format.MTX else _STANDARD_NAME.sub("", stem)
    if name := _STANDARD_NAME.sub("", stem.rstrip("_.-")).rstrip("_.-"):
        return Source(path, kind, prefix, path.with_name(name), None)
    run = _above_standard_names(path.parent)
    if run.parent.name == "per_sample_outs":
        return Source(path, kind, prefix, _above_standard_names(run.parent.parent), run.name)
    if run.parent.name == "filtered_gene_bc_matrices":  # the folder is named for the genome
        run = _above_standard_names(run.parent)
    return Source(path, kind, prefix, run, None)


def _above_standard_names(folder: Path) -> Path:
    return next(path for path in (folder, *folder.parents) if not _STANDARD_NAME.fullmatch(path.name))


def _prefix(matrix: Path) -> str:
    return _MTX.sub(r"\1", matrix.name)


def _format(path: Path) -> Format:
    if path.is_dir():
        return Format.MUDATA if (path / "mod").is_dir() else Format.ZARR
    if _MTX.fullmatch(path.name):
        return Format.MTX
    if path.name.lower().removesuffix(".gz").endswith(_TEXT):
        return Format.TABLE
    try:
        with h5py.File(path) as file:
            marks = {"mod": Format.MUDATA, "obs": Format.H5AD, "col_attrs": Format.LOOM}
            return next((kind for mark, kind in marks.items() if mark in file), Format.H5)
    except OSError as error:
        raise ValueError(f"{path} could not be read as an h5ad or h5 file: {error}. {ACCEPTED}") from error


def _first(paths: Iterable[Path]) -> Path | None:
    return next((path for path in paths if path.is_file()), None)
