"""The model knows its training cells, whatever is done to the data afterwards."""

import anndata
import numpy as np
import pytest
from support import poisson_screen, quick_model, set_up, train

from scident import tl
from scident.model import MOCOcVAE

N_CELLS = 1200
ORDER = np.random.default_rng(0).permutation(N_CELLS)


def make_screen(kind, seed=0):
    """Screens of any seed have the same names and labels. In a sparse one, most cells have equal counts."""
    labels = np.resize(["control", "A", "B", "C"], N_CELLS)
    effects = np.outer(labels == "A", np.arange(12) < 3)
    return poisson_screen(labels, effects + (-3.5 if kind == "sparse" else 2), n_genes=12, seed=seed)


@pytest.fixture(scope="module", params=["deep", "sparse"])
def case(request):
    model = quick_model(make_screen(request.param))
    return request.param, model, np.isin(np.arange(N_CELLS), model.train_indices_)


def zero_a_gene(adata):
    adata.X[:, -1] = 0


def thin(adata):
    adata.X = np.random.default_rng(0).binomial(adata.X.astype(int), 0.5).astype(np.float32)


def rename(adata):
    adata.obs_names = adata.obs_names + "-1"


def relabel(adata):
    adata.obs["perturbation"] = adata.obs["perturbation"].map({"control": "control", "A": "B", "B": "D"})


def unlabel(adata):
    del adata.obs["perturbation"]


def changed(kind, changes):
    adata = make_screen(kind)
    for change in changes:
        change(adata)
    return adata


@pytest.mark.parametrize("rows", [slice(None), ORDER, ORDER[:600]], ids=["in order", "shuffled", "subset"])
@pytest.mark.parametrize("changes", [[], [zero_a_gene], [thin], [relabel], [unlabel], [thin, relabel]])
def test_cells_that_keep_their_names_are_recognised(case, changes, rows):
    kind, model, trained = case
    np.testing.assert_array_equal(model.was_trained_on(changed(kind, changes)[rows]), trained[rows])


@pytest.mark.parametrize("changes", [[], [zero_a_gene], [thin], [relabel]])
def test_renamed_cells_that_keep_their_order_are_recognised(case, changes):
    kind, model, trained = case
    np.testing.assert_array_equal(model.was_trained_on(changed(kind, [rename, *changes])), trained)


@pytest.mark.parametrize("rows", [ORDER, ORDER[:600], ORDER[:5]], ids=["shuffled", "subset", "few"])
@pytest.mark.parametrize("changes", [[], [relabel]])
def test_no_renamed_and_moved_training_cell_is_held_out(case, changes, rows):
    kind, model, trained = case
    found = model.was_trained_on(changed(kind, [rename, *changes])[rows])
    assert found[trained[rows]].all()
    if kind == "deep":
        np.testing.assert_array_equal(found, trained[rows])


def test_cells_that_may_be_edited_training_cells_are_not_held_out(case, caplog):
    kind, model, trained = case
    adata = changed(kind, [rename])
    adata.X[:100, 0] += 50
    assert model.was_trained_on(adata[ORDER])[trained[ORDER]].all()
    assert "names and counts have both changed" in caplog.text


@pytest.mark.parametrize("kind", ["deep", "sparse"])
def test_barcodes_are_recognised_after_counts_are_corrected_and_samples_merged(kind):
    barcodes = ["".join(bases) for bases in np.random.default_rng(0).choice(list("ACGT"), (N_CELLS, 16))]
    adata = make_screen(kind)
    adata.obs_names = [f"{barcode}-1" for barcode in barcodes]
    model = quick_model(adata)
    corrected = changed(kind, [thin])
    other = make_screen(kind, seed=1)
    corrected.obs_names = other.obs_names = [f"sample1_{barcode}" for barcode in barcodes]
    rows = ORDER[:600]
    np.testing.assert_array_equal(model.was_trained_on(corrected[rows]), model.was_trained_on()[rows])
    assert not model.was_trained_on(other[rows]).any()


def test_a_new_screen_is_new_whatever_its_names(case):
    kind, model, trained = case
    new = make_screen(kind, seed=1)
    assert not model.was_trained_on(new).any()
    rename(new)
    assert not model.was_trained_on(new).any()
    both = anndata.concat([make_screen(kind), new])
    np.testing.assert_array_equal(model.was_trained_on(both), np.r_[trained, np.zeros(N_CELLS, bool)])


def test_equal_counts_do_not_make_a_held_out_cell_a_training_cell(shared):
    adata = shared("norman2019_23genes.h5ad")
    adata = adata[np.random.default_rng(0).permutation(adata.n_obs)[:8000]].copy()
    adata.obs["perturbation"] = np.resize(["control", "A"], adata.n_obs)
    model = quick_model(adata[:4000].copy())
    np.testing.assert_array_equal(np.flatnonzero(model.was_trained_on(adata)), model.train_indices_)


def test_identity_does_not_depend_on_the_size_factor():
    adata = make_screen("deep")
    model = quick_model(adata, setup={"size_factor_key": "size"})
    other = changed("deep", [rename])[ORDER].copy()
    other.obs["size"] = 2.0
    np.testing.assert_array_equal(model.was_trained_on(other), model.was_trained_on()[ORDER])


@pytest.mark.slow
def test_a_query_on_fewer_genes_knows_the_cells_of_its_reference(fitted):
    adata, model = fitted
    query = MOCOcVAE.load_query_data(adata[:, : adata.n_vars * 3 // 4].copy(), model)
    np.testing.assert_array_equal(query.was_trained_on(), model.was_trained_on())
    assert query.train_indices is None


def test_the_positions_follow_the_cells(screen, tmp_path):
    model = quick_model(screen, training={"indices": range(350)})
    parts = ("train_indices", "validation_indices", "test_indices")
    names = {part: set(screen.obs_names[getattr(model, part)]) for part in parts}
    model.save(tmp_path)
    loaded = MOCOcVAE.load(tmp_path, screen[::-2].copy())
    replaced = MOCOcVAE.load(tmp_path, screen.copy())
    replaced.adata = screen[100:].copy()
    screen._inplace_subset_obs(np.arange(400) % 3 > 0)
    for found in loaded, replaced, model:
        present = found.adata.obs_names
        for part in parts:
            assert set(present[getattr(found, part)]) == names[part] & set(present)
    np.testing.assert_array_equal(MOCOcVAE.load(tmp_path).train_indices, model.train_indices_)


def test_training_on_with_another_split_is_announced_and_remembered(screen, caplog):
    model = quick_model(screen)
    first = model.train_indices
    train(model, max_steps=5)
    assert len(model.splits_) == 1
    assert not caplog.text
    screen.X = screen.X * 2
    train(model, max_steps=5)
    assert "has already trained on" in caplog.text
    assert set(np.flatnonzero(model.was_trained_on())) == {*first, *model.train_indices}


@pytest.mark.filterwarnings("ignore:Confounded design")
def test_the_report_agrees_with_the_audit_and_the_hits():
    # Controls are in both lanes and both donors, but not in donor y of lane a.
    groups = [("control", "a", "x"), ("control", "b", "y"), ("A", "a", "x"), ("B", "a", "y"), ("C", "b", "y")]
    labels, lanes, donors = np.repeat(groups, 60, axis=0).T
    adata = poisson_screen(labels, lane=lanes, donor=donors)
    set_up(adata, batch_key="lane", categorical_covariate_keys=["donor"])
    adata._inplace_subset_obs(np.arange(adata.n_obs) < 243)
    model = train(MOCOcVAE(adata, seed=0), max_steps=10)

    report = model.report().perturbations.drop("control")
    assert report["status"].to_dict() == {"A": "ok", "B": "not estimable", "C": "few cells"}
    assert report["n_cells"].to_dict() == {"A": 60, "B": 60, "C": 3}
    audit = tl.audit(adata, model).targets
    assert audit[["n_cells", "status"]].to_dict() == report.to_dict()
    hits = tl.hits(adata, model)["status"]
    assert hits[["B", "C"]].tolist() == ["not estimable", "few cells"]
    assert hits["A"] not in ("not estimable", "few cells")
