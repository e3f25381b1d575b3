"""Contrasts, least changes and gene sets, against independent references."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, special, stats
from support import DESIGN, poisson_screen

from scident import tl
from scident._stats._contrast import signed_deviance
from scident._stats._fdr import among_families, deviate, qvalues
from scident._stats._hypothesis import Hypothesis


@given(st.integers(0, 1000), st.sampled_from([[1, -1], [1, -1, -1, 1], [0.5, 0.5, -1], [2, -1.5, 0, -0.5]]))
def test_the_deviance_is_that_of_a_constrained_fit(seed, weights):
    rng = np.random.default_rng(seed)
    weight = np.array(weights, float)
    counts = rng.poisson(np.exp(rng.uniform(-1, 6, len(weight)))).astype(float)
    step, spread = np.exp(rng.uniform(-6, 0, (2, len(weight))))
    basis = np.linalg.svd(weight[None])[2][1:]

    def loss(mean):
        return -stats.nbinom.logpmf(counts, 1 / spread, 1 / (1 + spread * mean)).sum()

    fit = optimize.minimize(lambda x: loss(np.exp(x @ basis) / step), basis @ np.log((counts + 0.5) * step))
    found = signed_deviance(*(x[:, None] for x in (weight, counts * step, step, spread)))[0]
    assert abs(found) == pytest.approx(
        np.sqrt(2 * max(fit.fun - loss(counts + 1e-12), 0)), abs=0.02, rel=0.005
    )
    if counts.all():
        assert found * (weight @ np.log(counts * step)) >= 0


@given(st.floats(-12, 12), st.floats(0, 2), st.sampled_from([4, 15, 1e6]))
def test_a_least_change_is_tested_as_treat_does(t, least, df):
    error = 0.2
    change = np.array([t * error])
    score = np.sign(t) * deviate(2 * stats.t.sf([abs(t)], df))
    limit = least * np.log(2) / error
    expected = stats.t.sf(abs(t) - limit, df) + stats.t.sf(abs(t) + limit, df)
    found = Hypothesis(least).pvalues(change, np.array([error**2]), score)
    assert deviate(found)[0] == pytest.approx(deviate(expected), abs=0.2)
    assert found >= 2 * special.ndtr(-abs(score)) * (1 - 1e-9)
    sides = [
        Hypothesis(0, side).pvalues(change, np.array([error**2]), score)[0] for side in ("greater", "less")
    ]
    assert sides == pytest.approx([stats.t.sf(t, df), stats.t.cdf(t, df)], rel=1e-5)


@given(st.integers(0, 1000), st.sampled_from([0.01, 0.05, 0.2]))
def test_families_are_selected_as_benjamini_and_bogomolov_do(seed, fdr):
    rng = np.random.default_rng(seed)
    within = qvalues(rng.random(30) ** 6)
    families = qvalues(rng.random(8) ** 4)
    expected = (families[0] <= fdr) & (within <= fdr * (families <= fdr).mean())
    assert (among_families(within, families[0], np.sort(families)) <= fdr).tolist() == expected.tolist()


@pytest.mark.parametrize("layout", ["within donors", "donors in arms", "donors in groups", "wells"])
def test_an_interaction_has_the_estimate_and_the_error_of_a_t_test(layout):
    rng = np.random.default_rng(0)
    unit, treated, stimulated = np.indices((12, 2, 2)).reshape(3, -1)
    donor = unit + 12 * (
        treated * (layout in ("donors in arms", "wells"))
        + 2 * stimulated * (layout in ("donors in groups", "wells"))
    )
    n_genes = 60
    # Donors differ, and so do their responses. Neither may count where the contrast cancels it.
    logs = rng.normal(0, 0.15, (48, n_genes)) + rng.normal(0, 0.3, (48, n_genes))[donor]
    logs += rng.normal(0, 0.3, (96, n_genes))[2 * donor + treated] * (layout != "donors in groups")
    sample = np.repeat(np.arange(48), 60)
    labels = np.where(treated, "T", "control")[sample]
    adata = poisson_screen(
        labels, 1.5 + logs[sample], n_genes, donor=donor[sample], stimulus=stimulated[sample]
    )
    design = DESIGN(replicate_key="donor", size_factor_key="size")
    table = (
        tl.genes(adata, design, groupby="stimulus", reference_group=0).set_index("gene").loc[adata.var_names]
    )

    seen = (
        np.log2(adata.X.reshape(48, 60, n_genes).mean(axis=1))
        * (2 * treated - 1)[:, None]
        * (2 * stimulated - 1)[:, None]
    )
    sums = np.array([seen[donor == k].sum(axis=0) for k in np.unique(donor)]).reshape(-1, 12, n_genes)
    error = np.sqrt(sums.var(axis=1, ddof=1).sum(axis=0) / 12)
    assert np.median(np.abs(table["log2_fold_change"] - sums.mean(axis=1).sum(axis=0)) / error) < 0.3
    assert np.median(table["standard_error"] / error) == pytest.approx(1, abs=0.15)


def test_a_set_of_one_gene_is_that_gene():
    labels = np.repeat(["T", "control"], 300)
    adata = poisson_screen(labels, np.outer(labels == "T", np.linspace(-0.3, 0.3, 40)))
    design = DESIGN(size_factor_key="size")
    genes = tl.genes(adata, design).set_index("gene")
    sets = tl.signatures(adata, design, {gene: [f"{gene}-"] for gene in genes.index}).set_index("signature")
    for column, sign in ("log2_fold_change", -1), ("standard_error", 1), ("score", -1):
        np.testing.assert_allclose(sign * sets.loc[genes.index, column], genes[column], atol=0.01, rtol=0.03)
