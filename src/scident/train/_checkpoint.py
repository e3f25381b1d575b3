"""The state of a run on disk, from which a killed one goes on."""

from __future__ import annotations

import hashlib
import logging
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from scident._arguments import listing
from scident._files import new_file, staged
from scident._screen import CellTable

from ._archive import DamagedError, UnreadableError, pack, unpack
from ._batches import batch_columns

logger = logging.getLogger(__name__)

_FORMAT_KEY = "scident_checkpoint_version"
_FORMAT_VERSION = 2
# Any other file that cannot be read may have been named by mistake.
_SUFFIXES = (".pt", ".ckpt")


def describe_run(
    options: dict[str, Any], seed: int, cells: CellTable, training: np.ndarray
) -> dict[str, Any]:
    """Return what tells one run from another: its seed, and hashes of its options and its cells."""
    columns = cells.fingerprints(training), *(x.numpy() for x in batch_columns(cells, training))
    parts = {name: str(value).encode() for name, value in options.items()}
    parts["the training cells"] = b"".join(x.tobytes() for x in columns)
    return {name: hashlib.sha256(part).hexdigest() for name, part in parts.items()} | {"seed": int(seed)}


class Checkpoint:
    """One file of tensors and plain data, which is replaced whole or not at all.

    Parameters
    ----------
    path, interval
        The file, and the least seconds between two writes.

    Attributes
    ----------
    saved
        What the file held at the start, or ``None`` if there was none.
    version
        The format, which a run keeps to its end: it says how the run measures size factors.
    aligns_groups
        Whether the run aligns each donor and each strong target. It keeps that to its end too.
    """

    def __init__(self, path: str | os.PathLike[str], interval: float):
        self.path = Path(path).expanduser()
        self._interval = interval
        self._last = time.monotonic()
        self.saved = self._read() if self.path.exists() else None
        self.version = self.saved[_FORMAT_KEY] if self.saved else _FORMAT_VERSION
        self.aligns_groups = self.saved is None or "aligns_groups" in self.saved
        self._header: dict[str, Any] = {}

    def _read(self) -> dict[str, Any] | None:
        problem = f"{self.path} is not a checkpoint of scident"
        fix = "Name a new file for the checkpoint."
        if self.path.is_dir():
            raise ValueError(f"{problem}: it is a folder. {fix}")
        try:
            content = unpack(self.path.read_bytes())
        except UnreadableError as error:
            if isinstance(error, DamagedError) and self.path.suffix in _SUFFIXES:
                self._set_aside(error)
                return None
            raise ValueError(f"{problem} that can be resumed: {error}. {fix}") from error
        if not isinstance(content, dict) or _FORMAT_KEY not in content:
            raise ValueError(f"{problem}. {fix}")
        if content[_FORMAT_KEY] > _FORMAT_VERSION:
            raise ValueError(f"{self.path} has format {content[_FORMAT_KEY]}, which needs a newer scident.")
        return content

    def _set_aside(self, error: DamagedError) -> None:
        spare = self.path.with_name(f"{self.path.name}.damaged-{time.strftime('%Y%m%d-%H%M%S')}")
        with suppress(FileNotFoundError):  # another process of this run was first
            self.path.rename(spare)
        logger.warning(
            "%s cannot be resumed: %s. It is now %s, and training starts afresh.",
            self.path,
            error,
            spare.name,
        )

    def claim(self, run: dict[str, Any], done: int) -> int:
        """Refuse the file of another run, or a folder that cannot be written.

        ``done`` is the steps that the model has had. Returns those that it had before this run.
        """
        before = self.saved["steps_before"] if self.saved else done
        if done < before:
            raise ValueError(f"{self.path} trains on from a model of {before} steps. Load that model first.")
        if self.saved and done >= before + self.saved["state"]["schedule"]["end"]:
            raise ValueError(f"The model has finished the run in {self.path}. Name a new file to train on.")
        if self.saved and (changed := [key for key in run if run[key] != self.saved["run"].get(key)]):
            raise ValueError(
                f"{self.path} is the checkpoint of a run that differs in {listing(changed)}. Repeat that run "
                "to finish it, or delete the file to start afresh."
            )
        self._header = {_FORMAT_KEY: self.version, "run": run, "steps_before": before}
        self._header |= {"aligns_groups": True} if self.aligns_groups else {}
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with staged(self.path.parent):
            return before

    @property
    def due(self) -> bool:
        """Whether it is time to write."""
        return time.monotonic() - self._last >= self._interval

    def write(self, state: dict[str, Any]) -> None:
        """Replace the file. A full disk is no reason to stop the training."""
        content = pack(self._header | {"state": state})
        try:
            with new_file(self.path, overwrite=True) as file:
                file.write_bytes(content)
        except OSError as error:
            logger.warning("Training goes on, but %s could not be updated: %s", self.path, error)
        self._last = time.monotonic()
