"""The parts of the tests, against independent references."""

from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, special, stats
from support import DESIGN, poisson_screen

from scident._effects import responder_probabilities, shrunken
from scident._effects._genes import compare_cells
from scident._effects._mixtures import averaged_pvalues, fit_prior
from scident._effects._replicate_level import SampleRegression
from scident._effects._tails import normal_score, simes
from scident._screen import Screen


def compared(adata, **keywords):
    screen = Screen(adata, DESIGN(size_factor_key="size", **keywords))
    return compare_cells(screen, screen.assignment.T.tocsr(), np.arange(adata.n_vars))


@given(st.integers(0, 1000), st.integers(1, 5))
def test_the_null_variance_is_that_of_every_shuffle(seed, n):
    adata = poisson_screen(np.where(np.arange(9) < n, "A", "control"), n_genes=3, seed=seed)
    counts = adata.X.astype(float)
    shuffles = (np.isin(np.arange(9), cells) for cells in combinations(range(9), n))
    differences = [counts[own].mean(axis=0) - counts[~own].mean(axis=0) for own in shuffles]
    expected = np.var(differences, axis=0) / counts.mean(axis=0) ** 2
    np.testing.assert_allclose(compared(adata).null_variance[0], expected, rtol=1e-5)


@given(st.integers(0, 1000))
def test_the_fold_change_is_mantel_and_haenszels(seed):
    rng = np.random.default_rng(seed)
    treated = rng.random(200) < 0.3
    lane = (rng.random(200) < 0.3 + 0.4 * treated).astype(int)
    adata = poisson_screen(np.where(treated, "A", "control"), (lane + treated)[:, None], 3, seed, lane=lane)
    sides = np.zeros((2, 3))
    for here in lane == 0, lane == 1:
        for side, own, other in zip(sides, (treated, ~treated), (~treated, treated), strict=True):
            side += adata.X[here & own].sum(axis=0) * (here & other).sum() / here.sum()
    found = compared(adata, batch_key="lane")
    np.testing.assert_allclose(found.mean[0] / found.baseline[0], sides[0] / sides[1], rtol=1e-5)


@pytest.mark.parametrize(("n_counts", "share"), [(400, 0.05), (60, 0.3), (2000, 0.002), (100, 0.8)])
def test_tails_of_rare_counts_are_those_of_the_binomial_test(n_counts, share):
    exact = stats.binom(n_counts, share)
    seen = np.arange(n_counts + 1)
    upper = seen > exact.mean()
    mid_p = np.where(upper, exact.sf(seen), exact.cdf(seen - 1)) + exact.pmf(seen) / 2
    scores = normal_score((seen - exact.mean()) / exact.std(), 1 / exact.std(), 1 / exact.var(), share)
    tail = (mid_p > 1e-8) & (mid_p < 0.05)
    ratio = special.ndtr(-np.abs(scores[tail])) / mid_p[tail]
    assert ratio.min() > 0.5
    assert np.log(special.ndtr(-np.abs(scores[tail]))) == pytest.approx(np.log(mid_p[tail]), rel=0.25)
    assert ((scores > 0) == upper)[tail].all()


def test_one_outlying_cell_is_no_more_than_its_chance_of_being_drawn():
    adata = poisson_screen(np.repeat(["A", "control"], [20, 1980]), n_genes=1)
    adata.X[0] = 5000
    assert special.ndtr(-compared(adata).score[0, 0]) > 0.01 / 4


def test_averaging_over_an_inverse_chi_squared_variance_gives_students_t():
    grid = np.geomspace(1e-3, 1e5, 4000)
    weights = stats.invgamma(2, scale=2).pdf(grid) * grid
    scores = np.array([0.5, 2, 5, 12])
    found = averaged_pvalues(1e4 * scores, np.full(4, 1e8), np.tile(weights / weights.sum(), (4, 1)), grid)
    np.testing.assert_allclose(found, 2 * stats.t.sf(scores, 4), rtol=0.03)


def test_the_prior_is_recovered_and_shrinks_only_what_is_uncertain():
    rng = np.random.default_rng(0)
    truth = rng.normal(0, 1, 5000) * (rng.random(5000) < 0.2)
    seen = rng.normal(truth, 0.3)
    likelihood = stats.norm.pdf(seen[:, None], 0, np.sqrt([0.09, 1.09]))
    np.testing.assert_allclose(fit_prior(likelihood), [0.8, 0.2], atol=0.02)
    best = seen / 1.09 * 0.2 * likelihood[:, 1] / (likelihood @ [0.8, 0.2])
    np.testing.assert_allclose(shrunken(seen, np.full(5000, 0.3)), best, atol=0.12)


@given(st.integers(0, 1000))
def test_the_regression_of_samples_is_the_negative_binomial_maximum_likelihood(seed):
    rng = np.random.default_rng(seed)
    block = np.tile(np.arange(4), 2)
    columns = np.c_[rng.normal(size=8), np.arange(8) < 4]
    depth = rng.uniform(200, 2000, 8)
    counts = rng.poisson(depth * np.exp(columns @ [0.2, 0.7] + rng.normal(0, 0.2, 8)))
    matrix = np.c_[np.eye(4)[block], columns]

    def loss(coefficients):
        return -stats.nbinom.logpmf(counts, 20, 20 / (20 + depth * np.exp(matrix @ coefficients))).sum()

    best = optimize.minimize(loss, np.zeros(6)).x
    ones = np.ones((8, 1))
    found = SampleRegression(counts[:, None], depth[:, None], ones, 0 * ones, block, columns).estimate(0.05)
    information = matrix.T / (1 / (depth * np.exp(matrix @ best)) + 0.05) @ matrix
    assert found.change[0] == pytest.approx(best[-1], abs=2e-3)
    assert (found.sampling + 0.05 * found.load)[0] == pytest.approx(
        np.linalg.inv(information)[-1, -1], rel=0.01
    )


@given(st.lists(st.floats(1e-12, 1), min_size=1, max_size=20))
def test_simes_rule_is_the_smallest_qvalue(pvalues):
    assert simes(np.array([*pvalues, np.nan])) == pytest.approx(stats.false_discovery_control(pvalues).min())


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
