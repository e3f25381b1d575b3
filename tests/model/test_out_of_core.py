import gc
import tracemalloc

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from support import latents, poisson_screen, quick_model, set_up, untrained

from scident import io, metrics, pp, tl
from scident._rows import by_row, on_disk, read_rows, row_blocks
from scident.model import Frame


@pytest.fixture
def small_buffers(monkeypatch):
    monkeypatch.setattr("scident._screen._cells.BUFFER_ENTRIES", 40_000)


def stored(adata, path, **options):
    """Write the cells, and open them with their counts on disk."""
    adata.write_zarr(path) if path.suffix == ".zarr" else adata.write_h5ad(path, **options)
    return io.read_backed(path)


def by_guide(adata):
    """Sort the cells by label, with the controls last."""
    labels = adata.obs["perturbation"].astype(str)
    return adata[np.lexsort([labels, labels == "control"])].copy()


@pytest.mark.parametrize("name", ["screen.h5ad", "screen.zarr"])
@pytest.mark.parametrize("storage", [np.asarray, sparse.csr_matrix, sparse.csc_matrix])
def test_a_layer_on_disk_gives_the_fit_of_memory_and_is_copied_whole(screen, tmp_path, name, storage):
    counts = screen.X.toarray()
    screen.raw, screen.layers["counts"], screen.X = screen, storage(counts), storage(counts * 0.5)
    backed = stored(screen, tmp_path / name)
    assert on_disk(backed.X)
    assert on_disk(backed.layers["counts"])
    for adata in backed, screen:
        pp.select_genes(adata, n_top_genes=30, layer="counts")
        tl.embed(adata, quick_model(adata, setup={"layer": "counts"}))
    io.write_h5ad(backed, tmp_path / "copy.h5ad")
    copy = anndata.read_h5ad(tmp_path / "copy.h5ad")
    np.testing.assert_array_equal(copy.obsm["X_scident_salient"], screen.obsm["X_scident_salient"])
    for matrix in copy.X * 2, copy.layers["counts"], copy.raw.X:
        np.testing.assert_array_equal(sparse.csr_matrix(matrix).toarray(), counts)
    with pytest.raises(FileExistsError):
        io.write_h5ad(backed, tmp_path / "copy.h5ad")


def test_a_copy_is_written_in_several_blocks(screen, tmp_path, monkeypatch):
    monkeypatch.setattr("scident._rows._BLOCK_ENTRIES", 5000)
    screen.layers["by column"], screen.layers["dense"] = screen.X.tocsc(), screen.X.toarray()
    io.write_h5ad(stored(screen, tmp_path / "a.zarr"), tmp_path / "b.h5ad")
    copy = anndata.read_h5ad(tmp_path / "b.h5ad")
    for matrix in copy.X.toarray(), copy.layers["by column"].toarray(), copy.layers["dense"]:
        np.testing.assert_array_equal(matrix, screen.layers["dense"])


def test_small_matrices_can_be_loaded_after_all(screen, tmp_path):
    screen.layers["dense"] = screen.X.toarray()
    screen.write_h5ad(tmp_path / "screen.h5ad")
    adata = io.read_backed(tmp_path / "screen.h5ad", load_up_to=screen.X.nnz)
    assert (on_disk(adata.X), on_disk(adata.layers["dense"])) == (False, True)


@pytest.mark.filterwarnings("ignore::anndata.OldFormatWarning")
@pytest.mark.parametrize("storage", [np.asarray, sparse.csr_matrix])
def test_a_file_of_anndata_0_7_opens_and_is_copied(screen, tmp_path, storage):
    counts = screen.X.toarray()
    screen.X = storage(counts)
    screen.raw = screen
    screen.write_h5ad(tmp_path / "old.h5ad")
    with h5py.File(tmp_path / "old.h5ad", "r+") as file:
        for name in ["/", "raw", "layers", "obsm"] + ["X", "raw/X"] * (storage is np.asarray):
            file[name].attrs.clear()
    backed = io.read_backed(tmp_path / "old.h5ad")
    assert on_disk(backed.X)
    io.write_h5ad(backed, tmp_path / "copy.h5ad")
    copy = anndata.read_h5ad(tmp_path / "copy.h5ad")
    pd.testing.assert_frame_equal(copy.obs, screen.obs)
    for matrix in copy.X, copy.raw.X:
        np.testing.assert_array_equal(sparse.csr_matrix(matrix).toarray(), counts)


def test_a_file_of_something_else_is_refused(tmp_path):
    with h5py.File(tmp_path / "other.h5", "w") as file:
        file["matrix"] = [1, 2]
    with pytest.raises(ValueError, match="holds no AnnData"):
        io.read_backed(tmp_path / "other.h5")


@pytest.mark.parametrize("name", ["screen.h5ad", "screen.zarr"])
@pytest.mark.parametrize("storage", [np.asarray, sparse.csr_matrix])
def test_a_subset_of_cells_on_disk_can_be_copied(screen, tmp_path, name, storage):
    counts, kept = screen.X.toarray(), np.arange(screen.n_obs) % 3 > 0
    screen.X = screen.layers["counts"] = storage(counts)
    screen.raw = screen
    subset = stored(screen, tmp_path / name)[kept].copy()
    for matrix in subset.X, subset.layers["counts"], subset.raw.X:
        np.testing.assert_array_equal(sparse.csr_matrix(matrix).toarray(), counts[kept])


@pytest.mark.parametrize("storage", [sparse.csr_matrix, sparse.csr_array])
def test_rows_of_a_matrix_with_two_index_types_are_read_without_copying_it(storage, monkeypatch):
    monkeypatch.setattr("scident._rows._BLOCK_ENTRIES", 5000)
    counts = np.random.default_rng(0).poisson(2, (4000, 200)).astype(np.float32)
    matrix = storage(counts)
    matrix.indptr = matrix.indptr.astype(np.int64)
    tracemalloc.start()
    picked, first = read_rows(by_row(matrix), np.array([7, 3])), next(row_blocks(matrix))[1]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < matrix.indices.nbytes / 4
    np.testing.assert_array_equal(picked.toarray(), counts[[7, 3]])
    np.testing.assert_array_equal(first.toarray(), counts[:25])
    assert (matrix.indptr.dtype, matrix.indices.dtype) == (np.int64, np.int32)


def test_every_analysis_of_a_sorted_file_is_that_of_memory(fitted, tmp_path, request):
    adata, model = fitted

    def analyses(cells):
        return [
            Frame.fit(cells, perturbation_key="perturbation", control="control").means,
            tl.hits(cells, model),
            tl.genes(cells, model).set_index(["perturbation", "gene"]).sort_index(),
            tl.responders(cells, model).cells.loc[adata.obs_names],
            tl.programmes(cells, model).targets,
            pd.DataFrame(latents(model, cells, adata.obs_names[::-1])),
        ]

    expected = analyses(adata.copy())
    request.getfixturevalue("small_buffers")
    found = analyses(stored(by_guide(adata), tmp_path / "sorted.h5ad"))
    for pair in zip(found, expected, strict=True):
        pd.testing.assert_frame_equal(*pair, rtol=1e-4, atol=1e-5)


def test_training_through_small_buffers_on_a_sorted_file_finds_the_same_axes(fitted, tmp_path, small_buffers):
    adata, in_memory = fitted
    by_guide(adata).write_h5ad(tmp_path / "sorted.h5ad")
    backed = anndata.read_h5ad(tmp_path / "sorted.h5ad", backed="r")
    model = quick_model(backed, max_steps=1200, n_background_latent=6, n_salient_latent=6, n_hidden=64)
    held_out = adata[in_memory.validation_indices_]
    ours, theirs = (m.get_latent_representation(held_out)[:, :4] for m in (model, in_memory))
    assert not np.array_equal(ours, theirs)
    assert np.diag(np.corrcoef(ours.T, theirs.T), 4).min() > 0.98
    assert model.get_elbo(held_out, seed=0) == pytest.approx(in_memory.get_elbo(held_out, seed=0), rel=0.005)
    assert metrics.label_leakage(latents(model, adata)[:, :6], adata.obs["cell_type"]) > 0.95


@pytest.mark.slow
def test_the_counts_are_never_all_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr("scident._rows._BLOCK_ENTRIES", 2**19)
    monkeypatch.setattr("scident._screen._cells.BUFFER_ENTRIES", 2**19)
    monkeypatch.setattr("scident._frame._summary._SAMPLE_CELLS", 400)
    monkeypatch.setattr("scident._effects._response._SAMPLE_CELLS", 500)
    monkeypatch.setattr("scident._effects._shifts._SAMPLE_CELLS", 500)
    for module in "_frame._cell_types", "_effects._cell_types":
        monkeypatch.setattr(f"scident.{module}._SAMPLE_CELLS", 500)
    monkeypatch.setattr("scident._effects._cells._SAMPLE_CELLS", 500)
    monkeypatch.setattr("scident._effects._cells._SAMPLE_ENTRIES", 2**16)
    monkeypatch.setattr("scident._effects._cells._BLOCK_ENTRIES", 2**16)
    adata = poisson_screen(np.repeat(["a", "b", "c", "control"], 7000), n_genes=400)
    adata.X = sparse.csr_matrix(adata.X)
    backed = stored(adata, tmp_path / "screen.h5ad")

    def analyse(cells):
        pp.select_genes(cells, n_top_genes=390)
        model = quick_model(cells)
        gc.collect()  # Lightning's trainer is a cycle, which holds the buffers until Python next looks
        tl.embed(cells, model)
        tl.hits(cells, model)
        tl.genes(cells, model)

    analyse(adata[::50].copy())  # compiles the loops
    tracemalloc.start()
    analyse(backed)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.6 * 8 * adata.X.nnz


@pytest.mark.parametrize(
    ("shape", "n_targets", "message"),
    [
        ((40, 100_001), 1, "100,001 genes to model.*select_genes"),
        ((25_100, 2), 25_001, "25,001 perturbations"),
        ((5100, 50_000), 5001, "250,050,000 pairs of a perturbation and a gene"),
    ],
)
def test_a_screen_past_the_limits_is_refused_before_its_counts_are_read(shape, n_targets, message):
    adata = anndata.AnnData(sparse.csr_matrix(([-1.0], ([0], [0])), shape))
    adata.obs["perturbation"] = ["control"] * 20 + [f"t{k % n_targets}" for k in range(shape[0] - 20)]
    with pytest.raises(ValueError, match=message):
        set_up(adata)


def test_the_limit_is_on_modelled_genes(screen):
    wide = anndata.AnnData(sparse.hstack([screen.X, sparse.csr_matrix((400, 100_000))], "csr"), screen.obs)
    pp.select_genes(wide, n_top_genes=30)
    assert len(untrained(wide).get_var_names()) == 30
