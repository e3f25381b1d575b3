import numpy as np
import pandas as pd
import pytest
import torch
from support import latents, quick_model, set_up, train

from scident import metrics
from scident.datasets import demo_screen, simulate
from scident.model import VARIANTS, Frame, MOCOcVAE

TARGETS = [f"P{p}T{t}" for p in range(1, 5) for t in (1, 2)]
MEANS = pd.DataFrame(np.random.default_rng(0).normal(size=(8, 2)), TARGETS)


def prior_means(model):
    return model.module.prior(torch.arange(9)).mean.detach().numpy()


def test_only_the_default_variant_uses_the_labels_unasked(screen):
    set_up(screen)
    kinds = {name: MOCOcVAE(screen, variant=name).salient_prior for name in VARIANTS}
    assert kinds == dict.fromkeys(VARIANTS, "standard") | {"default": "fixed"}


def test_the_standard_prior_ignores_which_perturbation_a_cell_has(screen):
    model = quick_model(screen, salient_prior="standard")
    assert model.frame is None
    assert not prior_means(model).any()


def test_the_frame_comes_from_the_training_cells_whatever_the_seed(screen):
    first, second = (quick_model(screen, seed=seed) for seed in (0, 1))
    own = Frame.fit(
        screen, perturbation_key="perturbation", control="control", indices=first.train_indices, max_axes=3
    )
    assert own.n_axes > 0
    for model in first, second:
        pd.testing.assert_frame_equal(model.frame.means, own.means)
        np.testing.assert_allclose(prior_means(model)[:8, : own.n_axes], own.means, rtol=1e-6)


def test_the_encoder_starts_as_the_frames_map_where_it_is_not_read_and_is_not_frozen(screen, monkeypatch):
    monkeypatch.setattr("scident.model._carrying._TRUSTED", (-2, -1))
    start = quick_model(screen, max_steps=1, training={"lr": 1e-12})
    linear = start.frame.transform(screen)
    np.testing.assert_allclose(start.get_latent_representation()[:, : linear.shape[1]], linear, atol=1e-4)
    for options in {"max_steps": 100}, {"max_steps": 1, "linear_start": False}:
        assert (
            np.abs(quick_model(screen, **options).get_latent_representation()[:, 0] - linear[:, 0]).mean()
            > 0.1
        )


@pytest.mark.parametrize(
    "typed",
    [
        MEANS[::-1],
        MEANS.rename(index=" {} ".format),
        MEANS.map(repr),
        {label: row.tolist() for label, row in MEANS.iterrows()},
        pd.concat([pd.DataFrame([[0, 0]], ["control"]), MEANS]),
    ],
)
def test_tables_are_read_by_label(screen, typed):
    expected = np.pad(MEANS, ((0, 1), (0, 1)))
    np.testing.assert_allclose(prior_means(quick_model(screen, salient_prior=typed)), expected, rtol=1e-6)


def test_labels_without_a_mean_are_learned_and_the_rest_stay(screen, caplog):
    means = prior_means(quick_model(screen, salient_prior=MEANS[:6], max_steps=50))
    assert "no mean for 'P4T1', 'P4T2'" in caplog.text
    np.testing.assert_allclose(means[:6], np.pad(MEANS[:6], ((0, 0), (0, 1))), rtol=1e-6)
    assert means[6:8].all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"salient_prior": "fix"}, "one of: 'fixed'"),
        ({"salient_prior": MEANS.rename(index={"P1T1": "p1t1"})}, "'p1t1' is not a label.*are: 'P1T1'"),
        ({"salient_prior": MEANS.reset_index()}, "labels go in its index"),
        ({"salient_prior": MEANS.iloc[[0, 0]]}, "two rows for 'P1T1'"),
        ({"salient_prior": MEANS * np.inf}, "finite"),
        ({"salient_prior": MEANS.rename(index={"P1T1": "control"})}, "for the control"),
        ({"salient_prior": MEANS, "n_salient_latent": 1}, "Raise n_salient_latent"),
        ({"salient_prior": MEANS, "salient_prior_variance": MEANS}, "above 0"),
        ({"salient_prior_variance": MEANS.abs()}, "goes with a table"),
    ],
)
def test_wrong_priors_are_refused(screen, options, message):
    set_up(screen)
    with pytest.raises(ValueError, match=message):
        MOCOcVAE(screen, **options)


def test_the_elbo_uses_each_labels_mean_and_variance(screen):
    model = quick_model(screen, salient_prior=MEANS, salient_prior_variance=MEANS.abs(), n_salient_latent=2)
    cells = (screen.obs["perturbation"] != "control").to_numpy()
    mean = torch.tensor(MEANS.loc[screen.obs["perturbation"][cells]].to_numpy())
    normal, kl = torch.distributions.Normal, 0
    for block, prior in ("background", normal(0, 1)), ("salient", normal(mean, mean.abs().sqrt())):
        loc, variance = model.get_latent_representation(
            indices=cells, representation_kind=block, return_dist=True
        )
        kl += torch.distributions.kl_divergence(
            normal(torch.tensor(loc), torch.tensor(variance).sqrt()), prior
        ).sum(1)
    arguments = {"indices": cells, "return_mean": False, "seed": 0}
    error = model.get_reconstruction_error(**arguments)["reconstruction_loss"]
    np.testing.assert_allclose(model.get_elbo(**arguments), -error - kl.numpy(), rtol=1e-5)


@pytest.mark.parametrize("kind", ["fixed", "learned", "standard", "table", "frame"])
def test_priors_are_saved(model, screen, tmp_path, kind):
    options = {
        "table": {"salient_prior": MEANS[:5], "salient_prior_variance": MEANS.abs()},
        "frame": {"salient_prior": model.frame},
    }.get(kind, {"salient_prior": kind})
    saved = quick_model(screen, **options)
    saved.save(tmp_path)
    loaded = MOCOcVAE.load(tmp_path)
    assert loaded.get_elbo(screen, seed=0) == saved.get_elbo(seed=0)
    assert repr(loaded.identifiability()) == repr(saved.identifiability())
    assert repr(loaded.frame) == repr(saved.frame)
    np.testing.assert_array_equal(
        latents(train(MOCOcVAE(screen, **loaded.settings), max_steps=10)), latents(saved)
    )


@pytest.mark.slow
def test_a_second_lab_with_other_genes_and_targets_lands_on_the_frames_axes():
    adata = demo_screen(n_cells=4000)
    frame = Frame.fit(adata[:2000], perturbation_key="perturbation", control="control")
    lab = adata[2000:][adata[2000:].obs["perturbation"] != "P1T1"]
    model = quick_model(
        lab[:, np.arange(299, 30, -1)].copy(), salient_prior=frame, n_salient_latent=4, max_steps=1000
    )
    assert np.diag(metrics.correlations(model.get_latent_representation(), frame.transform(lab))).min() > 0.85


@pytest.mark.slow
def test_one_perturbation_pins_its_own_direction_because_controls_pin_the_origin():
    adata = simulate(n_control=2000, n_perturbed=2000, n_salient_latent=3, environments=[[3, 0, 0]], seed=1)
    set_up(adata, size_factor_key="size_factor")
    model = MOCOcVAE(
        adata,
        n_background_latent=5,
        n_salient_latent=3,
        salient_prior=adata.uns["true_means"],
        linear_start=False,
        seed=0,
    )
    train(model)
    cells = model.validation_indices[model.validation_indices >= 2000]
    assert (
        np.corrcoef(
            model.get_latent_representation(indices=cells)[:, 0], adata.obsm["true_salient"][cells, 0]
        )[0, 1]
        > 0.85
    )
    found = model.identifiability()
    assert found.axes["status"].tolist() == ["exact", "not identified", "not identified"]
    assert (found.rank, found.rank_without_controls) == (1, 0)
    assert "salient_2, salient_3: not identified" in repr(found)


@pytest.mark.slow
def test_random_weights_find_the_true_axes_too():
    adata = simulate(
        n_control=1500,
        n_perturbed=3000,
        n_genes=60,
        n_background_latent=3,
        n_salient_latent=3,
        environments=3 * np.eye(4, 3, -1),
        seed=1,
    )
    model = quick_model(
        adata,
        max_steps=700,
        setup={"size_factor_key": "size_factor"},
        salient_prior=adata.uns["true_means"],
        linear_start=False,
        n_background_latent=3,
    )
    found = model.get_latent_representation()[1500:]
    assert np.diag(metrics.correlations(found, adata.obsm["true_salient"][1500:])).min() > 0.85


@pytest.mark.parametrize(
    ("options", "known"),
    [
        ({}, True),
        ({"salient_prior": MEANS}, True),
        ({"salient_prior": MEANS[:6]}, False),
        ({"salient_prior": MEANS, "setup": {"continuous": True}}, False),
        ({"linear_start": False}, False),
        ({"salient_prior": "learned"}, False),
        ({"salient_prior": "standard"}, False),
    ],
)
def test_only_a_model_with_no_axis_left_to_find_trains_at_the_quick_pace(screen, options, known):
    assert quick_model(screen, max_steps=1, **options).module.is_quick_to_train == known


def test_deep_counts_keep_the_slower_pace(screen):
    screen.X *= 30
    assert not quick_model(screen, max_steps=1, salient_prior=MEANS).module.is_quick_to_train
