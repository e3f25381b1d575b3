import sys
import threading
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse, stats

from scident.nn import CountHead, SparseRows
from scident.nn._likelihood import cpu_slopes, group_by_group, torch_slopes
from scident.nn._threads import side_by_side

likelihoods = st.sampled_from(["nb", "poisson"])
seeds = st.integers(0, 2**31)


def problem(seed, likelihood, depth=0.0):
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    head = CountHead(5, 37, likelihood)
    if likelihood == "nb":
        head.log_shape.data = torch.tensor(rng.uniform(-4, 5, 37), dtype=torch.float32)
    counts = rng.poisson(np.exp(rng.normal(depth - 1, 2, (9, 37)))).astype(float)
    counts[2] = 0
    log_size = depth + torch.randn(9)
    rows = SparseRows.from_scipy(sparse.csr_matrix(counts))
    return head, counts, (torch.randn(9, 5, requires_grad=True), rows, log_size)


def close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=2e-3, atol=2e-4 * float(expected.detach().abs().max()))


@given(seeds, likelihoods)
def test_cell_losses_match_scipy(seed, likelihood):
    head, counts, (hidden, rows, log_size) = problem(seed, likelihood)
    with torch.no_grad():
        mean = (head.log_rate(hidden) + log_size[:, None]).double().exp().numpy()
        if likelihood == "poisson":
            expected = stats.poisson.logpmf(counts, mean)
        else:
            shape = head.log_shape.double().exp().numpy()
            expected = stats.nbinom.logpmf(counts, shape, shape / (shape + mean))
        np.testing.assert_allclose(head(hidden, rows, log_size), -expected.sum(axis=1), rtol=1e-5)


@given(seeds, likelihoods, st.sampled_from([-3.0, 0.0, 4.0]))
def test_the_training_path_has_the_plain_values_and_gradients(seed, likelihood, depth):
    head, _, inputs = problem(seed, likelihood, depth)
    plain = torch.stack([part.mean() for part in head(*inputs).split([4, 5])])
    tuned, gram = head.group_losses(*inputs, [4, 5])
    close(tuned, plain)

    leaves, mix = [inputs[0], *head.parameters()], torch.tensor([0.3, 0.7])
    expected = torch.autograd.grad(plain @ mix, leaves, retain_graph=True)
    for pair in zip(torch.autograd.grad(tuned @ mix, leaves), expected, strict=True):
        close(*pair)
    layer = torch.stack(
        [torch.autograd.grad(loss, head.weight, retain_graph=True)[0].flatten() for loss in plain]
    )
    close(gram, layer @ layer.T)


@contextmanager
def threads(n):
    before = torch.get_num_threads()
    torch.set_num_threads(n)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("n_threads", [1, 2, 7])
@pytest.mark.parametrize("likelihood", ["nb", "poisson"])
def test_the_cpu_kernel_matches_the_gpu_formula_on_any_threads(likelihood, n_threads):
    head, _, (hidden, rows, log_size) = problem(n_threads, likelihood)
    run = replace(rows, values=rows.values * np.float32(0.7)).run(1, 9)
    groups = [slice(0, 3), slice(3, 8)]
    results = []
    for compute in cpu_slopes, partial(group_by_group, torch_slopes):
        logits = head.log_rate(hidden[1:]).detach()
        with threads(n_threads):
            results.append([*compute(logits, run, log_size[1:], head.bounded_log_shape(), groups), logits])
    for pair in zip(*results, strict=True):
        close(*pair)


@pytest.mark.skipif(sys.platform != "linux", reason="torch's other builds may lack GNU OpenMP")
def test_tasks_run_at_once_and_their_errors_are_raised():
    meeting = threading.Barrier(2, timeout=30)
    with threads(2):
        assert sorted(side_by_side([meeting.wait, meeting.wait])) == [0, 1]
        assert side_by_side([partial(int, k) for k in range(5)]) == [0, 1, 2, 3, 4]
        with pytest.raises(ZeroDivisionError):
            side_by_side([int, lambda: 1 / 0])


@pytest.mark.parametrize(("likelihood", "variance"), [("poisson", 6.0), ("nb", 6.0 + 36 / 2)])
def test_samples_have_the_stated_moments(likelihood, variance):
    torch.manual_seed(0)
    head = CountHead(1, 1, likelihood).requires_grad_(False)
    head.weight[-1] = np.log(3)
    if likelihood == "nb":
        head.log_shape[:] = np.log(2)
    draws = head.sample(torch.zeros(50_000, 1), torch.full([50_000], np.log(2)))
    assert draws.mean().item() == pytest.approx(6, rel=0.02)
    assert draws.var().item() == pytest.approx(variance, rel=0.05)
