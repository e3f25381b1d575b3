"""The chance of a call."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support import DESIGN, poisson_screen

from scident import pl, tl

SIZED = DESIGN(size_factor_key="size")


def study(n_donors, n_cells, seed=0, change=0.0, spread=0.0, n_genes=400):
    """Paired samples that differ by ``spread``. Every 20th gene changes."""
    sample = np.repeat(np.arange(2 * n_donors), n_cells)
    noise = np.random.default_rng(seed).normal(0, spread, (2 * n_donors, n_genes))[sample]
    effect = np.outer(sample % 2, change * np.log(2) * (np.arange(n_genes) % 20 == 0))
    labels = np.where(sample % 2, "T", "control")
    return poisson_screen(labels, effect + noise - 1, n_genes, seed, donor=sample // 2)


def test_poisson_counts_have_the_power_of_the_textbook():
    table = tl.power(study(1, 3000), SIZED, n_cells=200, n_controls=800, log2_fold_change=-0.3, n_targets=5)
    counts = 5 / np.e * np.array([200 * 2**-0.3, 800])
    deviance = stats.power_divergence(counts, counts.sum() * np.array([0.2, 0.8]), lambda_=0).statistic
    limit = stats.norm.isf(0.05 * 10 / (5 * 400) / 2)
    assert table["power"].mean() == pytest.approx(stats.norm.cdf(np.sqrt(deviance) - limit), abs=0.03)
    least = table["detectable_log2_fold_change"].median()
    again = tl.power(study(1, 3000), SIZED, n_cells=200, n_controls=800, log2_fold_change=least, n_targets=5)
    assert again["power"].median() == pytest.approx(0.8, abs=0.02)


@pytest.mark.parametrize(("n_donors", "change"), [(3, -0.8), (8, -0.4)])
def test_predicted_power_is_realised_with_donors(n_donors, change):
    design = DESIGN(size_factor_key="size", replicate_key="donor")
    sizes = {"n_cells": 100 * n_donors, "n_controls": 100 * n_donors, "n_replicates": n_donors, "n_calls": 16}
    predicted = tl.power(study(4, 50, spread=0.12), design, log2_fold_change=change, **sizes)["power"].mean()
    tables = [tl.genes(study(n_donors, 100, seed, change, 0.12), design) for seed in range(1, 11)]
    rows = pd.concat(tables).query("gene in @CHANGED")
    assert 0.3 < predicted < 0.9
    assert (rows["qvalue"] <= 0.05).mean() == pytest.approx(predicted, abs=0.1)


CHANGED = [f"gene{j}" for j in range(0, 400, 20)]


def test_a_gene_that_changes_alone_must_make_its_target_a_hit():
    labels = np.repeat([*range(80), -1], [60] * 80 + [1500])
    strong = np.outer((labels >= 60), np.resize([1, -1, 0, 0, 0], 300))

    def screen(change):
        names = np.where(labels < 0, "control", labels.astype(str))
        return poisson_screen(
            names, strong + change * (labels[:, None] == np.arange(300)) * (labels < 60)[:, None], 300
        )

    least = tl.power(screen(0), SIZED, alone=True)["detectable_log2_fold_change"].median()
    rows = tl.genes(screen(least * np.log(2)), SIZED).set_index(["perturbation", "gene"])
    assert (rows["qvalue"][[(str(k), f"gene{k}") for k in range(60)]] <= 0.05).mean() == pytest.approx(
        0.8, abs=0.1
    )
    many = tl.power(screen(0), SIZED, n_targets=8000, log2_fold_change=-0.25)["power"]
    assert many.tolist() == pytest.approx(
        tl.power(screen(0), SIZED, log2_fold_change=-0.25)["power"].tolist()
    )


def test_the_curves_name_what_limits_the_experiment():
    design = DESIGN(size_factor_key="size", replicate_key="donor")

    def doubled(adata, **experiment):
        curves = tl.power_curves(adata, design, **experiment)
        assert len(pl.power_curves(curves).lines) == 3
        return curves.query("factor == 2").set_index("more")["n_genes"]

    noisy = doubled(study(4, 300, spread=0.2), log2_fold_change=-0.7)
    assert noisy["replicates"] > 1.5 * noisy[["cells", "reads"]].max()
    shallow = doubled(study(4, 300), log2_fold_change=-0.7, depth=0.02)
    assert shallow["reads"] == pytest.approx(shallow["cells"], rel=0.05)
    assert shallow["reads"] > 1.3 * shallow["replicates"]


def test_untreated_cells_serve_and_sizes_that_they_cannot_show_are_refused():
    adata = study(1, 1000)
    expected = tl.power(adata, SIZED, n_cells=50, log2_fold_change=-0.6)["power"]
    adata.obs["perturbation"] = "control"
    table = tl.power(adata, SIZED, n_cells=50, log2_fold_change=-0.6)
    assert table["power"].mean() == pytest.approx(expected.mean(), abs=0.02)
    assert set(adata.obs["perturbation"]) == {"control"}
    assert pl.power(table).lines[0].get_ydata().tolist() == (100 * table["power"]).tolist()
    listed = tl.power(adata, SIZED, n_cells=50, log2_fold_change=-0.6, gene_list=["gene1", "gene2"])
    assert listed["power"].min() > table["power"].quantile(0.9)
    assert tl.power(adata, SIZED, alternative="greater")["power"].max() < 0.01
    with pytest.raises(ValueError, match="replicate_key"):
        tl.power(adata, SIZED, n_replicates=4)
