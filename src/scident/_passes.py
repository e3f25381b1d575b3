"""Passes over a whole matrix of counts. Each uses every core, and within one run none is made twice."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

import joblib
from scipy import sparse

from scident._rows import Matrix, row_blocks, row_slices, sliceable
from scident._workers import each

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_made: ContextVar[dict[tuple, tuple[weakref.ref, Any]] | None] = ContextVar("made", default=None)


def of_blocks(
    compute: Callable[[int, sparse.csr_matrix], Result], matrix: Matrix, task: str
) -> Generator[Result]:
    """Yield ``compute(first row, rows as CSR)`` for each block of the matrix, in order."""
    matrix = sliceable(matrix)
    parts = [*row_slices(matrix.shape)]
    yield from each(lambda rows: compute(*next(row_blocks(matrix, rows))), parts, task, here=True)


@contextmanager
def unchanging() -> Iterator[None]:
    """Promise that no matrix is edited within the block, so that a :func:`shared` pass is made only once."""
    token = _made.set({})
    try:
        yield
    finally:
        _made.reset(token)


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
