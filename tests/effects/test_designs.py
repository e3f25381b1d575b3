"""Ordinary designs that break a naive test. Each has a known answer."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support import DESIGN, poisson_screen, untrained

from scident import analyse, tl
from scident.model import Frame

SIZE = {"size_factor_key": "size"}


def targets(n_targets, n_cells, n_controls):
    """Return labels, and each cell's target as a number, or -1."""
    code = np.r_[np.full(n_controls, -1), np.repeat(np.arange(n_targets), n_cells)]
    return np.array([*(f"t{k:02}" for k in range(n_targets)), "control"])[code], code


def called(genes):
    return set(genes.query("qvalue <= 0.05")[["perturbation", "gene"]].itertuples(index=False, name=None))


@pytest.mark.parametrize(("n_genes", "n_moved", "abundance"), [(200, 3, 4), (200, 50, 0), (4, 1, 0)])
def test_a_strong_response_does_not_move_the_other_genes(n_genes, n_moved, abundance):
    labels, code = targets(1, 1000, 1000)
    moved = np.arange(n_genes) < n_moved
    adata = poisson_screen(labels, abundance * moved + np.log(4) * np.outer(code == 0, moved), n_genes)
    table = tl.genes(adata, DESIGN()).set_index("gene").loc[adata.var_names]
    np.testing.assert_allclose(table["log2_fold_change"], 2.0 * moved, atol=0.13)
    assert (table["qvalue"][~moved] <= 0.05).sum() <= 1 + 0.1 * n_moved


def test_the_models_size_factor_is_free_of_the_response_and_allows_for_missing_genes():
    labels, code = targets(1, 500, 500)
    adata = poisson_screen(labels, np.log(6) * np.outer(code == 0, np.arange(200) < 20), 200)
    adata.var["scident_selected"] = np.arange(200) < 30
    design = untrained(adata).design
    whole, part = (design.read(cells, np.arange(1000)).size for cells in (adata, adata[:, :150]))
    assert whole[code == 0].mean() == pytest.approx(whole[code < 0].mean(), rel=0.02)
    assert part.mean() == pytest.approx(whole.mean(), rel=0.01)


def test_the_models_genes_play_no_part_and_one_gene_makes_a_hit():
    labels, code = targets(4, 60, 500)
    adata = poisson_screen(labels, -1 * (code[:, None] == np.arange(600) - 500), 600)
    plain = tl.hits(adata, DESIGN())
    adata.var["scident_selected"] = np.arange(600) < 100
    model = untrained(adata)
    pd.testing.assert_frame_equal(tl.hits(adata, model), plain)
    assert set(plain["status"]) == {"hit"}
    assert called(tl.genes(adata, model)) >= {(f"t{k:02}", f"gene{500 + k}") for k in range(4)}


def test_depth_alone_is_no_effect_in_the_tests_or_the_frame():
    labels, code = targets(20, 150, 2000)
    rng = np.random.default_rng(0)
    depth = rng.normal(0, 0.4, len(code)) - np.log(3) * (code >= 0)
    adata = poisson_screen(labels, depth[:, None] + rng.normal(-2, 1, 150), 150)
    assert "hit" not in set(tl.hits(adata, DESIGN())["status"])
    assert 0.03 < (tl.genes(adata, DESIGN())["pvalue"] < 0.05).mean() < 0.07
    frame = Frame.fit(adata, DESIGN())
    assert (frame.n_axes, len(frame.means)) == (0, 20)


def test_a_covariate_explains_what_it_should_and_hides_no_effect():
    labels, code = targets(6, 300, 2000)
    rng = np.random.default_rng(0)
    covariate = rng.normal(0.7 * (code >= 0), 1)
    real = np.outer(code == 0, np.arange(60) < 10)
    adata = poisson_screen(
        labels, np.outer(covariate, rng.normal(0, 0.2, 60)) + np.log(2) * real, 60, x=covariate
    )
    assert set(tl.hits(adata, DESIGN(**SIZE))["status"]) == {"hit"}
    design = DESIGN(continuous_covariate_keys="x", **SIZE)
    assert tl.hits(adata, design).query("status == 'hit'").index.tolist() == ["t00"]
    change = tl.genes(adata, design).pivot(index="perturbation", columns="gene", values="log2_fold_change")
    np.testing.assert_allclose(change.loc["t00", adata.var_names], np.arange(60) < 10, atol=0.15)
    frame = Frame.fit(adata, design)
    assert frame.means.index[frame.means.any(axis=1)].tolist() == ["t00"]
    assert frame.n_axes == 1


def test_a_covariate_that_is_the_label_makes_it_not_estimable():
    labels, code = targets(2, 100, 200)
    adata = poisson_screen(labels, dose=1.0 * (code == 0))
    design = DESIGN(continuous_covariate_keys="dose")
    expected = {"t00": "not estimable", "t01": "no effect found"}
    assert tl.hits(adata, design)["status"].to_dict() == expected
    assert tl.audit(adata, design).targets.loc["t00", "status"] == "not estimable"


def donor_study(seed, n_each, paired=False, effect=0.0, n_genes=150):
    """Samples of 80 cells that differ gene by gene, and together along a programme."""
    rng = np.random.default_rng(seed)
    sample = np.repeat(np.arange(2 * n_each), 80)
    treated = sample >= n_each
    donor = sample % n_each if paired else sample
    effects = rng.normal(0, 0.15, (2 * n_each, n_genes))
    effects += np.outer(rng.normal(size=2 * n_each), rng.normal(0, 0.1, n_genes))
    effects = effects[sample] + effect * np.outer(treated, np.arange(n_genes) < 15)
    effects += paired * rng.normal(0, 0.7, (2 * n_each, n_genes))[donor]
    labels = np.where(treated, "A", "control")
    return poisson_screen(labels, effects, n_genes, seed, donor=donor, lane=sample % n_each)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("n_each", "paired", "keywords"),
    [
        (4, False, {"replicate_key": "donor"}),
        (2, False, {"replicate_key": "donor"}),
        (4, False, {"replicate_key": "donor", "batch_key": "lane"}),
        (4, False, {"guide_key": "donor", "batch_key": "lane"}),
        (3, True, {"replicate_key": "donor"}),
    ],
)
def test_samples_that_differ_for_no_reason_are_no_hit_and_real_effects_are(n_each, paired, keywords):
    design = DESIGN(**keywords)
    nulls = [tl.hits(donor_study(seed, n_each, paired), design).loc["A", "pvalue"] for seed in range(25)]
    assert (np.array(nulls) < 0.05).sum() <= 3
    real = donor_study(0, n_each, paired, effect=1.5)
    assert tl.hits(real, design).loc["A", "status"] == "hit"
    genes = tl.genes(real, design).set_index("gene").loc[real.var_names]
    assert (genes["qvalue"][:15] <= 0.05).all()
    assert genes["log2_fold_change"][:15].mean() == pytest.approx(1.5 / np.log(2), abs=0.2)
    assert set(genes["unit"]) == {"replicate"}


def test_replicates_reach_the_frame_and_the_audit_asks_for_them():
    adata = donor_study(0, 4)
    adata.obs = adata.obs.rename(columns={"donor": "who"}).drop(columns="lane")
    assert Frame.fit(adata, DESIGN()).n_axes == 1
    assert Frame.fit(adata, DESIGN(replicate_key="who")).n_axes == 0
    assert "look like samples: 'who'" in str(tl.audit(adata, DESIGN()))
    assert str(tl.audit(adata, DESIGN(replicate_key="who"))).endswith("Replicates: 8, not paired.")
    paired = donor_study(0, 4, paired=True, effect=1)
    assert "look like samples: 'donor'" in str(tl.audit(paired, DESIGN()))
    assert Frame.fit(paired, DESIGN(replicate_key="donor")).n_axes == 1


def test_donors_that_pass_for_kinds_hide_no_programme():
    weights = Frame.fit(donor_study(0, 4, effect=1), DESIGN()).programmes.weights
    assert (weights.iloc[:15, 0] > 0.5).all()


def test_a_donors_own_covariate_is_fitted_between_donors():
    adata = donor_study(0, 6)
    age = np.random.default_rng(1).normal(np.arange(12) >= 6, 0.7)[adata.obs["donor"]]
    adata.obs["age"] = age
    adata.X[:, :30] = np.random.default_rng(0).poisson(adata.X[:, :30] * np.exp(0.8 * age)[:, None])
    plain, adjusted = (
        len(called(tl.genes(adata, DESIGN(replicate_key="donor", continuous_covariate_keys=keys, **SIZE))))
        for keys in ([], ["age"])
    )
    assert adjusted <= 1
    assert plain >= adjusted
    change = tl.genes(adata, DESIGN(replicate_key="donor", continuous_covariate_keys="age", **SIZE))
    assert abs(change.set_index("gene").loc[adata.var_names[:30], "log2_fold_change"].mean()) < 0.15


@pytest.mark.parametrize("paired", [False, True])
def test_one_replicate_a_side_is_too_few_in_every_table(paired):
    results = analyse(
        donor_study(0, 1, paired, 2), DESIGN(replicate_key="donor"), train=False, progress=False
    )
    for table in results.hits, results.genes, results.audit.targets:
        assert table["status"].tolist() == ["few replicates"]
    assert results.adata.obs["scident_class"].dropna().unique().tolist() == ["control"]


def guide_screen(n_control_guides, off_target=0.0):
    """Each of ten targets lowers three genes by guides of efficacy 1, 0.7 and 0."""
    labels, code = targets(10, 150, 1200)
    guide = np.arange(len(code)) % np.where(code < 0, n_control_guides, 3)
    efficacy = np.array([1, 0.7, 0])[guide % 3]
    effects = -0.4 * efficacy[:, None] * (np.arange(100) // 3 == code[:, None])
    effects += off_target * np.outer((code < 0) & (guide == 0), np.arange(100) >= 70)
    return poisson_screen(
        labels, effects, 100, guide=[f"{t}_{g}" for t, g in zip(labels, guide, strict=True)]
    )


def test_naming_the_guides_costs_no_power():
    adata = guide_screen(4)
    truth = {(f"t{j // 3:02}", f"gene{j}") for j in range(30)}
    plain, named = (called(tl.genes(adata, DESIGN(**keys))) & truth for keys in ({}, {"guide_key": "guide"}))
    assert len(named) >= len(plain) - 1 >= 27


@pytest.mark.parametrize("n_control_guides", [4, 12])
def test_a_control_guide_with_an_effect_is_named_and_spoils_no_test(n_control_guides):
    results = analyse(
        guide_screen(n_control_guides, -1), DESIGN(guide_key="guide"), train=False, progress=False
    )
    assert results.self_check.query("excluded").index.tolist() == ["control_0"]
    assert "do not count as controls: control_0" in " ".join(results.cautions())
    assert (results.hits["status"] == "hit").sum() == 10
    spoiled = results.genes[results.genes["gene"].str[4:].astype(int) >= 70]
    assert abs(spoiled["log2_fold_change"].mean()) < 0.03
    assert spoiled["standard_error"].mean() < 0.07


def test_the_self_check_is_quiet_on_clean_controls_and_printed():
    labels, _ = targets(3, 50, 1000)
    results = analyse(poisson_screen(labels, n_genes=200), DESIGN(), train=False, progress=False)
    check = results.self_check
    assert check["kind"].tolist() == ["shuffled labels"] * 4
    assert check["share_under_0.05"].mean() == pytest.approx(0.05, abs=0.012)
    assert f"{(check['pvalue'] < 0.05).sum()} had p under 0.05 (chance gives 0 to" in results.summary()
    noisy = check.assign(pvalue=0.01)
    assert "more false calls" in " ".join(type(results)(**vars(results) | {"self_check": noisy}).cautions())
    assert "more false calls" not in " ".join(results.cautions())


def test_the_self_check_swaps_replicates_where_they_are_the_unit():
    check = tl.self_check(donor_study(1, 4), DESIGN(replicate_key="donor"))
    assert check["n_cells"].tolist() == [640] * 4
    assert check["pvalue"].min() > 0.05
    assert not check["n_genes_called"].any()


def high_moi_screen(together=0.0):
    """Targets 0 to 4 halve one gene each. Target 5 does nothing, and may ride with target 0."""
    rng = np.random.default_rng(0)
    carried = rng.random((3000, 30)) < 0.1
    carried[:, 5] = np.where(rng.random(3000) < together, carried[:, 0], carried[:, 5])
    names = np.array([*(f"t{k:02}" for k in range(24)), *(f"NT{k}" for k in range(6))])
    labels = ["+".join(names[row]) for row in carried]
    return poisson_screen(labels, np.log(0.5) * carried[:, :5] @ np.eye(5, 60), 60), names[24:].tolist()


@pytest.mark.parametrize("together", [0, 0.8])
def test_each_of_several_guides_in_a_cell_gets_its_own_effect(together):
    adata, controls = high_moi_screen(together)
    results = analyse(adata, DESIGN(control=controls), train=False, progress=False)
    assert "MOI: high" in str(results.audit)
    found = results.genes.query("qvalue_screen <= 0.01").set_index(["perturbation", "gene"])
    assert found.index.tolist() == [(f"t{k:02}", f"gene{k}") for k in range(5)]
    np.testing.assert_allclose(found["log2_fold_change"], -1, atol=0.2)
    assert results.hits.loc["t05", "status"] == "no effect found"
    assert (results.hits["status"][:5] == "hit").all()
    assert results.self_check.query("kind == 'control guide'").index.tolist() == controls
    assert results.responders.targets.loc["t01", "efficiency"] > 0.7


def test_targets_that_always_occur_together_are_not_estimable():
    adata, controls = high_moi_screen(together=1)
    status = tl.hits(adata, DESIGN(control=controls))["status"]
    assert sorted(status.index[status == "not estimable"]) == ["t00", "t05"]
    assert (status[["t01", "t02", "t03", "t04"]] == "hit").all()


def test_planned_pairs_stay_whole_unless_asked():
    adata = poisson_screen(np.repeat(["control", "A", "B", "A+B"], 50))
    assert tl.hits(adata, DESIGN()).sort_index().index.tolist() == ["A", "A+B", "B"]
    assert tl.hits(adata, DESIGN(moi="high"))["n_cells"].to_dict() == {"A": 100, "B": 100}


def test_a_table_of_pairs_restricts_the_tests_and_their_adjustment(screen):
    whole = tl.genes(screen, DESIGN()).set_index(["perturbation", "gene"])
    screen.var["id"] = "ENSG" + screen.var_names
    pairs = pd.DataFrame({"target": ["P1T1", " P1T1", "P2T1"], "id": ["ENSGgene1", "ENSGgene7", "ENSGgene1"]})
    table = tl.genes(screen, DESIGN(), pairs=pairs).set_index(["perturbation", "gene"])
    assert sorted(table.index) == [("P1T1", "gene1"), ("P1T1", "gene7"), ("P2T1", "gene1")]
    np.testing.assert_allclose(table["pvalue"], whole["pvalue"][table.index])
    np.testing.assert_allclose(table["qvalue_screen"], stats.false_discovery_control(table["pvalue"]))
    with pytest.raises(ValueError, match="closest are: 'P1T1'"):
        tl.genes(screen, DESIGN(), pairs=pairs.replace("P2T1", "p1t1"))
    with pytest.raises(ValueError, match="lacks: 'ENSGgene700'"):
        tl.genes(screen, DESIGN(), pairs=pairs.replace("ENSGgene7", "ENSGgene700"))


def test_intervals_cover_the_true_fold_changes():
    labels, code = targets(10, 80, 1000)
    rng = np.random.default_rng(0)
    truth = np.vstack([rng.normal(0, 1, (10, 200)) * (rng.random((10, 200)) < 0.2), np.zeros(200)])
    noise = np.log(rng.gamma(1, 1, (len(code), 200)))
    adata = poisson_screen(labels, np.log(2) * truth[code] + noise + rng.normal(-1.5, 1, 200), 200)
    table = tl.genes(adata, DESIGN(**SIZE))
    truth = truth[table["perturbation"].cat.codes, adata.var_names.get_indexer(table["gene"])]
    errors = table[["log2_fold_change", "log2_fold_change_shrunk"]].sub(truth, axis=0).abs()
    assert 0.93 < (errors["log2_fold_change"] < 1.96 * table["standard_error"]).mean() < 0.97
    assert errors["log2_fold_change_shrunk"].mean() < 0.6 * errors["log2_fold_change"].mean()


def test_the_effect_keeps_rising_and_no_pvalue_is_zero():
    effects = []
    for strength in 0.3, 1, 2, 3:
        labels, code = targets(1, 1500, 1500)
        adata = poisson_screen(labels, strength * np.outer(code == 0, np.arange(40) < 5))
        hit = tl.hits(adata, DESIGN(**SIZE)).loc["t00"]
        assert min(hit["pvalue"], tl.genes(adata, DESIGN(**SIZE))["pvalue"].min()) > 0
        effects.append(hit["effect"])
    assert np.diff(effects).min() > 0
    # Five genes with a mean and a variance of 5. Past ten standard deviations, the effect is a lower limit.
    np.testing.assert_allclose(effects[:2], 5 * np.expm1([0.3, 1]), rtol=0.1)


@pytest.mark.parametrize("replicate_key", [None, "donor"])
@pytest.mark.parametrize("magnitude", [1, 1.5, 0.7])
def test_pairs_add_on_the_log_scale(magnitude, replicate_key):
    labels = np.repeat(["control", "A", "B", "A+B"], 400)
    strength = pd.Series(labels).map({"control": 0, "A": 1, "B": 1, "A+B": 2 * magnitude})
    adata = poisson_screen(labels, np.log(0.25) * np.outer(strength, np.arange(100) < 15), 100)
    adata.obs["donor"] = np.arange(1600) % 4
    pair = tl.interactions(adata, DESIGN(replicate_key=replicate_key)).loc["A+B"]
    assert pair["status"] == ("no departure found" if magnitude == 1 else "interaction")
    assert pair["magnitude"] == pytest.approx(magnitude, abs=0.05)
    assert pair["departure"] == pytest.approx(4 * abs(magnitude - 1), abs=0.15)


@pytest.mark.parametrize(("single", "magnitude"), [(0.5, 0.5), (0, np.nan)])
def test_genes_that_only_a_pair_moves_make_no_synergy(single, magnitude):
    labels = np.repeat(["control", "A", "B", "A+B"], 400)
    genes = np.arange(100)
    effect = np.outer(labels != "control", single * (genes < 8)) + np.outer(
        labels == "A+B", 1.5 * (genes > 90)
    )
    pair = tl.interactions(poisson_screen(labels, effect, 100), DESIGN()).loc["A+B"]
    assert pair["status"] == "interaction"
    assert pair["magnitude"] == pytest.approx(magnitude, abs=0.05, nan_ok=True)


def test_a_class_follows_the_probability_and_an_untested_cell_has_none():
    labels = np.repeat(["control", "weak", "few", "null"], [36, 300, 9, 100])
    adata = poisson_screen(labels, 0.5 * np.outer(np.isin(labels, ["weak", "few"]), np.arange(40) < 8))
    tl.responders(adata, DESIGN())
    obs = adata.obs
    assert obs["scident_class"][np.isin(labels, ["few", "null"])].isna().all()
    assert (obs["scident_class_global"] == "KO").equals(
        obs["scident_class_p_ko"].gt(0.5).rename("scident_class_global")
    )
    assert (obs["scident_class"] == "weak KO").sum() > 250


@pytest.mark.slow
def test_interferon_raises_cd74_and_leaves_the_typical_gene_of_monocytes_alone(shared):
    adata = shared("kang2018_ifnb.h5ad")
    adata = adata[adata.obs["cell_type"] == "CD14 Mono"].copy()
    table = tl.genes(adata, DESIGN(replicate_key="donor"))
    common = table["gene"].isin(adata.var_names[np.ravel(adata.X.mean(axis=0)) > 0.1])
    # That is PyDESeq2's median for these genes.
    assert table["log2_fold_change"][common].median() == pytest.approx(0.106, abs=0.05)
    assert (table.set_index("gene").loc[["ISG15", "CD74"], "log2_fold_change"] > 0).all()


@pytest.mark.slow
def test_the_globin_enhancer_raises_no_gene_of_its_panel(shared):
    adata = shared("schraivogel2020_tapseq.h5ad")
    chosen = adata.obs["perturbation"].isin(["control", "HS2"])
    table = tl.genes(adata, DESIGN(batch_key="lane", guide_key="guide"), indices=chosen).query(
        "qvalue <= 0.05"
    )
    assert (table["log2_fold_change"] > 0).sum() <= 3
    assert table["gene"].iloc[0].startswith("HB")
