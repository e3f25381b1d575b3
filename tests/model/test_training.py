from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import scvi
import torch
from lightning.pytorch.callbacks import LambdaCallback
from support import latents, quick_model, set_up, train, untrained

from scident._frame import CellTypes
from scident.model import VARIANTS, MOCOcVAE


def test_every_variant_is_its_own_fit(screen):
    fits = {
        name: quick_model(screen, max_steps=60, variant=name, n_background_latent=1, n_salient_latent=1)
        for name in VARIANTS
    }
    for model in fits.values():
        assert np.isfinite(model.get_elbo())
    recorded = {name: set(model.history) for name, model in fits.items()}
    assert [name for name in fits if "mmd_train" in recorded[name]] == ["default"]
    assert [name for name in fits if "cka_train" in recorded[name]] == ["default", "SO-CO-cVAE", "MO-CO-cVAE"]
    assert "hsic_train" in recorded["U-cVAE"]
    assert "total_correlation_train" in recorded["cVAE"]
    assert (
        len({latents(fits[name]).tobytes() for name in ("default", "cVAE", "SO-cVAE", "MO-cVAE", "U-cVAE")})
        == 5
    )


@pytest.mark.parametrize(
    "option",
    [
        {"weighting": "equal"},
        {"independence": "penalty"},
        {"independence_on": "samples"},
        {"kernel": "rbf"},
        {"estimator": "biased"},
        {"cka_bound": 0.9},
        {"alignment_bound": None},
        {"salient_kl_weight": 0.3},
        {"salient_prior": "learned"},
        {"linear_start": False},
        {"control_pull": 0},
        {"gene_likelihood": "poisson"},
        {"nb_shape": 5.0},
        {"n_layers": 2},
        {"n_hidden": 16},
        {"seed": 1},
        {"training": {"batch_size": 32}},
        {"training": {"lr": 1e-2}},
        {"training": {"validation_size": 0.3}},
        {"setup": {"batch_key": "lane"}},
        {"setup": {"size_factor_key": "number"}},
        {"setup": {"categorical_covariate_keys": ["lane", "cell_type"]}},
        {"setup": {"continuous_covariate_keys": ["number"]}},
    ],
    ids=str,
)
def test_every_option_takes_effect(screen, option):
    screen.obs["number"] = np.linspace(1, 2, 400)
    plain, changed = (latents(quick_model(screen, max_steps=30, **o)) for o in ({}, option))
    assert np.isfinite(changed).all()
    assert not np.allclose(plain, changed, atol=1e-5)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ({"variant": "MOCO-cVAE"}, "one of: 'MO-CO-cVAE'"),
        ({"weighting": "MGDA"}, "one of: 'mgda'"),
        ({"indepndence": "none"}, "one of: 'independence'"),
        ({"independence": "none", "cka_bound": 0.1}, "'cka_bound' would have no effect"),
        ({"gene_likelihood": "zinb"}, "one of: 'nb'"),
        ({"gene_likelihood": "poisson", "nb_shape": 2}, "no effect"),
        ({"nb_shape": [1, 2]}, "each of the 60 genes"),
        ({"n_salient_latent": 51}, "Lower the latent sizes"),
        ({"n_salient_latent": 0}, "n_salient_latent=0"),
    ],
)
def test_wrong_options_are_refused(screen, option, message):
    set_up(screen)
    with pytest.raises(ValueError, match=message):
        MOCOcVAE(screen, **option)


def test_a_fixed_shape_is_matched_by_gene_and_stays(screen):
    shape = pd.Series(np.arange(1.0, 61), screen.var_names)
    model = quick_model(screen, nb_shape=shape[::-1])
    np.testing.assert_allclose(model.module.head.log_shape.exp(), shape, rtol=1e-6)


def test_history_has_elbos_weights_and_constraints(model):
    measured = ["elbo_control", "elbo_perturbed", "cka", "mmd"]
    names = [f"{name}_{cells}" for name in measured for cells in ("train", "validation")]
    for name in *names, "mgda_weight", "cka_multiplier", "mmd_multiplier":
        assert model.history[name].index.tolist() == [100, 200]
        assert np.isfinite(model.history[name][name]).all()
    elbo = model.history["elbo_perturbed_validation"].squeeze()
    assert elbo[100] < elbo[200] < 0


def test_one_seed_gives_one_fit_and_leaves_global_generators_alone(screen):
    numpy_before, torch_before = np.random.get_state()[1:3], torch.get_rng_state()  # noqa: NPY002
    first, second = (latents(quick_model(screen), give_mean=False, seed=3) for _ in range(2))
    np.testing.assert_array_equal(first, second)
    np.testing.assert_equal(np.random.get_state()[1:3], numpy_before)  # noqa: NPY002
    assert torch.equal(torch.get_rng_state(), torch_before)


def test_the_seed_of_scvi_tools_is_honoured(screen):
    def fit(seed):
        scvi.settings.seed = seed
        return latents(quick_model(screen, seed=None))

    np.testing.assert_array_equal(fit(1), fit(1))
    assert not np.allclose(fit(1), fit(2))


@pytest.mark.parametrize(("n_control", "n_perturbed"), [(8, 8), (10, 143), (100, 43)])
def test_awkward_numbers_of_cells_train(screen, n_control, n_perturbed):
    control = screen.obs["perturbation"] == "control"
    indices = np.r_[np.flatnonzero(control)[:n_control], np.flatnonzero(~control)[:n_perturbed]]
    model = quick_model(screen, training={"indices": indices})
    assert sorted([*model.train_indices, *model.validation_indices]) == sorted(indices)
    assert np.isfinite(latents(model)).all()


def test_max_epochs_counts_passes_over_the_larger_group(screen):
    model = quick_model(screen, max_steps=None, training={"max_epochs": 4, "batch_size": 100})
    assert model.report().n_steps == 4 * 3
    assert not model.report().converged


def test_a_second_call_trains_on_with_the_same_split(screen):
    model = quick_model(screen, max_steps=100)
    held_out, elbo = model.validation_indices, model.get_elbo(seed=0)
    train(model, max_steps=100)
    assert model.history["mgda_weight"].index.tolist() == [100, 200]
    np.testing.assert_array_equal(model.validation_indices, held_out)
    assert model.get_elbo(seed=0) > elbo


def test_a_diverging_run_names_the_term_and_keeps_finite_weights(screen):
    def blow_up(trainer, plan):
        if trainer.global_step == 100:
            plan.lr = 1e12

    set_up(screen)
    model = MOCOcVAE(screen, seed=0)
    with pytest.raises(FloatingPointError, match=r"reconstruction_loss is not finite.*weights of step 100"):
        train(model, callbacks=[LambdaCallback(on_train_epoch_start=blow_up)])
    assert np.isfinite(model.get_elbo())
    assert model.report().n_steps == 100


def test_a_constraint_that_held_out_cells_break_is_reported(screen):
    set_up(screen)
    model = MOCOcVAE(screen, estimator="biased", kernel="rbf", seed=0)
    with pytest.warns(UserWarning, match="cka constraint is not met on held-out cells"):
        model.train(max_steps=50, enable_progress_bar=False)
    assert not model.report().constraints.loc["cka", "met"]


@pytest.mark.parametrize(
    ("value", "error", "status", "text"),
    [
        (0.004, 0.002, "met", "no clear dependence"),
        (0.009, 0.002, "cannot tell", "no clear dependence"),
        (0.0127, 0.005, "cannot tell", "no clear dependence"),
        (0.0127, np.nan, "cannot tell", "no clear dependence"),
        (0.0127, 0.001, "not met", "constraint is not met"),
    ],
)
def test_a_constraint_is_judged_by_its_value_and_standard_error(model, value, error, status, text):
    measured = pd.DataFrame({"bound": 0.01, "value": value, "standard_error": error}, ["cka"])
    report = replace(model.report(), constraints=measured, n_active_axes=1, truncated=False)
    assert report.constraints.loc["cka", ["status", "met"]].tolist() == [status, status != "not met"]
    assert bool(report.concerns()) == (status == "not met")
    assert text in str(report)
    assert str(replace(report, converged=True)).startswith(
        "Use the model with care." if status == "not met" else "The model fits well."
    )
    assert "cannot tell" not in str(report)


def test_a_dead_axis_is_never_counted_as_active(model, monkeypatch):
    probe = model.outcome_["probe"] | {"variance": [1.0] * 6 + [0.0]}
    monkeypatch.setattr(model, "outcome_", model.outcome_ | {"probe": probe, "n_active_axes": 3})
    assert "carry a response: 2 of 3." in str(model.report())


def test_backgrounds_are_aligned_within_paired_donors_and_for_each_strong_target(screen):
    screen.obs["donor"] = np.arange(screen.n_obs) % 3
    model = untrained(screen, replicate_key="donor")
    labels = [*model.design.labels]
    model.module.prior.fixed_mean[[labels.index("P1T1"), labels.index("P2T1")], 0] = torch.tensor([3, 0.5])
    rows = np.arange(screen.n_obs)
    cells = model.design.read(screen, rows)
    donor, group = model._alignment(cells, rows, lambda: CellTypes(cells, rows)).T
    assert (donor == screen.obs["donor"]).all()
    assert ((group > 0) == (screen.obs["perturbation"] == "P1T1")).all()


@pytest.mark.parametrize("shown", [True, False])
def test_progress_is_shown(screen, capsys, shown):
    set_up(screen)
    MOCOcVAE(screen, seed=0).train(max_steps=60, early_stopping=False, enable_progress_bar=shown)
    assert ("60/60" in capsys.readouterr().err) == shown
