import numpy as np
import pytest
from anndata import AnnData

from scident import metrics
from scident.datasets import simulate, spike_in_screen


@pytest.fixture(scope="module")
def flat():
    return AnnData(np.random.default_rng(0).poisson(100, (4000, 80)).astype(np.float32))


def test_the_simulator_gives_controls_no_salient_latent():
    adata = simulate(n_control=500, n_perturbed=4000, noise="gaussian")
    control = (adata.obs["perturbation"] == "control").to_numpy()
    assert not adata.obsm["true_salient"][control].any()
    truth = np.c_[adata.obsm["true_background"], adata.obsm["true_salient"]][~control]
    np.testing.assert_allclose(np.cov(truth.T), np.eye(10), atol=0.08)
    assert adata.X.var() == pytest.approx(1.01, abs=0.01)
    assert metrics.linear_mcc(adata.X[~control], truth) > 0.8


def test_the_simulators_noises_share_one_mean():
    values, poisson, nb = (simulate(noise=noise, n_genes=40).X for noise in ("gaussian", "poisson", "nb"))
    mean = 20 * np.logaddexp(0, values)
    assert poisson.mean() == pytest.approx(mean.mean(), rel=0.01)
    assert nb.var() - poisson.var() == pytest.approx(np.mean(mean**2) / 10, rel=0.1)


def test_spiked_genes_move_by_their_stated_fold_change(flat):
    before = flat.X.copy()
    screen = spike_in_screen(flat, n_programmes=2, genes_per_programme=10, seed=3)
    np.testing.assert_array_equal(flat.X, before)
    counts, control = screen.X.toarray(), (screen.obs["perturbation"] == "control").to_numpy()
    assert control.mean() == 0.27
    assert (counts <= before).all()
    for label in "P1T1", "P2T4":
        cells = (screen.obs["perturbation"] == label).to_numpy()
        expected = screen.varm["true_log2_fold_change"] @ screen.obsm["true_salient"][cells].mean(axis=0)
        observed = np.log2(counts[cells].mean(axis=0) / counts[control].mean(axis=0))
        np.testing.assert_allclose(observed, expected, atol=0.2)
        assert (np.abs(expected) > 1).sum() == 10


def test_null_targets_pairs_escapers_and_lanes(flat):
    screen = spike_in_screen(flat, n_null_targets=2, n_pairs=3, escape_fraction=0.3, n_lanes=2)
    obs, active = screen.obs, (screen.obsm["true_salient"] != 0).sum(axis=1)
    assert obs["perturbation"].nunique() == 1 + 24 + 2 + 3
    assert not active[obs["programme"].isin(["none", "control"])].any()
    assert set(active[obs["perturbation"].str.contains("+", regex=False)]) == {0, 2}
    assert obs["responder"][obs["programme"] == "P1"].mean() == pytest.approx(0.7, abs=0.07)
    assert metrics.label_leakage(screen.X.toarray(), obs["lane"]) > 0.95


def test_a_seed_fixes_a_screen(flat):
    first, again, other = (spike_in_screen(flat[:200], seed=seed).X for seed in (1, 1, 2))
    assert (first != again).nnz == 0 < (first != other).nnz
