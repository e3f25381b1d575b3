"""Writing files safely."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pandas as pd


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Yield a scratch folder whose files move into ``folder`` only if the block finishes.

    Each file is renamed into place, so it is whole at every moment. Other files in ``folder`` stay.
    """
    created = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as scratch:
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


def write_csv(table: pd.DataFrame, path: Path) -> None:
    """Write a table's columns. Text that a spreadsheet would run as a formula gets an apostrophe first."""

    def as_text(value: object) -> object:
        return (
            f"'{value}"
            if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
            else value
        )

    table.map(as_text).rename(columns=as_text).to_csv(path, index=False, encoding="utf-8-sig")
