import numpy as np
import pytest
import torch
from scipy import sparse, stats
from support import latents, quick_model, set_up

from scident import metrics, tl
from scident.datasets import simulate
from scident.model import Frame, MOCOcVAE
from scident.nn import GaussianHead, SparseRows

CONTINUOUS = {"continuous": True}


def proteins(n_cells):
    """Features in units of their own, with a tenth of the values missing."""
    adata = simulate(
        n_control=n_cells,
        n_perturbed=n_cells,
        n_genes=40,
        n_background_latent=3,
        n_salient_latent=2,
        noise="gaussian",
        environments=3 * np.eye(2),
        seed=100,
    )
    rng = np.random.default_rng(0)
    adata.layers["whole"] = ((adata.X + rng.normal(0, 3, 40)) * 10 ** rng.uniform(-2, 3, 40)).astype(
        np.float32
    )
    adata.X = np.where(rng.random(adata.shape) < 0.1, np.nan, adata.layers["whole"])
    return adata


def test_the_likelihood_skips_missing_values_and_its_gradient_is_autograds():
    torch.manual_seed(0)
    head, hidden, values = (
        GaussianHead(3, 4),
        torch.randn(6, 3, requires_grad=True),
        np.random.default_rng(0).normal(size=(6, 4)),
    )
    values[0, 1], values[4, 2], values[2, 0] = np.nan, np.nan, 0
    head.log_shape.data.normal_()
    inputs = hidden, SparseRows.from_scipy(sparse.csr_matrix(values, dtype=np.float32)), torch.zeros(6)
    plain, fast = head(*inputs), head.group_losses(*inputs, [2, 4])[0]
    exact = stats.norm.logpdf(values, head.log_rate(hidden).detach(), head.log_shape.detach().exp())
    np.testing.assert_allclose(plain.detach(), -np.nansum(exact, axis=1), rtol=1e-5)
    leaves = [hidden, *head.parameters()]
    torch.testing.assert_close(
        *(
            torch.autograd.grad(x, leaves)
            for x in (plain[:2].mean() + 2 * plain[2:].mean(), fast[0] + 2 * fast[1])
        )
    )


@pytest.mark.slow
def test_blocks_and_missing_values_are_recovered(tmp_path):
    adata = proteins(1500)
    missing = np.isnan(adata.X)
    model = quick_model(adata, max_steps=800, setup=CONTINUOUS, n_background_latent=3, n_salient_latent=2)
    found, whole = latents(model)[1500:], adata.layers["whole"]
    assert metrics.linear_mcc(found[:, 3:], adata.obsm["true_salient"][1500:]) > 0.9
    assert metrics.linear_mcc(found[:, :3], adata.obsm["true_background"][1500:]) > 0.85
    error = (model.get_normalized_expression().to_numpy() - whole) / whole.std(axis=0)
    assert np.sqrt(np.mean(error[missing] ** 2)) < 0.5
    np.testing.assert_allclose(
        model.posterior_predictive_sample(seed=0).todense().std(axis=0), whole.std(axis=0), rtol=0.3
    )
    np.testing.assert_array_equal(np.isnan(adata.X), missing)
    assert (~model.was_trained_on()).sum() == 300
    assert set(tl.hits(adata, model)["status"]) == {"hit"}

    model.save(tmp_path)
    model.frame.save(tmp_path / "frame.json")
    np.testing.assert_array_equal(latents(MOCOcVAE.load(tmp_path), adata), latents(model))
    assert metrics.linear_mcc(Frame.load(tmp_path / "frame.json").transform(adata)[1500:], found[:, 3:]) > 0.9


def test_data_and_likelihood_must_agree(screen):
    adata = proteins(30)
    model = quick_model(adata, setup=CONTINUOUS)
    for analysis in tl.genes, tl.programmes, tl.counterfactual, lambda a, m: m.differential_expression(a):
        with pytest.raises(ValueError, match="needs counts"):
            analysis(adata, model)
    with pytest.raises(ValueError, match="continuous=False"):
        MOCOcVAE(adata, gene_likelihood="nb")
    with pytest.raises(ValueError, match="continuous=True"):
        quick_model(screen, gene_likelihood="gaussian")
    with pytest.raises(ValueError, match="continuous=True"):
        set_up(adata)
    with pytest.raises(ValueError, match="are for counts"):
        set_up(adata, size_factor_key="size_factor", **CONTINUOUS)
    adata.X[3, 5] = np.inf
    with pytest.raises(ValueError, match=r"'cell3' has an infinite value of 'gene5'"):
        set_up(adata, **CONTINUOUS)


@pytest.mark.parametrize("decoder", ["linear", "piecewise"])
def test_only_the_linear_decoder_is_log_linear(screen, decoder):
    decode, rng = quick_model(screen, decoder=decoder, n_layers=2).get_decoder(), np.random.default_rng(0)
    z, s = rng.normal(size=(2, 4)), rng.normal(size=(2, 3))
    logs = np.log(decode(np.vstack([z, z.mean(axis=0)]), np.vstack([s, s.mean(axis=0)]), np.zeros(3, int)))
    assert np.allclose(logs[:2].mean(axis=0), logs[2], atol=1e-5) == (decoder == "linear")
