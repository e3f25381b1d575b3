"""The formats of the counts. Each reader returns every feature, whatever its type."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import anndata
import pandas as pd
from anndata import AnnData
from scipy import sparse
from scipy.io import mmread

from scident._arguments import listing
from scident._features import ANTIBODY, GUIDE

from ._barcodes import SEQUENCE
from ._h5ad import read_backed
from ._sources import ACCEPTED, Format, Source

# A matrix that stores more entries than this stays on disk, if it is the only one.
_LOADED_ENTRIES = 2**27

_RNA_MODALITIES = ("rna", "gene", "genes", "gex", "gene expression")
_OTHER_MODALITIES = {
    **dict.fromkeys(("guide", "guides", "gdo", "grna", "sgrna", "crispr", GUIDE.casefold()), GUIDE),
    **dict.fromkeys(("adt", "prot", "protein", "proteins", ANTIBODY.casefold()), ANTIBODY),
}


def read_source(source: Source, notes: list[str], *, alone: bool) -> list[AnnData]:
    """Return a source's matrix or, of a MuData file, its modalities with the RNA first."""
    with reading(source), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The default value for `spmatrix`")  # either type will do
        if source.format is Format.MUDATA:
            return _mudata(source.path, notes)
        if source.format in (Format.H5AD, Format.ZARR):
            return [read_backed(source.path, load_up_to=_LOADED_ENTRIES if alone else 2**63)]
        if source.format is Format.MTX:
            return [_parse(source) if source.beside("all_genes.csv", "all_guides.csv") else _mtx(source)]
        if source.format is Format.TABLE:
            return [_table(source.path, notes)]
        return [_loom(source.path) if source.format is Format.LOOM else _h5(source.path)]


@contextmanager
def reading(source: Source) -> Iterator[None]:
    """Name the source in a reader's failure."""
    try:
        yield
    except (OSError, LookupError, TypeError, ValueError, EOFError) as error:
        reason = str(error).rstrip(".")
        raise ValueError(
            f"{source.path} could not be read as {source.format.value}: {reason}. {ACCEPTED}"
        ) from error


def _h5(path: Path) -> AnnData:
    import scanpy as sc

    readers = getattr(sc, "io", sc)  # newer scanpy has moved them
    return readers.read_10x_h5(path, gex_only=False)


def _mtx(source: Source) -> AnnData:
    """scanpy's reader refuses features.tsv unless it is zipped, and STARsolo writes it plain."""

    def table(*names: str) -> pd.DataFrame:
        return pd.read_csv(
            _companion(source, *names), sep="\t", header=None, dtype=str, keep_default_na=False
        )

    barcodes = table("barcodes.tsv")
    features = table("features.tsv", "genes.tsv")
    var = pd.DataFrame({"gene_ids": features[0].to_numpy()}, features.get(1, features[0]).to_numpy())
    if 2 in features:
        var["feature_types"] = features[2].to_numpy()
    counts = sparse.csr_matrix(mmread(source.path).T, dtype="float32")
    return AnnData(counts, pd.DataFrame(index=barcodes[0].to_numpy()), var)


def _parse(source: Source) -> AnnData:
    """Parse has a row for each cell, and writes the guides in a folder of their own."""
    table = _companion(source, "all_guides.csv", "all_genes.csv")
    features = pd.read_csv(table, dtype=str, keep_default_na=False)
    names = features["gene_name"].where(features["gene_name"] != "", features["gene_id"]).to_numpy()
    var = pd.DataFrame({"gene_ids": features["gene_id"].to_numpy()}, names)
    if "all_guides" in table.name:
        var = pd.DataFrame({"feature_types": GUIDE}, names)
    cells = pd.read_csv(_companion(source, "cell_metadata.csv"), dtype={"bc_wells": str, "sample": str})
    counts = sparse.csr_matrix(mmread(source.path), dtype="float32")
    return AnnData(counts, cells.set_index("bc_wells").rename_axis(None), var)


def _companion(source: Source, *names: str) -> Path:
    if (path := source.beside(*names)) is None:
        raise FileNotFoundError(
            f"there is no {source.prefix}{names[0]} or {source.prefix}{names[0]}.gz beside it"
        )
    return path


def _mudata(path: Path, notes: list[str]) -> list[AnnData]:
    import mudata

    with warnings.catch_warnings():
        warnings.filterwarnings(
            "ignore", module="mudata"
        )  # about joint tables of features, which are not used
        data = mudata.read_zarr(path) if path.is_dir() else mudata.read_h5mu(path)
    others = [name for name in data.mod if name.casefold() in _OTHER_MODALITIES]
    rest = [name for name in data.mod if name not in others]
    named = [name for name in rest if name.casefold() in _RNA_MODALITIES] or rest
    if len(named) != 1:
        raise ValueError(f"of its modalities, {listing(data.mod)}, one must be named 'rna'")
    notes.append(f"The genes are the modality {named[0]!r}.")
    if unused := [name for name in rest if name not in named]:
        notes.append(f"These modalities are not used: {listing(unused)}.")
    rna = data.mod[named[0]]
    for table in (data.obs, *(data.mod[name].obs for name in others)):
        new = [key for key in table if key not in rna.obs and not key.startswith(f"{named[0]}:")]
        rna.obs = rna.obs.join(table[new]) if new else rna.obs
    for name in others:
        data.mod[name].var["feature_types"] = _OTHER_MODALITIES[name.casefold()]
    return [rna, *(data.mod[name] for name in others)]


def _loom(path: Path) -> AnnData:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # anndata discourages the format
            warnings.simplefilter("ignore", anndata.ImplicitModificationWarning)  # rows are named below
            adata = anndata.io.read_loom(path)
    except ImportError as error:
        raise ValueError("that needs the package loompy. Install it with 'pip install loompy'") from error
    for table, key in (adata.obs, "obs_names"), (adata.var, "var_names"):
        if key in table:  # where anndata writes the names, and does not look for them
            table.index = pd.Index(table.pop(key)).rename(None)
    return adata


def _table(path: Path, notes: list[str]) -> AnnData:
    name = path.name.lower().removesuffix(".gz")
    if name.endswith(".xlsx"):
        adata = anndata.io.read_excel(path, 0)
    else:
        delimiter = {".csv": ",", ".txt": None}.get(Path(name).suffix, "\t")
        adata = anndata.io.read_text(path, delimiter, first_column_names=True)
    adata.obs_names = adata.obs_names.str.strip('"')  # R quotes them
    adata.var_names = adata.var_names.str.strip('"')
    by_column = adata.var_names.str.contains(SEQUENCE).all()
    notes.append(f"Each {'column' if by_column else 'row'} of {path.name} was taken as a cell.")
    adata = adata.T if by_column else adata
    return AnnData(sparse.csr_matrix(adata.X, dtype="float32"), adata.obs, adata.var)
