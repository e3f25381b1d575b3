"""The formats of the counts."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import h5py
import pandas as pd
from anndata import AnnData
from scipy import sparse
from scipy.io import mmread

from scident._labels import clean_labels

from ._h5ad import read_backed, read_obs
from ._label_table import LabelTable
from ._storable import unused_name

logger = logging.getLogger(__name__)

# A matrix that stores more entries than this stays on disk.
_LOADED_ENTRIES = 2**27

_H5AD = "an h5ad file"
_ZARR = "a zarr store"
_H5 = "a 10x h5 file"
_MTX = "a 10x mtx folder"


class ScreenFile:
    """An h5ad file, a zarr store, or 10x counts, with a table of cell labels if there is one.

    Parameters
    ----------
    path, labels
        The counts, and the table.
    perturbation_key
        The column by which the table's header is recognised.
    numeric_keys
        The columns that hold numbers. All others stay text.
    """

    def __init__(self, path: Path, labels: Path | None, perturbation_key: str, numeric_keys: Collection[str]):
        self.path = path.expanduser()
        if not self.path.exists():
            raise FileNotFoundError(f"There is no file {path}.")
        self._prefix = ""
        if self.path.name.endswith(("matrix.mtx", "matrix.mtx.gz")):
            self._prefix = self.path.name.rpartition("matrix.mtx")[0]
            self.path = self.path.parent
        if self.path.is_dir():
            self.kind = _ZARR if (self.path / "obs").is_dir() else _MTX
        else:
            self.kind = _H5AD
            with self._reading(), h5py.File(self.path) as file:
                self.kind = _H5AD if "obs" in file else _H5
        if labels is None and self.kind in (_H5, _MTX):
            raise ValueError(
                f"{path} has no cell labels. Pass --labels, a table of barcodes and perturbations."
            )
        self._table = (
            None if labels is None else LabelTable(labels.expanduser(), perturbation_key, numeric_keys)
        )

    def obs(self) -> pd.DataFrame:
        """Return columns in which to check keys and labels, without reading the counts."""
        with self._reading():
            own = read_obs(self.path) if self.kind in (_H5AD, _ZARR) else pd.DataFrame()
        if self._table is None:
            return own.reset_index(drop=True).rename(index=str)
        added = self._table.rows.reset_index(drop=True).rename(index=str)
        return added.reindex(columns=added.columns.union(own.columns, sort=False))

    def read(self, needed_keys: Collection[str]) -> AnnData:
        """Return the cells. One that the table lacks is unassigned, or dropped if it needs a key of it."""
        with self._reading():
            adata = self._counts()
        if self._table is None:
            return adata
        columns, listed = self._table.for_cells(adata.obs_names)
        taken = {*adata.obs, *columns}
        kept = adata.obs.rename(columns={name: unused_name(f"{name}_in_data", taken) for name in columns})
        adata.obs = kept.assign(
            **{name: x.to_numpy() if x.dtype == float else clean_labels(x) for name, x in columns.items()}
        )
        if not listed.all() and len(needed := columns.columns.intersection(list(needed_keys))):
            logger.warning(
                "%d cells are not in the table of labels. They have no %r, and are left out.",
                (~listed).sum(),
                needed[0],
            )
            return adata[listed].copy()
        return adata

    def _counts(self) -> AnnData:
        if self.kind in (_H5AD, _ZARR):
            return read_backed(self.path, load_up_to=_LOADED_ENTRIES)
        import scanpy as sc

        readers = getattr(sc, "io", sc)  # newer scanpy has moved them
        # 10x names genes by symbols, of which a few repeat. Guides and antibodies are not read.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Variable names are not unique")
            warnings.filterwarnings("ignore", "The default value for `spmatrix`")  # either type will do
            adata = readers.read_10x_h5(self.path) if self.kind == _H5 else self._mtx()
        adata.var_names_make_unique()
        return adata

    def _mtx(self) -> AnnData:
        """scanpy's reader refuses features.tsv unless it is zipped, and STARsolo writes it plain."""

        def find(*names: str) -> Path:
            paths = [self.path / f"{self._prefix}{name}{suffix}" for name in names for suffix in ("", ".gz")]
            return next((path for path in paths if path.exists()), paths[0])

        def table(*names: str) -> pd.DataFrame:
            return pd.read_csv(find(*names), sep="\t", header=None, dtype=str, keep_default_na=False)

        barcodes = table("barcodes.tsv")
        features = table("features.tsv", "genes.tsv")
        var = pd.DataFrame({"gene_ids": features[0].to_numpy()}, features.get(1, features[0]).to_numpy())
        counts = sparse.csr_matrix(mmread(find("matrix.mtx")).T, dtype="float32")
        adata = AnnData(counts, pd.DataFrame(index=barcodes[0].to_numpy()), var)
        return adata[:, (features[2] == "Gene Expression").to_numpy()].copy() if 2 in features else adata

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, KeyError, TypeError, ValueError, EOFError) as error:
            raise ValueError(
                f"{self.path} could not be read as {self.kind}: {error}. Pass an h5ad file, a zarr "
                "store, a 10x h5 file, or a folder with 10x's matrix.mtx, features.tsv and barcodes.tsv."
            ) from error
