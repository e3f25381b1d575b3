"""The tests on real cells: in designs drawn at random, without each refinement, and beside R's sceptre."""

import ablations
import any_design
import any_question
import doses
import gene_tests
import numpy as np
import planted
import pytest
import random_experiments
from scipy import stats
from screens import DATA

from scident import analyse, tl

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not DATA.exists(), reason=f"{DATA} does not exist")]


def test_designs_drawn_at_random_give_no_more_false_calls_than_chance():
    table = any_design.survey(range(40))
    assert not table["crashes"].any()
    calls = table[any_design.ANALYSES]
    assert calls.count().all()
    assert (calls.sum() <= stats.binom.isf(0.01, calls.count(), any_design.FDR)).all()
    assert table["true genes"].sum() > 120
    assert table["false genes"].sum() < 0.08 * table["true genes"].sum()


def test_questions_on_designs_drawn_at_random_hold_their_error_rates():
    sums = any_question.survey(range(12)).groupby("measure")[["k", "n"]].sum()
    shares = sums["k"] / sums["n"]
    assert "crashes" not in shares
    assert shares[["any false call", "false discovery rate"]].max() < 0.12
    assert shares["p under 0.05"] < 0.06
    assert shares["coverage"] > 0.9
    assert shares["power"] > 0.2


@pytest.mark.parametrize("name", ablations.ABLATIONS)
def test_each_refinement_is_needed(name):
    kept, removed = ablations.measured(name)
    better, worse = (removed, kept) if ablations.ABLATIONS[name].is_null else (kept, removed)
    assert better >= max(ablations.ABLATIONS[name].gain * worse, 4)


def test_nine_in_ten_of_sceptres_calls_are_repeated():
    theirs = gene_tests.sceptre_calls()
    ours = gene_tests.over_pairs(gene_tests.ours(gene_tests.with_sceptres_covariates())[0], theirs.index)
    assert theirs.sum() == 378
    assert (ours & theirs).sum() >= 0.9 * theirs.sum()
    assert (ours & ~theirs).sum() <= 0.3 * theirs.sum()


def test_thirty_controls_make_no_hit():
    adata = ablations.common(planted.blood(), 2000)[:2030].copy()
    planted.deal(adata, np.random.default_rng(0), 10, 200)
    assert ablations.hits(ablations.unchanged(adata)) == 0


@pytest.mark.parametrize("seed", [233, 364])
def test_a_few_huge_cells_set_neither_the_size_correction_nor_a_covariates_slope(seed):
    draft, rng = any_design.draw(seed)
    assert "outlying cells" in draft.tags
    called = any_design.planted_calls(draft, any_design.plant(rng, draft))
    assert called["false genes"] <= max(3, 0.05 * called["true genes"])


def test_one_donor_with_an_interferon_response_is_no_effect_of_its_arm():
    adata = ablations.common(planted.blood(True, "CD14 Mono"), 2000)
    donor = adata.obs["donor"].astype("category").cat.remove_unused_categories().cat.codes
    adata.obs["donor"] = donor
    adata = adata[(adata.obs["perturbation"] != "control") == (donor == 0)].copy()
    adata.obs["perturbation"] = np.where(adata.obs["donor"] < 4, "case", "control")
    assert ablations.false_genes(ablations.unchanged(adata, replicate_key="donor")) == 0


def test_more_responders_is_an_effect_although_no_kind_of_cell_changed():
    adata = ablations.common(planted.blood(True, "CD14 Mono"), 1500)
    rng = np.random.default_rng(0)
    responds = (adata.obs["perturbation"] != "control").to_numpy()
    chance = np.where(responds, [[0.2], [0.5]], [[0.7], [0.72]])
    draw = rng.random(adata.n_obs)
    adata.obs["perturbation"] = np.select([draw < chance[0], draw < chance[1]], ["control", "T"], "none")
    genes = tl.genes(adata, planted.design(), key_added=None).set_index("gene")
    assert genes.loc["ISG15", "log2_fold_change"] > 1
    assert (genes["qvalue"] <= 0.05).sum() > 500
    assert (genes["qvalue_within"] <= 0.05).sum() < 10


def test_the_order_of_genes_and_cells_and_the_names_of_columns_change_nothing():
    adata = planted.read("papalexi2021_sceptre")[:6000].copy()
    rng = np.random.default_rng(0)
    other = adata[rng.permutation(adata.n_obs), rng.permutation(adata.n_vars)].copy()
    other.obs = other.obs.rename(columns={"replicate": "cell_type_cluster"})
    first, second = (
        analyse(cells, planted.design(guide_key="guide", categorical_covariate_keys=key), train=False)
        for cells, key in [(adata, "replicate"), (other, "cell_type_cluster")]
    )
    hits = [x.hits["pvalue"].sort_index() for x in (first, second)]
    genes = [x.genes.astype({"gene": str}).set_index(gene_tests.KEYS)["pvalue"] for x in (first, second)]
    for pvalues in hits, [x.sort_index() for x in genes]:
        np.testing.assert_allclose(*np.log(pvalues), rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize("layout", ["8 donors, each at every dose", "1 well a dose, each another donor"])
def test_a_drugs_interval_covers_its_ec50(layout):
    covered = 0
    for seed in range(8):
        rng = np.random.default_rng(seed)
        ec50 = np.exp(rng.uniform(np.log(0.1), np.log(3)))
        drug = doses.analysed(doses.mixtures(layout, ec50, rng)[:, :700].copy(), layout).drugs.iloc[0]
        covered += drug["ec50_low"] <= ec50 <= drug["ec50_high"]
    assert covered >= 7


def test_at_high_moi_a_target_that_moves_genes_does_not_seem_to_change_the_mix():
    rng = np.random.default_rng(2)
    draft = random_experiments.high_moi(rng, planted.read("mcfaline2024_gbm_500genes"), tie=0.3)
    random_experiments.groups(rng, draft)
    random_experiments.plant(rng, draft)
    assert tl.abundance(draft.adata(), draft.design, groupby="group")["qvalue"].min() > 0.05


@pytest.mark.parametrize("seed", [11040, 11070, 11273])
def test_neither_one_huge_cell_nor_a_rare_genes_slope_makes_a_call(seed):
    draft = any_design.draw(seed)[0]
    assert (tl.genes(draft.adata(), draft.design)["qvalue"] <= 0.05).sum() <= 1
