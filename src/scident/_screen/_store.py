"""The one reading of a screen's file, and the compact copy of the counts from which all tests then read."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from secrets import token_hex
from typing import NamedTuple

import numba
import numpy as np
from scipy import sparse

from scident._counts import is_faulty
from scident._passes import is_in_run
from scident._rows import Address, Matrix, as_found, is_dask, n_entries, row_blocks, sliceable
from scident._scratch import Folder, advising
from scident._workers import cluster, each, runs

from . import _cells
from ._design import Design
from ._loops import arrays, row_sums

# A whole count and its gene share a word if both are under this. Other entries take two words.
_HALF_WORD = 2**16
# A label's cells are read from every piece that has some. With more pieces, they are brought together.
MAX_SCATTERED = 128


class FaultyValueError(ValueError):
    """The matrix has a value that its design does not allow."""


class _Piece(NamedTuple):
    """Some rows: their words or the file of those, and where each row is among them."""

    words: np.ndarray | Path
    wide: bool
    starts: np.ndarray
    lengths: np.ndarray


# A piece, and two hashes of each row: of its kept columns, and of all.
_Packed = tuple[_Piece, np.ndarray]


class Store:
    """Some rows of a matrix, at four bytes a count. They are in memory if they fit in a buffer, else on disk.

    Each run of the file is sorted by label, so the cells of a few labels are quick to read in any file.

    Parameters
    ----------
    matrix, columns
        The counts, of which every entry is checked, and the columns to keep; ``None`` for all.
    label
        For each row of the matrix, a code for its label. A row with -1 is left out, except in a run, whose
        model reads every row.
    gene_rank
        Each kept column's place in an order that the file does not set.

    Attributes
    ----------
    fingerprints, lengths
        For each row: a hash of its counts, and how many are stored.
    checksums
        For each row, a hash of all its columns as they were read.
    rank
        Each row's place in the order that is quickest to read, which is by label and fingerprint.
    """

    def __init__(
        self,
        matrix: Matrix,
        columns: np.ndarray | None,
        label: np.ndarray,
        design: Design,
        gene_rank: np.ndarray,
    ):
        self.shape = matrix.shape[0], matrix.shape[1] if columns is None else len(columns)
        matrix = sliceable(matrix)
        per_row = max(n_entries(matrix) / self.shape[0], 1)
        self._columns = columns
        self._n_features = matrix.shape[1]
        self._design = design
        kept = (label >= 0) | is_in_run()
        fits = per_row * kept.sum() <= _cells.BUFFER_ENTRIES and cluster() is None
        self._folder = None if fits else Folder()
        parts = runs(self.shape[0], int(_cells.BUFFER_ENTRIES / 2 / per_row))
        keys = _cells.fingerprint_keys(len(gene_rank))[gene_rank]
        pack = partial(_pack_run, columns, keys, design, self._folder, bool(kept.all()))

        self.lengths = np.zeros(len(label), np.int32)
        self.fingerprints, self.checksums = hashes = np.zeros((2, len(label)), np.uint64)
        pieces = []
        for (piece, found), part in zip(_each_run(pack, matrix, parts, label), parts, strict=True):
            pieces.append(piece)
            self.lengths[part] = piece.lengths
            hashes[:, part] = found
        self._index(pieces, parts)
        order = np.lexsort([self.fingerprints, label])
        self.rank = np.empty(len(label), np.int64)
        self.rank[order] = np.arange(len(label))
        self.entries_per_row = max(self.lengths[label >= 0].mean(), 1)
        if len(parts) > MAX_SCATTERED and self._folder is not None:
            order = order[kept[order]]
            regrouped = [order[run] for run in runs(len(order), parts[0].stop)]
            # The scattered pieces go with their folder.
            folder = Folder()
            self._index([*each(partial(self._repacked, folder), regrouped, "Sorting the cells")], regrouped)
            self._folder = folder

    def has_columns(self, columns: np.ndarray | None) -> bool:
        """Say whether it has exactly these columns."""
        return np.array_equal(columns, self._columns)  # type: ignore[arg-type]

    def has_counts(self, allow_fractional: bool) -> bool:
        """Say whether every entry of the matrix has been found to be a count."""
        return not self._design.continuous and allow_fractional >= self._design.allow_fractional_counts

    def places(self, columns: np.ndarray) -> np.ndarray | None:
        """Return where some of the matrix's columns are here, or ``None`` if one of them is not."""
        if self._columns is None:
            return columns
        return self._columns.searchsorted(columns) if np.isin(columns, self._columns).all() else None

    def read_wide(self, rows: np.ndarray) -> sparse.csr_matrix:
        """Copy rows at the width of the matrix, with zeros in the columns that are not here."""
        block = self.read_rows(rows, None)
        columns = block.indices if self._columns is None else self._columns[block.indices]
        return sparse.csr_matrix((block.data, columns, block.indptr), (len(rows), self._n_features))

    def _index(self, pieces: list[_Piece], rows: Sequence[slice | np.ndarray]) -> None:
        self._sources = [piece.words for piece in pieces]
        self._wide = np.array([piece.wide for piece in pieces])
        self._piece = np.zeros(self.shape[0], np.int32)
        self._starts = np.zeros(self.shape[0], np.int64)
        for number, (piece, own) in enumerate(zip(pieces, rows, strict=True)):
            self._piece[own] = number
            self._starts[own] = piece.starts

    def _repacked(self, folder: Folder, rows: np.ndarray) -> _Piece:
        block = self.read_rows(rows, None)
        return _packed([block], np.arange(len(rows)), bool(self._wide.any()), folder)

    def read_rows(self, rows: np.ndarray, columns: np.ndarray | None) -> sparse.csr_matrix:
        """Copy rows, in the order asked, as float32 CSR. ``columns`` has no repeats."""
        piece = self._piece[rows]
        wide = self._wide[piece]
        lengths = self.lengths[rows]
        order = np.lexsort([self._starts[rows], piece])
        piece = piece[order]
        starts = self._starts[rows[order]]
        sizes = (lengths << wide)[order]
        ends = np.r_[0, np.cumsum(sizes)]
        words = np.empty(ends[-1], np.uint32)
        # Rows that follow each other are read together.
        apart = np.diff(starts - ends[:-1], prepend=-1) | np.diff(piece, prepend=-1)
        first = np.flatnonzero(apart)
        spans = np.column_stack([starts[first], ends[first], ends[np.r_[first, len(rows)][1:]]])
        numbers, cuts = np.unique(piece[first], return_index=True)
        for number, some in zip(numbers, np.split(spans, cuts)[1:], strict=True):
            _copy_spans(self._sources[number], some.tolist(), words)
        offsets = np.empty(len(rows), np.int64)
        offsets[order] = ends[:-1]

        n_columns = self.shape[1] if columns is None else len(columns)
        place = np.full(self.shape[1], -1, np.int32)
        place[slice(None) if columns is None else columns] = np.arange(n_columns)
        values = np.empty(lengths.sum() + 1, np.float32)
        genes = np.empty(len(values), np.int32)
        as_stored = n_columns == self.shape[1] and (np.diff(place) > 0).all()
        bounds = np.zeros(len(rows) + 1, np.int64)
        _unpack(words, offsets, lengths, wide, place, as_stored, values, genes, bounds)
        block = sparse.csr_matrix((values[: bounds[-1]], genes[: bounds[-1]], bounds), (len(rows), n_columns))
        if columns is not None and (np.diff(columns) < 0).any():
            block.sort_indices()
        block.has_canonical_format = True
        return block


def _copy_spans(source: np.ndarray | Path, spans: list[list[int]], words: np.ndarray) -> None:
    if isinstance(source, np.ndarray):
        for start, first, last in spans:
            words[first:last] = source[start : start + last - first]
        return
    with source.open("rb", buffering=0) as file:
        for start, first, last in spans:
            file.seek(start * words.itemsize)
            if file.readinto(words[first:last].data) != (last - first) * words.itemsize:
                raise OSError(f"The scratch file {source} was cut short while it was in use.")


def _each_run(
    pack: Callable[[Matrix, slice, np.ndarray], _Packed],
    matrix: Matrix,
    parts: list[slice],
    label: np.ndarray,
) -> Iterator[_Packed]:
    """Pack each run. A cluster's workers read their own, and this process those that they cannot see."""
    task = "Reading the counts"

    def computed(source: tuple[Matrix, np.ndarray]) -> _Packed:
        rows, own = source  # Dask computes an array that is a task's argument
        return pack(rows if is_dask(rows) else as_found(rows), slice(0, None), own)

    def from_file(address: Address, part: slice) -> _Packed | None:
        with address.opened() as opened:
            return None if opened is None else pack(opened, part, label[part])

    if is_dask(matrix):
        return each(computed, [(matrix[part], label[part]) for part in parts], task)
    address = None if cluster() is None else Address.of(matrix)
    found = [None] * len(parts) if address is None else [*each(partial(from_file, address), parts, task)]
    unread = [part for part, packed in zip(parts, found, strict=True) if packed is None]
    rest = iter([*each(lambda part: pack(matrix, part, label[part]), unread, task, here=True)])
    return (packed or next(rest) for packed in found)


def _pack_run(
    columns: np.ndarray | None,
    keys: np.ndarray,
    design: Design,
    folder: Folder | None,
    keep_all: bool,
    matrix: Matrix,
    within: slice,
    label: np.ndarray,
) -> _Packed:
    sums = []
    blocks = []
    all_keys = _cells.fingerprint_keys(matrix.shape[1]) + 1  # the first key is zero
    wide = len(keys) > _HALF_WORD
    for _, block in row_blocks(matrix, within):
        small = _are_small_counts(block.data)
        if not small and is_faulty(block.data, design.continuous, design.allow_fractional_counts):
            raise FaultyValueError
        whole = row_sums(block, all_keys)
        block = block if columns is None else block[:, columns]
        if not (small and block.has_canonical_format):
            block = block.copy()
            block.sum_duplicates()
            block.eliminate_zeros()
            wide |= not _are_small_counts(block.data)
        sums.append([row_sums(block, keys), whole])
        blocks.append(block)
    hashes = np.array([_cells.hashed(x, np.ones(len(label), np.float32)) for x in np.hstack(sums)])
    order = np.lexsort([hashes[0], label])
    return _packed(blocks, order[(label[order] >= 0) | keep_all], wide, folder), hashes


def _packed(blocks: list[sparse.csr_matrix], order: np.ndarray, wide: bool, folder: Folder | None) -> _Piece:
    """Pack some of these blocks' rows in this order. The others get a length of 0."""
    stored = np.concatenate([np.diff(block.indptr) for block in blocks])
    lengths = np.zeros(len(stored), np.int64)
    lengths[order] = stored[order]
    starts = np.zeros(len(stored), np.int64)
    starts[order] = (np.cumsum(lengths[order]) - lengths[order]) << wide
    words = np.empty(lengths.sum() << wide, np.uint32)
    first = 0
    for block in blocks:
        rows = slice(first, first + block.shape[0])
        _pack(*arrays(block), starts[rows], lengths[rows], bool(wide), words)
        first = rows.stop
    piece = _Piece(words, wide, starts, lengths)
    if folder is None:
        return piece
    # A task that runs twice writes two files, so none is changed while it is read.
    path = folder.path / token_hex(8)
    with advising():
        path.write_bytes(words.data)
    return piece._replace(words=path)


@numba.njit(cache=True, nogil=True)
def _are_small_counts(values: np.ndarray) -> bool:
    """Say whether all are whole, above zero, and fit in half a word."""
    n_good = 0
    for entry in range(len(values)):
        value = values[entry]
        n_good += (value >= 1) & (value < _HALF_WORD) & (value == np.floor(value))
    return n_good == len(values)


@numba.njit(cache=True, nogil=True)
def _pack(
    offsets: np.ndarray,
    genes: np.ndarray,
    values: np.ndarray,
    starts: np.ndarray,
    lengths: np.ndarray,
    wide: bool,
    words: np.ndarray,
) -> None:
    for row in range(len(starts)):
        n = lengths[row]
        own_genes = genes[offsets[row] :]
        own_values = values[offsets[row] :]
        out = words[starts[row] :]
        if wide:
            bits = own_values.view(np.uint32)
            for k in range(n):
                out[2 * k] = own_genes[k]
                out[2 * k + 1] = bits[k]
        else:
            for k in range(n):
                out[k] = own_genes[k] << 16 | np.int32(own_values[k])


@numba.njit(cache=True, nogil=True)
def _unpack(
    words: np.ndarray,
    starts: np.ndarray,
    lengths: np.ndarray,
    wide: np.ndarray,
    place: np.ndarray,
    as_stored: bool,
    values: np.ndarray,
    genes: np.ndarray,
    bounds: np.ndarray,
) -> None:
    """Fill the three arrays of CSR. A gene whose ``place`` is -1 is left out."""
    for row in range(len(starts)):
        n = lengths[row]
        own = words[starts[row] :]
        own_genes = genes[bounds[row] :]
        own_values = values[bounds[row] :]
        if wide[row]:
            bits = own_values.view(np.uint32)
            for k in range(n):
                own_genes[k] = own[2 * k]
                bits[k] = own[2 * k + 1]
        else:
            for k in range(n):
                own_genes[k] = own[k] >> 16
                own_values[k] = np.int32(own[k] & 0xFFFF)
        if not as_stored:
            n = 0
            for k in range(lengths[row]):
                gene = place[np.uint32(own_genes[k])]
                own_genes[np.uint64(n)] = gene
                own_values[np.uint64(n)] = own_values[k]
                n += gene >= 0
        bounds[row + 1] = bounds[row] + n
