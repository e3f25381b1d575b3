"""What a large screen does differently, with the thresholds lowered to the size of a small one."""

import numpy as np
import pandas as pd
import pytest
from support import poisson_screen, quick_model

from scident import Design, analyse, datasets, tl
from scident._effects import Engine
from scident._effects._shuffles import _N_SHUFFLES
from scident._frame import CellTypes, Frame
from scident._frame._shared_noise import _whole_groups
from scident._screen import FittedDesign
from scident._screen._store import Store
from scident.model import _training
from scident.tl._programmes import _clusters

DESIGN = Design(perturbation_key="perturbation", control="control")


@pytest.fixture(scope="module")
def demo():
    adata = datasets.demo_screen(n_cells=2000)
    return adata, Frame.fit(adata, DESIGN)


@pytest.fixture
def large_tables(monkeypatch):
    monkeypatch.setattr("scident._frame._summary._RUN_ENTRIES", 600)
    monkeypatch.setattr("scident._frame._axes._LARGE_TABLE", 0)
    monkeypatch.setattr("scident._frame._factors._LABELS_AT_ONCE", 3)


def counted(monkeypatch, owner, name):
    calls = []
    function = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: calls.append(a) or function(*a, **k))
    return calls


def test_a_frame_that_is_built_in_runs_is_the_whole_one(demo, large_tables):
    adata, whole = demo
    pd.testing.assert_frame_equal(Frame.fit(adata, DESIGN).means, whole.means, atol=2e-3)


def test_few_permutations_find_no_axis_in_noise(large_tables):
    labels = np.repeat([*(f"t{k}" for k in range(40)), *["control"] * 10], 20)
    found = [Frame.fit(poisson_screen(labels, n_genes=60, seed=seed), DESIGN).n_axes for seed in range(8)]
    assert not any(found)


def test_a_sample_of_cells_gives_the_background_of_all(demo, monkeypatch):
    adata, whole = demo
    monkeypatch.setattr("scident._frame._shared_noise._BACKGROUND_CELLS", 1000)
    means = Frame.fit(adata, DESIGN).means
    assert 0 < (means - whole.means).abs().max(axis=None) < 0.1 * whole.means.abs().max(axis=None)


def test_the_sample_keeps_small_groups_whole_and_large_ones_to_their_share(monkeypatch):
    monkeypatch.setattr("scident._frame._shared_noise._BACKGROUND_CELLS", 10_000)
    groups = np.random.default_rng(0).permutation(
        np.r_[np.repeat(np.arange(1, 2001), 10), np.zeros(20_000, int)]
    )
    sizes = np.bincount(groups[_whole_groups(groups)])
    assert sizes.sum() == 10_000
    assert 4000 < sizes[0] < 6000
    assert (~np.isin(sizes[1:], [0, 10])).sum() <= 1


def test_a_model_of_many_labels_tests_only_those_that_it_places(demo, monkeypatch):
    adata = demo[0].copy()
    labels = adata.obs["perturbation"].astype(str)
    adata.obs["perturbation"] = labels.mask((labels == "control") & (np.arange(len(labels)) % 5 == 0), "idle")
    every = quick_model(adata).frame
    monkeypatch.setattr("scident._frame._fitting.MAX_LABELS", 3)
    few = quick_model(adata).frame
    assert every.programmes.activities.index.difference(few.programmes.activities.index).tolist() == ["idle"]
    pd.testing.assert_frame_equal(few.means, every.means, atol=0.05)


@pytest.mark.parametrize(("prior", "needed"), [("standard", 2), ("learned", None)])
def test_training_need_not_see_every_cell_unless_means_are_learned(screen, monkeypatch, prior, needed):
    monkeypatch.setattr(_training, "_ENOUGH_CELLS", 32)
    schedules = counted(monkeypatch, _training, "Schedule")
    model = quick_model(screen, salient_prior=prior, training={"batch_size": 16})
    n_perturbed = (screen.obs["perturbation"].iloc[model.train_indices] != "control").sum()
    assert schedules[0][1] == (needed or -(-n_perturbed // 16))


@pytest.mark.parametrize(("options", "n_engines"), [({"train": False}, 1), ({"max_steps": 2}, 2)])
def test_a_run_repeats_no_test_and_no_reading(demo, monkeypatch, options, n_engines):
    engines = counted(monkeypatch, Engine, "__init__")
    types = counted(monkeypatch, CellTypes, "__init__")
    readings = counted(monkeypatch, FittedDesign, "read")
    stores = counted(monkeypatch, Store, "__init__")
    results = analyse(demo[0], DESIGN, progress=False, **options)
    assert sum(matrix.shape == demo[0].shape for _, matrix, *_ in stores) == 1
    # Each half of the cells is fitted once more. Shifts and regions test a few numbers, and no genes.
    sizes = (
        [len(screen.rows) for _, screen, *_ in engines if len(screen.genes) == demo[0].n_vars],
        [len(rows) for *_, rows in types],
        [len(rows) for *_, rows in readings],
    )
    assert [sum(n > 1500 for n in x) for x in sizes] == [n_engines + _N_SHUFFLES, 1, 2]
    assert [sum(n for n in x if n <= 1500) for x in sizes] == [2000] * 3
    alone = tl.programmes(results.adata, results.model or DESIGN)
    pd.testing.assert_frame_equal(results.programmes.activities, alone.activities)
    pd.testing.assert_frame_equal(results.programmes.targets, alone.targets)


def test_a_model_forgets_the_cells_after_a_run(screen):
    results = analyse(screen, DESIGN, max_steps=2, progress=False)
    adata = results.adata
    before = adata.obsm["X_scident_background"]
    adata.X = adata.X[::-1]
    tl.embed(adata, results.model)
    np.testing.assert_allclose(adata.obsm["X_scident_background"], before[::-1], atol=1e-5)


def test_weaker_hits_join_the_clusters_of_the_strongest(monkeypatch):
    rng = np.random.default_rng(0)
    axis = rng.integers(3, size=60)
    shifts = pd.DataFrame((np.eye(4)[axis] + rng.normal(0, 0.05, (60, 4))) * rng.uniform(1, 5, (60, 1)))
    shifts.loc[60] = [0, 0, 0, 0.5]
    whole = _clusters(shifts, 0.3)
    monkeypatch.setattr("scident.tl._programmes._MAX_LINKED", 20)
    pd.testing.assert_series_equal(_clusters(shifts, 0.3).sort_index(), whole.sort_index())
    assert whole.nunique() == 4


def test_clusters_are_scored_on_some_of_many_labels(monkeypatch):
    monkeypatch.setattr("scident.tl._evaluate._MAX_LABELS", 5)
    adata = poisson_screen(np.repeat([*(f"t{k}" for k in range(19)), "control"], 10))
    rng = np.random.default_rng(0)
    blocks = {"background": rng.normal(size=(200, 2)), "salient": np.repeat(np.eye(20), 10, axis=0)}
    blocks["salient"] += rng.normal(0, 0.01, (200, 20))
    scores = tl.evaluate(adata, blocks, perturbation_key="perturbation", control="control").set_index(
        "metric"
    )
    assert scores.loc["ARI", ["value", "n_cells"]].tolist() == [1, 50]
    assert scores.loc["cMCC-P", "n_cells"] == 190
