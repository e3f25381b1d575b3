import errno
import re
import signal
from contextlib import contextmanager

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from scipy import sparse
from support import ROOT

from scident import io
from scident._files import new_file, staged, write_workbook
from scident.linear import ContrastivePCA

CELLS = ["a", "b", "c"]
NOISE = np.random.default_rng(0).normal(size=(3000, 10))


def written(adata, folder):
    io.write_h5ad(adata, folder / "cells.h5ad")
    return anndata.read_h5ad(folder / "cells.h5ad")


def values(column):
    return [None if pd.isna(value) else value for value in column]


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (pd.array(["x", "y", "z"], "string"), ["x", "y", "z"]),
        (pd.array(["x", None, "x"], "string"), ["x", None, "x"]),
        (["x", "y", None], ["x", "y", None]),
        (["x", 1, 2.5], ["x", "1", "2.5"]),
        (pd.Categorical(["x", 1, "1"]), ["x", "1", "1"]),
        (pd.Categorical([3, 1, 3]), [3, 1, 3]),
        ([True, None, False], [True, None, False]),
        (np.array([1, None, 3], object), [1, None, 3]),
        (pd.array([0.5, None, 1], "Float64"), [0.5, None, 1]),
        ([None] * 3, [None] * 3),
        ([b"x", b"y", b"z"], ["x", "y", "z"]),
        (pd.to_datetime(["2020-01-02", None, None]), ["2020-01-02 00:00:00", None, None]),
        (["x" * 70_000, "y", "y"], ["x" * 70_000, "y", "y"]),
    ],
)
def test_any_column_is_written_back(tmp_path, column, expected):
    table = pd.DataFrame({"column": column}, CELLS)
    adata = AnnData(np.eye(3), table.copy(), table.copy(), obsm={"table": table.copy()}, uns={"table": table})
    adata.raw = adata.copy()
    back = written(adata, tmp_path)
    for found in back.obs, back.var, back.raw.var, back.obsm["table"], back.uns["table"]:
        assert values(found["column"]) == expected
    pd.testing.assert_frame_equal(adata.obs, table)


def test_any_name_is_written_back_and_no_column_takes_anothers(tmp_path, caplog):
    names = ["CD4/CD8", "CD4_CD8", "_index", "barcode", 7, "x", "x"]
    obs = pd.DataFrame([range(7)] * 3, pd.Index(CELLS, name="barcode"), names)
    var = pd.DataFrame({"gene": CELLS}, pd.Index(CELLS, name="gene"))
    adata = AnnData(np.eye(3), obs, var, uns={"up/down": 1})
    adata.raw = AnnData(np.eye(3), var=pd.DataFrame({"_index": CELLS}, ["0", "1", "2"]))
    back = written(adata, tmp_path)
    assert back.obs.columns.tolist() == ["CD4_CD8_2", "CD4_CD8", "_index_2", "barcode", "7", "x", "x_2"]
    assert back.obs.loc["b"].tolist() == list(range(7))
    assert (back.obs.index.name, back.var.index.name) == ("barcode_2", "gene")
    assert back.raw.var["_index_2"].tolist() == CELLS
    assert back.uns == {"up_down": 1}
    assert "'CD4/CD8' in obs" in caplog.text


def test_a_null_dataset_is_written_back(tmp_path):
    assert written(AnnData(np.eye(3), uns={"misc": h5py.Empty("f")}), tmp_path).uns == {"misc": None}


def test_repeated_labels_are_categories_and_the_file_opens_backed(tmp_path):
    back = written(AnnData(np.eye(3), pd.DataFrame({"lane": ["x", "x", "y"]}, CELLS)), tmp_path)
    assert back.obs["lane"].cat.categories.tolist() == ["x", "y"]
    assert anndata.read_h5ad(tmp_path / "cells.h5ad", backed="r").raw is None


def test_a_table_of_thousands_of_guides_is_written_back(tmp_path):
    guides = pd.DataFrame(0, CELLS, [f"guide{j}" for j in range(4200)])
    io.write_h5ad(AnnData(obs=pd.DataFrame(index=CELLS), obsm={"guides": guides}), tmp_path / "cells.h5ad")
    with h5py.File(tmp_path / "cells.h5ad") as file:
        assert file["obsm/guides"].attrs["column-order"].tolist() == guides.columns.tolist()


@pytest.mark.parametrize("load_up_to", [0, NOISE.size])
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_matrix, sparse.csc_matrix])
def test_matrices_are_compressed_from_memory_and_from_disk(tmp_path, form, load_up_to):
    io.write_h5ad(AnnData(form(NOISE), uns={"n": 1, "name": "x"}), tmp_path / "plain.h5ad")
    adata = io.read_backed(tmp_path / "plain.h5ad", load_up_to=load_up_to)
    io.write_h5ad(adata, tmp_path / "small.h5ad", compression="gzip", compression_opts=2)
    with h5py.File(tmp_path / "small.h5ad") as file:
        stored = file["X" if form is np.asarray else "X/data"]
        assert (stored.compression, stored.compression_opts) == ("gzip", 2)
    np.testing.assert_array_equal(anndata.read_h5ad(tmp_path / "small.h5ad").to_df(), NOISE)


@contextmanager
def room_for(n_bytes):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (n_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize(
    "write",
    [
        lambda path: path.write_bytes(NOISE.tobytes()),
        lambda path: io.write_h5ad(AnnData(NOISE), path, overwrite=True),
        lambda path: write_workbook({"noise": pd.DataFrame(NOISE)}, path),
    ],
    ids=["bytes", "h5ad", "workbook"],
)
def test_a_full_disk_is_one_line_that_names_the_file(tmp_path, write):
    path = tmp_path / "file.out"
    path.write_text("old")
    message = f"^{re.escape(str(path))} could not be written: File too large.$"
    with pytest.raises(OSError, match=message) as caught, room_for(100_000), new_file(path, True) as file:
        write(file)
    assert caught.value.errno == errno.EFBIG
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("compression", [None, "gzip"])
def test_wherever_the_disk_fills_an_h5ad_file_prints_no_traceback(tmp_path, compression):
    adata = AnnData(sparse.csr_matrix(NOISE[:300]))
    path = tmp_path / "cells.h5ad"
    io.write_h5ad(adata, path, compression=compression)
    for n_bytes in np.linspace(10, path.stat().st_size - 1, 20, dtype=int):
        with pytest.raises(OSError, match=r"cells\.h5ad could not be written"), room_for(n_bytes):
            io.write_h5ad(adata, path, overwrite=True, compression=compression)


def test_other_failures_are_not_blamed_on_the_disk(tmp_path):
    with pytest.raises(RuntimeError, match="unrelated"), new_file(tmp_path / "new/file", False):
        raise RuntimeError("unrelated")
    assert not list(tmp_path.iterdir())


def test_a_staged_folder_has_ordinary_permissions(tmp_path):
    (tmp_path / "plain").mkdir()
    with staged(tmp_path) as scratch:
        assert scratch.stat().st_mode == (tmp_path / "plain").stat().st_mode


def test_a_damaged_estimator_is_named_or_loads_as_it_was(tmp_path):
    path = tmp_path / "estimator.npz"
    saved = ContrastivePCA.load(ROOT / "tests/saved/format-1/ContrastivePCA.npz")
    saved.save(path)
    whole = path.read_bytes()
    flipped = (whole[:at] + bytes([whole[at] ^ 255]) + whole[at + 1 :] for at in range(0, len(whole), 3))
    refusals = set()
    for content in (b"", whole[: len(whole) // 2], *flipped):
        path.write_bytes(content)
        try:
            np.testing.assert_equal(vars(ContrastivePCA.load(path)), vars(saved))
        except ValueError as error:
            refusals.add(str(error))
    assert refusals == {f"{path} is damaged, or was not saved by a scident estimator. Copy or save it again."}
