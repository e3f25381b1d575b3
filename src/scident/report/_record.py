"""How a run was made."""

from __future__ import annotations

import hashlib
import json
import os
import platform
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ._digest import digest
from ._manifest import checksum

_FORMAT_VERSION = 1
_PACKAGES = (
    "scident",
    "scvi-tools",
    "torch",
    "lightning",
    "numba",
    "anndata",
    "scanpy",
    "numpy",
    "scipy",
    "pandas",
    "scikit-learn",
)


@cache
def software() -> dict[str, str]:
    """Return the versions in use. The checksum of scident's code tells apart the commits of one version."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    code = hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:12]
    packages = {name: version(name) for name in _PACKAGES}
    return {"Python": platform.python_version(), **packages, "scident's code": code}


@dataclass(frozen=True, kw_only=True)
class Record:
    """How a run was made, so that it can be cited and repeated. A folder of results has it as ``run.json``.

    Attributes
    ----------
    options
        The design, and every other argument of :func:`scident.analyse` that bears on the results. A table or
        a frame is given by its type and a checksum.
    command, flags
        The command as it was typed, and the value of each of its flags, typed or not. Empty in Python.
    inputs
        The SHA-256 checksum of each file that the command read.
    model
        The sizes and the settings of the model, if one was trained.
    started
        When the analysis began, in UTC.
    versions
        Those of Python, scident and the packages that it computes with.
    stages
        What each stage read and made, by which a later run knows what it can reuse.
    """

    options: dict[str, Any] = field(default_factory=dict)
    command: str = ""
    flags: dict[str, Any] = field(default_factory=dict)
    inputs: dict[str, str] = field(default_factory=dict)
    model: dict[str, Any] = field(default_factory=dict)
    started: str = field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))
    versions: dict[str, str] = field(default_factory=lambda: dict(software()))
    stages: dict[str, dict[str, Any]] = field(default_factory=dict, repr=False, compare=False)

    def write(self, path: Path) -> None:
        """Write the record as JSON."""
        content = {"format_version": _FORMAT_VERSION, **asdict(self)}
        del content["stages"]
        path.write_text(json.dumps(content, indent=1), encoding="utf-8")


def checksums(files: Iterable[Path]) -> dict[str, str]:
    """Return each file's SHA-256. One in the working folder is named from there."""
    here = Path.cwd()
    paths = dict.fromkeys(Path(os.path.abspath(file.expanduser())) for file in files)
    return {str(x.relative_to(here) if x.is_relative_to(here) else x): checksum(x) for x in paths}


def recorded(value: Any) -> Any:
    """Return an argument as JSON can hold it.

    >>> recorded({"control": ("NT", np.int8(0)), "guides": Path("guides.csv")})
    {'control': ['NT', 0], 'guides': 'guides.csv'}
    """
    match value:
        case np.generic():
            return value.item()
        case None | int() | float() | str():
            return value
        case os.PathLike():
            return os.fspath(value)
        case list() | tuple():
            return [recorded(part) for part in value]
        case Mapping() | pd.Series():
            return {str(key): recorded(part) for key, part in value.items()}
    return f"{type(value).__name__} {digest(value)}"
