"""The tutorials' code runs in this process, which saves four kernels their imports and compilation."""

import re
import tempfile

import nbformat
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot as plt
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook
from refresh import refresh, with_parameters
from support import ROOT

import scident

TUTORIALS = sorted((ROOT / "docs" / "tutorials").glob("*.ipynb"))
each_tutorial = pytest.mark.parametrize("path", TUTORIALS, ids=lambda path: path.stem)


def write_study(path):
    """Write a small study with the columns of Kang et al., and the genes that the tutorial names."""
    adata = scident.datasets.demo_screen(n_cells=2000)
    adata = adata[adata.obs["programme"].isin(["control", "P1"])].copy()
    adata.obs["perturbation"] = adata.obs["programme"].cat.rename_categories({"P1": "IFNB"})
    adata.obs["donor"] = np.arange(adata.n_obs) % 4
    common = adata.var_names[np.argsort(-adata.X.getnnz(axis=0))]
    names = dict(zip(common, ["ISG15", "IFIT3", "CXCL10", "IL1B", "B2M"], strict=False))
    adata.var = adata.var.rename(index=names)
    scident.io.write_h5ad(adata, path)


@pytest.mark.slow
@each_tutorial
def test_each_cell_runs_and_draws_as_many_figures_as_it_shows(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(plt, "show", lambda: None)
    write_study("kang.h5ad")
    cells = nbformat.read(path, as_version=4).cells
    names = {}
    plt.close("all")
    with pd.option_context("display.float_format", None):
        for cell in with_parameters(cells, {"kang_file": "kang.h5ad", "max_steps": 100}):
            exec(cell.source, names)
            drawn = plt.get_fignums()
            for number in drawn:
                plt.figure(number).draw_without_rendering()
            plt.close("all")
            shown = [output for output in cell.outputs if "image/png" in output.get("data", {})]
            assert len(drawn) == len(shown), cell.source


@each_tutorial
def test_the_stored_outputs_are_one_clean_run(path):
    cells = [cell for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    for output in (output for cell in cells for output in cell.outputs):
        assert output.output_type != "error"
        assert output.get("name") != "stderr"
        assert set(output.get("data", {})) <= {"text/plain", "text/html", "image/png"}
        text = output.get("text") or output.data["text/plain"]
        assert not re.search(r"(?<![\w.])/\w+/|\r", text), "a path or a progress bar"


def test_the_tutorials_stay_small():
    assert 0 < sum(path.stat().st_size for path in TUTORIALS) < 1_500_000


@pytest.mark.slow
def test_refreshing_stores_the_outputs_and_not_the_parameters(tmp_path):
    path = tmp_path / "example.ipynb"
    parameters = new_code_cell("size = 1", metadata={"tags": ["parameters"]})
    nbformat.write(
        new_notebook(cells=[new_markdown_cell("Text"), parameters, new_code_cell("2 * size")]), path
    )
    refresh(path, {"size": 21})
    cells = nbformat.read(path, as_version=4).cells
    assert [cell.source for cell in cells] == ["Text", "size = 1", "2 * size"]
    assert cells[-1].execution_count == 2
    assert cells[-1].outputs[0].data["text/plain"] == "42"
