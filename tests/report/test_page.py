import base64
import re
import shutil

import numpy as np
import pytest
from playwright.sync_api import sync_playwright
from support import poisson_screen, quick_model

from scident import Design, analyse, report, tl

HOSTILE = ["<img src=x onerror=alert(1)>", "$\\frac{$ & 遺伝子", "</script>" + "long" * 30]


pytestmark = pytest.mark.slow


def results(n_targets, n_cells, effect, trained=True):
    names = [*HOSTILE, *(f"T{k}" for k in range(3, n_targets))]
    names[-1] = names[-1] if n_targets == 3 else "T3+T4"
    code = np.r_[np.full(600, -1), np.repeat(np.arange(n_targets), n_cells)]
    moved = (np.arange(40) // 8 == code[:, None] % 4) & ((code >= 0) & (code % 5 < 3))[:, None]
    rows = np.arange(len(code))
    adata = poisson_screen(
        np.array([*names, "control"])[code], effect * moved, lane=rows % 2, guide=rows % 600 // 100
    )
    adata.var_names = ["<b>gene</b>", "$x^$", *adata.var_names[2:]]
    keys = {"batch_key": "lane", "guide_key": "guide" if n_targets == 3 else None}
    if not trained:
        design = Design(perturbation_key="perturbation", control="control", size_factor_key="size", **keys)
        return analyse(adata, design, train=False)
    model = quick_model(adata, max_steps=150, n_salient_latent=5, setup={"size_factor_key": "size", **keys})
    hits = tl.hits(adata, model, control_guides=True)
    return report.Results(
        model,
        tl.audit(adata, perturbation_key="perturbation", control="control", **keys),
        hits,
        tl.genes(adata, model),
        tl.responders(adata, model, hits=hits),
        tl.programmes(adata, model, hits=hits),
        tl.interactions(adata, model),
        tl.trust(adata, model),
    )


@pytest.fixture(
    scope="module",
    params=[(3, 100, 0.8), (3, 100, 0), (3000, 10, 0.8), (3, 100, 0.8, False)],
    ids=["3", "null", "3000", "no model"],
)
def written(request, tmp_path_factory):
    path, found = tmp_path_factory.mktemp("report") / "report.html", results(*request.param)
    report.write(found, path, title="<script>alert(2)</script>")
    return path, found


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("neither chromium nor google-chrome is installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.mark.parametrize("width", [1280, 360])
def test_the_page_is_legible_and_needs_nothing_else(browser, written, width):
    path, found = written
    page, events = browser.new_page(viewport={"width": width, "height": 800}), []
    page.on("request", lambda request: request.url == path.as_uri() or events.append(request.url))
    page.on("pageerror", lambda error: events.append(error))
    page.on("dialog", lambda dialog: (events.append(dialog.message), dialog.dismiss()))
    page.goto(path.as_uri())
    assert events == []
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    first = page.locator("#findings li").first
    assert first.bounding_box()["y"] < 400
    assert first.inner_text().startswith(
        f"{(found.hits['status'] == 'hit').sum():,} of {len(found.audit.targets):,} "
    )

    images = page.eval_on_selector_all(
        "img", "all => all.map(i => [i.src, i.naturalWidth, i.width, i.height])"
    )
    assert len(images) >= 5
    for source, natural_width, shown_width, height in images:
        svg = base64.b64decode(source.partition(",")[2]).decode()
        scale = shown_width / float(re.search(r'viewBox="0 0 ([\d.]+)', svg)[1])
        assert natural_width > 0
        assert height < 800
        assert min(map(float, re.findall(r"font(?:-size)?:[^;]*?([\d.]+)px", svg))) * scale >= 10

    names = page.locator("#targets-table tbody th").all_text_contents()
    assert sorted(names) == sorted(found.audit.targets.index)
    assert (
        page.locator("#targets-table thead th").count()
        == page.locator("#targets-table tbody tr").first.locator("th, td").count()
    )
    page.fill("#filter", "ONERROR")
    assert page.locator("#targets-table tbody tr:visible th").all_text_contents() == HOSTILE[:1]
    page.close()


def test_a_report_is_not_replaced_unasked_and_says_when_nothing_happened(written):
    path, found = written
    with pytest.raises(FileExistsError):
        report.write(found, path)
    is_null = not (found.hits["status"] == "hit").any()
    assert ("There is no salient signal" in " ".join(found.cautions())) == is_null
    assert ("The largest effects" in path.read_text(encoding="utf-8")) != is_null
