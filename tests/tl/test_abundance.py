import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from scipy import stats
from support import DESIGN, poisson_screen, untrained

from scident import tl
from scident._effects import Engine
from scident._screen import Screen

COUNTS = {
    "control": {"B": 300, "M": 300, "T": 400},
    "inert": {"B": 61, "M": 58, "T": 81},
    "grows": {"B": 60, "M": 240, "T": 80},
    "kills": {"M": 60, "T": 80},
    "tiny": {"B": 2, "M": 3},
}


@pytest.fixture
def cells():
    rows = [(label, kind) for label, row in COUNTS.items() for kind, n in row.items() for _ in range(n)]
    obs = pd.DataFrame(rows, columns=["perturbation", "type"]).rename(index=str)
    counts = np.random.default_rng(0).poisson(3, (len(obs), 12)).astype(np.float32)
    return AnnData(counts, obs.assign(lane=np.arange(len(obs)) % 2))


def test_the_table_names_what_moved_and_against_what(cells):
    table = tl.abundance(cells, DESIGN(), groupby="type").set_index(["perturbation", "group"])
    assert table["status"].unstack().T.to_dict("list") == {
        "grows": ["no change found", "up", "no change found"],
        "inert": ["no change found"] * 3,
        "kills": ["down", "no change found", "no change found"],
        "tiny": ["few cells"] * 3,
    }
    assert table.index.unique("perturbation").tolist() == ["grows", "kills", "inert", "tiny"]
    row = table.loc["grows", "M"]
    assert row[["n_cells", "share", "share_control", "log2_fold_change"]].tolist() == pytest.approx(
        [240, 240 / 380, 0.3, 2]
    )
    assert table.loc["grows", "relative_to"].tolist() == ["only T", "all others", "only B"]
    tested = table.dropna(subset="pvalue")
    np.testing.assert_allclose(tested["qvalue"], stats.false_discovery_control(tested["pvalue"]))
    assert tested["unit"].tolist() == ["cell"] * 9


def test_of_two_groups_the_table_gives_the_ratio(cells):
    table = tl.abundance(cells, DESIGN(), groupby="type", indices=cells.obs["type"] != "B")
    grows = table[table["perturbation"] == "grows"]
    assert grows["log2_fold_change"].tolist() == pytest.approx([2, -2])
    assert grows["relative_to"].tolist() == ["only T", "only M"]


def test_a_covariate_a_model_and_an_engine_give_the_same_table(cells):
    plain = tl.abundance(cells, DESIGN(batch_key="lane"), groupby="type")
    keys = {"batch_key": "lane", "categorical_covariate_keys": ["type"]}
    for model in DESIGN(**keys), untrained(cells, **keys), Engine(Screen(cells, DESIGN(**keys))):
        pd.testing.assert_frame_equal(tl.abundance(cells, model, groupby="type"), plain)


def test_untidy_labels_give_the_table_of_clean_ones(cells):
    missing = np.arange(cells.n_obs) % 7 == 0
    clean = tl.abundance(cells[~missing], DESIGN(), groupby="type")
    typed = cells.obs["type"].to_numpy(object)
    typed[::3] += " "
    typed[missing] = np.resize(np.array(["nan", "", None, np.nan], object), missing.sum())
    cells.obs["type"] = typed
    pd.testing.assert_frame_equal(tl.abundance(cells, DESIGN(), groupby="type"), clean)


@pytest.mark.parametrize("role", ["batch_key", "replicate_key", "categorical_covariate_keys"])
def test_shares_that_the_experimenter_chose_are_not_tested(cells, role):
    cells.obs["sample"] = cells.obs["type"] + cells.obs["lane"].astype(str)
    cells.obs.loc[["0", "400"], "type"] = "T"  # strays
    with pytest.warns(UserWarning, match="Each value of 'sample' holds cells of one group"):
        table = tl.abundance(cells, DESIGN(**{role: "sample"}), groupby="type")
    assert set(table["status"]) == {"set by design"}
    assert table["pvalue"].isna().all()


def test_a_drug_that_converts_nearly_every_cell_is_tested():
    well = np.repeat(np.arange(8), 200)
    converted = (well < 4) ^ (np.arange(len(well)) % 100 == 0)
    obs = pd.DataFrame({"perturbation": np.where(well < 4, "drug", "control"), "well": well, "to": converted})
    table = tl.abundance(AnnData(obs=obs.rename(index=str)), DESIGN(replicate_key="well"), groupby="to")
    assert table.set_index("group")["status"].to_dict() == {"False": "down", "True": "up"}


def test_one_group_gives_an_empty_table(cells):
    full = tl.abundance(cells, DESIGN(), groupby="type")
    with pytest.warns(UserWarning, match="under two values"):
        table = tl.abundance(cells, DESIGN(), groupby="type", indices=cells.obs["type"] == "M")
    assert table.empty
    assert table.columns.equals(full.columns)


@pytest.mark.parametrize(
    ("groupby", "message"),
    [
        ("Type", "not in adata.obs, which has: 'type'"),
        ("perturbation", "says what each cell got"),
        ("depth", "has 1,725 different values"),
        ("blank", "has 0 different values"),
    ],
)
def test_a_column_that_holds_no_groups_is_refused(cells, groupby, message):
    cells.obs["depth"] = np.linspace(1, 2, cells.n_obs)
    cells.obs["blank"] = np.nan
    with pytest.raises(ValueError, match=message):
        tl.abundance(cells, DESIGN(), groupby=groupby)


def test_with_no_labels_the_kinds_of_the_controls_are_the_groups():
    kind = np.r_[np.arange(800) % 4, np.arange(300) % 4, np.zeros(200, int)]
    labels = np.where(np.arange(len(kind)) < 800, "control", "drug")
    adata = poisson_screen(labels, 1.5 * (kind[:, None] == np.arange(80) // 10), 80, cell_type=kind)
    found = tl.abundance(adata, DESIGN())
    labelled = tl.abundance(adata, DESIGN(), groupby="cell_type")
    assert found["group"].str.fullmatch(r"type \d \(gene\d+, gene\d+, gene\d+\)").all()
    assert sorted(found["status"]) == sorted(labelled["status"]) == ["no change found"] * 3 + ["up"]
    assert sorted(found["share"]) == pytest.approx(sorted(labelled["share"]), abs=0.01)
    declared = tl.abundance(adata, DESIGN(cell_type_key="cell_type"))
    pd.testing.assert_frame_equal(declared, labelled)


def test_cells_of_one_kind_give_an_empty_table(cells):
    with pytest.warns(UserWarning, match="No distinct cell types"):
        assert tl.abundance(cells, DESIGN()).empty


def test_kangs_monocytes_are_found_when_raised_and_not_before(shared):
    obs = shared("kang2018_ifnb.h5ad").obs.query("is_control")[["donor", "cell_type"]]
    rng = np.random.default_rng(0)
    obs["perturbation"] = np.where(rng.random(len(obs)) < 0.5, "raised", "control")
    design = DESIGN(replicate_key="donor")
    assert set(tl.abundance(AnnData(obs=obs), design, groupby="cell_type")["status"]) == {"no change found"}
    kept = (obs["perturbation"] == "control") | (obs["cell_type"] == "CD14 Mono")
    table = tl.abundance(AnnData(obs=obs[kept | (rng.random(len(obs)) < 0.25)]), design, groupby="cell_type")
    called = table[table["status"] != "no change found"]
    assert called["group"].tolist() == ["CD14 Mono"]
    assert called["log2_fold_change"].item() == pytest.approx(2, abs=0.3)
