"""The parts of the tests, against independent references."""

from itertools import combinations, permutations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, sparse, special, stats
from support import DESIGN, poisson_screen

from scident._effects import Engine, responder_probabilities
from scident._screen import Screen
from scident._stats._distance import Spectrum, between_folds, between_samples
from scident._stats._fdr import qvalues, simes
from scident._stats._moderation import averaged_pvalues, fit_prior, shrunken
from scident._stats._null_model import Cells, count_slopes
from scident._stats._regression import Pseudobulk, Regression
from scident._stats._saddlepoint import normal_score


def compared(adata, **keywords):
    engine = Engine(Screen(adata, DESIGN(size_factor_key="size", **keywords)), range(adata.n_vars))
    engine.tested = np.ones(1, bool)
    return engine.test.run(engine.targets[0]).cells


@given(st.integers(0, 1000), st.integers(1, 5))
def test_the_null_variance_is_that_of_every_shuffle(seed, n):
    adata = poisson_screen(np.where(np.arange(9) < n, "A", "control"), n_genes=3, seed=seed)
    counts = adata.X.astype(float)
    shuffles = (np.isin(np.arange(9), cells) for cells in combinations(range(9), n))
    differences = [counts[own].mean(axis=0) - counts[~own].mean(axis=0) for own in shuffles]
    expected = np.var(differences, axis=0) / counts.mean(axis=0) ** 2
    np.testing.assert_allclose(compared(adata).null_variance, expected, rtol=1e-5)


@given(st.integers(0, 1000))
def test_the_fold_change_is_mantel_and_haenszels(seed):
    rng = np.random.default_rng(seed)
    treated = rng.random(200) < 0.3
    lane = (rng.random(200) < 0.3 + 0.4 * treated).astype(int)
    adata = poisson_screen(np.where(treated, "A", "control"), n_genes=3, lane=lane)
    # With no more variance than Poisson's, every cell has the same weight.
    adata.X = rng.binomial(1, 0.2 + 0.2 * lane[:, None] + 0.3 * treated[:, None], (200, 3)).astype("f4")
    sides = np.zeros((2, 3))
    for here in lane == 0, lane == 1:
        for side, own, other in zip(sides, (treated, ~treated), (~treated, treated), strict=True):
            side += adata.X[here & own].sum(axis=0) * (here & other).sum() / here.sum()
    found = compared(adata, batch_key="lane")
    np.testing.assert_allclose(found.mean / found.baseline, sides[0] / sides[1], rtol=1e-5)


@pytest.mark.parametrize(("n_counts", "share"), [(400, 0.05), (60, 0.3), (2000, 0.002), (100, 0.8)])
def test_tails_of_rare_counts_are_those_of_the_binomial_test(n_counts, share):
    exact = stats.binom(n_counts, share)
    seen = np.arange(n_counts + 1)
    upper = seen > exact.mean()
    mid_p = np.where(upper, exact.sf(seen), exact.cdf(seen - 1)) + exact.pmf(seen) / 2
    points = np.array([[1 / exact.std()], [n_counts], [share]])
    scores = np.array([normal_score(z, *points) for z in (seen - exact.mean()) / exact.std() + 1e-9])
    tail = (mid_p > 1e-8) & (mid_p < 0.05)
    ratio = special.ndtr(-np.abs(scores[tail])) / mid_p[tail]
    assert ratio.min() > 0.5
    assert np.log(special.ndtr(-np.abs(scores[tail]))) == pytest.approx(np.log(mid_p[tail]), rel=0.25)
    assert ((scores > 0) == upper)[tail].all()


def test_lanes_that_lean_both_ways_have_the_tail_of_their_exact_distribution():
    """A gene has 40 counts in each of two lanes, of which the group holds 5% and 95%."""
    exact = np.convolve(*(stats.binom.pmf(np.arange(41), 40, share) for share in (0.05, 0.95)))
    error = np.sqrt(80 * 0.05 * 0.95)
    points = np.full(2, 1 / error), np.full(2, 40.0), np.array([0.05, 0.95])
    for seen in 46, 50, 55:
        found = special.ndtr(-normal_score((seen - 40) / error, *points))
        assert found == pytest.approx(exact[seen:].sum() - exact[seen] / 2, rel=0.35)


@given(st.integers(0, 1000))
def test_slopes_are_those_of_a_poisson_regression_with_an_intercept_for_each_stratum(seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(300, 2))
    stratum = np.arange(300) % 3
    counts = rng.binomial(40, np.exp(x @ [0.3, -0.2] + 0.3 * stratum - 3).clip(max=1)).astype("f4")
    matrix = np.c_[np.eye(3)[stratum], x]
    best = optimize.minimize(lambda b: -stats.poisson.logpmf(counts, np.exp(matrix @ b)).sum(), np.zeros(5)).x
    found = count_slopes(Cells(sparse.csr_matrix(counts[:, None]), stratum, np.zeros(300), x))
    np.testing.assert_allclose(found[:, 0], best[3:], atol=0.01)  # a weak prior draws them toward zero


@given(st.integers(0, 1000))
def test_rotation_of_one_gene_is_the_t_test(seed):
    values = np.random.default_rng(seed).normal(np.arange(10) < 4)
    found = between_samples(
        values[:, None], np.ones(10), Regression(np.zeros(10, int), np.c_[np.arange(10) < 4])
    )
    tests = (stats.ttest_ind(values[:4], values[4:], equal_var=pooled).statistic for pooled in (True, False))
    pvalues = [2 * stats.t.sf(abs(t), 8) for t in tests]
    assert min(pvalues) / 1.3 < found.pvalue < 1.3 * max(pvalues) + 0.2 * (pvalues[1] > pvalues[0])


@pytest.mark.parametrize("noisier", [1, 3])
def test_rotation_holds_its_level_with_correlated_genes_and_a_noisier_arm(noisier):
    rng = np.random.default_rng(0)
    treated = np.arange(8) < 2
    regression = Regression(np.zeros(8, int), np.c_[treated])
    pvalues = []
    for _ in range(400):
        values = rng.normal(size=(8, 200)) + np.outer(rng.normal(size=8), rng.normal(0, 0.3, 200))
        pvalues.append(
            between_samples(values * np.where(treated, noisier, 1)[:, None], np.ones(8), regression).pvalue
        )
    assert np.mean(np.array(pvalues) < 0.05) < 0.07 * noisier**0.5


def test_folds_estimate_a_squared_length_and_two_rare_cells_are_no_shift():
    rng = np.random.default_rng(0)
    cells = Spectrum(400, 400, 400)
    share = np.full(16, 1 / 16)
    found = [between_folds(rng.normal(0.1, 1, (16, 400)) / 16, share, 1 / 16, 0, cells) for _ in range(200)]
    assert np.mean([x.square for x in found]) == pytest.approx(4, abs=0.4)
    assert np.std([x.square for x in found]) == pytest.approx(np.hypot(found[0].error, 1), rel=0.2)
    rare = rng.normal(size=(16, 400))
    rare[:2] += 10
    assert between_folds(rare / 16, share, 1 / 16, 0, cells).pvalue > 0.01


@given(st.lists(st.floats(1e-12, 1), min_size=1, max_size=20))
def test_qvalues_are_benjamini_and_hochbergs(pvalues):
    expected = [*stats.false_discovery_control(pvalues), np.nan]
    np.testing.assert_allclose(qvalues([*pvalues, np.nan]), expected)


def test_one_outlying_cell_is_no_more_than_its_chance_of_being_drawn():
    adata = poisson_screen(np.repeat(["A", "control"], [20, 1980]), n_genes=1)
    adata.X[0] = 5000
    assert special.ndtr(-compared(adata).estimate.score[0]) > 0.01 / 4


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
    found = Pseudobulk((counts / depth)[:, None], 1 / depth[:, None], 0 * ones, ones).coefficient(
        Regression(block, columns), 0.05
    )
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


@pytest.mark.parametrize("n_axes", [3, 12, 40])
def test_a_spectrum_has_the_mean_products_of_different_cells(n_axes):
    cells = np.random.default_rng(0).normal(size=(12, n_axes)).astype(np.float32)
    gram = cells.astype(float) @ cells.T
    pairs = [gram[i, j] ** 2 for i, j in permutations(range(12), 2)]
    triples = [gram[i, j] * gram[j, k] * gram[k, i] for i, j, k in permutations(range(12), 3)]
    assert Spectrum.of(cells) == pytest.approx(
        [gram.trace() / 12, np.mean(pairs), np.mean(triples)], rel=1e-4
    )
