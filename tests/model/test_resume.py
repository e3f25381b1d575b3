import errno
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch import Callback
from support import latents, quick_model, train

from scident import datasets, io
from scident.model import MOCOcVAE, MultiGroupVAE


class Crash(Callback):
    def __init__(self, step):
        self.step = step

    def on_train_batch_end(self, trainer, plan, *_):
        if plan.step == self.step:
            raise MemoryError


def crashed(adata, file, step=130, **options):
    training = {"checkpoint": file, "checkpoint_interval": 0, "callbacks": [Crash(step)]}
    with pytest.raises(MemoryError):
        quick_model(adata, training=training, **{"max_steps": 250} | options)


def assert_same(model, other):
    torch.testing.assert_close(model.module.state_dict(), other.module.state_dict(), rtol=0, atol=0)
    pd.testing.assert_frame_equal(pd.DataFrame(model.history_), pd.DataFrame(other.history_))


@pytest.mark.parametrize("options", [{}, {"variant": "cVAE"}, {"max_steps": None}])
@pytest.mark.slow
def test_a_resumed_run_is_the_unbroken_one(screen, tmp_path, caplog, options):
    options = {"max_steps": 250} | options
    unbroken = quick_model(screen, **options)
    step = unbroken.report().n_steps - 20
    crashed(screen, tmp_path / "run.pt", step, **options)
    resumed = quick_model(screen, training={"checkpoint": tmp_path / "run.pt"}, **options)
    assert f"from step {step // 100 * 100}" in caplog.text
    assert_same(resumed, unbroken)
    assert str(resumed.report()) == str(unbroken.report())
    # The finished run is in the file, in case the model was never saved.
    again = quick_model(
        screen, training={"checkpoint": tmp_path / "run.pt", "callbacks": [Crash(step)]}, **options
    )
    assert_same(again, unbroken)
    with pytest.raises(ValueError, match="has finished the run"):
        train(again, checkpoint=tmp_path / "run.pt", max_steps=options["max_steps"])


@pytest.mark.slow
def test_it_resumes_in_the_middle_of_a_shuffle_buffer(screen, tmp_path, monkeypatch):
    monkeypatch.setattr("scident._screen._cells.BUFFER_ENTRIES", 1000)
    screen.write_h5ad(tmp_path / "screen.h5ad")
    backed, file = io.read_backed(tmp_path / "screen.h5ad"), tmp_path / "run.pt"
    crashed(backed, file)
    assert_same(*(quick_model(backed, max_steps=250, training={"checkpoint": x}) for x in (file, None)))


@pytest.mark.slow
def test_the_interrupted_model_itself_goes_on_also_in_a_second_run(tmp_path):
    adata, models = datasets.simulate_groups(n_cells=60), []
    MultiGroupVAE.setup_anndata(adata, group_key="group")
    for _ in range(2):
        models.append(train(MultiGroupVAE(adata, n_hidden=32, seed=0), max_steps=20))
    run = {"max_steps": 220, "checkpoint": tmp_path / "run.pt"}
    with pytest.raises(MemoryError):
        train(models[0], checkpoint_interval=0, callbacks=[Crash(110)], **run)
    with pytest.raises(ValueError, match="from a model of 20 steps"):
        train(MultiGroupVAE(adata, n_hidden=32, seed=0), **run)
    assert_same(train(models[0], **run), train(models[1], max_steps=220))


@pytest.mark.slow
def test_a_model_with_no_seed_takes_the_checkpoints(screen, tmp_path):
    crashed(screen, tmp_path / "run.pt", seed=None)
    resumed = quick_model(screen, max_steps=250, seed=None, training={"checkpoint": tmp_path / "run.pt"})
    assert_same(resumed, quick_model(screen, max_steps=250, seed=resumed.settings["seed"]))


def test_another_runs_checkpoint_is_refused_and_kept(screen, tmp_path):
    crashed(screen, file := tmp_path / "run.pt")
    content, relabelled = file.read_bytes(), screen.copy()
    relabelled.obs["perturbation"] = relabelled.obs["perturbation"].to_numpy()[::-1]
    for adata, options, name in [
        (screen, {"seed": 1}, "seed"),
        (screen, {"cka_bound": 0.2}, "cka_bound"),
        (screen, {"max_steps": 300}, "max_steps"),
        (relabelled, {}, "the training cells"),
    ]:
        with pytest.raises(ValueError, match=f"differs in '{name}'"):
            quick_model(adata, training={"checkpoint": file}, **{"max_steps": 250} | options)
    assert file.read_bytes() == content


def test_other_files_are_not_taken_for_a_checkpoint(model, screen, tmp_path):
    model.save(tmp_path)
    (tmp_path / "notes.txt").write_text("my notes")
    (tmp_path / "empty").touch()
    torch.save({"weights": torch.ones(1)}, tmp_path / "other.pt")
    for file in tmp_path, *tmp_path.iterdir():
        with pytest.raises(ValueError, match="is not a checkpoint"):
            quick_model(screen, training={"checkpoint": file})
    assert (tmp_path / "notes.txt").read_text() == "my notes"


def test_a_full_disk_stops_nothing_and_keeps_the_last_checkpoint(screen, tmp_path, monkeypatch, caplog):
    crashed(screen, file := tmp_path / "run.pt")
    content, write = file.read_bytes(), Path.write_bytes

    def half(path, data):
        write(path, data[: len(data) // 2])
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", half)
    assert quick_model(screen, max_steps=250, training={"checkpoint": file}).report().n_steps == 250
    assert "No space left" in caplog.text
    assert list(tmp_path.iterdir()) == [file]
    assert file.read_bytes() == content


KILLED_IN_THE_SECOND_WRITE = """
import os, pathlib, signal
from scident.cli import main
from scident.train import Checkpoint

def write(path, data, whole=pathlib.Path.write_bytes):
    last = (path.parents[1] / path.name).exists()
    whole(path, data[: len(data) // 2] if last else data)
    if last:
        os.kill(os.getpid(), signal.SIGKILL)

Checkpoint.due, pathlib.Path.write_bytes = True, write
main()
"""


@pytest.mark.slow
def test_the_command_goes_on_after_a_kill_during_a_write(screen, tmp_path, monkeypatch, caplog):
    from scident.cli import main

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("scident.io._formats.LOADED_ENTRIES", 0)
    screen.write_h5ad("screen.h5ad")
    command = "run screen.h5ad --perturbation-key perturbation --control control --out out --max-steps 250"
    killed = subprocess.run([sys.executable, "-c", KILLED_IN_THE_SECOND_WRITE, *command.split()])
    assert killed.returncode == -signal.SIGKILL
    assert {path.name for path in Path("out").glob("[!.]*")} == {
        "checkpoint.pt",
        "report.html",
        "scident-manifest.json",
    }

    monkeypatch.setattr(sys, "argv", ["scident", *command.split()])
    with pytest.raises(SystemExit, match=r"^0$"):
        main()
    assert "from step 100" in caplog.text
    assert not [*Path("out").glob(".*"), *Path("out").glob("checkpoint*")]
    sizes = {"n_background_latent": 10, "n_salient_latent": None, "n_hidden": 128}
    unbroken = quick_model(screen, max_steps=250, setup={"batch_key": "lane"}, **sizes)
    annotated = io.read_backed("out/annotated.h5ad")
    np.testing.assert_array_equal(latents(MOCOcVAE.load("out/model", annotated)), latents(unbroken))


class Terminate(Crash):
    def on_train_batch_end(self, trainer, plan, *_):
        if plan.step == self.step:
            signal.raise_signal(signal.SIGTERM)


@pytest.mark.parametrize("step", [20, 130])
@pytest.mark.slow
def test_a_terminated_run_saves_its_checkpoint_and_exits_as_killed(screen, tmp_path, step):
    file = tmp_path / "run.pt"
    with pytest.raises(SystemExit) as stop:
        quick_model(screen, max_steps=150, training={"checkpoint": file, "callbacks": [Terminate(step)]})
    assert stop.value.code == 143
    assert max(torch.load(file)["state"]["rounds"], default=0) == step // 100 * 100
    resumed = quick_model(screen, max_steps=150, training={"checkpoint": file})
    assert_same(resumed, quick_model(screen, max_steps=150))


@pytest.mark.parametrize("content", [b"", b"PK\x03\x04 cut short"])
def test_a_damaged_checkpoint_is_set_aside(screen, tmp_path, caplog, content):
    (tmp_path / "run.pt").write_bytes(content)
    assert quick_model(screen, training={"checkpoint": tmp_path / "run.pt"}).report().n_steps == 10
    assert [file.read_bytes() for file in tmp_path.glob("run.pt.damaged-*")] == [content]
    assert "starts afresh" in caplog.text
