import anndata
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from scipy import sparse
from support import latents, quick_model, set_up

from scident.model import MOCOcVAE


def scaled(adata):
    adata.X = adata.X.toarray()
    sc.pp.scale(adata)


def one_lane_logged(adata):
    adata.X = adata.X.toarray()
    adata.X[-5:] = np.log1p(adata.X[-5:])


@pytest.mark.parametrize(
    "spoil", [sc.pp.log1p, lambda a: sc.pp.normalize_total(a, target_sum=1e6), scaled, one_lane_logged]
)
def test_normalised_values_are_refused_and_the_count_layer_is_named(screen, spoil):
    screen.layers["umis"] = screen.X.copy()
    spoil(screen)
    with pytest.raises(ValueError, match="layer='umis'"):
        set_up(screen)


def test_fractional_counts_are_opt_in(screen):
    screen.X = screen.X * 0.9
    with pytest.raises(ValueError, match="allow_fractional_counts"):
        set_up(screen)
    assert np.isfinite(quick_model(screen, setup={"allow_fractional_counts": True}).get_elbo())


def test_counts_normalised_after_setup_are_refused(screen):
    model = quick_model(screen)
    sc.pp.log1p(screen)
    with pytest.raises(ValueError, match="not a raw count"):
        model.get_latent_representation()


@pytest.mark.parametrize("value", [np.nan, np.inf, -1])
@pytest.mark.parametrize("storage", [np.asarray, sparse.csr_matrix, sparse.csc_matrix])
def test_a_bad_count_is_located(screen, value, storage):
    dense = screen.X.toarray()
    dense[317, 41] = value
    screen.X = storage(dense)
    with pytest.raises(ValueError, match="cell 'cell317' and gene 'gene41'"):
        set_up(screen)


@pytest.mark.parametrize(
    "argument", ["batch_key", "size_factor_key", "categorical_covariate_keys", "continuous_covariate_keys"]
)
def test_a_missing_covariate_value_is_located(screen, argument):
    screen.obs["extra"] = np.where(np.arange(400) == 7, np.nan, 1.0)
    with pytest.raises(ValueError, match=rf"{argument}='extra'.*'cell7'"):
        set_up(screen, **{argument: "extra"})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"control": "Control"}, "closest are: 'control'"),
        ({"control": []}, "control is empty"),
        ({"perturbation_key": "pertubation"}, "which has: 'perturbation'"),
        ({"layer": "counts"}, "layer='counts' is not in adata.layers"),
        ({"batch_key": "perturbation"}, "two roles"),
        ({"size_factor_key": "log_depth"}, "not of their logarithm"),
        ({"continuous_covariate_keys": ["cell_type"]}, "needs a finite number"),
        ({"perturbation_key": "lane", "control": ["a", "b"]}, "400 control and 0 perturbed"),
    ],
)
def test_wrong_arguments_name_their_cause(screen, arguments, message):
    screen.obs["log_depth"] = np.linspace(-1, 1, 400)
    with pytest.raises(ValueError, match=message):
        set_up(screen, **arguments)


def test_controls_spelled_in_two_cases_are_ambiguous(screen):
    screen.obs["perturbation"] = screen.obs["perturbation"].cat.rename_categories({"P1T1": "Control"})
    with pytest.raises(ValueError, match="'Control', which differs"):
        set_up(screen)


@pytest.mark.parametrize(
    ("spell", "control"),
    [
        (lambda p: p, False),
        (lambda p: p.astype(int), 0),
        (lambda p: p.astype(float), "0"),
        (lambda p: p.astype("Int64"), np.int64(0)),
        (
            lambda p: p.map({False: " NT", True: "hit "}).where(
                np.arange(400) % 2 > 0, p.map({False: "NT", True: "hit"})
            ),
            "NT",
        ),
        (lambda p: pd.Categorical(p.map({False: "NT", True: "hit"}), ["unused", "hit", "NT"]), ["NT"]),
    ],
)
def test_labels_as_users_store_them_give_the_same_fit(screen, spell, control):
    perturbed = screen.obs["perturbation"] != "control"
    screen.obs["clean"], screen.obs["typed"] = np.where(perturbed, "hit", "control"), spell(perturbed)
    clean = quick_model(screen.copy(), setup={"perturbation_key": "clean"})
    typed = quick_model(screen, setup={"perturbation_key": "typed", "control": control})
    np.testing.assert_array_equal(latents(typed), latents(clean))
    assert len(typed.report().perturbations) == 2


def test_several_control_labels_are_all_controls(screen):
    model = quick_model(screen, setup={"control": ["control", "P2T1"]})
    effect = (
        (model.get_normalized_expression() - model.get_normalized_expression(as_control=True))
        .abs()
        .sum(axis=1)
    )
    assert set(screen.obs["perturbation"][effect == 0]) == {"control", "P2T1"}


@pytest.mark.parametrize("missing", [np.nan, "", "nan", "NA"])
def test_unlabelled_cells_are_counted_left_out_and_embedded(screen, caplog, missing):
    screen.obs["perturbation"] = screen.obs["perturbation"].astype(object).mask(np.arange(400) < 30, missing)
    model = quick_model(screen)
    assert "30 of 400 cells have no label" in caplog.text
    assert sorted([*model.train_indices, *model.validation_indices]) == list(range(30, 400))
    assert np.isfinite(latents(model)[:30]).all()
    own, without = (
        model.get_normalized_expression(indices=range(30), as_control=flag) for flag in (False, True)
    )
    assert (own != without).any(axis=1).all()


def test_repeated_gene_names_are_refused(screen):
    screen.var_names = ["gene1", *screen.var_names[1:]]
    with pytest.raises(ValueError, match=r"'gene1'.*var_names_make_unique"):
        set_up(screen)


def shuffled_entries(dense):
    """CSR with unsorted columns, each count split over two entries."""
    tidy = sparse.csr_matrix(dense[:, ::-1])
    values = np.c_[tidy.data - 1, np.ones(tidy.nnz, np.float32)].ravel()
    return sparse.csr_matrix(
        (values, np.repeat(dense.shape[1] - 1 - tidy.indices, 2), 2 * tidy.indptr), dense.shape
    )


@pytest.mark.parametrize(
    "storage",
    [
        np.asarray,
        np.asfortranarray,
        sparse.csc_matrix,
        sparse.csr_array,
        sparse.csc_array,
        shuffled_entries,
        lambda x: x.astype(np.uint16),
        lambda x: sparse.csr_matrix(x, dtype=np.int64),
        lambda x: sparse.csr_matrix(x, dtype=np.float64),
    ],
)
def test_any_storage_gives_the_same_fit_and_is_left_alone(screen, storage):
    expected, dense = latents(quick_model(screen.copy())), screen.X.toarray()
    stored = screen.layers["counts"] = storage(dense)
    before, obs = stored.copy(), screen.obs.copy()
    screen.X = None
    np.testing.assert_array_equal(latents(quick_model(screen, setup={"layer": "counts"})), expected)
    assert screen.layers["counts"] is stored
    np.testing.assert_array_equal(*(m.data if sparse.issparse(m) else m for m in (stored, before)))
    pd.testing.assert_frame_equal(screen.obs, obs)


@pytest.mark.parametrize("storage", [np.asarray, sparse.csr_matrix, sparse.csc_matrix])
def test_a_backed_file_gives_the_same_fit(screen, tmp_path, storage):
    screen.X = storage(screen.X.toarray())
    screen.write_h5ad(tmp_path / "screen.h5ad")
    backed, in_memory = (
        quick_model(anndata.read_h5ad(tmp_path / "screen.h5ad", backed="r")),
        quick_model(screen),
    )
    np.testing.assert_array_equal(*(latents(m, indices=[9, 3, 7, 3]) for m in (backed, in_memory)))


def test_a_view_works_and_its_parent_is_unchanged(screen):
    before = screen.copy()
    np.testing.assert_array_equal(
        latents(quick_model(screen[:300])), latents(quick_model(before[:300].copy()))
    )
    assert not screen.uns
    pd.testing.assert_frame_equal(screen.obs, before.obs)
    assert (screen.X != before.X).nnz == 0


def test_setting_up_a_copy_leaves_the_original_registered(screen):
    set_up(screen)
    set_up(screen.copy(), control="P1T1")
    assert MOCOcVAE(screen).design.control == ["control"]


@pytest.mark.slow
def test_a_lane_without_controls_is_confounded(screen):
    screen.obs["lane"] = np.where(screen.obs["perturbation"] == "P1T1", "alone", "shared")
    with pytest.warns(UserWarning, match="Confounded.*'lane' with 'P1T1'"):
        report = quick_model(screen, setup={"batch_key": "lane"}).report()
    assert report.perturbations.query("status == 'not estimable'").index.tolist() == ["P1T1"]
    assert "Not estimable: 'P1T1'" in str(report)


def test_a_target_with_two_cells_gets_a_status(screen):
    screen.obs["perturbation"] = screen.obs["perturbation"].astype(str).mask(np.arange(400) < 2, "rare")
    assert quick_model(screen).report().perturbations.loc["rare"].tolist() == [2, "few cells"]


@pytest.mark.parametrize("size_factor_key", [None, "depth"])
def test_empty_cells_and_genes_stay_aligned_and_finite(screen, size_factor_key):
    dense = screen.X.toarray()
    dense[5], dense[:, 9] = 0, 0
    screen.X, screen.obs["depth"] = dense, dense.sum(axis=1)
    model = quick_model(screen, setup={"size_factor_key": size_factor_key})
    outputs = latents(model), model.get_normalized_expression(), model.get_elbo(return_mean=False)
    for values in *outputs, model.posterior_predictive_sample().todense():
        assert len(values) == 400
        assert np.isfinite(np.asarray(values)).all()


def test_the_setup_can_be_viewed_with_labels_as_text(screen, capsys):
    screen.obs["perturbation"] = screen.obs["perturbation"].cat.rename_categories({"P1T1": "[/bold]"})
    quick_model(screen).view_registry()
    assert "[/bold]" in capsys.readouterr().out
