"""Where a target acts, and whether it moved cells, on screens whose answer is known."""

import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from hypothesis import given
from hypothesis import strategies as st
from matplotlib import pyplot as plt
from support import DESIGN, poisson_screen

from scident import pl, tl
from scident._stats._robust import cauchy_fit

N_GENES = 160
CYCLE = np.r_[np.full(20, 0.5), np.full(20, -0.5), np.zeros(120)]
TYPE = np.r_[np.zeros(40), np.full(20, 1.2), np.zeros(100)]
CHANGED = [f"gene{j}" for j in range(100, 115)]
TARGETS = ["in a type", "on a gradient", "everywhere", "opposite", "nothing", "moved", "few markers"]


def planted(seed=0, targets=TARGETS, n_cells=300, **obs):
    """Cells with a gradient, and a fifth of another type. Each target does what its name says."""
    rng = np.random.default_rng(seed)
    labels = np.repeat([*targets, "control"], [*[n_cells] * len(targets), 900])
    place = rng.normal(0.6 * (labels == "moved"))
    rare = rng.random(len(labels)) < 0.2
    response = {
        "in a type": 0.8 * rare,
        "on a gradient": 0.8 * (place > 0.84),
        "everywhere": 0.8,
        "opposite": np.where(place > 0, 0.3, -0.43),
    }
    effect = np.outer(place, CYCLE) + np.outer(rare, TYPE) - 1
    for name, size in response.items():
        effect[:, 100:115] += (size * (labels == name))[:, None]
    effect[labels == "few markers", :4] += 1.5
    rows = np.arange(len(labels))
    columns = {name: make(labels, rows) for name, make in obs.items()}
    return poisson_screen(labels, effect, N_GENES, seed, rare=rare, place=place, **columns)


@pytest.fixture(scope="module")
def cells():
    return planted()


@pytest.fixture(scope="module")
def found(cells):
    return tl.heterogeneity(cells, DESIGN())


def test_only_responses_that_depend_on_the_cell_are_called(found):
    called = found.targets.index[found.targets["status"] == "depends on the cell"]
    assert set(called) == {"in a type", "on a gradient", "opposite"}
    assert found.targets["pvalue"][called].max() < 0.005
    assert set(found.genes["perturbation"]) == set(found.cells["perturbation"]) == set(called)


@pytest.mark.parametrize(("target", "markers"), [("in a type", range(40, 60)), ("on a gradient", range(20))])
def test_the_region_is_described_by_its_markers_genes_and_size(cells, found, target, markers):
    row = found.targets.loc[target]
    assert set(row["markers"].split(", ")) <= {f"gene{j}" for j in markers}
    assert row["share_responding"] == pytest.approx(0.2, abs=0.1)
    assert row["strength"] == pytest.approx(0.8 / np.log(2), rel=0.3)
    assert row["strength_elsewhere"] < 0.3
    genes = found.genes.query("perturbation == @target and group == 'responding' and qvalue < 0.01")
    assert set(CHANGED) <= set(genes["gene"])
    assert len(genes) <= len(CHANGED) + 2
    own = found.cells[found.cells["perturbation"] == target].set_index("cell")
    truth = (cells.obs["rare"] if target == "in a type" else cells.obs["place"] > 0.84)[own.index]
    assert np.corrcoef(own["response"], truth)[0, 1] > 0.6


@pytest.mark.parametrize("fault", ["outlying cells", "half the depth", "one donor"])
def test_no_region_is_called_for(fault):
    targets = ["everywhere", "nothing"]
    adata = planted(1, targets, donor=lambda _, rows: rows % 4)
    rng = np.random.default_rng(0)
    treated = (adata.obs["perturbation"] != "control").to_numpy()
    adata.X = rng.binomial(adata.X.astype(int), 0.1).astype(np.float32)
    design = DESIGN()
    if fault == "outlying cells":
        for row in 5, 305, 700:
            adata.X[row, rng.choice(N_GENES, 10)] += 300
    elif fault == "half the depth":
        adata.X[treated] = rng.binomial(adata.X[treated].astype(int), 0.5)
    else:
        adata.X[treated & adata.obs["rare"] & (adata.obs["donor"] == 0), 120:140] += 3
        design = DESIGN(replicate_key="donor")
    assert tl.heterogeneity(adata, design).targets["pvalue"].min() > 0.02


def test_cells_that_escape_a_broad_response_at_random_are_no_region(shared):
    adata = shared("kang2018_ifnb.h5ad")
    adata = adata[adata.obs["cell_type"] == "CD14 Mono"]
    counts = adata.X[:, np.argsort(-adata.X.getnnz(axis=0), kind="stable")[:1000]].toarray().astype(int)
    untreated = adata.obs["is_control"].to_numpy()
    # Interferon's own changes, in nearly every gene, are planted in 30% of the target's cells.
    ratio = np.clip(counts[~untreated].mean(axis=0) / (counts[untreated].mean(axis=0) + 0.02), 0.06, 3)
    rank = np.random.default_rng(0).permutation(untreated.sum())
    kept = np.where(rank[:, None] < 180, ratio, 1) / np.maximum(ratio, 1)
    obs = pd.DataFrame({"perturbation": np.where(rank < 600, "KO", "control")}).rename(index=str)
    screen = AnnData(np.random.default_rng(1).binomial(counts[untreated], kept).astype(np.float32), obs)
    assert tl.heterogeneity(screen, DESIGN(), fdr=1e-9).targets["pvalue"].item() > 0.05


@pytest.mark.parametrize("fault", ["ambient RNA", "totals that hold the response", "escape on a panel"])
def test_in_blood_no_region_is_called_for(shared, fault):
    adata = shared("kang2018_ifnb.h5ad")
    adata = adata[adata.obs["is_control"]][::3]
    adata = adata[:, np.argsort(-adata.X.getnnz(axis=0), kind="stable")[:400]]
    rng = np.random.default_rng(0)
    counts = adata.X.toarray().astype(int)
    treated = rng.random((len(counts), 1)) < 0.5
    design = DESIGN()
    if fault == "ambient RNA":
        counts += rng.poisson(0.05 * treated * counts.mean(axis=0))
    elif fault == "totals that hold the response":
        counts = rng.binomial(counts, np.where(~treated & adata.var_names.isin(["FTH1", "FTL"]), 0.25, 1))
        design = DESIGN(size_factor_key="total")
    else:
        responds = treated & (rng.random(treated.shape) < 0.5)
        counts = rng.binomial(counts[:, 100:200], np.where(responds == (np.arange(100) % 2), 0.25, 1))
    obs = pd.DataFrame({"perturbation": np.where(treated[:, 0], "KO", "control"), "total": counts.sum(1)})
    screen = AnnData(counts.astype(np.float32), obs.rename(index=str))
    assert tl.heterogeneity(screen, design, fdr=1e-9).targets["pvalue"].item() > 0.05


def test_a_change_in_the_mix_of_types_is_no_region():
    adata = planted(5, ["nothing"], 1500)
    is_kept = adata.obs["rare"] | (adata.obs["perturbation"] == "control") | (np.arange(adata.n_obs) % 4 == 0)
    assert tl.heterogeneity(adata[is_kept].copy(), DESIGN()).targets["pvalue"].item() > 0.05


def test_a_cell_type_that_is_a_covariate_is_still_a_region():
    found = tl.heterogeneity(planted(4, ["in a type"]), DESIGN(categorical_covariate_keys="rare"))
    assert set(found.markers["gene"]) == {f"gene{j}" for j in range(40, 60)}


def test_a_target_that_cannot_be_asked_says_why():
    adata = planted(
        2, ["in a type", "nothing"], donor=lambda labels, rows: rows % np.where(labels == "nothing", 2, 6)
    )
    table = tl.heterogeneity(adata, DESIGN(replicate_key="donor")).targets
    assert table["status"].to_dict() == {"in a type": "depends on the cell", "nothing": "few replicates"}
    assert table["unit"]["in a type"] == "replicate"
    small = tl.heterogeneity(adata[270:], DESIGN(), perturbations="in a type")
    assert small.targets["status"].to_dict() == {"in a type": "few cells"}
    assert small.genes.empty
    with pytest.raises(ValueError, match="perturbations"):
        tl.heterogeneity(adata, DESIGN(), perturbations="absent")


def test_a_shift_is_named_by_its_markers_and_a_response_in_a_few_of_them_is_none(cells):
    table = tl.shifts(cells, DESIGN())
    assert [*table.index[table["status"] == "shift"]] == ["moved"]
    row = table.loc["moved"]
    place = cells.obs.groupby("perturbation")["place"].mean()
    assert row["shift"] == pytest.approx(place["moved"] - place["control"], abs=0.12)
    assert row["share"] > 0.9
    assert set(row["toward"].split(", ")) <= {f"gene{j}" for j in range(20)}
    assert set(row["away_from"].split(", ")) <= {f"gene{j}" for j in range(20, 40)}
    ax = pl.shifts(table)
    assert ax.lines[0].get_xdata() == pytest.approx([row["shift"]])
    plt.close(ax.figure)


def test_donors_that_differ_along_a_gradient_are_no_shift():
    adata = planted(3, ["nothing"], 900)
    obs = adata.obs
    # Six donors, each with cells of its own part of the gradient. The treated ones lie a little further.
    obs["donor"] = pd.qcut(obs["place"] + np.random.default_rng(0).normal(size=len(obs)), 6, labels=False)
    obs["perturbation"] = np.where(obs["donor"] % 2, "nothing", "control")
    assert tl.shifts(adata, DESIGN())["status"].item() == "shift"
    assert tl.shifts(adata, DESIGN(replicate_key="donor"))["status"].item() == "no shift found"


def test_controls_that_vary_in_nothing_have_no_gradient():
    table = tl.shifts(poisson_screen(np.repeat(["A", "control"], 300)), DESIGN())
    assert table["status"].item() == "no gradient"


@given(st.integers(0, 10_000))
def test_the_robust_fit_is_near_least_squares_without_the_outliers(seed):
    rng = np.random.default_rng(seed)
    columns = rng.normal(size=(400, 2))
    change = columns @ [0.3, -0.2] + rng.normal(0, 0.1, 400)
    clean = np.linalg.lstsq(columns[20:], change[20:])[0]
    change[:20] += 5 * np.sign(columns[:20, 0])
    fitted, errors = cauchy_fit(columns, change, np.full(400, 0.01))
    np.testing.assert_allclose(fitted, clean, atol=0.006)
    np.testing.assert_allclose(errors, 0.1 / np.sqrt(380), rtol=0.35)


def test_maps_keep_clusters_apart_place_every_cell_and_are_drawn(cells, found):
    adata = cells[:1200].copy()
    rng = np.random.default_rng(0)
    adata.obsm["X_scident_background"] = rng.normal(8 * adata.obs[["rare"]].to_numpy(), size=(1200, 4))
    with pytest.raises(ValueError, match=r"tl\.embed"):
        tl.maps(adata)
    adata.obsm["X_scident_salient"] = np.zeros((1200, 1))
    tl.maps(adata, max_cells=150)
    places = adata.obsm["X_scident_background_map"]
    centres = pd.DataFrame(places).groupby(adata.obs["rare"].to_numpy()).mean().to_numpy()
    assert (np.linalg.norm(places[:, None] - centres, axis=2).argmin(axis=1) == adata.obs["rare"]).all()
    assert adata.uns["scident_maps"] == {"n_sampled": 150}

    def drawn(ax):
        plt.close(ax.figure)
        return ax.collections[1]

    picked = drawn(pl.cells(adata, "perturbation", highlight="everywhere")).get_offsets()
    assert sorted(picked[:, 0]) == sorted(places[adata.obs["perturbation"] == "everywhere", 0])
    assert sorted(drawn(pl.cells(adata, "place", block="salient")).get_array()) == sorted(adata.obs["place"])
    own = found.cells.query("perturbation == 'in a type' and cell in @adata.obs_names")
    assert sorted(drawn(pl.heterogeneity(adata, found, "in a type")).get_array()) == sorted(own["response"])


def test_kang_s_monocytes_respond_most_with_no_annotation(shared):
    adata = shared("kang2018_ifnb.h5ad")[::4, ::3].copy()
    found = tl.heterogeneity(adata, DESIGN(replicate_key="donor"))
    types = adata.obs["cell_type"][found.cells["cell"]].to_numpy()
    assert found.cells["response"].groupby(types).mean().nlargest(2).index.sort_values().tolist() == [
        "CD14 Mono",
        "DC",
    ]
