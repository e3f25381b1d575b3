"""Short ways to read a report that is open in a browser."""

import base64
from urllib.parse import unquote

import pandas as pd

from scident import report


def look_up(page, text):
    page.fill("#search", text)
    return page.locator(".answer").all_inner_texts()


def table(page, name):
    return page.locator(f"main:visible [data-name={name}]").first


def cells(view):
    rows = view.locator("tr").evaluate_all("rows => rows.map(row => [...row.cells].map(c => c.textContent))")
    return pd.DataFrame(rows[1:], columns=rows[0])


def download(page, button):
    with page.expect_download() as started:
        button.click()
    return started.value.path()


def saved(page, name):
    return pd.read_csv(download(page, table(page, name).get_by_text("Download CSV")))


def drawings(page):
    sources = page.locator("main:visible img").evaluate_all("all => all.map(i => [i.alt, i.src])")
    return {
        name: base64.b64decode(text).decode() if "base64" in head else unquote(text)
        for name, source in sources
        for head, text in [source.split(",", 1)]
    }


def assert_fits(page):
    assert page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]
    assert page.locator(".table").evaluate_all("all => all.every(t => t.scrollWidth <= t.clientWidth)")


def written(results, folder):
    report.write(results, folder / "report.html")
    return folder / "report.html"
