"""Writing files so that a failure loses nothing."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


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
