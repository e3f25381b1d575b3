import gzip

import h5py
import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from scipy import io, sparse

from scident.io import read_backed, read_screen
from scident.io._screen_files import ScreenFiles

COUNTS = sparse.csr_matrix(np.arange(12, dtype=np.float32).reshape(4, 3))
BARCODES = ["AAA-1", "CCC-1", "GGG-1", "TTT-1"]
CLEAN = "barcode,target,depth\nCCC-1,007,1234.5\nAAA-1,NT,20\nGGG-1,Gène B,7\nTTT-1,,8\n"


def write_mtx(folder, prefix="", opener=gzip.open, suffix=".gz"):
    folder.mkdir()
    with opener(folder / f"{prefix}matrix.mtx{suffix}", "wb") as stream:
        io.mmwrite(stream, sparse.vstack([COUNTS.T, np.ones((1, 4))]))
    features = [
        "E1\tA\tGene Expression",
        "E2\tB\tGene Expression",
        "E3\tA\tGene Expression",
        "g\tg\tCRISPR Guide Capture",
    ]
    for name, lines in ("features", features), ("barcodes", BARCODES):
        with opener(folder / f"{prefix}{name}.tsv{suffix}", "wt") as stream:
            stream.write("\n".join(lines) + "\n")
    return folder / f"{prefix}matrix.mtx{suffix}" if prefix else folder


def write_h5(path):
    arrays = {
        "data": COUNTS.data.astype(np.int32),
        "indices": COUNTS.indices,
        "indptr": COUNTS.indptr,
        "shape": [3, 4],
    }
    texts = {
        "barcodes": BARCODES,
        "features/id": ["E1", "E2", "E3"],
        "features/name": ["A", "B", "A"],
        "features/feature_type": ["Gene Expression"] * 3,
        "features/genome": ["GRCh38"] * 3,
    }
    with h5py.File(path, "w") as file:
        for name, values in (
            arrays | {name: np.array(values, "S") for name, values in texts.items()}
        ).items():
            file[f"matrix/{name}"] = values
    return path


def write_anndata(path):
    adata = AnnData(
        COUNTS, pd.DataFrame({"target": list("wxyz")}, BARCODES), pd.DataFrame(index=["A", "B", "A-1"])
    )
    (adata.write_zarr if path.suffix == ".zarr" else adata.write_h5ad)(path)
    return path


@pytest.fixture
def read(tmp_path):
    def call(text, data=None, numeric=("depth",)):
        (tmp_path / "labels.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        files = ScreenFiles(
            [data or write_anndata(tmp_path / "a.h5ad")],
            labels=[tmp_path / "labels.csv"],
            perturbation_key="target",
            numeric_keys=numeric,
        )
        return files.read(needed_keys=numeric)

    return call


def assert_clean(adata):
    assert adata.obs["target"].tolist()[:3] == ["NT", "007", "Gène B"]
    assert pd.isna(adata.obs["target"].iloc[3])
    assert adata.obs["depth"].tolist() == [20, 1234.5, 7, 8]


@pytest.mark.parametrize(
    "write",
    [
        lambda path: write_anndata(path / "a.h5ad"),
        lambda path: write_anndata(path / "a.zarr"),
        lambda path: write_h5(path / "a.h5"),
        lambda path: write_mtx(path / "a"),
        lambda path: write_mtx(path / "a", "GSM1_"),
        lambda path: write_mtx(path / "a", "", open, ""),
    ],
)
@pytest.mark.filterwarnings("ignore:.*zarr v[23]")
def test_every_format_gives_the_same_cells(read, tmp_path, write):
    adata = read(CLEAN, write(tmp_path))
    assert_clean(adata)
    assert (adata.obs_names.tolist(), adata.var_names.tolist()) == (BARCODES, ["A", "B", "A-1"])
    np.testing.assert_array_equal(adata.X.toarray(), COUNTS.toarray())


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ";").replace(".", ","),
        "sep=;\n" + CLEAN.replace(",", ";"),
        "Labels of the screen,,\n\n" + CLEAN + ",,\n\nTotal,,1269.5\n",
        CLEAN.replace(",", " , ").replace("\n", " \n"),
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace("depth", "depth,").replace("20", "20,a note"),
        CLEAN.replace("barcode", "droplet").replace("\n", ",\n"),
        CLEAN.replace("-1", ""),
        CLEAN.replace("barcode", ""),
        CLEAN.replace("barcode,", ""),
        CLEAN.replace("è", "e\u0300"),
        CLEAN + "AAA-1,NT,20\nNNN-1,other,3\n",
        '"target" "depth"\n"CCC-1" "007" 1234.5\n"AAA-1" "NT" 20\n"GGG-1" "Gène B" 7\n"TTT-1" NA 8\n',
        "depth,target,cell\n1234.5,007,CCC-1\n20,NT,AAA-1\n7,Gène B,GGG-1\n8,,TTT-1",
    ],
)
def test_tables_as_people_save_them(read, text):
    assert_clean(read(text))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("target", "Gene"), "which has: .*'Gene'"),
        (CLEAN.replace("depth", "target"), "two columns named 'target'"),
        (CLEAN + "AAA-1,other,20\n", "Line 6 .* cell of line 3 again"),
        (CLEAN.replace("007", '"0\n7"') + "\nAAA-1,other,20\n", "Line 8 .* cell of line 4 again"),
        (CLEAN.replace("NT", "A,B"), "Line 3 .* 4 values for 3 columns"),
        ("guide,target,\nAAA-1,g1,NT\nCCC-1,g2,A\n", "barcodes under 'guide'"),
        ("guide,target,note\nAAA-1,g1,NT,\nCCC-1,g2,A,\n", "barcodes under 'guide'"),
        (CLEAN.replace("-1", "-2"), "holds the barcodes, such as 'AAA-1'"),
        (CLEAN.replace("1234.5", '"1,234"'), "Line 2 .* '1,234'"),
        (CLEAN.replace(",", ";").replace("1234.5", "1.234"), "Line 2 .* '1.234'"),
        (CLEAN.replace("NT", '"NT'), "could not be read as a table"),
        (CLEAN.encode("utf-16"), "Save it as CSV UTF-8"),
        ("", "is not a column"),
    ],
)
def test_unclear_tables_are_refused_with_the_cause(read, text, message):
    with pytest.raises(ValueError, match=message):
        read(text)


def test_unlisted_cells_stay_unless_they_need_a_value_and_no_column_is_lost(read):
    short = CLEAN.replace("TTT-1,,8\n", "")
    obs = read(short, numeric=()).obs
    assert obs["target"].isna().tolist() == [False, False, False, True]
    assert obs["target_in_data"].tolist() == list("wxyz")
    fewer = read(short)
    assert fewer.n_obs == 3
    assert "1 cells are not in the table" in fewer.uns["scident_notes"][0]


def test_whole_numbers_saved_with_a_point_are_the_same_labels(read):
    obs = read("barcode,target,dose\nAAA-1,1.0,0.5\nCCC-1,1,1.0\nGGG-1,20.0,2\n", numeric=()).obs[:3]
    assert (obs["target"].tolist(), obs["dose"].tolist()) == (["1", "1", "20"], ["0.5", "1.0", "2"])


@pytest.mark.parametrize(("last", "expected"), [("10.0", ["0.0", "1.0"]), ("", ["0", "1"])])
def test_a_point_stays_unless_a_blank_explains_it(read, last, expected):
    obs = read(f"barcode,target\nAAA-1,0.0\nCCC-1,1.0\nGGG-1,{last}\n").obs
    assert obs["target"].tolist()[:2] == expected


def test_a_blank_between_single_spaces_keeps_its_place(read):
    obs = read("barcode target depth\nAAA-1 NT 20\nCCC-1  5\nGGG-1 B 7\nTTT-1 B 8\n").obs
    assert obs["target"].isna().tolist() == [False, True, False, False]
    assert obs["depth"].tolist() == [20, 5, 7, 8]


@pytest.mark.parametrize(
    "text",
    [
        ",cell,target\n0,3,a\n1,2,b\n2,0,c\n3,1,d\n",
        "index,id,target\n0,3,a\n1,2,b\n2,0,c\n3,1,d\n",
        "Unnamed: 0,droplet,target\n0,3,a\n1,2,b\n2,0,c\n3,1,d\n",
        "rank,cell,target\n3,0,c\n2,1,d\n1,2,b\n0,3,a\n",
        ",target\n3,a\n2,b\n0,c\n1,d\n",
    ],
)
def test_row_numbers_are_not_taken_for_cells_named_by_numbers(read, tmp_path, text):
    AnnData(COUNTS).write_h5ad(tmp_path / "numbered.h5ad")
    assert read(text, tmp_path / "numbered.h5ad").obs["target"].tolist() == list("cdba")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (",target\n1,a\n2,b\n3,c\n4,d\n", "No column"),
        ("x,y,target\n3,1,a\n2,0,b\n0,3,c\n1,2,d\n", "both 'x' and 'y' could name the cells"),
    ],
)
def test_numbers_that_may_not_be_the_cells_are_refused(read, tmp_path, text, message):
    AnnData(COUNTS).write_h5ad(tmp_path / "numbered.h5ad")
    with pytest.raises(ValueError, match=message):
        read(text, tmp_path / "numbered.h5ad")


def test_a_zipped_table_that_is_cut_short_is_named(tmp_path):
    (tmp_path / "labels.csv.gz").write_bytes(gzip.compress(CLEAN.encode())[:40])
    with pytest.raises(ValueError, match=r"labels\.csv\.gz is cut short"):
        read_screen(write_anndata(tmp_path / "a.h5ad"), labels=tmp_path / "labels.csv.gz")


def test_an_h5ad_file_that_is_cut_short_is_named(tmp_path):
    path = write_anndata(tmp_path / "a.h5ad")
    path.write_bytes(path.read_bytes()[:3000])
    with pytest.raises(OSError, match=r"a\.h5ad is cut short"):
        read_backed(path)


def test_labels_can_be_added_twice(read, tmp_path):
    read(CLEAN).write_h5ad(tmp_path / "once.h5ad")
    obs = read(CLEAN, tmp_path / "once.h5ad").obs
    assert obs.columns.tolist() == ["target_in_data", "target_in_data_2", "depth_in_data", "target", "depth"]
    assert obs["target_in_data"].tolist() == list("wxyz")


def test_a_file_from_before_anndata_0_7_has_its_labels(tmp_path):
    with h5py.File(tmp_path / "old.h5ad", "w") as file:
        file["X"] = COUNTS.toarray()
        file["obs"] = np.rec.fromarrays([np.array(BARCODES, "S"), [1, 0, 0, 1]], names=["index", "target"])
        file["var"] = np.rec.fromarrays([np.array(list("ABC"), "S")], names=["index"])
        file["uns/target_categories"] = np.array(["A", "NT"], "S")
    old = ScreenFiles([tmp_path / "old.h5ad"])
    assert old.preview()["target"].tolist() == old.read().obs["target"].tolist() == ["NT", "A", "A", "NT"]


def test_raw_counts_under_their_name_from_before_anndata_0_7_are_read(tmp_path):
    path = write_anndata(tmp_path / "a.h5ad")
    with h5py.File(path, "a") as file:
        file.attrs.clear()
        file.copy("X", "raw.X")
        file.copy("var", "raw.var")
    np.testing.assert_array_equal(read_backed(path).raw.X.toarray(), COUNTS.toarray())
