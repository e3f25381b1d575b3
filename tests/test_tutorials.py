import jupytext
import nbclient
import pytest
from support import ROOT


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted((ROOT / "tutorials").glob("*.py")), ids=lambda path: path.stem)
def test_a_tutorial_runs_and_draws(path, tmp_path, monkeypatch):
    monkeypatch.setenv("SCIDENT_SMALL", "1")
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbclient.execute(jupytext.read(path), cwd=tmp_path, kernel_name="python3", timeout=600)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
