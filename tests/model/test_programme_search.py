"""The search for programmes: how many there are, and the evidence that decides it."""

from itertools import product
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import linalg, optimize, special, stats
from support import DESIGN, poisson_screen

from scident._frame import _evidence, _factors, _side, _summed
from scident._frame._changes import Changes
from scident._frame._sparse import FIRST_ROUNDS, Factorisation
from scident._frame._varimax import varimax
from scident.model import Frame


def fitted(effects, n_cells, n_controls, seed):
    """Return the programmes of a screen whose targets have these log fold changes."""
    n_targets, n_genes = effects.shape
    sizes = [n_cells] * n_targets + [n_controls]
    labels = np.repeat([*"ABCDE"[:n_targets], "control"], sizes)
    log_fold = np.repeat(np.pad(effects, ((0, 1), (0, 0))), sizes, axis=0)
    return Frame.fit(poisson_screen(labels, log_fold - 1, n_genes, seed), DESIGN()).programmes


def begun(activities, n_controls, unevenness, seed):
    """Return a table of normal noise, its variance and its fit. Each programme has ten of thirty genes."""
    rng = np.random.default_rng(seed)
    n_targets, n_programmes = activities.shape
    effects = activities @ (np.arange(30) // 10 == np.arange(n_programmes)[:, None]) * rng.normal(0, 0.5, 30)
    n_cells = np.array([400] * n_targets + [n_controls])
    variance = rng.uniform(0.5, 2, 30) / n_cells[:, None]
    effects *= rng.normal(1, unevenness, effects.shape)
    change = rng.normal(np.pad(effects, ((0, 1), (0, 0))), np.sqrt(variance))
    none = np.zeros((30, 0))
    table = Changes(change, np.exp(change), 0 * variance, variance, 0 * variance, none, none, n_cells, False)
    return table, variance, Factorisation(table, activities, fixed=True).run(FIRST_ROUNDS)


@given(st.integers(20, 100), st.integers(0, 1000))
def test_the_sum_over_intercepts_gives_the_exact_posterior_of_separate_programmes(n_controls, seed):
    table, variance, fit = begun(np.eye(2), n_controls, 0, seed)
    with mock.patch.object(_summed, "_SPAN", 6):
        summed = fit.summed(fit.weights)
    means, covariances = summed.moments()
    signs = summed.sign_probability(np.ones(2))
    pairs = np.array([*product(range(5), repeat=2)])
    priors = (summed.scales[pairs] * summed.units)[:, None] ** 2 * np.eye(2)
    for gene, (change, noise) in enumerate(zip(table.change.T, variance.T, strict=True)):
        seen, error = change[:2] - change[2], np.diag(noise[:2]) + noise[2]
        ratios = [
            stats.multivariate_normal.logpdf(seen, cov=prior + error)
            - stats.multivariate_normal.logpdf(seen, cov=error)
            for prior in priors
        ]
        terms = np.log(summed.shares[[0, 1], pairs]).sum(axis=1) + ratios
        chances = special.softmax(terms)
        gains = priors @ np.linalg.inv(priors + error)
        each, spreads = gains @ seen, gains @ error
        mean = chances @ each
        covariance = np.tensordot(chances, spreads + (each - mean)[:, None] * (each - mean)[..., None], 1)
        rises = (pairs > 0) * stats.norm.cdf(each / np.sqrt(np.einsum("ckk->ck", spreads) + 1e-12))
        assert summed.log_evidence[gene] == pytest.approx(special.logsumexp(terms), abs=0.005)
        np.testing.assert_allclose(means[gene], mean, atol=0.002)
        np.testing.assert_allclose(covariances[gene], covariance, atol=0.001)
        # Values of the intercept at which a fall is likelier count for nothing.
        np.testing.assert_allclose(signs[gene], chances @ rises - 0.04, atol=0.045)


@given(st.floats(0, 0.4), st.integers(0, 1000))
def test_the_evidence_for_uneven_targets_is_that_of_a_normal_mixed_model(unevenness, seed):
    table, variance, fit = begun(np.array([[1], [0.8], [-0.6]]), 200, unevenness, seed)
    activities = np.r_[fit.activities.mean[:, 0], 0]

    def log_density(gene, size):
        square = fit.weights.mean[gene, 0] ** 2
        of_weight = (square + fit.weights.variance[gene, 0]) * np.outer(activities, activities)
        covariance = 1 + of_weight + np.diag(variance[:, gene] + square * (size * activities) ** 2)
        return stats.multivariate_normal.logpdf((table.change - fit.fitted())[:, gene], cov=covariance)

    found = [sum(log_density(gene, size) for gene in range(30)) for size in _evidence._UNEVENNESSES]
    assert _evidence._of_unevenness(fit, table.change, variance) == pytest.approx(
        max(found) - found[0], abs=1e-6
    )


@given(st.integers(20, 100), st.integers(0, 1000))
def test_the_bound_of_one_programme_is_its_exact_evidence_up_to_a_constant(n_controls, seed):
    table, variance, _ = begun(np.array([[1], [-0.5]]), n_controls, 0, seed)
    gaps = []
    for other in -1, -0.3, 0.5:
        fit = Factorisation(table, np.array([[1], [other]]), fixed=True).run(FIRST_ROUNDS)
        priors = [np.outer([1, other], [1, other]) * s**2 for s in fit.weights.scales * fit.weights.units]
        exact = 0
        for change, noise in zip(table.change.T, variance.T, strict=True):
            seen, error = change[:2] - change[2], np.diag(noise[:2]) + noise[2]
            terms = [stats.multivariate_normal.logpdf(seen, cov=prior + error) for prior in priors]
            exact += special.logsumexp(terms, b=fit.weights.shares[0])
        gaps.append(exact - fit.bound(table.change, variance))
    assert np.ptp(gaps) < 1e-6


@given(st.sampled_from([3, 100, 3000]), st.floats(0, 1), st.floats(0.05, 2), st.integers(0, 1000))
def test_a_prior_is_learned_to_its_optimum_in_one_update(n_genes, share, width, seed):
    rng = np.random.default_rng(seed)
    errors = rng.lognormal(-2, 1, n_genes)
    seen = rng.normal((rng.random(n_genes) < share) * rng.normal(0, width, n_genes), errors)
    side = _side.Side(np.zeros((n_genes, 1)), _evidence._SCALES, 10, np.ones(1))
    side.update(errors[:, None, None] ** -2, (seen / errors**2)[:, None])
    densities = stats.norm.pdf(seen, 0, np.hypot(errors, side.scales[:, None]))

    def loss(logits):
        logs = special.log_softmax(logits)
        return -np.log(np.exp(logs) @ densities).sum() - 10 * logs[0] - _side._EVERY_WIDTH * logs.sum()

    assert loss(np.log(side.shares[0])) < optimize.minimize(loss, 0 * side.scales).fun + 0.05


def scarce_counts(effects, n_controls, seed):
    """Return the table of Poisson counts in two targets. Past the given genes, 5,000 scarce ones stay."""
    rng = np.random.default_rng(seed)
    n_cells = np.array([400, 400, n_controls])
    rates = np.r_[np.ones(effects.shape[1]), rng.lognormal(-3, 1, 5000)]
    counts = rng.poisson(n_cells[:, None] * rates * np.exp(np.pad(effects, ((0, 1), (0, 5000)))))
    expected = n_cells[:, None] * rates
    change, none = np.log((counts + 0.5) / (expected + 0.5)), np.zeros((len(rates), 0))
    return Changes(change, counts / expected, 1 / expected, 0 * change, 0 * change, none, none, n_cells, True)


def faint(n_genes=300):
    return np.random.default_rng(0).normal(0, 0.2, n_genes)


@pytest.mark.parametrize("seed", range(2))
def test_an_error_in_the_size_of_all_controls_is_no_evidence_of_a_second_programme(seed):
    table = scarce_counts(np.outer([2 / 3, -1 / 3], faint()), 30, seed)
    gains = []
    for error in -0.03, 0, 0.03:
        factor = np.exp([[0], [0], [error]])
        off = table._replace(
            change=table.change + np.log(factor), ratio=table.ratio * factor, counting=table.counting * factor
        )
        about = Factorisation(off, np.array([[1], [-0.5]])).run().fitted()
        one, two = (
            _evidence.log_evidence(off, Factorisation(off, start, about=about).run(FIRST_ROUNDS), about)
            for start in (np.array([[1], [-0.5]]), np.eye(2))
        )
        gains.append(two - one)
    assert max(gains) < 0
    assert np.ptp(gains) < 2


def test_faint_weights_do_not_shrink_a_reversal_to_suit_their_prior():
    start = np.array([[1], [-0.8]])
    tables = [scarce_counts(start * faint() / 2, 30, seed) for seed in range(3)]
    found = [Factorisation(table, start).run().activities.mean.min() for table in tables]
    assert np.mean(found) == pytest.approx(-0.8, abs=0.12)


def test_a_gene_that_the_controls_lack_has_no_counts_in_their_row():
    effects = np.repeat([[1, 1], [-20, 0]], [300, 30], axis=0)
    adata = poisson_screen(np.repeat(["A", "control"], [300, 30]), np.pad(effects, ((0, 0), (0, 38))))
    with mock.patch.object(_factors, "factorise", wraps=_factors.factorise) as factorise:
        Frame.fit(adata, DESIGN())
    np.testing.assert_allclose(factorise.call_args.args[0].ratio[-1], np.arange(40) > 0)


@pytest.mark.parametrize("n_others", [1, 2, 3])
def test_varimax_parts_one_label_from_the_others_wherever_it_starts(n_others):
    for other in np.linspace(-1, 0, 101):
        axes = linalg.orth(np.c_[[other] * n_others + [1], np.ones(n_others + 1)])
        np.testing.assert_allclose(np.sort(np.abs(axes @ varimax(axes))[-1]), [0, 1], atol=1e-6)


@given(st.floats(-0.75, 0.75))
def test_varimax_undoes_any_turn_of_two_labels(angle):
    turned = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    np.testing.assert_allclose(turned @ varimax(turned), np.eye(2), atol=1e-6)


def own_programmes(n_targets, size, n_controls, seed):
    """Each target moves ten genes of its own. Return their programmes in order, and the truth."""
    truth = size * (np.arange(600) // 10 == np.arange(n_targets)[:, None]) * np.tile([1, -1], 300)
    found = fitted(truth, 400, n_controls, seed)
    assert found.weights.shape[1] == n_targets
    return found.take(found.activities.to_numpy().argmax(axis=1)), truth.T


@pytest.mark.parametrize("n_targets", [2, 4])
@pytest.mark.parametrize("seed", range(3))
def test_with_few_controls_no_target_passes_for_the_reverse_of_the_others(n_targets, seed):
    found, _ = own_programmes(n_targets, 0.5, 30, seed)
    np.testing.assert_allclose(found.activities, np.eye(n_targets), atol=0.25)


def two_groups(size, n_genes, n_each):
    """Return the effects of two groups of targets, each of which moves genes of its own."""
    return size * (np.arange(400) // n_genes == np.repeat([[0], [1]], n_each, axis=0)) * np.tile([1, -1], 200)


@pytest.mark.parametrize("n_each", [1, 2])
def test_a_reversal_that_the_controls_cannot_show_is_not_claimed(n_each):
    for seed in range(6):
        found = fitted(two_groups(0.3, 15, n_each), 600 // n_each, 25, seed)
        assert found.weights.shape[1] == 2
        assert (found.activities > -3 * found.standard_errors).all(axis=None)


def many_small_effects(n_programmes, share, seed):
    """Return programmes that each move a share of 300 genes, drawn independently, by 0.1 to 0.3."""
    rng = np.random.default_rng(seed)
    shape = n_programmes, 300
    return (rng.random(shape) < share) * rng.uniform(0.1, 0.3, shape) * rng.choice([-1, 1], shape)


def test_with_few_controls_one_programme_does_not_take_the_genes_of_another():
    n_sure = n_wrong = 0
    for seed in range(8):
        effects = many_small_effects(2, 0.4, seed)
        found = fitted(effects, 1500, 40, seed)
        np.testing.assert_allclose(np.sort(found.activities, axis=1), [[0, 1], [0, 1]], atol=0.3)
        truth = effects[found.activities.to_numpy().argmax(axis=0)].T
        sure = found.probabilities.to_numpy() >= 0.9
        n_sure += sure.sum()
        n_wrong += (sure & (found.weights.to_numpy() * truth <= 0)).sum()
    assert n_sure > 400
    assert n_wrong < 0.1 * n_sure


def test_with_few_controls_two_targets_do_not_seem_to_share_their_programmes():
    """Both programmes' weights hold the controls' noise, and so do both targets' changes."""
    crossed = []
    for seed in range(4):
        rng = np.random.default_rng(seed)
        effects = (np.arange(2000) // 150 == [[0], [1]]) * rng.normal(0, 0.2, 2000)
        activities = fitted(effects, 400, 40, seed).activities
        assert activities.shape == (2, 2)
        crossed += activities.min().tolist()
    assert abs(np.mean(crossed)) < 0.06


def test_a_weak_opposite_target_that_moves_many_genes_gets_no_programme_of_its_own():
    for seed in range(10):
        found = fitted(many_small_effects(1, 0.5, seed) * [[1], [-0.4]], 1000, 40, seed)
        np.testing.assert_allclose(found.activities, [[1], [-0.4]], atol=0.25)


@pytest.mark.parametrize("seed", range(2))
def test_a_programme_of_many_faint_genes_is_not_lost_among_thousands(seed):
    rng = np.random.default_rng(seed)
    weights = (np.arange(4000) < 400) * rng.normal(0, 0.1, 4000)
    log_fold = np.repeat([1, -1, 0], 300)[:, None] * weights - 3
    adata = poisson_screen(np.repeat([*"AB", "control"], 300), log_fold + rng.normal(0, 1, 4000), 4000, seed)
    activities = Frame.fit(adata, DESIGN()).programmes.activities
    np.testing.assert_allclose(activities / activities.loc["A"], [[1], [-1]], atol=0.3)


@pytest.mark.parametrize("seed", range(2))
def test_thousands_of_scarce_genes_do_not_draw_two_programmes_together(seed):
    """The controls' noise in those genes is shared by both targets."""
    effects = np.pad(two_groups(0.55, 12, 1), ((0, 1), (0, 5600)))
    levels = np.r_[np.full(24, -1.5), np.random.default_rng(seed).normal(-4.5, 1.2, 5976)]
    sizes = [400, 400, 60]
    adata = poisson_screen(
        np.repeat([*"AB", "control"], sizes), np.repeat(effects, sizes, axis=0) + levels, 6000, seed
    )
    activities = Frame.fit(adata, DESIGN()).programmes.activities
    np.testing.assert_allclose(np.sort(activities, axis=1), [[0, 1], [0, 1]], atol=0.3)


@pytest.mark.parametrize("seed", range(3))
def test_a_further_change_in_some_genes_of_a_programme_is_a_programme_too(seed):
    weights = [[1.5], [0.6]] * (np.arange(300) < [[60], [10]]) * np.tile([1, -1], 150)
    found = fitted(np.array([[1, 0], [1, 0], [0.7, 0], [1, 1], [1, 1]]) @ weights, 300, 600, seed)
    assert found.weights.shape[1] == 2


@pytest.mark.parametrize("n_each", [1, 2])
@pytest.mark.parametrize("seed", range(2))
def test_few_controls_can_show_that_targets_are_opposite(n_each, seed):
    effects = two_groups(0.6, 15, n_each)
    found = fitted(effects - effects.mean(axis=0), 600 // n_each, 25, seed)
    assert found.weights.shape[1] == 1
    assert found.activities.min(axis=None) < -0.7


@pytest.mark.parametrize(
    ("activities", "n_controls"),
    [
        pytest.param([[1, 1], [0, 0.55]], 600, id="a double beside a single"),
        pytest.param([[0.6, 0.35], [1, 0.6], [1, 1]], 600, id="early and late genes"),
        pytest.param([[1, 1, 0], [1, 0, 1], [1, 0, 0]], 60, id="a response that all share"),
    ],
)
@pytest.mark.parametrize("seed", range(2))
def test_targets_that_switch_several_programmes_keep_them_apart(activities, n_controls, seed):
    truth = np.array(activities)
    n_programmes = truth.shape[1]
    members = np.arange(400) // 20 == np.arange(n_programmes)[:, None]
    found = fitted(truth @ members * np.tile([0.8, -0.8], 200), 300, n_controls, seed)
    assert found.weights.shape[1] == n_programmes
    order = (members @ found.weights.abs().to_numpy()).argmax(axis=1)
    np.testing.assert_allclose(found.activities.iloc[:, order], truth, atol=0.2)


def test_the_direction_that_only_the_controls_show_is_not_added_past_the_most_axes():
    effects = np.repeat(np.arange(60) // 10 == np.array([[0], [1], [2], [-1]]), 300, axis=0)
    adata = poisson_screen(np.repeat([*"ABC", "control"], 300), 0.7 * effects, 60)
    assert Frame.fit(adata, DESIGN(), max_axes=2).n_axes == 2


@pytest.mark.parametrize("strengths", [[1, -1], [1, 0.8, 0.6], [1, 0.9, 0.8, 0.7, 0.6]], ids=str)
@pytest.mark.parametrize("seed", range(3))
def test_targets_that_move_the_same_genes_unevenly_share_one_programme(strengths, seed):
    n_targets = len(strengths)
    weights = (np.arange(300) < 30) * np.tile([1, -1], 150)
    uneven = np.random.default_rng(seed).lognormal(0, 0.2, (n_targets, 300))
    found = fitted(np.outer(strengths, weights) * uneven, 300, 300, seed)
    assert found.weights.shape[1] == 1
    assert found.genes.isin([f"gene{j}" for j in range(30)]).sum() > 27
    activities = found.activities.iloc[:, 0]
    np.testing.assert_allclose(activities / activities["A"], strengths, atol=0.15)


@pytest.mark.parametrize("seed", range(3))
def test_cells_that_escape_give_the_weaker_targets_no_programme_of_their_own(seed):
    """A mean of responders and others is curved in the strength, and rises and falls curve apart."""
    rng = np.random.default_rng(seed)
    weights = (np.arange(300) < 50) * np.tile([1, -1], 150) * rng.uniform(0.8, 2.4, 300)
    strengths = np.repeat([1, 0.6, 0.3, 0], 600) * (rng.random(2400) < 0.6)
    adata = poisson_screen(np.repeat([*"ABC", "control"], 600), np.outer(strengths, weights) - 1, 300, seed)
    found = Frame.fit(adata, DESIGN()).programmes
    assert (found.activities.diff().iloc[1:] < -0.1).all(axis=None)
    assert ((found.probabilities >= 0.9).sum() > 15).all()


@pytest.mark.parametrize("seed", range(2))
def test_a_programme_whose_strongest_gene_is_a_target_keeps_its_other_genes(seed):
    """A and B move the third target's gene and eight others. All three also switch a second programme."""
    weights = [[0.6], [0.6]] * (np.arange(300) // [[9], [30]] == [[0], [1]]) * np.tile([1, -1], 150)
    weights[0, 0] = 2.5
    effects = np.repeat([[1, 1], [1, 1], [0, 1], [0, 0]], 400, axis=0) @ weights
    adata = poisson_screen(np.repeat(["A", "B", "gene0", "control"], 400), effects - 1, 300, seed)
    by_last = Frame.fit(adata, DESIGN()).programmes.activities.sort_values("gene0", axis=1)
    np.testing.assert_allclose(by_last, [[1, 1], [1, 1], [0, 1]], atol=0.2)


def test_genes_that_few_controls_cannot_place_in_a_programme_are_not_sure():
    """A rise in A's cells and a fall in B's differ only in where the controls lie."""
    right = wrong = 0
    for seed in range(6):
        found, truth = own_programmes(2, 0.5, 30, seed)
        sure = found.probabilities.to_numpy() >= 0.9
        right += (sure & (found.weights.to_numpy() * truth > 0)).sum()
        wrong += (sure & (found.weights.to_numpy() * truth <= 0)).sum()
    assert right > 60
    assert wrong < 0.05 * right


@pytest.mark.parametrize("seed", range(2))
def test_where_many_genes_rise_the_others_do_not_seem_to_fall(seed):
    rises = np.arange(600) < 240
    weights = rises * np.random.default_rng(seed).uniform(0.3, 1.2, 600)
    sizes = [150, 150, 150, 40]
    log_fold = np.repeat([1, 0.6, 0.3, 0], sizes)[:, None] * weights - 2
    adata = poisson_screen(np.repeat([*"ABC", "control"], sizes), log_fold, 600, seed)
    found = Frame.fit(adata, DESIGN()).programmes
    is_sure = found.probabilities.max(axis=1) >= 0.9
    assert is_sure[rises].sum() > 150
    assert is_sure[~rises].sum() < 15
