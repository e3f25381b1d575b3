"""Targets find their own genes by symbol, by identifier, and by the identifier that a table gives them."""

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot as plt
from scipy import sparse
from support import DESIGN, poisson_screen

from scident import analyse, pl, tl
from scident.datasets._cell_ranger import REFERENCE, write_outs
from scident.io import read_screen

IDS = [f"ENSG{j:011}" for j in range(40)]


def knocked_down(targets):
    """The first three targets lower gene1, gene2 and gene3."""
    labels = np.repeat(["control", *targets], 60)
    adata = poisson_screen(
        labels, -2 * np.eye(len(targets) + 1, 40).repeat(60, axis=0) * np.isin(IDS, IDS[1:4])
    )
    adata.var["gene_ids"] = [f"{name}.7" for name in IDS]
    return adata


@pytest.mark.parametrize("column", ["gene_ids", "gene_id", "ensembl_id"])
def test_identifiers_of_any_version_find_their_genes_and_the_other_targets_are_listed(column):
    adata = knocked_down([IDS[1], f"{IDS[2]}.12", "GENE3", "gene4.1", "enhancer"])
    adata.var = adata.var.rename(columns={"gene_ids": column})
    results = analyse(adata, DESIGN(), train=False, progress=False)
    assert results.guides.targets["own_gene"].dropna().tolist() == ["gene1", "gene2", "gene3"]
    assert "name no gene of the data, and so have no own gene: 'enhancer', 'gene4.1'." in str(results.audit)
    ax = pl.guides(results.guides)
    labels = [label.get_text() for label in ax.get_yticklabels()]
    plt.close(ax.figure)
    assert sorted(label.split()[0] for label in labels) == ["GENE3", "gene1", "gene2"]


@pytest.mark.parametrize("source", ["reference", "table", "two lanes"])
def test_the_identifier_in_a_table_of_guides_gives_an_alias_its_gene(tmp_path, source):
    targets = [IDS[1], "c-Myc", "gene9", "c-Myc_enhancer"]
    adata = knocked_down(targets)
    adata.obsm["guide_counts"] = sparse.csr_matrix(np.eye(5).repeat(60, axis=0) * 30)
    adata.uns = {"guide_names": [f"g{k}" for k in range(5)], "guide_targets": ["control", *targets]}
    lanes = [tmp_path / name / "outs" for name in ["a", "b"][: 1 + (source == "two lanes")]]
    for outs, cells in zip(lanes, np.arange(300).reshape(-1, len(lanes)).T, strict=True):
        write_outs(adata[cells].copy(), outs)
        table = pd.read_csv(outs / REFERENCE).assign(target_gene_id=["Non-Targeting", *IDS[1:4], IDS[2]])
        table.to_csv(tmp_path / "guides.csv" if source == "table" else outs / REFERENCE, index=False)
    read = read_screen(lanes, guides=tmp_path / "guides.csv" if source == "table" else None)
    assert list(read.uns["guide_targets"][1:]) == ["gene1", *targets[1:]]
    read.obs["perturbation"] = read.uns["guide_targets"][read.obsm["guide_counts"].argmax(axis=1).A1]
    read.write_h5ad(tmp_path / "saved.h5ad")
    for cells in read, read_screen(tmp_path / "saved.h5ad"):
        found = tl.guides(cells, DESIGN(control="Non-Targeting")).targets["own_gene"].to_dict()
        assert found == {"gene1": "gene1", "c-Myc": "gene2", "gene9": "gene3", "c-Myc_enhancer": "gene2"}
