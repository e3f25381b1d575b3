"""Sparse programmes: finding them, with labels and without, and a model that carries them."""

import numpy as np
import pandas as pd
import planted
import pytest
import scanpy as sc
import screens
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, optimize, stats
from support import DESIGN, latents, poisson_screen, quick_model, set_up, train

from scident import analyse, metrics, pp
from scident._frame import CellTypes
from scident._frame._side import Side
from scident._screen import FittedDesign
from scident.datasets import spike_in_screen
from scident.model import Frame, MOCOcVAE
from scident.nn import Gaussian, Reader, squared_mmd
from scident.nn._mmd import plain_squared_mmd


@pytest.fixture(scope="module")
def spiked(unperturbed):
    return spike_in_screen(
        unperturbed, n_programmes=3, targets_per_programme=2, genes_per_programme=20, log2_fold_change=2
    )


def matched(frame, adata):
    """Return the true weights and activities, in the frame's order and with its signs."""
    truth = pd.DataFrame(adata.varm["true_log2_fold_change"], adata.var_names).loc[
        frame.programmes.weights.index
    ]
    order = (frame.programmes.weights.T @ truth).to_numpy().argmax(axis=1)
    assert sorted(order) == list(range(truth.shape[1]))
    activities = pd.DataFrame(adata.obsm["true_salient"]).groupby(adata.obs["perturbation"].to_numpy()).mean()
    return truth.to_numpy()[:, order], activities[order]


def test_each_axis_is_one_true_programme_at_its_true_size(spiked):
    frame = Frame.fit(spiked, DESIGN())
    found = frame.programmes
    weights, activities = matched(frame, spiked)
    called = found.probabilities.to_numpy() >= 0.9
    assert (called & (weights != 0)).sum() >= 57
    assert (called & (weights == 0)).sum() <= 3
    true = activities.loc[found.activities.index].to_numpy() @ weights.T
    implied = found.activities.to_numpy() @ found.weights.to_numpy().T
    for side in true < -1, true > 1:
        assert np.mean((implied - true)[side]) == pytest.approx(0, abs=0.12)
    idle = activities.loc[found.activities.index].to_numpy() == 0
    assert (found.activities.abs() < 3 * found.standard_errors).to_numpy()[idle].all()
    steps = frame.means.to_numpy() @ frame.log2_weights().to_numpy().T
    assert np.mean((steps - true)[true < -1]) == pytest.approx(0, abs=0.15)


def test_programmes_that_share_genes_and_targets_are_told_apart():
    weights = np.zeros((2, 80))
    weights[0, :14] = weights[1, 7:21] = 0.8 * (-1) ** np.arange(14)
    weights[1, 7:14] = weights[0, 7:14]
    activities = np.array([[1, 0], [0.6, 0], [0, 1], [0, 0.5], [0.7, 0.7], [0, 0]])
    labels = np.repeat([*"abcde", "control"], 200)
    found = Frame.fit(
        poisson_screen(labels, np.repeat(activities @ weights, 200, axis=0), 80), DESIGN()
    ).programmes
    order = np.argsort(-found.activities.loc["a"].to_numpy())
    np.testing.assert_allclose(found.activities.to_numpy()[:, order], activities[:-1], atol=0.08)
    np.testing.assert_allclose(found.weights.to_numpy().T[order] * np.log(2), weights, atol=0.16)


def test_replicates_that_differ_in_their_response_widen_the_interval():
    donor = np.repeat(np.arange(6), 200)
    treated = np.arange(1200) % 2 == 0
    strength = np.array([0.5, 0.7, 1, 1, 1.3, 1.5])[donor] * treated
    effects = np.outer(strength, np.r_[np.tile([0.8, -0.8], 8), np.zeros(64)])
    adata = poisson_screen(np.where(treated, "drug", "control"), effects, 80, donor=donor.astype(str))
    cells, donors = (
        Frame.fit(adata, DESIGN(**keys)).programmes.standard_errors.iloc[0, 0]
        for keys in ({}, {"replicate_key": "donor"})
    )
    assert cells < 0.03
    assert 0.1 < donors < 0.3  # the strengths have a standard error of 0.15


@given(st.floats(-4, 4), st.floats(0.2, 2))
def test_the_posterior_of_a_weight_matches_integration(seen, error):
    side = Side(np.zeros((1, 1)), np.array([0, 0.25, 1]), 1, units=np.array([2.0]))
    side.update(np.full((1, 1, 1), error**-2), np.full((1, 1), seen / error**2))
    zero, *shares = side.shares[0]
    x = np.linspace(-15, 15, 30_001)
    density = stats.norm.pdf(seen, x, error) * (shares @ stats.norm.pdf(x, 0, np.array([[0.5], [2]])))
    total = integrate.trapezoid(density, x) + zero * stats.norm.pdf(seen, 0, error)
    assert side.mean[0, 0] == pytest.approx(integrate.trapezoid(x * density, x) / total, abs=1e-4)
    right = integrate.trapezoid(density * np.heaviside(x * np.sign(seen or 1), 0.5), x) / total
    assert side.probability[0, 0] == pytest.approx(right, abs=1e-4)


@given(st.integers(0, 2**31))
def test_the_reader_finds_the_mode_of_the_negative_binomial_posterior(seed):
    rng = np.random.default_rng(seed)
    weights = rng.normal(0, 0.3, (2, 60))
    log_mean = rng.normal(0, 0.5, 60)
    state = np.array([2.0, -1.0])
    counts = rng.negative_binomial(3, 3 / (3 + np.exp(log_mean + state @ weights)))

    def loss(s):
        mean = np.exp(log_mean + s @ weights)
        return np.square(s - state).sum() / 2 - stats.nbinom.logpmf(counts, 3, 3 / (3 + mean)).sum()

    reader = Reader(torch.arange(60), torch.ones(2), torch.tensor(state[None]), torch.ones(1), torch.ones(0))
    read = reader(*(torch.tensor(x).float() for x in (counts[None], log_mean[None], weights)), 1 / 3)
    np.testing.assert_allclose(read[0], optimize.minimize(loss, state).x, atol=0.05)


def test_the_mixtures_bound_is_the_log_sum_of_its_components():
    states, shares = torch.tensor([[0.0], [3.0]]), torch.tensor([0.3, 0.7])
    posterior = Gaussian(torch.tensor([[1.2, 0.5]]), torch.tensor([[-0.5, 0.2]]))
    centre, extra = Reader(torch.arange(1), torch.ones(1), states, shares, torch.ones(0)).mix(posterior.mean)
    each = [posterior.kl(Gaussian(torch.tensor([[mean, 0.0]]), torch.zeros(1, 2))) for mean in (0.0, 3.0)]
    expected = -(shares @ torch.exp(-torch.cat(each))).log()
    assert float(posterior.kl(Gaussian(centre, 0 * centre)) + extra) == pytest.approx(
        float(expected), abs=1e-5
    )


def test_the_model_takes_its_size_and_its_genes_from_the_training_cells(spiked, tmp_path):
    adata = spiked.copy()
    pp.select_genes(adata, n_top_genes=60)
    set_up(adata)
    model = MOCOcVAE(adata, n_hidden=32, seed=0)
    chosen = model.design.genes
    train(model, max_steps=20)
    changed = adata.var_names[adata.varm["true_log2_fold_change"].any(axis=1)]
    assert changed.isin(chosen).mean() < 0.6 < 0.95 < changed.isin(model.design.genes).mean()
    assert model.get_latent_representation().shape[1] == model.settings["n_salient_latent"] == 5
    assert MOCOcVAE(adata).design.genes == chosen
    model.save(tmp_path)
    np.testing.assert_array_equal(latents(MOCOcVAE.load(tmp_path, adata)), latents(model))

    set_up(adata)
    only_first = adata.obs["programme"].isin(["control", "P1"]).to_numpy()
    other = train(MOCOcVAE(adata, n_hidden=32, seed=0), max_steps=1, indices=only_first)
    added = pd.Index(other.design.genes).difference(chosen)
    assert (adata[:, added].varm["true_log2_fold_change"][:, 0] != 0).mean() > 0.8


@pytest.mark.slow
def test_the_decoder_carries_the_true_fold_changes_and_the_model_beats_the_linear_map(unperturbed):
    adata = spike_in_screen(
        unperturbed, n_programmes=3, targets_per_programme=2, genes_per_programme=8, log2_fold_change=2
    )
    set_up(adata)
    seen = np.arange(adata.n_obs) % 3 > 0
    model = train(MOCOcVAE(adata, n_background_latent=6, n_hidden=64, seed=0), indices=seen, max_steps=800)
    weights, activities = matched(model.frame, adata)
    truth = activities.loc[adata.obs["perturbation"]].to_numpy()[~seen]
    read, linear = (
        np.diag(metrics.correlations(x[~seen, :3], truth)).mean()
        for x in (model.get_latent_representation(), model.frame.transform(adata))
    )
    assert read > linear + 0.02
    background = model.get_latent_representation(indices=range(200), representation_kind="background")
    salient = np.tile(np.pad(model.frame.means.loc["P1T1"], (0, 2)), (200, 1))
    after, before = (
        model.get_decoder()(background, s, np.arange(200)).mean(axis=0) for s in (salient, 0 * salient)
    )
    true = weights @ activities.loc["P1T1"].to_numpy()
    assert np.mean(np.log2(after / before)[true != 0] / true[true != 0]) == pytest.approx(1, abs=0.12)


def test_without_labels_the_programmes_and_their_number_are_found(spiked):
    adata = spiked.copy()
    adata.obs["perturbation"] = np.where(adata.obs["perturbation"] == "control", "control", "perturbed")
    frame = Frame.fit(adata, DESIGN(), use_labels=False)
    assert frame.means.index.size - 1 == frame.n_axes == 3
    weights = matched(frame, adata)[0]
    assert np.diag(metrics.correlations(frame.programmes.weights.to_numpy(), weights)).min() > 0.9
    adata.obs["perturbation"] = np.random.default_rng(0).permutation(adata.obs["perturbation"])
    assert Frame.fit(adata, DESIGN(), use_labels=False).n_axes == 0


def test_without_labels_a_programme_in_one_cell_type_does_not_take_its_markers():
    rng = np.random.default_rng(0)
    labels = np.repeat(["perturbed", "control"], 1000)
    is_marked = rng.random(2000) < 0.4
    markers, weights = np.repeat([[1.5, 0, 0, 0], [0, 1.2, 0, 0]], 30, axis=1)
    effect = np.outer(is_marked, markers) + np.outer(is_marked & (labels == "perturbed"), weights)
    frame = Frame.fit(poisson_screen(labels, effect - 1, 120), DESIGN(), use_labels=False)
    found = frame.programmes.weights.reindex([f"gene{j}" for j in range(120)], fill_value=0.0)
    assert np.corrcoef(found.iloc[:, 0], weights)[0, 1] > 0.9


@pytest.mark.parametrize("share", [0.1, 0.5, 1])
def test_without_labels_a_state_holds_all_cells_that_switch_silent_genes_on(share):
    responds = np.arange(1200) < 600 * share
    weights = 4.0 * (np.arange(150) < 25)
    labels = np.repeat(["perturbed", "control"], 600)
    adata = poisson_screen(labels, np.outer(responds - 1, weights) - 1, 150)
    frame = Frame.fit(adata, DESIGN(), use_labels=False)
    assert frame.n_axes == 1
    assert frame.n_cells["state_1"] == pytest.approx(responds.sum(), rel=0.03)


def test_without_labels_cells_that_are_all_alike_in_a_programme_are_a_state():
    labels = np.repeat(["perturbed", "control"], 300)
    adata = poisson_screen(labels, 2.0, 60)
    adata.X[:300, :10] = 0
    assert Frame.fit(adata, DESIGN(size_factor_key="size"), use_labels=False).n_cells["state_1"] == 300


def test_without_labels_nearly_all_stimulated_cells_are_in_one_state(shared):
    adata = shared("kang2018_ifnb.h5ad")
    frame = Frame.fit(adata[adata.obs["cell_type"] == "NK"].copy(), DESIGN(), use_labels=False)
    assert frame.n_cells["state_1"] > 0.9 * frame.n_cells.sum()


def test_without_labels_a_state_does_not_take_the_genes_of_a_background_that_it_overlaps():
    rng = np.random.default_rng(0)
    truth = -1.5 * (np.arange(200) // 20 == np.arange(2)[:, None])
    background = rng.normal(0, 0.5, 200)
    background[:40] = np.repeat([1, -1], 20)
    effects = np.repeat(np.pad(truth, ((0, 1), (0, 0))), 1500, axis=0)
    effects += np.outer(rng.normal(0, 0.5, 4500), background)
    adata = poisson_screen(np.repeat(["perturbed", "control"], [3000, 1500]), effects - 2, 200)
    frame = Frame.fit(adata, DESIGN(size_factor_key="size"), use_labels=False)
    np.testing.assert_allclose(frame.n_cells[:2], 1500, rtol=0.02)
    is_sure = frame.programmes.probabilities.reindex(adata.var_names).max(axis=1).to_numpy() >= 0.9
    assert is_sure[:40].all()
    assert is_sure[40:].sum() <= 4


def test_without_labels_a_programme_in_a_rare_cell_type_does_not_take_its_markers(shared):
    adata = shared("kang2018_ifnb.h5ad")
    rng = np.random.default_rng(1)
    rows = rng.permutation(np.flatnonzero(adata.obs["perturbation"] == "control"))[:3000]
    adata = adata[rows, np.argsort(-adata.X.getnnz(axis=0), kind="stable")[:400]].copy()
    treated = np.arange(3000) >= 1000
    adata.obs["perturbation"] = np.where(treated, "perturbed", "control")
    truth = np.zeros(400)
    truth[planted.pick(adata, rng, 40, 1, 20)] = np.tile([2, -2], 20)
    planted.plant(adata, rng, truth[None], np.where(treated & (adata.obs["cell_type"] == "B"), 0, 1))
    found = Frame.fit(adata, DESIGN(), use_labels=False).programmes
    is_sure = found.probabilities.reindex(adata.var_names).max(axis=1).to_numpy() >= 0.9
    assert is_sure[truth != 0].sum() >= 15
    assert is_sure[truth == 0].sum() <= 5


def test_without_labels_a_programme_keeps_its_genes_of_the_cell_cycle(shared):
    adata = shared("papalexi2021_sceptre.h5ad")
    adata = adata[adata.obs["perturbation"] == "control"].copy()
    rng = np.random.default_rng(0)
    cycle = ["CDKN3", "PLK1", "CDCA3", "PARPBP", "MZT1", "CIT", "ANP32B", "TRAIP", "CEP70", "USP1"]
    truth = -2.0 * adata.var_names.isin(cycle)
    truth[planted.pick(adata, rng, 12, 0.5, 50)] = -2
    draw = rng.random(adata.n_obs)
    adata.obs["perturbation"] = np.where(draw < 0.65, "perturbed", "control")
    planted.plant(adata, rng, truth[None], (draw > 0.3).astype(int))
    found = Frame.fit(adata, DESIGN(size_factor_key="total_counts"), use_labels=False).programmes
    np.testing.assert_allclose(found.weights.loc[cycle[:3]].iloc[:, 0], -2, atol=0.8)


def test_without_labels_a_state_does_not_take_the_reverse_of_one_that_was_missed():
    """With few controls, only some of these four states are found."""
    truth = 0.7 * (np.arange(300) // 10 == np.arange(4)[:, None]) * np.tile([1, -1], 150)
    effects = np.repeat(np.pad(truth, ((0, 1), (0, 0))), [400] * 4 + [150], axis=0)
    adata = poisson_screen(np.repeat(["perturbed", "control"], [1600, 150]), effects - 1, 300, seed=1)
    found = Frame.fit(adata, DESIGN(), use_labels=False).programmes
    sure = found.probabilities.reindex(adata.var_names).to_numpy() >= 0.9
    own = (truth != 0)[((truth != 0) @ sure.astype(int)).argmax(axis=0)].T
    assert (sure & own).sum() >= 8
    assert (sure & ~own).sum() <= 1


def test_without_labels_real_knock_outs_give_the_programme_that_their_labels_do(shared):
    adata = shared("papalexi2021_sceptre.h5ad")
    adata = adata[adata.obs["perturbation"].isin(["control", "STAT1", "JAK2", "IFNGR1", "IFNGR2"])].copy()
    frame = Frame.fit(adata, DESIGN(), use_labels=False)
    leading = frame.programmes.weights.iloc[:, 0].nsmallest(5).index
    assert "JAK2" in leading
    assert not leading.isin(["CDCA3", "CDKN3", "PLK1"]).any()


def test_without_labels_a_difference_in_depth_is_no_programme(shared):
    adata = shared("kang2018_ifnb.h5ad")
    variable = sc.pp.highly_variable_genes(adata, n_top_genes=2000, flavor="seurat_v3", inplace=False)
    adata = adata[adata.obs["perturbation"] == "control", variable["highly_variable"]].copy()
    rng = np.random.default_rng(0)
    treated = rng.random(adata.n_obs) < 0.5
    adata.obs["perturbation"] = np.where(treated, "perturbed", "control")
    adata.X = rng.binomial(adata.X.toarray().astype(int), np.where(treated, 0.15, 1)[:, None])
    assert Frame.fit(adata, DESIGN(), use_labels=False).n_axes == 0


def test_the_mixture_prior_reads_no_target(spiked, tmp_path):
    named = spiked[:1500].copy()
    blind = named.copy()
    blind.obs["perturbation"] = np.where(named.obs["perturbation"] == "control", "control", "perturbed")
    for adata in named, blind:
        model = quick_model(adata, salient_prior="mixture", n_salient_latent=None, max_steps=100)
        perturbed = np.flatnonzero(adata.obs["perturbation"] != "control")
        assert (
            metrics.ari(model.get_latent_representation()[perturbed], adata.obs["programme"].iloc[perturbed])
            > 0.9
        )
        assert not model.module.prior.fixed_mean.any()
    assert model.identifiability().rank == 3
    model.save(tmp_path)
    assert MOCOcVAE.load(tmp_path, blind).get_elbo(seed=0) == model.get_elbo(seed=0)


def test_a_kind_of_cell_that_the_perturbed_cells_lack_is_no_programme(unperturbed):
    adata = spike_in_screen(
        unperturbed, n_programmes=1, targets_per_programme=1, genes_per_programme=20, control_fraction=0.5
    )

    def surplus(some):
        rows = np.arange(some.n_obs)
        table = FittedDesign.learn(some, DESIGN()).read(some, rows)
        return some.obs["cell_type"].iloc[
            CellTypes(table, table.shuffled(rows)).surplus(table.shuffled(rows))
        ]

    assert surplus(adata).empty
    adata = adata[(adata.obs["cell_type"] != "A") | (adata.obs["perturbation"] == "control")].copy()
    assert (surplus(adata) == "A").sum() == (adata.obs["cell_type"] == "A").sum()
    found = Frame.fit(adata, DESIGN()).programmes
    assert (adata[:, found.genes].varm["true_log2_fold_change"] == 0).sum() <= 3


@pytest.mark.parametrize("n_kept", [9, 20])
def test_cells_that_are_left_out_of_the_mmd_add_nothing(n_kept):
    torch.manual_seed(0)
    x, y = torch.randn(20, 3, requires_grad=True), torch.randn(15, 3) + 1
    kept = torch.arange(20) < n_kept
    codes = torch.zeros(35, 2)
    codes[n_kept:20, 0] = -1
    value = squared_mmd(x, y, codes)
    plain = plain_squared_mmd(x, y, codes)
    assert value.item() == pytest.approx(plain.item(), abs=1e-5)
    np.testing.assert_allclose(*(torch.autograd.grad(v, x)[0] for v in (value, plain)), atol=1e-5)
    if n_kept == 9:
        moved = torch.where(kept[:, None], x, x + 1e-3)
        assert squared_mmd(moved, y, codes).item() == pytest.approx(value.item(), abs=2e-4)
        assert abs(value - squared_mmd(x, y)) > 1e-3


def test_a_batch_with_no_control_to_align_gives_no_mmd():
    codes = torch.zeros(35, 2)
    codes[:20, 0] = -1
    assert squared_mmd(torch.randn(20, 3), torch.randn(15, 3) + 1, codes).item() == 0


def test_own_genes_make_no_programme_and_split_none():
    effects = np.zeros((4, 60))
    effects[:2, 10:30] = np.tile([0.7, -0.7], 10)
    effects[[0, 1, 2], [0, 1, 2]] = -2
    adata = poisson_screen(
        np.repeat(["gene0", "gene1", "gene2", "control"], 300), np.repeat(effects, 300, axis=0), 60
    )
    frame = Frame.fit(adata, DESIGN())
    assert set(frame.programmes.genes) == set(adata.var_names[10:30])
    np.testing.assert_allclose(frame.programmes.activities, [[1], [1], [0]], atol=0.08)
    assert Frame.fit(adata[600:].copy(), DESIGN()).n_axes == 0


def with_fewer_controls(adata, targets, n_controls, seed):
    labels = adata.obs["perturbation"]
    is_kept = labels.isin(targets).to_numpy(copy=True)
    is_kept[np.random.default_rng(seed).permutation(np.flatnonzero(labels == "control"))[:n_controls]] = True
    return adata[is_kept].copy()


@pytest.mark.parametrize(
    ("n_controls", "seed", "tolerance"),
    [(150, 0, 0.25), (150, 4, 0.25), (400, 0, 0.2), (400, 3, 0.2), (None, 0, 0.1)],
)
def test_a_real_target_whose_gene_is_in_its_programme_makes_no_second_one(
    shared, n_controls, seed, tolerance
):
    """IFNGR2 lowers JAK2 with the rest of the interferon response. In JAK2's cells that gene is masked."""
    adata = with_fewer_controls(
        shared("papalexi2021_sceptre.h5ad"), ["JAK2", "IFNGR2", "SMAD4"], n_controls, seed
    )
    activities = Frame.fit(adata, DESIGN()).programmes.activities.loc[["IFNGR2", "JAK2", "SMAD4"]]
    by_smad4 = activities.sort_values("SMAD4", axis=1)
    np.testing.assert_allclose(by_smad4, [[0.9, 0], [1, 0], [0, 1]], atol=tolerance)


@pytest.mark.parametrize("seed", range(6))
def test_with_fewer_controls_a_real_target_of_another_pathway_is_no_reverse_of_the_interferons(shared, seed):
    adata = with_fewer_controls(shared("papalexi2021_sceptre.h5ad"), ["JAK2", "IFNGR2", "SMAD4"], 150, seed)
    activities = Frame.fit(adata, DESIGN()).programmes.activities
    assert activities.loc["SMAD4", activities.loc["JAK2"].idxmax()] > -0.3


def test_on_a_small_panel_a_real_target_keeps_the_few_genes_that_it_raises(shared):
    """The gene test gives AHSP a log2 fold change of 3.3 in KLF1's cells."""
    targets = ["CDKN1A", "HOXC13", "KLF1", "LHX1", "PTPN13", "SAMD1", "SGK1", "SLC6A9", "SPI1", "ZBTB25"]
    adata = with_fewer_controls(shared("norman2019_23genes.h5ad"), targets, 1000, seed=18)
    found = Frame.fit(adata, DESIGN(size_factor_key="total_counts")).programmes
    assert found.activities.loc["KLF1"] @ found.weights.loc["AHSP"] > 2


@pytest.mark.parametrize("seed", range(6))
def test_one_strong_gene_neither_joins_two_programmes_nor_enters_a_third(seed):
    """A and B raise gene0 twelvefold among twenty others, X raises it alone, and C has genes of its own."""
    effects = np.zeros((5, 60))
    effects[:3, 0] = 2.5
    effects[:2, 1:21] = np.tile([0.15, -0.15], 10)
    effects[3, 30:40] = 0.5
    sizes = [200, 200, 200, 200, 600]
    labels = np.repeat([*"ABXC", "control"], sizes)
    found = Frame.fit(
        poisson_screen(labels, np.repeat(effects, sizes, axis=0), 60, seed), DESIGN()
    ).programmes
    assert found.weights.shape[1] == 3
    of_c = found.activities.loc["C"].idxmax()
    assert abs(found.weights.loc["gene0", of_c]) < 0.2
    assert found.activities.loc["C"].drop(of_c).abs().max() < 0.15
    assert found.activities[of_c].drop("C").abs().max() < 0.15


@pytest.mark.parametrize("seed", range(3))
def test_a_gene_that_most_targets_raise_is_not_put_down_to_a_few_controls(seed):
    weights = 0.7 * (np.arange(100) // 10 == np.arange(1, 5)[:, None])
    weights[:, 0] = [3.5, 3, 2.5, 0]
    sizes = [300, 300, 300, 300, 40]
    effects = np.repeat(np.r_[weights, np.zeros((1, 100))], sizes, axis=0)
    adata = poisson_screen(np.repeat([*"ABCD", "control"], sizes), effects - 1, 100, seed)
    found = Frame.fit(adata, DESIGN()).programmes
    own = found.activities.idxmax(axis=1)
    np.testing.assert_allclose(found.activities[own], np.eye(4), atol=0.15)
    np.testing.assert_allclose(found.weights.loc["gene0", own] * np.log(2), weights[:, 0], atol=0.3)


def test_a_strong_treatment_is_found_with_far_more_genes_than_cells():
    treated = np.arange(200) % 2 == 0
    effects = np.outer(treated, np.r_[np.tile([1.5, -1.5], 100), np.zeros(1800)])
    assert (
        Frame.fit(poisson_screen(np.where(treated, "drug", "control"), effects, 2000), DESIGN()).n_axes == 1
    )


def test_one_targets_change_of_mix_gives_no_other_target_a_programme():
    labels = np.repeat(["control", "A", "B", "C"], [1000, 500, 300, 300])
    moved = np.random.default_rng(0).random(len(labels)) < np.where(labels == "A", 0.8, 0.3)
    effects = np.outer(moved, 1.5 * (np.arange(100) < 15)) - np.outer(labels == "C", np.arange(100) >= 90)
    results = analyse(poisson_screen(labels, effects, 100), DESIGN(), train=False, progress=False)
    np.testing.assert_allclose(results.programmes.activities["activity"], [0, 0, 1], atol=0.1)
    assert results.hits.loc["A", ["status", "change"]].tolist() == ["hit", "mix"]


@pytest.mark.parametrize("seed", range(3))
def test_a_pair_does_not_mix_the_programmes_of_its_singles(seed):
    activities = np.repeat([[0, 0], [1, 0], [0, 1], [1, 1]], 200, axis=0)
    weights = np.array([-1.0 * (np.arange(100) < 10), 0.8 * (np.arange(100) >= 90)])
    adata = poisson_screen(np.repeat(["control", "A", "C", "A+C"], 200), activities @ weights, 100, seed)
    found = Frame.fit(adata, DESIGN()).programmes
    assert (found.probabilities >= 0.9).sum().between(10, 12).all()
    assert found.activities.loc[["A", "C"]].abs().min(axis=1).max() < 0.06


def test_size_factors_of_small_labels_put_no_gene_in_a_programme():
    carried = np.random.default_rng(0).random((2000, 8)) < 0.25
    labels = ["+".join(np.array([*"ABCDEFGH"])[row]) or "control" for row in carried]
    effects = np.outer(carried[:, 0], -1.0 * (np.arange(100) < 10)) + np.outer(
        carried[:, 1], np.arange(100) >= 90
    )
    assert 20 <= len(Frame.fit(poisson_screen(labels, effects, 100), DESIGN()).programmes.genes) <= 23


def test_without_labels_donors_that_differ_are_no_programme():
    donor = np.repeat(np.arange(6), 250)
    effects = np.random.default_rng(0).normal(0, 0.25, (6, 80))[donor]
    adata = poisson_screen(np.where(donor < 3, "control", "drug"), effects, 80, donor=donor.astype(str))
    assert Frame.fit(adata, DESIGN(), use_labels=False).n_axes > 0
    assert Frame.fit(adata, DESIGN(replicate_key="donor"), use_labels=False).n_axes == 0


def test_a_default_model_fits_a_small_panel_and_keeps_its_size_open():
    adata = poisson_screen(np.repeat(["control", "A"], 100), n_genes=14)
    set_up(adata)
    assert MOCOcVAE(adata).settings["n_salient_latent"] is None


def test_a_missing_cell_type_is_seen_although_a_strong_response_moves_the_others(shared):
    """Interferon takes many lymphocytes nearer to the controls' monocytes than to their own type."""
    shared("kang2018_ifnb.h5ad")
    adata = screens.kang()
    is_hidden = (adata.obs["cell_type"] == "CD14 Mono") & (adata.obs["perturbation"] != "control")
    roles = {"perturbation_key": "perturbation", "control": "control"}
    assert Frame.fit(adata[~is_hidden].copy(), **roles).within_kinds
    assert not Frame.fit(adata, **roles).within_kinds
