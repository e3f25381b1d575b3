"""Files that earlier releases saved open whole."""

import json
import shutil
from hashlib import sha256
from pathlib import Path

import anndata
import numpy as np
import pytest
import torch
from saved_outputs import SIZES, TRAINING, outputs, setup_of
from support import SHARED, latents, set_up, train

from scident._files import write_csv
from scident.flows import TriangularFlow
from scident.linear import ContrastivePCA
from scident.model import Frame, MOCOcVAE, MultiGroupVAE
from scident.report import Results
from scident.report._tables import tables

FORMATS = sorted(Path(__file__).parent.glob("format-*"))


def assert_close(found, expected, name, tolerance=1e-4):
    scale = np.abs(expected).max()
    np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance * scale, err_msg=name)


@pytest.mark.parametrize("folder", FORMATS, ids=lambda folder: folder.name)
def test_every_kind_of_file_gives_the_outputs_of_its_release(folder):
    found = outputs(anndata.read_h5ad(folder / "cells.h5ad"), folder)
    expected = dict(np.load(folder / "expected.npz"))
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        assert_close(found[name], values, name)


@pytest.mark.slow
@pytest.mark.parametrize("folder", FORMATS, ids=lambda folder: folder.name)
@pytest.mark.parametrize(("name", "tolerance"), [("finished.pt", 1e-4), ("stopped.pt", 0.02)])
def test_a_checkpoint_ends_in_the_model_of_its_release(folder, name, tolerance, tmp_path):
    cells = anndata.read_h5ad(folder / "cells.h5ad")
    set_up(cells, **setup_of(cells))
    checkpoint = shutil.copy(folder / name, tmp_path)
    model = train(MOCOcVAE(cells, **SIZES), max_steps=TRAINING["max_steps"], checkpoint=checkpoint)
    model.save(tmp_path / "model")
    expected = latents(MOCOcVAE.load(folder / "model"), cells)
    assert_close(latents(model), expected, name, tolerance)
    assert_close(latents(MOCOcVAE.load(tmp_path / "model"), cells), expected, name, tolerance)


@pytest.mark.parametrize("folder", FORMATS, ids=lambda folder: folder.name)
def test_an_earlier_model_reports_trains_on_and_is_saved_again(folder, tmp_path):
    cells = anndata.read_h5ad(folder / "cells.h5ad")
    model = MOCOcVAE.load(folder / "model", cells)
    assert model.report().perturbations["n_cells"].sum() == cells.n_obs
    assert "salient axes" in str(model.identifiability())
    train(model, max_steps=5).save(tmp_path)
    loaded = MOCOcVAE.load(tmp_path, cells)
    assert loaded.report().n_steps == TRAINING["max_steps"] + 5
    np.testing.assert_array_equal(latents(loaded), latents(model))


@pytest.fixture
def format_1(tmp_path):
    return shutil.copytree(FORMATS[0], tmp_path / "format-1")


def test_format_1_opens_with_numpy_settings_and_the_parameters_of_a_pyro_model(format_1):
    file = format_1 / "model" / "model.pt"
    content = torch.load(file, weights_only=False)
    content["attr_dict"]["init_params_"]["non_kwargs"] |= {
        "seed": np.int64(7),
        "decoder": np.str_("piecewise"),
    }
    content["model_state_dict"]["pyro_param_store"] = {
        "params": {"scale": torch.ones(1, requires_grad=True)},
        "constraints": {"scale": torch.distributions.constraints.positive},
    }
    torch.save(content, file)
    assert MOCOcVAE.load(file.parent).seed == 7


def test_format_1_finds_its_training_cells_or_says_that_it_cannot(caplog):
    cells = anndata.read_h5ad(FORMATS[0] / "cells.h5ad")
    model = MOCOcVAE.load(FORMATS[0] / "model", cells)
    trained = np.isin(np.arange(cells.n_obs), model.train_indices)
    np.testing.assert_array_equal(model.was_trained_on(cells[::-1]), trained[::-1])

    edited = cells.copy()
    edited.X = cells.X.toarray()
    edited.X[::3, 0] += 1
    np.testing.assert_array_equal(model.was_trained_on(edited), trained)
    assert not caplog.text
    edited_everywhere = edited.copy()
    edited_everywhere.X += 1
    for unclear in edited[::-1], edited[:200], edited_everywhere:
        with pytest.raises(ValueError, match="only by their counts"):
            model.was_trained_on(unclear)
    np.testing.assert_array_equal(model.was_trained_on(cells[:100]), trained[:100])
    assert "only by their counts" in caplog.text

    model.adata = cells[::-1].copy()
    with pytest.raises(ValueError, match="another order"):
        _ = model.validation_indices


def test_the_constraints_of_format_1_get_a_status():
    report = MOCOcVAE.load(FORMATS[0] / "model").report()
    assert report.constraints.loc["cka", "value"] > report.constraints.loc["cka", "bound"]
    assert report.constraints.loc["cka", "status"] == "cannot tell"
    assert MultiGroupVAE.load(FORMATS[0] / "groups").constraints()["status"].notna().all()


def test_overwriting_format_1_keeps_data_that_may_be_the_users_and_does_not_read_them(format_1):
    MOCOcVAE.load(format_1 / "model").save(format_1 / "query", overwrite=True)
    assert (format_1 / "query" / "adata.h5ad").exists()
    assert MOCOcVAE.load(format_1 / "query").adata is None


def test_a_second_set_of_format_1_opens(tmp_path):
    folder = SHARED.parent / "format-1"
    if not folder.exists():
        pytest.skip(f"there is no {folder}")
    cells = anndata.read_h5ad(folder / "cells.h5ad")
    model = MOCOcVAE.load(folder / "model", cells)
    groups = MultiGroupVAE.load(folder / "multi_group", cells)
    embedded = ContrastivePCA.load(folder / "cpca.npz").transform(cells.X.log1p())
    found = {
        "model_salient": model.get_latent_representation(),
        "model_background": model.get_latent_representation(representation_kind="background"),
        "model_expression": model.get_normalized_expression(indices=range(50)),
        "frame": Frame.load(folder / "frame.json").transform(cells),
        "multi_group_shared": groups.get_latent_representation(),
        "cpca": embedded,
        "flow_log_prob": TriangularFlow.load(folder / "flow.npz").log_prob(embedded),
    }
    expected = np.load(folder / "expected.npz")
    for name, values in found.items():
        assert_close(values, expected[name], name)

    set_up(cells, batch_key="lane")
    resumed = MOCOcVAE(cells, **model.settings)
    checkpoint = shutil.copyfile(folder / "checkpoint.pt", tmp_path / "checkpoint.pt")
    train(resumed, checkpoint=checkpoint)
    assert_close(resumed.get_latent_representation(), expected["model_salient"], "checkpoint")


def test_a_second_set_of_formats_2_and_3_opens(tmp_path):
    folder = SHARED.parent / "format-3"
    if not folder.exists():
        pytest.skip(f"there is no {folder}")
    cells = anndata.read_h5ad(folder / "cells.h5ad")
    expected = np.load(folder / "expected.npz")
    assert_close(Frame.load(folder / "frame.json").transform(cells), expected["frame"], "frame")
    for name in "doses", "mixture", "model":
        model = MOCOcVAE.load(folder / name, cells)
        for block in model.blocks:
            found = model.get_latent_representation(representation_kind=block)
            assert_close(found, expected[f"{name}_{block}"], name)
        assert_close(model.get_normalized_expression(indices=range(50)), expected[f"{name}_expression"], name)

    set_up(cells, batch_key="lane")
    resumed = MOCOcVAE(cells, **model.settings)
    train(resumed, max_steps=150, checkpoint=shutil.copyfile(folder / "checkpoint.pt", tmp_path / "run.pt"))
    assert_close(resumed.get_latent_representation(), expected["model_salient"], "checkpoint")


@pytest.mark.parametrize("folder", sorted(Path(__file__).parent.glob("results-*/*")), ids=lambda x: x.name)
def test_a_folder_of_results_gives_the_tables_that_its_release_wrote(folder, tmp_path):
    """Between them, these runs hold every kind of result. Their manifests have their tables' checksums."""
    written = json.loads((folder / "scident-manifest.json").read_text())["sha256"]
    found = tables(Results.read(folder))
    assert {f"{name}.csv" for name in found} == {name for name in written if name.endswith(".csv")}
    for name, table in found.items():
        write_csv(table, tmp_path / "table.csv")
        content = (tmp_path / "table.csv").read_bytes().replace(b"\r\n", b"\n")
        assert sha256(content).hexdigest() == written[f"{name}.csv"], name
