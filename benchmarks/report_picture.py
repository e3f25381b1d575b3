"""Make docs/report.png, the top of the report for the screen of Papalexi et al. 2021.

    python benchmarks/report_picture.py papalexi2021_sceptre.h5ad

It needs playwright and chromium.
"""

import io
import shutil
import sys
import tempfile
from pathlib import Path

import anndata
from PIL import Image
from playwright.sync_api import sync_playwright

import scident

PICTURE = Path(__file__).resolve().parents[1] / "docs" / "report.png"


def main(data):
    design = scident.Design(
        perturbation_key="perturbation", control="control", batch_key="replicate", guide_key="guide"
    )
    results = scident.analyse(anndata.read_h5ad(data), design, train=False, modality="knockout")
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        path = Path(folder) / "report.html"
        scident.report.write(results, path, title="Papalexi et al. 2021")
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1100, "height": 1150})
        page.goto(path.as_uri())
        page.wait_for_selector("#search:enabled")
        Image.open(io.BytesIO(page.screenshot())).convert("RGB").quantize(128).save(PICTURE, optimize=True)


if __name__ == "__main__":
    main(sys.argv[1])
