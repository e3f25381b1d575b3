"""Within a run, a pass over a matrix is made once."""

import weakref
from dataclasses import replace

import numpy as np
import pytest
from scipy import sparse
from support import DESIGN, assert_same, poisson_screen

from scident import _rows, analyse, io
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


@pytest.fixture
def cells():
    """A third of the cells have no label, and the first three features are no genes."""
    labels = np.resize(["control", "A", None], 450)
    adata = poisson_screen(labels, np.outer(labels == "A", np.arange(40) % 5 == 0))
    adata.X = sparse.csr_matrix(adata.X)
    adata.var["feature_types"] = ["Custom"] * 3 + ["Gene Expression"] * 37
    return adata


def test_a_run_reads_its_file_once(cells, tmp_path, monkeypatch):
    options = {"n_top_genes": 20, "max_steps": 5, "progress": False}
    expected = analyse(cells, DESIGN(), **options)
    cells.write_h5ad(tmp_path / "cells.h5ad")
    backed = io.read_backed(tmp_path / "cells.h5ad")
    slicer = _rows.slicer
    lengths = []

    def counting(matrix):
        read = slicer(matrix)
        return lambda start, stop: lengths.append((stop - start) * (matrix is backed.X)) or read(start, stop)

    monkeypatch.setattr(_rows, "slicer", counting)
    monkeypatch.setattr("scident._screen._limits._PROBED_CELLS", 10)
    found = analyse(backed, DESIGN(), **options)
    assert sum(lengths) == cells.n_obs + 10
    assert_same(replace(found, counts_stamp=None), expected)
    assert found.model.design == expected.model.design
    for key in "X_scident_salient", "X_scident_background":
        np.testing.assert_array_equal(found.adata.obsm[key], expected.adata.obsm[key])


@pytest.mark.parametrize("entry", [(2, 10), (0, 1), (0, 0)], ids=["no label", "no gene", "first column"])
def test_a_runs_checksum_has_every_count(cells, entry):
    edited = cells.copy()
    edited.X[entry] += 1
    runs = (analyse(x, DESIGN(), train=False, progress=False) for x in (cells, edited))
    assert len({run.record.stages["gene tests"]["key"] for run in runs}) == 2
