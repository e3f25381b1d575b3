"""The page of a study with doses, and of one with groups of cells."""

import numpy as np
import pytest
from browsing import assert_fits, cells, drawings, look_up, saved, table, written
from support import DESIGN, poisson_screen

from scident import analyse

pytestmark = pytest.mark.slow


def test_a_drug_has_its_curve_though_no_single_dose_can_be_tested(visit, tmp_path):
    wells = [("control", 0)] * 6 + [(drug, 3**k) for drug in ("<Dex>", "inert") for k in range(7)]
    well = np.repeat(np.arange(len(wells)), 40)
    drug, dose = (np.array(values)[well] for values in zip(*wells, strict=True))
    effect = np.log1p(np.outer(2 * (drug == "<Dex>") * dose / (dose + 30), np.arange(40) < 5))
    adata = poisson_screen(drug, effect, dose=[f"{value} nM" for value in dose], well=well)
    design = DESIGN(dose_key="dose", replicate_key="well", size_factor_key="size")
    found = analyse(adata, design, train=False, progress=False)
    ec50 = found.doses.drugs.set_index("perturbation")["ec50"]["<Dex>"]
    assert f"1 of 2 tested drugs: <Dex> (EC50 {ec50:.2g} nM" in found.findings()[0]
    assert found.verdict().level == "care"

    page = visit(written(found, tmp_path), 1000)
    assert page.locator("#doses img").count() == 2
    assert look_up(page, "<dex>")[0].startswith("EC50 found")
    assert float(cells(table(page, "dose_drugs"))["EC50"][0]) == pytest.approx(ec50, rel=0.005)
    assert drawings(page)["<Dex> by dose"].count("<circle") == 7
    assert len(cells(table(page, "dose_points"))) == 7
    assert_fits(page)
    assert look_up(page, "gene0") == ["It follows the dose of 1 of 2 tested drugs."]
    assert ">fold change<" in drawings(page)["gene0 with <Dex>"]
    assert f">EC50 {cells(table(page, 'dose_genes'))['EC50'][0]}<" in drawings(page)["gene0 with <Dex>"]
    assert look_up(page, "<Dex> @ 243 nm")[0].startswith("Few replicates")
    page.fill("#search", "")
    targets = table(page, "targets")
    targets.get_by_role("button", name="target", exact=True).click()
    assert cells(targets)["target"][:7].tolist() == [f"<Dex>@{3**k}nM" for k in range(7)]


def test_with_groups_the_finding_its_curves_and_the_look_up_are_of_each_group(visit, tmp_path):
    wells = [("DMSO", 0)] * 6 + [("Dex", 3**k) for k in range(7)] * 2
    well = np.repeat(np.arange(len(wells)), 60)
    drug, dose = (np.array(values)[well] for values in zip(*wells, strict=True))
    line = np.resize(["T cell", "T cell activated"], len(well))
    effect = np.log1p(np.outer(2 * dose / (dose + np.where(line == "T cell", 10, 100)), np.arange(40) < 5))
    adata = poisson_screen(drug, effect, dose=dose, dose_unit="nM", well=well, line=line)
    design = DESIGN(control="DMSO", dose_key="dose", replicate_key="well", size_factor_key="size")
    found = analyse(adata, design, groupby="line", train=False, progress=False)
    ec50 = found.drugs_by_group.set_index("group")["ec50"]
    assert ec50.tolist() == pytest.approx([10, 100], rel=0.3)
    assert f"1 of 1 tested drug: Dex in T cell (EC50 {ec50['T cell']:.2g} nM" in found.findings()[0]

    page = visit(written(found, tmp_path))
    assert page.locator("#doses figcaption b").all_inner_texts() == [*ec50.index]
    [answer] = look_up(page, "dex")
    for group, value in ec50.items():
        assert f"In {group}: EC50 {float(f'{value:.3g}'):g} nM." in answer
        assert f">EC50 {float(f'{value:.3g}'):g}<" in drawings(page)[f"Dex in {group}"]
    assert look_up(page, "dmso")[0].startswith("Controls")
    assert look_up(page, "activation")[0].startswith("Not measured")
    assert look_up(page, "cells")[0].startswith("Nothing is named exactly")
    look_up(page, "Dex@243 nM")
    genes = table(page, "genes_by_group")
    for group in ec50.index:
        genes.get_by_role("searchbox").fill(f"{group} up")
        assert cells(genes)[["group", "result"]].to_numpy().tolist() == [[group, "up"]] * 5


@pytest.mark.parametrize("is_declared", [True, False])
def test_a_knock_out_that_blocks_a_stimulus_has_a_finding_that_its_table_bears_out(is_declared):
    labels = np.repeat(["control", "receptor"], 600)
    stimulus = np.resize(["none", "IFN"], len(labels))
    effect = np.outer((stimulus == "IFN") & (labels == "control"), 1.5 * (np.arange(60) < 15))
    adata = poisson_screen(labels, effect, 60, stimulus=stimulus)
    design = DESIGN(size_factor_key="size", categorical_covariate_keys=["stimulus"] * is_declared)
    found = analyse(adata, design, groupby="stimulus", reference_group="none", train=False, progress=False)
    assert found.group_interactions["status"].tolist() == ["hit"]
    # Unless the stimulus is declared, stimulated cells are a state, which the knock-out lacks.
    assert found.hits.loc["receptor", "change"] == ("within kinds" if is_declared else "mix")
    assert found.abundance["status"].isin(["up", "down"]).any() != is_declared


def test_groups_and_a_change_of_mix_are_found_and_can_be_looked_up(visit, tmp_path):
    labels = np.repeat(["control", "only T", "more T"], [600, 300, 300])
    is_t = np.arange(len(labels)) % 10 < np.where(labels == "more T", 9, 5)
    genes = np.arange(60)
    effect = np.outer(is_t, 1.5 * (genes < 15)) + np.outer(is_t & (labels == "only T"), genes >= 55)
    adata = poisson_screen(labels, effect, 60, kind=np.where(is_t, "<T>", "B"))
    design = DESIGN(size_factor_key="size")
    found = analyse(adata, design, groupby="kind", train=False, progress=False)
    summary = found.summary()
    assert "with no change found within them: more T." in summary
    assert "<T>↑ with more T" in summary
    assert "only T (a hit in 1 of 2 groups, strongest in <T>)" in summary
    assert "No effect" not in summary

    page = visit(written(found, tmp_path), 1000)
    assert page.locator("#mix img, #groups img").count() == 4
    assert_fits(page)
    assert look_up(page, "more T")[0].startswith("Hit.")
    assert cells(table(page, "abundance")).set_index("group")["share"].to_dict() == {"<T>": "90%", "B": "10%"}
    look_up(page, "gene57")
    by_group = cells(table(page, "genes_by_group")).set_index(["target", "group"])["result"]
    assert by_group[by_group == "up"].index.tolist() == [("only T", "<T>")]
    assert "gene57 with only T" in drawings(page)

    assert look_up(page, "<t>") == ["Hits in these cells: 1 of 2 tested. Their share changed with 1 target."]
    look_up(page, "only T")
    genes = table(page, "genes_by_group")
    genes.get_by_role("searchbox").fill("B")
    assert set(saved(page, "genes_by_group")["group"]) == {"B"}
    genes.get_by_role("searchbox").fill("<T> up")
    genes.get_by_role("button", name="log2 fold change").click()
    chosen = cells(genes)
    assert set(chosen["gene"]) == {f"gene{j}" for j in range(55, 60)}
    genes.get_by_role("link", name="gene57").click()
    page.go_back()
    page.wait_for_selector("article h1:has-text('only T')")
    assert cells(genes).equals(chosen)
    assert genes.get_by_role("searchbox").input_value() == "<T> up"
