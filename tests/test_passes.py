"""Within a run, a pass over a matrix is made once."""

import weakref

import numpy as np
from scipy import sparse
from support import DESIGN, poisson_screen

from scident import io
from scident._passes import shared, unchanging
from scident._screen import FittedDesign, Screen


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


def test_a_model_reads_the_runs_copy_for_the_cells_and_genes_that_it_has(tmp_path, monkeypatch):
    adata = poisson_screen(np.resize(["control", "A", None], 90))
    adata.X = sparse.csr_matrix(adata.X)
    adata.var["feature_types"] = ["Antibody Capture"] * 3 + ["Gene Expression"] * 37
    adata.write_h5ad(tmp_path / "cells.h5ad")
    backed = io.read_backed(tmp_path / "cells.h5ad")
    everyone = np.arange(90)[::-1]
    labelled = everyone[everyone % 3 < 2]
    genes = ["gene30", "gene4", "gene9"]
    design = FittedDesign.learn(adata, DESIGN(), genes)
    with unchanging():
        screen = Screen(backed, DESIGN())
        cells = design.read(backed, everyone)
        assert (cells.counts(everyone) != adata[everyone, genes].X).nnz == 0
        monkeypatch.setattr("scident._rows.slicer", None)  # the file can no longer be read
        assert (cells.counts(labelled) != adata[labelled, genes].X).nnz == 0
        found = cells.fingerprints(labelled)
    monkeypatch.undo()
    np.testing.assert_array_equal(found, design.read(adata, everyone).fingerprints(labelled))
    assert len(screen.rows) == len(labelled)
