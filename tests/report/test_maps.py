"""The maps of the cells in the page, and what the page says of where targets act."""

import numpy as np
import pytest
from browsing import assert_fits, cells, look_up, table
from support import DESIGN, poisson_screen

from scident import analyse

pytestmark = pytest.mark.slow

LOCAL = "<b>local</b>"
COLOURED = """canvas => {
    const bytes = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data;
    const isColoured = (red, i) => i % 4 === 0 && bytes[i + 3] === 255 && Math.abs(red - bytes[i + 2]) > 20;
    return bytes.filter(isColoured).length;
}"""


def test_the_page_maps_the_cells_and_says_where_each_target_acts(visit, tmp_path):
    rng = np.random.default_rng(0)
    labels = np.repeat([LOCAL, "moved", "control"], [250, 150, 400])
    rare = rng.random(800) < 0.25
    effect = np.outer(rng.normal(0.9 * (labels == "moved")), np.repeat([0.4, -0.4, 0], [15, 15, 70]))
    effect[:, 30:45] += 1.2 * rare[:, None]
    effect[:, 60:70] += (rare & (labels == LOCAL))[:, None]
    adata = poisson_screen(labels, effect, 100, lane=np.arange(800) % 2)
    results = analyse(adata, DESIGN(batch_key="lane"), max_steps=200, fdr=0.01, progress=False)
    results.write(tmp_path)
    assert f"depends on the cell for 1 of 2 tested perturbations: {LOCAL} (typical" in results.summary()
    assert "1 perturbation moved cells along a gradient of the controls: moved (toward" in results.summary()
    assert results.adata.obsm["X_scident_salient_map"].shape == (800, 2)

    page = visit(tmp_path / "report.html", 1000)
    assert_fits(page)
    assert page.locator("#model-verdict").inner_text().startswith("Use the model with care. ")
    assert cells(table(page, "heterogeneity"))["status"].tolist()[0] == "depends on the cell"
    colour, target = page.locator("#maps select").all()
    offered = colour.locator("option").all_inner_texts()
    assert {"target", "cell type", "lane", "responder class", f"where {LOCAL} acts"} <= set(offered)
    assert any(name.startswith("programme salient_1") for name in offered)
    canvas = page.locator("#maps canvas").first
    everyone = canvas.evaluate(COLOURED)
    target.select_option("moved")
    assert 0 < canvas.evaluate(COLOURED) < everyone / 2
    assert page.locator("#maps .legend span").all_inner_texts() == ["moved", "others"]

    look_up(page, LOCAL)
    assert page.locator("#lookup .legend").inner_text().startswith("predicted")
    assert set(cells(table(page, "heterogeneity_markers"))["gene"]) <= {f"gene{j}" for j in range(30, 45)}
