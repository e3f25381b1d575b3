"""Full trainings with default settings, against a known answer."""

import numpy as np
import pytest
from support import set_up, train

from scident import datasets, pp, tl
from scident.model import MOCOcVAE
from scident.model._report import count_active_axes


def scores(adata, model, **arguments):
    return tl.evaluate(adata, model, held_out=False, **arguments).set_index(["metric", "block", "label"])[
        "value"
    ]


@pytest.mark.parametrize("prior", ["fixed", "standard"])
@pytest.mark.slow
def test_kang_treatment_is_salient_and_cell_type_is_background(shared, prior):
    adata = shared("kang2018_ifnb.h5ad")
    pp.select_genes(adata)
    set_up(adata)
    model = train(MOCOcVAE(adata, salient_prior=prior, seed=0))
    accuracy = scores(adata, model, label_keys="cell_type")["accuracy"]
    assert accuracy["background", "is perturbed"] < 0.62
    assert accuracy["salient", "is perturbed"] > 0.97
    assert accuracy["background", "cell_type"] > 0.85
    assert tl.evaluate(adata, model).query("block == 'salient'")["value"].item() > 0.97
    assert model.report().converged


@pytest.mark.slow
def test_the_simulators_blocks_are_recovered():
    adata = datasets.simulate(n_control=2000, n_perturbed=2000, seed=1)
    set_up(adata, size_factor_key="size_factor")
    model = train(MOCOcVAE(adata, n_background_latent=5, n_salient_latent=5, seed=0))
    assert scores(adata, model)["delta-MCC"].item() > 0.7


@pytest.mark.slow
def test_five_hundred_cells_converge():
    adata = datasets.demo_screen(n_cells=500)
    set_up(adata)
    model = train(MOCOcVAE(adata, seed=0))
    assert model.report().converged
    assert scores(adata, model, label_keys="cell_type")["accuracy", "background", "cell_type"] > 0.95


@pytest.mark.slow
def test_conditions_with_no_effect_are_said_to_have_none():
    adata = datasets.spike_in_screen(
        datasets.demo_screen(n_cells=2000), n_programmes=0, n_null_targets=4, seed=5
    )
    set_up(adata)
    model = MOCOcVAE(adata, seed=0)
    with pytest.warns(UserWarning, match="no salient signal: 0 of 10 axes"):
        model.train(enable_progress_bar=False)
    assert model.report().n_active_axes == 0


@pytest.mark.slow
def test_a_batch_effect_goes_to_the_batch_and_not_the_latents():
    adata = datasets.spike_in_screen(datasets.demo_screen(n_cells=1500), n_lanes=2)
    found = []
    for batch_key in None, "lane":
        set_up(adata, batch_key=batch_key)
        model = train(MOCOcVAE(adata, seed=0), max_steps=600)
        found.append(scores(adata, model, label_keys="lane")["accuracy", "background", "lane"])
    assert found[1] < 0.7 < found[0]


@pytest.mark.parametrize(("n_control", "n_real"), [(500, 0), (4, 0), (500, 1), (500, 3)])
def test_active_axes_are_those_that_spread_perturbed_cells(n_control, n_real):
    rng = np.random.default_rng(0)
    mixing, spread = rng.normal(size=(6, 6)), np.where(np.arange(6) < n_real, 2, 1)

    def groups():
        return [rng.normal(size=(n_control, 6)) @ mixing, (spread * rng.normal(size=(500, 6))) @ mixing]

    assert sum(count_active_axes(groups(), groups()) == n_real for _ in range(50)) >= 47
