import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from support import latents, quick_model, train

from scident.model import VARIANTS, MOCOcVAE

RELOAD = """
import sys, anndata, numpy, scident
model = scident.model.MOCOcVAE.load("model")
numpy.save("salient.npy", model.get_latent_representation(anndata.read_h5ad("screen.h5ad")))
"""


def test_a_new_process_gives_the_same_latents_without_the_data(model, screen, tmp_path):
    model.save(tmp_path / "model")
    screen.write_h5ad(tmp_path / "screen.h5ad")
    subprocess.run([sys.executable, "-c", RELOAD], cwd=tmp_path, check=True)
    np.testing.assert_array_equal(np.load(tmp_path / "salient.npy"), model.get_latent_representation())


@pytest.mark.parametrize("variant", VARIANTS)
def test_everything_is_restored(screen, tmp_path, variant):
    screen.obs["number"] = np.arange(400.0)
    setup = {"control": ["control", "P1T1"], "batch_key": "lane", "continuous_covariate_keys": "number"}
    model = quick_model(screen, variant=variant, nb_shape=4, setup=setup)
    model.module.multipliers[:] = torch.tensor([3.0, 4.0])
    model.save(tmp_path, save_anndata=True)
    loaded = MOCOcVAE.load(tmp_path)
    assert (loaded.design, loaded.objective, loaded.seed) == (model.design, model.objective, model.seed)
    assert str(loaded.report()) == str(model.report())
    torch.testing.assert_close(loaded.module.state_dict(), model.module.state_dict(), rtol=0, atol=0)
    pd.testing.assert_frame_equal(loaded.get_normalized_expression(), model.get_normalized_expression())
    np.testing.assert_array_equal(latents(train(loaded, max_steps=5)), latents(train(model, max_steps=5)))


def test_loading_onto_other_data_matches_genes_by_name(model, screen, tmp_path):
    model.save(tmp_path / "first")
    loaded = MOCOcVAE.load(tmp_path / "first", screen[:50, ::-1])
    np.testing.assert_array_equal(latents(loaded), latents(model, indices=range(50)))
    loaded.save(tmp_path / "second")
    np.testing.assert_array_equal(latents(MOCOcVAE.load(tmp_path / "second"), screen), latents(model))
    with pytest.raises(ValueError, match="'gene0'"):
        MOCOcVAE.load(tmp_path / "first", screen[:, 1:])


def test_a_model_without_data_asks_for_some(model, tmp_path):
    model.save(tmp_path)
    with pytest.raises(ValueError, match="loaded without its data"):
        MOCOcVAE.load(tmp_path).get_elbo()


@pytest.mark.parametrize("failure", [OSError("No space left on device"), KeyboardInterrupt()])
def test_a_failed_save_leaves_the_previous_one_whole(model, screen, tmp_path, monkeypatch, failure):
    model.save(tmp_path, save_anndata=True)
    before = {path.name: path.read_bytes() for path in tmp_path.iterdir()}

    def write_half(_, path, **__):
        with open(path, "wb") as stream:
            stream.write(b"half")
        raise failure

    other = quick_model(screen[:200])
    monkeypatch.setattr(torch, "save", write_half)
    with pytest.raises(type(failure)):
        other.save(tmp_path, overwrite=True, save_anndata=True)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_saving_overwrites_only_the_model_and_only_when_asked(model, screen, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    model.save(tmp_path)
    other = quick_model(screen)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        other.save(tmp_path)
    other.save(tmp_path, overwrite=True)
    np.testing.assert_array_equal(latents(MOCOcVAE.load(tmp_path), screen), latents(other))
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_a_newer_format_is_refused(model, tmp_path):
    model.save(tmp_path)
    saved = torch.load(tmp_path / "model.pt", weights_only=False)
    assert saved["attr_dict"]["registry_"]["scident_format_version"] == 2
    saved["attr_dict"]["registry_"]["scident_format_version"] = 99
    torch.save(saved, tmp_path / "model.pt")
    with pytest.raises(ValueError, match=r"format 99.*Upgrade"):
        MOCOcVAE.load(tmp_path)


def test_the_file_names_no_class_that_a_release_could_move(model, tmp_path):
    model.save(tmp_path)
    pickled = torch.serialization.get_unsafe_globals_in_checkpoint(tmp_path / "model.pt")
    assert not [name for name in pickled if name.startswith(("scident", "pandas", "scvi"))]


def test_the_inherited_registry_methods_work(screen, tmp_path, capsys):
    model = quick_model(screen, setup={"batch_key": "lane"})
    assert model.get_setup_arg("batch_key") == "lane"
    assert (model.summary_stats.n_vars, model.summary_stats.n_batch) == (60, 2)
    assert model.get_from_registry(screen, "X") is model.data_registry("X") is screen.X
    model.adata = screen[:100, ::-1].copy()
    model.deregister_manager()
    assert model.transfer_fields(screen.copy()).summary_stats.n_cells == 400
    model.save(tmp_path, save_anndata=True)
    np.testing.assert_array_equal(latents(MOCOcVAE.load(tmp_path)), latents(model, screen, range(100)))
    MOCOcVAE.view_setup_args(str(tmp_path))
    assert "'lane'" in capsys.readouterr().out
