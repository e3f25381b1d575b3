import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from hypothesis import given
from hypothesis import strategies as st
from scipy import linalg, optimize, sparse, stats
from sklearn.base import clone
from sklearn.decomposition import PCA
from sklearn.metrics import silhouette_score
from sklearn.utils.estimator_checks import parametrize_with_checks

from scident import metrics
from scident.linear import (
    ContrastivePCA,
    FixedMeansFactorAnalysis,
    MultiStudyFactorAnalysis,
    ProbabilisticContrastivePCA,
    _moments,
)

MEANS = pd.DataFrame([[0, 0], [3, 0], [0, 3]], ["control", "a", "b"])


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@parametrize_with_checks(
    [
        ContrastivePCA(1),
        ProbabilisticContrastivePCA(1),
        MultiStudyFactorAnalysis(1, 1, max_iter=20),
        FixedMeansFactorAnalysis({k: [k] for k in range(5)}, max_iter=20),
    ]
)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@given(st.integers(0, 1000), st.floats(0, 10), st.booleans())
def test_contrastive_pca_of_sparse_blocks_is_the_dense_eigendecomposition(seed, alpha, standardize):
    rng = np.random.default_rng(seed)
    target, background = (rng.poisson(rng.uniform(0.5, 2, 8), (n, 8)).astype(float) for n in (90, 70))
    matrix = (lambda x: np.corrcoef(x.T)) if standardize else (lambda x: np.cov(x.T, bias=True))
    exact = np.linalg.eigh(matrix(target) - alpha * matrix(background))[1][:, :-3:-1]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_moments, "_BLOCK_ENTRIES", 100)
        model = ContrastivePCA(alpha=alpha, standardize=standardize)
        points = model.fit_transform(sparse.csc_array(target), background=sparse.csr_matrix(background))
    expected = (stats.zscore(target) if standardize else target - target.mean(axis=0)) @ exact
    np.testing.assert_allclose(np.abs(points), np.abs(expected), atol=1e-7)


def test_the_contrast_is_chosen_to_show_hidden_groups():
    rng, hidden = np.random.default_rng(0), np.arange(600) % 4
    target, background = rng.normal(0, np.repeat([10, 3, 1], 10), (2, 600, 30))
    target[:, 20:25] += 2.0 * (hidden % 2)[:, None]
    target[:, 25:] += 2.0 * (hidden // 2)[:, None]
    model = ContrastivePCA().fit(target, background=background)
    assert len(model.alphas_) == 4
    assert silhouette_score(model.transform(target), hidden) > 0.4
    assert silhouette_score(PCA(2).fit_transform(target), hidden) < 0.05


def test_probabilistic_contrastive_pca_is_the_optimum_of_its_objective():
    rng = np.random.default_rng(0)
    target, background = (
        x - x.mean(axis=0) for x in (rng.normal(0, s, (400, 4)) for s in ([3, 2.5, 1, 1], [3, 1, 1, 1]))
    )

    def fit_of(rows, w, variance):
        return stats.multivariate_normal(cov=np.outer(w, w) + variance * np.eye(4)).logpdf(rows).mean()

    best = optimize.minimize(
        lambda p: 0.7 * fit_of(background, p[:4], np.exp(p[4])) - fit_of(target, p[:4], np.exp(p[4])),
        [1.0, 1, 1, 1, 0],
    ).x
    model = ProbabilisticContrastivePCA(1).fit(target, background=background)
    np.testing.assert_allclose(np.abs(model.components_[0]), np.abs(best[:4]), atol=0.01)
    assert model.score(target + 1) == pytest.approx(fit_of(target + 1, best[:4], np.exp(best[4])), rel=1e-3)
    assert model.sample(20_000, seed=0).var(axis=0) == pytest.approx(
        best[:4] ** 2 + np.exp(best[4]), rel=0.05
    )
    with pytest.raises(ValueError, match="Lower gamma"):
        model.fit(target, background=3 * background)


def test_multi_study_factors_recover_each_block():
    rng, y = np.random.default_rng(0), np.repeat(["a", "b", "c"], 1500)
    z, s = rng.normal(size=(2, 4500, 2))
    shared, private, group = rng.normal(size=(2, 30)), rng.normal(0, 1.5, (3, 2, 30)), np.arange(4500) // 1500
    x = (
        z @ shared
        + np.einsum("ni,nif->nf", s, private[group])
        + rng.normal(group[:, None], 0.5 + group[:, None] / 4, (4500, 30))
    )
    model = MultiStudyFactorAnalysis().fit(x, y)
    found, own = model.factors(x, y)
    assert min(metrics.linear_mcc(values, z) for values in (found, model.transform(x))) > 0.95
    assert metrics.linear_mcc(own[:1500], s[:1500]) > 0.95
    assert metrics.linear_mcc(own[:1500], z[:1500]) < 0.1
    np.testing.assert_allclose(model.noise_variance_.mean(axis=1), [0.25, 0.5625, 1], rtol=0.05)
    assert (np.diff(model.log_likelihoods_) > -1e-9).all()
    covariances = [
        model._loadings(g) @ model._loadings(g).T + np.diag(model.noise_variance_[g]) for g in range(3)
    ]
    exact = [
        stats.multivariate_normal(model.means_[g], covariances[g]).logpdf(x[group == g]) for g in range(3)
    ]
    assert model.log_likelihoods_[-1] == pytest.approx(np.mean(exact))


@pytest.fixture(scope="module")
def environments():
    rng, y = np.random.default_rng(100), np.repeat(MEANS.index, 2000)
    truth, z = rng.normal(size=(2, 10)), rng.normal(MEANS.loc[y].to_numpy(float))
    return 5 + z @ truth + rng.normal(size=(6000, 10)), y.to_numpy(), z, truth


def test_three_environments_identify_two_factors_and_two_do_not(environments):
    x, y, z, truth = environments
    model = FixedMeansFactorAnalysis(MEANS).fit(x, y)
    assert linalg.norm(model.components_ - truth) < 0.05 * linalg.norm(truth)
    assert np.abs((model.transform(x) - z).mean(axis=0)).max() < 0.1
    covariance = model.components_.T @ model.components_ + np.diag(model.noise_variance_)
    exact = stats.multivariate_normal(cov=covariance).logpdf(
        x - model.mean_ - MEANS.loc[y].to_numpy() @ model.components_
    )
    assert model.score(x, y) == pytest.approx(exact.mean())
    two = FixedMeansFactorAnalysis(MEANS).fit(x[:4000], y[:4000])
    np.testing.assert_allclose(np.abs(two.identified_), [[1, 0]])
    before = two.score(x[:4000], y[:4000])
    two.components_[1] *= -1
    assert two.score(x[:4000], y[:4000]) == pytest.approx(before)
    with pytest.raises(ValueError, match="each of 'b'"):
        FixedMeansFactorAnalysis(MEANS[:2]).fit(x, y)


@pytest.mark.parametrize(
    "model",
    [
        ContrastivePCA(alpha=1),
        ProbabilisticContrastivePCA(),
        MultiStudyFactorAnalysis(),
        FixedMeansFactorAnalysis(MEANS),
    ],
    ids=lambda model: type(model).__name__,
)
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_an_anndata_with_gaps_is_fitted_saved_and_embedded_by_gene_name(model, environments, tmp_path):
    x, y = (values[::5].copy() for values in environments[:2])
    x[::7, 3], y[0] = np.nan, ""
    adata = AnnData(x, pd.DataFrame({"label": y}).rename(index=str))
    is_contrastive = hasattr(model, "n_components")
    keys = {"perturbation_key": "label", "control": "control"} if is_contrastive else {"group_key": "label"}
    model.fit_anndata(adata, **keys)
    plain = (
        clone(model).fit(x[400:], background=x[1:400]) if is_contrastive else clone(model).fit(x[1:], y[1:])
    )
    (embedding,) = adata.obsm.values()
    np.testing.assert_allclose(embedding, plain.transform(x), atol=1e-6)
    assert np.isnan(adata.X).sum() == np.isnan(x[::7, 3]).sum()

    model.save(tmp_path / "model.npz")
    other = adata[:, ::-1].copy()
    type(model).load(tmp_path / "model.npz").embed(other, key_added="again")
    np.testing.assert_allclose(other.obsm["X_again"], embedding)
    np.testing.assert_allclose(other.varm["again"], model.components_.T[::-1])
    with pytest.raises(FileExistsError):
        model.save(tmp_path / "model.npz")
    with pytest.raises(ValueError, match="lacks genes"):
        model.embed(adata[:, 1:].copy())


def test_raw_counts_are_normalised_only_when_asked(screen, tmp_path):
    keys, model = {"perturbation_key": "perturbation", "control": "control"}, ContrastivePCA(alpha=1)
    with pytest.raises(ValueError, match="normalize=True"):
        model.fit_anndata(screen, **keys)
    model.fit_anndata(screen, normalize=True, **keys).save(tmp_path / "model.npz")
    counts = screen.X.toarray()
    expected = model.transform(np.log1p(1e4 * counts / counts.sum(axis=1, keepdims=True)))
    np.testing.assert_allclose(screen.obsm["X_cpca"], expected, atol=1e-3)
    with pytest.raises(ValueError, match="holds a ContrastivePCA"):
        ProbabilisticContrastivePCA.load(tmp_path / "model.npz")
    (tmp_path / "text.npz").write_text("gene,cell")
    with pytest.raises(ValueError, match="not saved by a scident"):
        ContrastivePCA.load(tmp_path / "text.npz")
