from itertools import permutations

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import pdist, squareform
from scipy.stats import ortho_group

from scident.nn import cka, hsic, squared_mmd

seeds = st.integers(0, 2**31)
kernels = st.sampled_from(["linear", "rbf"])


def draw(seed, n, *dims):
    rng = np.random.default_rng(seed)
    return [rng.normal(size=(n, d)) for d in dims]


def gram(x, kernel, width=1.0):
    if kernel == "linear":
        return x @ x.T
    distances = pdist(x, "sqeuclidean")
    return np.exp(-squareform(distances) / (width * np.median(distances)))


@given(seeds, kernels)
def test_unbiased_hsic_is_the_u_statistic(seed, kernel):
    x, y = draw(seed, 7, 3, 2)
    k, m = gram(x, kernel), gram(y, kernel)
    expected = np.mean(
        [k[i, j] * (m[i, j] + m[q, r] - 2 * m[i, q]) for i, j, q, r in permutations(range(7), 4)]
    )
    assert hsic(torch.tensor(x), torch.tensor(y), kernel).item() == pytest.approx(expected, abs=1e-6)


@given(seeds, kernels)
def test_biased_hsic_is_the_trace_formula(seed, kernel):
    x, y = draw(seed, 11, 3, 2)
    h = np.eye(11) - 1 / 11
    expected = np.trace(gram(x, kernel) @ h @ gram(y, kernel) @ h) / 10**2
    assert hsic(torch.tensor(x), torch.tensor(y), kernel, "biased").item() == pytest.approx(expected)


@given(seeds, kernels, st.floats(0.01, 100))
def test_cka_ignores_rotation_scale_and_shift(seed, kernel, scale):
    x, y = draw(seed, 15, 3, 2)
    moved = scale * x @ ortho_group.rvs(3, random_state=seed) + 5
    before, after = (cka(torch.tensor(a), torch.tensor(y), kernel).item() for a in (x, moved))
    assert after == pytest.approx(before, abs=1e-6)


@pytest.mark.parametrize(("kernel", "bias"), [("linear", 0.074), ("rbf", 0.188)])
def test_only_the_biased_cka_sees_dependence_in_independent_blocks(kernel, bias):
    pairs = [[torch.tensor(a) for a in draw(seed, 128, 10, 10)] for seed in range(30)]
    assert np.mean([cka(*pair, kernel, "biased") for pair in pairs]) == pytest.approx(bias, abs=0.01)
    assert np.mean([cka(*pair, kernel) for pair in pairs]) == pytest.approx(0, abs=0.005)


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_a_collapsed_block_has_finite_gradients(kernel):
    x, y = torch.zeros(8, 2, requires_grad=True), torch.arange(16.0).view(8, 2)
    (cka(x, y, kernel) + squared_mmd(x[:4], x[4:])).backward()
    assert x.grad.isfinite().all()


@given(seeds)
def test_mmd_matches_the_sums_over_pairs(seed):
    (pooled,) = draw(seed, 11, 3)
    k = (gram(pooled, "rbf", 0.25) + gram(pooled, "rbf")) / 2
    within = [np.mean([k[i, j] for i, j in permutations(group, 2)]) for group in (range(4), range(4, 11))]
    value = squared_mmd(torch.tensor(pooled[:4]), torch.tensor(pooled[4:])).item()
    assert value == pytest.approx(sum(within) - 2 * k[:4, 4:].mean(), abs=1e-6)


def assert_like_double_precision(statistic, blocks):
    """Single precision takes the tuned path, and double precision the plain formula and autograd."""
    results = []
    for dtype in torch.float32, torch.float64:
        inputs = [torch.tensor(block, dtype=dtype, requires_grad=True) for block in blocks]
        value = statistic(*inputs)
        results.append([value.float(), *(slope.float() for slope in torch.autograd.grad(3 * value, inputs))])
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-5)


@given(seeds, st.integers(2, 70), st.integers(2, 70))
def test_the_mmd_loop_has_the_plain_value_and_gradient(seed, m, n):
    (pooled,) = draw(seed, m + n, 3)
    pooled[0] += 30
    assert_like_double_precision(squared_mmd, [pooled[:m], 0.7 * pooled[m:] + 0.5])


@given(seeds, st.integers(6, 70), st.sampled_from(["unbiased", "biased"]))
def test_linear_cka_from_covariances_has_the_plain_value_and_gradient(seed, n, estimator):
    x, y = draw(seed, n, 3, 5)
    assert_like_double_precision(lambda *blocks: cka(*blocks, "linear", estimator), [x + y[:, :1] + 2, y])


def test_mmd_within_strata_is_the_mean_of_each_groups_own_and_sees_what_pooling_hides():
    rng = np.random.default_rng(0)
    stratum, group = np.arange(48) % 2, np.r_[np.zeros(20), np.arange(28) // 20]
    is_x = np.arange(48) < 20
    pooled = rng.normal(0, 0.3, (48, 2)) + 3 * (is_x ^ stratum)[:, None]
    squares = np.square(pooled[:, None] - pooled).sum(axis=2)
    median = np.quantile(squares[np.triu_indices(48, 1)], 0.5, method="lower")
    k = (np.exp(-squares / median) + np.exp(-4 * squares / median)) / 2
    expected = 0
    for s, g in [(0, 0), (0, 1), (1, 0), (1, 1)]:
        a, b = is_x & (stratum == s), ~is_x & (stratum == s) & (group == g)
        within = sum((k[np.ix_(x, x)].sum() - x.sum()) / (x.sum() * (x.sum() - 1)) for x in (a, b))
        expected += b.sum() / 28 * (within - 2 * k[np.ix_(a, b)].mean())
    x, y = torch.tensor(pooled).split([20, 28])
    codes = torch.tensor(np.c_[stratum, group])
    for dtype in torch.float32, torch.float64:
        assert squared_mmd(x.to(dtype), y.to(dtype), codes).item() == pytest.approx(expected, rel=0.03)
    assert abs(squared_mmd(x, y)) < expected / 10
