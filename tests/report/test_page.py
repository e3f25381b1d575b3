"""The page in a real browser, against the tables."""

import re
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from browsing import assert_fits, cells, download, drawings, look_up, saved, table, written
from large_report import made_up
from scipy import sparse
from support import DESIGN, poisson_screen, quick_model

from scident import analyse, report, tl
from scident.report import _packing

pytestmark = pytest.mark.slow


def test_the_page_opens_on_what_the_summary_says(visit, folder, results):
    page = visit(folder / "report.html")
    assert page.locator("#findings dd").all_text_contents() == results.findings()
    assert page.locator("#reasons").bounding_box()["y"] < 800
    assert page.inner_text("#verdict b") == results.verdict().text
    assert page.locator(".caution").all_text_contents() == [f"Caution: {line}" for line in results.cautions()]
    for href in page.locator("#findings dt a, nav a").evaluate_all("all => all.map(a => a.hash)"):
        assert page.locator(f"section{href}").count() == 1
    assert page.locator("#left-out").is_hidden()
    assert page.locator("img").first.bounding_box()["y"] < 300
    page.locator("#findings").get_by_role("link", name="B+twin").first.click()
    assert page.inner_text("article h1") == "B+twin target"
    with pytest.raises(FileExistsError):
        report.write(results, folder / "report.html")


def test_a_gene_has_every_target_of_the_table_by_its_symbol_or_its_identifier(visit, folder):
    page = visit(folder / "report.html")
    expected = pd.read_csv(folder / "genes.csv").query("gene == 'gene10'").set_index("perturbation")
    assert set(expected.index[expected["qvalue"] <= 0.05]) == {"gene1", "twin", "B+twin"}
    for text in "gene10", " GENE10 ", "ENSG00000000010.7":
        assert look_up(page, text) == ["Changed by 3 of 8 tested targets: 0 up and 3 down."]
    found = saved(page, "genes").set_index("target").loc[expected.index]
    np.testing.assert_allclose(found["log2 fold change"], expected["log2_fold_change"], atol=0.0051)
    np.testing.assert_allclose(found["± (95%)"], 1.96 * expected["standard_error"], atol=0.0051)
    np.testing.assert_allclose(found["q-value"], expected["qvalue"], rtol=0.05)
    assert cells(table(page, "genes"))["result"].tolist() == ["down"] * 3 + ["surely small"] * 5


def test_exact_names_come_first_and_each_kind_of_nothing_is_told_apart(visit, folder):
    page = visit(folder / "report.html")
    look_up(page, "gene1")
    assert page.locator("article h1").all_text_contents() == ["gene1 target", "gene1 gene"]
    assert "gene10 (gene)" in page.inner_text(".similar")
    assert look_up(page, "gene40")[0].endswith("The data rule out a log2 fold change of 0.5.")
    assert look_up(page, "gene59")[0].startswith("Measured, but not tested")
    assert look_up(page, "ene10")[0].startswith("Nothing is named exactly")
    assert "gene10 (gene)" in page.inner_text(".similar")
    assert look_up(page, "absent")[0].startswith("Not measured")
    assert look_up(page, "rare")[0].startswith("Few cells. Not tested")


def test_a_pasted_list_has_an_answer_for_each_name_and_the_controls_are_known(visit, folder):
    page = visit(folder / "report.html")
    [alone] = look_up(page, "gene10")
    for text in "gene10, absent; GENE40", "gene10 absent gene40":
        assert look_up(page, text) == []
        assert page.locator("#listed dt").all_text_contents() == ["gene10 (gene)", "absent", "gene40 (gene)"]
        first, absent, _ = page.locator("#listed dd").all_text_contents()
        assert (first, absent) == (alone, "Not measured, and no target.")
    assert look_up(page, "control")[0].startswith("Controls")


def test_a_target_whose_genes_disagree_with_its_status_says_so(visit, results, tmp_path):
    genes = results.genes.assign(qvalue=np.where(results.genes["perturbation"] == "=1*1", 0.01, 0.9))
    page = visit(written(replace(results, genes=genes), tmp_path))
    assert "in no single one" in look_up(page, "twin")[0]
    assert "Take those as leads" in look_up(page, "=1*1")[0]


def test_a_target_has_its_guides_by_name_its_own_gene_and_all_its_genes(visit, folder, results):
    page = visit(folder / "report.html")
    [answer] = look_up(page, "gene1_g0")
    own = f"{results.guides.targets.loc['gene1', 'own_log2_fold_change']:.2f}".replace("-", "\N{MINUS SIGN}")
    rose = results.genes.query("perturbation == 'gene1' and qvalue <= 0.05")["log2_fold_change"] > 0
    assert f"Of 59 tested genes, {rose.sum()} rose and {(~rose).sum()} fell" in answer
    assert f"Its own gene has a log2 fold change of {own}" in answer
    assert cells(table(page, "guides"))["guide"].tolist() == ["gene1_g0", "gene1_g1"]
    assert ">gene1_g1<" in drawings(page)["Guides of gene1"]
    assert saved(page, "genes")["gene"].tolist() == list(
        results.genes.query("perturbation == 'gene1'")["gene"]
    )
    genes = table(page, "genes")
    genes.get_by_text("Next").click()
    assert "Rows 26 to 50 of 59" in genes.inner_text()
    genes.get_by_role("button", name="log2 fold change").click()
    assert set(cells(genes)["gene"][:5]) == {"gene1", "gene10", "gene11", "gene12", "gene13"}
    genes.get_by_role("searchbox").fill("gene4")
    assert cells(genes)["gene"].tolist() == ["gene4"]
    genes.get_by_role("searchbox").fill("ene4")
    assert cells(genes)["gene"].str.startswith("gene4").sum() == len(cells(genes)) == 11
    look_up(page, "B+twin")
    assert cells(table(page, "interactions"))["status"].tolist() == ["interaction"]


@pytest.mark.parametrize("width", [1000, 360])
def test_every_name_stays_text_and_nothing_scrolls_sideways(visit, folder, results, width):
    page = visit(folder / "report.html", width)
    assert_fits(page)
    assert sorted(cells(table(page, "targets"))["target"]) == sorted(results.audit.targets.index)
    for name in [*filter(re.compile("[<$=]").match, results.audit.targets.index), "<b>gene</b>", "salient_1"]:
        look_up(page, name)
        assert page.locator("article h1").first.text_content().startswith(f"{name} ")
        assert_fits(page)
        assert [ElementTree.fromstring(source) for source in drawings(page).values()]


def test_figures_are_legible_on_a_phone(visit, folder):
    page = visit(folder / "report.html", 360)
    for source in drawings(page).values():
        scale = page.locator("img").first.bounding_box()["width"] / float(
            re.search(r'viewBox="0 0 ([\d.]+)', source)[1]
        )
        assert min(map(float, re.findall(r"font(?:-size)?:[^;]*?([\d.]+)px", source))) * scale >= 7


def test_clusters_have_one_name_and_every_column_has_a_key(visit, folder):
    page = visit(folder / "report.html")
    names = pd.read_csv(folder / "programme_targets.csv", index_col=0)["cluster_name"].dropna()
    assert names["gene1"] == names["twin"] != names["B"]
    assert set(cells(table(page, "clusters"))["cluster"]) == set(names)
    assert cells(table(page, "targets")).set_index("target")["cluster"]["twin"] == names["twin"]
    figure = drawings(page)["Hits by programmes"]
    assert names["twin"] in figure
    assert "salient_1" in figure
    assert not re.search(r"cluster \d", figure)
    for view in page.locator(".table").all():
        key = dict(zip(*(view.locator(tag).all_text_contents() for tag in ("dt", "dd")), strict=True))
        assert all(key[label] for label in cells(view))
        assert all(key[f"“{term}”"] for term in view.locator("[data-term]").all_text_contents())


def test_figures_and_tables_can_be_taken_away(visit, folder):
    page = visit(folder / "report.html")
    assert page.get_by_text("Download SVG").count() == page.locator("img").count() > 5
    assert (
        ElementTree.parse(download(page, page.get_by_text("Download SVG").first))
        .getroot()
        .tag.endswith("svg")
    )
    assert "'=1*1" in set(saved(page, "targets")["target"])
    assert page.locator("a:not([href^='#'])").count() == 0  # such a link would die when the page is moved
    names = set(page.locator("#file-names dt").all_text_contents())
    assert names == {file.name for file in folder.iterdir()} - {"report.html", "scident-manifest.json"}


def test_a_download_has_the_headers_and_the_values_that_are_shown(visit, folder):
    page = visit(folder / "report.html")
    shown = cells(table(page, "targets"))
    found = saved(page, "targets")
    assert [name for name in found if "95% " not in name] == [
        name.removesuffix(" (95%)") + " (%)" * (name == "responded") for name in shown
    ]
    np.testing.assert_allclose(found["q-value"], pd.to_numeric(shown["q-value"]))
    assert 0 < found["q-value"].min() < 1e-99
    assert found["responded (%)"].max() == pd.to_numeric(shown["responded"].str.rstrip("%")).max()


def test_a_pair_opens_on_its_sum_and_is_found_in_either_order(visit, folder, results):
    page = visit(folder / "report.html")
    for text in "B+twin", "twin + b":
        assert look_up(page, text)[0].startswith("It differs from the sum of B and twin.")
    found = (
        cells(table(page, "sum")).set_index("gene").replace("\N{MINUS SIGN}", "-", regex=True).astype(float)
    )
    expected = results.genes.pivot(index="gene", columns="perturbation", values="log2_fold_change")
    expected = expected.loc[found.index, ["B", "twin", "B+twin"]]
    assert {"gene10", "gene20"} <= set(found.index)
    np.testing.assert_allclose(found.drop(columns="sum"), expected, atol=0.0051)
    np.testing.assert_allclose(found["sum"], expected["B"] + expected["twin"], atol=0.011)
    assert look_up(page, "B+gene1")[0].startswith("The screen has no cells with the combination")


def test_a_missing_single_is_named_and_sure_changes_sort_first_and_a_pathway_has_one_row(visit, tmp_path):
    labels = np.repeat(["A", "A+B", "control"], [150, 150, 300])
    genes = np.arange(60)
    effect = np.outer(labels != "control", 1.0 * (genes < 6) - 1.0 * ((genes >= 6) & (genes < 12)))
    adata = poisson_screen(labels, effect, 60)
    counts = np.asarray(sparse.csr_matrix(adata.X).todense())
    counts[:, 59] = np.isin(np.arange(len(labels)), [0, 1, *range(150, 160)])  # no count in any control
    adata.X = counts
    sets = {"both ways": [f"gene{j}" for j in range(12)]}
    found = analyse(adata, DESIGN(size_factor_key="size"), gene_sets=sets, train=False, progress=False)
    own = found.genes.query("perturbation == 'A'").set_index("gene")
    assert own["log2_fold_change"].idxmax() == "gene59"
    assert own["qvalue"]["gene59"] > 0.05

    page = visit(written(found, tmp_path))
    assert "no cells have B alone" in look_up(page, "A+B")[0]
    look_up(page, "A")
    [row] = cells(table(page, "target_pathways")).to_numpy()
    assert "up and down" in row
    assert all(name in row[-1] for name in ("gene0↑", "gene6↓"))
    listed = table(page, "genes")
    assert table(page, "target_pathways").bounding_box()["y"] < listed.bounding_box()["y"]
    for first in range(6, 12), range(6):
        listed.get_by_role("button", name="log2 fold change").click()
        assert set(cells(listed)["gene"][:6]) == {f"gene{j}" for j in first}


def test_a_volcano_has_a_legend_and_names_that_lie_apart(visit, folder):
    page = visit(folder / "report.html")
    look_up(page, "twin")
    texts = ElementTree.fromstring(drawings(page)["Genes of twin"]).findall("{*}text")
    assert {"rose", "fell", "not significant"} <= {text.text for text in texts}
    names = [x for x in texts if x.text.startswith("gene")]
    places = np.array(
        [[float(x.get("x")) - 40 * (x.get("text-anchor") == "end"), float(x.get("y"))] for x in names]
    )
    assert {x.text for x in names} >= {"gene10", "gene11", "gene12", "gene13"}
    assert (np.abs(places[:, None] - places) < [40, 12]).all(axis=2).sum() == len(places)


def test_back_restores_the_search_and_the_place(visit, folder):
    page = visit(folder / "report.html")
    table(page, "targets").get_by_role("link", name="twin", exact=True).scroll_into_view_if_needed()
    place = page.evaluate("scrollY")
    table(page, "targets").get_by_role("link", name="twin", exact=True).click()
    page.fill("#search", "")
    page.locator("#search").press_sequentially("gene20")
    table(page, "genes").get_by_role("link", name="B", exact=True).click()
    for move, text in (page.go_back, "gene20"), (page.reload, "gene20"), (page.go_back, "twin"):
        move()
        page.wait_for_selector(f"article h1:has-text('{text}')")
        assert page.input_value("#search") == text
    page.go_back()
    page.wait_for_selector("#report:visible")
    assert page.input_value("#search") == ""
    assert abs(page.evaluate("scrollY") - place) < 50 < place


def test_print_has_every_column_every_row_and_the_keys(visit, folder):
    page = visit(folder / "report.html", 700)  # A4 between its margins
    page.emulate_media(media="print")
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    assert_fits(page)
    assert len(cells(table(page, "measured"))) == 60
    assert table(page, "targets").locator("dd").first.is_visible()


def test_a_screen_with_no_hit_says_so_and_has_its_model_last(visit, tmp_path):
    adata = poisson_screen(np.repeat(["control", "A", "B"], 100))
    found = analyse(adata, DESIGN(), train=False, progress=False)
    model = quick_model(adata, max_steps=2)
    found = replace(found, model=model, trust=tl.trust(adata, model), settings={"n_top_genes": 2000})
    page = visit(written(found, tmp_path))
    assert page.inner_text("#findings dd").startswith("0 of 2 tested perturbations changed expression")
    assert "No change was found in any of the 40 tested genes" in page.inner_text("#findings")
    assert "There is no salient signal" in page.inner_text("#reasons")
    assert look_up(page, "A")[0].startswith("No effect found")
    assert page.locator("section").last.get_attribute("id") == "model"
    assert "genes modelled40" in page.text_content("#settings")
    assert "Trained for" in found.diagnostics()
    assert "Trained for" not in found.summary()
    assert page.locator("a:not([href^='#'])").count() == 0


def test_ten_thousand_targets_fit_with_every_significant_change(visit, tmp_path):
    found = made_up(10_000, 520, 0.05)
    page = visit(written(found, tmp_path))
    assert (tmp_path / "report.html").stat().st_size < 25e6
    changed = found.genes[found.genes["qvalue"] <= 0.05]
    assert f"all {len(changed):,} significant rows" in page.inner_text("#left-out")
    look_up(page, "GENE7")
    assert set(saved(page, "genes")["target"]) == set(changed.query("gene == 'GENE7'")["perturbation"])
    assert look_up(page, "TARGET9999_g3")[0].startswith("No effect found")
    assert page.locator("tr").count() < 200


def test_where_the_changes_do_not_fit_each_target_keeps_its_best_and_the_page_says_so(
    visit, tmp_path, monkeypatch
):
    monkeypatch.setattr(_packing, "ROOM", 100_000)
    found = made_up(100, 1000, 0.3)
    page = visit(written(found, tmp_path))
    packed = re.findall(
        r'"(?:codes|values)": "([^"]*)"', (tmp_path / "report.html").read_text(encoding="utf-8")
    )
    assert 85_000 < sum(map(len, packed)) <= 100_000
    changed = found.genes[found.genes["qvalue"] <= 0.05]
    assert f"of the {len(changed):,} significant rows" in page.inner_text("#left-out")
    sizes = changed["perturbation"].value_counts().loc[lambda n: n > 0]
    for target, is_whole in (sizes.index[0], False), (sizes.index[-1], True):
        own = changed[changed["perturbation"] == target]
        assert f"{(own['log2_fold_change'] > 0).sum()} rose" in look_up(page, target)[0]
        kept = saved(page, "genes")["gene"].tolist()
        assert kept == own["gene"].tolist()[: len(kept)]
        assert (len(kept) == len(own)) == is_whole
