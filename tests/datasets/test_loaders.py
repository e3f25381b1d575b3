"""The loaders, on small files of the published layouts that a local server hands out."""

import gzip
import threading
from collections import Counter
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pandas as pd
import pooch
import pytest
from anndata import AnnData
from scipy import io, sparse

from scident.datasets import _kang, _norman, kang_2018, norman_2019
from scident.datasets._download import Remote, fetch
from scident.datasets._norman_labels import PROGRAMME_OF

IDENTITIES = {
    "NegCtrl0_NegCtrl0__NegCtrl0_NegCtrl0": "control",
    "NegCtrl10_NegCtrl0__NegCtrl10_NegCtrl0": "control",
    "NegCtrl1_NegCtrl0__NegCtrl1_NegCtrl0": None,
    "NegCtrl0_ETS2__NegCtrl0_ETS2": "ctrl+ETS2",
    "ETS2_NegCtrl0__ETS2_NegCtrl0": None,
    "CBL_CNN1__CBL_CNN1_2": "CBL+CNN1",
    "AHR_FEV__AHR_FEV": None,
}
N_CELLS, N_GENES = 210, 300


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Serve a folder; the fixture gives the folder and a function that describes one of its files."""
    folder = tmp_path / "site"
    folder.mkdir()
    monkeypatch.setenv("SCIDENT_DATA_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        site = f"http://127.0.0.1:{server.server_port}"
        yield folder, lambda name: Remote(f"{site}/{name}", f"sha256:{pooch.file_hash(str(folder / name))}")
        server.shutdown()


@pytest.fixture
def norman(publish, monkeypatch):
    folder, remote = publish
    rng = np.random.default_rng(0)
    counts = rng.poisson(rng.gamma(2, rng.lognormal(size=N_GENES), (N_CELLS + 1, N_GENES)))
    barcodes, genes = [f"B{i}-1" for i in range(N_CELLS + 1)], ["NA", *(f"G{i}" for i in range(1, N_GENES))]
    cells = pd.DataFrame({"guide_id": list(IDENTITIES) * 30, "gemgroup": 3}, barcodes[1:])

    scperturb = cells.assign(guide_id=cells["guide_id"].str.replace("__", ";"))
    AnnData(sparse.csc_matrix(counts[1:]), scperturb, pd.DataFrame(index=genes)).write_h5ad(folder / "n.h5ad")
    with gzip.open(folder / "matrix.gz", "wb") as stream:
        io.mmwrite(stream, sparse.coo_matrix(counts.T))
    pd.Series(genes).to_csv(folder / "genes.gz", sep="\t", header=False)
    pd.Series(barcodes).to_csv(folder / "barcodes.gz", header=False, index=False)
    shuffled = cells.rename(columns={"guide_id": "guide_identity"}).sample(frac=1, random_state=0)
    shuffled.to_csv(folder / "identities.gz", index_label="cell_barcode")

    monkeypatch.setattr(_norman, "SCPERTURB", remote("n.h5ad"))
    monkeypatch.setattr(_norman, "GEO", {name: remote(f"{name}.gz") for name in _norman.GEO})
    monkeypatch.setattr(_norman, "_GENES_AT_ONCE", 70)
    monkeypatch.setattr(_norman, "_ENTRIES_AT_ONCE", 9000)
    labels = cells["guide_id"].map(IDENTITIES)
    return pd.DataFrame(counts[1:], cells.index, genes)[labels.notna()], labels.dropna()


@pytest.mark.parametrize("source", ["scperturb", "geo"])
def test_norman_follows_the_protocol(norman, source):
    counts, labels = norman
    adata = norman_2019(source=source, n_top_genes=None)
    pd.testing.assert_frame_equal(adata.to_df(), counts, check_dtype=False)
    assert adata.obs["perturbation"].tolist() == labels.tolist()
    assert set(adata.obs["gene_program"]) == {"control", "Megakaryocyte", "Erythroid"}
    variable = norman_2019(source=source, n_top_genes=50)
    assert variable.shape == (len(labels), 50)
    assert variable.obs["total_counts"].tolist() == counts.sum(axis=1).tolist()


def test_norman_has_the_published_number_of_labels_in_each_programme():
    assert list(Counter(PROGRAMME_OF.values()).values()) == [1, 7, 18, 20, 19, 7, 6]


def test_kang_gets_the_common_vocabulary(publish, monkeypatch):
    folder, remote = publish
    obs = pd.DataFrame({"label": ["ctrl", "stim"], "replicate": ["p1", "p2"], "cell_type": "B"}, ["x", "y"])
    AnnData(np.eye(2), obs).write_h5ad(folder / "kang.h5ad")
    monkeypatch.setattr(_kang, "PERTPY", remote("kang.h5ad"))
    adata = kang_2018()
    assert adata.obs[["perturbation", "donor"]].to_numpy().tolist() == [["control", "p1"], ["IFNB", "p2"]]


def test_a_file_placed_by_hand_is_used_and_never_replaced(publish, tmp_path):
    folder, remote = publish
    (folder / "data").write_text("right")
    wanted = remote("data")
    (folder / "data").unlink()
    with pytest.raises(OSError, match="by hand"):
        fetch(wanted, tmp_path)
    (tmp_path / "data").write_text("wrong")
    with pytest.raises(ValueError, match="Move it away"):
        fetch(wanted, tmp_path)
    assert (tmp_path / "data").read_text() == "wrong"
    (tmp_path / "data").write_text("right")
    assert fetch(wanted, tmp_path) == tmp_path / "data"


def test_a_download_with_the_wrong_hash_is_not_kept(publish, tmp_path):
    folder, remote = publish
    (folder / "data").write_text("right")
    wanted = remote("data")
    (folder / "data").write_text("changed")
    with pytest.raises(ValueError, match="does not match"):
        fetch(wanted, None)
    assert not list((tmp_path / "cache").iterdir())
