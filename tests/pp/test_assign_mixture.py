from itertools import product

import guide_calling
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, sparse, stats

from scident.pp import _guide_mixture as mixture

seeded = settings(derandomize=True, deadline=None, max_examples=30)
UMIS = np.arange(2.0, 40)


@seeded
@given(st.floats(1e-4, 50), st.floats(0.02, 10))
def test_ambient_counts_are_negative_binomial(mean, excess):
    reference = stats.nbinom(mean / excess, 1 / (1 + excess))
    assert reference.var() == pytest.approx(mean * (1 + excess))
    np.testing.assert_allclose(mixture.log_negative_binomial(UMIS, mean, excess), reference.logpmf(UMIS))


@seeded
@given(st.floats(1, 7), st.floats(0.1, 2))
def test_expressed_counts_are_rounded_log_logistic(centre, variance):
    reference = stats.logistic(centre, np.sqrt(variance / stats.logistic.var()))
    mass = reference.cdf(np.log(UMIS + 0.5)) - reference.cdf(np.log(UMIS - 0.5))
    np.testing.assert_allclose(np.exp(mixture.log_log_logistic(UMIS, centre, variance)), mass, rtol=1e-6)


@seeded
@given(st.floats(1, 7), st.integers(2, 200))
def test_debris_sizes_integrate_their_density(centre, umis):
    def density(y):
        return 1 / y / (1 + (y / (0.1 * np.exp(centre))) ** 2)

    mass = integrate.quad(density, umis - 0.5, umis + 0.5)[0] / integrate.quad(density, 1.5, np.inf)[0]
    assert np.exp(mixture.log_debris_size(umis, centre)) == pytest.approx(mass, rel=1e-4)


@seeded
@given(st.integers(0, 1000), st.floats(0.1, 30))
def test_the_posterior_is_the_sum_over_all_sets_of_guides(seed, rate):
    rng = np.random.default_rng(seed)
    cell = np.array([0, 0, 0, 0, 1, 2, 2])
    log_ratio = rng.normal(2, 4, len(cell))
    share = rng.uniform(0.001, 0.2, len(cell))
    weights = rng.dirichlet(np.ones(3), 3)
    found, _ = mixture.posterior(log_ratio, share, cell, weights, rate)
    for number, (none, one, independent) in enumerate(weights):
        own = cell == number
        sets = np.array(list(product([0, 1], repeat=own.sum())))
        size = sets.sum(axis=1)
        prior = np.prod(share[own] ** sets, axis=1) * (
            none * (size == 0) + one * (size == 1) + independent * rate**size
        )
        joint = prior * np.exp(sets @ log_ratio[own])
        np.testing.assert_allclose(found[own], joint @ sets / joint.sum())


def probabilities(umis, adata):
    lanes = adata.obs["batch"].to_numpy()
    return mixture.guide_probabilities(sparse.csr_matrix(umis), lanes, adata.X.sum(axis=1)).toarray()


def best_threshold(umis, truth):
    return max(guide_calling.f1(umis >= bound, truth) for bound in (2, 3, 5, 10, 20, 40, 80, 160))


@pytest.mark.parametrize("name", guide_calling.REGIMES)
def test_calls_beat_any_threshold_and_probabilities_add_up(name):
    adata, truth = guide_calling.simulate(guide_calling.REGIMES[name]._replace(n_cells=1500), seed=100)
    umis = adata.obsm["guide_counts"].toarray()
    found = probabilities(umis, adata)
    assert guide_calling.f1(found > 0.5, truth) > best_threshold(umis, truth)
    assert found.sum() == pytest.approx(truth[umis > 1].sum(), rel=0.03)


def test_a_contaminating_guide_a_shallow_lane_and_runs_of_cells(monkeypatch):
    monkeypatch.setattr(mixture, "_RUN_ENTRIES", 15_000)
    adata, truth = guide_calling.simulate(guide_calling.Regime(2000, 40, 0.1, 2000, 3, 40), seed=100)
    rng = np.random.default_rng(0)
    umis = adata.obsm["guide_counts"].toarray().astype(int)
    umis[:, 0] += rng.poisson(100, len(umis))
    umis[1::2] = rng.binomial(umis[1::2], 0.02)
    assert guide_calling.f1(probabilities(umis, adata) > 0.5, truth) > 0.98


def test_a_screen_with_no_ambient_guides_keeps_its_weak_calls():
    adata, truth = guide_calling.simulate(guide_calling.Regime(2000, 50, 0.1, 50, 3, 0.001), seed=100)
    assert guide_calling.f1(probabilities(adata.obsm["guide_counts"], adata) > 0.5, truth) > 0.99


def test_stray_umis_alone_give_no_call():
    adata, truth = guide_calling.simulate(guide_calling.REGIMES["CROP-seq"], seed=100)
    assert probabilities(np.random.default_rng(0).poisson(0.3, truth.shape), adata).max() < 0.5
