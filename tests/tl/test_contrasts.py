"""Comparisons of labels, interactions, and least changes."""

import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from support import DESIGN, poisson_screen

from scident import pl, tl
from scident._screen import Reader

SIZED = DESIGN(size_factor_key="size")
GENES = np.arange(40)
LN2 = np.log(2)


def called(table, **where):
    rows = table[table["qvalue"] <= 0.01]
    for column, value in where.items():
        rows = rows[rows[column] == value]
    return {int(gene[4:]) for gene in rows["gene"]}


def change(table, name, gene):
    return table.set_index(["perturbation", "gene"])["log2_fold_change"][name, f"gene{gene}"]


@pytest.fixture(scope="module")
def screen():
    """A halves genes 0 to 3, and B genes 2 to 5. Together they add up, and double gene 9 too."""
    effects = {"control": 0 * GENES, "A": -1.0 * (GENES < 4), "B": -1.0 * ((GENES >= 2) & (GENES < 6))}
    effects |= {"A+B": effects["A"] + effects["B"] + (GENES == 9), "idle": 0 * GENES}
    labels = np.repeat([*effects], 300)
    adata = poisson_screen(labels, LN2 * np.array([effects[x] for x in labels]))
    return adata, tl.prepare(adata, SIZED)


def test_a_reference_gives_the_run_on_those_two_labels(screen):
    adata, engine = screen
    table = tl.genes(adata, engine, contrasts="A vs B", key_added=None)
    two = adata[adata.obs["perturbation"].isin(["A", "B"])].copy()
    alone = tl.genes(two, DESIGN(size_factor_key="size", control="B"))
    columns = ["log2_fold_change", "standard_error", "pvalue", "qvalue"]
    np.testing.assert_allclose(table[columns], alone[columns], rtol=1e-4)
    assert called(table) == {0, 1, 4, 5}

    adata = adata.copy()
    every = tl.genes(adata, SIZED, reference="B")
    assert [*every["perturbation"].unique()] == ["A", "A+B", "idle"]
    assert (every["reference"] == "B").all()
    assert called(every, perturbation="A") == {0, 1, 4, 5}
    assert called(every, perturbation="A+B") == {0, 1, 2, 3, 9}
    assert adata.uns["scident_genes"]["params"]["reference"] == "B"
    assert adata.obs["scident_genes_group"].value_counts().to_dict() == dict.fromkeys(
        ["A", "A+B", "idle", "B"], 300
    )
    assert set(sc.get.rank_genes_groups_df(adata, "A", key="scident_genes")["names"][:2]) == {
        "gene4",
        "gene5",
    }


def test_the_controls_as_the_reference_are_the_default(screen):
    pd.testing.assert_frame_equal(tl.hits(*screen, reference="control"), tl.hits(*screen))


def test_contrasts_of_several_labels(screen):
    contrasts = {
        "synergy": "(B+A vs A) vs (B vs control)",
        "weights": {"A+B": 1, "A": -1, "B": -1},
        "mean": "A, B vs idle",
        "reversed": "control vs A",
        "nothing": "idle vs control",
    }
    table = tl.genes(*screen, contrasts=contrasts, key_added=None)
    assert called(table, perturbation="synergy") == called(table, perturbation="weights") == {9}
    found = [change(table, *x) for x in [("synergy", 9), ("mean", 0), ("mean", 2), ("reversed", 0)]]
    assert found == pytest.approx([1, -0.5, -1, 1], abs=0.15)
    hits = tl.hits(*screen, contrasts=contrasts)
    assert hits.index[hits["status"] != "hit"].tolist() == ["nothing"]
    assert hits.index[hits["effect"].notna()].sort_values().tolist() == ["nothing", "reversed"]


@pytest.mark.parametrize(
    ("text", "weights"),
    [
        ("A vs B", {"A": 1, "B": -1}),
        (" A  VS.  B ", {"A": 1, "B": -1}),
        ("A-B", {"A": 1, "B": -1}),
        ("B + A \N{EN DASH} A - B", {"A+B": 1, "A": -1, "B": -1}),
        ("x = A, B, HLA-A versus NT", dict.fromkeys(["A", "B", "HLA-A"], 1 / 3)),
        ("HLA-A vs 2,4-D (1 uM)", {"HLA-A": 1, "2,4-D (1 uM)": -1}),
        ("A, 2,4-D (1 uM), B vs NT", dict.fromkeys(["A", "B", "2,4-D (1 uM)"], 1 / 3)),
        ("A, NT vs B", {"A": 0.5, "B": -1}),
    ],
)
def test_contrasts_are_read_as_people_write_them(text, weights):
    reader = Reader(DESIGN(control="NT"), pd.Index(["A", "B", "A+B", "HLA-A", "2,4-D (1 uM)"]))
    assert [*reader.contrasts(text).values()] == [pytest.approx(weights)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"reference": "b"}, "closest are: 'B'"),
        ({"contrasts": "A vs C"}, "names 'C'"),
        ({"contrasts": "A+idle vs A"}, "names 'A\\+idle'"),
        ({"contrasts": "A vs B, idle vs A"}, "two comparisons"),
        ({"contrasts": "A vs A"}, "with itself"),
        ({"contrasts": ["x = A vs B", "x = B vs A"]}, "Two contrasts"),
        ({"contrasts": {"x": {"A": 1, "control": -2}}}, "sum to 0"),
        ({"contrasts": "A vs B", "reference": "B"}, "one of them"),
        ({"reference_group": "resting"}, "groupby"),
        ({"min_effect": -1}, "from 0 up"),
        ({"alternative": "up"}, "greater"),
    ],
)
def test_a_question_that_cannot_be_meant_is_refused(screen, arguments, message):
    with pytest.raises(ValueError, match=message):
        tl.hits(*screen, **arguments)


def test_a_dose_may_be_spelled_in_any_unit():
    reader = Reader(DESIGN(dose_key="dose"), pd.Index(["Dex@10nM", "Dex@1uM"]))
    assert reader.contrasts({"x": "Dex@1000 nM vs Dex@0.01 uM"}) == {"x": {"Dex@1uM": 1, "Dex@10nM": -1}}


def test_labels_on_different_plates_meet_by_their_controls():
    labels = np.repeat(["A", "control", "B", "control"], 300)
    plate = np.repeat([0, 1], 600)
    effect = np.outer(plate, GENES % 3 - 1) + LN2 * np.outer(labels == "A", GENES == 0)
    adata = poisson_screen(labels, effect, plate=plate)
    table = tl.genes(adata, DESIGN(batch_key="plate", size_factor_key="size"), reference="B")
    assert called(table) == {0}
    assert change(table, "A", 0) == pytest.approx(1, abs=0.25)
    # Each of the four means has 1,500 counts of this gene.
    assert table.set_index("gene")["standard_error"]["gene1"] == pytest.approx(
        np.sqrt(4 / 1500) / LN2, rel=0.15
    )


def test_at_high_moi_two_targets_that_share_cells_are_told_apart():
    rng = np.random.default_rng(0)
    carried = rng.random((3000, 6)) < 0.25
    carried[:, 1] |= carried[:, 0] & (rng.random(3000) < 0.8)
    labels = ["+".join(np.array([*"ABCDEF"])[row]) or "control" for row in carried]
    adata = poisson_screen(labels, -0.5 * np.outer(carried[:, 0], np.arange(200) == 0), 200)
    table = tl.genes(adata, DESIGN(size_factor_key="size", moi="high"), contrasts="A vs B")
    assert called(table) == {0}
    assert table["score"][1:].std() == pytest.approx(1, abs=0.2)


def test_at_high_moi_a_limit_on_the_guides_in_a_cell_links_no_targets():
    rng = np.random.default_rng(0)
    labels = pd.Series(
        ["+".join(rng.choice([*"ABCDEFGHI"], rng.integers(1, 4), replace=False)) for _ in range(8000)]
    )
    adata = poisson_screen(labels, np.outer(labels.str.count("[ABC]"), 1.2 * (GENES < 4)) - 1)
    table = tl.genes(adata, DESIGN(size_factor_key="size", moi="high"))
    assert [change(table, name, 0) for name in "ABC"] == pytest.approx([1.2 / LN2] * 3, abs=0.25)


def test_guides_stay_the_unit_against_another_label():
    guide = np.repeat(np.arange(14), 200)
    labels = np.array(["A", "B", *["control"] * 12])[guide]
    adata = poisson_screen(labels, np.random.default_rng(0).normal(0, 0.15, (14, 40))[guide], guide=guide)
    assert len(called(tl.genes(adata, SIZED, reference="B"))) > 8
    table = tl.genes(adata, DESIGN(size_factor_key="size", guide_key="guide"), reference="B")
    assert not called(table)
    assert set(table["unit"]) == {"guide"}


@pytest.fixture(scope="module")
def stimulated():
    """The stimulus raises genes 0 to 9. One knock-out blocks that in 0 to 3. Both halve 20 to 23."""
    label, stimulus, donor = np.repeat(np.indices((3, 2, 4)).reshape(3, -1), 80, axis=1)
    effect = np.outer(stimulus, 2 * (GENES < 10)) - np.outer(stimulus * (label == 1), 2 * (GENES < 4))
    effect = (
        effect
        - np.outer(label > 0, GENES // 4 == 5)
        + np.random.default_rng(0).normal(0, 0.5, (4, 40))[donor]
    )
    labels = np.array(["control", "blocks", "steady"])[label]
    adata = poisson_screen(labels, LN2 * effect, donor=donor, stimulus=np.where(stimulus, "IFN", "none"))
    adata.obsm["protein_counts"] = adata.X[:, [0, 20, 30]] + 0
    adata.uns["protein_names"] = ["blocked", "halved", "idle"]
    return adata, tl.prepare(adata, DESIGN(replicate_key="donor", size_factor_key="size"))


def test_an_interaction_has_a_sign_and_is_the_difference_of_the_groups(stimulated):
    asked = {"groupby": "stimulus", "reference_group": "none"}
    table = tl.genes(*stimulated, **asked)
    assert called(table, perturbation="blocks") == {0, 1, 2, 3}
    assert not called(table, perturbation="steady")
    assert change(table, "blocks", 0) == pytest.approx(-2, abs=0.25)
    groups = tl.genes(*stimulated, groupby="stimulus").astype({"group": str})
    by_group = groups.pivot(index=["perturbation", "gene"], columns="group", values="log2_fold_change")
    both = table.join(by_group, on=["perturbation", "gene"])
    np.testing.assert_allclose(both["log2_fold_change"], both["IFN"] - both["none"], atol=1e-5)
    both = table.merge(groups[groups["group"] == "IFN"], on=["perturbation", "gene"])
    np.testing.assert_allclose(both["pvalue_x"], both["pvalue_differs"], rtol=1e-4)
    assert tl.hits(*stimulated, **asked)["status"].to_dict() == {
        ("blocks", "IFN"): "hit",
        ("steady", "IFN"): "no effect found",
    }
    assert called(tl.genes(*stimulated, reference="steady", **asked)) == {0, 1, 2, 3}
    proteins = tl.proteins(*stimulated, **asked).query("qvalue < 0.01")
    assert proteins[["perturbation", "protein"]].to_numpy().tolist() == [["blocks", "blocked"]]


def test_pairs_guides_and_pathways_by_group():
    label, line = np.repeat(np.indices((4, 2)).reshape(2, -1), 250, axis=1)
    effect = -1.0 * np.outer(label % 2, (GENES == 0) | (GENES // 5 == 2)) - np.outer(
        label // 2, GENES // 5 == 3
    )
    effect += np.outer((label == 3) & (line == 1), GENES // 5 == 2)
    adata = poisson_screen(np.array(["control", "gene0", "B", "B+gene0"])[label], effect, line=line)
    engine = tl.prepare(adata, SIZED)
    pairs = tl.interactions(adata, engine, groupby="line")
    assert pairs["status"].to_dict() == {
        ("B+gene0", "0"): "no departure found",
        ("B+gene0", "1"): "interaction",
    }
    assert pairs["surely_small"].tolist() == [True, False]
    alone = tl.interactions(adata[line == 1].copy(), SIZED)
    assert pairs["qvalue"].iloc[1] == pytest.approx(2 * alone["qvalue"].iloc[0], rel=1e-3)
    guides = tl.guides(adata, engine, groupby="line", modality="interference")
    assert guides.targets.loc["gene0", "verdict"].to_dict() == dict.fromkeys("01", "has a phenotype")
    assert pl.guides(guides, group=1).get_yticklabels()[0].get_text() == "gene0"
    sets = {"second": [f"gene{j}" for j in range(10, 15)]}
    found = tl.enrichment(tl.genes(adata, engine, groupby="line"), sets).query("qvalue < 0.05")
    assert {*zip(found["perturbation"], found["group"], strict=True)} == {
        ("gene0", "0"),
        ("gene0", "1"),
        ("B+gene0", "0"),
    }


def test_a_least_change_and_no_change_are_told_from_too_little_data():
    labels = np.repeat(["T", "control"], 3000)
    change = np.select([GENES == 0, GENES == 1, GENES == 2], [0.05, 1, -1])
    level = np.select([GENES == 0, GENES == 3], [4, -7])
    adata = poisson_screen(labels, LN2 * np.outer(labels == "T", change) + level)
    engine = tl.prepare(adata, SIZED)
    plain = tl.genes(adata, engine)
    assert called(plain) == {0, 1, 2}
    assert set(plain["gene"][~plain["surely_small"]]) == {"gene1", "gene2", "gene3"}
    assert called(tl.genes(adata, engine, min_effect=0.25)) == {1, 2}
    assert called(tl.genes(adata, engine, alternative="less")) == {2}
    assert called(tl.genes(adata, engine, min_effect=0.25, alternative="greater")) == {1}
    assert tl.hits(adata, engine, min_effect=0.25).loc["T", ["status", "share_small"]].tolist() == [
        "hit",
        37 / 40,
    ]
    assert tl.hits(adata, engine, min_effect=1.2).loc["T", "status"] == "no effect found"
    adata.obs["kind"] = np.r_[np.resize([*"aaabbcc"], 3000), np.resize([*"abc"], 3000)]
    for least, status in (0, "up"), (1, "no change found"):
        shares = tl.abundance(adata, SIZED, groupby="kind", min_effect=least).set_index("group")
        assert shares.loc["a", ["status", "surely_small"]].tolist() == [status, bool(least)]


def test_stat1_against_irf1_is_the_run_on_those_two(shared):
    adata = shared("papalexi2021_sceptre.h5ad")
    table = tl.genes(adata, DESIGN(batch_key="replicate"), reference="IRF1", key_added=None)
    two = adata[adata.obs["perturbation"].isin(["STAT1", "IRF1"])].copy()
    alone = tl.genes(two, DESIGN(batch_key="replicate", control="IRF1"))
    ours, theirs = ({*x.query("perturbation == 'STAT1' and qvalue <= 0.05")["gene"]} for x in (table, alone))
    assert len(ours & theirs) >= 0.95 * len(ours | theirs) > 50
