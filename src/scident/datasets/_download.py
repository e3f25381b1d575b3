"""Downloads with pinned hashes."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

import pooch


class Remote(NamedTuple):
    """A file's address, and its hash as ``algorithm:digest``."""

    url: str
    checksum: str


def fetch(remote: Remote, data_dir: str | os.PathLike[str] | None) -> Path:
    """Return the file from the data folder, downloading it only if it is not there."""
    folder = Path(data_dir or os.environ.get("SCIDENT_DATA_DIR") or pooch.os_cache("scident")).expanduser()
    path = folder / remote.url.rsplit("/", 1)[1]
    if path.exists():
        # pooch would overwrite a file with another hash, and the user may have put it there.
        algorithm, digest = remote.checksum.split(":")
        if (found := pooch.file_hash(str(path), algorithm)) != digest:
            raise ValueError(
                f"{path} has {algorithm} {found}, not {digest}. Move it away to download it again."
            )
        return path
    try:
        return Path(pooch.retrieve(remote.url, remote.checksum, path.name, folder, progressbar=True))
    except OSError as error:
        raise OSError(f"Could not download {remote.url} ({error}). Save it as {path} by hand.") from error
