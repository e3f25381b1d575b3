"""Activities are free of the noise that the weights were fitted to. All targets share the controls'."""

from dataclasses import replace

import anndata
import numpy as np
import pytest
from support import DESIGN, poisson_screen, quick_model

from scident import analyse, tl
from scident._effects import Engine
from scident._frame import regress
from scident._screen import Screen
from scident.model import Frame

N_GENES = 400
N_IDLE = 6


def broad(seed, activities=(1.0,), n_controls=40, n_cells=40, size=0.15):
    """Half of the genes move a little. The weights are the same for every seed."""
    weights = np.random.default_rng(0).normal(0, size, N_GENES) * (np.arange(N_GENES) % 2)
    names = [f"active{k}" for k in range(len(activities))] + [f"idle{k}" for k in range(N_IDLE)]
    sizes = [n_cells] * len(names) + [n_controls]
    labels = np.repeat([*names, "control"], sizes)
    switched = np.repeat([*activities, *[0] * N_IDLE, 0], sizes)
    day = np.arange(len(labels)) % 2
    return poisson_screen(labels, np.outer(switched, weights), N_GENES, seed, day=day.astype(str))


def idle_scores(activities):
    rows = activities[activities["perturbation"].str.startswith("idle")]
    return (rows["activity"] / rows["standard_error"]).to_numpy()


@pytest.mark.parametrize("groupby", [None, "day"])
def test_idle_targets_do_not_share_the_controls_noise_with_the_weights(groupby):
    found = [tl.programmes(broad(seed), DESIGN(), groupby=groupby, halves=False) for seed in range(6)]
    scores = np.concatenate([idle_scores(x.activities) for x in found])
    assert len(scores) >= 6 * N_IDLE
    assert abs(scores.mean()) < 0.7
    assert scores.std() < 1.4
    assert all(x.overview()["targets"].iloc[0].count("active0") == 1 for x in found)
    assert np.mean([x.targets.loc["active0"] for x in found]) == pytest.approx(1, abs=0.05)


def test_nor_do_they_in_a_model():
    scores = []
    for seed in range(4):
        adata = broad(seed)
        scores += [*idle_scores(tl.programmes(adata, quick_model(adata), halves=False).activities)]
    assert abs(np.mean(scores)) < 0.8


def several_in_a_cell(seed, of_stress=0):
    """A quarter of the cells carry each target, whatever else they carry."""
    weights = np.random.default_rng(0).normal(0, 0.15, N_GENES) * (np.arange(N_GENES) % 2)
    names = np.array(["active0", *(f"idle{k}" for k in range(N_IDLE))])
    carried = np.random.default_rng(seed).random((500, len(names))) < 0.25
    labels = ["+".join(names[cell]) or "control" for cell in carried]
    stress = np.random.default_rng(seed + 100).normal(size=len(labels))
    changes = np.outer(carried[:, 0] + of_stress * stress, weights)
    return poisson_screen(labels, changes, N_GENES, seed, stress=stress), weights / np.log(2)


def test_at_high_moi_a_programme_is_no_background():
    design = DESIGN(moi="high")
    scores, shares = [], []
    for seed in range(6):
        adata, truth = several_in_a_cell(seed)
        found = tl.programmes(adata, design, halves=False)
        scores += [*idle_scores(found.activities)]
        factors = found.frame.programmes
        weights = factors.weights["salient_1"].to_numpy()
        again = regress(Engine(Screen(several_in_a_cell(seed + 50)[0], design)), factors)[0]
        shares.append(again.loc["active0", "salient_1"] / (weights @ truth / (weights @ weights)))
    assert abs(np.mean(scores)) < 0.4
    assert 0.6 < np.std(scores) < 1.3
    assert np.mean(shares) == pytest.approx(1, abs=0.1)


def crowded_library(size, of_a_guide, n_control_guides, n_targets=50):
    """High MOI, with as many active targets as idle ones. Any guide may switch their programme."""
    rng = np.random.default_rng(0)
    weights = rng.normal(0, size, 200) * (np.arange(200) % 4 == 0)
    targets = np.array(
        [f"{kind}{k}" for kind in ("active", "idle") for k in range(n_targets)]
        + ["control"] * n_control_guides
    )
    carried = rng.random((4000, len(targets))) < 1.8 / len(targets)
    carried = carried[carried.any(axis=1)]
    labels = ["+".join(targets[cell & (targets != "control")]) or "control" for cell in carried]
    guides = ["+".join(f"{targets[k]}_{k}" for k in np.flatnonzero(cell)) for cell in carried]
    switched = carried[:, :n_targets].sum(axis=1) + of_a_guide * carried.sum(axis=1)
    return poisson_screen(labels, np.outer(switched, weights), len(weights), guide=guides)


@pytest.mark.parametrize("library", [(0.08, 0, 20), (0.15, -0.5, 20), (0.08, 0, 2)])
def test_control_guides_say_what_no_activity_is_if_half_of_a_library_has_some(library):
    """Taking up guides may itself switch the programme, so that the active targets seem unchanged."""
    adata = crowded_library(*library)
    scores = idle_scores(tl.programmes(adata, DESIGN(moi="high", guide_key="guide"), halves=False).activities)
    assert len(scores) == 50
    assert abs(scores.mean()) < 0.7


def test_one_control_guide_widens_the_intervals_by_what_it_shows():
    adata = crowded_library(0.15, -0.5, 1)
    scores = idle_scores(tl.programmes(adata, DESIGN(moi="high", guide_key="guide"), halves=False).activities)
    assert len(scores) == 50
    assert np.mean(np.abs(scores) > 1.96) < 0.1


@pytest.mark.parametrize(("n_control_guides", "n_faulty", "n_excluded"), [(10, 3, 3), (1, 1, 0)])
def test_control_guides_that_are_excluded_or_alone_do_not_say_it(n_control_guides, n_faulty, n_excluded):
    """The faulty control guides switch the programme of the one active target."""
    rng = np.random.default_rng(0)
    weights = rng.normal(0, 0.3, 200) * (np.arange(200) % 4 == 0)
    targets = np.array(["active", *(f"idle{k}" for k in range(29)), *["control"] * n_control_guides])
    names = np.array([f"{target}_{k}" for k, target in enumerate(targets)])
    carried = rng.random((4000, len(targets))) < 0.05
    labels = ["+".join(targets[cell & (targets != "control")]) or "control" for cell in carried]
    guides = ["+".join(names[cell]) for cell in carried]
    changes = np.outer(carried[:, [0, *range(-n_faulty, 0)]].sum(axis=1), weights)
    adata = poisson_screen(labels, changes, len(weights), guide=guides)
    design = DESIGN(moi="high", guide_key="guide", excluded_guides=[*names[::-1][:n_excluded]])
    found = tl.programmes(adata, design, halves=False).targets["salient_1"]
    assert abs(found.filter(like="idle").mean() / found["active"]) < 0.05


def test_a_covariate_along_a_programme_is_no_background():
    shares = []
    for seed in range(3):
        adata, truth = several_in_a_cell(seed, of_stress=0.5)
        found = tl.programmes(adata, DESIGN(moi="high", continuous_covariate_keys=["stress"]), halves=False)
        weights = found.frame.programmes.weights["salient_1"].to_numpy()
        shares.append(found.targets.loc["active0", "salient_1"] / (weights @ truth / (weights @ weights)))
    assert np.mean(shares) == pytest.approx(1, abs=0.1)


def test_only_the_fitted_cells_are_corrected(tmp_path):
    adata = broad(0)
    Frame.fit(adata, DESIGN()).save(tmp_path / "frame.json")
    factors = Frame.load(tmp_path / "frame.json").programmes

    def correction(cells):
        engine = Engine(Screen(cells, DESIGN()))
        return (regress(engine, replace(factors, overfit=None))[0] - regress(engine, factors)[0]).iloc[:, 0]

    assert (correction(adata[::-1].copy()) > 0.05).all()
    assert (correction(broad(1)) == 0).all()
    others = poisson_screen(adata.obs["perturbation"].to_numpy(), n_genes=5, seed=9)
    others.var_names = [*"vwxyz"]
    wider = anndata.concat([others, adata[:, ::-1]], axis=1, merge="first")
    np.testing.assert_allclose(correction(wider), correction(adata), rtol=0.03)


@pytest.mark.parametrize("seed", range(3))
def test_few_controls_neither_lose_a_programme_nor_shift_its_activities(seed):
    adata = broad(seed, (1, 0.7, 0.4), n_controls=15, n_cells=100, size=0.25)
    found = tl.programmes(adata, DESIGN(), halves=False)
    np.testing.assert_allclose(found.targets["salient_1"].filter(like="active"), [1, 0.7, 0.4], atol=0.08)
    np.testing.assert_allclose(found.frame.means.iloc[2, 0] / found.frame.means.iloc[0, 0], 0.4, atol=0.1)


def test_small_effects_of_single_targets_make_no_programmes():
    rng = np.random.default_rng(0)
    weights = rng.normal(0, 0.6, (2, 100)) * (np.arange(100) // 20 == [[0], [1]])
    activities = np.pad(np.kron(np.eye(2), [[1], [0.8], [0.6], [0.4]]), ((0, 9), (0, 0)))
    effects = activities @ weights + np.pad(rng.normal(0, 0.04, (16, 100)), ((0, 1), (0, 0)))
    sizes = [400] * 16 + [1200]
    labels = np.repeat([*(f"target{k}" for k in range(16)), "control"], sizes)
    adata = poisson_screen(labels, np.repeat(effects, sizes, axis=0), 100)
    assert Frame.fit(adata, DESIGN()).n_axes in (2, 3)


def test_a_target_has_no_activity_in_a_programme_of_its_own_gene():
    """Four targets raise gene0 alone, and it is one of them."""
    labels = np.repeat(["gene0", "A", "B", "C", "control"], 200)
    adata = poisson_screen(labels, np.outer(labels != "control", np.arange(40) == 0) * 1.5)
    targets = tl.programmes(adata, DESIGN(), halves=False).targets["salient_1"]
    np.testing.assert_allclose(targets[["A", "B", "C"]], 1, atol=0.1)
    assert np.isnan(targets["gene0"])


def test_the_report_lists_a_cluster_that_has_no_activity(tmp_path):
    labels = np.repeat(["gene0", "gene0+idle1", "gene0+idle2", "A", "B", "idle1", "idle2", "control"], 150)
    change = np.select([np.char.startswith(labels, "gene0"), np.isin(labels, ["A", "B"])], [2, -1])
    results = analyse(poisson_screen(labels, np.outer(change, np.arange(40) == 0)), DESIGN(), train=False)
    assert results.programmes.targets.groupby(results.programmes.cluster_names).count().min(axis=None) == 0
    results.write(tmp_path)
    assert "gene0+idle1" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_an_idle_target_does_not_lead_a_programme_of_its_own_gene():
    labels = np.repeat(["gene0", "A", "B", "C", "control"], 200)
    change = np.outer(np.isin(labels, ["A", "B", "C"]), np.arange(40) == 0) * 1.5
    for seed in range(4):
        found = tl.programmes(poisson_screen(labels, change, seed=seed), DESIGN(), halves=False)
        assert sorted(found.overview()["targets"].iloc[0].split(", ")) == ["A", "B", "C"]


@pytest.mark.parametrize("groupby", [None, "day"])
@pytest.mark.parametrize("truth", [0, 1])
def test_a_target_is_measured_by_the_weak_rest_of_a_programme_of_its_own_gene(truth, groupby):
    """Beside gene0, which it raises, the programme has twenty genes that move by a tenth."""
    labels = np.repeat(["gene0", "A", "B", "C", "control"], 200)
    weights = np.r_[1.5, np.tile([0.1, -0.1], 10), np.zeros(N_GENES - 21)]
    changes = np.outer(np.repeat([truth, 1, 1, 1, 0], 200), weights)
    changes[labels == "gene0", 0] = 1.5
    day = (np.arange(len(labels)) % 2).astype(str)
    scores = []
    for seed in range(10):
        adata = poisson_screen(labels, changes, N_GENES, seed, day=day)
        table = tl.programmes(adata, DESIGN(), groupby=groupby, halves=False).activities
        is_own = table["perturbation"] == "gene0"
        error = table["activity"][is_own] - truth * table["activity"][~is_own].mean()
        scores += [*(error / table["standard_error"][is_own])]
    assert abs(np.mean(scores)) < 0.7
    assert np.abs(scores).max() < 3
