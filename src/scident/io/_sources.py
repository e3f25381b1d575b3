"""Finding the count matrices in a path, and naming their lanes."""

from __future__ import annotations

import gzip
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from pathlib import Path

import h5py

from scident._arguments import listing

from ._barcodes import SEQUENCE

ACCEPTED = "Pass the pipeline's folder, a 10x h5 file, an mtx, h5ad or h5mu file, or a zarr store."

# The matrices of 10x, Parse, kallisto and alevin-fry. A kallisto run with nascent RNA also has their total.
_MTX = re.compile(r"(.*?)(count_matrix|DGE|matrix|cells_x_\w+?(?:\.total)?|quants_mat)\.mtx(\.gz)?")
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
_PLACES += ["counts_filtered", "alevin", "af_quant/alevin", "umi_count", "filtered"]
_PLACES += [f"{solo}{counts}/filtered" for solo in ("", "*Solo.out/") for counts in ("GeneFull*", "Gene")]
# Guides are seldom filtered to cells, so these serve for them alone.
_GUIDE_PLACES = ["counts_unfiltered", "raw", "Gene/raw", "*Solo.out/Gene/raw"]
# A table with so many barcodes in its header holds counts.
_MANY_COLUMNS = 10
# The part of a name that the pipeline chose, which is the same in every lane.
_STANDARD_NAME = re.compile(
    r"^(outs|count|multi|all-sample|matrix|Solo\.out|Gene(Full.*)?|filtered|raw|counts_(un)?filtered)$"
    r"|^(alevin|af_quant|umi_count)$|(sample_)?(filtered|raw)_(feature|gene)_bc_matri(x|ces)(_h5)?$"
    r"|(DGE|guide_RNAs)_(un)?filtered$|\.scRNA(\.filtered)?$"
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
    is_unfiltered
        Whether it lists empty droplets too, and was found in a folder rather than named.
    companions
        The files that :meth:`beside` and :meth:`in_run` have found so far.
    """

    path: Path
    format: Format
    prefix: str
    run: Path
    sample: str | None
    is_unfiltered: bool = False
    companions: set[Path] = field(default_factory=set, compare=False)

    def beside(self, *names: str) -> Path | None:
        """Return the first of the matrix's companion files that exists, zipped or not."""
        files = [f"{self.prefix}{name}{ending}" for name in names for ending in ("", ".gz")]
        return self._first(self.path.parent / file for file in files)

    def in_run(self, name: str) -> Path | None:
        """Return a file that Cell Ranger wrote in the same run, or that GEO lists beside the matrix."""
        folders = [folder for folder in self.path.parents if folder.is_relative_to(self.run)]
        places = (
            "",
            "crispr_analysis",
            "count",
            "multi/count",
            "multiplexing_analysis",
            "multi/multiplexing_analysis",
        )
        own = [folder / place / name for folder in folders for place in places]
        shared = [*self.path.parent.glob(f"*{name}"), *self.path.parent.glob(f"*{name}.gz")]
        return self.beside(name) or self._first(own + shared * (len(shared) == 1))

    def _first(self, paths: Iterable[Path]) -> Path | None:
        found = next((path for path in paths if path.is_file()), None)
        self.companions.update([found] if found else [])
        return found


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
    if found := _of_one_run(path) or [x for file in _files(path) if file.is_dir() for x in _of_one_run(file)]:
        return found
    names = listing(file.name for file in _files(path))
    raise ValueError(f"{path} holds no filtered counts. It has: {names}. {ACCEPTED}")


def _files(folder: Path, pattern: str = "*") -> list[Path]:
    return sorted(file for file in folder.glob(pattern) if not file.name.startswith("."))


def _of_one_run(path: Path) -> list[Source]:
    if path.is_file() or (path / "obs").is_dir():
        return [_source(path)]
    files = _files(path)
    matrices = [file for file in files if _MTX.fullmatch(file.name)]
    if plain := [file for file in matrices if not _prefix(file)]:
        return [_source(plain[0])]
    for place in _PLACES:
        # A sample of cellranger multi that has no cell may have no matrix.
        found = [file for file in _files(path, place) if file.is_dir() or file.suffix == ".h5"]
        found += [
            file
            for own in found
            if own.name == "DGE_filtered"
            for file in _files(own.parent, "guide_RNAs_filtered")
        ]
        if sources := [source for file in found for source in _of_one_run(file)]:
            return sources
    if unfiltered := [
        x for place in _GUIDE_PLACES for file in _files(path, place) for x in _of_one_run(file)
    ]:
        return [replace(unfiltered[0], is_unfiltered=True)]
    # A folder from GEO has a prefix for each lane, and may hold a lane in two forms, or unfiltered too.
    listed = [*matrices, *(file for file in files if file.suffix == ".h5")]
    listed = sorted(listed or filter(_is_wide_table, files), key=lambda file: "filtered" in file.name)
    sources = [_source(file) for file in listed if not _UNFILTERED.search(file.name)]
    by_lane = {(source.run, "guide_RNAs" in source.path.name): source for source in sources}
    return [by_lane[lane] for lane in sorted(by_lane)]


def _is_wide_table(path: Path) -> bool:
    if not path.is_file() or not path.name.lower().removesuffix(".gz").endswith(_TEXT[:-1]):
        return False
    with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
        return len(re.findall(SEQUENCE.encode(), file.readline())) >= _MANY_COLUMNS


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
