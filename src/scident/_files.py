"""Writing files safely."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import pandas as pd
import xlsxwriter

PARTIAL = ".partial-"


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Yield a scratch folder whose files move into ``folder`` only if the block finishes.

    Each file is renamed into place, so it is whole at every moment. Other files in ``folder`` stay.
    """
    created = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(prefix=PARTIAL, dir=folder) as scratch:
            yield Path(scratch)
            files = sorted(path for path in Path(scratch).rglob("*") if path.is_file())
            for file in files:
                with file.open("r+b") as stream:
                    os.fsync(stream.fileno())
            for file in files:
                target = folder / file.relative_to(scratch)
                target.parent.mkdir(parents=True, exist_ok=True)
                file.replace(target)
    finally:
        if created and not any(folder.iterdir()):
            folder.rmdir()


@contextmanager
def new_file(path: str | os.PathLike[str], overwrite: bool) -> Iterator[Path]:
    """Yield where to write a file that takes the place of ``path`` only if the block finishes."""
    file = Path(path).expanduser()
    if file.exists() and not overwrite:
        raise FileExistsError(f"{file} exists. Pass overwrite=True, or choose another name.")
    with staged(file.parent) as scratch:
        yield scratch / file.name


def write_csv(table: pd.DataFrame, path: Path) -> None:
    """Write a table's columns. Text that a spreadsheet would run as a formula gets an apostrophe first."""

    def as_text(value: object) -> object:
        runs = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{value}" if runs else value

    texts = table.select_dtypes(exclude=["number", "bool"])
    safe = table.assign(**{name: column.map(as_text) for name, column in texts.items()})
    safe.rename(columns=as_text).to_csv(path, index=False, encoding="utf-8-sig", float_format="%.6g")


def write_workbook(tables: Mapping[str, pd.DataFrame], path: Path) -> None:
    """Write tables as sheets in which text is typed as text, so that MARCH8 does not become a date."""
    with xlsxwriter.Workbook(path) as book:
        for name, table in tables.items():
            sheet = book.add_worksheet(name)
            sheet.freeze_panes(1, 0)
            sheet.set_column(0, table.shape[1], 16)
            for j, (header, column) in enumerate(table.items()):
                sheet.write_string(0, j, str(header))
                write = sheet.write if pd.api.types.is_numeric_dtype(column) else sheet.write_string
                for i, value in column.reset_index(drop=True).dropna().items():
                    write(i + 1, j, value)
