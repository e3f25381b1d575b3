"""Passes over a whole matrix of counts. Each uses every core, and within one run none is made twice."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

import joblib
import numpy as np
from scipy import sparse

from scident._rows import Matrix, on_disk, row_blocks, row_slices, sliceable
from scident._workers import each

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_made: ContextVar[dict[tuple, tuple[weakref.ref, Any]] | None] = ContextVar("made", default=None)


def of_blocks(
    compute: Callable[[np.ndarray, sparse.csr_matrix], Result], matrix: Matrix, task: str
) -> Generator[Result]:
    """Yield ``compute(rows, those rows as CSR)`` for each block of the matrix.

    A run's copy is read in place of a file. It has its own order, and zeros for all features but the genes.
    """
    copy = copy_of(matrix) if on_disk(matrix) else None
    matrix = sliceable(matrix)
    order = np.arange(matrix.shape[0]) if copy is None else np.argsort(copy.rank)

    def computed(part: slice) -> Result:
        block = next(row_blocks(matrix, part))[1] if copy is None else copy.read_wide(order[part])
        return compute(order[part], block)

    yield from each(computed, [*row_slices(matrix.shape)], task, here=True)


@contextmanager
def unchanging() -> Iterator[None]:
    """Promise that no matrix is edited within the block, so that a :func:`shared` pass is made only once."""
    token = _made.set({})
    try:
        yield
    finally:
        _made.reset(token)


def is_in_run() -> bool:
    """Say whether this is within :func:`unchanging`."""
    return _made.get() is not None


def shared(
    function: Callable[Concatenate[Matrix, Arguments], Result],
) -> Callable[Concatenate[Matrix, Arguments], Result]:
    """Mark a pass whose result depends only on its arguments. All its callers get that one object."""

    @wraps(function)
    def call(matrix: Matrix, /, *arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        if (made := _made.get()) is None:
            return function(matrix, *arguments, **keywords)
        key = function, id(matrix), joblib.hash((arguments, keywords))
        if key not in made or made[key][0]() is not matrix:  # a matrix may get the id of one that is gone
            made[key] = weakref.ref(matrix), function(matrix, *arguments, **keywords)
        return made[key][1]

    return call


@shared
def copies(matrix: Matrix) -> weakref.WeakSet:
    """Return the set in which a run notes its copies of a matrix, while something else holds them."""
    return weakref.WeakSet()


def copy_of(matrix: Matrix) -> Any:
    """Return the run's copy of a matrix, which has all of its rows, or ``None``."""
    return max(copies(matrix), key=lambda copy: copy.shape[1], default=None)
