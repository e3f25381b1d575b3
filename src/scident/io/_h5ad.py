"""Screens whose counts stay on disk."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import h5py
import zarr
from anndata import AnnData
from anndata.experimental import read_dispatched, write_dispatched
from anndata.io import sparse_dataset, write_elem

from scident._files import new_file
from scident._rows import on_disk, row_slices

_MATRICES = re.compile(r"/?(X|raw/X|layers/[^/]+)")


def read_backed(path: str | os.PathLike[str], *, load_up_to: int = 0) -> AnnData:
    """Open an h5ad file or a zarr store, and leave ``X``, the layers and ``raw.X`` on disk.

    scident reads such cells block by block. anndata's own ``backed="r"`` works too, but loads the layers.

    Parameters
    ----------
    path
        The file or the store. It is only read.
    load_up_to
        Load a matrix after all if it stores no more entries than this.
    """
    source = Path(path).expanduser()
    store = zarr.open_group(source, mode="r") if source.is_dir() else h5py.File(source)
    if "obs" not in store or "var" not in store:
        raise ValueError(f"{path} holds no AnnData. Pass an h5ad file or a zarr store that anndata wrote.")

    def read(load: Callable[[Any], Any], name: str, element: Any, *, iospec: Any) -> Any:
        if _MATRICES.fullmatch(name):
            if hasattr(element, "shape") and element.size > load_up_to:
                return element
            if iospec.encoding_type.endswith("_matrix") and element["data"].size > load_up_to:
                return sparse_dataset(element)
        return load(element)

    content = read_dispatched(store, read)
    # anndata 0.7 did not mark the root of a file, which then reads as a plain mapping.
    return content if isinstance(content, AnnData) else AnnData(**content)


def write_h5ad(adata: AnnData, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
    """Write cells to a new file, and copy the matrices that are on disk block by block.

    If that fails, whatever was there stays whole.
    """

    def write(
        save: Callable[..., None], group: Any, key: str, value: Any, *, iospec: Any, dataset_kwargs: Mapping
    ) -> None:
        if not _MATRICES.fullmatch(f"{group.name}/{key}".lstrip("/")) or value is None or not on_disk(value):
            save(group, key, value, dataset_kwargs=dataset_kwargs)
        elif iospec.encoding_type == "array":
            array = group.create_dataset(key, value.shape, value.dtype)
            array.attrs.update({"encoding-type": "array", "encoding-version": iospec.encoding_version})
            for rows in row_slices(value.shape):
                array[rows] = value[rows]
        else:
            by_row = value.format == "csr"
            parts = row_slices(value.shape if by_row else value.shape[::-1])
            blocks = (value[part] if by_row else value[:, part] for part in parts)
            write_elem(group, key, next(blocks), dataset_kwargs={"indptr_dtype": "int64"})
            for block in blocks:
                sparse_dataset(group[key]).append(block)

    adata.strings_to_categoricals()
    with new_file(path, overwrite) as scratch, h5py.File(scratch, "w") as file:
        write_dispatched(file, "/", adata, write)
