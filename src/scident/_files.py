"""Writing files safely."""

from __future__ import annotations

import io
import os
import re
import secrets
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import pandas as pd
import xlsxwriter

PARTIAL = ".scident-partial-"
# A sheet of a workbook has room for so many rows below its header.
_SHEET_ROWS = 2**20 - 1

_FORMULA_SIGNS = ("=", "+", "-", "@")
# A signed number or name, such as -1 or -Dox/+IFN. It has no bracket, bar or ! with which to call anything.
_SIGNED_LABEL = re.compile(r"[+-](\d*\.?\d+|(?=.*[^\W\d])[\w .%/+-]+)")


class WriteError(OSError):
    """The system refused a write. The message is one line, which names the file."""


@contextmanager
def existing(folder: Path) -> Iterator[None]:
    """Make a folder for the block. A new one that stays empty is removed again."""
    created = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        yield
    finally:
        if created:
            with suppress(OSError):
                folder.rmdir()


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Yield a scratch folder whose files move into ``folder`` only if the block finishes.

    Each file is renamed into place, so it is whole at every moment. Other files in ``folder`` stay.
    """
    # Not tempfile's, which only its owner may read: on Windows, files keep that when they are moved.
    scratch = folder / f"{PARTIAL}{secrets.token_hex(4)}"
    with naming_failures(folder), existing(folder):
        scratch.mkdir()
        try:
            with naming_failures(scratch):
                yield scratch
            files = _files_in(scratch)
            for file in files:
                with naming_failures(file), file.open("r+b") as stream:
                    os.fsync(stream.fileno())
            for file in files:
                target = folder / file.relative_to(scratch)
                with naming_failures(target):
                    target.parent.mkdir(parents=True, exist_ok=True)
                    file.replace(target)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def naming_failures(path: Path) -> Iterator[None]:
    """Turn the system's refusal to write ``path``, or a file in a scratch folder, into a WriteError."""
    try:
        yield
    except WriteError:
        raise
    except (OSError, RuntimeError) as error:
        number = _error_number(error)
        if number is None:
            raise
        begun = _files_in(path) if path.name.startswith(PARTIAL) else []
        file = max(begun, key=lambda file: file.stat().st_mtime_ns, default=path)
        shown = Path(*(part for part in file.parts if not part.startswith(PARTIAL)))
        failure = WriteError(f"{shown} could not be written: {os.strerror(number)}.")
        failure.errno = number
        raise failure from error


def _files_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())


def _error_number(error: BaseException | None) -> int | None:
    """Return the system's reason, which a library may have wrapped in errors of its own."""
    if error is None:
        return None
    if quoted := re.search(r"errno = ([1-9]\d*)", str(error)):  # HDF5's, when a file is closed
        return int(quoted[1])
    return getattr(error, "errno", None) or _error_number(error.__context__)


@contextmanager
def new_file(path: str | os.PathLike[str], overwrite: bool) -> Iterator[Path]:
    """Yield where to write a file that takes the place of ``path`` only if the block finishes."""
    file = Path(path).expanduser()
    if file.exists() and not overwrite:
        raise FileExistsError(f"{file} exists. Pass overwrite=True, or choose another name.")
    with staged(file.parent) as scratch:
        (scratch / file.name).touch()  # so that a failure names it, however early
        yield scratch / file.name


def write_csv(table: pd.DataFrame, path: Path) -> None:
    """Write a table's columns. A formula gets an apostrophe first, and a label such as ``-Dox`` none."""

    def as_text(value: object) -> object:
        if pd.api.types.is_bool(value):
            return str(value).upper()  # R takes True for text
        if not isinstance(value, str) or _SIGNED_LABEL.fullmatch(value):
            return value
        return f"'{value}" if value.lstrip().startswith(_FORMULA_SIGNS) else value

    texts = table.select_dtypes(exclude="number")
    safe = table.assign(**{name: column.map(as_text) for name, column in texts.items()})
    safe.rename(columns=as_text).to_csv(path, index=False, encoding="utf-8", float_format="%.6g")


def write_workbook(tables: Mapping[str, pd.DataFrame], path: Path) -> None:
    """Write tables as sheets in which text is typed as text, so that MARCH8 does not become a date.

    A table that is too long for one sheet goes on in further ones, such as ``proteins (2)``.
    """
    pages = {
        f"{name[:26]} ({k + 1})" if k else name: table.iloc[start : start + _SHEET_ROWS]
        for name, table in tables.items()
        for k, start in enumerate(range(0, max(len(table), 1), _SHEET_ROWS))
    }
    content = io.BytesIO()
    with xlsxwriter.Workbook(content, {"in_memory": True, "nan_inf_to_errors": True}) as book:
        for name, table in pages.items():
            sheet = book.add_worksheet(name)
            sheet.freeze_panes(1, 0)
            sheet.set_column(0, table.shape[1], 16)
            for j, (header, column) in enumerate(table.items()):
                sheet.write_string(0, j, str(header))
                is_number = pd.api.types.is_numeric_dtype(column)
                write = sheet.write if is_number else sheet.write_string
                for i, value in column.reset_index(drop=True).dropna().items():
                    write(i + 1, j, value if is_number else str(value))
    path.write_bytes(content.getvalue())
