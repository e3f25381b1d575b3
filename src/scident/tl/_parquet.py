"""Writing a table of tests a few targets at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow
from pyarrow import parquet


@contextmanager
def row_groups(path: Path) -> Iterator[Callable[[pd.DataFrame], None]]:
    """Yield a function that adds rows to a Parquet file. Its first call sets the columns."""
    writer = None

    def add(rows: pd.DataFrame) -> None:
        nonlocal writer
        # Only p-values need the range of double precision.
        single = [name for name in rows.select_dtypes(float) if "value" not in name]
        rows = rows.astype(dict.fromkeys(single, np.float32), copy=False)
        table = pyarrow.Table.from_pandas(rows, preserve_index=False, nthreads=1)
        writer = writer or stack.enter_context(_writer(path, table.schema))
        if len(rows):
            writer.write_table(table.cast(writer.schema))

    with ExitStack() as stack:
        yield add


def _writer(path: Path, fields: pyarrow.Schema) -> parquet.ParquetWriter:
    labels = [field.name for field in fields if pyarrow.types.is_dictionary(field.type)]
    text = pyarrow.dictionary(pyarrow.int32(), pyarrow.string())
    schema = pyarrow.schema([(x.name, text if x.name in labels else x.type) for x in fields])
    # Readers skip the row groups of other targets only if this column is plain text.
    schema = schema.set(0, pyarrow.field("perturbation", pyarrow.string()))
    options = {"use_dictionary": labels, "write_statistics": ["perturbation"], "compression": "none"}
    return parquet.ParquetWriter(path, schema, **options)
