"""Labels and features as people have them."""

import anndata
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from support import DESIGN, latents, poisson_screen, quick_model

from scident import analyse, pp, tl
from scident.model import Frame


def counted(groups, **keywords):
    result = tl.audit(poisson_screen(np.repeat(list(groups), list(groups.values()))), DESIGN(**keywords))
    return result, result.targets["n_cells"].to_dict(), result.lanes["n_controls"].sum()


def test_spellings_of_one_combination_are_pooled():
    groups = {
        "ctrl": 20,
        "ctrl+ctrl": 5,
        "A+ctrl": 8,
        "ctrl+A": 8,
        "A+A": 1,
        "B+A": 6,
        "A + B": 6,
        "C+ctrl": 11,
    }
    result, targets, n_controls = counted(groups, control="ctrl")
    assert (targets, n_controls) == ({"A": 17, "A+B": 12, "C+ctrl": 11}, 25)
    assert "Pooled with another spelling: 'A + B'" in str(result)


@pytest.mark.parametrize("name", ["(+)-JQ1", "CCNE2_+_95907328.23-P1P2", "+IFN", "CD4+", "CD4+ T", "Ca++"])
def test_a_plus_inside_a_name_joins_nothing(name):
    assert DESIGN().parts(name) == {name}
    assert tl.interactions(poisson_screen(np.repeat(["control", name], 20)), DESIGN()).empty


def test_words_for_no_call_are_counted_and_not_tested():
    groups = {
        "control": 20,
        "A": 20,
        "Negative": 3,
        "multiple": 4,
        "Ignore": 5,
        "None": 6,
        "unassigned": 7,
        "": 8,
    }
    result, targets, _ = counted(groups)
    assert targets == {"A": 20}
    assert result.left_out["n_cells"].tolist() == [5, 3, 6, 4, 8, 7]
    assert counted({"None": 20, "A": 20}, control="None")[1:] == ({"A": 20}, 20)
    with pytest.raises(ValueError, match="'negative' is read as no call"):
        counted({"positive": 20, "negative": 20}, control="positive")


@pytest.mark.parametrize("control", ["non-targeting*", "*targeting_*", "non-targeting_00001"])
def test_sibling_controls_are_all_controls_and_stay_separate_guides(control):
    result, targets, n_controls = counted(
        {"A": 20, **{f"non-targeting_{k:05}": 12 for k in range(30)}}, control=control
    )
    assert (targets, n_controls, result.guides["is_control"].sum()) == ({"A": 20}, 360, 30)
    assert "Also read as controls" in str(result)


def test_other_labels_that_look_like_controls_are_pointed_out_and_a_number_is_its_value():
    result, targets, _ = counted({"DMSO_0": 20, "DMSO_24": 20, "NT5E": 20}, control="DMSO_0")
    assert list(targets) == ["DMSO_24", "NT5E"]
    assert "if they are: 'DMSO_24'." in str(result)
    assert counted({0.0: 20, 0.5: 20}, control="0.0")[1:] == ({"0.5": 20}, 20)
    with pytest.raises(ValueError, match=r"control='NT\*' is not a label"):
        counted({"control": 20, "A": 20}, control="NT*")


@pytest.mark.parametrize("name", ["7-Sep", "Sep-07", "2024-09-07", "01/03/2024", "1-Mar-24", "07.09.2024"])
def test_dates_are_pointed_out_among_labels_and_genes(name):
    adata = poisson_screen(np.repeat(["control", name], 20))
    adata.var_names = [name, *adata.var_names[1:]]
    assert str(tl.audit(adata, DESIGN())).count(f"dates: '{name}'") == 2


def test_a_model_reads_other_spellings_as_its_own():
    adata = poisson_screen(np.repeat(["control", "A+ctrl", "ctrl+A", "unassigned"], 30))
    model = quick_model(adata)
    assert model.design.labels == {"A": 60, "control": 30}
    assert set(model.design.read_labels(adata[30:60])) == {"A"}


@pytest.mark.parametrize("column", ["feature_types", "feature_type"])
def test_guides_and_antibodies_are_never_genes(screen, column):
    guides = 60 * pd.get_dummies(screen.obs["perturbation"]).add_prefix("sg")
    extra = guides.assign(CD86=np.random.default_rng(0).poisson(500, 400) * (1 + guides["sgP1T1"] // 20))
    types = ["CRISPR Guide Capture"] * 9 + ["Antibody Capture"] + ["Gene Expression"] * 60
    var = pd.DataFrame({column: types}, [*extra.columns, *screen.var_names])
    mixed = anndata.AnnData(np.c_[extra, screen.X.toarray()].astype(np.float32), screen.obs, var)
    for analysis in tl.hits, tl.genes:
        pd.testing.assert_frame_equal(analysis(mixed, DESIGN()), analysis(screen, DESIGN()))
    pd.testing.assert_frame_equal(*(Frame.fit(cells, DESIGN()).weights for cells in (mixed, screen)))
    assert tl.proteins(mixed, DESIGN()).query("qvalue < 1e-6")["perturbation"].iloc[0] == "P1T1"
    for cells in mixed, screen:
        pp.select_genes(cells, n_top_genes=30)
    np.testing.assert_allclose(latents(quick_model(mixed)), latents(quick_model(screen)), atol=1e-5)


def test_identifiers_are_shown_as_symbols_and_targets_find_their_genes():
    labels = np.repeat(["control", "gene3"], 100)
    adata = poisson_screen(labels, -2 * np.outer(labels == "gene3", np.arange(40) == 3))
    adata.var["feature_name"] = [*adata.var_names[:-1], "gene0"]
    adata.var_names = [f"ENSG{j:011}" for j in range(40)]
    results = analyse(adata, DESIGN(), max_steps=20, n_salient_latent=2, accelerator="cpu", progress=False)
    assert results.genes.loc[0, ["gene", "gene_id"]].tolist() == ["gene3", "ENSG00000000003"]
    assert "gene0-1" in set(results.genes["gene"])
    assert results.guides.targets.loc["gene3", "verdict"] == "knocked down, no other effect"
    assert set().union(*results.programmes.gene_sets(symbols=True).values()) <= set(results.genes["gene"])
    assert set().union(*results.programmes.gene_sets().values()) <= set(adata.var_names)
    assert "ENSG00000000003" in set(
        sc.get.rank_genes_groups_df(results.adata, "gene3", key="scident_genes")["names"]
    )
    assert sorted(tl.genes(adata, DESIGN(), gene_list=["gene5", "ENSG00000000003"])["gene"]) == [
        "gene3",
        "gene5",
    ]


@pytest.mark.filterwarnings("ignore:Variable names are not unique")
def test_a_run_numbers_repeated_symbols_and_says_so(screen):
    screen.var_names = [*screen.var_names[:-1], "gene0"]
    results = analyse(screen, DESIGN(), train=False, progress=False)
    assert "gene0-1" in results.adata.var_names
    assert "numbered: 'gene0'" in str(results.audit)


def test_a_run_with_no_control_cells_gives_all_but_the_model():
    names = np.array([f"t{k}" for k in range(12)])
    rng = np.random.default_rng(0)
    labels = ["+".join([*rng.choice(names, 3, replace=False), "control"]) for _ in range(300)]
    results = analyse(poisson_screen(labels), DESIGN(), progress=False)
    assert (results.model, len(results.hits.query("status != 'control guide'"))) == (None, 12)
    assert "No model was trained" in str(results.audit)
