from dataclasses import replace

import anndata
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from scipy import stats
from support import poisson_screen, untrained

from scident import tl

SIZE = {"size_factor_key": "size"}


def test_pvalues_match_a_permutation_test_of_skewed_counts():
    labels = np.repeat(["control", "A"], [300, 25])
    adata = poisson_screen(labels, -3 + np.outer(labels == "A", np.linspace(0, 1.2, 20)), 20)
    adata.obs["size"] = np.random.default_rng(0).uniform(0.7, 1.4, 325)
    found = tl.genes(adata, untrained(adata, **SIZE)).set_index("gene").loc[adata.var_names]
    size = adata.obs[["size"]].to_numpy()
    residuals = adata.X - size * adata.X.sum(axis=0) / size.sum()
    exact = stats.permutation_test(
        (residuals[300:], residuals[:300]),
        lambda a, b, axis: a.mean(axis) - b.mean(axis),
        n_resamples=5000,
        batch=500,
        rng=0,
    )
    rising = (exact.statistic > 0) & (exact.pvalue > 0.003)
    assert rising.sum() > 8
    np.testing.assert_allclose(np.log(found["pvalue"][rising]), np.log(exact.pvalue[rising]), atol=0.5)
    np.testing.assert_array_equal(
        np.sign(found["score"])[exact.pvalue < 0.5], np.sign(exact.statistic)[exact.pvalue < 0.5]
    )


def test_fold_changes_are_free_of_lanes_and_depth():
    labels = np.repeat(["control", "A"], 1000)
    lane = np.r_[[0] * 800, [1] * 200, [0] * 200, [1] * 800]
    size, truth = np.where(labels == "A", 0.4, 1.0), np.r_[1, -1, np.zeros(38)]
    effects = np.log(2) * np.outer(labels == "A", truth) + (lane + np.log(size))[:, None]
    adata = poisson_screen(labels, effects, lane=lane, size=size)
    table = tl.genes(adata, untrained(adata, batch_key="lane", **SIZE))
    np.testing.assert_allclose(
        table.set_index("gene").loc[adata.var_names, "log2_fold_change"], truth, atol=0.15
    )
    assert set(table.query("qvalue < 0.01")["gene"]) == {"gene0", "gene1"}
    assert set(table["unit"]) == {"cell"}


@pytest.mark.parametrize("kind", ["guides", "animals", "donors"])
def test_units_that_differ_for_no_reason_give_no_genes(kind):
    rng, labels = np.random.default_rng(0), np.repeat(["control", "A"], 1200)
    sample = np.arange(2400) // 200
    effects = rng.normal(0, rng.uniform(0.02, 0.12, 400), (12, 400))[sample]
    effects[:, :20] += (labels == "A")[:, None]
    unit = sample % 6 if kind == "donors" else sample
    if kind == "donors":
        effects += rng.normal(0, 0.25, (6, 400))[unit]
    adata = poisson_screen(labels, effects, 400, unit=unit)
    by_cell = tl.genes(adata, untrained(adata, **SIZE))
    if kind == "guides":
        table = tl.genes(adata, untrained(adata, guide_key="unit", **SIZE))
    else:
        table = tl.genes(adata, untrained(adata, replicate_key="unit", **SIZE))
    real = adata.var_names[:20]
    assert (by_cell["pvalue"][~by_cell["gene"].isin(real)] < 0.05).mean() > 0.15
    assert 0.01 < (table["pvalue"][~table["gene"].isin(real)] < 0.05).mean() < 0.08
    assert (table["qvalue"][table["gene"].isin(real)] < 0.05).all()
    assert set(table["unit"]) == {"guide" if kind == "guides" else "replicate"}


def test_any_gene_can_be_asked_for_and_a_silent_one_is_finite(screen):
    screen.X = screen.X.toarray()
    screen.X[:, 59] = 0
    screen.var["scident_selected"] = np.arange(60) < 30
    model = untrained(screen)
    assert tl.genes(screen, model)["gene"].nunique() == 59
    table = tl.genes(screen, model, gene_list=["gene59", " gene3", "gene3"])
    assert len(table) == 16
    assert table.query("gene == 'gene59'")[["log2_fold_change", "pvalue"]].to_numpy().tolist() == [[0, 1]] * 8
    with pytest.raises(ValueError, match="gene599"):
        tl.genes(screen, model, gene_list="gene599")
    screen.obs["donor"] = ["a", None] * 200
    with pytest.raises(ValueError, match="no value for cell 'cell1'"):
        tl.genes(screen, replace(model.design, replicate_key="donor"))


def test_scanpy_reads_the_slot_after_saving_a_thousand_targets(tmp_path):
    labels = np.r_[["control"] * 500, np.repeat([f"a/é target {k}" for k in range(1000)], 10)]
    adata = poisson_screen(labels, np.outer(labels == "a/é target 7", np.arange(10) == 3), 10)
    table = tl.genes(adata, untrained(adata, **SIZE))
    adata.write_h5ad(tmp_path / "screen.h5ad")
    again = anndata.read_h5ad(tmp_path / "screen.h5ad")
    top = sc.get.rank_genes_groups_df(again, "a/é target 7", key="scident_genes").iloc[0]
    ours = table.query("perturbation == 'a/é target 7'").iloc[0]
    assert (top["names"], top["pvals_adj"]) == ("gene3", ours["qvalue"])


def test_bayesian_expression_finds_the_true_genes_against_the_controls(fitted):
    adata, model = fitted
    table = model.differential_expression(group1="P1T1", seed=0, n_samples_overall=1000)
    truth = pd.Series(adata.varm["true_log2_fold_change"][:, 0], adata.var_names)
    assert set(table["comparison"]) == {"P1T1 vs control"}
    assert table["lfc_mean"].corr(truth) > 0.9
    called = table.index[table["is_de_fdr_0.05"]]
    assert len(called) >= 3
    assert (truth[called] != 0).all()
    pd.testing.assert_frame_equal(
        table, model.differential_expression(group1="P1T1", seed=0, n_samples_overall=1000)
    )
    assert model.differential_expression(gene_list="gene1", n_samples_overall=50)["group1"].nunique() == 8


def test_control_status_is_taken_per_cell_in_a_mixed_group(fitted):
    adata, model = fitted
    target, control = (np.flatnonzero(adata.obs["perturbation"] == name) for name in ("P1T1", "control"))
    gene = adata.var_names[adata.varm["true_log2_fold_change"][:, 0].argmax()]

    def scales(cells):
        table = model.differential_expression(adata[:], idx1=cells, gene_list=gene, mode="vanilla", seed=0)
        return table[["scale1", "scale2"]].to_numpy()[0]

    pure, mixed = scales(target), scales(np.r_[target, control[: len(target)]])
    assert pure[0] > 1.5 * pure[1]
    assert mixed[0] == pytest.approx(pure.mean(), rel=0.1)


def test_both_sides_are_decoded_in_one_lane(screen, model, monkeypatch):
    lanes, decoder = [], model.get_decoder

    def spy(*args, **kwargs):
        decode = decoder(*args, **kwargs)
        return lambda z, s, cells: lanes.append(set(screen.obs["lane"].iloc[cells])) or decode(z, s, cells)

    monkeypatch.setattr(model, "get_decoder", spy, raising=False)
    model.differential_expression(screen, "lane", "a", "b", n_samples_overall=50)
    monkeypatch.undo()
    assert lanes == [{"a"}, {"a"}]
    with pytest.raises(ValueError, match="closest are: 'P1T1'"):
        model.differential_expression(group1="p1t1")
    with pytest.raises(ValueError, match="needs cells outside"):
        model.differential_expression(group1="control")
