import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from support import DESIGN

from scident._effects import composition
from scident._screen import Layout

SHARES = np.array([0.35, 0.25, 0.2, 0.12, 0.08])
GROWN = 0


def run(labels, kind, obs=None, **design):
    obs = pd.DataFrame({"perturbation": labels, **(obs or {})}).rename(index=str)
    layout = Layout(AnnData(obs=obs), DESIGN(**design))
    return composition(layout, np.asarray(kind)[layout.rows])


def from_counts(counts, **design):
    """``counts`` is labels by strata by kinds, with the controls first."""
    counts = np.asarray(counts)
    label, stratum, kind = np.repeat(np.indices(counts.shape).reshape(3, -1), counts.ravel(), axis=1)
    names = np.array(["control", *(f"T{k:03}" for k in range(1, len(counts)))])
    return run(names[label], kind, {"stratum": stratum}, **design)


def draw(rng, log_change):
    return (np.log(SHARES) + log_change + rng.gumbel(size=np.shape(log_change))).argmax(axis=1)


def pool(n_targets=120, n_cells=120, n_controls=6000):
    """Return labels, and log changes in which the first 20 targets triple one kind."""
    code = np.r_[np.repeat(np.arange(n_targets), n_cells), np.full(n_controls, n_targets)]
    names = np.array([*(f"T{k:03}" for k in range(n_targets)), "control"])
    return names[code], np.outer(code < 20, np.eye(len(SHARES))[GROWN]) * np.log(3)


def assert_sound(tests, power=0.85):
    assert (tests.pvalue[:20, GROWN] < 0.05).mean() >= power
    assert tests.change[:20, GROWN].mean() == pytest.approx(np.log(3), abs=0.25)
    assert 0.01 < (tests.pvalue[20:] < 0.05).mean() < 0.085
    assert (tests.any_type[20:] < 0.05).mean() < 0.11


def test_two_kinds_give_the_odds_ratio_and_score_of_mantel_and_haenszel():
    tables = pytest.importorskip("statsmodels.stats.contingency_tables")
    counts = np.array([[[300, 700], [500, 100], [90, 90]], [[80, 120], [260, 40], [35, 25]]])
    theirs = tables.StratifiedTable([counts[::-1, stratum] for stratum in range(3)])
    tests = from_counts(counts, batch_key="stratum")
    assert tests.change[0] == pytest.approx([theirs.logodds_pooled, -theirs.logodds_pooled])
    assert np.sqrt(tests.variance[0]) == pytest.approx(theirs.logodds_pooled_se, rel=0.03)
    assert tests.pvalue[0] == pytest.approx(theirs.test_null_odds().pvalue, rel=0.25)
    assert tests.any_type[0] == pytest.approx(tests.pvalue[0, 0])


@pytest.mark.parametrize(("n_cells", "share"), [(10, 0.02), (10, 0.35), (30, 0.1), (200, 0.02)])
def test_the_tails_of_few_cells_hold_against_the_exact_distribution(n_cells, share):
    seen = np.arange(min(n_cells, 25) + 1)
    controls = [round(5000 * share), round(5000 * (1 - share))]
    tests = from_counts(np.vstack([controls, np.c_[seen, n_cells - seen]])[:, None])
    exact = stats.hypergeom(5000 + n_cells, controls[0] + seen, n_cells)
    fisher = np.minimum(2 * np.minimum(exact.cdf(seen), exact.sf(seen - 1)), 1)
    middle = 2 * (np.minimum(exact.cdf(seen), exact.sf(seen - 1)) - exact.pmf(seen) / 2)
    pvalue = tests.pvalue[:, 0]
    assert (pvalue > middle / 3)[middle > 1e-8].all()
    assert (pvalue < 5 * fisher)[fisher > 1e-4].all()
    assert np.isfinite([tests.change, tests.variance]).all()
    assert tests.change[0, 0] <= 0


def test_one_kinds_growth_is_not_the_fall_of_the_others():
    tests = from_counts([[[3500, 2500, 2000, 1200, 800]], [[4 * 350, 250, 200, 120, 80]]])
    assert tests.change[0] == pytest.approx([np.log(4), 0, 0, 0, 0], abs=1e-6)
    assert (tests.share[0, 1:] < tests.share_control[0, 1:] / 2).all()
    assert tests.pvalue[0, 0] < 1e-50
    assert (tests.pvalue[0, 1:] > 0.99).all()


def test_a_kind_that_vanishes_is_found_beside_one_that_grows():
    tests = from_counts([[[3500, 2500, 2000, 1200, 800]], [[3 * 350, 250, 200, 120, 0]]])
    assert tests.unchanged[0].tolist() == [False, True, True, True, False]
    assert tests.change[0, 4] < -4
    assert tests.pvalue[0, 4] < 1e-10


def test_lanes_with_other_mixes_are_no_change():
    rng = np.random.default_rng(0)
    labels, change = pool()
    lane = (rng.random(len(labels)) < np.where(labels == "control", 0.25, 0.75)) * 1
    kind = draw(rng, change + np.outer(lane, [0, 1, -1, 0.5, 0]))
    assert_sound(run(labels, kind, {"lane": lane}, batch_key="lane"))
    assert (run(labels, kind).any_type[20:] < 0.05).mean() > 0.5


def test_a_covariate_that_goes_with_kind_and_label_is_no_change():
    rng = np.random.default_rng(0)
    labels, change = pool()
    covariate = rng.normal(size=len(labels)) + (labels != "control")
    kind = draw(rng, change + np.outer(covariate, [0, 0.8, -0.6, 0, 0.3]))
    assert_sound(run(labels, kind, {"x": covariate}, continuous_covariate_keys="x"))
    assert (run(labels, kind).any_type[20:] < 0.05).mean() > 0.5


@pytest.mark.parametrize("unit", ["guide", "paired", "unpaired"])
def test_units_that_differ_are_no_change(unit):
    rng = np.random.default_rng(0)
    labels, change = pool(n_cells=600, n_controls=9000)
    is_control = labels == "control"
    part = rng.integers(np.where(is_control & (unit != "paired"), 30, 6))
    sample = pd.factorize(labels)[0] * 30 + part
    change += rng.normal(0, 0.3, (sample.max() + 1, len(SHARES)))[sample]
    if unit == "paired":
        change += rng.normal(0, 0.5, (6, len(SHARES)))[part]
    kind = draw(rng, change)
    design = {"guide_key" if unit == "guide" else "replicate_key": "unit"}
    tests = run(labels, kind, {"unit": part if unit == "paired" else sample}, **design)
    assert tests.unit == ("guide" if unit == "guide" else "replicate")
    assert_sound(tests)
    assert (run(labels, kind).pvalue[20:] < 0.05).mean() > 0.12


def test_with_many_cells_paired_donors_give_about_the_t_test_of_their_log_odds():
    rng = np.random.default_rng(0)
    log_odds = rng.normal(0, 0.7, 12) + np.outer([0, 1], rng.normal(0.3, 0.4, 12))
    first = np.round(3000 / (1 + np.exp(-log_odds))).astype(int)
    tests = from_counts(np.stack([first, 3000 - first], axis=-1), replicate_key="stratum")
    differences = log_odds[1] - log_odds[0]
    assert tests.change[0, 0] == pytest.approx(differences.mean(), abs=0.01)
    assert np.sqrt(tests.variance[0, 0]) == pytest.approx(stats.sem(differences), rel=0.15)
    assert np.log(tests.pvalue[0, 0] / stats.ttest_1samp(differences, 0).pvalue) == pytest.approx(0, abs=0.7)


def test_the_donors_age_is_no_change():
    rng = np.random.default_rng(0)
    donor = np.repeat(np.arange(24), 500)
    treated = donor < 12
    age = rng.normal(size=24)[donor] + 1.5 * treated
    noise = rng.normal(0, 0.1, (24, len(SHARES)))[donor]
    kind = draw(rng, noise + np.outer(age, [0, 0, 0.6, 0, 0]) + np.outer(treated, [0, 0, 0, 1, 0]))
    inputs = np.where(treated, "drug", "control"), kind, {"donor": donor, "age": age}
    tests = run(*inputs, replicate_key="donor", continuous_covariate_keys="age")
    assert (tests.pvalue[0] < 0.01).tolist() == [False, False, False, True, False]
    assert run(*inputs, replicate_key="donor").pvalue[0, 2] < 0.01


def test_at_high_moi_neither_uptake_nor_a_companion_is_a_change():
    rng = np.random.default_rng(0)
    kind = draw(rng, np.zeros((12_000, len(SHARES))))
    chance = np.full((len(kind), 60), 0.05) * np.where(kind == 1, 1.6, 1)[:, None]
    chance[kind == 3, 0] *= 3
    carried = rng.random(chance.shape) < chance
    carried[:, 1] |= carried[:, 0] & (rng.random(len(kind)) < 0.5)
    names = np.array([f"T{k:02}" for k in range(60)])
    tests = run(["+".join(names[row]) or "control" for row in carried], kind, moi="high")
    assert tests.pvalue[0, 3] < 1e-10
    assert tests.any_type[1] > 0.01
    assert (tests.pvalue[2:, 1] < 0.05).mean() < 0.12


def test_cells_of_no_kind_are_as_if_absent():
    rng = np.random.default_rng(0)
    labels, change = pool(n_targets=3, n_cells=60, n_controls=300)
    kind = draw(rng, change)
    kind[:55] = -1
    kind[rng.random(len(kind)) < 0.2] = -1
    donor = rng.integers(3, size=len(kind))
    whole = run(labels, kind, {"donor": donor}, replicate_key="donor")
    kept = kind >= 0
    part = run(labels[kept], kind[kept], {"donor": donor[kept]}, replicate_key="donor")
    assert whole.status.tolist() == ["few cells", "ok", "ok"]
    assert np.isnan(whole.pvalue[0]).all()
    np.testing.assert_allclose(whole.pvalue, part.pvalue)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(0, 10**6), st.integers(1, 5), st.sampled_from(["batch_key", "replicate_key"]))
def test_any_sparse_table_gives_finite_answers(seed, n_kinds, role):
    rng = np.random.default_rng(seed)
    shape = 4, 3, n_kinds
    counts = rng.poisson(np.exp(rng.normal(2, 1.5, shape))) * (rng.random(shape) < 0.6)
    counts[:2, :2, 0] += 6
    tests = from_counts(counts, **{role: "stratum"})
    tested = tests.status == "ok"
    assert np.isfinite([tests.change[tested], tests.variance[tested]]).all()
    assert ((tests.pvalue[tested] > 0) & (tests.pvalue[tested] <= 1)).all()
    assert np.isnan(tests.any_type).tolist() == (~tested).tolist()
    np.testing.assert_allclose([tests.share[tested].sum(axis=1), tests.share_control[tested].sum(axis=1)], 1)
