import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from scident._screen import Matching, Reference, combinations, membership, one_hot


def weights_by_regression(inside, control, stratum, weight=1.0, covariates=()):
    """A group's coefficient, beside one mean for each stratum, as weights on cells."""
    root = np.sqrt((inside | control) * weight)
    columns = np.column_stack([inside, np.eye(stratum.max() + 1)[stratum], *covariates])
    return np.linalg.pinv(columns * root[:, None])[0] * root


def plain(control, stratum, weight):
    return Reference(control, stratum, weight, np.zeros((len(weight), 0)), stratum)


@given(st.integers(0, 1000), st.booleans())
def test_a_shift_is_the_coefficient_of_a_weighted_regression_on_the_strata(seed, among_controls):
    rng = np.random.default_rng(seed)
    stratum = rng.integers(3, size=80)
    label = rng.integers(-1, 3, size=80).clip(-1, 1)
    control = label != 0 if among_controls else label < 0
    control[stratum == 2] = False
    label[(stratum == 2) & among_controls] = 0
    values = rng.normal(size=(80, 3))
    variances, weight = rng.uniform(0.2, 2, (2, 80))
    unit = rng.integers(5, size=80)
    matching = Matching.of(membership(label, 2), plain(control, stratum, weight))
    weights = weights_by_regression((label == 1) & (stratum < 2), control, stratum, weight)
    np.testing.assert_allclose(matching.shift(values)[1], weights @ values, atol=1e-9)
    assert matching.noise(variances)[1] == pytest.approx(weights**2 @ variances)
    assert matching.concentration(one_hot(unit, 5))[1] == pytest.approx(
        np.sum(np.bincount(unit, weights) ** 2)
    )
    assert matching.n_cells[1] == ((label == 1) & (stratum < 2)).sum()


@given(st.integers(0, 1000))
def test_covariates_are_those_of_an_analysis_of_covariance(seed):
    rng = np.random.default_rng(seed)
    treated = np.arange(60) < 20
    stratum = np.zeros(60, int)
    covariates = rng.normal(treated[:, None], 1, (60, 2))
    reference = Reference(~treated, stratum, np.ones(60), covariates, combinations(60, treated))
    matching = Matching.of(sparse.csr_matrix(treated * 1.0), reference)
    weights = weights_by_regression(treated, ~treated, stratum, covariates=covariates.T)
    np.testing.assert_allclose(matching.shift(np.eye(60))[0], weights, atol=1e-7)
    assert matching.size[0] == pytest.approx(1 / np.sum(weights**2), rel=1e-5)
    assert matching.inflation[0] == pytest.approx(np.sum(weights**2) / (1 / 20 + 1 / 40), rel=1e-5)


def test_combinations_may_share_their_cells():
    rng = np.random.default_rng(0)
    stratum = rng.integers(2, size=90)
    carried = rng.random((3, 90)) < 0.3
    everyone = np.ones(90, bool)
    coefficients = rng.normal(size=(3, 3))
    matching = Matching.of(sparse.csr_matrix(carried * 1.0), plain(everyone, stratum, np.ones(90)))
    combined = matching.combine(sparse.csr_matrix(coefficients))
    weights = coefficients @ [weights_by_regression(own, everyone, stratum) for own in carried]
    np.testing.assert_allclose(combined.shift(np.eye(90)), weights, atol=1e-9)
    np.testing.assert_allclose(combined.size, 1 / np.sum(weights**2, axis=1))
