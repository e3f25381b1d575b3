from dataclasses import replace

import anndata
import numpy as np
import pandas as pd
import pytest
from support import poisson_screen

import scident
from scident import Design, analyse, tl
from scident._frame import _fitting
from scident._screen import Screen
from scident.model import Frame, MOCOcVAE

DESIGN = Design(perturbation_key="perturbation", control="control", batch_key="lane")


def test_the_tests_are_those_of_tl_on_one_screen_and_the_input_is_not_changed(screen, monkeypatch):
    screen.obsm["X_scident_salient"] = np.ones((screen.n_obs, 2))
    screen.raw = screen.copy()
    before = repr(screen)
    read = []
    reading = Screen._read
    monkeypatch.setattr(Screen, "_read", lambda *args: read.append(len(args[2])) or reading(*args))
    results = analyse(screen, DESIGN, train=False)
    # The shuffles and the frame take the tests' counts. The two halves of the cells read their own.
    assert read[0] == screen.n_obs >= sum(read[1:])
    assert repr(screen) == before
    assert results.adata.X is screen.X
    assert results.adata.raw.shape == screen.shape
    assert "X_scident_salient" not in results.adata.obsm
    pd.testing.assert_frame_equal(results.hits, tl.hits(screen, DESIGN, control_guides=True))
    pd.testing.assert_frame_equal(results.genes, tl.genes(screen, DESIGN))
    assert "tested perturbations changed" in repr(results)


@pytest.mark.slow
def test_training_writes_nothing_and_the_results_write_everything(screen, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    screen.obs["lane"] = screen.obs["lane"].where(np.arange(screen.n_obs) > 5, "unlabelled only")
    screen.obs.loc[screen.obs_names[:6], "perturbation"] = np.nan
    results = analyse(screen, DESIGN, max_steps=20, n_salient_latent=3, accelerator="cpu")
    assert not list(tmp_path.iterdir())
    results.write("out")
    cells = anndata.read_h5ad("out/annotated.h5ad")
    latent = MOCOcVAE.load("out/model", accelerator="cpu").get_latent_representation(cells)
    np.testing.assert_array_equal(latent, results.adata.obsm["X_scident_salient"])
    assert (tmp_path / "out/summary.txt").read_text(encoding="utf-8") == results.summary()


@pytest.mark.parametrize("read", [scident.io.read_backed, lambda path: anndata.read_h5ad(path, backed="r")])
def test_the_file_that_the_counts_are_read_from_is_not_replaced(screen, tmp_path, read):
    analyse(screen, DESIGN, train=False).write(tmp_path / "first")
    results = analyse(read(tmp_path / "first/annotated.h5ad"), DESIGN, train=False)
    with pytest.raises(FileExistsError, match=r"Inputs of this run.*annotated\.h5ad"):
        results.write(tmp_path / "first", overwrite=True)
    results.write(tmp_path / "second")
    assert (anndata.read_h5ad(tmp_path / "second/annotated.h5ad").X != screen.X).nnz == 0


@pytest.mark.parametrize(
    ("n_controls", "options", "message"),
    [
        (7, {}, "gives 7 control and 100 perturbed cells.*train=False"),
        (100, {"cluster_key": "type"}, "cluster_key='type'"),
        (100, {"label_keys": ["lane", "type"]}, "label_keys='type'"),
        (100, {"replicate_key": "donor"}, "replicate_key='donor' has no value"),
        (100, {"n_salient_latent": 40}, "Lower the latent sizes"),
        (100, {"n_salient_latent": 2, "train": False}, "no effect with train=False"),
        (100, {"gene_sets": {"set": ["TP53", "MDM2", "ATM"]}}, "too few of the expressed genes"),
        (100, {"fdr": 2}, "fdr=2"),
    ],
)
def test_what_can_fail_fails_before_training(monkeypatch, n_controls, options, message):
    monkeypatch.setattr(MOCOcVAE, "train", lambda *args, **kwargs: pytest.fail("training began"))
    labels = ["control"] * n_controls + ["A"] * 100
    adata = poisson_screen(labels, lane="a", donor=[None, *labels[1:]])
    with pytest.raises(ValueError, match=message):
        analyse(adata, replace(DESIGN, replicate_key=options.pop("replicate_key", None)), **options)


def test_the_tests_stand_if_no_frame_can_be_fitted(screen):
    screen.obs.loc[screen.obs_names[:3], ["perturbation", "lane"]] = np.nan
    results = analyse(screen, DESIGN, train=False)
    assert results.programmes is None
    assert "Programmes could not be fitted" in " ".join(results.cautions())


def test_a_run_that_trains_fits_one_frame(screen, monkeypatch):
    fitted = []
    fit = _fitting._fit_to_screen
    monkeypatch.setattr(_fitting, "_fit_to_screen", lambda *args: fitted.append(fit(*args)) or fitted[-1])
    other = Frame.fit(screen, DESIGN)
    results = analyse(screen, DESIGN, compare=other, max_steps=2, accelerator="cpu")
    assert len(fitted) == 4  # the other screen's, the model's, and one for each half of the cells
    assert results.programmes.frame.to_dict() == fitted[1].to_dict()
    assert "shared" in set(results.comparison.matches["status"])
    with pytest.raises(ValueError, match="own frame"):
        analyse(screen, DESIGN, compare=other, salient_prior="standard")


def test_a_column_that_the_run_writes_cannot_be_in_its_design(screen):
    screen.obs["scident_class"] = screen.obs["perturbation"]
    with pytest.raises(ValueError, match="Rename the column"):
        analyse(screen, Design(perturbation_key="scident_class", control="control"), train=False)


def test_a_panel_whose_cells_have_equal_counts_still_has_held_out_cells_to_score():
    adata = poisson_screen(["control"] * 120 + ["A"] * 120, n_genes=6, lane="a")
    adata.X[:120] = adata.X[np.arange(120) % 6]
    results = analyse(adata, DESIGN, max_steps=5, n_background_latent=2, n_salient_latent=2)
    assert results.scores["n_cells"].max() == 24


def test_every_expressed_gene_is_tested_and_the_targets_own(screen):
    screen.var_names = ["P1T1", *screen.var_names[1:]]
    screen.X = screen.X.toarray() * (np.arange(screen.n_vars) > 1)
    results = analyse(screen[:300], DESIGN, train=False, n_top_genes=10)
    assert set(results.genes["gene"].dropna()) == set(screen.var_names) - {"gene1"}
