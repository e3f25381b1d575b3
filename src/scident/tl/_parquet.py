"""Writing a table of tests a few targets at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import TypeVar

import numpy as np
import pandas as pd
import pyarrow
from pyarrow import parquet

Block = TypeVar("Block")


def written(
    blocks: Iterable[Block], path: Path | None, rows: Callable[[Block], pd.DataFrame]
) -> Iterator[Block]:
    """Yield the blocks, whose ``rows`` go to a Parquet file if one is named. The first sets the columns."""
    writer = None
    with ExitStack() as stack:
        for block in blocks:
            if path is not None:
                table = _in_arrow(rows(block))
                writer = writer or stack.enter_context(_writer(path, table.schema))
                if len(table):
                    writer.write_table(table.cast(writer.schema))
            yield block


def write_parquet(blocks: Iterable[pd.DataFrame], path: Path) -> None:
    """Write each block as a row group."""
    for _ in written(blocks, path, lambda block: block):
        pass


def _in_arrow(rows: pd.DataFrame) -> pyarrow.Table:
    # Only p-values need the range of double precision.
    single = [name for name in rows.select_dtypes(float) if "value" not in name]
    rows = rows.astype(dict.fromkeys(single, np.float32), copy=False)
    return pyarrow.Table.from_pandas(rows, preserve_index=False, nthreads=1)


def _writer(path: Path, fields: pyarrow.Schema) -> parquet.ParquetWriter:
    labels = [field.name for field in fields if pyarrow.types.is_dictionary(field.type)]
    text = pyarrow.dictionary(pyarrow.int32(), pyarrow.string())
    schema = pyarrow.schema([(x.name, text if x.name in labels else x.type) for x in fields])
    # Readers skip the row groups of other targets only if this column is plain text.
    schema = schema.set(0, pyarrow.field("perturbation", pyarrow.string()))
    options = {"use_dictionary": labels, "write_statistics": ["perturbation"], "compression": "none"}
    return parquet.ParquetWriter(path, schema, **options)
