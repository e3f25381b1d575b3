"""Finding and checking the count matrix, in bounded memory and without changing it."""

from __future__ import annotations

from contextlib import closing

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from scident._arguments import closest, listing
from scident._passes import copy_of, of_blocks, shared
from scident._rows import Matrix, read_rows, row_blocks, sliceable

# Whole numbers that went through float32 arithmetic, such as expm1(log1p(x)), are still counts.
_ROUNDING = 1e-3
_PROBED_CELLS = 300
# No logarithm of a count is higher. Counting gives a variance of at least the mean, and this is far under it.
_MAX_LOGARITHM = 25
_MIN_VARIANCE = 0.4
_ABUNDANT_GENES = 20
_OR = "For values that are not counts, setup_anndata takes continuous=True."


def load_annotations(adata: AnnData) -> None:
    """Bring ``obs`` and ``var`` into memory, in place, if anndata's ``read_lazy`` has left them on disk."""
    for name in "obs", "var":
        if hasattr(table := getattr(adata, name), "to_memory") and not isinstance(table, pd.DataFrame):
            setattr(adata, name, table.to_memory())


def matrix_name(layer: str | None) -> str:
    """Return what messages call ``X`` or the layer."""
    return "adata.X" if layer is None else f"adata.layers[{layer!r}]"


def count_matrix(adata: AnnData, layer: str | None) -> Matrix:
    """Return ``X`` or the layer, or say which layers exist."""
    if not isinstance(adata, AnnData):
        raise TypeError(f"adata is a {type(adata).__name__}; pass an AnnData.")
    load_annotations(adata)
    if layer is not None and layer not in adata.layers:
        raise ValueError(
            f"layer={layer!r} is not in adata.layers, which has: {closest(layer, adata.layers)}."
        )
    matrix = adata.X if layer is None else adata.layers[layer]
    if matrix is None or not adata.n_obs or not adata.n_vars:
        raise ValueError(f"adata.X is empty (shape {adata.shape}). {_where_counts_are(adata, layer)}")
    return matrix


def checked_counts(adata: AnnData, layer: str | None, *, allow_fractional: bool = False) -> Matrix:
    """Return the count matrix after looking at every entry."""
    matrix = count_matrix(adata, layer)
    fault = _first_fault(matrix, allow_fractional)
    if fault is None:
        if allow_fractional:
            require_no_logarithms(adata, layer)
        return matrix
    cell, gene, value = fault
    where = matrix_name(layer)
    found = f"{where} has {value:g} for cell {adata.obs_names[cell]!r} and gene {adata.var_names[gene]!r}"
    if not np.isfinite(value):
        raise ValueError(
            f"{found}. Counts must be finite: fix the value, or drop the cell or the gene. {_OR}"
        )
    if value < 0:
        raise ValueError(
            f"{found}. Counts cannot be negative; are the data scaled? {_where_counts_are(adata, layer)} "
            + _OR
        )
    raise ValueError(
        f"{found}, which is not a raw count; are the data normalised? {_where_counts_are(adata, layer)} "
        "For corrected counts that are fractional by design, and no logarithms, set allow_fractional_counts. "
        + _OR
    )


def require_no_logarithms(adata: AnnData, layer: str | None) -> None:
    """Refuse fractional values that are logarithms of counts, whose fold changes would be far too small."""
    sample = read_rows(sliceable(count_matrix(adata, layer)), np.arange(min(_PROBED_CELLS, adata.n_obs)))
    sample = sample[sample.getnnz(axis=1) > 0].astype(float)
    if looks_like_counts(sample) or not 0 < sample.data.min() <= sample.data.max() <= _MAX_LOGARITHM:
        return
    undone = (
        sparse.csr_matrix((base**sample.data - 1, sample.indices, sample.indptr)) for base in (np.e, 2, 10)
    )
    abundant = sample[:, np.argsort(np.ravel(sample.sum(axis=0)))[-_ABUNDANT_GENES:]].toarray()
    is_smooth = np.median(abundant.var(axis=0) / np.maximum(abundant.mean(axis=0), 1e-30)) < _MIN_VARIANCE
    if not _are_scaled_counts(sample) and (is_smooth or any(map(_are_scaled_counts, undone))):
        raise ValueError(
            f"{matrix_name(layer)} holds logarithms or smoothed values, and not corrected counts, so every "
            f"fold change would be wrong. {_where_counts_are(adata, layer)} {_OR}"
        )


def _are_scaled_counts(cells: sparse.csr_matrix) -> bool:
    """Say whether most values above each cell's smallest are whole multiples of it."""
    smallest = np.minimum.reduceat(cells.data, cells.indptr[:-1])
    multiples = cells.data / np.repeat(smallest, np.diff(cells.indptr))
    multiples = multiples[multiples > 1 + _ROUNDING]
    return bool(len(multiples)) and np.median(np.abs(multiples - np.rint(multiples))) < 10 * _ROUNDING


def checked_values(adata: AnnData, layer: str | None) -> Matrix:
    """Return a matrix of continuous values, in which NaN marks a missing one."""
    matrix = count_matrix(adata, layer)
    for start, block in row_blocks(matrix):
        if np.isinf(block.data).any():
            entries = block.tocoo()
            cell, gene = (axis[np.isinf(entries.data).argmax()] for axis in (entries.row, entries.col))
            raise ValueError(
                f"Cell {adata.obs_names[start + cell]!r} has an infinite value of {adata.var_names[gene]!r}. "
                "Fix it, or make it NaN if it is missing."
            )
    return matrix


def looks_like_counts(matrix: Matrix, *, allow_fractional: bool = False) -> bool:
    """Say whether every value is a number from zero up, and a whole one unless fractions are allowed."""
    return _first_fault(matrix, allow_fractional) is None


def is_faulty(values: np.ndarray, continuous: bool, allow_fractional: bool) -> bool:
    """Say whether :func:`checked_values` or :func:`checked_counts` would refuse one of these."""
    return bool((np.isinf(values) if continuous else _not_counts(values, allow_fractional)).any())


def _not_counts(values: np.ndarray, allow_fractional: bool) -> np.ndarray:
    bad = ~np.isfinite(values) | (values < 0)
    return bad if bad.any() or allow_fractional else np.abs(values - np.rint(values)) > _ROUNDING


@shared
def _first_fault(matrix: Matrix, allow_fractional: bool) -> tuple[int, int, float] | None:
    """Locate an entry that is not a count, as ``(row, column, value)``."""
    if (copy := copy_of(matrix)) is not None and copy.has_counts(allow_fractional):
        return None
    by_column = sparse.issparse(matrix) and matrix.format == "csc"

    def fault(rows: np.ndarray, block: sparse.csr_matrix) -> tuple[int, int, float] | None:
        if not (bad := _not_counts(block.data, allow_fractional)).any():
            return None
        at = int(bad.argmax())
        major, minor = int(rows[np.searchsorted(block.indptr, at, "right") - 1]), int(block.indices[at])
        return (minor, major, float(block.data[at])) if by_column else (major, minor, float(block.data[at]))

    with closing(of_blocks(fault, matrix.T if by_column else matrix, "Checking the counts")) as faults:
        return next(filter(None, faults), None)


def _where_counts_are(adata: AnnData, tried: str | None) -> str:
    others = [name for name in adata.layers if name not in (tried, None)]
    names = [name for name in others if _first_fault(adata.layers[name], False) is None]
    if names:
        return f"These layers look like counts: {listing(names)}. Pass layer={names[0]!r}."
    if tried is not None and adata.X is not None and _first_fault(adata.X, False) is None:
        return "adata.X looks like counts: leave layer out."
    if adata.raw is not None and _first_fault(adata.raw.X, False) is None:
        return "adata.raw looks like counts: use adata.raw.to_adata()."
    return "No layer looks like counts: load the raw counts."
