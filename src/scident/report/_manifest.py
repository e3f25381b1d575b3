"""Which files of a folder scident wrote, and nobody has edited since."""

from __future__ import annotations

import hashlib
import json
import re
import zipfile
from collections.abc import Iterable, Mapping
from datetime import datetime
from pathlib import Path

from scident._files import new_file

MANIFEST = "scident-manifest.json"
_FORMAT_VERSION = 1
# How long the first release may take from its cells to its summary, and over its workbook.
_SUMMARY_SECONDS = 5
_WORKBOOK_SECONDS = 300


def checksum(file: Path) -> str:
    """Return a file's SHA-256."""
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def write_manifest(folder: Path, written: Mapping[str, str], earlier: Mapping[str, str]) -> None:
    """Record the checksums of a run's files, and of the earlier ones, which a failure may leave in place."""
    content = {"format_version": _FORMAT_VERSION, "sha256": written, "earlier_sha256": earlier}
    with new_file(folder / MANIFEST, overwrite=True) as file:
        file.write_text(json.dumps(content, indent=1), encoding="utf-8")


def own_files(folder: Path, names: Iterable[str]) -> dict[str, str]:
    """Return the checksums of those files that are as scident left them."""
    names = [name for name in names if (folder / name).is_file() and not (folder / name).is_symlink()]
    manifest = folder / MANIFEST
    if not manifest.exists():
        return {name: checksum(folder / name) for name in _of_first_release(folder, names)}
    try:
        content = json.loads(manifest.read_bytes())
        recorded = {*content["sha256"].items(), *content["earlier_sha256"].items()}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(
            f"{manifest} is damaged, so scident cannot tell its own files from yours. Choose another folder."
        ) from error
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
