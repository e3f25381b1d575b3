import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support import poisson_screen, quick_model, untrained

from scident import tl

SIZE = {"size_factor_key": "size"}


def targets(n_targets, n_cells, n_controls):
    return np.r_[["control"] * n_controls, np.repeat([f"t{k:03}" for k in range(n_targets)], n_cells)]


def lane_screen_hits(seed):
    labels, rng = targets(300, 20, 3000), np.random.default_rng(seed)
    lane = np.where(rng.random(len(labels)) < np.where(labels == "control", 0.8, 0.3), "a", "b")
    real = np.isin(labels, [f"t{k:03}" for k in range(50)])
    effects = np.outer(lane == "b", rng.normal(0, 0.5, 100)) + np.outer(real, rng.normal(0, 0.15, 100))
    adata = poisson_screen(labels, effects, 100, seed, lane=lane)
    return tl.hits(adata, untrained(adata, batch_key="lane", **SIZE)).sort_index()


def test_null_targets_have_uniform_pvalues_beside_strong_ones_and_uneven_lanes():
    tables = [lane_screen_hits(seed) for seed in range(6)]
    # A screen's targets share the noise of its controls, so only whole screens are independent.
    null = pd.concat([table[50:] for table in tables])
    for level in 0.02, 0.1, 0.5:
        error = np.sqrt(level * (1 - level) / len(null))
        # Simes' rule is a little cautious where p is large.
        assert 0.8 * level - 3 * error < (null["pvalue"] < level).mean() < level + 3 * error
    assert (null["status"] == "hit").sum() <= 1.5 * 0.05 * 50 * len(tables)
    for table in tables:
        assert (table["status"][:50] == "hit").all()
        np.testing.assert_allclose(table["qvalue"], stats.false_discovery_control(table["pvalue"]))


def test_intervals_cover_the_true_distance():
    # Each target moves its own genes, so the screen's spread is close to the controls'.
    labels = targets(60, 60, 6000)
    code = pd.Categorical(labels).codes - 1
    effects = 0.4 * (np.arange(120) // 2 == code[:, None])
    adata = poisson_screen(labels, effects, 120)
    table = tl.hits(adata, untrained(adata, **SIZE))
    truth = np.sqrt(2) * 5 * np.expm1(0.4) / np.sqrt(5)
    assert table["effect"].mean() == pytest.approx(truth, rel=0.1)
    assert ((table["effect_low"] < truth) & (truth < table["effect_high"])).mean() > 0.85


def test_weak_targets_are_found_along_the_axes_of_strong_ones():
    labels, direction = targets(30, 60, 2000), np.random.default_rng(0).choice([-1, 0, 0, 0, 1], 400)
    strength = np.r_[0, [0.1] * 10, [0.025] * 10, [0] * 10][pd.Categorical(labels).codes]
    adata = poisson_screen(labels, np.outer(strength, direction), 400)
    model, weak = untrained(adata, **SIZE), [f"t{k:03}" for k in range(10, 20)]
    alone = tl.hits(adata, model, indices=np.isin(labels, ["control", weak[0]]))
    table = tl.hits(adata, model)
    assert (table.loc[weak, "status"] == "hit").sum() >= 9
    assert table.loc[weak[0], "pvalue"] < alone.loc[weak[0], "pvalue"] / 10


def test_differences_between_guides_are_not_hits():
    labels, rng = targets(60, 100, 1500), np.random.default_rng(0)
    guide = np.arange(len(labels)) // 50
    effects = rng.normal(0, 0.07, (guide.max() + 1, 60))[guide] + np.outer(
        labels == "t000", [0.3] * 10 + [0] * 50
    )
    adata = poisson_screen(labels, effects, 60, guide=guide)
    assert (tl.hits(adata, untrained(adata, **SIZE))["status"] == "hit").sum() > 30
    table = tl.hits(adata, untrained(adata, guide_key="guide", **SIZE), control_guides=True)
    assert table.index[table["status"] == "hit"].tolist() == ["t000"]
    guides = table[table["status"] == "control guide"]
    assert len(guides) == 30
    assert guides["qvalue"].isna().all()
    assert 0.3 < guides["pvalue"].mean() < 0.7


def test_several_control_labels_count_as_guides(screen):
    screen.obs["perturbation"] = screen.obs["perturbation"].astype(str)
    control = screen.obs["perturbation"] == "control"
    screen.obs.loc[control, "perturbation"] = np.resize(["NT1", "NT2", "NT3"], control.sum())
    table = tl.hits(screen, untrained(screen, control=["NT1", "NT2", "NT3"]), control_guides=True)
    assert table.index[table["status"] == "control guide"].tolist() == ["NT1", "NT2", "NT3"]


@pytest.mark.filterwarnings("ignore:Confounded")
def test_every_target_gets_a_row_with_a_status_in_every_table():
    labels = np.repeat(["control", "real", "null", "two", "apart", "half", ""], [200, 60, 60, 2, 30, 40, 10])
    lane = np.where((labels == "apart") | ((labels == "half") & (np.arange(402) % 2 == 0)), "b", "a")
    adata = poisson_screen(
        labels, np.outer((labels == "real") | (lane == "b"), [0.6] * 8 + [0] * 32), lane=lane
    )
    model = quick_model(adata, setup={"batch_key": "lane", **SIZE})
    table = tl.hits(adata, model)
    assert table["status"].to_dict() == {
        "real": "hit",
        "null": "no effect found",
        "half": "no effect found",
        "two": "few cells",
        "apart": "not estimable",
    }
    assert table.loc["half", ["n_cells", "n_matched"]].tolist() == [40, 20]
    assert table.loc[["two", "apart"], ["effect", "pvalue", "qvalue"]].isna().all(axis=None)
    untested = tl.genes(adata, model).query("status != 'ok'")
    assert untested[["perturbation", "status"]].to_numpy().tolist() == [
        ["apart", "not estimable"],
        ["two", "few cells"],
    ]
    assert tl.responders(adata, model).targets["efficiency"].dropna().index.tolist() == ["real"]
    assert tl.programmes(adata, model).targets.loc["apart"].isna().all()


def test_nothing_to_test_is_still_a_table():
    adata = poisson_screen(targets(8, 2, 8))
    model = untrained(adata)
    assert set(tl.hits(adata, model, control_guides=True)["status"]) == {"few cells"}
    assert tl.genes(adata, model)["gene"].isna().all()
    assert not tl.responders(adata, model).cells["responder"].any()


def test_neither_training_nor_the_order_of_the_file_matters(screen, model):
    table = tl.hits(screen, model)
    pd.testing.assert_frame_equal(tl.hits(screen, untrained(screen.copy(), batch_key="lane")), table)
    pd.testing.assert_frame_equal(tl.hits(screen[::-1], model), table)


def test_bad_arguments_are_named(screen, model):
    with pytest.raises(ValueError, match="fdr=5"):
        tl.hits(screen, model, fdr=5)
    with pytest.raises(ValueError, match="Add the controls"):
        tl.hits(screen, model, indices=screen.obs["perturbation"] != "control")
    with pytest.raises(TypeError, match="model is a str"):
        tl.hits(screen, "perturbation")
    with pytest.raises(ValueError, match="guide_key='sgRNA'"):
        untrained(screen, guide_key="sgRNA")


def test_papalexis_strong_targets_are_hits_and_its_control_guides_are_not(shared):
    adata = shared("papalexi2021_sceptre.h5ad")
    model = untrained(adata, batch_key="replicate", guide_key="guide", size_factor_key="total_counts")
    table = tl.hits(adata, model, control_guides=True)
    assert (table.loc[["STAT1", "JAK2", "IFNGR1", "IFNGR2", "SMAD4", "IRF1"], "status"] == "hit").all()
    assert (table.query("status == 'control guide'")["pvalue"] > 0.05).sum() >= 8


@pytest.mark.parametrize("separator", ["+", "_"])
def test_pairs_are_judged_against_the_sum_of_their_singles(separator):
    a, b, c = 0.6 * (np.arange(40) // 6 == np.arange(3)[:, None])
    effects = {
        "control": 0 * a,
        "A": a,
        "ctrl+B": b,
        "B+ctrl": b,
        "C": c,
        "A+B": a + b,
        "C + A": (a + c) / 2,
        "A+D": a,
    }
    labels = np.repeat([name.replace("+", separator) for name in effects], 200)
    adata = poisson_screen(labels, np.repeat(list(effects.values()), 200, axis=0))
    table = tl.interactions(adata, untrained(adata, pair_separator=separator, **SIZE))
    table.index = table.index.str.replace(separator, "+")
    assert table["status"].to_dict() == {
        "C + A": "interaction",
        "A+B": "no departure found",
        "A+D": "single missing",
    }
    np.testing.assert_allclose(table["magnitude"], [0.5, 1, np.nan], atol=0.1)


def test_a_screen_without_pairs_has_an_empty_table(screen, model):
    table = tl.interactions(screen, model)
    assert table.empty
    assert "departure" in table
