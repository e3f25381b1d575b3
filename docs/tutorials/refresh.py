"""Run tutorials and store their outputs in them: python docs/tutorials/refresh.py NOTEBOOK...

The site shows the stored outputs, and runs nothing. The text describes them, so read it again afterwards.
"""

import argparse
import base64
import io
from collections.abc import Iterator, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

import nbclient
import nbformat
from nbformat import NotebookNode
from nbformat.v4 import new_code_cell, new_notebook
from PIL import Image

PROGRESS_BAR = "application/vnd.jupyter.widget-view+json"


def with_parameters(cells: list[NotebookNode], parameters: Mapping[str, object]) -> Iterator[NotebookNode]:
    """Yield the code cells. After the one tagged ``parameters``, add one that sets its names anew."""
    for cell in cells:
        if cell.cell_type == "code":
            yield cell
        if "parameters" in cell.metadata.get("tags", []):
            yield new_code_cell("\n".join(f"{name} = {value!r}" for name, value in parameters.items()))


def shrink(png: str) -> str:
    """Reduce a base64 image to 128 colours, to keep the notebook small."""
    image = Image.open(io.BytesIO(base64.b64decode(png))).convert("RGB")
    small = io.BytesIO()
    image.quantize(128, Image.Quantize.MAXCOVERAGE).save(small, "png", optimize=True)
    return base64.b64encode(small.getvalue()).decode()


def refresh(path: Path, parameters: Mapping[str, object]) -> None:
    """Run a notebook in an empty folder, and store its outputs. The parameters are not stored."""
    notebook = nbformat.read(path, as_version=4)
    running = new_notebook()
    running.cells = list(with_parameters(notebook.cells, parameters))
    with TemporaryDirectory() as folder:
        nbclient.execute(running, cwd=folder, record_timing=False, coalesce_streams=True)
    for number, cell in enumerate((cell for cell in notebook.cells if cell.cell_type == "code"), start=1):
        cell.execution_count = number
        cell.outputs = [output for output in cell.outputs if PROGRESS_BAR not in output.get("data", {})]
        for output in cell.outputs:
            if "execution_count" in output:
                output.execution_count = number
            if "image/png" in output.get("data", {}):
                output.data["image/png"] = shrink(output.data["image/png"])
    notebook.metadata.language_info = running.metadata.language_info
    nbformat.write(notebook, path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebooks", nargs="+", type=Path)
    parser.add_argument("--kang", type=Path, help="an h5ad of Kang et al. 2018, in place of the download")
    arguments = parser.parse_args()
    given = {"kang_file": str(arguments.kang.resolve())} if arguments.kang else {}
    for path in arguments.notebooks:
        refresh(path, given)
