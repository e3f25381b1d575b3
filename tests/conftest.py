import os
import sys

import anndata
import pytest
from hypothesis import settings
from support import SHARED, quick_model

from scident import cli, tl
from scident.datasets import demo_screen

# The workers start after this. Each takes one thread, since busy processes slow each other's threads badly.
# Numba's first parallel loop would otherwise reset the OpenMP threads that torch uses.
os.environ |= {f"{library}_NUM_THREADS": "1" for library in ("OMP", "MKL", "OPENBLAS", "NUMBA")}
# A model that is loaded takes the GPU, and would then differ by rounding from the one that a CPU trained.
if "SCIDENT_TEST_GPU" not in os.environ:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

settings.register_profile("quick", max_examples=25, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark as slow every test that needs the converged model or real data."""
    for item in items:
        if {"fitted", "shared"} & set(item.fixturenames):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session", autouse=True)
def _quick_maps():
    """Lay the maps out on few cells. The demos of ``.ci/run`` use the default."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(tl.maps.__kwdefaults__, "max_cells", 300)
        yield


@pytest.fixture(scope="session")
def _screen():
    adata = demo_screen(n_cells=400)[:, :60].copy()
    adata.obs["lane"] = ["a", "b"] * 200
    return adata


@pytest.fixture
def screen(_screen):
    """A small screen that a test may change."""
    return _screen.copy()


@pytest.fixture(scope="session")
def model(_screen):
    """A briefly trained model of that screen, with its lanes. Tests must not change it."""
    return quick_model(_screen.copy(), max_steps=200, setup={"batch_key": "lane"})


@pytest.fixture(scope="session")
def shared():
    """Read a file of real data, or skip."""

    def read(name):
        if not (SHARED / name).exists():
            pytest.skip(f"{name} is not in {SHARED}")
        return anndata.read_h5ad(SHARED / name)

    return read


@pytest.fixture(scope="session")
def fitted():
    """Four programmes of two targets each, and a converged model. Copy the cells to change them."""
    adata = demo_screen(n_cells=2000)
    return adata, quick_model(adata, max_steps=1200, n_background_latent=6, n_salient_latent=6, n_hidden=64)


@pytest.fixture
def scident(tmp_path, monkeypatch):
    """Run a command line in an empty folder, and return its exit status or message."""
    monkeypatch.chdir(tmp_path)

    def call(line):
        monkeypatch.setattr(sys, "argv", ["scident", *line.split()])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code

    return call


@pytest.fixture
def analysed(scident, monkeypatch):
    """Return what a command line hands to the analysis."""

    def call(line):
        given = []

        def stop(adata, design, **settings):
            given.extend([adata, design, settings])
            raise ValueError("analysed")

        with monkeypatch.context() as patch:
            patch.setattr("scident.analyse", stop, raising=False)
            assert scident(line) == "scident: analysed"
        return given

    return call


@pytest.fixture(scope="session")
def unperturbed():
    """Cell types and no perturbation. Tests must not change it."""
    adata = demo_screen(n_cells=10_000)
    return adata[adata.obs["perturbation"] == "control"].copy()
