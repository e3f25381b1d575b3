import numpy as np
import pandas as pd
import pytest
import scvi
from support import latents, quick_model, set_up

from scident.model import MOCOcVAE

METHODS = {
    "latent": lambda m, *a, **k: latents(m, *a, **k),
    "expression": lambda m, *a, **k: m.get_normalized_expression(*a, **k).to_numpy(),
    "elbo": lambda m, *a, **k: m.get_elbo(*a, return_mean=False, seed=0, **k),
    "error": lambda m, *a, **k: m.get_reconstruction_error(*a, return_mean=False, seed=0, **k)[
        "reconstruction_loss"
    ],
    "counts": lambda m, *a, **k: m.posterior_predictive_sample(*a, seed=0, **k).todense(),
}
each_method = pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)


@each_method
def test_rows_come_in_the_order_asked(model, screen, method):
    wanted = [9, 3, 7, 3]
    expected = method(model, screen[wanted])
    for indices in wanted, np.array(wanted), screen.obs_names[wanted], ["cell9", "cell3", "cell7", "cell3"]:
        np.testing.assert_array_equal(method(model, indices=indices), expected)


@each_method
def test_masks_select_like_positions(model, screen, method):
    mask = screen.obs["lane"] == "b"
    for indices in mask, mask.to_numpy(), mask.tolist(), slice(1, None, 2):
        np.testing.assert_array_equal(method(model, indices=indices), method(model, indices=range(1, 400, 2)))


@pytest.mark.parametrize(
    ("indices", "message"),
    [
        ([], "no cell"),
        ([False] * 400, "no cell"),
        ([True, False], "mask of 2 values"),
        ([0, 1] * 200, "ambiguous"),
        ([400], "position 400"),
        ([1.5], "floating"),
        (["cell1", "celll2"], "'celll2'"),
        (pd.Series(True, [f"cell{i}" for i in range(400)][::-1]), "index differs"),
    ],
)
def test_unclear_selections_are_refused(model, indices, message):
    with pytest.raises(ValueError, match=message):
        model.get_latent_representation(indices=indices)


def test_cells_with_one_name_go_by_position(model, screen):
    screen.obs_names = ["twin", "twin", *screen.obs_names[2:]]
    np.testing.assert_array_equal(latents(model, screen), latents(model))
    with pytest.raises(ValueError, match="several cells are named 'twin'"):
        latents(model, screen, ["twin"])


@each_method
@pytest.mark.filterwarnings("ignore:Variable names are not unique")
def test_genes_are_matched_by_name(model, screen, method):
    other = screen[:, [*range(59, -1, -1), 0]].copy()
    other.var_names = [*other.var_names[:-1], "extra"]
    np.testing.assert_array_equal(method(model, other), method(model))
    with pytest.raises(ValueError, match=r"lacks genes.*'gene0', 'gene1'"):
        method(model, screen[:, 2:])


def test_the_encoders_see_no_label(model, screen):
    is_control = (screen.obs.pop("perturbation") == "control").to_numpy()
    np.testing.assert_array_equal(latents(model, screen), latents(model))
    assert model.get_latent_representation()[is_control].all()


def test_a_new_guide_is_a_perturbation_and_a_new_lane_is_refused(model, screen):
    screen.obs["perturbation"] = screen.obs["perturbation"].cat.rename_categories({"P1T1": "new"})
    pd.testing.assert_frame_equal(model.get_normalized_expression(screen), model.get_normalized_expression())
    assert np.isfinite(model.get_elbo(screen))
    screen.obs["lane"] = "c"
    with pytest.raises(ValueError, match=r"'c'.*query mapping"):
        latents(model, screen)


def test_draws_follow_the_returned_distribution(model):
    mean, variance = model.get_latent_representation(indices=[4], return_dist=True)
    draws = model.get_latent_representation(indices=[4] * 5000, give_mean=False, seed=0)
    np.testing.assert_array_equal(mean, model.get_latent_representation(indices=[4]))
    np.testing.assert_allclose(draws.mean(axis=0), mean[0], atol=0.06)
    np.testing.assert_allclose(draws.var(axis=0), variance[0], rtol=0.1)


def test_batch_size_bounds_the_work_and_not_the_result(model):
    seen = []
    with model.module.salient_encoder.register_forward_hook(lambda _, __, out: seen.append(len(out.mean))):
        small = latents(model, batch_size=32)
    assert max(seen) == 32
    np.testing.assert_allclose(small, latents(model), atol=1e-5)


def test_control_status_is_taken_per_cell(model, screen):
    same = (model.get_normalized_expression() == model.get_normalized_expression(as_control=True)).all(axis=1)
    assert same.tolist() == (screen.obs["perturbation"] == "control").tolist()


def test_expression_is_a_share_of_the_library(model):
    shares = model.get_normalized_expression()
    assert shares.sum(axis=1).mean() == pytest.approx(1, abs=0.1)
    np.testing.assert_allclose(model.get_normalized_expression(library_size=1e4), 1e4 * shares, rtol=1e-5)


def test_expression_draws_differ_and_average_to_the_mean(model):
    draws = model.get_normalized_expression(n_samples=5, return_mean=False, seed=1)
    assert draws.shape == (5, 400, 60)
    assert len(set(draws[:, 0, 0])) == 5
    np.testing.assert_allclose(
        model.get_normalized_expression(n_samples=5, seed=1), draws.mean(axis=0), rtol=1e-5
    )


def test_transform_batch_decodes_in_that_batch(model, screen):
    a, b, both = (
        model.get_normalized_expression(transform_batch=lanes, as_control=True)
        for lanes in ("a", "b", ["a", "b"])
    )
    screen.obs["lane"] = "b"
    np.testing.assert_allclose(b, model.get_normalized_expression(screen, as_control=True))
    assert not np.allclose(a, b)
    np.testing.assert_allclose(both, (a + b) / 2, rtol=1e-5)


def test_gene_list_keeps_its_order(model):
    genes = ["gene7", "gene2", "gene30"]
    pd.testing.assert_frame_equal(
        model.get_normalized_expression(gene_list=genes), model.get_normalized_expression()[genes]
    )
    some, every = (model.posterior_predictive_sample(gene_list=g, seed=0).todense() for g in (genes, None))
    np.testing.assert_array_equal(some, every[:, [7, 2, 30]])


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("get_normalized_expression", {"gene_list": ["gene1", "Gene2"]}, "'Gene2'.*are: 'gene2'"),
        ("get_normalized_expression", {"transform_batch": "c"}, "transform_batch='c'"),
        ("get_normalized_expression", {"return_mean": False}, "n_samples"),
        ("get_latent_representation", {"representation_kind": "salent"}, "one of: 'salient'"),
        ("get_latent_representation", {"give_mean": False, "return_dist": True}, "Pick one"),
        ("posterior_predictive_sample", {"n_samples": 0}, "n_samples=0"),
        ("get_elbo", {"batch_size": 0}, "batch_size=0"),
    ],
)
def test_wrong_arguments_are_named(model, method, arguments, message):
    with pytest.raises(ValueError, match=message):
        getattr(model, method)(**arguments)


def test_the_elbo_is_the_likelihood_less_the_kl_terms(screen):
    model, kl = quick_model(screen, salient_prior="standard"), {}
    for block in "background", "salient":
        mean, variance = model.get_latent_representation(representation_kind=block, return_dist=True)
        kl[block] = (mean**2 + variance - np.log(variance) - 1).sum(axis=1) / 2
    expected = (
        -METHODS["error"](model)
        - kl["background"]
        - kl["salient"] * (screen.obs["perturbation"] != "control")
    )
    np.testing.assert_allclose(METHODS["elbo"](model), expected, rtol=1e-5)
    assert model.get_elbo(seed=0) == pytest.approx(expected.mean())


def test_predicted_counts_resemble_the_data(model, screen):
    draws = model.posterior_predictive_sample(n_samples=5, seed=0)
    assert draws.shape == (400, 60, 5)
    counts = draws.todense()
    assert (counts[..., 0] != counts[..., 1]).any()
    assert np.corrcoef(counts.mean(axis=(1, 2)), screen.X.toarray().mean(axis=1))[0, 1] > 0.9
    assert counts.mean() == pytest.approx(screen.X.mean(), rel=0.15)


@pytest.mark.slow
def test_scvi_tools_can_run_its_predictive_check(screen):
    screen.X = screen.X.toarray()
    check = scvi.criticism.PosteriorPredictiveCheck(screen, {"scident": quick_model(screen)}, n_samples=2)
    check.coefficient_of_variation()
    assert np.isfinite(check.metrics["cv_gene"]["scident"]).all()


def test_an_untrained_model_says_so(screen):
    set_up(screen)
    with pytest.raises(RuntimeError, match="not trained"):
        MOCOcVAE(screen).get_latent_representation()
