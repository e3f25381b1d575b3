"""Reading rows of a count matrix, whatever holds it."""

from __future__ import annotations

import os
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, finalize

import h5py
import numpy as np
from anndata.abc import CSCDataset, CSRDataset
from anndata.io import sparse_dataset, write_elem
from scipy import sparse

from scident._scratch import advising
from scident._workers import runs

# A dense or sparse matrix, in memory, backed by a file, or in Dask.
Matrix = Any

_BLOCK_ENTRIES = 2**23
# A file is read in slices of up to this many rows. Asking it for single rows costs far more than the waste.
_PAGE = 1024
# So many cells in a row are never all empty.
_EMPTY_CELLS = 100

_by_row: WeakKeyDictionary[CSCDataset, CSRDataset] = WeakKeyDictionary()


def on_disk(matrix: Matrix) -> bool:
    """Say whether a matrix is backed by a file."""
    return not (sparse.issparse(matrix) or isinstance(matrix, np.ndarray))


def is_dask(matrix: Matrix) -> bool:
    """Say whether a matrix is a Dask array."""
    return hasattr(matrix, "dask")


def n_entries(matrix: Matrix) -> int:
    """Return how many values a matrix stores. A Dask array is judged by its first rows."""
    if isinstance(matrix, CSRDataset | CSCDataset):
        return matrix.group["data"].shape[0]
    if is_dask(matrix):
        return n_entries(matrix[:_PAGE].compute()) * matrix.shape[0] // min(_PAGE, matrix.shape[0])
    return matrix.nnz if sparse.issparse(matrix) else matrix.shape[0] * matrix.shape[1]


def stamp(matrix: Matrix) -> object:
    """Return what changes with a matrix's values: sums of them or, if they are on disk, the files' dates."""
    if is_dask(matrix):
        return matrix.name
    if on_disk(matrix):
        element: Any = getattr(matrix, "group", matrix)
        if isinstance(element, h5py.HLObject):
            return element.name, file_stamp(Path(element.file.filename))
        root = getattr(getattr(element, "store", None), "root", None)
        return id(matrix) if root is None else file_stamp(Path(root, element.path))
    # Whole weights keep the sums exact, so that sorting the entries of a row does not change them.
    weights = np.random.default_rng(0).integers(1, 32, matrix.shape[1]).astype(matrix.dtype)
    return zlib.crc32(np.asarray(_one_index_type(matrix) @ weights, np.float32).tobytes())


def file_stamp(path: Path) -> list[tuple[int, int]]:
    """Return the size and the date of a file, or of each file in a folder."""
    files = sorted(path.rglob("*")) if path.is_dir() else [path]
    return [(file.stat().st_size, file.stat().st_mtime_ns) for file in files if file.is_file()]


class Address(NamedTuple):
    """Where another process finds a matrix of an HDF5 file, and that file's size and date."""

    path: Path
    name: str
    version: tuple[int, int]

    @classmethod
    def of(cls, matrix: Matrix) -> Address | None:
        """Return ``None`` unless the matrix is in such a file, which is open for reading only."""
        element: Any = getattr(matrix, "group", matrix)
        file = element.file if isinstance(element, h5py.HLObject) else None
        if file is None or file.mode != "r" or file.driver != "sec2":
            return None
        return cls(Path(file.filename).absolute(), element.name, _version(file))

    @contextmanager
    def opened(self) -> Iterator[Matrix | None]:
        """Yield the matrix, or ``None`` if this process does not see that very file."""
        try:
            file = h5py.File(self.path, "r")
        except OSError:
            yield None
            return
        with file:
            element = file[self.name] if _version(file) == self.version else None
            yield sparse_dataset(element) if isinstance(element, h5py.Group) else element


def _version(file: h5py.File) -> tuple[int, int]:
    status = os.fstat(file.id.get_vfd_handle())
    return status.st_size, status.st_mtime_ns


def row_slices(shape: tuple[int, int]) -> Iterator[slice]:
    """Cut a matrix into runs of rows of bounded size."""
    return iter(runs(shape[0], _BLOCK_ENTRIES // shape[1]))


def row_blocks(matrix: Matrix, within: slice = slice(None)) -> Iterator[tuple[int, sparse.csr_matrix]]:
    """Yield ``(first row, rows as CSR)`` in blocks of bounded size."""
    read = slicer(sliceable(matrix))
    first, last, _ = within.indices(matrix.shape[0])
    for rows in row_slices((last - first, matrix.shape[1])):
        yield first + rows.start, _as_csr(read(first + rows.start, first + rows.stop))


def by_row(matrix: Matrix) -> Matrix:
    """Return the matrix in a form whose rows are quick to read. CSR and rows on disk are not copied."""
    if isinstance(matrix, np.ndarray):
        return sparse.vstack([block for _, block in row_blocks(matrix)], format="csr")
    return sliceable(matrix)


def sliceable(matrix: Matrix) -> Matrix:
    """Return the matrix in a form whose runs of rows are quick to cut. Dense values stay dense."""
    if isinstance(matrix, CSCDataset):
        if matrix not in _by_row:
            _by_row[matrix] = _transposed(matrix)
        return _by_row[matrix]
    if getattr(matrix, "format", None) == "csc":
        return matrix.tocsr()
    return _one_index_type(matrix)


def _one_index_type(matrix: Matrix) -> Matrix:
    """anndata leaves the index types as a file has them, and SciPy then casts all indices for each use."""
    if _is_csr(matrix) and matrix.indices.dtype != matrix.indptr.dtype:
        return sparse.csr_matrix((matrix.data, matrix.indices, matrix.indptr), matrix.shape)
    return matrix


def _is_csr(matrix: Matrix) -> bool:
    return isinstance(matrix, sparse.csr_matrix | sparse.csr_array)


def _transposed(matrix: CSCDataset) -> CSRDataset:
    """Copy CSC on disk to CSR in a scratch file: first each run of columns, and then those side by side."""
    ends = matrix.group["indptr"][:].astype(np.int64)
    cuts = np.unique(np.r_[0, np.flatnonzero(np.diff(ends[1:] // _BLOCK_ENTRIES)) + 1, matrix.shape[1]])
    options = {"indptr_dtype": "int64"}
    with advising(), tempfile.TemporaryFile() as passing, h5py.File(passing, "w") as panels:
        for start, stop in pairwise(cuts):
            write_elem(panels, str(start), matrix[:, start:stop].tocsr(), dataset_kwargs=options)
        readers = [slicer(sparse_dataset(panels[str(start)])) for start in cuts[:-1]]
        blocks = (
            sparse.hstack([read(rows.start, rows.stop) for read in readers], "csr")
            for rows in row_slices((matrix.shape[0], max(ends[-1] // matrix.shape[0], 1)))
        )
        files = ExitStack()  # they last as long as the dataset
        file = files.enter_context(h5py.File(files.enter_context(tempfile.TemporaryFile()), "w"))  # noqa: SIM115
        write_elem(file, "X", next(blocks), dataset_kwargs=options)
        for block in blocks:
            sparse_dataset(file["X"]).append(block)
    dataset = sparse_dataset(file["X"])
    finalize(dataset, files.close)
    return dataset


def read_rows(matrix: Matrix, rows: np.ndarray, columns: np.ndarray | None = None) -> sparse.csr_matrix:
    """Copy rows, in the order asked, as float32 CSR with sorted entries and no repeated or zero one."""
    if hasattr(matrix, "read_rows"):
        return matrix.read_rows(rows, columns)
    if on_disk(matrix):
        unique, inverse = np.unique(rows, return_inverse=True)
        pages = np.split(unique, np.flatnonzero(np.diff((unique - unique[0]) // _PAGE)) + 1)
        read = slicer(matrix)
        parts = [_pick(read(int(run[0]), int(run[-1]) + 1), run - run[0], columns) for run in pages]
        block = parts[0] if len(parts) == 1 else sparse.vstack(parts, "csr")
        block = block if np.array_equal(unique, rows) else block[inverse]
    else:
        block = _as_csr(matrix[rows])
        block = block if columns is None else block[:, columns]
    block.sum_duplicates()
    block.eliminate_zeros()
    return block


def slicer(matrix: Matrix) -> Callable[[int, int], Matrix]:
    """Return what copies a run of rows. anndata's reader and SciPy's own take several times as long."""
    if is_dask(matrix):
        return lambda start, stop: as_found(matrix[start:stop].compute())
    if not (_is_csr(matrix) or isinstance(matrix, CSRDataset)):
        return lambda start, stop: matrix[start:stop]
    parts = vars(matrix) if _is_csr(matrix) else matrix.group
    values, genes, offsets = (parts[key] for key in ("data", "indices", "indptr"))

    def read(start: int, stop: int) -> sparse.csr_matrix:
        ends = offsets[start : stop + 1]
        entries = slice(int(ends[0]), int(ends[-1]))
        own = [np.require(x[entries], requirements="O") for x in (values, genes)]
        return sparse.csr_matrix((*own, ends - ends[0]), (stop - start, matrix.shape[1]))

    return read


def as_found(block: Matrix) -> Matrix:
    """Return computed rows of a Dask array, unless zarr did not find their files, and read them as zeros."""
    is_lost = False
    if sparse.issparse(block):
        block = block.tocsr()
        is_lost = _longest_gap(block.data) > _PAGE or _longest_gap(block.indices) > len(block.indptr)
    is_lost |= _longest_gap(np.ravel(abs(block).sum(axis=1))) > _EMPTY_CELLS
    if is_lost:
        raise OSError(
            "A run of cells was read as zeros. Their store lacks a file, or a Dask worker cannot see it: "
            "open it by its full path, on a disk that all workers share. If the cells are truly empty, "
            "leave them out."
        )
    return block


def _longest_gap(values: np.ndarray) -> int:
    return 0 if values.all() else int(np.diff(np.flatnonzero(np.r_[True, values != 0, True])).max()) - 1


def _pick(block: Matrix, rows: np.ndarray, columns: np.ndarray | None) -> sparse.csr_matrix:
    block = block if block.shape[0] == len(rows) else block[rows]
    return _as_csr(block if columns is None else block[:, columns])


def _as_csr(block: Matrix) -> sparse.csr_matrix:
    if isinstance(block, sparse.csr_matrix) and block.dtype == np.float32:
        return block
    return sparse.csr_matrix(
        block if sparse.issparse(block) else np.asarray(block, np.float32), dtype=np.float32
    )
