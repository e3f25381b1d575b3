"""Each figure shows the values of its table, under the right names."""

import io

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from scident import pl

ENDS = ["value", "low", "high"]
EFFECT = ["effect", "effect_low", "effect_high"]


def wald(table, column="log2_fold_change"):
    return table[column].to_numpy()[:, None] + np.outer(
        table["standard_error"], [0, -1.959963984540054, 1.959963984540054]
    )


def test_hits_show_intervals_and_verdicts_and_say_why_a_named_target_has_none(tables, read):
    hits = tables().hits
    drawn = read.points(pl.hits(hits))
    assert_allclose(drawn[ENDS], hits.loc[drawn.index, EFFECT])
    assert drawn["label"].to_dict() == hits["status"].drop("T7").to_dict()
    assert drawn["label"].unique().tolist() == ["hit", "change of mix", "no effect found"]
    ax = pl.hits(hits, ["T7", " T2"])
    assert (read.rows(ax), read.notes(ax)) == (["T7", "T2"], ["few cells"])


def test_a_change_of_mix_is_not_crowded_out_by_thousands_of_hits(tables, read):
    hits = tables([f"T{k}" for k in range(10_000)], ["g"]).hits
    ax = pl.hits(hits, max_rows=5)
    assert read.rows(ax) == [*hits.query("status == 'hit'")["effect"].nlargest(4).index, "T0"]
    assert "5 of 9,999" in ax.get_title()


def test_tables_read_back_from_csv_with_numbers_as_labels_give_the_same_figure(tables, read):
    made = tables(["1", "2", "3", "4"])
    hits, genes = (pd.read_csv(io.StringIO(table.to_csv())) for table in (made.hits, made.genes))
    assert_allclose(read.points(pl.hits(hits, [2, "1"]))[ENDS], made.hits.loc[["2", "1"], EFFECT])
    pd.testing.assert_frame_equal(read.colours(pl.genes(genes)), read.colours(pl.genes(made.genes)))


def test_interactions_show_the_departure(tables, read):
    table = tables().hits.rename(columns=lambda name: name.replace("effect", "departure"))
    table["status"] = table["status"].map({"hit": "interaction", "no effect found": "no departure found"})
    drawn = read.points(pl.interactions(table))
    assert len(drawn) == 6
    assert_allclose(drawn[ENDS], table.loc[drawn.index, ["departure", "departure_low", "departure_high"]])


def test_calibration_sets_each_series_against_its_own_quantiles():
    statuses = ["control guide"] * 3 + ["hit"]
    table = pd.DataFrame({"perturbation": list("abcd"), "pvalue": [0.5, 0.1, 0.9, 0], "status": statuses})
    ax = pl.calibration(table, "b")
    drawn = {line.get_label(): 10 ** -line.get_xydata() for line in ax.lines[:2]}
    assert_allclose(drawn["control guides"], [[0.25, 0.1], [0.5, 0.5], [0.75, 0.9]])
    assert_allclose(drawn["targets"], [[0.5, 1e-10]])
    assert_allclose(ax.texts[0].xy, -np.log10([0.25, 0.1]))
    # The least of three uniform values is under 1 - 0.975^(1/3) with a probability of 2.5%.
    assert_allclose(ax.collections[0].get_paths()[0].vertices[:, 1].max(), -np.log10(1 - 0.975 ** (1 / 3)))


def test_the_gene_heat_map_shows_fold_changes_and_marks_the_significant(tables, read):
    genes = tables().genes.drop(index=33)
    table = genes.set_index(["perturbation", "gene"])
    ax = pl.genes(genes, ["T2", "T1"], genes=["g9", "g3", "g0", "g4"], fdr=0.2)
    drawn = read.colours(ax)
    assert (drawn.index.tolist(), drawn.columns.tolist()) == (["T2", "T1"], ["g9", "g3", "g0", "g4"])
    assert np.isnan(drawn.loc["T1", "g3"])
    assert "not tested" in read.key(ax)
    for (target, gene), value in drawn.unstack().swaplevel().dropna().items():
        assert value == table.loc[(target, gene), "log2_fold_change"]
        assert ((target, gene) in read.dots(ax)) == (table.loc[(target, gene), "qvalue"] <= 0.2)


def test_the_leading_genes_change_much_and_surely_and_each_target_brings_its_own(read):
    rows = [
        ("A", "steady", 0.3, 1e-7),
        ("A", "induced", 6.0, 1e-5),
        ("A", "rare", 40.0, 0.1),
        ("B", "own", -0.5, 1e-3),
    ]
    table = pd.DataFrame(rows, columns=["perturbation", "gene", "log2_fold_change", "pvalue"])
    table = table.assign(qvalue=table["pvalue"], standard_error=0.1)
    assert read.colours(pl.genes(table, max_genes=2)).columns.tolist() == ["induced", "own"]


def test_one_target_or_one_gene_has_intervals_and_genes_go_by_identifier_too(tables, read):
    genes = tables().genes
    genes["gene_id"] = "ENS" + genes["gene"].astype(str)
    drawn = read.points(pl.genes(genes, "T3", genes=["ENSg5", "g1"]))
    assert_allclose(
        drawn[ENDS], wald(genes.query("perturbation == 'T3'").set_index("gene").loc[["g5", "g1"]])
    )
    drawn = read.points(pl.genes(genes, genes="g2"))
    assert_allclose(drawn[ENDS], wald(genes.query("gene == 'g2'").set_index("perturbation").loc[drawn.index]))
    assert pl.genes(genes.rename(columns={"gene": "protein"})).get_xlabel() == "protein"


def test_the_volcano_labels_the_named_genes_at_their_points(tables, read):
    genes = tables().genes
    own = genes.query("perturbation == 'T1'").set_index("gene")
    ax = pl.volcano(genes, "T1", genes=["g7", "g8"])
    for text in ax.texts:
        row = own.loc[text.get_text()]
        assert_allclose(text.xy, (row["log2_fold_change"], -np.log10(row["pvalue"])))
    assert sorted(read.notes(ax)) == ["g7", "g8"]
    assert_allclose(np.array(ax.collections[0].get_segments())[..., 0], wald(own.loc[["g7", "g8"]])[:, 1:])
    up = own.query("qvalue <= 0.05 and log2_fold_change > 0")
    drawn = {line.get_label(): line.get_xdata() for line in ax.lines}
    assert set(drawn[f"{len(up)} up"]) == set(up["log2_fold_change"])
    leading = own.query("qvalue <= 0.05")["pvalue"].nsmallest(10).index
    assert set(read.notes(pl.volcano(genes, "T1"))) == set(leading)


def test_the_plain_figures_keep_the_groups_of_a_table_apart(tables, read):
    made = tables()
    mono = made.genes_by_group.query("perturbation == 'T1' and group == 'Mono'").set_index("gene")
    drawn = read.colours(pl.genes(made.genes_by_group, "T1")).loc["T1 in Mono"]
    assert_allclose(drawn, mono.loc[drawn.index, "log2_fold_change"])
    with pytest.raises(ValueError, match=r"by group.*'B', 'Mono', 'T'"):
        pl.volcano(made.genes_by_group, "T1")
    ax = pl.volcano(made.genes_by_group, "T1", group="Mono", genes="g4")
    assert ax.texts[0].xy[0] == mono.loc["g4", "log2_fold_change"]
    drawn = read.points(pl.hits(made.hits_by_group, "T1"))
    assert_allclose(
        drawn.loc["T1 in T", ENDS].astype(float), made.hits_by_group.loc[("T1", "T"), EFFECT].astype(float)
    )


def test_the_two_parts_of_a_shift_add_up_and_a_doubtful_split_has_no_bar(tables, read):
    hits = tables().hits
    hits.loc["T2", ["change", "mix_share"]] = "cannot tell", np.nan
    ax = pl.mix(hits, ["T0", "T7", "T1", "T2"])
    mixed, within = ax.containers
    assert_allclose(mixed.datavalues, 100 * hits.loc[["T0", "T1"], "mix_share"])
    assert_allclose([bar.get_x() + bar.get_width() for bar in within], 100)
    assert [bar.get_center()[1] for bar in mixed] == pytest.approx([0, 2])
    assert read.notes(ax) == ["mix", "few cells", "within kinds", "cannot tell"]
    assert set(read.rows(pl.mix(hits))) == set(hits.dropna(subset="change").index)


def test_a_few_responses_by_group_have_intervals_and_are_filled_if_significant(tables, read):
    made = tables()
    ax = pl.groups(made.hits_by_group, "T2")
    own = made.hits_by_group.loc["T2"].loc[read.rows(ax)]
    drawn = np.vstack([line.get_xydata() for line in ax.lines])
    assert_allclose(drawn[np.argsort(drawn[:, 1]), 0], own["strength"])
    assert ax.get_xlabel() == "r.m.s. log2 fold change"
    genes = made.genes_by_group.query("perturbation == 'T1' and gene in ['g2', 'g5']")
    ax = pl.groups(made.genes_by_group, "T1", genes=["g2", "g5"], fdr=0.3)
    assert_allclose(read.points(ax)[ENDS], wald(genes))
    assert read.points(ax)["filled"].tolist() == (genes["qvalue"] <= 0.3).tolist()
    assert [name.endswith("*") for name in read.key(ax)[:2]] == (genes["qvalue_differs"][:2] <= 0.3).tolist()
    activities = made.activities_by_group.query("perturbation == 'T3' and programme == 'salient_2'")
    drawn = read.points(pl.groups(made.activities_by_group, "T3", programmes="salient_2"))
    assert_allclose(drawn[ENDS], wald(activities, "activity"))


def test_many_responses_by_group_are_a_heat_map_of_those_that_differ_most(tables, read):
    table = tables().hits_by_group
    ax = pl.groups(table, max_rows=6)
    drawn = read.colours(ax)
    differs = table.groupby("perturbation", observed=True)["qvalue_differs"].first().nsmallest(6)
    assert drawn.index.tolist() == [target + " *" * (q <= 0.05) for target, q in differs.items()]
    assert_allclose(drawn, table["strength"].unstack().loc[differs.index, drawn.columns])
    hits = table.loc[differs.index.tolist()].query("status == 'hit'").index
    assert {(target.rstrip(" *"), group) for target, group in read.dots(ax)} == set(hits)


def test_abundance_shows_the_change_of_each_group(tables, read):
    table = tables().abundance
    own = table.query("perturbation == 'T4'")
    drawn = read.points(pl.abundance(table, "T4"))
    assert_allclose(drawn[ENDS], wald(own))
    assert drawn["filled"].tolist() == (own["qvalue"] <= 0.05).tolist()
    ax = pl.abundance(table)
    changes = table.set_index(["perturbation", "group"])
    assert_allclose(read.colours(ax), changes["log2_fold_change"].unstack().loc[read.rows(ax)])
    assert read.dots(ax) == set(changes.query("qvalue <= 0.05").index)


def test_a_change_of_mix_within_a_group_has_its_own_mark(tables, read):
    table = tables().hits_by_group
    table.loc[("T2", "Mono"), "status"] = "change of mix"
    ax = pl.groups(table, "T2")
    (half,) = (line for line in ax.lines if line.get_fillstyle() == "left")
    assert half.get_xdata() == table.loc[("T2", "Mono"), "strength"]
    assert "half: change of mix" in read.key(ax)
    ax = pl.groups(table, [f"T{k}" for k in range(5)])
    assert (ax.lines[1].get_label(), ax.lines[1].get_xydata().tolist()) == ("change of mix", [[1, 2]])
