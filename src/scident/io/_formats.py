"""The formats of the counts. Each reader returns every feature, whatever its type."""

from __future__ import annotations

import textwrap
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse
from scipy.io import mmread

from scident._arguments import listing
from scident._features import ANTIBODY, GENE_ID, GUIDE, HASHTAG

from ._barcodes import SEQUENCE
from ._chunks import MissingChunkError, require_all_chunks
from ._h5ad import read_backed
from ._sources import ACCEPTED, Format, Source

# A matrix that stores more entries than this stays on disk, if it is the only one.
LOADED_ENTRIES = 2**27
_REASON_LENGTH = 400

# What CITE-seq-Count and HTSeq list beside the features.
_SUMMARIES = r"unmapped|no_match|bad_struct|total_reads|__[a-z_]+"

_RNA_MODALITIES = ("rna", "gene", "genes", "gex", "gene expression")
_OTHER_MODALITIES = {
    **dict.fromkeys(("guide", "guides", "gdo", "grna", "sgrna", "crispr", GUIDE.casefold()), GUIDE),
    **dict.fromkeys(("adt", "prot", "protein", "proteins", ANTIBODY.casefold()), ANTIBODY),
    **dict.fromkeys(("hto", "hashtag", "hashtags", "hashing", "cmo", HASHTAG.casefold()), HASHTAG),
}


def read_source(source: Source, notes: list[str], *, alone: bool) -> list[AnnData]:
    """Return a source's matrix or, of a MuData file, its modalities with the RNA first."""
    with reading(source), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The default value for `spmatrix`")  # either type will do
        if source.format is Format.MUDATA:
            return _mudata(source.path, notes)
        if source.format in (Format.H5AD, Format.ZARR):
            return [read_backed(source.path, load_up_to=LOADED_ENTRIES if alone else 2**63)]
        if source.format is Format.MTX:
            return [_without_summaries(_any_mtx(source, notes), notes)]
        if source.format is Format.TABLE:
            return [_without_summaries(_table(source.path, notes), notes)]
        return [_loom(source.path) if source.format is Format.LOOM else _h5(source.path)]


@contextmanager
def reading(source: Source) -> Iterator[None]:
    """Name the source in a reader's failure."""
    try:
        yield
    except MissingChunkError:
        raise
    except (OSError, LookupError, TypeError, ValueError, EOFError) as error:
        reason = textwrap.shorten(str(error), _REASON_LENGTH).rstrip(".")
        raise ValueError(
            f"{source.path} could not be read as {source.format.value}: {reason}. {ACCEPTED}"
        ) from error


def _h5(path: Path) -> AnnData:
    import scanpy as sc

    readers = getattr(sc, "io", sc)  # newer scanpy has moved them
    return readers.read_10x_h5(path, gex_only=False)


def _without_summaries(adata: AnnData, notes: list[str]) -> AnnData:
    if not (is_summary := adata.var_names.str.fullmatch(_SUMMARIES)).any():
        return adata
    notes.append(f"These rows sum up reads, and are no features: {listing(adata.var_names[is_summary])}.")
    adata = adata[:, ~is_summary].copy()
    # CITE-seq-Count writes each tag's sequence after its name.
    adata.var_names = adata.var_names.str.replace(r"-[ACGT]{8,}$", "", regex=True)
    adata.var = adata.var.apply(lambda column: column.str.replace(r"-[ACGT]{8,}$", "", regex=True))
    return adata


def _any_mtx(source: Source, notes: list[str]) -> AnnData:
    name = source.path.name.removeprefix(source.prefix).partition(".")[0]
    if name == "quants_mat":
        return _alevin(source, notes)
    if name.startswith("cells_x_"):
        return _kallisto(source, name)
    return _parse(source) if source.beside("all_genes.csv", "all_guides.csv") else _mtx(source)


def _headless(source: Source, *names: str) -> pd.DataFrame:
    """Read one of a matrix's companion files, as text with tabs and no header."""
    return pd.read_csv(_companion(source, *names), sep="\t", header=None, dtype=str, keep_default_na=False)


def _column(source: Source, name: str) -> np.ndarray:
    return _headless(source, name)[0].to_numpy()


def _kallisto(source: Source, name: str) -> AnnData:
    ids = _column(source, f"{name}.genes.txt")
    has_symbols = source.beside(f"{name}.genes.names.txt")
    var = pd.DataFrame({"gene_ids": ids}, _column(source, f"{name}.genes.names.txt") if has_symbols else ids)
    obs = pd.DataFrame(index=_column(source, f"{name}.barcodes.txt"))
    return AnnData(sparse.csr_matrix(mmread(source.path), dtype="float32"), obs, var)


def _alevin(source: Source, notes: list[str]) -> AnnData:
    """alevin-fry may give each gene three columns, for its spliced, unspliced and ambiguous UMIs."""
    counts = sparse.csc_matrix(mmread(source.path), dtype="float32")
    genes = _column(source, "quants_mat_cols.txt")
    n_genes = counts.shape[1] // 3
    if len(genes) == n_genes or genes[-1] == f"{genes[n_genes - 1]}-A":
        notes.append("Each gene's spliced, unspliced and ambiguous UMIs were added up.")
        counts = counts[:, :n_genes] + counts[:, n_genes : 2 * n_genes] + counts[:, 2 * n_genes :]
        genes = genes[:n_genes]
    obs = pd.DataFrame(index=_column(source, "quants_mat_rows.txt"))
    return AnnData(counts.tocsr(), obs, pd.DataFrame(index=genes))


def _mtx(source: Source) -> AnnData:
    """scanpy's reader refuses features.tsv unless it is zipped, and STARsolo writes it plain."""
    barcodes = _column(source, "barcodes.tsv")
    features = _headless(source, "features.tsv", "genes.tsv")
    var = pd.DataFrame({"gene_ids": features[0].to_numpy()}, features.get(1, features[0]).to_numpy())
    if 2 in features:
        var["feature_types"] = features[2].to_numpy()
    counts = sparse.csr_matrix(mmread(source.path).T, dtype="float32")
    return AnnData(counts, pd.DataFrame(index=barcodes), var)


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
        require_all_chunks(path)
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
    """The rows' names may be followed by further columns of names, as a symbol follows an identifier."""
    name = path.name.lower().removesuffix(".gz")
    options = {"keep_default_na": False, "dtype": {0: str}}
    if name.endswith(".xlsx"):
        table = pd.read_excel(path, **options)
    else:
        table = pd.read_csv(path, sep={".csv": ",", ".txt": r"\s+"}.get(Path(name).suffix, "\t"), **options)
    if isinstance(table.index, pd.RangeIndex):  # R's header lacks the first name, and pandas then did this
        table = table.set_index(table.columns[0])
    table = table.rename(index=str, columns=str).rename_axis(None)
    is_barcode = table.columns.str.contains(SEQUENCE)
    is_name = (
        ~is_barcode
        if is_barcode.mean() > 0.5
        else ~table.dtypes.map(pd.api.types.is_numeric_dtype).astype(bool)
    )
    n_names = int(np.argmin(np.r_[is_name, False]))
    names = table.iloc[:, :n_names].astype(str)
    counts = sparse.csr_matrix(table.iloc[:, n_names:].to_numpy("float32"))
    columns = pd.DataFrame(index=table.columns[n_names:])
    by_column = is_barcode.mean() > 0.5 or table.index.str.fullmatch(GENE_ID).mean() > 0.5
    notes.append(f"Each {'column' if by_column else 'row'} of {path.name} was taken as a cell.")
    if not by_column:
        return AnnData(counts, names, columns)
    spellings = sorted([table.index, *(pd.Index(x) for _, x in names.items())][:2], key=_share_of_identifiers)
    var = pd.DataFrame({"gene_ids": spellings[-1].to_numpy()} if n_names else {}, spellings[0].rename(None))
    return AnnData(counts.T.tocsr(), columns, var)


def _share_of_identifiers(names: pd.Index) -> float:
    return names.str.fullmatch(rf"{GENE_ID}|\d+").mean()
