"""Which files of a folder scident wrote, and nobody has edited since."""

from __future__ import annotations

import hashlib
import json
import re
import zipfile
from collections.abc import Iterable, Mapping
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from scident._files import new_file

MANIFEST = "scident-manifest.json"
_FORMAT_VERSION = 1
# How long the first release may take from its cells to its summary, and over its workbook.
_SUMMARY_SECONDS = 5
_WORKBOOK_SECONDS = 300


def checksum(file: Path) -> str:
    """Return a file's SHA-256. That of a zarr store is of the list of its files' names and checksums."""
    if file.is_dir():
        parts = sorted((x.relative_to(file).as_posix(), checksum(x)) for x in file.rglob("*") if x.is_file())
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


class Manifest(NamedTuple):
    """The checksums of files, by name.

    They are those of the ``last`` run, of ``earlier`` ones, which a failure may leave in place, and of the
    ``interim`` page of a run that has not finished.
    """

    last: Mapping[str, str] = {}
    earlier: Mapping[str, str] = {}
    interim: Mapping[str, str] = {}

    @classmethod
    def read(cls, folder: Path) -> Manifest:
        """Read a folder's manifest. One that has none lists no file."""
        file = folder / MANIFEST
        if not file.exists():
            return cls()
        try:
            content = json.loads(file.read_bytes())
            parts = content["sha256"], content["earlier_sha256"], content.get("interim_sha256", {})
            return cls(*(dict(part.items()) for part in parts))
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ValueError(
                f"{file} is damaged, so scident cannot tell its own files from yours. Choose another folder."
            ) from error

    def write(self, folder: Path) -> None:
        """Replace the folder's manifest."""
        content = {"format_version": _FORMAT_VERSION, "sha256": self.last, "earlier_sha256": self.earlier}
        content |= {"interim_sha256": self.interim} if self.interim else {}
        with new_file(folder / MANIFEST, overwrite=True) as file:
            file.write_text(json.dumps(content, indent=1), encoding="utf-8")


def own_files(folder: Path, names: Iterable[str]) -> dict[str, str]:
    """Return the checksums of those files that are as scident left them."""
    names = [name for name in names if (folder / name).is_file() and not (folder / name).is_symlink()]
    if not (folder / MANIFEST).exists():
        return {name: checksum(folder / name) for name in _of_first_release(folder, names)}
    recorded = {item for part in Manifest.read(folder) for item in part.items()}
    return {name: found for name in names if (name, found := checksum(folder / name)) in recorded}


def _of_first_release(folder: Path, names: list[str]) -> list[str]:
    """The first release kept no manifest. It wrote its page first and its summary last.

    A file dated between the two is therefore that run's, and an edit would have dated it later. The dates
    count only if the summary follows the cells at once, and the workbook's is the one recorded inside it.
    """
    dates = {name: (folder / name).stat().st_mtime for name in names}
    if not dates.keys() >= {"report.html", "summary.txt", "tables.xlsx", "annotated.h5ad"}:
        return []
    try:
        with zipfile.ZipFile(folder / "tables.xlsx") as book:
            created = re.findall(r"<dcterms:created[^>]*>([^<]+)", book.read("docProps/core.xml").decode())
        recorded = datetime.fromisoformat(created[0]).timestamp()
    except (zipfile.BadZipFile, LookupError, ValueError):
        return []
    sound = (
        b"<title>scident: " in (folder / "report.html").read_bytes()
        and re.search(rb"\naccuracy +salient [^\n]*\n\Z", (folder / "summary.txt").read_bytes())
        and dates["summary.txt"] - dates["annotated.h5ad"] < _SUMMARY_SECONDS
        and abs(dates["tables.xlsx"] - recorded) < _WORKBOOK_SECONDS
    )
    return [name for name in names if sound and dates["report.html"] <= dates[name] <= dates["summary.txt"]]
