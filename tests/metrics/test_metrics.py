from itertools import permutations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics as sk
from sklearn.cluster import KMeans
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import cross_val_score

from scident import metrics

seeds = st.integers(0, 2**31)
methods = st.sampled_from([("pearson", stats.pearsonr), ("spearman", stats.spearmanr)])


def related(seed):
    rng = np.random.default_rng(seed)
    a = rng.normal(size=(40, 3))
    return a, np.exp(a @ rng.normal(size=(3, 3)) / 2) + rng.normal(size=(40, 3))


def test_cluster_scores_match_scikit_learn():
    rng = np.random.default_rng(0)
    labels = rng.integers(3, size=200)
    x = rng.normal(size=(200, 3)) + 2 * np.eye(3)[labels]
    clusters = KMeans(3, n_init=10, random_state=0).fit_predict(x)
    assert metrics.ari(x, labels) == pytest.approx(sk.adjusted_rand_score(labels, clusters))
    assert metrics.nmi(x, labels) == pytest.approx(sk.normalized_mutual_info_score(labels, clusters))
    assert metrics.asw(x, labels) == pytest.approx(sk.silhouette_score(x, labels))
    assert metrics.asw(np.r_[x, x], [*labels, *[None] * 200]) == pytest.approx(metrics.asw(x, labels))


@given(seeds, methods)
def test_mcc_is_the_best_matching(seed, method):
    (a, b), (name, correlate) = related(seed), method
    best = max(
        np.mean([abs(correlate(a[:, i], b[:, j])[0]) for i, j in enumerate(order)])
        for order in permutations(range(3))
    )
    assert metrics.mcc(a, b, method=name) == pytest.approx(best)


@given(seeds, methods)
def test_cmcc_correlates_each_axis_with_its_regression(seed, method):
    (a, b), (name, correlate) = related(seed), method
    predicted = LinearRegression().fit(a, b).predict(a)
    expected = np.mean([correlate(predicted[:, j], b[:, j])[0] for j in range(3)])
    assert metrics.cmcc(a, b, method=name) == pytest.approx(expected)
    assert metrics.cmcc(a, np.c_[b, np.ones(40)], method=name) == pytest.approx(expected)


def test_delta_mcc_rewards_unmixed_blocks():
    rng = np.random.default_rng(0)
    z, s = rng.normal(size=(2, 20_000, 3))
    assert metrics.delta_mcc(z @ rng.normal(size=(3, 3)), -s, z, s) == pytest.approx(1, abs=0.02)
    assert metrics.delta_mcc(s, z, z, s) == pytest.approx(-1, abs=0.02)
    assert metrics.delta_mcc(z + s, z - s, z, s) == pytest.approx(0, abs=0.02)


@pytest.mark.parametrize("distance", [0, 3])
def test_leakage_approaches_the_bayes_accuracy(distance):
    labels = np.arange(4000) % 2
    x = np.random.default_rng(0).normal(size=4000) + distance * labels
    assert metrics.label_leakage(x, labels) == pytest.approx(stats.norm.cdf(distance / 2), abs=0.025)


@pytest.mark.parametrize("sizes", [(100, 1900), (10, 500), (5, 30, 30, 300)])
def test_leakage_is_at_chance_without_a_leak(sizes):
    labels = np.repeat(range(len(sizes)), sizes)
    rng = np.random.default_rng(0)
    scores = [metrics.label_leakage(rng.normal(size=(len(labels), 3)), labels) for _ in range(30)]
    assert np.mean(scores) == pytest.approx(1 / len(sizes), abs=3 * stats.sem(scores))


@pytest.mark.parametrize("sizes", [(200, 3800), (100, 10_000), (100, 1000, 3000)])
def test_leakage_of_uneven_labels_approaches_linear_discriminant_analysis(sizes):
    labels = np.repeat(range(len(sizes)), sizes)
    x = np.random.default_rng(0).normal(size=(len(labels), 5))
    x[:, 0] += 2 * labels
    reference = LinearDiscriminantAnalysis(priors=np.full(len(sizes), 1 / len(sizes)))
    expected = cross_val_score(reference, x, labels, scoring="balanced_accuracy").mean()
    assert metrics.label_leakage(x, labels) == pytest.approx(expected, abs=0.05)


@pytest.mark.parametrize("sizes", [(3, 3), (3, 500), (4, 4, 500, 500)])
def test_leakage_is_whole_for_separate_labels_however_small(sizes):
    labels = np.repeat(range(len(sizes)), sizes)
    assert (
        metrics.label_leakage(100 * labels + np.random.default_rng(0).normal(size=len(labels)), labels) == 1
    )


@pytest.mark.parametrize(
    ("latent", "labels", "message"),
    [([1, 2, 3], [0, 1], "3 rows"), ([1, np.nan], [0, 1], "row 1"), ([1, 2], [0, 0], "fewer than two")],
)
def test_bad_arrays_are_refused(latent, labels, message):
    with pytest.raises(ValueError, match=message):
        metrics.ari(latent, labels)
