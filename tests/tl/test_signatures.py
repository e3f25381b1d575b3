"""Gene sets as a whole."""

import numpy as np
import pandas as pd
import pytest
from support import DESIGN, poisson_screen

from scident import analyse, io, tl
from scident.io._gene_sets import read_signatures

SIZED = DESIGN(size_factor_key="size")


def names(positions):
    return [f"gene{j}" for j in positions]


def test_thirty_weak_genes_show_together_and_signs_count():
    labels = np.repeat(["T", "control"], [150, 600])
    signs = np.r_[np.ones(30), np.resize([1, -1], 30), np.zeros(940)]
    adata = poisson_screen(labels, 0.1 * np.outer(labels == "T", signs) - 2, 1000)
    signed = dict(zip(names(range(30, 60)), signs[30:60], strict=True))
    sets = {
        "up": names(range(30)),
        "reversed": dict.fromkeys(names(range(30)), -3),
        "signed": signed,
        "unsigned": [*signed],
        "idle": names(range(100, 130)),
    }
    table = tl.signatures(adata, DESIGN(), sets).set_index("signature")
    assert tl.hits(adata, DESIGN()).loc["T", "status"] == "no effect found"
    assert set(table.index[table["pvalue"] < 0.002]) == {"up", "reversed", "signed"}
    expected = np.array([1, -1, 1, 0, 0]) * 0.1 / np.log(2)
    assert (
        np.abs(table.loc[[*sets], "log2_fold_change"] - expected) < 3 * table["standard_error"].max()
    ).all()
    assert table["standard_error"].max() < 0.04


@pytest.mark.parametrize("unit", ["cell", "guide", "replicate"])
def test_genes_that_move_together_are_not_separate_evidence(unit):
    rng = np.random.default_rng(0)
    sample = np.repeat(np.arange(30), 60)
    labels = np.where(sample < 6, "control", np.char.add("T", (sample // 3).astype(str)))
    n_units, spread = (len(sample), 0.6) if unit == "cell" else (30, 0.1)
    together = rng.normal(0, spread, (n_units, 30))[np.arange(n_units) if unit == "cell" else sample]
    adata = poisson_screen(labels, np.repeat(together, 10, axis=1), 300, sample=sample)
    keys = {} if unit == "cell" else {f"{unit}_key": "sample"}
    sets = {k: names(range(10 * k, 10 * k + 10)) for k in range(30)}
    table = tl.signatures(adata, DESIGN(size_factor_key="size", **keys), sets)
    assert set(table["unit"]) == {unit}
    assert 0.01 < (table["pvalue"] < 0.05).mean() < 0.1
    assert 0.8 < table["score"].std() < 1.2


def test_three_donors_whose_genes_move_together_give_no_more_false_sets_than_chance():
    donor, treated = np.repeat(np.indices((3, 2)).reshape(2, -1), 60, axis=1)
    sets = {k: names(range(20 * k, 20 * k + 20)) for k in range(30)}
    pvalues = []
    for seed in range(15):
        together = np.random.default_rng(seed).normal(0, 0.15, (6, 30)).repeat(20, axis=1)
        adata = poisson_screen(
            np.where(treated, "T", "control"), together[2 * donor + treated] - 1, 600, seed, donor=donor
        )
        pvalues += [*tl.signatures(adata, DESIGN(replicate_key="donor"), sets)["pvalue"]]
    assert np.mean(np.array(pvalues) < 0.05) < 0.07


def test_at_high_moi_a_weak_signature_of_some_targets_is_not_lent_to_the_others():
    carried = np.random.default_rng(0).random((4000, 12)) < 0.2
    labels = ["+".join(f"T{k:02}" for k in np.flatnonzero(row)) or "control" for row in carried]
    change = np.outer(carried[:, :4].sum(axis=1), 0.06 * (np.arange(400) < 100))
    adata = poisson_screen(labels, change - 3, 400)
    sets = {"weak": names(range(100)), "idle": names(range(100, 200))}
    table = tl.signatures(adata, DESIGN(size_factor_key="size", moi="high"), sets)
    weak = table.query("signature == 'weak'").sort_values("perturbation")["log2_fold_change"] * np.log(2)
    assert [weak[:4].mean(), weak[4:].mean()] == pytest.approx([0.06, 0], abs=0.008)
    alone = tl.signatures(adata, DESIGN(size_factor_key="size", moi="high"), {"weak": sets["weak"]})
    assert [*alone["pvalue"]] == pytest.approx([*table.query("signature == 'weak'")["pvalue"]], rel=1e-3)


def test_a_weak_change_in_many_counts_moves_no_other_set():
    labels = np.repeat([*"ABCDEFGHIJ", "control"], [400] * 10 + [4000])
    adata = poisson_screen(labels, 0.06 * np.outer(labels != "control", np.arange(200) < 40), 200)
    table = tl.signatures(adata, DESIGN(), {k: names(range(40 * k, 40 * k + 40)) for k in range(5)})
    is_moved = table["signature"] == "0"
    assert (table["qvalue"][is_moved] < 0.05).sum() >= 8
    assert (table["pvalue"][~is_moved] < 0.05).mean() < 0.08


def test_a_run_names_pathways_by_sets_of_gene_identifiers():
    labels = np.repeat(["T", "control"], 200)
    adata = poisson_screen(labels, np.outer(labels == "T", np.arange(200) < 20), 200)
    adata.var["gene_ids"] = [f"ENSG{j:011}" for j in range(200)]
    sets = {"moved": adata.var["gene_ids"][:20], "idle": adata.var["gene_ids"][50:70]}
    found = analyse(adata, DESIGN(), gene_sets=sets, train=False, progress=False).target_pathways
    assert found.query("qvalue < 0.05")[["gene_set", "n_overlap"]].to_numpy().tolist() == [["moved", 20]]


def test_the_fold_change_is_the_mean_of_the_genes_and_not_that_of_their_sum():
    labels = np.repeat(["T", "control"], 500)
    change = np.r_[5, np.zeros(9), np.resize([2, -2], 10), np.full(10, 3), np.full(10, -3)]
    adata = poisson_screen(labels, np.log(2) * np.outer(labels == "T", change) - 1)
    sets = {
        "one gene": names(range(10)),
        "both ways": names(range(10, 20)),
        "strong": [*names(range(20, 24)), *(f"{gene}-" for gene in names(range(30, 40)))],
    }
    table = tl.signatures(adata, SIZED, sets).set_index("signature")
    assert table.loc[[*sets], "log2_fold_change"].tolist() == pytest.approx([0.5, 0, 3], abs=0.08)


def test_signatures_in_contrasts_groups_and_against_a_least_change():
    label, kind = np.repeat(np.indices((3, 2)).reshape(2, -1), 300, axis=1)
    size = np.array([[0, 0], [0.2, 0.2], [0.2, 0.6]])[label, kind]
    adata = poisson_screen(
        np.array(["control", "A", "B"])[label], -np.outer(size, np.arange(40) < 10), kind=kind
    )
    cells = adata, tl.prepare(adata, SIZED), {"falls": [f"-{gene}" for gene in names(range(10))]}

    def found(**asked):
        table = tl.signatures(*cells, **asked).query("qvalue < 0.01")
        return dict(zip(table["perturbation"], (table["log2_fold_change"] * np.log(2)).round(1), strict=True))

    assert found(groupby="kind", reference_group=0) == {"B": 0.4}
    assert found(reference="A") == {"B": 0.2}
    assert found(min_effect=0.35) == {"B": 0.4}
    assert found(alternative="less") == {}


SIGNED = {"first": {"MX1": 1, "TCF7": -1, "HLA-A": 1}}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.gmt", "first\tna\tMX1\tTCF7-\tHLA-A+\n"),
        ("a.gmt", "first\tna\tMX1,1.0\tTCF7,-1\tHLA-A,1\n"),
        ("a.csv", "Signature,Gene,Direction\nfirst,MX1,Up\n,TCF7,DOWN\n,HLA-A,up\n"),
        ("a.csv", "source;target;weight\nfirst;MX1;1,0\nfirst;TCF7;\N{MINUS SIGN}1\nfirst;HLA-A;1\n"),
        ("first.tsv", "gene\tsign\nMX1\t+\nTCF7\t-\nHLA-A\t+\n"),
        ("a.csv", "p_val,avg_log2FC,cluster,gene\n0,1,first,MX1\n0,-1,first,TCF7\n0,1,first,HLA-A\n"),
        ("first.grp", "# from a paper\nMX1\t1\nTCF7\t-1\nHLA-A\t1\n"),
        ("first.txt", "Gene\r\nMX1 \r\n-TCF7\r\n\r\nHLA-A\r\n"),
    ],
)
def test_signs_are_read_as_people_write_them(tmp_path, name, text):
    (tmp_path / name).write_text(text, encoding="utf-8")
    assert read_signatures(tmp_path / name) == SIGNED
    assert io.read_gene_sets(tmp_path / name) == {"first": [*SIGNED["first"]]}


def test_tables_and_series_are_read():
    weights = pd.Series(SIGNED["first"])
    table = weights.rename_axis("target").reset_index(name="mor").assign(source="first")
    assert read_signatures(table) == read_signatures({"first": weights}) == SIGNED


def test_sets_that_cannot_be_tested_are_named(tmp_path):
    adata = poisson_screen(np.repeat(["T", "control"], 50))
    with pytest.warns(UserWarning, match="not tested: 'absent'"):
        table = tl.signatures(adata, SIZED, {"pair": ["GENE1", "gene2"], "absent": ["gene1", *"abcd"]})
    assert table[["signature", "n_genes"]].to_numpy().tolist() == [["pair", 2]]
    (tmp_path / "columns.csv").write_text(
        "one,two,three\n" + "".join(f"gene{j},gene1{j},gene2{j}\n" for j in range(5))
    )
    for sets, message in [
        ({"absent": ["x"]}, "too few"),
        ({"twice": ["gene1", "gene1-"]}, "two weights"),
        (pd.DataFrame({"gene": names(range(4)), "lineage": [*"aabb"]}), "Rename it 'signature'"),
        (pd.DataFrame({"gene": names(range(2)), "beta": [1, -1]}), "Rename it 'weight'"),
        (pd.DataFrame({"gene": names(range(2)), "set": ["IFN", "ifn"]}), "spell them alike"),
        ({"odd": {"gene1": "high"}}, "'high'"),
        (tmp_path / "columns.csv", "a column for each set"),
    ]:
        with pytest.raises(ValueError, match=message):
            tl.signatures(adata, SIZED, sets)
