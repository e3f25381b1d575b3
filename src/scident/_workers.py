"""Sharing out work: among this machine's cores or, while a Dask client is open, among its workers."""

from __future__ import annotations

import os
import pickle
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar, copy_context
from functools import cache, lru_cache, partial, wraps
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import joblib
import numba
from threadpoolctl import ThreadpoolController
from tqdm import tqdm

from scident._scratch import Folder, advising

Arguments = ParamSpec("Arguments")
Item = TypeVar("Item")
Result = TypeVar("Result")

# A bar appears after so many seconds, if there are so many parts.
_BAR_DELAY = 2
_BAR_PARTS = 32
_BAR = "{desc}: {percentage:3.0f}%|{bar:20}| {remaining} left"
# A cluster takes milliseconds to start a task, so each holds up to this many parts.
_PARTS_PER_TASK = 4
_TASKS_PER_THREAD = 3
_CONNECTION_SECONDS = 10
# A cluster's workers are counted this often, and it may be without any for so long.
_POLL_SECONDS = 3
_PATIENCE_SECONDS = 600

_in_task = ContextVar("in_task", default=False)
_shown = ContextVar("shown", default=True)
_loading = threading.Lock()


def n_threads() -> int:
    """Return the number of cores that this process may use, or ``NUMBA_NUM_THREADS``."""
    given = numba.config.NUMBA_NUM_THREADS
    return given if "NUMBA_NUM_THREADS" in os.environ else min(given, n_cores())


@cache
def n_cores() -> int:
    """Return the number of cores that this process may keep busy, which a container's quota limits too."""
    return joblib.cpu_count()


def cluster() -> Any:
    """Return the open Dask client, or ``None``."""
    if (distributed := sys.modules.get("distributed")) is None or _in_task.get():
        return None
    try:
        return distributed.default_client()
    except ValueError:
        return None


def say(text: object) -> None:
    """Tell the user how far a run is, unless it has ``progress=False``."""
    if _shown.get():
        print(text, file=sys.stderr, flush=True)


def with_progress_option(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Draw no progress bars within a call that has ``progress=False``."""

    @wraps(function)
    def call(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        token = _shown.set(bool(keywords.get("progress", True)))
        try:
            with _within_quota():
                return function(*arguments, **keywords)
        finally:
            _shown.reset(token)

    return call


@contextmanager
def connected(address: str | None) -> Iterator[None]:
    """Send the work of a block to the workers of this Dask scheduler, if one is named."""
    if address is None:
        yield
        return
    try:
        from distributed import Client
    except ImportError:
        raise ValueError("--scheduler needs Dask. Install it with: pip install 'scident[dask]'") from None
    try:
        client = Client(address, timeout=_CONNECTION_SECONDS)
    except (OSError, ValueError) as error:
        raise OSError(f"No Dask scheduler answers at {address!r}. Give one as tcp://HOST:PORT.") from error
    with client:
        if not client.nthreads():
            print(f"Waiting for a worker to join {address}", file=sys.stderr)
            # A cluster that scales from zero starts a worker only for a task.
            client.submit(abs, 0, pure=False).result()
        yield


def runs(n_items: int, length: int) -> list[slice]:
    """Cut so many items into runs.

    >>> runs(5, 3)
    [slice(0, 3, None), slice(3, 5, None)]
    """
    length = max(length, 1)
    return [slice(start, min(start + length, n_items)) for start in range(0, n_items, length)]


def each(
    function: Callable[[Item], Result], items: Sequence[Item], task: str, *, here: bool = False
) -> Iterator[Result]:
    """Yield ``function(item)`` in the order of the items, so that no sum depends on the number of workers.

    The function may run twice if a worker dies, and in another process, so it must change nothing that it
    did not make. With ``here`` it stays in this process. ``task`` is the label of the progress bar.
    """
    if _in_task.get():
        yield from map(function, items)
        return
    if len(items) > 1 and not here and (client := cluster()) is not None:
        results = _on_cluster(client, function, items)
    elif len(items) > 1 and n_threads() > 1:
        results = _in_threads(function, items)
    else:
        results = map(partial(_as_task, function), items)
    if len(items) >= _BAR_PARTS and _shown.get():
        results = iter(
            tqdm(results, task, len(items), leave=False, delay=_BAR_DELAY, mininterval=1, bar_format=_BAR)
        )
    yield from results


def _as_task(function: Callable[[Item], Result], item: Item) -> Result:
    token = _in_task.set(True)
    try:
        return function(item)
    finally:
        _in_task.reset(token)


def _in_order(futures: Iterable[Any], ahead: int, result: Callable[[Any], Any]) -> Iterator[Any]:
    """Yield results, with a bounded number of tasks begun and not yet collected."""
    waiting: deque[Any] = deque()
    for future in futures:
        waiting.append(future)
        if len(waiting) > ahead:
            yield result(waiting.popleft())
    while waiting:
        yield result(waiting.popleft())


@cache
def _libraries() -> ThreadpoolController:
    return ThreadpoolController()


def _within_quota() -> AbstractContextManager:
    """BLAS starts a thread for each core of the machine, however few of them a container may use."""
    blas = _libraries().select(user_api="blas")
    is_over = any(library["num_threads"] > n_cores() for library in blas.info())
    return blas.limit(limits=n_cores()) if is_over else nullcontext()


def _in_threads(function: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    with _libraries().limit(limits=1, user_api="blas"), ThreadPoolExecutor(n_threads()) as pool:
        futures = (pool.submit(copy_context().run, _as_task, function, item) for item in items)
        yield from _in_order(futures, n_threads() + 1, Future.result)


def _on_cluster(client: Any, function: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    """The function, with all that it refers to, goes through a file. So no worker holds the only copy."""
    import cloudpickle
    import dask

    folder = Folder()
    path = folder.path / "function"
    with advising(), path.open("wb") as file:
        cloudpickle.dump(function, file)
    ahead = _TASKS_PER_THREAD * max(sum(client.nthreads().values()), 1)
    parts = runs(len(items), min(_PARTS_PER_TASK, len(items) // ahead))
    tasks = (dask.delayed(_from_file, name=None)(path, list(items[part])) for part in parts)
    for results in _in_order(map(client.compute, tasks), ahead, partial(_awaited, client)):
        yield from results


def _awaited(client: Any, future: Any) -> Any:
    """Return a task's result. Dask would wait in silence for ever if its last worker died."""
    deserted = None
    while not future.done():
        with suppress(TimeoutError):
            future.exception(timeout=_POLL_SECONDS)
        if future.done() or client.nthreads():
            deserted = None
        elif deserted is None:
            deserted = time.monotonic()
            wait = f"Waiting up to {_PATIENCE_SECONDS / 60:.0f} minutes for one to join."
            print(f"The Dask cluster has no workers left. {wait}", file=sys.stderr, flush=True)
        elif time.monotonic() - deserted > _PATIENCE_SECONDS:
            raise OSError("The Dask cluster has no workers left. Start some, or run without the cluster.")
    return future.result()


def _from_file(path: Path, items: list[Any]) -> list[Any]:
    with _loading:  # or each of a worker's threads would load a copy
        function = _loaded(path)
    return [_as_task(function, item) for item in items]


@lru_cache(maxsize=1)
def _loaded(path: Path) -> Callable[[Any], Any]:
    if not path.exists():
        raise FileNotFoundError(
            f"A Dask worker cannot see {path.parent}. Set the environment variable TMPDIR, where scident is "
            "started, to a folder that every worker sees under the same name."
        )
    return pickle.loads(path.read_bytes())
