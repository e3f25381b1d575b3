import anndata
import numpy as np
import pandas as pd
import pytest
from support import latents, quick_model

from scident import metrics, tl


def test_embeddings_survive_an_h5ad_round_trip(model, screen, tmp_path):
    view = screen[100:]
    tl.embed(view, model)
    view.write_h5ad(tmp_path / "embedded.h5ad")
    obsm = anndata.read_h5ad(tmp_path / "embedded.h5ad").obsm
    np.testing.assert_array_equal(
        np.c_[obsm["X_scident_background"], obsm["X_scident_salient"]], latents(model, view)
    )
    assert "X_scident_salient" not in screen.obsm


def test_the_table_holds_each_metric_on_the_right_cells(model, screen):
    table = tl.evaluate(screen, model, cluster_key="programme", label_keys="cell_type", held_out=False)
    value = table.set_index(["metric", "block", "label"])["value"]
    z, s = np.split(latents(model), [4], axis=1)
    hit = (screen.obs["perturbation"] != "control").to_numpy()
    assert value["ARI", "salient", "programme"] == metrics.ari(s[hit], screen.obs["programme"][hit])
    assert value["cMCC-S", "both", ""] == metrics.cmcc(z[hit], s[hit], method="spearman")
    assert value["accuracy", "background", "cell_type"] == metrics.label_leakage(z, screen.obs["cell_type"])
    assert value["accuracy", "salient", "is perturbed"] == metrics.label_leakage(s, hit)
    assert table.query("label == 'cell_type'")["chance"].tolist() == [0.25, 0.25]

    plain = {"background": z, "salient": s}
    columns = {"cluster_key": "programme", "label_keys": "cell_type", "perturbation_key": "perturbation"}
    pd.testing.assert_frame_equal(tl.evaluate(screen, plain, control="control", **columns), table)


def test_a_model_is_scored_on_cells_it_did_not_train_on_whatever_their_names_and_order(model, screen):
    expected = tl.evaluate(screen, model, indices=model.validation_indices, held_out=False)
    pd.testing.assert_frame_equal(tl.evaluate(screen, model), expected)
    moved = screen[::-1, ::-1].copy()
    moved.obs_names = screen.obs_names
    assert np.flatnonzero(model.was_trained_on(moved)[::-1]).tolist() == model.train_indices.tolist()


def test_unlabelled_cells_are_not_scored(model, screen):
    expected = tl.evaluate(screen, model, indices=range(50, 400))
    screen.obs["perturbation"] = screen.obs["perturbation"].mask(np.arange(400) < 50)
    pd.testing.assert_frame_equal(tl.evaluate(screen, model), expected)


def test_a_mistyped_column_is_named(model, screen):
    with pytest.raises(ValueError, match=r"'celltype'.*has: 'cell_type'"):
        tl.evaluate(screen, model, label_keys=["celltype"])


def test_a_lane_with_only_unlabelled_cells_is_embedded(screen):
    unlabelled = np.arange(screen.n_obs) < 30
    screen.obs["lane"] = screen.obs["lane"].mask(unlabelled, "c")
    screen.obs["perturbation"] = screen.obs["perturbation"].mask(unlabelled)
    model = quick_model(screen, n_salient_latent=8, setup={"batch_key": "lane"})
    tl.embed(screen, model)
    assert np.isfinite(screen.obsm["X_scident_salient"]).all()
    assert not model.was_trained_on()[unlabelled].any()
