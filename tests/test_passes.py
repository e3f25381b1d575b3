"""Within a run, a pass over a matrix is made once."""

import weakref

import numpy as np

from scident._passes import shared, unchanging


def test_a_pass_is_shared_only_within_a_run_and_keeps_no_matrix_alive():
    calls = []

    @shared
    def total(matrix, weight):
        calls.append(weight)
        return weight * matrix.sum()

    matrix = np.ones(3)
    with unchanging():
        assert [total(matrix, weight) for weight in (1, 2, 1)] == [3, 6, 3]
        assert calls == [1, 2]
        # Each of these is gone before the next is made, which is then apt to get its id.
        assert [total(np.full(3, k), 1) for k in range(20)] == [3 * k for k in range(20)]
        total(passing := np.ones(2), 1)
        alive = weakref.ref(passing)
        del passing
        assert alive() is None
    matrix += 1
    assert total(matrix, 1) == 6
