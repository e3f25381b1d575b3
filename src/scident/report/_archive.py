"""Results as plain data in one zip file: JSON for their structure, and an Arrow file for each table."""

from __future__ import annotations

import json
import zipfile
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow

from scident import pp, tl
from scident._effects import Size
from scident._frame import Factors, Frame, Overfit
from scident._screen import Plan

from ._record import Record

_FORMAT_VERSION = 1
_CONTENTS = "contents.json"
# Reading makes objects of these classes only, so a file from anyone runs no code.
_CLASSES: dict[str, Any] = {
    kind.__name__: kind
    for kind in (*vars(tl).values(), pp.GuideAssignment, Factors, Frame, Overfit, Plan, Record, Size)
    if isinstance(kind, type) and is_dataclass(kind)
}


def write_archive(values: Mapping[str, Any], path: Path) -> None:
    """Write tables, plain values, and scident's results that are made of those."""
    with zipfile.ZipFile(path, "w") as archive:
        contents = {name: _packed(value, archive) for name, value in values.items()}
        archive.writestr(_CONTENTS, json.dumps({"format_version": _FORMAT_VERSION, "values": contents}))


def read_archive(path: Path) -> dict[str, Any]:
    """Return what :func:`write_archive` was given."""
    with path.open("rb") as stream:
        try:
            archive = zipfile.ZipFile(stream)
            contents = json.loads(archive.read(_CONTENTS))
            if contents["format_version"] <= _FORMAT_VERSION:
                return {name: _unpacked(value, archive) for name, value in contents["values"].items()}
        except Exception as error:  # zipfile and pyarrow have many kinds for damaged bytes
            raise ValueError(f"{path} is damaged, or was not written by scident. Copy it again.") from error
    raise ValueError(f"{path} has format {contents['format_version']}, which needs a newer scident.")


def _packed(value: Any, archive: zipfile.ZipFile) -> Any:
    """Return a value as JSON. What JSON has no type for is an object, whose ``kind`` says what it holds."""
    match value:
        case np.generic():
            return value.item()
        case None | int() | float() | str():
            return value
        case list():
            return [_packed(part, archive) for part in value]
        case tuple():
            return {"kind": "tuple", "items": _packed(list(value), archive)}
        case Mapping():
            return {"kind": "mapping", "items": _packed([list(item) for item in value.items()], archive)}
        case pd.Series():
            return {"kind": "series", "name": value.name, "table": _packed(value.to_frame("value"), archive)}
        case pd.DataFrame():
            return {"kind": "table", "member": _write_table(value, archive)}
    if _CLASSES.get(type(value).__name__) is not type(value):
        raise TypeError(f"the results hold a {type(value).__name__}, which is neither a table nor plain data")
    parts = {field.name: _packed(getattr(value, field.name), archive) for field in fields(value)}
    return {"kind": type(value).__name__, "fields": parts}


def _unpacked(value: Any, archive: zipfile.ZipFile) -> Any:
    match value:
        case list():
            return [_unpacked(part, archive) for part in value]
        case {"kind": "tuple", "items": items}:
            return tuple(_unpacked(items, archive))
        case {"kind": "mapping", "items": items}:
            return dict(_unpacked(items, archive))
        case {"kind": "series", "name": name, "table": table}:
            return _unpacked(table, archive)["value"].rename(name)
        case {"kind": "table", "member": member}:
            return pyarrow.ipc.open_file(archive.read(member)).read_pandas()
        case {"kind": kind, "fields": parts}:
            return _CLASSES[kind](**{name: _unpacked(part, archive) for name, part in parts.items()})
    return value


def _write_table(table: pd.DataFrame, archive: zipfile.ZipFile) -> str:
    member = f"{len(archive.filelist)}.arrow"
    columns = pyarrow.Table.from_pandas(table)
    options = pyarrow.ipc.IpcWriteOptions(compression="zstd")
    with (
        archive.open(member, "w", force_zip64=True) as stream,
        pyarrow.ipc.new_file(stream, columns.schema, options=options) as writer,
    ):
        writer.write_table(columns)
    return member
