"""Running numba's loops on torch's own threads.

Those threads spin between torch's operations, so a second pool, numba's or Python's, would have to fight them
for the cores. OpenMP's ``GOMP_parallel`` calls a function once on each. Where torch lacks it, as on Windows,
the calling thread does all the work.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from itertools import count
from typing import TypeVar

import torch

Result = TypeVar("Result")

_Worker = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_start_team = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)


def side_by_side(tasks: Sequence[Callable[[], Result]]) -> list[Result]:
    """Return the tasks' results, in order. They overlap as far as they release Python's lock."""
    n_threads = torch.get_num_threads()
    if _start_team is None or min(n_threads, len(tasks)) < 2:
        return [task() for task in tasks]
    places = count()
    results: dict[int, Result] = {}
    errors: list[BaseException] = []

    def work(_: int) -> None:
        try:
            while (place := next(places)) < len(tasks):
                results[place] = tasks[place]()
        except BaseException as error:  # it cannot pass through C
            errors.append(error)

    # A smaller team would make OpenMP end its other threads, and start them again for torch.
    _start_team(_Worker(work), None, n_threads, 0)
    if errors:
        raise errors[0]
    return [results[place] for place in range(len(tasks))]
