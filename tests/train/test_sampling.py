import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from scident.train import CellTable, TrainingBatches, stratified_split


def table(*sizes):
    """Label 0 is the control, and a cell's one count is its position plus one."""
    labels = np.repeat(np.arange(len(sizes)), sizes)
    n = len(labels)
    matrix = sparse.csr_matrix(np.arange(1, n + 1)[:, None])
    none = np.zeros((n, 0))
    return CellTable(matrix, None, np.ones(n, np.float32), none, none, labels, labels == 0), np.arange(n)


@pytest.mark.parametrize("sizes", [(20, 5000), (5000, 20), (129, 129)])
def test_one_pass_covers_every_cell(sizes):
    cells, rows = table(*sizes)
    batches = TrainingBatches(cells, rows, 128, -(-max(sizes) // 128), np.random.default_rng(0))
    assert batches.steps_per_pass == len(batches)
    seen = set()
    for batch, (n_control, _) in batches:
        positions = batch.counts.values.long().numpy() - 1
        assert len(set(positions)) == len(positions) == min(128, sizes[0]) + min(128, sizes[1])
        assert (positions[:n_control] < sizes[0]).all()
        assert (positions[n_control:] >= sizes[0]).all()
        seen.update(positions)
    assert seen == set(rows)


@given(st.integers(0, 2**31), st.lists(st.integers(1, 200), max_size=8))
def test_each_label_gives_its_share_to_validation(seed, sizes):
    sizes = np.array([100, 60, *sizes])
    cells, rows = table(*sizes)
    training, validation = stratified_split(cells, np.random.default_rng(seed).permutation(rows), 0.2)
    assert sorted([*training, *validation]) == list(rows)
    assert np.abs(np.bincount(cells.labels[validation], minlength=len(sizes)) - 0.2 * sizes).max() <= 1.5
