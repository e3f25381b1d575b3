from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize_scalar
from support import quick_model

from scident.nn import cka, squared_mmd
from scident.nn._mmd import plain_squared_mmd
from scident.train import VARIANTS, make_batch
from scident.train._group_objective import mgda_weights
from scident.train._objective import mgda_weight
from scident.train._optimiser import _AdamW


@given(st.integers(0, 2**31), st.floats(0.1, 10), st.floats(0, 3))
def test_mgda_weight_minimises_the_norm(seed, scale, overlap):
    control, other = np.random.default_rng(seed).normal(size=(2, 6))
    pair = np.stack([control, scale * (other + overlap * control)])
    best = minimize_scalar(lambda a: np.square([a, 1 - a] @ pair).sum(), bounds=(0, 1))
    assert mgda_weight(torch.tensor(pair @ pair.T)).item() == pytest.approx(best.x, abs=1e-3)


@pytest.mark.parametrize("value", [0.0, 2.0])
def test_equal_gradients_weigh_one_half(value):
    assert mgda_weight(torch.full((2, 2), value)) == 0.5


@pytest.fixture
def step(screen):
    model = quick_model(screen)
    rows = np.argsort(screen.obs["perturbation"].to_numpy() != "control", kind="stable")
    batch = make_batch(model.design.read(screen, rows), rows)
    n_control = model.design.labels["control"]
    torch.manual_seed(0)
    sizes = [n_control, len(rows) - n_control]
    return model.module, batch, model.module(batch, sizes), sizes


def test_the_published_loss_is_the_mean_of_the_two_negative_elbos(step):
    module, batch, terms, n = step
    torch.manual_seed(0)
    per_cell = sum(module.cell_losses(batch))
    loss, record = VARIANTS["SO-cVAE"].loss(module, terms, n, 1.0)
    torch.testing.assert_close(loss, (per_cell[: n[0]].mean() + per_cell[n[0] :].mean()) / 2)
    torch.testing.assert_close(record["elbo_perturbed"], -per_cell[n[0] :].mean())
    loss, record = VARIANTS["MO-cVAE"].loss(module, terms, n, 1.0)
    a = record["mgda_weight"]
    assert a != 0.5
    torch.testing.assert_close(loss, a * per_cell[: n[0]].mean() + (1 - a) * per_cell[n[0] :].mean())


def test_each_constraint_adds_its_multiplier_times_its_excess(step):
    module, _, terms, n = step
    module.multipliers[:] = torch.tensor([30.0, 700.0])
    default = VARIANTS["default"]
    free = replace(default, independence="none", alignment_bound=None)
    z, s = terms.means
    excess = 30 * (cka(z[n[0] :], s[n[0] :]) - default.cka_bound) + 700 * (
        squared_mmd(z[: n[0]], z[n[0] :]) - default.alignment_bound
    )
    difference = default.loss(module, terms, n, 1.0)[0] - free.loss(module, terms, n, 1.0)[0]
    torch.testing.assert_close(difference, excess, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(
        *(torch.autograd.grad(v, z, retain_graph=True)[0] for v in (difference, excess))
    )


def test_multipliers_rise_with_the_excess_and_stop_at_zero(step):
    module = step[0]
    module.multipliers.zero_()
    objective = VARIANTS["MO-CO-cVAE"]
    objective.ascend(module, {"cka": torch.tensor(0.25)})
    assert module.multipliers.tolist() == pytest.approx([0.2, 0])
    objective.ascend(module, {"cka": torch.tensor(-0.5)})
    assert module.multipliers.tolist() == [0, 0]


@given(st.integers(0, 1000), st.integers(2, 6), st.integers(1, 8))
def test_the_weights_of_many_groups_meet_the_optimality_conditions(seed, n_groups, n_weights):
    gradients = torch.tensor(np.random.default_rng(seed).normal(0.5, 1, (n_groups, n_weights)))
    gram = gradients @ gradients.T
    weights = mgda_weights(gram)
    slack = 1e-4 * gram.trace()
    along = gram @ weights
    assert weights.min() >= 0
    assert weights.sum().item() == pytest.approx(1)
    # The mix descends every loss, and at one rate all those that have weight.
    assert (along >= weights @ along - slack).all()
    assert (along[weights > 0] <= weights @ along + slack).all()


def test_equal_gradients_share_the_weight():
    torch.testing.assert_close(mgda_weights(torch.ones(4, 4)), torch.full([4], 0.25))


def test_controls_that_are_not_aligned_keep_their_label_and_leave_the_mmd(screen):
    model = quick_model(screen)
    rows = np.argsort(screen.obs["perturbation"].to_numpy() != "control", kind="stable")
    n_control = model.design.labels["control"]
    sizes = [n_control, len(rows) - n_control]
    aligned = np.zeros((len(rows), 2), int)
    aligned[rows[:20], 0] = -1
    batch = make_batch(model.design.read(screen, rows), rows, aligned=aligned)
    terms = model.module(batch, sizes)
    z = terms.means[0]
    assert (batch.labels >= 0).all()
    found = model.objective.loss(model.module, terms, sizes, 1.0)[1]["mmd"]
    torch.testing.assert_close(found, plain_squared_mmd(z[:n_control], z[n_control:], batch.aligned))
    assert found != squared_mmd(z[:n_control], z[n_control:])


def test_the_optimiser_takes_the_steps_of_torchs_adamw():
    torch.manual_seed(0)
    start = torch.randn(3, 5)
    results = []
    for kind in _AdamW, torch.optim.AdamW:
        weights = [row.clone().requires_grad_() for row in start]
        groups = [{"params": weights[:1], "weight_decay": 0.3}, {"params": weights[1:], "lr": 0.05}]
        adam = kind(groups, lr=0.1, weight_decay=0.0, fused=True)
        for _ in range(4):
            adam.zero_grad()
            (weights[0] * weights[1]).sin().sum().backward()
            adam.step()
        results.append([weights, adam.state_dict()["state"]])
    torch.testing.assert_close(*results, rtol=0, atol=0)
