import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from scident.nn import Decoder, DenseRows, Discriminator, Gaussian, SparseRows


@given(st.integers(0, 2**31), st.floats(0, 1), st.sampled_from([1, 7, 31, 32, 33, 64, 138]))
def test_sparse_layer_matches_dense(seed, density, width):
    torch.manual_seed(seed)
    matrix = sparse.random(6, 23, density, "csr", np.float32, random_state=seed)
    centre = torch.randn(23)
    weight = torch.randn(23, width, requires_grad=True)
    upstream = torch.randn(6, width)
    rows = SparseRows.from_scipy(matrix)
    dense = torch.tensor(matrix.toarray())
    assert torch.equal(rows.to_dense(), dense)
    scale = torch.rand(23)
    outputs = rows.product(scale, centre, weight), DenseRows(dense).product(scale, centre, weight)
    torch.testing.assert_close(outputs[1], (dense * scale - centre) @ weight)
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*(torch.autograd.grad(out, weight, upstream)[0] for out in outputs))


@given(st.integers(0, 2**31), st.booleans())
def test_the_fused_draw_has_the_plain_values_and_gradients(seed, standard):
    torch.manual_seed(seed)
    leaves = [torch.randn(7, 3, requires_grad=True) for _ in range(3)]
    upstream = torch.randn(7, 3)
    results = []
    posterior = Gaussian(*leaves[:2])
    prior = None if standard else Gaussian(leaves[2], torch.randn(7, 3))

    def plain(sizes, prior):
        return posterior.sample(), torch.stack([part.mean() for part in posterior.kl(prior).split(sizes)])

    for compute in posterior.draw_and_kl, plain:
        torch.manual_seed(0)
        draw, kl = compute([2, 5], prior)
        loss = (draw * upstream).sum() + kl @ torch.tensor([0.3, 2.0])
        results.append([draw, kl, *torch.autograd.grad(loss, leaves[: 2 if standard else 3])])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


def test_kl_matches_torch():
    torch.manual_seed(0)
    posterior = Gaussian(torch.randn(5, 3), torch.randn(5, 3))
    normal = torch.distributions.Normal
    expected = torch.distributions.kl_divergence(
        normal(posterior.mean, (posterior.log_variance / 2).exp()), normal(0, 1)
    )
    torch.testing.assert_close(posterior.kl(), expected.sum(1))


def test_the_decoder_is_locally_affine_and_of_full_rank():
    torch.manual_seed(0)
    decoder = Decoder(5, 12, 3, [], 0).double()

    def jacobian(point):
        def decode(x):
            return decoder(x[None, :3], x[None, 3:], torch.zeros(1, 0), torch.zeros(1, 0))[0]

        return torch.autograd.functional.jacobian(decode, point)

    for point in torch.randn(10, 5, dtype=torch.float64):
        assert torch.linalg.matrix_rank(jacobian(point)) == 5
        assert torch.equal(jacobian(point), jacobian(point + 1e-6))


def test_the_discriminator_learns_a_gaussians_total_correlation():
    torch.manual_seed(0)
    discriminator = Discriminator(2)
    optimizer = torch.optim.Adam(discriminator.parameters(), 3e-3)

    def pair(n):
        z = torch.randn(n, 1)
        return z, 0.8 * z + 0.6 * torch.randn(n, 1)

    for _ in range(300):
        optimizer.zero_grad()
        sum(discriminator(*pair(512))).backward()
        optimizer.step()
    assert discriminator(*pair(20_000))[0].item() == pytest.approx(-np.log(0.6), abs=0.08)
    z, s = (part.requires_grad_() for part in pair(8))
    discriminator(z, s)[1].backward()
    assert z.grad is None
