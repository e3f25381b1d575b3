"""Effects by group, and changes in the mix of cell types."""

import anndata
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics import adjusted_rand_score
from support import DESIGN, poisson_screen

from scident import tl
from scident._effects import Engine, heterogeneity
from scident._screen import Screen

N_GENES = 120
TYPES = np.array(["T", "mono", "B"])
PROFILES = np.random.default_rng(0).normal(0, 0.7, (3, N_GENES))
RESPONSE = np.r_[np.resize([0.6, -0.6], 12), np.zeros(N_GENES - 12)]
RESPONDING = [f"gene{j}" for j in range(12)]


def blood(targets, controls=(300, 200, 100), seed=0):
    """Each target has its numbers of the three types, and the strength of the response in each."""
    rows = [
        (label, kind, strength)
        for label, (sizes, strengths) in {"control": (controls, 0), **targets}.items()
        for kind, (n, strength) in enumerate(zip(sizes, np.broadcast_to(strengths, 3), strict=True))
        for _ in range(n)
    ]
    label, kind, strength = map(np.array, zip(*rows, strict=True))
    log_fold = PROFILES[kind] + strength[:, None] * RESPONSE
    return poisson_screen(label, log_fold, N_GENES, seed, cell_type=TYPES[kind])


def called(genes, target, column="qvalue"):
    return set(genes["gene"][(genes["perturbation"] == target) & (genes[column] <= 0.05)])


@pytest.fixture(scope="module")
def mixes():
    return blood(
        {
            "mix": ((60, 210, 30), 0),
            "within": ((150, 100, 50), 1),
            "both": ((60, 210, 30), 1),
            "null": ((150, 100, 50), 0),
        }
    )


@pytest.mark.parametrize("cell_type_key", [None, "cell_type"])
def test_the_total_effect_is_the_answer_and_the_change_within_types_stands_beside_it(mixes, cell_type_key):
    engine = Engine(Screen(mixes, DESIGN(cell_type_key=cell_type_key)))
    hits = tl.hits(mixes, engine).loc[["mix", "within", "both", "null"]]
    assert hits["status"].tolist() == ["hit", "hit", "hit", "no effect found"]
    assert hits["change"].tolist() == ["mix", "within kinds", "both", None]
    assert hits["mix_share"][["mix", "within"]].tolist() == [1, 0]
    assert 0.3 < hits.loc["both", "mix_share"] < 0.95

    genes = tl.genes(mixes, engine, key_added=None)
    assert len(called(genes, "mix")) > N_GENES / 2
    assert not called(genes, "mix", "qvalue_within")
    assert set(RESPONDING) <= called(genes, "both", "qvalue_within")
    assert len(called(genes, "both", "qvalue_within")) <= 14
    of_mix = genes[genes["perturbation"] == "mix"].set_index("gene").loc[mixes.var_names]
    rates = np.exp(PROFILES)
    truth = np.log2([0.2, 0.7, 0.1] @ rates / ([1 / 2, 1 / 3, 1 / 6] @ rates))
    assert np.std(of_mix["log2_fold_change_mix"] - truth) < 0.2 * truth.std()


@pytest.mark.parametrize("escaped", [(0, 0, 0), (450, 300, 150)])
def test_a_few_controls_that_look_perturbed_do_not_cost_the_effect(escaped):
    adata = blood({"A": ((150, 100, 50), 4), "stray": ((15, 10, 5), 4), "escaped": (escaped, 0)})
    adata.obs["perturbation"] = adata.obs["perturbation"].replace({"stray": "control", "escaped": "A"})
    assert set(RESPONDING) <= called(tl.genes(adata, DESIGN()), "A")
    assert tl.hits(adata, DESIGN()).loc["A", "status"] == "hit"


def test_an_annotation_tells_types_that_no_gap_parts():
    labels = np.repeat(["control", "A"], 300)
    types = np.repeat(["naive", "memory", "naive", "memory"], [150, 150, 250, 50])
    adata = poisson_screen(labels, plate=types)
    assert tl.hits(adata, DESIGN(cell_type_key="plate")).loc["A", "status"] == "change of mix"
    assert tl.hits(adata, DESIGN()).loc["A", "status"] == "no effect found"


def test_a_type_that_the_controls_lack_is_a_hit_and_a_change_of_mix_if_it_is_named():
    adata = blood({"A": ((150, 100, 100), 0)}, controls=(300, 200, 0))
    assert tl.hits(adata, DESIGN()).loc["A", "status"] == "hit"
    assert tl.hits(adata, DESIGN(cell_type_key="cell_type")).loc["A", "change"] == "mix"


def test_at_high_moi_a_response_is_no_kind_and_active_guides_move_no_other_share():
    rng = np.random.default_rng(0)
    carried = rng.random((2000, 40)) < 0.1
    labels = ["+".join(f"t{j}" for j in np.flatnonzero(row)) or "control" for row in carried]
    on = carried[:, :4].any(axis=1)
    types = np.where(on | (rng.random(2000) < 0.2), "X", rng.choice(["A", "B"], 2000))
    adata = poisson_screen(labels, np.outer(on, 3 * RESPONSE[:40]), state=types)
    active = [f"t{j}" for j in range(4)]
    assert (tl.hits(adata, DESIGN(moi="high")).loc[active, "status"] == "hit").all()
    shares = tl.abundance(adata, DESIGN(moi="high"), groupby="state")
    assert set(shares["perturbation"][shares["qvalue"] <= 0.01]) == set(active)


def test_a_drug_that_only_thins_a_kind_has_no_trend_within_kinds():
    doses = {f"{dose} nM": ((100, 70 // dose, 30), 0) for dose in (1, 2, 4, 8, 16)}
    adata = blood(doses)
    adata.obs["dose"] = adata.obs["perturbation"].replace("control", "0")
    adata.obs["perturbation"] = np.where(adata.obs["dose"] == "0", "control", "drug")
    found = tl.dose_response(adata, DESIGN(dose_key="dose"), programmes=False)
    assert found.drugs["qvalue"].item() < 0.05 < found.drugs["qvalue_within"].item()
    assert (found.genes["qvalue_within"] <= 0.05).sum() <= 2


def test_a_shift_along_the_controls_own_gradient_keeps_its_genes():
    rng = np.random.default_rng(0)
    labels = np.repeat(["control", "A"], [1000, 200])
    place = rng.normal(size=1200) + 0.7 * (labels == "A")
    adata = poisson_screen(labels, np.outer(place, 0.7 * RESPONSE), N_GENES)
    assert tl.hits(adata, DESIGN()).loc["A", "status"] == "hit"
    assert set(RESPONDING) <= called(tl.genes(adata, DESIGN()), "A")


@pytest.fixture(scope="module")
def contexts():
    adata = blood(
        {
            "same": ((100, 100, 100), 1),
            "stronger": ((100, 100, 100), (0.7, 1.4, 0.7)),
            "only B": ((100, 0, 100), (0, 0, 1)),
        }
    )
    return adata, Engine(Screen(adata, DESIGN()))


def test_hits_by_group_say_where_and_whether_it_differs(contexts):
    hits = tl.hits(*contexts, groupby="cell_type")
    assert hits.loc["only B", "status"].to_dict() == {"B": "hit", "mono": "few cells", "T": "no effect found"}
    differs = hits["qvalue_differs"].groupby("perturbation").first() <= 0.05
    assert differs.to_dict() == {"only B": True, "same": False, "stronger": True}
    truth = np.array([0.7, 1.4, 0.7]) * 0.6 / np.log(2)
    np.testing.assert_allclose(hits.loc["stronger", "strength"][TYPES], truth, rtol=0.2)
    tested = hits.dropna(subset="pvalue")
    np.testing.assert_allclose(tested["qvalue"], stats.false_discovery_control(tested["pvalue"]))


def test_genes_by_group_are_those_of_each_group_alone(contexts):
    adata, engine = contexts
    genes = tl.genes(adata, engine, groupby="cell_type")
    alone = tl.genes(adata[adata.obs["cell_type"] == "mono"].copy(), DESIGN(), key_added=None)
    both = genes[genes["group"] == "mono"].merge(alone, on=["perturbation", "gene"])
    assert len(both) == 2 * N_GENES
    np.testing.assert_allclose(both["pvalue_x"], both["pvalue_y"], rtol=1e-4)
    assert not called(genes, "same", "qvalue_differs")
    assert len(called(genes, "stronger", "qvalue_differs") & set(RESPONDING)) >= 9
    assert genes.loc[genes["gene"].isna(), ["perturbation", "group", "status"]].to_numpy().tolist() == [
        ["only B", "mono", "few cells"]
    ]


def test_listed_pairs_by_group(contexts):
    pairs = pd.DataFrame({"perturbation": ["only B", "same"], "gene": ["gene0", "gene50"]})
    genes = tl.genes(contexts[0], DESIGN(), groupby="cell_type", pairs=pairs)
    assert genes.groupby("perturbation", observed=True)["gene"].count().to_dict() == {"only B": 2, "same": 3}
    assert genes["qvalue_differs"][genes["gene"] == "gene0"].max() < 0.01


def test_responders_by_group(contexts):
    adata, engine = contexts
    found = tl.responders(adata, engine, groupby="cell_type", key_added=None)
    assert found.targets.loc[("only B", "B"), "efficiency"] > 0.8
    scored = found.cells["score"].notna()[adata.obs["perturbation"] == "only B"]
    assert scored.equals((adata.obs["cell_type"] == "B")[scored.index].rename("score"))


def test_programme_activities_by_group(contexts):
    found = tl.programmes(contexts[0], DESIGN(), groupby="cell_type", key_added=None)
    # Genes of one type seem to stray from the programme where the response differs by type, and belong to it.
    assert set(found.genes.dropna(subset="list")["gene"]) == set(RESPONDING)
    table = found.activities
    table = table[table["programme"] == "salient_1"].set_index(["perturbation", "group"])
    assert table.loc[("stronger", "mono"), "activity"] / table.loc[
        ("stronger", "T"), "activity"
    ] == pytest.approx(2, 0.2)
    assert (table["qvalue_differs"].groupby("perturbation").first() <= 0.01).tolist() == [True, False, True]


def test_groups_without_controls_or_names_are_said_or_left_out(contexts):
    adata = contexts[0].copy()
    day = np.resize(np.array(["day 10", "day 2 ", "day 2", None]), adata.n_obs)
    day[-20:] = "day 30"
    adata.obs["day"] = day
    hits = tl.hits(adata, DESIGN(), groupby="day").loc["only B"]
    assert hits.index.tolist() == ["day 2", "day 10", "day 30"]
    assert hits.loc["day 30", ["n_cells", "status"]].tolist() == [20, "not estimable"]
    assert hits["n_cells"].sum() == pd.notna(day[-200:]).sum()


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("celltype", "cell_type"),
        ("perturbation", "what each cell got"),
        ("copy", "No group"),
        ("n", "different"),
    ],
)
def test_a_column_that_holds_no_groups_is_refused(contexts, key, message):
    adata = contexts[0].copy()
    adata.obs = adata.obs.assign(copy=adata.obs["perturbation"], n=np.arange(adata.n_obs))
    with pytest.raises(ValueError, match=message):
        tl.hits(adata, DESIGN(), groupby=key)


@given(st.integers(0, 100), st.integers(2, 6))
def test_cochrans_q_is_the_residual_of_a_weighted_mean(seed, n_groups):
    rng = np.random.default_rng(seed)
    variance = rng.uniform(0.1, 2, n_groups)
    change = rng.normal(3, np.sqrt(variance))
    q = np.linalg.lstsq(variance[:, None] ** -0.5, change / np.sqrt(variance), rcond=None)[1][0]
    with_gap = (np.append(x, np.nan)[:, None] for x in (change, variance))
    assert heterogeneity(*with_gap)[0] == pytest.approx(stats.chi2.sf(q, n_groups - 1), abs=0.02)


def test_interferon_moves_monocytes_most_and_nearly_every_cell(shared):
    adata = shared("kang2018_ifnb.h5ad")
    adata = adata[adata.obs["cell_type"].isin(["CD16 Mono", "NK"])].copy()
    engine = Engine(Screen(adata, DESIGN(replicate_key="donor")))
    hits = tl.hits(adata, engine, groupby="cell_type").loc["IFNB"]
    assert hits["strength"].idxmax() == "CD16 Mono"
    assert hits["qvalue_differs"].max() < 0.01
    # There are ten times as many genes as cells, where full whitening would hide the response.
    assert hits["effect_low"].min() > 3
    assert tl.responders(adata, engine, groupby="cell_type").targets["efficiency"].min() > 0.95


def test_a_run_writes_the_tables_by_group(scident, contexts, tmp_path):
    contexts[0].copy().write_h5ad("cells.h5ad")
    assert not scident(
        "run cells.h5ad --perturbation-key perturbation --groupby cell_type --no-model --out out"
    )
    written = pd.read_csv(tmp_path / "out" / "hits_by_group.csv", index_col=["perturbation", "group"])
    hits = tl.hits(*contexts, groupby="cell_type")
    assert written["status"].equals(hits["status"])
    abundance = pd.read_csv(tmp_path / "out" / "abundance.csv", index_col=["perturbation", "group"])
    assert abundance.loc[("only B", "mono"), "status"] == "down"
    for name in "genes", "responders", "programme_activities":
        assert set(pd.read_csv(tmp_path / "out" / f"{name}_by_group.csv")["group"]) == set(TYPES)
    cells = anndata.read_h5ad(tmp_path / "out" / "annotated.h5ad").obs
    assert adjusted_rand_score(cells["scident_kind"], cells["cell_type"]) == 1


@pytest.mark.parametrize("n_controls", [300, 2000])
def test_a_cycle_is_one_kind_so_an_arrest_keeps_its_genes(n_controls):
    rng = np.random.default_rng(0)
    phase = np.r_[rng.uniform(0, 2 * np.pi, n_controls), rng.vonmises(0, 2, 200)]
    log_fold = np.c_[np.cos(phase), np.sin(phase)] @ PROFILES[:2] / 5
    adata = poisson_screen(np.repeat(["control", "A"], [n_controls, 200]), log_fold, N_GENES)
    assert tl.hits(adata, DESIGN()).loc["A", "status"] == "hit"
    assert len(called(tl.genes(adata, DESIGN()), "A")) > 30
