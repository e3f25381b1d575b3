"""Designs that mix two difficulties: uneven replicates, and targets that share cells."""

import numpy as np
import pytest
from support import DESIGN, poisson_screen

from scident import analyse, tl
from scident._effects._crowding import crowding

DONORS = DESIGN(replicate_key="donor")
PAIRED = [(donor, label, 60) for donor in range(4) for label in ("control", "A")]
APART = [(donor, ["control", "A"][donor % 2], 60) for donor in range(12)]


def study(samples, change, donor_spread):
    """Rows of (donor, label, cells). A moves the first 20 of 120 genes."""
    donor, labels, n_cells = zip(*samples, strict=True)
    donor, labels = np.repeat(donor, n_cells), np.repeat(labels, n_cells)
    effects = np.random.default_rng(0).normal(0, donor_spread, (donor.max() + 1, 120))[donor]
    effects[labels == "A", :20] += change * np.resize([1, -1], 20)
    return poisson_screen(labels, effects, 120, donor=donor.astype(str))


def mixed_labels(carried):
    return np.array(["+".join(f"t{j}" for j in np.flatnonzero(row)) or "control" for row in carried])


@pytest.mark.parametrize(
    ("samples", "donor_spread"),
    [
        (PAIRED + [(donor, "B", 60) for donor in range(4, 9)], 0.8),
        (PAIRED + [(donor, "A", 60) for donor in range(4, 9)], 0.8),
        (APART + [(donor, "control", 2) for donor in range(1, 12, 2)], 0.2),
        (APART + [(donor, "B", 60) for donor in range(0, 12, 2)], 0.2),
    ],
)
def test_further_samples_do_not_hide_an_effect(samples, donor_spread):
    table = tl.genes(study(samples, 0.8, donor_spread), DONORS).query(
        "perturbation == 'A' and qvalue <= 0.05"
    )
    is_true = table["gene"].isin([f"gene{j}" for j in range(20)])
    assert is_true.sum() >= 18
    assert (~is_true).sum() <= 3


def test_a_stray_cell_is_no_replicate():
    samples = [(0, "control", 300), (1, "control", 1), (2, "A", 300), (3, "A", 1)]
    assert tl.hits(study(samples, 0, 0.3), DONORS).loc["A", "status"] == "few replicates"


def test_the_effect_between_donors_rises_with_the_change():
    rows = [tl.hits(study(APART, change, 0.1), DONORS).loc["A"] for change in (0, 0.5, 1.5)]
    assert rows[0]["effect_low"] == 0 < rows[2]["effect_low"]
    assert rows[0]["effect"] < rows[1]["effect"] < rows[2]["effect"]


def test_guides_that_are_seen_more_in_deep_cells_have_no_effect():
    rng = np.random.default_rng(0)
    depth = rng.normal(size=3000)
    carried = rng.random((3000, 10)) < 0.15 * np.exp(0.5 * depth)[:, None]
    adata = poisson_screen(mixed_labels(carried), np.outer(depth, 0.4 + rng.normal(0, 0.06, 80)), 80)
    assert "hit" not in set(tl.hits(adata, DESIGN())["status"])


@pytest.mark.parametrize("fold", [0.1, 100])
def test_a_target_does_not_take_the_effect_of_one_that_shares_its_cells(fold):
    rng = np.random.default_rng(0)
    carried = rng.random((4000, 8)) < 0.15
    carried[:, 0] = rng.random(4000) < np.where(carried[:, 1], 0.5, 0.05)
    adata = poisson_screen(
        mixed_labels(carried), np.log(fold) * np.outer(carried[:, 0], np.arange(120) < 10), 120
    )
    assert tl.hits(adata, DESIGN()).query("status == 'hit'").index.tolist() == ["t0"]
    top = tl.genes(adata, DESIGN(), gene_list=adata.var_names[:10]).query("perturbation == 't0'")
    assert ((top["log2_fold_change"] - np.log2(fold)).abs() < 3 * top["standard_error"]).all()


def test_a_skewed_covariate_is_adjusted_for():
    labels = np.repeat(["control", "A"], [1500, 400])
    state = np.random.default_rng(0).normal(size=1900) + 0.8 * (labels == "A")
    slopes = np.r_[np.resize([0.5, -0.5], 20), np.zeros(80)]
    adata = poisson_screen(labels, np.outer(state, slopes), 100, count=np.exp(state))
    assert tl.genes(adata, DESIGN(continuous_covariate_keys="count"))["qvalue"].min() > 0.05


def test_missing_values_are_no_effect():
    labels = np.repeat(["control", "A", "B"], 300)
    adata = poisson_screen(labels, n_genes=20)
    adata.X[labels == "A", 0] += 15
    adata.X[600:700, 0] = np.nan
    assert tl.hits(adata, DESIGN(continuous=True))["status"].tolist() == ["hit", "no effect found"]


def test_empty_cells_are_not_counted_and_one_control_a_batch_is_enough():
    labels = np.repeat(["control", "A", "B"], 100)
    adata = poisson_screen(labels, np.outer(labels == "B", np.arange(40) < 5), batch=np.arange(300) % 100)
    adata.X[labels == "A"] = 0
    hits = tl.hits(adata, DESIGN(batch_key="batch"))
    assert hits["status"].to_dict() == {"B": "hit", "A": "not estimable"}
    assert hits.loc["B", "effect_low"] > 0


def test_a_high_moi_screen_needs_no_control_cell():
    carried = np.random.default_rng(0).random((600, 8)) < 0.4
    carried = carried[carried.any(axis=1)]
    adata = poisson_screen(mixed_labels(carried), np.outer(carried[:, 0], np.arange(40) < 3))
    results = analyse(adata, DESIGN(moi="high"), progress=False)
    assert results.model is None
    assert results.hits.query("status == 'hit'").index.tolist() == ["t0"]


def test_no_gene_is_dropped_where_only_some_fit_in_the_distance_test(monkeypatch):
    monkeypatch.setattr("scident._screen._limits._MAX_TABLE", 40)
    labels = np.repeat(["A", "B", "control"], 100)
    adata = poisson_screen(labels, np.outer(labels == "A", np.arange(40) == 39) - np.arange(40) / 20)
    assert set(tl.genes(adata, DESIGN())["gene"]) == set(adata.var_names)
    assert tl.hits(adata, DESIGN()).loc["A", "status"] == "hit"


def test_control_guides_tell_idle_targets_from_those_that_undo_the_effect_of_taking_up_guides():
    """Before the adjustment, it is the 20 active targets that show nothing, and not the 20 idle ones."""
    rng = np.random.default_rng(0)
    effect = np.r_[rng.normal(0, 4, 50), np.zeros(150)]
    change = rng.normal(size=(50, 200)) + np.outer(np.arange(50) >= 30, effect)
    found = crowding(change, np.ones_like(change), np.tile(-effect, (50, 1)), np.full(50, 100), n_controls=10)
    # The mean of the 30 guides that do nothing has a variance of 1 / 30.
    assert np.square(found.change[:50]).mean() < 2 / 30
