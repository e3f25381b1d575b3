from functools import partial

import flow_recovery
import numpy as np
import pandas as pd
import pytest
import torch
from anndata import AnnData
from hypothesis import given
from hypothesis import strategies as st
from scipy import linalg, stats

from scident import flows
from scident.flows import TransportMap, TriangularFlow

KINDS = {
    "triangular": TriangularFlow,
    "ica": partial(TriangularFlow, "independent"),
    "transport": TransportMap,
}
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def arbitrary(kind, seed, size):
    """A flow with weights far from any fit."""
    rng = np.random.default_rng(seed)
    rows = rng.normal(size=(30, size)) @ (np.eye(size) + rng.normal(0, 0.3, (size, size))) + 2
    flow = KINDS[kind](n_hidden=4, max_steps=1, progress=False).fit(rows)
    flow.weights_ += rng.normal(0, 0.4, flow.weights_.shape)
    return flow, rows[:5]


@pytest.mark.parametrize("kind", KINDS)
@given(seed=st.integers(0, 1000), size=st.integers(1, 4))
def test_any_weights_give_a_bijection_of_the_promised_kind(kind, seed, size):
    flow, rows = arbitrary(kind, seed, size)
    np.testing.assert_allclose(flow.inverse(flow.forward(rows)), rows, atol=1e-6)
    network, x = flow.network(), torch.tensor(rows[:1] - flow.mean_)
    jacobian = torch.autograd.functional.jacobian(lambda x: network(x)[0], x)[0, :, 0].numpy()
    assert network(x)[1].item() == pytest.approx(np.linalg.slogdet(jacobian)[1])
    if kind == "transport":
        np.testing.assert_allclose(jacobian, jacobian.T, atol=1e-9)
        assert np.linalg.eigvalsh(jacobian).min() > 0
    else:
        assert not np.triu(jacobian, 1).any()
        assert np.diag(jacobian).min() > 0


@pytest.mark.parametrize("kind", KINDS)
def test_the_density_integrates_to_one_and_samples_follow_it(kind, tmp_path):
    flow, grid = arbitrary(kind, 0, 1)[0], np.linspace(-40, 40, 40_001)
    cumulative = np.cumsum(np.exp(flow.log_prob(grid[:, None]))) * 0.002
    assert cumulative[-1] == pytest.approx(1, abs=1e-4)
    assert (
        stats.kstest(flow.sample(2000, seed=0)[:, 0], lambda x: np.interp(x, grid, cumulative)).pvalue > 0.01
    )
    flow.save(tmp_path / "flow.npz")
    np.testing.assert_array_equal(
        type(flow).load(tmp_path / "flow.npz").sample(5, seed=1), flow.sample(5, seed=1)
    )


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_the_true_axes_are_found_in_any_units(kind):
    rng = np.random.default_rng(100)
    z = rng.laplace(size=(3000, 3)) if kind == "ica" else rng.normal(size=(3000, 3))
    x = 1000 * (flow_recovery.convex if kind == "transport" else flow_recovery.triangular)(z, rng)
    found = KINDS[kind](max_steps=700, progress=False).fit(x).forward(x)
    assert flow_recovery.worst(found, z, ranks=kind == "ica") > 0.98


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["triangular", "transport"])
def test_controls_are_carried_by_the_gaussian_closed_form(kind):
    rng, covariance = np.random.default_rng(0), np.array([[4, 1.5], [1.5, 1]])
    root = np.linalg.cholesky(covariance).T if kind == "triangular" else linalg.sqrtm(covariance)
    values = np.r_[rng.normal(size=(3000, 2)), 5 + rng.normal(size=(3000, 2)) @ root]
    adata = AnnData(
        obs=pd.DataFrame({"label": np.repeat(["NT", "A"], 3000)}).rename(index=str), obsm={"X": values}
    )
    keys = {"use_rep": "X", "perturbation_key": "label", "control": "NT"}
    flows.carry(adata, to="A", flow=KINDS[kind](max_steps=300, progress=False), **keys)
    assert np.abs(adata.obsm["X_carried"][:3000] - 5 - values[:3000] @ root).mean() < 0.1
    assert np.isnan(adata.obsm["X_carried"][3000:]).all()
    with pytest.raises(ValueError, match="closest are: 'A'"):
        flows.carry(adata, to="a", **keys)


def test_a_seed_fixes_the_fit_whatever_the_order_and_bad_rows_are_refused():
    rows, state = np.random.default_rng(0).gamma(1, size=(100, 2)), torch.get_rng_state()
    flow = TriangularFlow(max_steps=20, progress=False)
    np.testing.assert_allclose(flow.fit(rows).forward(rows), flow.fit(rows[::-1]).forward(rows), atol=1e-6)
    assert torch.equal(state, torch.get_rng_state())
    for bad, message in [
        (rows[:, [0, 0]], "follows from the others"),
        (rows[:5], "minimum of 20"),
        (rows * np.nan, "NaN"),
    ]:
        with pytest.raises(ValueError, match=message):
            flow.fit(bad)
    with pytest.raises(ValueError, match="the flow has 2"):
        flow.forward(rows[:, :1])
