import h5py
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from scident._screen import CellTable
from scident.train import TrainingBatches, stratified_split
from scident.train._split import shard

CPU = torch.device("cpu")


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
    batches.start(CPU)
    assert batches.steps_per_pass == len(batches)
    seen = set()
    for batch, (n_control, _) in batches:
        positions = batch.counts.values.astype(int) - 1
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


@given(st.integers(0, 2**31), st.lists(st.integers(1, 50), min_size=1, max_size=8), st.integers(1, 5))
def test_shards_part_the_cells_and_each_label_evenly(seed, sizes, n_shards):
    cells, rows = table(*sizes)
    rows = np.random.default_rng(seed).permutation(rows)
    shards = [shard(rows, cells.labels, own, n_shards) for own in range(n_shards)]
    assert sorted(np.concatenate(shards)) == sorted(rows)
    counts = np.array([np.bincount(cells.labels[part], minlength=len(sizes)) for part in shards])
    assert np.ptp(counts, axis=0).max() <= 1
    assert np.ptp(counts.sum(axis=1)) <= 1


def test_buffers_mix_a_sorted_file_and_miss_no_cell(tmp_path, monkeypatch):
    monkeypatch.setattr("scident._screen._cells.BUFFER_ENTRIES", 2560)
    cells, rows = table(5120, *[256] * 100)
    with h5py.File(tmp_path / "counts.h5", "w") as file:
        cells.matrix = file.create_dataset("X", data=cells.matrix.toarray())
        batches = TrainingBatches(cells, rows, 128, 200, np.random.default_rng(0))
        batches.start(CPU)
        steps = [(batch.counts.values.astype(int) - 1, batch.labels.numpy()) for batch, _ in batches]
    positions, labels = map(np.array, zip(*steps, strict=True))
    np.testing.assert_array_equal(labels, cells.labels[positions])
    assert sorted(positions[:, 128:].ravel()) == list(rows[5120:])
    assert set(positions[:, :128].ravel()) == set(rows[:5120])
    # Drawn at random, 128 cells would hold 72 of the 100 labels.
    assert np.mean([len(set(step[128:])) for step in labels]) > 68
