import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from support import poisson_screen

from scident import tl
from scident.datasets._cell_ranger import random_barcodes


def test_the_audit_counts_and_names_what_is_wrong():
    rows = [
        ("NT", "nt1", "a", 30),
        ("A", "a1", "a", 12),
        ("A", "a2", "b", 5),
        ("a ", "a1", "a", 2),
        ("8-Mar", None, "b", 20),
        ("unassigned", "x", "a", 10),
        ("", "", "a", 7),
    ]
    obs = pd.DataFrame([row[:3] for row in rows for _ in range(row[3])], columns=["target", "guide", "lane"])
    result = tl.audit(
        AnnData(obs=obs.rename(index=str)),
        perturbation_key="target",
        control="NT",
        batch_key="lane",
        guide_key="guide",
    )
    assert result.targets.loc["A"].tolist() == [17, 2, 2, 12, "ok"]
    assert result.targets.loc[["a", "8-Mar"], "status"].tolist() == ["few cells", "not estimable"]
    assert result.lanes.to_numpy().tolist() == [[30, 14, 17], [0, 25, 0]]
    assert result.guides.query("is_control")[["guide", "n_cells"]].to_numpy().tolist() == [["nt1", 30]]
    for text in (
        "not estimable: '8-Mar'",
        "no controls: 'A'",
        "10 controls: 'b'",
        "several labels: 'a1'",
        "targets: 'A', 'a'",
        "dates: '8-Mar'",
        "Unassigned: 17",
    ):
        assert text in str(result)


def test_trust_sees_what_is_in_a_block_and_nothing_else(fitted):
    adata, model = fitted[0].copy(), fitted[1]
    salient = model.get_latent_representation()
    adata.obs["echo"], adata.obs["barcode"] = salient[:, 0], adata.obs_names
    adata.obs["noise"] = np.random.default_rng(0).normal(size=adata.n_obs)
    table = tl.trust(adata, model, keys=["cell_type", "echo", "noise", "barcode"]).set_index(
        ["column", "block"]
    )
    assert table.index[table["status"] == "leak"].tolist() == [("echo", "salient")]
    assert table.loc[("cell_type", "background"), "accuracy"] > 0.95
    assert table.loc["noise", "variance"].max() < 0.03
    assert set(table.loc["barcode", "status"]) == {"few cells"}

    held_out = ~model.was_trained_on()
    cells = pd.DataFrame(model.get_latent_representation(representation_kind="background")[held_out])
    groups = cells.groupby(adata.obs["cell_type"].to_numpy()[held_out], observed=True)
    within = (groups.var().mul(groups.size() - 1, axis=0)).to_numpy().sum() / (len(cells) - 4)
    assert table.loc[("cell_type", "background"), "variance"] == pytest.approx(
        1 - within / cells.var().sum(), rel=1e-4
    )


def test_a_perturbation_in_the_background_is_a_leak_even_with_few_controls(fitted):
    adata, model = fitted[0].copy(), fitted[1]
    few = (adata.obs["cell_type"] == "A") & (np.arange(adata.n_obs) % 2 == 0)
    adata.obs["perturbation"] = np.where(few, "control", "P1T1")
    table = tl.trust(adata, model).set_index(["column", "block"])
    assert table.loc[("is perturbed", "background"), "status"] == "leak"
    assert table.loc[("is perturbed", "background"), "accuracy"] > 0.75


@pytest.mark.parametrize("batch_key", [None, "run"])
def test_barcode_endings_that_are_not_declared_are_pointed_out(batch_key):
    adata = poisson_screen(np.repeat(["control", "A"], 40)).copy()
    adata.obs["run"] = ["1", "2"] * 40
    barcodes = random_barcodes(80, np.random.default_rng(0))
    adata.obs_names = [name[:-1] + run for name, run in zip(barcodes, adata.obs["run"], strict=True)]
    result = tl.audit(adata, perturbation_key="perturbation", control="control", batch_key=batch_key)
    assert ("2 endings" in " ".join(result.concerns)) == (batch_key is None)
