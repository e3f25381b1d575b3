import json
import subprocess
import sys

import numpy as np
import pytest
from support import DESIGN, poisson_screen, quick_model, untrained

from scident import Design, pl, tl
from scident.model import MOCOcVAE

WITHOUT_TORCH = """
import sys, anndata, scident
adata = anndata.read_h5ad(sys.argv[1])
design = scident.Design(perturbation_key="perturbation", control="control", size_factor_key="size")
for name in "audit", "genes", "responders", "interactions", "self_check":
    getattr(scident.tl, name)(adata, design)
assert scident.tl.hits(adata, design).loc["A", "status"] == "hit"
assert not {"torch", "scvi", "lightning"} & set(sys.modules)
"""


def test_the_tests_need_no_torch_and_work_on_four_features(tmp_path):
    labels = np.repeat(["control", "A", "B", "A+B"], 60)
    poisson_screen(labels, np.outer(labels == "A", [1, 0, 0, 0]), 4).write_h5ad(tmp_path / "four.h5ad")
    subprocess.run([sys.executable, "-c", WITHOUT_TORCH, tmp_path / "four.h5ad"], check=True)


def test_a_design_is_plain_data_and_a_model_carries_it(screen):
    design = DESIGN(batch_key="lane", categorical_covariate_keys="cell_type")
    assert Design.from_dict(json.loads(json.dumps(design.to_dict()))) == design
    MOCOcVAE.setup_anndata(screen, design)
    assert MOCOcVAE(screen).design.to_dict() == design.to_dict()
    with pytest.raises(ValueError, match="newer scident"):
        Design.from_dict(design.to_dict() | {"format_version": 99})
    with pytest.raises(ValueError, match="given twice"):
        MOCOcVAE.setup_anndata(screen, design, batch_key="lane")
    with pytest.raises(ValueError, match=r"'batchkey'.*one of: 'batch_key'"):
        untrained(screen, batchkey="lane")
    with pytest.raises(TypeError, match="trained MOCOcVAE"):
        tl.counterfactual(screen, design)


def test_the_heat_map_draws_no_lane_effect():
    labels = np.repeat(["control", "null", "real"], [800, 300, 300])
    lane = (labels == "null") | ((labels == "control") & (np.arange(1400) % 4 == 0))
    adata = poisson_screen(labels, np.outer(lane | (labels == "real"), np.arange(40) < 8), lane=lane)
    ax = pl.perturbation_axes(adata, quick_model(adata, setup={"batch_key": "lane"}))
    names = [label.get_text() for label in ax.get_yticklabels()]
    drawn = dict(zip(names, np.abs(ax.collections[0].get_array()).max(axis=1), strict=True))
    assert drawn["null"] < 0.1 * drawn["real"]


def test_a_stale_table_of_hits_is_refused_and_a_stale_slot_removed(screen):
    hits = tl.hits(screen, DESIGN())
    with pytest.raises(ValueError, match="computed on other cells"):
        tl.responders(screen[:300].copy(), DESIGN(), hits=hits)
    swapped = screen.copy()
    swapped.obs["perturbation"] = np.roll(screen.obs["perturbation"], 1)
    with pytest.raises(ValueError, match="other counts or labels"):
        tl.responders(swapped, DESIGN(), hits=hits)
    tl.responders(screen[::-1].copy(), DESIGN(), hits=hits)
    tl.genes(screen, DESIGN())
    few = screen[(screen.obs["perturbation"] == "control") | (np.arange(400) < 20)].copy()
    tl.genes(few, DESIGN())
    assert "scident_genes" not in few.uns
    screen.obs["perturbation"] = screen.obs["perturbation"].cat.rename_categories({"P1T1": "p1t1"})
    with pytest.raises(ValueError, match="'P1T1', which adata lacks"):
        tl.responders(screen, DESIGN(), hits=hits)


def test_the_slot_of_very_long_labels_can_be_saved(tmp_path):
    names = [f"site{k}".ljust(600, "x") for k in range(120)]
    adata = poisson_screen(np.r_[["control"] * 100, np.repeat(names, 10)], n_genes=5)
    tl.genes(adata, DESIGN())
    adata.write_h5ad(tmp_path / "long.h5ad")
    assert len(adata.uns["scident_genes"]["names"].dtype.names) > 50
