from copy import deepcopy

import numpy as np
import pytest
import torch
from scipy import sparse
from support import latents, quick_model, train

from scident import tl
from scident.datasets import demo_screen
from scident.model import MOCOcVAE


@pytest.fixture(scope="module")
def labs():
    """A model of two lanes, and the cells of a third, in which a tenth of the genes are halved."""
    adata, rng = demo_screen(n_cells=3000), np.random.default_rng(0)
    adata.obs["lane"] = np.repeat(["one", "two", "new"], 1000)
    adata.obs["donor"] = np.where(np.arange(3000) % 2, "x", "y")
    reference, clean = adata[:2000].copy(), adata[2000:].copy()
    setup = {"batch_key": "lane", "categorical_covariate_keys": "donor"}
    model = quick_model(reference, setup=setup, max_steps=600, n_salient_latent=4, n_hidden=64)
    query = clean.copy()
    halved = np.where(rng.random(adata.n_vars) < 0.1, 0.5, 1)
    query.X = sparse.csr_matrix(rng.binomial(query.X.toarray().astype(int), halved))
    query.obs["perturbation"] = query.obs["perturbation"].cat.rename_categories({"P1T2": "new guide"})
    return model, clean, query


def shifts(model, adata):
    salient = adata.obs[[]].assign(**dict(zip("abcd", model.get_latent_representation(adata).T, strict=True)))
    return salient.groupby(adata.obs["perturbation"], observed=True).mean()


@pytest.mark.slow
def test_a_new_lane_and_guide_land_on_the_axes_and_the_reference_does_not_move(labs, tmp_path):
    reference, _, query = labs
    before, weights = latents(reference), deepcopy(reference.module.state_dict())
    decoded = reference.get_normalized_expression()
    model = MOCOcVAE.load_query_data(query.copy(), reference)
    embedded, elbo = latents(model), model.get_elbo(seed=0)
    train(model, max_steps=300)
    assert model.get_elbo(seed=0) > elbo + 0.5
    np.testing.assert_array_equal(latents(model), embedded)
    np.testing.assert_array_equal(latents(model, reference.adata), before)
    np.testing.assert_array_equal(model.get_normalized_expression(reference.adata), decoded)
    torch.testing.assert_close(reference.module.state_dict(), weights, rtol=0, atol=0)

    ours, theirs = shifts(model, query).rename({"new guide": "P1T2"}), shifts(reference, reference.adata)
    np.testing.assert_allclose(ours.loc["control"], 0, atol=1e-4)
    assert ours.drop("control").corrwith(theirs.drop("control"), axis=1).min() > 0.97
    prior = model.module.prior.fixed_mean[list(model.design.labels).index("new guide")]
    np.testing.assert_allclose(prior, ours.loc["P1T2"], atol=1e-4)
    assert not model.was_trained_on().any()
    assert str(model.identifiability()) == str(reference.identifiability())
    assert tl.hits(model.adata, model).loc["new guide", "status"] == "hit"
    assert len(tl.programmes(model.adata, model).targets.columns) == 4

    model.save(tmp_path)
    loaded = train(MOCOcVAE.load(tmp_path, query.copy()), max_steps=5)
    np.testing.assert_array_equal(latents(loaded), embedded)
    third = query.copy()
    third.obs["lane"], third.obs["donor"] = "third", "z"
    np.testing.assert_array_equal(latents(MOCOcVAE.load_query_data(third, tmp_path), query), embedded)


@pytest.mark.slow
def test_missing_genes_neither_shrink_nor_fake_a_shift(labs, caplog):
    reference, clean, _ = labs
    clean = clean.copy()
    clean.obs["lane"] = "one"  # a known lane is not centred
    part = clean[:, np.random.default_rng(0).permutation(clean.n_vars)].copy()
    part.var_names = [name if j >= 100 else f"other {j}" for j, name in enumerate(part.var_names)]
    model = MOCOcVAE.load_query_data(part, reference)
    assert "The lanes 'one' are taken to be the reference's" in caplog.text
    assert "200 of the reference's 300 genes" in caplog.text
    ours, theirs = shifts(model, part), shifts(reference, clean)
    assert (ours * theirs).sum().sum() / (theirs**2).sum().sum() == pytest.approx(1, abs=0.12)
    assert np.abs(ours.loc["control"] - theirs.loc["control"]).max() < 0.15
    assert np.diag(np.corrcoef(latents(model).T, latents(reference, clean).T), 8).min() > 0.85
    assert model.get_normalized_expression().shape == (1000, 200)
    model.train()
    assert "nothing to train" in caplog.text


@pytest.mark.parametrize(
    "options",
    [
        {"variant": "cVAE", "nb_shape": np.arange(1, 61)},
        {"salient_prior": "learned", "gene_likelihood": "poisson", "n_hidden": 64},
        {"salient_prior": {"P1T1": [1.0, 0, 0]}, "setup": {"size_factor_key": "depth"}},
        {"setup": {"continuous": True, "continuous_covariate_keys": "depth"}},
    ],
)
def test_any_reference_takes_a_query_with_other_column_names(screen, tmp_path, options):
    screen.obs["depth"] = np.ravel(screen.X.sum(axis=1))
    reference, query = quick_model(screen, **options), screen[:, 5:].copy()
    query.obs["target"] = query.obs.pop("perturbation").cat.rename_categories(
        {"control": "NT", "P1T2": "new"}
    )
    names = {"perturbation_key": "target", "control": "NT", "batch_key": "lane"}
    model = train(MOCOcVAE.load_query_data(query, reference, **names), max_steps=5)
    assert np.diag(np.corrcoef(latents(model).T, latents(reference).T), 7).mean() > 0.85
    model.save(tmp_path)
    assert MOCOcVAE.load(tmp_path, query).get_elbo(seed=0) == model.get_elbo(seed=0)


@pytest.mark.slow
def test_bad_queries_are_refused(labs):
    reference, _, query = labs
    for cells, setup, message in [
        (query[:, :149], {}, "149 of the reference's 300 genes"),
        (query, {"batch_key": None}, "needs one"),
        (query, {"size_factor_key": "depth"}, "measure depth alike"),
        (query, {"control": "P1T1"}, "are perturbations in the reference"),
        (query, {"continuous": True}, "cannot set 'continuous'"),
        (query, {"lane_key": "lane"}, "cannot set 'lane_key'.*batch_key"),
        (query[query.obs["perturbation"] != "control"], {}, "control"),
    ]:
        with pytest.raises(ValueError, match=message):
            MOCOcVAE.load_query_data(cells.copy(), reference, **setup)
    with pytest.raises(ValueError, match="load_query_data"):
        latents(reference, query)
    with pytest.raises(ValueError, match="set up as a query"):
        MOCOcVAE(MOCOcVAE.load_query_data(query.copy(), reference).adata).train()


@pytest.mark.slow
def test_a_lane_without_controls_is_named(labs, caplog):
    query = labs[2].copy()
    query.obs["lane"] = np.where(query.obs["perturbation"] == "P2T1", "bare", "new")
    with pytest.warns(UserWarning, match="Confounded"):
        model = MOCOcVAE.load_query_data(query, labs[0])
    assert "not centred on them: 'bare'" in caplog.text
    assert np.linalg.norm(shifts(model, query).loc["P2T1"]) > 1


def test_a_hub_folder_opens_without_the_data_and_keeps_text_as_text(model, screen, tmp_path):
    from markdown_it import MarkdownIt
    from scvi.hub import HubModel

    text = {"description": "<b>IFN</b> [x](http://example.org)\n# *knock-outs*", "license": "mit\ntags: no"}
    model.save_for_hub(tmp_path, **text)
    hub = HubModel(str(tmp_path))
    assert hub.model_card.data.license == text["license"]
    page = MarkdownIt().render(hub.model_card.text)
    assert "&lt;b&gt;IFN&lt;/b&gt; [x](http://example.org)\n# *knock-outs*" in page
    for loaded in hub.model, MOCOcVAE.load(tmp_path):
        assert loaded.adata is None
        np.testing.assert_array_equal(latents(loaded, screen), latents(model))
    np.testing.assert_array_equal(latents(MOCOcVAE.load_query_data(screen, tmp_path)), latents(model))
    with pytest.raises(FileExistsError, match="overwrite"):
        model.save_for_hub(tmp_path, **text)
    model.save_for_hub(tmp_path, overwrite=True, **text)
    model.save(tmp_path, overwrite=True, save_anndata=True)
    with pytest.raises(FileExistsError, match="holds cells"):
        model.save_for_hub(tmp_path, overwrite=True, **text)
