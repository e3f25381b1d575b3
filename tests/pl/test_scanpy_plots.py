"""scanpy's dot and matrix plots show the fold changes of the table of genes."""

import anndata
import numpy as np
import pytest
import scanpy as sc
from support import DESIGN, poisson_screen

from scident import tl
from scident.tl import _scanpy_slot

PLOTS = {"dot_color_df": sc.pl.rank_genes_groups_dotplot, "values_df": sc.pl.rank_genes_groups_matrixplot}
OPTIONS = {"key": "scident_genes", "values_to_plot": "logfoldchanges", "return_fig": True}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Two kinds of control, a target too small to test, unlabelled cells and a gene that is never seen."""
    labels = np.repeat(np.array(["control", "NT", "A", "B", "few", None]), [60, 60, 50, 50, 3, 20])
    adata = poisson_screen(labels, np.outer(labels == "A", np.arange(20) < 3), 20)
    adata.X[:, 19] = 0
    adata.var["gene_symbols"] = adata.var_names
    adata.var_names = [f"ENSG{j:011}" for j in range(20)]
    table = tl.genes(adata, DESIGN(control=["control", "NT"], size_factor_key="size"))
    path = tmp_path_factory.mktemp("slot") / "screen.h5ad"
    adata.write_h5ad(path)
    return anndata.read_h5ad(path), table


@pytest.mark.parametrize("attribute", PLOTS)
@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"var_names": ["ENSG00000000001", "ENSG00000000019"]},
        {"groups": ["A"], "n_genes": -2},
        {"n_genes": 2, "gene_symbols": "gene_symbols"},
        {"var_names": {"up": ["gene0"], "other": ["gene7"]}, "gene_symbols": "gene_symbols"},
    ],
)
def test_the_plots_show_the_tables_values(saved, attribute, arguments):
    adata, table = saved
    plot = PLOTS[attribute](adata, **OPTIONS, **arguments)
    plot.make_figure()
    drawn = getattr(plot, attribute)
    assert len(drawn) == 3
    assert not drawn.loc[adata.uns["scident_genes"]["params"]["reference"]].any()
    column = "gene" if "gene_symbols" in arguments else "gene_id"
    for target in "AB":
        changes = table[table["perturbation"] == target].set_index(column)["log2_fold_change"].to_dict()
        assert drawn.loc[target].tolist() == [changes.get(gene, 0) for gene in drawn.columns]


def test_the_groups_are_the_tested_targets_and_all_controls(saved):
    adata = saved[0]
    groups = adata.obs["scident_genes_group"]
    assert groups.value_counts(sort=False).tolist() == [50, 50, 120]
    assert (groups == "A").equals(adata.obs["perturbation"] == "A")
    leading = sc.get.rank_genes_groups_df(adata, "A", key="scident_genes")["names"].head(3)
    assert set(leading) == set(adata.var_names[:3])


def test_a_wide_screen_keeps_its_strongest_targets_and_a_second_run_replaces_the_first(monkeypatch):
    labels = np.repeat(["control", "A", "B", "C"], 50)
    adata = poisson_screen(labels, np.outer(labels == "B", np.arange(20) < 3), 20)
    tl.genes(adata, DESIGN())
    sc.pl.rank_genes_groups_dotplot(adata, **OPTIONS)
    monkeypatch.setattr(_scanpy_slot, "_SLOT_ENTRIES", 20)
    tl.genes(adata, DESIGN())
    assert sc.pl.rank_genes_groups_dotplot(adata, **OPTIONS).dot_color_df.index.tolist() == ["B", "control"]


def test_a_cell_with_several_targets_counts_for_none():
    labels = np.repeat(["control", "A", "B", "A+B"], 50)
    adata = poisson_screen(labels, n_genes=20)
    tl.genes(adata, DESIGN(moi="high"))
    assert adata.obs["scident_genes_group"].isna().tolist() == (labels == "A+B").tolist()
    sc.pl.rank_genes_groups_matrixplot(adata, **OPTIONS).make_figure()
