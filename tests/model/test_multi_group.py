import numpy as np
import pytest
import torch
from support import train

from scident import metrics, tl
from scident.datasets import simulate_groups
from scident.model import MultiGroupVAE
from scident.train import make_batch


def fitted(adata, max_steps=10, setup=None, **options):
    MultiGroupVAE.setup_anndata(adata, group_key="group", **(setup or {}))
    sizes = {"n_shared_latent": 3, "n_private_latent": 2, "n_hidden": 48, "seed": 0}
    return train(MultiGroupVAE(adata, **sizes | options), max_steps=max_steps)


@pytest.fixture
def cells():
    return simulate_groups(n_cells=60, n_genes=40)


@pytest.mark.parametrize("noise", ["poisson", "gaussian"])
@pytest.mark.slow
def test_each_block_is_recovered_and_keeps_to_itself(noise):
    adata = simulate_groups(
        n_cells=800, n_genes=60, n_shared_latent=3, n_private_latent=2, noise=noise, seed=100
    )
    model = fitted(
        adata, 800, {"continuous": True} if noise == "gaussian" else {"size_factor_key": "size_factor"}
    )
    shared = model.get_latent_representation()
    assert metrics.linear_mcc(shared, adata.obsm["true_shared"]) > 0.85
    for group in model.groups:
        own = (adata.obs["group"] == group).to_numpy()
        private = model.get_latent_representation(representation_kind="private", group=group)
        assert metrics.linear_mcc(private[own], adata.obsm["true_private"][own]) > 0.85
        assert metrics.linear_mcc(private[own], adata.obsm["true_shared"][own]) < 0.25
        assert not private[~own].any()
    weights = sum(model.history[f"group_{g}_weight"].to_numpy() for g in range(3))
    np.testing.assert_allclose(weights, 1, rtol=1e-5)


def test_the_loss_is_the_mean_negative_elbo(cells):
    model = fitted(cells, weighting="equal", cka_bound=None, alignment_bound=None, private_kl_weight=1)
    batch = make_batch(model.design.read(cells, np.arange(180)), np.arange(180))
    torch.manual_seed(0)
    loss = model.objective.loss(model.module, model.module(batch, [60] * 3), [60] * 3, 1.0)[0]
    assert loss.item() == pytest.approx(-model.get_elbo(seed=0), rel=1e-4)
    assert model.constraints().empty


def test_a_group_uses_only_its_own_block(cells):
    model = fitted(cells)
    batch = make_batch(model.design.read(cells, np.arange(180)), np.array([0, 60, 120]))
    private = torch.ones(3, 6, requires_grad=True)
    model.module.generative(torch.ones(3, 3), private, batch).sum().backward()
    assert (private.grad != 0).tolist() == np.repeat(np.eye(3, dtype=bool), 2, axis=1).tolist()


def test_saving_embedding_and_cells_with_no_group(cells, tmp_path):
    cells.obs["group"] = cells.obs["group"].astype(object).mask(np.arange(180) < 2)
    cells.obs["lane"] = ["a", "b"] * 90
    model = fitted(cells, setup={"batch_key": "lane"}, decoder="linear")
    tl.embed(cells, model)
    assert not cells.obsm["X_scident_private"][:2].any()
    assert np.isfinite(model.get_elbo())
    model.save(tmp_path)
    again = MultiGroupVAE.load(tmp_path, cells[:, ::-1].copy())
    for block in "shared", "private":
        np.testing.assert_array_equal(
            again.get_latent_representation(representation_kind=block), cells.obsm[f"X_scident_{block}"]
        )
    same = np.isclose(
        again.get_normalized_expression(), again.get_normalized_expression(as_control=True)
    ).all(axis=1)
    assert np.flatnonzero(same).tolist() == [0, 1]


def test_bad_groups_are_named(cells):
    for key, message in ("tissue", "group_key='tissue'"), ("size_factor", "gives 1 groups"):
        with pytest.raises(ValueError, match=message):
            MultiGroupVAE.setup_anndata(cells, group_key=key)
    with pytest.raises(ValueError, match="under 8 cells of 'group2'"):
        MultiGroupVAE.setup_anndata(cells[:125].copy(), group_key="group")
    cells.obs["lane"] = ["a"] * 120 + ["b"] * 60
    with pytest.warns(UserWarning, match="shares the values of 'lane' with 'group2'"):
        model = fitted(cells, setup={"batch_key": "lane"})
    with pytest.raises(ValueError, match="under 8 cells of 'group2'"):
        model.train(indices=slice(120))
    with pytest.raises(ValueError, match="closest are: 'group1'"):
        model.get_latent_representation(representation_kind="private", group="Group1")
