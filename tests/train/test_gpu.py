"""Training on a real GPU. Without one, ``test_devices.py`` checks that path on the CPU."""

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback
from support import DESIGN, latents, quick_model

from scident import analyse
from scident.model import MOCOcVAE
from scident.report import Results

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU, and SCIDENT_TEST_GPU=1")

ON_GPU = {"accelerator": "cuda"}


class Crash(Callback):
    def on_train_batch_end(self, trainer, plan, *_):
        if plan.step == 130:
            raise MemoryError


@pytest.mark.parametrize("mixed_precision", [False, True])
def test_a_gpu_finds_the_axes_of_a_cpu(fitted, mixed_precision):
    adata, on_cpu = fitted
    model = MOCOcVAE(adata, **on_cpu.settings)
    model.train(mixed_precision=mixed_precision, max_steps=1200, **ON_GPU)
    axes = [m.get_latent_representation()[:, :4].T for m in (model, on_cpu)]
    assert np.diag(np.corrcoef(*axes), 4).min() > 0.98


def test_a_model_moves_between_the_devices_and_prints_no_banner(screen, tmp_path, capfd, caplog):
    model = quick_model(screen, training=ON_GPU)
    assert model.device.type == "cuda"
    assert "CUDA" not in capfd.readouterr().err + caplog.text
    model.save(tmp_path / "model")
    on_cpu = MOCOcVAE.load(tmp_path / "model", screen, accelerator="cpu")
    np.testing.assert_allclose(latents(on_cpu), latents(model), atol=1e-5)


@pytest.mark.parametrize("options", [{}, {"salient_prior": "learned"}])
def test_a_resumed_run_is_the_unbroken_one(screen, tmp_path, options):
    saving = {"checkpoint": tmp_path / "run.pt", "checkpoint_interval": 0, **ON_GPU}
    with pytest.raises(MemoryError):
        quick_model(screen, max_steps=250, training={"callbacks": [Crash()], **saving}, **options)
    resumed, unbroken = (quick_model(screen, max_steps=250, training=x, **options) for x in (saving, ON_GPU))
    np.testing.assert_array_equal(latents(resumed), latents(unbroken))


def test_a_run_takes_the_gpu_and_its_results_open_on_a_cpu(screen, tmp_path):
    results = analyse(screen, DESIGN(), max_steps=20, n_salient_latent=3, progress=False)
    assert results.model.device.type == "cuda"
    results.write(tmp_path / "out")
    opened = Results.read(tmp_path / "out")
    salient = results.adata.obsm["X_scident_salient"]
    np.testing.assert_allclose(opened.model.get_latent_representation(), salient, atol=1e-5)
