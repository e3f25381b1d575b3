import anndata
import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score
from support import poisson_screen, quick_model, untrained

from scident import tl


def test_responders_guides_and_false_calls(tmp_path):
    rng, labels = np.random.default_rng(0), np.repeat(["control", "A", "null", ""], [3000, 800, 200, 5])
    guide = np.where(labels == "A", np.resize(["good", "poor"], len(labels)), labels)
    truth = rng.random(len(labels)) < pd.Series(guide).map({"good": 0.9, "poor": 0.3}).to_numpy()
    adata = poisson_screen(labels, np.outer(truth, [0.5] * 10 + [0] * 190), 200, guide=guide)
    result = tl.responders(
        adata, untrained(adata, guide_key="guide", size_factor_key="size"), false_call_rate=0.1
    )
    cells, own = result.cells, labels == "A"
    assert roc_auc_score(truth[own], cells["probability"][own]) > 0.97
    np.testing.assert_allclose(result.guides["efficiency"], [0.9, 0.3, np.nan], atol=0.06)
    assert result.targets.loc["A", "false_call_rate"] == pytest.approx(0.1, abs=0.025)
    assert (cells["responder"] == truth)[own].mean() > 0.93
    assert result.targets.loc["A", "called"] == pytest.approx(0.6 + 0.4 * 0.1, abs=0.04)
    assert cells["probability"][~own].isna().all()
    adata.write_h5ad(tmp_path / "screen.h5ad")
    obs = anndata.read_h5ad(tmp_path / "screen.h5ad").obs
    assert set(obs["scident_class"].dropna()) == {"control", "A KO", "A NP"}
    assert obs["scident_class_global"].eq("KO").equals(cells["responder"].rename("scident_class_global"))
    assert obs["scident_class"][-5:].isna().all()


def test_a_cells_own_label_does_not_make_it_a_responder():
    adata = poisson_screen(np.repeat(["control", "A"], [1000, 200]), n_genes=1000)
    claimed = pd.DataFrame({"status": ["hit"]}, ["A"])
    result = tl.responders(adata, untrained(adata), hits=claimed, key_added=None)
    assert result.targets.loc["A", "called"] < 0.12
    assert "scident_class" not in adata.obs
    with pytest.raises(ValueError, match="index must hold the labels"):
        tl.responders(adata, untrained(adata), hits=claimed.reset_index())


def test_programmes_add_up_to_the_true_effects_and_group_the_targets(fitted, tmp_path):
    adata, model = fitted[0].copy(), fitted[1]
    result = tl.programmes(adata, model, n_genes=10)
    assert sorted(set(part.index.str[:2]).pop() for _, part in result.clusters.groupby(result.clusters)) == [
        "P1",
        "P2",
        "P3",
        "P4",
    ]
    assert (result.clusters.groupby(result.clusters.index.str[:2]).nunique() == 1).all()
    slopes = result.genes.pivot(index="gene", columns="programme", values="log2_fold_change").loc[
        adata.var_names
    ]
    truth = adata.varm["true_log2_fold_change"] @ adata.obsm["true_salient"][
        adata.obs["perturbation"] == "P2T1"
    ].mean(0)
    predicted = slopes @ result.targets.loc["P2T1"]
    assert np.corrcoef(predicted, truth)[0, 1] > 0.85
    assert np.polyfit(truth, predicted, 1)[0] == pytest.approx(1, abs=0.25)

    result.write_gmt(tmp_path / "sets.gmt")
    rows = [line.split("\t") for line in (tmp_path / "sets.gmt").read_text().splitlines()]
    assert {row[0]: row[2:] for row in rows} == result.gene_sets()
    assert max(map(len, result.gene_sets().values())) == 10
    assert (adata.varm["scident_programmes"].loc[result.gene_sets()["salient_1_down"], "salient_1"] < 0).all()
    with pytest.raises(FileExistsError):
        result.write_gmt(tmp_path / "sets.gmt")


def test_no_signal_gives_no_programme():
    adata = poisson_screen(np.repeat(["control", "A", "B"], 100))
    result = tl.programmes(adata, quick_model(adata))
    assert (result.gene_sets(), result.targets.shape, len(result.clusters)) == ({}, (2, 0), 0)


@pytest.mark.parametrize(("start", "to"), [("control", "P1T1"), ("P1T1", None), ("P1T1", "P3T2")])
def test_counterfactuals_follow_the_true_effects(fitted, start, to):
    adata, model = fitted
    labels = adata.obs["perturbation"]
    activity = pd.DataFrame(adata.obsm["true_salient"]).groupby(labels.to_numpy()).mean()
    truth = adata.varm["true_log2_fold_change"] @ (activity.loc[to or "control"] - activity.loc[start])
    cells = np.flatnonzero(labels == start)[:100][::-1]
    result = tl.counterfactual(adata, model, to=to, indices=cells, n_samples=30)
    assert result.obs_names.equals(adata.obs_names[cells])
    assert np.corrcoef(result.var["log2_fold_change"], truth)[0, 1] > 0.9
    assert ((result.layers["low"] < result.X) & (result.layers["high"] > result.X)).mean() > 0.99
    # A cell keeps its own type: genes that no programme moves stay where they were.
    still = np.log(result.X / result.layers["factual"])[:, truth == 0]
    assert np.abs(still).mean() < 0.2


def test_a_control_as_a_control_is_itself_and_intervals_nest(screen, model):
    cells, genes = screen.obs["perturbation"] == "control", ["gene7", "gene2"]
    narrow, wide = (
        tl.counterfactual(screen, model, indices=cells, gene_list=genes, interval=x) for x in (0.5, 0.9)
    )
    np.testing.assert_array_equal(wide.X, wide.layers["factual"])
    assert (wide.layers["low"] < narrow.layers["low"]).all()
    expected = model.get_normalized_expression(
        screen, cells, gene_list=genes, n_samples=200, library_size=model.design.median_size, seed=0
    )
    np.testing.assert_allclose(wide.X.mean(axis=0), expected.mean(), rtol=0.02)
    with pytest.raises(ValueError, match="closest are: 'P1T1'"):
        tl.counterfactual(screen, model, to="p1t1")
