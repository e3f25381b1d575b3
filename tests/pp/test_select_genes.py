import numpy as np
import pytest
import scanpy as sc
from scipy import sparse
from support import latents, quick_model

from scident.pp import select_genes


@pytest.mark.parametrize("storage", [np.asarray, sparse.csr_array, sparse.csc_matrix])
@pytest.mark.parametrize("batch_key", [None, "lane"])
def test_the_choice_is_scanpys_and_no_gene_is_lost(screen, storage, batch_key):
    expected = screen.copy()
    sc.pp.highly_variable_genes(expected, n_top_genes=20, flavor="seurat_v3", batch_key=batch_key)
    screen.layers["counts"] = storage(screen.X.toarray())
    sc.pp.log1p(screen)
    select_genes(screen, n_top_genes=20, layer="counts", batch_key=batch_key)
    assert screen.var["scident_selected"].tolist() == expected.var["highly_variable"].tolist()


def test_a_model_with_no_programmes_uses_only_the_marked_genes(screen):
    select_genes(screen, n_top_genes=20)
    subset = screen[:, screen.var["scident_selected"]].copy()
    size = {"size_factor_key": "depth"}
    screen.obs["depth"] = subset.obs["depth"] = np.ravel(screen.X.sum(axis=1))
    model = quick_model(screen, setup=size, salient_prior="standard")
    assert model.get_normalized_expression().columns.equals(subset.var_names)
    np.testing.assert_array_equal(
        latents(model), latents(quick_model(subset, setup=size, salient_prior="standard"))
    )


def test_named_genes_are_kept_and_a_small_panel_is_kept_whole(screen):
    select_genes(screen, n_top_genes=5)
    dull = screen.var_names[~screen.var["scident_selected"]][0]
    select_genes(screen, n_top_genes=5, keep=dull)
    assert screen.var["scident_selected"].sum() == 6
    assert screen.var.loc[dull, "scident_selected"]
    select_genes(screen)
    assert screen.var["scident_selected"].all()


def test_a_view_leaves_its_parent_unmarked(screen):
    view = screen[:300]
    select_genes(view, n_top_genes=20)
    assert view.var["scident_selected"].sum() == 20
    assert "scident_selected" not in screen.var


def test_bad_input_is_refused(screen):
    with pytest.raises(ValueError, match="'GENE1'"):
        select_genes(screen, keep=["GENE1"])
    sc.pp.log1p(screen)
    with pytest.raises(ValueError, match="not a raw count"):
        select_genes(screen)
