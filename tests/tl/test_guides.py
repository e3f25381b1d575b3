import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot as plt
from support import DESIGN, poisson_screen

from scident import analyse, pl, tl

OFF_TARGET = "phenotype, but own gene unchanged"
# Each guide's change in its own gene, its share of its target's programme, and any effect of its own.
GUIDES = {
    "gene0_a": (-2, 1, 0),
    "gene0_b": (-2, 1, 0),
    "gene0_dead": (0, 0, 0),
    "gene1_a": (-2, 0, 0),
    "gene1_b": (-2, 0, 0),
    "gene1_off": (-2, 0, 1),
    "gene2_a": (0, 0, 0),
    "gene3_a": (-2, 0, 0),
    "gene4_a": (-2, 0, 0),
    "elsewhere_a": (0, 0, 0),
    **{f"control_{k}": (0, 0, 0) for k in range(7)},
    "control_off": (0, 0, -1),
}


def guide_screen(own=1.0, guides=GUIDES):
    guide = pd.Series(np.repeat(list(guides), 150))
    labels = guide.str.partition("_")[0].to_numpy()
    change, programme, off_target = np.repeat(list(guides.values()), 150, axis=0).T.astype(float)
    genes = np.arange(80)
    effects = own * change[:, None] * (labels[:, None] == [f"gene{j}" for j in genes])
    effects += 0.5 * np.outer(programme, genes // 10 == 1) + 0.6 * np.outer(off_target, genes // 5 == 10)
    return poisson_screen(labels, effects, 80, guide=guide.to_numpy())


@pytest.mark.parametrize(("own_programme", "flag"), [(0, None), (1, "effect that its siblings lack")])
def test_the_strongest_guide_is_flagged_only_if_it_does_something_else(own_programme, flag):
    guide = np.repeat([*(f"control_{k}" for k in range(4)), "A_strong", "A_b", "A_c"], 300)
    labels = np.array([name.partition("_")[0] for name in guide])
    is_strong = guide == "A_strong"
    genes = np.arange(80) // 10
    shared = 0.3 * (labels == "A") + 0.7 * is_strong * (1 - own_programme)
    effects = np.outer(shared, genes == 1) + own_programme * np.outer(is_strong, genes == 2)
    adata = poisson_screen(labels, effects, 80, guide=guide)
    design = DESIGN(guide_key="guide", size_factor_key="size")
    table = tl.guides(adata, design, modality="knockout").guides.set_index("guide")
    assert table["flag"].dropna().get("A_strong") == flag


@pytest.mark.parametrize(("own", "modality"), [(1, "interference"), (-0.6, "activation")])
def test_each_kind_of_guide_gets_its_verdict(own, modality):
    result = tl.guides(guide_screen(own), DESIGN(guide_key="guide"))
    table = result.guides.set_index("guide")
    alone = f"{'knocked down' if own > 0 else 'activated'}, no other effect"
    assert result.modality == modality
    assert table["verdict"][["gene0_a", "gene0_dead", "gene1_a", "gene2_a", "elsewhere_a"]].tolist() == [
        "has a phenotype",
        "failed",
        alone,
        "failed",
        "own gene not measured",
    ]
    assert table["flag"].dropna().to_dict() == {
        "gene0_dead": "weaker than its siblings",
        "gene1_off": "effect that its siblings lack",
        "control_off": "control guide with an effect",
    }
    row = table.loc["gene3_a"]
    assert row["own_low"] - 0.1 < -2 * own / np.log(2) < row["own_high"] + 0.1
    np.testing.assert_allclose(table["agreement"][["gene0_a", "gene0_dead"]], [2, 0], atol=0.3)
    assert result.targets.loc["gene0", ["n_guides", "n_failed", "verdict"]].tolist() == [
        3,
        1,
        "has a phenotype",
    ]
    assert result.targets.loc["gene3", "verdict"] == alone


def test_a_knockout_that_leaves_its_rna_fails_only_beside_its_siblings():
    result = tl.guides(guide_screen(own=0), DESIGN(guide_key="guide"))
    verdicts = result.guides.set_index("guide")["verdict"]
    assert result.modality == "knockout"
    assert verdicts[["gene0_a", "gene0_dead", "gene3_a"]].tolist() == [
        "has a phenotype",
        "failed",
        "no effect seen",
    ]


@pytest.mark.parametrize(
    ("changes", "modality", "is_sure"),
    [
        ([-2, -2, -2, 0], "interference", False),
        ([-0.65] * 8 + [0], "interference", True),
        ([-1.5, -1.5, -0.3, -0.3, -0.3, 0, 0], "knockout", False),
        ([-0.3, -0.3, 0, 0, 0, 0], "knockout", True),
        ([1] * 7 + [0], "activation", True),
    ],
)
def test_the_modality_is_that_of_most_targets_and_a_close_call_is_a_caution(changes, modality, is_sure):
    guides = {f"gene{j}_{k}": (change, 0, 0) for j, change in enumerate(changes) for k in "ab"}
    adata = guide_screen(guides=guides | {"control_a": (0, 0, 0), "control_b": (0, 0, 0)})
    results = analyse(adata, DESIGN(), train=False, progress=False)
    assert results.guides.modality == modality
    assert ("--modality" in " ".join(results.cautions())) != is_sure
    assert not tl.guides(adata, DESIGN(), modality=modality).cautions


def test_a_phenotype_without_a_knock_down_is_flagged_and_does_not_decide_its_target():
    added = {
        "gene3_off": (0, 0, 1),
        "gene5_off": (0, 0, 1),
        "gene6_a": (0, 1, 0),
        "gene6_b": (0, 1, 0),
    }
    adata = guide_screen(guides=GUIDES | added)
    result = tl.guides(adata, DESIGN(guide_key="guide"), modality="interference")
    assert result.guides.query(f"flag == '{OFF_TARGET}'")["guide"].tolist() == ["gene3_off", "gene5_off"]
    assert result.targets["verdict"][["gene3", "gene5", "gene6"]].tolist() == [
        "knocked down, no other effect",
        "cannot tell",
        "has a phenotype",
    ]
    assert result.targets.loc["gene3", "own_log2_fold_change"] * np.log(2) == pytest.approx(-2, abs=0.2)
    assert OFF_TARGET not in set(
        tl.guides(adata, DESIGN(guide_key="guide"), modality="knockout").guides["flag"]
    )


def test_the_run_writes_and_draws_the_verdicts(tmp_path):
    results = analyse(guide_screen(), DESIGN(guide_key="guide"), train=False, progress=False)
    results.write(tmp_path)
    table = pd.read_csv(tmp_path / "guides.csv").set_index("guide")
    assert table.loc["gene0_dead", "verdict"] == "failed"
    assert table.loc["gene0_dead", "efficiency"] < 0.1 < 0.9 < table.loc["gene0_a", "efficiency"]
    assert "“weaker than its siblings”: gene0_dead" in (tmp_path / "summary.txt").read_text(encoding="utf-8")
    assert "Did each guide work?" in (tmp_path / "report.html").read_text(encoding="utf-8")
    ax = pl.guides(results.guides)
    drawn = {line.get_label(): line.get_xdata() for line in ax.lines}
    plt.close(ax.figure)
    np.testing.assert_allclose(
        drawn["failed"], table.query("verdict == 'failed'")["own_log2_fold_change"], rtol=1e-4
    )


def test_every_target_of_the_tap_seq_screen_is_knocked_down(shared):
    result = tl.guides(shared("schraivogel2020_tapseq.h5ad"), DESIGN(batch_key="lane", guide_key="guide"))
    assert (result.targets.drop("HS2")["own_high"] < 0).all()
    assert result.targets.loc["PHF20L1", "n_failed"] == 0
    assert (result.modality, result.cautions) == ("interference", [])
    suspects = result.guides.query(f"flag == '{OFF_TARGET}'")["guide"]
    assert suspects.str.contains("PHF20L1_+_133788065", regex=False).tolist() == [True]
    flagged = result.guides.query("flag == 'control guide with an effect'")["guide"]
    assert flagged.str.endswith("non-targeting_00022").tolist() == [True]


@pytest.mark.parametrize("n_proteins", [2, 4, 10, 30])
def test_proteins_get_the_same_test_with_a_size_factor_that_suits_the_panel(n_proteins):
    rng = np.random.default_rng(0)
    labels = np.repeat(["control", "A", "null"], 400)
    adata = poisson_screen(labels)
    means = np.r_[2000, np.full(n_proteins - 1, 50)] * np.ones((1200, 1))
    means[labels == "A", 0] /= 4
    depth = rng.lognormal(0, 0.4, 1200) * np.where((labels == "null") & (n_proteins >= 10), 0.5, 1)
    adata.obsm["protein_counts"] = rng.poisson(means * depth[:, None])
    adata.uns["protein_names"] = [f"CD{k}" for k in range(n_proteins)]
    results = analyse(adata, DESIGN(), train=False, progress=False)
    found = results.proteins.query("qvalue_screen <= 0.01")
    assert found[["perturbation", "protein"]].to_numpy().tolist() == [["A", "CD0"]]
    assert found["log2_fold_change"].item() == pytest.approx(-2, abs=0.12)
    assert "CD0↓ by A" in " ".join(results.findings())


@pytest.mark.parametrize(("n_proteins", "n_moved"), [(3, 2), (4, 2), (8, 5)])
def test_a_small_panel_names_the_proteins_that_moved_even_if_most_did(n_proteins, n_moved):
    labels = np.repeat(["control", "A"], 400)
    adata = poisson_screen(labels)
    truth = np.where(np.arange(n_proteins) < n_moved, -1.0, 0)
    counts = np.random.default_rng(0).poisson(100 * 2 ** np.outer(labels == "A", truth))
    adata.obsm["protein_counts"] = pd.DataFrame(counts, adata.obs_names).add_prefix("CD")
    table = tl.proteins(adata, DESIGN()).sort_values("protein")
    np.testing.assert_allclose(table["log2_fold_change"], truth, atol=0.05)
    assert (table["qvalue"] < 0.01).tolist() == (truth != 0).tolist()


@pytest.mark.parametrize("values", [np.log1p, lambda x: x - 50, lambda x: x * np.nan, np.zeros_like])
def test_antibody_values_that_are_no_counts_are_left_out_with_a_note(values):
    adata = poisson_screen(np.repeat(["control", "A"], 50))
    counts = np.random.default_rng(0).poisson(50, (100, 3))
    adata.obsm["protein_counts"] = pd.DataFrame(values(counts), adata.obs_names).add_prefix("CD")
    results = analyse(adata, DESIGN(), train=False, progress=False)
    assert results.proteins is None
    assert "The antibodies are not tested" in str(results.audit)
    with pytest.raises(ValueError, match="The antibodies are not tested"):
        tl.proteins(adata, DESIGN())
