"""Each donor's effect, and each sample's counts."""

import numpy as np
import pytest
from support import DESIGN, poisson_screen

from scident import pl, tl

GENES = np.arange(40)
DONORS = DESIGN(replicate_key="donor", size_factor_key="size")


def study(paired):
    """Genes 0 to 4 rise in five donors, and fall in the sixth. Paired donors differ in gene 0 at rest."""
    donor, treated = np.repeat(np.indices((6, 2)).reshape(2, -1), 200, axis=1)
    effect = (
        np.outer(treated * np.where(donor == 5, -0.4, 2), GENES < 5)
        + np.outer(donor * paired, GENES == 0) / 2
    )
    donor = donor + 6 * (1 - treated) * (not paired)
    obs = {"donor": np.char.add("d", donor.astype(str)), "age": 20 + donor, "kind": np.arange(len(donor)) % 2}
    return poisson_screen(np.where(treated, "T", "control"), np.log(2) * effect, **obs)


@pytest.mark.parametrize("paired", [True, False])
def test_each_donor_has_its_effect_and_the_odd_one_disagrees(paired):
    adata = study(paired)
    found = tl.replicates(adata, DONORS, fdr=0.3)
    rows = found.genes[found.genes["gene"] == "gene0"]
    assert rows["replicate"].tolist() == [f"d{k}" for k in range(6)]
    assert rows["log2_fold_change"].tolist() == pytest.approx([2] * 5 + [-0.4], abs=0.15)
    assert rows["mean_control"].tolist() == pytest.approx(5 * 2 ** (np.arange(6) * paired / 2), rel=0.1)
    assert rows["mean"].tolist() == pytest.approx(
        rows["mean_control"] * 2 ** rows["log2_fold_change"], rel=0.01
    )
    assert rows["spread"].iloc[0] == pytest.approx(np.std([2] * 5 + [-0.4], ddof=1), abs=0.1)
    for table in rows, found.hits:
        assert table[["n_agree", "n_replicates"]].drop_duplicates().to_numpy().tolist() == [[5, 6]]
    assert (found.hits["agreement"] > 0).tolist() == [True] * 5 + [False]

    ax = pl.replicates(found, gene="gene0")
    assert ax.get_title() == "gene0 with T: 5 of 6 agree"
    assert np.concatenate([line.get_xdata() for line in ax.lines[:3]]).tolist() == [
        *rows["log2_fold_change"],
        rows["overall_log2_fold_change"].iloc[0],
    ]

    by_donor = tl.genes(adata, DONORS, groupby="donor").query("gene == 'gene0'")
    assert by_donor["log2_fold_change"].tolist() == rows["log2_fold_change"].tolist()
    hits = tl.hits(adata, DONORS, groupby="donor")
    assert hits["effect"].tolist() == found.hits["effect"].tolist()
    if paired:
        assert set(hits["status"]) == {"hit"}
        assert by_donor["qvalue_differs"].max() < 1e-6


def test_listed_genes_sets_and_groups_in_each_donor():
    adata = study(True)
    assert set(tl.replicates(adata, DONORS, gene_list="gene30").genes["gene"]) == {"gene30"}
    sets = tl.replicates(adata, DONORS, gene_sets={"first": ["gene0", "gene1", "gene2"]}, fdr=0.3)
    assert sets.genes["log2_fold_change"].tolist() == pytest.approx([2] * 5 + [-0.4], abs=0.1)
    by_kind = tl.replicates(adata, DONORS, groupby="kind", fdr=0.3).hits
    assert by_kind.groupby("group")["n_cells"].sum().to_dict() == {"0": 600, "1": 600}
    assert tl.responders(adata, DONORS, groupby="donor").targets["efficiency"][:5].min() > 0.9
    with pytest.raises(ValueError, match="replicate_key"):
        tl.replicates(adata, DESIGN())


def test_each_further_group_is_one_more_chance_of_a_false_hit():
    adata = study(True)
    adata.X[adata.obs["kind"] == 1] = poisson_screen(adata.obs["perturbation"]).X[1::2]
    alone = tl.replicates(adata[adata.obs["kind"] == 0].copy(), DONORS, fdr=0.3).hits
    found = tl.replicates(adata, DONORS, groupby="kind", fdr=0.3).hits
    assert found["qvalue"].tolist() == pytest.approx(2 * alone["qvalue"])


@pytest.mark.parametrize(("n_changed", "in_all_genes"), [(60, False), (4, False), (60, True)])
def test_intervals_allow_for_donors_that_respond_more_or_less(n_changed, in_all_genes):
    donor, treated = np.repeat(np.indices((3, 2)).reshape(2, -1), 50, axis=1)
    truth = np.r_[np.resize([1, -1], n_changed), np.zeros(300 - n_changed)]
    covered = []
    for seed in range(40):
        strength = np.random.default_rng(seed).normal(1, 0.25, (3, 1 if in_all_genes else 300))
        log_fold = treated[:, None] * (np.log(2) * truth * strength)[donor]
        adata = poisson_screen(np.where(treated, "T", "control"), log_fold, 300, seed, donor=donor)
        table = tl.genes(adata, DONORS).set_index("gene").loc[adata.var_names[:n_changed]]
        error = np.abs(table["log2_fold_change"] - truth[:n_changed])
        covered.append(error < 1.96 * table["standard_error"])
    assert 0.91 < np.mean(covered) < 0.99


def test_one_knock_down_on_which_two_replicates_agree_keeps_its_interval():
    donor, treated = np.repeat(np.indices((2, 2)).reshape(2, -1), 100, axis=1)
    log_fold = -0.7 * np.outer(treated, np.arange(400) == 0)
    adata = poisson_screen(np.where(treated, "T", "control"), log_fold, 400, donor=donor)
    row = tl.genes(adata, DONORS).set_index("gene").loc["gene0"]
    assert row["standard_error"] < 0.15
    assert row["log2_fold_change_shrunk"] == pytest.approx(-1, abs=0.2)


def test_no_hit_gives_empty_tables():
    adata = study(True)
    adata.X = poisson_screen(adata.obs["perturbation"]).X
    found = tl.replicates(adata, DONORS, fdr=0.001)
    assert len(found.hits) == len(found.genes) == 0


def test_cxcl10_rises_in_all_eight_donors(shared):
    adata = shared("kang2018_ifnb.h5ad")
    adata = adata[:, (adata.var_names == "CXCL10") | (np.arange(adata.n_vars) % 20 == 0)].copy()
    rows = tl.replicates(adata, DESIGN(replicate_key="donor")).genes.query("gene == 'CXCL10'")
    assert rows["n_agree"].tolist() == [8] * 8
    assert rows["log2_fold_change"].min() > 4


def test_a_pseudobulk_is_the_sum_of_each_sample():
    adata = study(True)
    adata.obs["lane"] = np.arange(adata.n_obs) // 2 % 2
    adata.obs["kind"] = adata.obs["kind"].where(adata.obs_names != "cell0")
    samples = tl.pseudobulk(adata, DESIGN(replicate_key="donor", batch_key="lane"), groupby="kind")
    keys = ["perturbation", "donor", "kind"]
    expected = adata.to_df().groupby([adata.obs[key] for key in keys]).sum()
    found = (
        samples.to_df()
        .set_index([samples.obs[key].astype(adata.obs[key].dtype) for key in keys])
        .sort_index()
    )
    np.testing.assert_array_equal(found, expected)
    assert samples.X.dtype.kind == "i"
    assert samples.obs["n_cells"].sum() == adata.n_obs - 1
    assert "age" in samples.obs
    assert "lane" not in samples.obs
    assert [len(line.get_xdata()) for line in pl.pseudobulk(samples).lines] == [12, 12]
    with pytest.raises(ValueError, match="share cells"):
        tl.pseudobulk(adata, DESIGN(moi="high"))
