import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import sync_playwright
from support import DESIGN, poisson_screen

from scident import analyse

HOSTILE = ["<img src=x onerror=alert(1)>", "$\\frac{$ & 遺伝子#", "</script>" + "long" * 30, "=1*1"]


@pytest.fixture(scope="session")
def results():
    """gene1 and its twin act alike, two others too, and the pair is less than the sum of its singles."""
    moved = {
        "gene1": [1, 10, 11, 12, 13],
        "twin": [10, 11, 12, 13],
        "B": [20, 21, 22, 23],
        HOSTILE[0]: [20, 21, 22, 23],
        "B+twin": [10, 11, 12, 13],
        HOSTILE[1]: [30, 31, 32, 33],
        HOSTILE[2]: [],
        HOSTILE[3]: [],
    }
    labels = np.repeat([*moved, "rare", "control"], [*[120] * len(moved), 4, 720])
    effect = np.array([-1.0 * np.isin(np.arange(60), moved.get(label, [])) for label in labels])
    effect[:, 59] = -np.inf
    rows = np.arange(len(labels))
    guide = [f"{label}_g{row % (6 if label == 'control' else 2)}" for row, label in enumerate(labels)]
    adata = poisson_screen(labels, effect, 60, lane=rows // 6 % 2, guide=guide)
    symbols = adata.var_names.to_series().replace({"gene30": "<b>gene</b>", "gene31": "$x^$"})
    adata.var = pd.DataFrame({"feature_name": symbols.to_numpy()}, [f"ENSG{j:011}" for j in range(60)])
    design = DESIGN(batch_key="lane", guide_key="guide", size_factor_key="size")
    return analyse(adata, design, train=False, modality="interference", progress=False)


@pytest.fixture(scope="session")
def folder(results, tmp_path_factory):
    path = tmp_path_factory.mktemp("results")
    results.write(path, title="<script>alert(2)</script>")
    return path


@pytest.fixture(scope="session")
def clean(results):
    """The same results, with nothing to be cautious of."""
    guides = replace(results.guides, guides=results.guides.guides.assign(flag=None))
    return replace(results, audit=replace(results.audit, concerns=[]), guides=guides)


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("neither chromium nor google-chrome is installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def visit(browser):
    """Open a report. The test fails if the page asks for another file, raises, or runs a name as code."""
    context = browser.new_context()
    events = []

    def open_page(path, width=1280):
        page = context.new_page()
        page.set_viewport_size({"width": width, "height": 800})
        page.on("request", lambda request: request.url == path.as_uri() or events.append(request.url))
        page.on("pageerror", lambda error: events.append(error))
        page.on("dialog", lambda dialog: (events.append(dialog.message), dialog.dismiss()))
        page.goto(path.as_uri())
        page.wait_for_selector("#search:enabled")
        return page

    yield open_page
    context.close()
    assert events == []
