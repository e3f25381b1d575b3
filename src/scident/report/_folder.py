"""A folder of results, which one run holds at a time, and in which only scident's own files are replaced."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from scident._files import PARTIAL, WriteError, existing, naming_failures, staged
from scident._locks import try_lock

from ._manifest import MANIFEST, Manifest, checksum, own_files

Writer = Callable[[Path], object]

_LOCK = ".scident-lock"


@contextmanager
def claim(
    folder: str | os.PathLike[str],
    names: Collection[str],
    *,
    overwrite: bool,
    inputs: Collection[Path] = (),
    supplied: Mapping[str, Path] | None = None,
) -> Iterator[ResultsFolder]:
    """Hold a folder for the block, or say at once why results cannot go there.

    Parameters
    ----------
    folder, names
        The folder, and every file that a run may write in it.
    overwrite
        Whether earlier results may be replaced.
    inputs
        The files that the run reads.
    supplied
        Inputs that the run would only write again, by the output's name. One that is there already stays.
    """
    path = Path(folder).expanduser()
    if path.is_file():
        raise FileExistsError(f"{path} is a file. Name a folder for the results.")
    with ExitStack() as stack:
        with naming_failures(path):
            stack.enter_context(existing(path))
            is_alone = stack.enter_context(_locked(path))
            with staged(path):  # an old lock file opens even in a folder that cannot be written
                pass
        kept = [name for name, file in (supplied or {}).items() if _same_file(path / name, file)]
        claimed = ResultsFolder(path, names, kept)
        claimed.require_free(overwrite, inputs)
        for scratch in path.glob(f"{PARTIAL}{'[0-9a-f]' * 8}") if is_alone else ():  # a killed run left it
            shutil.rmtree(scratch, ignore_errors=True)
        yield claimed


@contextmanager
def _locked(folder: Path) -> Iterator[bool]:
    """Yield whether the folder could be locked. If not, files that another run writes are still spared."""
    try:
        lock = try_lock(folder / _LOCK)
    except TimeoutError:
        raise FileExistsError(
            f"Another run is writing to {folder}. Wait for it, or choose another folder."
        ) from None
    with ExitStack() as stack:
        if lock is not None:
            stack.callback(lock.release)
        try:
            yield lock is not None
        finally:
            with suppress(OSError):  # Windows refuses while it is open, and there filelock removes it
                (folder / _LOCK).unlink()


class ResultsFolder:
    """A folder that :func:`claim` holds. ``finished`` names the files that a finished run had left in it."""

    def __init__(self, path: Path, names: Collection[str], kept: Collection[str]):
        self.path = path
        self._names = [name for name in names if name not in kept]
        self._stamps = {name: _stamp(path / name) for name in self._names}
        self._earlier = own_files(path, names)
        interim = Manifest.read(path).interim
        self.finished = {name for name, found in self._earlier.items() if found != interim.get(name)}

    def require_free(self, overwrite: bool, inputs: Collection[Path]) -> None:
        """List every file that is in the way."""
        present = [name for name in self._names if self._stamps[name]]
        read = [name for name in present if any(_same_file(self.path / name, file) for file in inputs)]
        own = [name for name in present if name in self._earlier and name not in read]
        foreign = [name for name in present if name not in (*read, *own)]
        parents = {Path(name).parent for name in self._names}
        foreign += [
            str(name) for name in parents if _stamp(self.path / name) and not (self.path / name).is_dir()
        ]
        clashes = {
            "Inputs of this run, which are never replaced": read,
            "Files that scident did not write, or that changed since, which are never replaced": foreign,
            "Earlier results, which --overwrite (in Python, overwrite=True) replaces": []
            if overwrite
            else [name for name in own if name in self.finished],
        }
        if listed := [f"{kind}: {', '.join(names)}." for kind, names in clashes.items() if names]:
            fix = "Move those that are never replaced, or choose" if read or foreign else "Or choose"
            raise FileExistsError(
                f"{self.path} has files in the way. {' '.join(listed)} {fix} another folder."
            )

    def write(self, writers: Mapping[str, Writer]) -> None:
        """Write the files, and remove earlier results that have no successor. No failure stops the others."""
        written: dict[str, str] = {}
        failures: dict[str, Exception] = {}
        with staged(self.path) as scratch:
            for name in (name for name in writers if name in self._names):
                try:
                    written = self._stage(name, writers[name], scratch, written)
                except Exception as error:
                    failures[name] = error
                    (scratch / name).unlink(missing_ok=True)
            if written:  # first, so that a killed run leaves no file that the manifest lacks
                (scratch / MANIFEST).replace(self.path / MANIFEST)
        left = [name for name in self._names if name in self._earlier and name not in written]
        if failures:
            raise self._failure(failures, written, left) from next(iter(failures.values()))
        for name in filter(self._unchanged, left):
            (self.path / name).unlink(missing_ok=True)
            with suppress(OSError):  # its folder goes too, if that is now empty
                (self.path / name).parent.rmdir()

    def write_interim(self, name: str, writer: Writer) -> None:
        """Write one file ahead of the others. The earlier run's other files stay, and still open."""
        with staged(self.path) as scratch:
            writer(scratch / name)
            if not self._unchanged(name):
                raise FileExistsError(f"another program wrote to {self.path / name} during the run")
            interim = {name: checksum(scratch / name)}
            Manifest(Manifest.read(self.path).last, self._earlier, interim).write(self.path)
        self._earlier = self._earlier | interim
        self._stamps[name] = _stamp(self.path / name)

    def _stage(self, name: str, writer: Writer, scratch: Path, written: dict[str, str]) -> dict[str, str]:
        """Write one file and its line of the manifest, so that a full disk never lacks room for that."""
        with naming_failures(scratch / name):
            (scratch / name).parent.mkdir(parents=True, exist_ok=True)
            writer(scratch / name)
        if not self._unchanged(name):
            raise FileExistsError("another program wrote to it during the run")
        written = written | {name: checksum(scratch / name)}
        Manifest(written, self._earlier).write(scratch)
        return written

    def _unchanged(self, name: str) -> bool:
        return _stamp(self.path / name) in (self._stamps[name], None)

    def _failure(
        self, failures: dict[str, Exception], written: Collection[str], left: list[str]
    ) -> WriteError:
        by_reason: dict[str, list[str]] = {}
        for name, error in failures.items():
            by_reason.setdefault(_reason(error), []).append(str(self.path / name))
        lines = [f"{', '.join(files)} could not be written: {reason}." for reason, files in by_reason.items()]
        if written:
            lines.append("The other results were written. To try again, add --overwrite (overwrite=True).")
        if left := [name for name in left if self._unchanged(name)]:
            lines.append(f"These are still the earlier run's: {', '.join(left)}.")
        return WriteError(" ".join(lines))


def _reason(error: Exception) -> str:
    """Return a failure as one line. anndata says in a note which entry it could not write."""
    if number := getattr(error, "errno", None):
        return os.strerror(number)
    parts = [str(error) or type(error).__name__, *getattr(error, "__notes__", [])]
    return ". ".join(" ".join(part.split()).rstrip(".") for part in parts)


def _stamp(file: Path) -> tuple[int, int] | None:
    """Return what an edit changes, or ``None`` if there is neither a file nor a link."""
    return (file.lstat().st_mtime_ns, file.lstat().st_size) if os.path.lexists(file) else None


def _same_file(output: Path, other: Path) -> bool:
    other = other.expanduser()
    return output.exists() and other.exists() and output.samefile(other)
