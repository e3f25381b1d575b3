import json
import re
import shutil
import zipfile
from dataclasses import replace
from hashlib import sha256
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import DESIGN, assert_same, poisson_screen

from scident import analyse, pl
from scident._stages import Stages
from scident.datasets import demo_screen, write_demo_lanes
from scident.model import MOCOcVAE
from scident.report import Results
from scident.report._archive import read_archive
from scident.report._cell_table import cell_table

SETS = {"first": [f"gene{j}" for j in range(8)], "second": [f"gene{j}" for j in range(20, 30)]}


def texts(folder):
    return {x.name: x.read_bytes() for x in folder.iterdir() if x.suffix in (".csv", ".txt", ".md", ".gmt")}


@pytest.fixture(scope="module")
def cells():
    adata = demo_screen(n_cells=700)[:, :80].copy()
    adata.obs["guide"] = [f"{label}_g{row % 3}" for row, label in enumerate(adata.obs["perturbation"])]
    return adata


def run(cells, **options):
    return analyse(cells, DESIGN(guide_key="guide"), **{"max_steps": 20, "n_top_genes": 60} | options)


@pytest.fixture(scope="module")
def trained(cells, tmp_path_factory):
    results = run(cells, progress=False)
    results.write(folder := tmp_path_factory.mktemp("trained"))
    return results, folder


def reused(capsys):
    lines = capsys.readouterr().err.splitlines()
    return {line.partition("run's ")[2] for line in lines if line.startswith("Reusing")}


def test_results_come_back_exactly_and_write_the_same_files(results, folder, tmp_path):
    opened = Results.read(folder)
    assert_same(opened, results)
    assert opened.record == results.record
    assert (opened.adata.X != results.adata.X).sum() == 0
    opened.write(tmp_path)
    assert texts(tmp_path) == texts(folder)


def test_a_model_comes_back_with_its_cells_and_can_be_drawn(trained):
    results, folder = trained
    opened = Results.read(folder)
    assert_same(opened, results)
    assert opened.diagnostics() == results.diagnostics()
    embedding = opened.model.get_latent_representation(representation_kind="salient")
    np.testing.assert_allclose(embedding, results.adata.obsm["X_scident_salient"], atol=1e-5)
    for ax in (
        pl.cells(opened.adata, "perturbation"),
        pl.training_curves(opened.model),
        pl.programmes(opened.programmes),
    ):
        assert ax.has_data()


def test_a_folder_that_was_handed_on_without_its_cells_still_opens(trained, tmp_path):
    results, folder = trained
    copy = shutil.copytree(folder, tmp_path / "copy", ignore=shutil.ignore_patterns("annotated.h5ad"))
    with pytest.warns(UserWarning, match="annotated.h5ad is missing. So results.adata is None"):
        opened = Results.read(copy)
    assert opened.adata is None
    assert opened.summary() == results.summary()
    (copy / "model/model.pt").unlink()
    with pytest.warns(UserWarning, match="is missing"):
        assert Results.read(copy).methods() == results.methods()


def test_a_copy_that_was_read_and_written_is_still_reused(cells, trained, tmp_path, capsys):
    Results.read(trained[1]).write(tmp_path)
    run(cells, reuse=tmp_path)
    assert reused(capsys) == {"further comparisons", *TESTS, *MODEL, *BOTH}
    (tmp_path / "annotated.h5ad").unlink()
    run(cells, reuse=tmp_path)
    assert "model" in reused(capsys)
    with pytest.raises(FileNotFoundError, match="There is no folder"):
        run(cells, reuse=tmp_path / "typo")


def test_each_cell_keeps_its_own_row_if_the_cells_were_sorted_or_dropped_since(results):
    whole = cell_table(results).set_index("cell")
    assert whole["responder"].any()
    assert whole["responder"][whole["perturbation"] == "control"].isna().all()
    some = results.adata[::-3].copy()
    some.obs["perturbation"] = "renamed"
    found = cell_table(replace(results, adata=some)).set_index("cell")
    pd.testing.assert_frame_equal(found, whole.loc[some.obs_names].rename_axis("cell"))


def test_the_methods_claim_no_guides_pairs_or_curves_that_a_run_lacked():
    rows = np.arange(600)
    labels = np.repeat(["control", "gene1"], 300)
    adata = poisson_screen(labels, donor=rows % 3, dose=(labels != "control") * 1)
    design = DESIGN(replicate_key="donor", paired=False)
    text = analyse(adata, design, train=False, progress=False).methods()
    assert "without pairing" in text
    assert not re.search("guide|CRISPR", text)
    design = DESIGN(replicate_key="donor", dose_key="dose")
    assert not re.search("EC50|trend", analyse(adata, design, train=False, progress=False).methods())


def test_another_runs_file_is_not_taken_for_this_ones(folder, trained, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    shutil.copy(trained[1] / "annotated.h5ad", copy)
    with pytest.warns(UserWarning, match="has changed, or is of another run"):
        assert Results.read(copy).adata is None
    shutil.copy(trained[1] / "results.zip", copy)
    with pytest.raises(OSError, match=r"results\.zip has changed"):
        Results.read(copy)
    (copy / "results.zip").unlink()
    with pytest.raises(FileNotFoundError, match="Run the analysis again"):
        Results.read(copy)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ({"format_version": 2}, "needs a newer scident"),
        ({"format_version": 1, "values": {"hits": {"kind": "Path", "fields": {}}}}, "not written by scident"),
    ],
)
def test_an_archive_can_name_only_known_formats_and_classes(tmp_path, contents, message):
    with zipfile.ZipFile(tmp_path / "results.zip", "w") as archive:
        archive.writestr("contents.json", json.dumps(contents))
    with pytest.raises(ValueError, match=message):
        read_archive(tmp_path / "results.zip")


def test_a_table_of_genes_that_stayed_on_disk_opens_and_is_reused(cells, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("scident._steps.MAX_GENE_ROWS", 100)
    monkeypatch.setattr("scident.tl._gene_table.LEADING_GENES", 5)
    monkeypatch.setattr("scident.tl._gene_table._LEADING_TARGETS", 2)
    first = run(cells, train=False, gene_sets=SETS)
    first.write(tmp_path / "first")
    opened = Results.read(tmp_path / "first")
    assert len(opened.genes) < len(opened.all_genes) == len(first.all_genes)
    assert_same(opened.targets(), first.targets())
    again = run(cells, train=False, gene_sets=SETS, reuse=tmp_path / "first")
    assert "gene tests" in reused(capsys)
    again.write(tmp_path / "first", overwrite=True)
    assert len(pd.read_parquet(tmp_path / "first/genes.parquet")) == len(first.all_genes)
    assert_same(again.target_pathways, first.target_pathways)
    (tmp_path / "first/genes.parquet").unlink()
    run(cells, train=False, reuse=tmp_path / "first").write(tmp_path / "first", overwrite=True)
    assert "gene tests" not in reused(capsys)
    assert (tmp_path / "first/genes.parquet").exists()


TESTS = {"gene tests", "tests of targets", "tests of guides and power", "abundance"}
MODEL = {"model", "maps"}
BOTH = {"programmes", "regions", "activities"}


@pytest.mark.parametrize(
    ("change", "kept"),
    [
        ({"gene_sets": SETS, "contrasts": "P1T1 vs P2T1"}, TESTS | MODEL | BOTH),
        ({"fdr": 0.01}, {"gene tests", *MODEL}),
        ({"seed": 1, "n_top_genes": 50}, {"further comparisons", *TESTS}),
    ],
)
def test_a_rerun_reuses_what_is_unchanged_and_gives_a_fresh_runs_results(
    cells, trained, capsys, change, kept
):
    again = run(cells, reuse=trained[1], **change)
    assert reused(capsys) == kept
    fresh = run(cells, **change)
    assert_same(again, fresh)
    assert again.diagnostics() == fresh.diagnostics()
    pd.testing.assert_frame_equal(again.adata.obs, fresh.adata.obs, check_like=True)
    assert again.adata.uns.keys() == fresh.adata.uns.keys()
    for slot in "obsm", "varm":
        np.testing.assert_equal(
            *({k: np.asarray(v) for k, v in getattr(x.adata, slot).items()} for x in (again, fresh))
        )


def one_count(adata):
    adata.X.data[0] += 1


def the_guides(adata):
    adata.obs["guide"] = np.roll(adata.obs["guide"], 1)


def a_genes_name(adata):
    adata.var_names = ["other", *adata.var_names[1:]]


@pytest.mark.parametrize("edit", [one_count, the_guides, a_genes_name])
def test_nothing_is_reused_for_other_cells(cells, edit):
    edited = cells.copy()
    edit(edited)
    keys = []
    for adata in cells, cells.copy(), edited:
        keys.append(run(adata, train=False).record.stages["gene tests"]["key"])
    assert keys[0] == keys[1] != keys[2]


def test_cells_with_something_that_has_no_checksum_are_analysed_anew(cells):
    adata = cells.copy()
    adata.uns["colour of"] = lambda name: name
    assert Stages(adata, "", None)._source != Stages(adata, "", None)._source


def test_results_that_were_edited_before_they_were_written_are_not_reused(cells, trained, tmp_path, capsys):
    results = trained[0]
    replace(results, hits=results.hits.assign(status="hit")).write(tmp_path)
    again = run(cells, reuse=tmp_path, train=False)
    assert {"gene tests", "tests of targets"} & reused(capsys) == {"gene tests"}
    assert_same(again.hits, results.hits)


@pytest.mark.slow
def test_the_command_shows_the_tests_before_training_and_records_how_it_ran(scident, monkeypatch, capsys):
    def interrupted(*_, **__):
        raise ValueError("interrupted")

    write_demo_lanes(Path(), n_cells=1500)
    line = "run lane1/outs lane2/outs --out out --max-steps 5"
    with monkeypatch.context() as patch:
        patch.setattr(MOCOcVAE, "train", interrupted)
        assert scident(line) == "scident: interrupted"
    assert "This run has not finished" in Path("out/report.html").read_text(encoding="utf-8")
    assert not scident(line)  # the unfinished page is not in the way
    assert "This run has not finished" not in Path("out/report.html").read_text(encoding="utf-8")
    first = texts(Path("out"))

    record = json.loads(Path("out/run.json").read_text())
    assert record["command"] == f"scident {line}"
    assert (record["flags"]["max_steps"], record["flags"]["fdr"]) == (5, 0.05)
    files = [x for x in Path().glob("lane*/**/*") if x.is_file()]
    assert record["inputs"] == {str(x): sha256(x.read_bytes()).hexdigest() for x in files}

    capsys.readouterr()
    assert not scident(f"{line} --overwrite")
    assert reused(capsys) == {"guide calls", "further comparisons", *TESTS, *MODEL, *BOTH}
    assert texts(Path("out")) == first

    with monkeypatch.context() as patch:
        patch.setattr(MOCOcVAE, "train", interrupted)
        assert scident(f"{line} --overwrite --seed 1") == "scident: interrupted"
    assert Results.read("out").model.settings["seed"] == 0
    assert "This run has not finished" not in Path("out/report.html").read_text(encoding="utf-8")
    assert "This run has not finished" in Path("out/unfinished_report.html").read_text(encoding="utf-8")
    Path("out/checkpoint.pt").write_text("of the run with the other seed")
    assert not scident(f"{line} --overwrite")
    assert Path("out/checkpoint.pt").exists()
    assert not Path("out/unfinished_report.html").exists()
