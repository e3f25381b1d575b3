from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse, stats

from scident._effects import responder_probabilities
from scident._effects._genes import _cumulants
from scident._screen import Matching, membership


def weights_by_regression(inside, control, stratum):
    """A group's coefficient, beside one mean for each stratum, as weights on cells."""
    used = inside | control
    design = np.c_[inside, np.eye(stratum.max() + 1)[stratum]] * used[:, None]
    return np.linalg.pinv(design)[0]


@given(st.integers(0, 1000), st.booleans())
def test_a_shift_is_the_coefficient_of_a_regression_on_the_strata(seed, among_controls):
    rng = np.random.default_rng(seed)
    stratum, label = rng.integers(3, size=80), rng.integers(-1, 3, size=80).clip(-1, 1)
    control = label != 0 if among_controls else label < 0
    control[stratum == 2] = False
    label[(stratum == 2) & among_controls] = 0
    values, variances, unit = rng.normal(size=(80, 3)), rng.random(80), rng.integers(5, size=80)
    matching = Matching.of(membership(label, 2), control, stratum)
    weights = weights_by_regression((label == 1) & (stratum < 2), control, stratum)
    np.testing.assert_allclose(matching.shift(values)[1], weights @ values, atol=1e-9)
    assert matching.noise(variances)[1] == pytest.approx(weights**2 @ variances)
    assert matching.load(unit)[1] == pytest.approx(
        np.sum(np.bincount(unit, weights) ** 2) / np.sum(weights**2)
    )
    assert matching.n_cells[1] == ((label == 1) & (stratum < 2)).sum()


def test_combinations_share_their_controls():
    rng = np.random.default_rng(0)
    stratum, label = rng.integers(2, size=90), rng.integers(-1, 3, size=90)
    coefficients = np.array([[1.0, -1, -1]])
    combined = Matching.of(membership(label, 3), label < 0, stratum).combine(sparse.csr_matrix(coefficients))
    weights = coefficients @ [weights_by_regression(label == k, label < 0, stratum) for k in range(3)]
    np.testing.assert_allclose(combined.shift(np.eye(90)), weights, atol=1e-9)
    assert combined.size[0] == pytest.approx(1 / np.sum(weights**2))


@given(st.integers(0, 1000), st.integers(1, 5))
def test_gene_cumulants_are_those_of_every_shuffle(seed, n):
    values = np.random.default_rng(seed).exponential(size=(9, 2))
    sums = [values[list(cells)].sum(axis=0) for cells in combinations(range(9), n)]
    found = _cumulants(sparse.csr_matrix(values), np.where(np.arange(9) < n, 0, -1), np.zeros(9, int))
    np.testing.assert_allclose(found[:, 0], stats.moment(sums, [2, 3]), atol=1e-9)


def test_the_mixture_finds_the_true_posterior_and_never_calls_the_far_left():
    rng = np.random.default_rng(0)
    guide = np.repeat([0, 1], 4000)
    share = np.array([0.2, 0.8])[guide]
    score = np.where(rng.random(8000) < share, rng.normal(3, 1.5, 8000), rng.normal(size=8000))
    score[0] = -12
    probability, efficiency = responder_probabilities(score, 0 * guide, guide)
    responded = share * stats.norm.pdf(score, 3, 1.5)
    truth = responded / (responded + (1 - share) * stats.norm.pdf(score))
    np.testing.assert_allclose(efficiency, share, atol=0.03)
    np.testing.assert_allclose(probability[1:], truth[1:], atol=0.06)
    assert probability[0] < 0.01
