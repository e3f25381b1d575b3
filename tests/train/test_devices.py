"""The GPU's path, without a GPU: its values on a CPU, and its step on tensors that cannot be read."""

import os
import subprocess
import sys
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_only
from sklearn.exceptions import ConvergenceWarning
from support import SHORT_RUN, latents, quick_model, train, untrained

from scident import datasets, flows
from scident.model import MOCOcVAE, MultiGroupVAE
from scident.model._setup import training_cells
from scident.train import Hardware, make_batch, seeded
from scident.train._group_objective import _active_set_weights, mgda_weights
from scident.train._optimiser import Optimiser
from scident.train._resident import Resident


def grouped(screen):
    MultiGroupVAE.setup_anndata(screen, group_key="cell_type")
    return train(MultiGroupVAE(screen, n_hidden=32, seed=0), max_steps=2)


def continuous(screen):
    screen.X = np.log1p(screen.X.toarray())
    screen.X[::3, 5] = np.nan
    return quick_model(screen, setup={"continuous": True})


MODELS = {
    "default": lambda screen: quick_model(screen, setup={"batch_key": "lane"}),
    "poisson": lambda screen: quick_model(screen, gene_likelihood="poisson", kernel="rbf", weighting="equal"),
    "cVAE": lambda screen: quick_model(screen, variant="cVAE", salient_prior="learned"),
    "continuous": continuous,
    "grouped": grouped,
}


def one_step(model, batch, sizes):
    torch.manual_seed(0)
    loss, record = model.objective.loss(model.module, model.module(batch, sizes), sizes, 1.0)
    return loss, record, [value for value in model.module.parameters() if value.requires_grad]


def some_cells(model):
    cells, rows = training_cells(model.adata, model.design, None)
    groups = [group[:30] for group in cells.groups(rows)]
    model.module.multipliers.fill_(1)
    return cells, rows, np.concatenate(groups), list(map(len, groups))


@pytest.mark.parametrize("name", MODELS)
def test_resident_cells_give_the_loss_and_gradients_of_sparse_ones(screen, name):
    model = MODELS[name](screen)
    results = []
    cells, rows, chosen, sizes = some_cells(model)
    dense = Resident(cells, rows, np.zeros((screen.n_obs, 2), int), torch.device("cpu")).batch(chosen)
    for batch in make_batch(cells, chosen), dense:
        loss, _, weights = one_step(model, batch, sizes)
        results.append([loss, *torch.autograd.grad(loss, weights)])
    torch.testing.assert_close(*results, rtol=2e-3, atol=2e-4)


def test_mixed_precision_barely_moves_the_gradient(screen):
    model = quick_model(screen, variant="MO-cVAE")
    gradients = []
    cells, rows, chosen, sizes = some_cells(model)
    dense = Resident(cells, rows, np.zeros((screen.n_obs, 2), int), torch.device("cpu")).batch(chosen)
    for batch in dense, dense.halved():
        loss, _, weights = one_step(model, batch, sizes)
        gradients.append(torch.cat([part.flatten() for part in torch.autograd.grad(loss, weights)]))
    assert 0 < (gradients[1] - gradients[0]).norm() < 0.02 * gradients[0].norm()


@pytest.mark.parametrize("resident", [True, False])
@pytest.mark.parametrize("name", MODELS)
def test_a_step_reads_nothing_back_from_the_device(screen, name, resident):
    model = MODELS[name](screen)
    device = torch.device("meta")
    cells, rows, chosen, sizes = some_cells(model)
    optimiser = Optimiser(model.module, torch.from_numpy(cells.labels[rows]))
    if optimiser._decay:
        optimiser._decay = optimiser._decay[0], optimiser._decay[1].to(device)
    model.module.to(device)
    batch = (
        Resident(cells, rows, np.zeros((screen.n_obs, 2), int), device).batch(chosen)
        if resident
        else make_batch(cells, chosen).to(device)
    )
    optimiser.prepare(0.1)
    loss, record, weights = one_step(model, batch.halved(), sizes)
    model.objective.ascend(model.module, record)
    loss.backward()
    assert all(weight.grad.is_meta for weight in weights)
    with pytest.raises(RuntimeError, match="meta"):
        loss.item()


@given(st.integers(0, 2**31), st.integers(2, 12), st.floats(0, 2))
def test_weights_in_fixed_steps_are_as_good_as_the_exact_ones(seed, n_groups, common):
    torch.manual_seed(seed)
    gradients = torch.randn(n_groups, 30) * torch.rand(n_groups, 1).add(0.2) + common * torch.randn(30)
    gram = gradients @ gradients.T
    torch.testing.assert_close(_active_set_weights(gram), mgda_weights(gram), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"devices": 0}, "devices"), ({"num_nodes": 0}, "num_nodes"), ({"devices": 64}, "Use fewer devices")],
)
def test_impossible_hardware_is_refused(screen, options, message):
    with pytest.raises(ValueError, match=message):
        quick_model(screen, training=options)


@pytest.mark.parametrize(
    "job", [{}, {"SLURM_NTASKS_PER_NODE": "8"}, {"SLURM_NTASKS_PER_NODE": "4", "SLURM_NNODES": "2"}]
)
def test_one_process_trains_as_usual_inside_a_slurm_job(screen, monkeypatch, job):
    expected = latents(quick_model(screen))
    for name, value in ({"SLURM_NTASKS": "8", "SLURM_PROCID": "3", "SLURM_JOB_NAME": "screen"} | job).items():
        monkeypatch.setenv(name, value)
    np.testing.assert_array_equal(latents(quick_model(screen)), expected)


def test_several_processes_take_their_ranks_from_slurm(monkeypatch):
    job = {"NTASKS": "4", "NTASKS_PER_NODE": "2", "PROCID": "3", "LOCALID": "1", "NODEID": "1"}
    for name, value in job.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    monkeypatch.setattr(rank_zero_only, "rank", 0)  # the trainer changes it
    trainer = Trainer(**Hardware("cpu", 2, 2).arguments(), barebones=True)
    assert (trainer.global_rank, trainer.world_size) == (3, 4)


@pytest.fixture
def old_driver(monkeypatch):
    """A CUDA build of torch that can count one card, and cannot start it."""

    def count_usable():
        warnings.warn("CUDA initialization: The NVIDIA driver on your system is too old", stacklevel=1)
        return 0

    def start():
        raise RuntimeError("The NVIDIA driver on your system is too old")

    monkeypatch.setattr(torch.cuda, "_is_compiled", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "_lazy_init", start)
    monkeypatch.setattr(torch._C, "_cuda_getDeviceCount", count_usable, raising=False)
    monkeypatch.setattr(torch._C, "_accelerator_getAccelerator", lambda: torch.device("cuda"), raising=False)
    monkeypatch.setattr(torch._C, "_accelerator_getDeviceIndex", start, raising=False)
    assert torch.cuda.is_available()
    yield
    assert torch.cuda.is_available(), "other libraries must find the check as Lightning set it"


@pytest.mark.filterwarnings(f"ignore:{SHORT_RUN}")
@pytest.mark.parametrize("accelerator", ["cpu", "auto"])
def test_an_old_driver_leaves_the_cpu_usable(screen, old_driver, accelerator):
    model = untrained(screen)
    model.train(max_steps=2, accelerator=accelerator, enable_progress_bar=False)
    assert np.isfinite(model.get_elbo(seed=0))


def test_an_old_driver_leaves_flows_usable(old_driver):
    rows = np.random.default_rng(0).normal(size=(50, 2))
    with pytest.warns(ConvergenceWarning):
        flow = flows.TriangularFlow(max_steps=2, progress=False).fit(rows)
    assert np.isfinite(flow.log_prob(rows)).all()


def test_asking_for_a_gpu_with_an_old_driver_names_the_fix(screen, old_driver):
    with pytest.raises(ValueError, match="update its driver"):
        untrained(screen).train(accelerator="cuda")


def test_a_started_gpu_is_seeded_and_restored(monkeypatch):
    generator = torch.Generator().manual_seed(1)
    monkeypatch.setattr(torch.cuda, "default_generators", (generator,))
    monkeypatch.setattr(torch.cuda, "get_rng_state", lambda device: generator.get_state())
    monkeypatch.setattr(torch.cuda, "set_rng_state", lambda state, device: generator.set_state(state))
    with seeded(7):
        assert generator.initial_seed() == 7
    assert generator.initial_seed() == 1


@pytest.mark.parametrize("name", ["default", "continuous"])
def test_a_module_on_a_device_starts_from_values_on_the_host(screen, name):
    module = MODELS[name](screen).module.to("meta")
    encoder = module.salient_encoder
    module.start_from(*torch.ones(3, screen.n_vars))
    encoder.start_as(torch.ones(encoder.anchor.shape), *torch.ones(2, encoder.sizes[1]))
    assert all(value.is_meta for value in module.state_dict().values())


TWO_PROCESSES = """
import anndata, torch
from lightning.pytorch import Callback
from scident.model import MOCOcVAE

class Watch(Callback):
    def __init__(self, crash=None):
        self.cells, self.crash = set(), crash

    def on_train_batch_end(self, trainer, plan, loss, batch, index):
        if plan.step < 20:
            self.cells |= set(batch[0].continuous.flatten().tolist())
        if plan.step == self.crash:
            raise MemoryError

adata = anndata.read_h5ad("screen.h5ad")
adata.obs["number"] = range(adata.n_obs)
roles = {"perturbation_key": "perturbation", "control": "control"}

def fit(name, watch, covariates=None, seed=0, **options):
    MOCOcVAE.setup_anndata(adata, continuous_covariate_keys=covariates, **roles)
    model = MOCOcVAE(adata, n_background_latent=6, n_salient_latent=6, n_hidden=64, seed=seed)
    try:
        model.train(accelerator="cpu", devices=2, callbacks=[watch], checkpoint_interval=0, **options)
    except MemoryError:
        return
    model.save(f"{name}{torch.distributed.get_rank()}")
    torch.save(watch.cells, f"{name}{torch.distributed.get_rank()}/cells.pt")

fit("unseeded", Watch(), "number", seed=None, max_steps=20)
fit("converged", Watch(), batch_size=64)
fit("unbroken", Watch(), max_steps=130)
fit("crashed", Watch(110), max_steps=130, checkpoint="run.pt")
fit("resumed", Watch(50), max_steps=130, checkpoint="run.pt")
"""


@pytest.mark.slow
def test_two_processes_share_the_cells_stay_equal_resume_and_match_one(fitted, tmp_path):
    adata, single = fitted
    datasets.demo_screen(n_cells=2000).write_h5ad(tmp_path / "screen.h5ad")
    (tmp_path / "train.py").write_text(TWO_PROCESSES)
    environment = os.environ | {"MASTER_ADDR": "127.0.0.1"}
    subprocess.run([sys.executable, "train.py"], cwd=tmp_path, env=environment, check=True, timeout=400)

    def load(name):
        return MOCOcVAE.load(tmp_path / name)

    for pair in ("unseeded0", "unseeded1"), ("converged0", "converged1"), ("resumed1", "unbroken0"):
        first, second = map(load, pair)
        torch.testing.assert_close(first.module.state_dict(), second.module.state_dict(), rtol=0, atol=0)
        pd.testing.assert_frame_equal(pd.DataFrame(first.history_), pd.DataFrame(second.history_))
    shards = [torch.load(tmp_path / f"unseeded{rank}" / "cells.pt") for rank in range(2)]
    assert len(shards[0] | shards[1]) == len(shards[0]) + len(shards[1]) == len(single.train_indices_)

    model = load("converged0")
    held_out = adata[single.validation_indices_]
    assert model.report().converged
    assert np.diag(np.corrcoef(*(latents(m, held_out)[:, 6:10].T for m in (model, single))), 4).min() > 0.98
    assert model.get_elbo(held_out, seed=0) == pytest.approx(single.get_elbo(held_out, seed=0), rel=0.01)
