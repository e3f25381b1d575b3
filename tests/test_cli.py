import subprocess
import sys
from pathlib import Path

import anndata
import h5py
import numpy as np
import openpyxl
import pandas as pd
import pytest
from support import poisson_screen

from scident._files import write_csv
from scident.model import MOCOcVAE
from scident.report._manifest import MANIFEST
from scident.report._outputs import OUTPUTS

RUN = "run screen.h5ad --perturbation-key perturbation --control control --out out --max-steps 20"
QUICK = f"{RUN} --no-model"


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


@pytest.mark.slow
def test_run_writes_embeddings_that_its_model_reproduces(scident, screen, tmp_path):
    screen.obs["=1+1"] = screen.obs["cell_type"]
    screen.write_h5ad("screen.h5ad")
    before = (tmp_path / "screen.h5ad").read_bytes()
    assert scident(f"{RUN} --control P1T1 --batch-key lane --n-top-genes 30 --label-keys =1+1") == 0
    result, model = anndata.read_h5ad("out/annotated.h5ad"), MOCOcVAE.load("out/model")
    np.testing.assert_array_equal(model.get_latent_representation(screen), result.obsm["X_scident_salient"])
    assert (model.design.control, model.design.batch_key) == (["control", "P1T1"], "lane")
    selected = result.var_names[result.var["scident_selected"]]
    assert len(selected) == 30
    assert set(selected) <= set(model.design.genes)
    assert (result.X != screen.X).nnz == 0
    assert (tmp_path / "screen.h5ad").read_bytes() == before
    assert "'=1+1" in set(pd.read_csv("out/scores.csv")["label"])
    assert "--overwrite" in scident(RUN)
    frame = (tmp_path / "out/frame.json").stat()
    assert scident(f"{RUN} --overwrite --frame out/frame.json") == 0
    again = MOCOcVAE.load("out/model")
    assert (again.salient_prior, again.frame.to_dict()) == ("supplied", model.frame.to_dict())
    assert (tmp_path / "out/frame.json").stat().st_mtime_ns == frame.st_mtime_ns

    assert (
        scident(QUICK.replace("screen.h5ad", "out/annotated.h5ad").replace("--out out", "--out tests")) == 0
    )
    cells = anndata.read_h5ad("tests/annotated.h5ad")
    assert (set(cells.obsm), set(cells.varm)) == (set(screen.obsm), {*screen.varm, "scident_programmes"})
    assert scident(f"{QUICK} --overwrite") == 0
    assert contents(tmp_path / "out").keys() == contents(tmp_path / "tests").keys()
    assert not (tmp_path / "out/model").exists()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("screen.h5ad", "absent.h5ad", "no file absent.h5ad"),
        ("screen.h5ad", "text.h5ad", "could not be read as an h5ad"),
        ("key perturbation", "key target", "which have:"),
        ("control control", "control Control", "closest are: 'control'"),
        ("--out out", "--out text.h5ad", "is a file"),
        ("--out out", "--out out --label-keys celltype", "'cell_type'"),
        ("--out out", "--out out --frame text.h5ad", "not a frame"),
        ("--out out", "--out out --compare text.h5ad", "not a frame"),
        ("--out out", "--out out --gene-sets text.h5ad", "a header and no rows"),
        ("--out out", "--out out --guide-key sgRNA", "--guide-key 'sgRNA'"),
        ("--out out", "--out out --fdr 5", "--fdr 5"),
        ("--out out", "--out out --labels text.h5ad", "'gene'"),
        ("--max-steps 20", "--max-steps 0", "--max-steps 0"),
        ("--out out", "--out out --n-salient-latent 90", "--no-model"),
        ("--out out", "--out text.h5ad/out", "could not be written"),
    ],
)
def test_bad_input_is_one_line_and_leaves_nothing(scident, screen, tmp_path, capsys, old, new, message):
    screen.write_h5ad("screen.h5ad")
    (tmp_path / "text.h5ad").write_text("gene,cell\n")
    assert message in scident(RUN.replace(old, new))
    assert not (tmp_path / "out").exists()
    assert "Training" not in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*zarr v[23]")
def test_names_stay_text_in_every_file(scident, screen, tmp_path):
    names = {"P1T1": "MARCH8", "P1T2": "=HYPERLINK(1)", "P2T1": "007", "P2T2": "1E5", "P3T1": "MARCH8+007"}
    labels = screen.obs.pop("perturbation").astype(str).replace(names)
    screen.obs.assign(perturbation=labels).to_csv("labels.tsv.gz", sep="\t")
    screen.obs = screen.obs[[]]
    screen.var_names = ["SEPT2", "@gene", *screen.var_names[2:]]
    screen.write_zarr("screen.zarr")
    line = RUN.replace("h5ad", "zarr") + " --labels labels.tsv.gz --replicate-key lane --fdr 0.999"
    assert scident(line) == 0
    files = {*OUTPUTS, MANIFEST} - {"targets.csv", "left_out.csv", "proteins.csv"}  # no guides or antibodies
    files -= {"unfinished_report.html"}
    files -= {"programme_pathways.csv", "target_pathways.csv", "comparison.csv", "abundance.csv"}
    files -= {name for name in files if "_by_group" in name or name.startswith("dose_")}
    files -= {
        name for name in files if name.startswith(("contrast", "group_", "time_", "pseudobulk", "signat"))
    }
    files -= {name for name in files if name.startswith(("cis", "chromosome", "fit", "network", "working"))}
    files -= {"genes.parquet", "fold_changes.h5ad"}  # for large screens
    assert contents(tmp_path / "out").keys() == files
    book = openpyxl.load_workbook("out/tables.xlsx")
    assert {cell.value for cell in book["hits"]["A"][1:]} == set(labels) - {"control"}
    assert {cell.data_type for cell in (*book["hits"]["A"], *book["genes"]["B"])} == {"s"}
    assert {"SEPT2", "@gene"} <= {cell.value for cell in book["genes"]["B"]}
    table = pd.read_csv("out/genes.csv", dtype=str)
    assert {"'=HYPERLINK(1)", "007", "1E5"} <= set(table["perturbation"])
    assert ("'@gene" in set(table["gene"]), set(table["unit"])) == (True, {"replicate"})
    assert pd.read_csv("out/interactions.csv")["perturbation"].tolist() == ["MARCH8+007"]

    (tmp_path / "out" / "notes.txt").write_text("mine")
    assert scident(f"{line} --overwrite --salient-prior standard") == 0
    assert contents(tmp_path / "out").keys() == {*files, "notes.txt"} - {
        "frame.json",
        "programme_activities.csv",
    }


@pytest.mark.slow
def test_a_wrong_key_fails_before_scvi_tools_or_the_counts_are_loaded(screen, tmp_path):
    screen.write_h5ad(tmp_path / "screen.h5ad")
    with h5py.File(tmp_path / "screen.h5ad", "r+") as file:
        del file["X/data"]
    code = "import sys; sys.modules['scvi'] = None; from scident.cli import main; main()"
    line = [sys.executable, "-c", code, *RUN.split(), "--batch-key", "Lane"]
    done = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.stderr.startswith(
        "scident: --batch-key 'Lane' is not a column of the cells, which have: 'lane'"
    )


@pytest.mark.slow
def test_without_a_model_four_features_are_enough_and_torch_is_not_imported(tmp_path):
    labels = np.repeat(["control", "A", "B"], 60)
    effect = np.outer(labels == "A", [1.5, 0, 0, 0])
    poisson_screen(labels, effect, n_genes=4).write_h5ad(tmp_path / "screen.h5ad")
    code = (
        "import atexit, sys; from scident.cli import main;"
        "atexit.register(lambda: print({'torch', 'scvi', 'lightning'} & sys.modules.keys())); main()"
    )
    line = [sys.executable, "-c", code, *QUICK.split(), "--size-factor-key", "size"]
    done = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert done.stdout.endswith("set()\n")
    hits = pd.read_csv(tmp_path / "out/hits.csv", index_col=0)
    assert hits["status"].to_dict() == {"A": "hit", "B": "no effect found"}
    tables = {
        f"{name}.csv" for name in ("hits", "genes", "guides", "responders", "interactions", "design", "lanes")
    }
    others = {
        "run.json",
        "methods.md",
        "cells.csv",
        "results.zip",
        "report.html",
        "summary.txt",
        "self_check.csv",
        "annotated.h5ad",
        "tables.xlsx",
        MANIFEST,
    }
    programmes = {f"programme{name}.csv" for name in ("s", "_genes", "_targets", "_activities")}
    assert contents(tmp_path / "out").keys() == tables | others | programmes | {
        "programmes.gmt",
        "frame.json",
        "plan.json",
        "power.csv",
        "shifts.csv",
        "power_curves.csv",
    }


def test_gene_sets_and_another_screen_reach_the_tables_and_the_page_as_text(scident, tmp_path, capsys):
    labels = np.repeat(["control", "A", "B"], 100)
    for seed, name in enumerate(["screen.h5ad", "other.h5ad"]):
        effect = np.outer(labels == "A", np.arange(40) < 6)
        poisson_screen(labels, effect, seed=seed).write_h5ad(name)
    hostile = "=<b>$x^$ batch_key</b>"
    Path("sets.gmt").write_text("\t".join([hostile, "", *(f"GENE{j}" for j in range(6))]))
    assert scident(QUICK.replace("screen.h5ad", "other.h5ad").replace("--out out", "--out other")) == 0
    capsys.readouterr()
    assert scident(f"{QUICK} --gene-sets sets.gmt --compare other/frame.json") == 0
    printed = capsys.readouterr().out
    assert f"salient_1 is {hostile}↑ (gene" in printed
    assert "shared with the other screen: 1 of 1 here and 1 there" in printed
    page = Path("out/report.html").read_text(encoding="utf-8")
    assert "=&lt;b&gt;$x^$ batch_key" in page
    assert hostile not in page
    for name in "programmes", "programme_pathways", "target_pathways":
        assert pd.read_csv(f"out/{name}.csv")["gene_set"][0] == f"'{hostile}"
    assert pd.read_csv("out/comparison.csv")["status"].tolist() == ["shared"]

    before = contents(tmp_path / "out")
    message = scident(f"{QUICK} --overwrite --gene-sets out/programmes.gmt --compare out/frame.json")
    assert "Inputs of this run, which are never replaced: frame.json, programmes.gmt." in message
    assert contents(tmp_path / "out") == before


def test_no_input_is_replaced_and_the_refusal_comes_before_the_counts_are_read(
    scident, screen, tmp_path, capsys
):
    screen.write_h5ad("screen.h5ad")
    assert scident(QUICK) == 0
    screen.obs.to_csv("out/guides.csv")
    before = contents(tmp_path / "out")
    capsys.readouterr()
    message = scident(
        f"{QUICK.replace('screen.h5ad', 'out/annotated.h5ad')} --labels out/guides.csv --overwrite"
    )
    assert "Inputs of this run, which are never replaced: annotated.h5ad, guides.csv." in message
    assert contents(tmp_path / "out") == before
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (MemoryError(), "scident: The run ran out of memory. Give it more, or lower --n-top-genes."),
        (
            RuntimeError("two\nlines"),
            "scident: RuntimeError: two lines. Add --traceback to see where this arose.",
        ),
    ],
)
def test_any_failure_is_one_line_unless_a_traceback_is_asked_for(
    scident, screen, monkeypatch, error, message
):
    def fail(*args, **kwargs):
        raise error

    screen.write_h5ad("screen.h5ad")
    monkeypatch.setattr("scident.tl.hits", fail)
    assert scident(QUICK) == message
    with pytest.raises(type(error)):
        scident(f"{QUICK} --traceback")


def test_the_accelerator_reaches_the_training(scident, screen, monkeypatch):
    def train(self, *, accelerator, **options):
        raise ValueError(accelerator)

    screen.write_h5ad("screen.h5ad")
    monkeypatch.setattr(MOCOcVAE, "train", train)
    assert scident(f"{RUN} --accelerator cpu") == "scident: cpu"


def test_a_signed_label_joins_between_the_files_and_a_formula_stays_text(scident):
    plain = ["-Dox", "+IFN", "-1", "-0.5", "+10 µM/-Dox"]
    formulas = ["-2*3", "-1-1", "-SUM(1)", "-cmd|' /C calc'!A0", "@A", " =B", "=C"]
    poisson_screen(np.repeat(["control", *plain], 30)).write_h5ad("screen.h5ad")
    assert scident(f"{QUICK} --pair-separator &") == 0
    labels = anndata.read_h5ad("out/annotated.h5ad").obs["perturbation"]
    assert set(pd.read_csv("out/hits.csv")["perturbation"]) == set(labels) - {"control"} == set(plain)
    assert {cell.data_type for cell in openpyxl.load_workbook("out/tables.xlsx")["hits"]["A"]} == {"s"}
    write_csv(pd.DataFrame({"label": formulas}), Path("formulas.csv"))
    assert pd.read_csv("formulas.csv")["label"].tolist() == [f"'{text}" for text in formulas]


def test_csv_files_are_spelled_as_base_r_reads_them(tmp_path):
    table = pd.DataFrame({"µ": [True, False], "b": pd.array([None, True], "boolean"), "c": [0.5, np.nan]})
    write_csv(table, tmp_path / "table.csv")
    assert (tmp_path / "table.csv").read_bytes().decode().split() == ["µ,b,c", "TRUE,,0.5", "FALSE,TRUE,"]


def test_help_does_not_import_torch():
    check = "import sys, scident.cli; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check], check=False).returncode == 0


def test_a_table_of_pairs_restricts_the_genes_and_the_self_check_is_printed(
    scident, screen, tmp_path, capsys
):
    screen.write_h5ad("screen.h5ad")
    (tmp_path / "pairs.csv").write_text("gene;perturbation;distance\ngene3;P1T1;5\ngene4;P2T1;7\n")
    assert scident(f"{RUN} --no-model --pairs pairs.csv --moi low") == 0
    assert pd.read_csv("out/genes.csv")["gene"].tolist() == ["gene3", "gene4"]
    assert set(pd.read_csv("out/self_check.csv")["kind"]) == {"shuffled labels"}
    assert "Self-check: " in capsys.readouterr().out
    (tmp_path / "pairs.csv").write_text("gene,cause\ngene3,P1T1\n")
    assert "has: 'gene', 'cause'" in scident(f"{RUN} --no-model --pairs pairs.csv --overwrite")
