"""The plan, the checks of a design, and what stands beside a hit."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy import sparse, stats
from support import DESIGN, poisson_screen

from scident import Design, analyse, tl
from scident._effects import _procedure


def run(adata, **roles):
    return analyse(adata, DESIGN(**roles), train=False, progress=False)


def wells_of_donors():
    """Eight donors that differ, in two arms, with three wells each."""
    well = np.repeat(np.arange(24), 40)
    effects = np.random.default_rng(0).normal(0, 0.3, (8, 100))[well // 3]
    return poisson_screen(np.where(well < 12, "A", "control"), effects, 100, well=well, animal=well // 3)


def guides(effects):
    """Three guides of 100 cells for each target, and six control guides. ``effects`` is by guide."""
    guide = np.repeat(np.arange(len(effects) + 6), 100)
    labels = np.where(guide < len(effects), np.char.add("t", (guide // 3).astype(str)), "control")
    folds = np.vstack([effects, np.zeros((6, effects.shape[1]))])[guide]
    return poisson_screen(labels, folds, effects.shape[1], guide=np.char.add("g", guide.astype(str)))


def test_wells_of_donors_make_the_donors_the_unit_unless_the_design_insists():
    adata = wells_of_donors()
    results = run(adata, replicate_key="well")
    assert results.plan.replicate_key == "animal"
    assert "nested in 'animal'" in results.summary()
    assert not (results.genes["qvalue"] <= 0.05).any()
    insisting = run(adata, replicate_key="well", unit="replicate")
    assert insisting.plan.replicate_key == "well"
    assert "are alike: 'animal'" in " ".join(insisting.cautions())
    assert insisting.verdict().level != "sound"


def test_the_plan_is_saved_and_its_choices_can_be_made_by_the_design(tmp_path):
    adata = guides(np.zeros((6, 30)))
    results = run(adata, guide_key="guide", excluded_guides="g7")
    assert (results.plan.unit, results.plan.excluded_guides) == ("guide", ["g7"])
    results.write(tmp_path / "out")
    assert json.loads((tmp_path / "out/plan.json").read_text(encoding="utf-8")) == results.plan.to_dict()
    assert set(tl.genes(adata, DESIGN(guide_key="guide", unit="cell"))["unit"]) == {"cell"}
    with pytest.raises(ValueError, match="excluded_guides"):
        tl.plan(adata, DESIGN(guide_key="guide", excluded_guides="g0"))
    with pytest.raises(ValueError, match="needs 3 control guides"):
        tl.plan(adata, DESIGN(unit="guide"))
    with pytest.raises(ValueError, match="would ignore replicate_key"):
        DESIGN(unit="guide", replicate_key="donor")
    assert tl.plan(adata, DESIGN(guide_key="guide", excluded_guides=["g6", "g7", "g8", "g9"])).unit == "cell"


@pytest.mark.parametrize(
    "choice", [{"unit": "cell"}, {"paired": False}, {"cell_type_key": "type"}, {"excluded_guides": []}]
)
def test_only_a_design_that_makes_a_choice_needs_format_4(choice):
    saved = json.loads(json.dumps(DESIGN(**choice).to_dict()))
    assert (saved["format_version"], DESIGN().to_dict()["format_version"]) == (4, 2)
    assert Design.from_dict(saved) == DESIGN(**choice)


@pytest.mark.parametrize("is_uneven", [False, True])
def test_an_undeclared_batch_is_named_only_if_it_follows_the_labels(is_uneven):
    adata = guides(np.zeros((9, 60)))
    rng = np.random.default_rng(0)
    late = rng.random(adata.n_obs) < np.where((adata.obs["perturbation"] == "t0") & is_uneven, 0.9, 0.5)
    adata.X = rng.binomial(adata.X.astype(int), 1 - 0.5 * np.outer(late, np.arange(60) < 20)).astype("f4")
    adata.obs["x"] = np.where(late, "late", "early")
    results = run(adata, guide_key="guide")
    assert ("among the controls: 'x'" in " ".join(results.cautions())) == is_uneven
    assert (results.verdict().level == "sound") != is_uneven
    assert run(adata, guide_key="guide", batch_key="x").verdict().level == "sound"


def test_a_run_that_holds_no_controls_is_named():
    adata = guides(np.zeros((9, 30)))
    adata.obs["x"] = np.where(adata.obs["perturbation"] == "t0", "late", "early")
    adata.obs["is_control"] = adata.obs["perturbation"] == "control"
    assert "that no control has: 'x'." in " ".join(run(adata, guide_key="guide").cautions())


def test_a_measurement_that_follows_most_labels_is_named():
    adata = guides(np.zeros((9, 60)))
    rng = np.random.default_rng(0)
    stress = adata.obs["x"] = rng.normal(0.7 * (adata.obs["perturbation"] != "control"))
    adata.X = rng.poisson(5 * np.exp(0.15 * np.outer(stress, np.resize([-1, 1], 60)))).astype("f4")
    assert "among the controls: 'x'" in " ".join(run(adata, guide_key="guide").cautions())
    assert run(adata, guide_key="guide", continuous_covariate_keys="x").verdict().level == "sound"


@pytest.mark.parametrize("spread", [0, 0.15])
def test_wells_whose_donors_are_the_batches_are_named_if_the_donors_respond_differently(spread):
    well = np.repeat(np.arange(24), 40)
    effects = np.random.default_rng(0).normal(0, spread, (8, 100))[well // 3]
    effects += np.outer(well < 12, np.arange(100) < 10)
    adata = poisson_screen(np.where(well < 12, "A", "control"), effects, 100, well=well, x=well // 3 % 4)
    results = run(adata, replicate_key="well", batch_key="x")
    assert ("are alike: 'x'" in " ".join(results.cautions())) == (spread > 0)


def test_the_self_check_repeats_no_swap():
    donor = np.repeat(np.arange(4), 100)
    adata = poisson_screen(np.resize(["A", "control"], 400), donor=donor)
    assert 1 < len(tl.self_check(adata, DESIGN(replicate_key="donor"))) <= 3


def high_moi_screen(effects, uptake=0):
    """Twenty targets with these effects. Cells of one state take up more guides, and differ in 50 genes."""
    rng = np.random.default_rng(0)
    state = rng.normal(size=4000)
    carried = rng.random((4000, 20)) < 0.15 * np.exp(uptake * state)[:, None]
    labels = ["+".join(f"t{k:02}" for k in np.flatnonzero(row)) or "control" for row in carried]
    return poisson_screen(labels, carried @ effects + np.outer(0.4 * state, np.arange(200) % 4 == 0), 200)


@pytest.mark.parametrize("continuous", [False, True])
@pytest.mark.parametrize("uptake", [0, 0.4])
@pytest.mark.parametrize("genes", [np.arange(20), np.r_[np.zeros(16), [-1] * 4]], ids=["own", "shared"])
def test_at_high_moi_no_target_lends_its_effect_to_the_others(genes, uptake, continuous):
    true = genes[:, None] == np.arange(200) // 5
    adata = high_moi_screen(-0.5 * true, uptake)
    if continuous:
        adata.X = np.log1p(sparse.csr_matrix(adata.X).toarray())
    pvalues = tl.prepare(adata, DESIGN(moi="high", continuous=continuous)).genes.pvalue
    called = stats.false_discovery_control(pvalues, axis=None).reshape(true.shape) <= 0.05
    assert called[true].mean() > 0.9
    assert called[~true].sum() <= 0.1 * called.sum()


def test_at_high_moi_one_gene_that_most_targets_halve_is_theirs():
    true = np.outer(np.arange(20) < 16, np.arange(200) == 1)
    hits = tl.hits(high_moi_screen(-0.7 * true), DESIGN(moi="high")).sort_index()
    assert (hits["status"] == "hit").tolist() == true[:, 1].tolist()


def test_at_high_moi_the_plan_names_the_targets_that_change_their_cells_totals():
    adata = high_moi_screen(-2.0 * np.outer(np.arange(20) == 3, np.arange(200) < 60))
    assert list(tl.plan(adata, DESIGN(moi="high")).active_targets) == ["t03"]


def test_a_screen_that_lost_most_cells_as_multiplets_is_not_sound():
    adata = guides(np.zeros((6, 30)))
    adata.obs.loc[np.arange(adata.n_obs) % 5 < 3, "perturbation"] = "multiple"
    results = run(adata, guide_key="guide")
    assert "Most cells were left out for having several guides: 720" in " ".join(results.cautions())
    assert results.verdict().level == "care"


def test_the_self_check_fails_when_the_test_is_broken(monkeypatch):
    adata = guides(np.zeros((9, 60)))
    monkeypatch.setattr(_procedure.Sides, "tails", lambda self, z, *_: 2 * z)
    assert run(adata).verdict().level == "unsound"


def test_a_hit_that_rests_on_one_guide_is_told_from_one_that_does_not():
    effects = np.zeros((9, 60))
    effects[:2, 10:15] = -1
    effects[3, 20:25] = -1
    # These two guides both do something, and agree in nothing.
    effects[6, 30:35] = effects[7, 40:45] = -1
    results = run(guides(effects), guide_key="guide")
    hits = results.hits.loc[["t0", "t1", "t2"]]
    assert (hits["status"] == "hit").all()
    assert (hits["qvalue_two_guides"] <= 0.05).tolist() == [True, False, False]
    held = results.genes.query("qvalue_two_guides <= 0.05")
    assert set(held["perturbation"]) == {"t0"}
    assert set(held["gene"]) == {f"gene{j}" for j in range(10, 15)}
    assert "1 of 3 hits held with any one guide left out" in results.summary()


@pytest.mark.parametrize("roles", [{}, {"replicate_key": "donor"}])
def test_an_effect_and_its_interval_agree_with_the_pvalue(roles):
    code = np.repeat(np.arange(31), 120)
    sparse = np.outer(np.linspace(0, 0.5, 31), np.arange(200) == 0)
    broad = np.outer(np.linspace(0, 0.06, 31), np.resize([-1, 1], 200))
    effects = np.where(np.arange(31)[:, None] % 2, sparse, broad)[code]
    labels = np.where(code, code.astype(str), "control")
    hits = tl.hits(poisson_screen(labels, effects, 200, donor=np.arange(len(code)) % 4), DESIGN(**roles))
    significant = hits["pvalue"] < 0.05
    assert 5 < significant.sum() < 25
    pd.testing.assert_series_equal(hits["effect_low"] > 0, significant, check_names=False)
    assert (hits["effect_low"] <= hits["effect"]).all()
    assert (hits["effect"] <= hits["effect_high"]).all()


def test_the_false_share_of_a_screens_listed_genes_is_the_fdr():
    code = np.r_[np.repeat(np.arange(400), 20), np.full(2000, 400)]
    effects = -0.9 * (code[:, None] == np.arange(40))
    labels = np.where(code < 400, code.astype(str), "control")
    listed = tl.genes(poisson_screen(labels, effects), DESIGN(), key_added=None).query("qvalue <= 0.05")
    is_true = "gene" + listed["perturbation"].astype(str) == listed["gene"].astype(str)
    assert is_true.sum() >= 38
    assert (~is_true).sum() <= 5
