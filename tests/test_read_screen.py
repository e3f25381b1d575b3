"""Screens as the sequencing pipelines leave them."""

import gzip
import shutil
import warnings

import anndata
import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from scipy import io, sparse
from support import SHARED

from scident.datasets._cell_ranger import MATRIX, REFERENCE, random_barcodes, write_outs
from scident.io import backing_files, read_screen

GUIDES = ["A_1", "B_+_2", "NT_1", "odd+one"]
TARGETS = ["A", "B", "Non-Targeting", "Ignore"]
N = 40


def lane(seed):
    """Every lane shares its first barcode with the others."""
    rng = np.random.default_rng(seed)
    X, guides, proteins = (sparse.csr_matrix(rng.poisson(3, (N, n)), dtype="float32") for n in (3, 4, 2))
    return AnnData(
        X,
        pd.DataFrame(index=["ACGT" * 4 + "-1", *random_barcodes(N - 1, rng)]),
        pd.DataFrame({"gene_ids": ["E1", "E2", "E3"]}, ["A", "B", "C"]),
        obsm={"guide_counts": guides, "protein_counts": proteins},
        uns={"guide_names": GUIDES, "guide_targets": TARGETS, "protein_names": ["CD3", "CD4"]},
    )


ONE = lane(1)
TWO = lane(2)


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def in_one_matrix(adata, column="feature_types"):
    types = ["Gene Expression"] * 3 + ["CRISPR Guide Capture"] * 4 + ["Antibody Capture"] * 2
    names = [*adata.var_names, *GUIDES, "CD3", "CD4"]
    var = pd.DataFrame({"gene_ids": [*adata.var["gene_ids"], *names[3:]], column: types}, names)
    return AnnData(sparse.hstack([adata.X, *adata.obsm.values()], "csr"), adata.obs, var)


def count(adata, folder):
    write_outs(adata, folder / "outs")
    return folder / "outs"


def bare_h5(adata, folder):
    return (count(adata, folder / "scratch") / MATRIX).rename(folder / "GSM1_filtered_feature_bc_matrix.h5")


def mtx(adata, folder, prefix=""):
    whole = in_one_matrix(adata)
    folder.mkdir(parents=True, exist_ok=True)
    with gzip.open(folder / f"{prefix}matrix.mtx.gz", "wb") as stream:
        io.mmwrite(stream, whole.X.T)
    features = whole.var.reset_index().iloc[:, [1, 0, 2]]
    features.to_csv(folder / f"{prefix}features.tsv.gz", sep="\t", header=False, index=False)
    whole.obs.to_csv(folder / f"{prefix}barcodes.tsv.gz", header=False)


def count_mtx(adata, folder):
    outs = count(adata, folder)
    (outs / MATRIX).unlink()
    mtx(adata, outs / "filtered_feature_bc_matrix")
    return outs


def multi(adata, folder, inner=""):
    outs = count_mtx(adata, folder)
    (outs / "multi/count").mkdir(parents=True)
    if inner:
        (outs / REFERENCE).rename(outs / "multi/count" / REFERENCE)
    for sample, rows in ("d1", slice(10)), ("d2", slice(10, None)):
        mtx(adata[rows], outs / "per_sample_outs" / sample / inner / "sample_filtered_feature_bc_matrix")
    return outs


def geo(adata, folder):
    (count(adata, folder / "scratch") / REFERENCE).rename(folder / f"GSE1_{REFERENCE}")
    mtx(adata, folder, f"GSM{folder.name}_")
    mtx(TWO, folder, "GSM1_raw_feature_bc_")
    return folder


def h5ad(adata, folder):
    folder.mkdir()
    adata.copy().write_h5ad(folder / "screen.h5ad")
    return folder / "screen.h5ad"


def mixed_h5ad(adata, folder):
    whole = in_one_matrix(adata, "feature_type")
    whole.var["target_gene_name"] = [None] * 3 + TARGETS + [None] * 2
    return h5ad(whole, folder)


def h5mu(adata, folder):
    import mudata

    var = pd.DataFrame(
        {"guide_id": GUIDES, "intended_target_name": ["A", "B", "nt|1", "Ignore"]}, list("wxyz")
    )
    guides = AnnData(adata.obsm["guide_counts"], adata.obs, var.assign(targeting=[True, True, False, True]))
    guides.layers["guide_assignment"] = (guides.X > 4).astype(float)
    proteins = AnnData(adata.obsm["protein_counts"], adata.obs, pd.DataFrame(index=["CD3", "CD4"]))
    folder.mkdir()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        modalities = {
            "gene": AnnData(adata.X, adata.obs, adata.var),
            "guide": guides[::-1].copy(),
            "adt": proteins,
        }
        both = mudata.MuData(modalities)
        both.obs["donor"] = "d1"
        both.write(folder / "screen.h5mu")
    return folder / "screen.h5mu"


def assert_same(found, *lanes, slots=("guide_counts", "protein_counts")):
    expected = anndata.concat(lanes, index_unique="_")
    assert found.var_names.tolist() == ["A", "B", "C"]
    assert (found.X != expected.X).nnz == 0
    for key in slots:
        assert found.obsm[key].format == "csr"
        assert (found.obsm[key] != expected.obsm[key]).nnz == 0
    assert (list(found.uns["guide_names"]), list(found.uns["guide_targets"])) == (GUIDES, TARGETS)


def notes(adata):
    return " ".join(adata.uns["scident_notes"])


LAYOUTS = [count, bare_h5, count_mtx, multi, lambda *a: multi(*a, "count"), geo, h5ad, mixed_h5ad, h5mu]


@pytest.mark.parametrize("write", LAYOUTS)
def test_every_layout_gives_the_same_screen_alone_and_as_lanes(write, tmp_path):
    paths = [write(ONE, tmp_path / "one"), write(TWO, tmp_path / "two")]
    alone = read_screen(paths[0])
    assert_same(alone, ONE)
    assert alone.obs_names.str.removeprefix("one_").tolist() == ONE.obs_names.tolist()
    both = read_screen(paths)
    assert_same(both, ONE, TWO)
    assert both.obs_names.is_unique
    assert both.obs["lane"].cat.codes.tolist() == [0] * N + [1] * N
    assert list(both.uns["protein_names"]) == ["CD3", "CD4"]


def test_lanes_are_named_after_their_folders_and_samples_are_no_lanes(tmp_path):
    count(ONE, tmp_path / "a/L1")
    multi(TWO, tmp_path / "b/L1")
    obs = read_screen(["a/L1", "b/L1/outs"]).obs
    assert obs["lane"].unique().tolist() == ["a_L1", "b_L1"]
    assert obs["sample"].value_counts().to_dict() == {"d2": 30, "d1": 10}
    assert obs.index[0] == f"a_L1_{ONE.obs_names[0]}"
    with pytest.raises(ValueError, match="given twice"):
        read_screen(["a/L1", f"a/L1/outs/{MATRIX}"])


def test_a_geo_folder_has_a_lane_for_each_prefix(tmp_path):
    mtx(ONE, tmp_path / "GSE", "GSM1_rep1_")
    mtx(TWO, tmp_path / "GSE", "GSM2.")
    found = read_screen("GSE")
    assert found.obs["lane"].unique().tolist() == ["GSM1_rep1", "GSM2"]
    assert "guide_targets" not in found.uns
    (tmp_path / "GSE/GSM2.barcodes.tsv.gz").unlink()
    with pytest.raises(ValueError, match=r"no GSM2\.barcodes\.tsv"):
        read_screen("GSE")


def aggregated(folder):
    both = anndata.concat([ONE, TWO], index_unique="", keys=["", "@"], merge="same", uns_merge="first")
    both.obs_names = both.obs_names.str.replace("-1@", "-2")
    write_outs(both, folder / "outs/count")
    (folder / "outs/aggregation.csv").write_text("sample_id,molecule_h5\nday0,a.h5\nday7,b.h5\n")
    return folder / "outs"


def test_barcode_endings_are_lanes(tmp_path):
    found = read_screen(aggregated(tmp_path))
    assert_same(found, ONE, TWO)
    assert found.obs["lane"].tolist() == ["day0"] * N + ["day7"] * N
    (tmp_path / "outs/aggregation.csv").unlink()
    assert "2 endings" in notes(read_screen("outs"))


def test_parse_has_its_guides_in_another_folder(tmp_path):
    wells = pd.DataFrame({"bc_wells": [f"01_02_{n:02d}" for n in range(N)], "sample": "007"})
    for folder, counts, table, names, order in [
        ("wt/all-sample/DGE_filtered", ONE.X, "all_genes.csv", ["A", "B", "C"], slice(None)),
        (
            "crispr/all-sample/guide_RNAs_filtered",
            ONE.obsm["guide_counts"],
            "all_guides.csv",
            GUIDES,
            slice(None, None, -1),
        ),
    ]:
        (tmp_path / folder).mkdir(parents=True)
        io.mmwrite(f"{folder}/count_matrix.mtx", counts[order])
        wells[order].to_csv(f"{folder}/cell_metadata.csv", index=False)
        pd.DataFrame({"gene_id": names, "gene_name": names}).to_csv(f"{folder}/{table}", index=False)
    pd.DataFrame({"Guide_Name": GUIDES, "Target Gene": TARGETS})[::-1].to_csv("guides.csv", sep=";")
    found = read_screen(["wt", "crispr"], guides="guides.csv")
    assert_same(found, ONE, slots=["guide_counts"])
    assert found.obs.columns.tolist() == ["sample"]
    with pytest.raises(ValueError, match="has no genes"):
        read_screen("crispr")


@pytest.mark.parametrize("flip", [False, True])
def test_a_table_of_counts_may_have_its_cells_either_way(flip):
    table = ONE.to_df()
    (table.T if flip else table).to_csv("counts.csv.gz")
    pd.testing.assert_frame_equal(
        read_screen("counts.csv.gz").to_df(), table, check_column_type=False, check_index_type=False
    )


def test_a_folder_with_only_unfiltered_droplets_is_refused(tmp_path):
    outs = count(ONE, tmp_path)
    (outs / MATRIX).rename(outs / "raw_feature_bc_matrix.h5")
    with pytest.raises(ValueError, match=r"no filtered counts\. It has: .*raw_feature"):
        read_screen(outs)


@pytest.mark.parametrize("place", ["raw", "counts", "whatever"])
def test_counts_are_found_behind_normalised_values(tmp_path, place):
    whole = in_one_matrix(ONE)
    whole.var["target"] = [""] * 3 + TARGETS + [""] * 2
    if place == "raw":
        whole.raw = whole.copy()
    else:
        whole.layers[place] = whole.X.copy()
    if place == "counts":
        whole.layers["spliced"] = whole.X * 2
    whole.X = whole.X.log1p()
    path = h5ad(whole, tmp_path / "a")
    assert_same(found := read_screen(path), ONE)
    assert place in notes(found)
    if place == "counts":
        assert (
            read_screen(path, layer="spliced").obsm["guide_counts"] != 2 * ONE.obsm["guide_counts"]
        ).nnz == 0


def test_a_large_file_stays_on_disk_with_its_guides_at_hand(tmp_path, monkeypatch):
    monkeypatch.setattr("scident.io._formats.LOADED_ENTRIES", 0)
    found = read_screen(path := mixed_h5ad(ONE, tmp_path / "a"))
    assert set(backing_files(found)) == {path}
    assert (found.obsm["guide_counts"] != ONE.obsm["guide_counts"]).nnz == 0


def test_genes_and_guides_are_joined_by_name_and_not_by_place(tmp_path):
    other = TWO[:, ::-1].copy()
    other.obsm["guide_counts"] = other.obsm["guide_counts"][:, [2, 1, 0]]
    other.uns |= {"guide_names": GUIDES[2::-1], "guide_targets": TARGETS[2::-1]}
    found = read_screen([count(ONE, tmp_path / "a"), count(other, tmp_path / "b")])
    assert_same(found, ONE, TWO, slots=[])
    np.testing.assert_array_equal(
        found.obsm["guide_counts"][N:].toarray(), TWO.obsm["guide_counts"].toarray() * [1, 1, 1, 0]
    )
    other.uns["guide_targets"] = TARGETS[:3]
    with pytest.raises(ValueError, match="'A_1' different targets"):
        read_screen(["a", count(other, tmp_path / "c")])
    other.var["gene_ids"] = ["M1", "M2", "M3"]
    with pytest.raises(ValueError, match="same reference"):
        read_screen(["a", count(other, tmp_path / "d")])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("guide,target\nA_1,A\n", r"no target for 'B_\+_2', 'odd\+one'"),
        ("guide,target\nA_1,A\nA_1,B\n", "Line 3 .* another target"),
        ("guide,target\nx,A\n", "holds the guides, such as 'A_1'"),
        ("guide,locus\nA_1,A\n", "The target is not a column"),
    ],
)
def test_an_unclear_table_of_guides_is_refused(tmp_path, text, message):
    mtx(ONE, tmp_path / "a")
    (tmp_path / "guides.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        read_screen("a", guides="guides.csv")


CALLS = [["A_1"], ["A_1", "B_+_2"], ["odd+one", "NT_1"], []] * (N // 4)
CALLED = [[guide in some for guide in GUIDES] for some in CALLS]


def write_calls(adata, path, form="cell ranger"):
    calls = pd.Series(CALLS, adata.obs_names)
    table = {
        "cell ranger": calls[calls.map(len) > 0]
        .str.join("|")
        .to_frame("feature_call")
        .assign(num_features=1),
        "crispat": calls.explode().dropna().to_frame("gRNA").rename(index=lambda name: f"TAP1-{name[:-2]}"),
        "identities": calls.explode()
        .fillna("A_1")
        .to_frame("guide_identity")
        .assign(good_coverage=calls.map(bool)),
        "pertpy": calls.str.join("+").replace("", "negative").to_frame("assigned_guide"),
    }[form]
    table.rename_axis("cell").to_csv(path)
    return table


@pytest.mark.parametrize("form", ["cell ranger", "crispat", "identities", "pertpy"])
def test_the_calls_of_other_programs(tmp_path, form):
    table = write_calls(ONE, "calls.csv", form)
    found = read_screen(count(ONE, tmp_path), calls="calls.csv")
    assert found.obsm["guide_calls"].dtype == bool
    assert found.obsm["guide_calls"].toarray().tolist() == CALLED
    if form == "pertpy":
        cells = ONE.copy()
        cells.obs = table.replace("negative", "multiple")
        found = read_screen(h5ad(cells, tmp_path / "a"), calls="assigned_guide")
        assert found.obsm["guide_calls"].toarray().tolist() == CALLED
        assert found.obs["scident_guide_call"].tolist()[:4] == [
            "A_1",
            "A_1|B_+_2",
            "NT_1|odd+one",
            "multiple",
        ]


def test_calls_in_a_layer_of_the_guides(tmp_path):
    found = read_screen(h5mu(ONE, tmp_path / "a"), calls="guide_assignment")
    assert (found.obsm["guide_calls"] != (ONE.obsm["guide_counts"] > 4)).nnz == 0
    assert set(found.obs["donor"]) == {"d1"}
    with pytest.raises(FileNotFoundError, match="closest are: 'guide_assignment'"):
        read_screen("a/screen.h5mu", calls="guide_assignments")


@pytest.mark.slow
@pytest.mark.parametrize(("name", "n_calls"), [("cell_identities", 9265), ("crispat_assignments", 23893)])
def test_real_tables_of_calls_need_no_guide_counts(name, n_calls):
    if not (path := SHARED / "layouts" / f"{name}.csv.gz").exists():
        pytest.skip(f"{path} is missing")
    table = pd.read_csv(shutil.copy(path, "."), usecols=[0, 1])
    cells = table.iloc[:, 0].unique()
    AnnData(np.ones((len(cells), 2)), pd.DataFrame(index=cells)).write_h5ad("cells.h5ad")
    found = read_screen("cells.h5ad", calls=path.name)
    rows, columns = found.obsm["guide_calls"].nonzero()
    assert len(rows) == n_calls
    assert set(zip(cells[rows], found.uns["guide_names"][columns], strict=True)) == set(
        map(tuple, table.to_numpy())
    )


def table_of(adata, label, rename=lambda name: name, **columns):
    return pd.DataFrame({"barcode": adata.obs_names.map(rename), "target": label, **columns})


@pytest.mark.parametrize(
    "tables",
    [
        [pd.concat([table_of(ONE, "x", lane="a"), table_of(TWO, "y", lane="b")])],
        [pd.concat([table_of(ONE, "x", channel="p"), table_of(TWO, "y", channel="c")])],
        [pd.concat([table_of(ONE, "x", gemgroup="7"), table_of(TWO, "y", gemgroup="3")])],
        [pd.concat([table_of(ONE, "x", "a_{}".format), table_of(TWO, "y", "b_{}".format)])],
        [pd.concat([table_of(ONE, "x", lambda name: f"{name[:-1]}2"), table_of(TWO, "y")])],
        [table_of(ONE, "x"), table_of(TWO, "y")],
        [table_of(TWO, "y"), table_of(ONE, "x")],
    ],
)
@pytest.mark.parametrize("merged", [False, True])
def test_each_lane_gets_its_own_labels(tmp_path, tables, merged):
    paths = aggregated(tmp_path) if merged else [count(ONE, tmp_path / "a"), count(TWO, tmp_path / "b")]
    for number, table in enumerate(tables):
        table.to_csv(f"{number}.csv", index=False)
    found = read_screen(paths, labels=[f"{number}.csv" for number in range(len(tables))])
    assert found.obs["target"].tolist() == ["x"] * N + ["y"] * N


def test_one_lanes_table_never_labels_another_lane(tmp_path):
    paths = [count(ONE, tmp_path / "a"), count(TWO, tmp_path / "b")]
    table_of(TWO, "y").to_csv("b.csv")
    for counts in paths, aggregated(tmp_path / "both"):
        target = read_screen(counts, labels="b.csv").obs["target"]
        assert target.notna().tolist() == [False] * N + [True] * N
    with pytest.raises(ValueError, match="table of another lane"):
        read_screen("a", labels="b.csv")
    pd.concat([table_of(ONE, "x"), table_of(TWO, "y")]).to_csv("stacked.csv")
    with pytest.raises(ValueError, match=r"Line 2 .* add a column 'lane' with 'a', 'b'"):
        read_screen(paths, labels="stacked.csv")
    pd.concat([table_of(ONE[1:], "x"), table_of(TWO, "y")]).to_csv("stacked.csv")
    with pytest.raises(ValueError, match="its lane is not clear"):
        read_screen("both/outs", labels="stacked.csv")


def test_lanes_with_the_same_barcodes_are_told_apart_by_name_or_by_order(tmp_path):
    other = TWO.copy()
    other.obs_names = ONE.obs_names
    paths = [count(ONE, tmp_path / "a"), count(other, tmp_path / "b")]
    for label in "xy":
        table_of(ONE, label).to_csv(f"{label}.csv")
    assert read_screen(paths, labels=["x.csv", "y.csv"]).obs["target"].tolist() == ["x"] * N + ["y"] * N
    with pytest.raises(ValueError, match="its lane is not clear"):
        read_screen(paths, labels="x.csv")


def test_a_copy_of_a_lane_is_refused(tmp_path):
    with pytest.raises(ValueError, match="same cells and counts"):
        read_screen([count(ONE, tmp_path / "a"), count(TWO, tmp_path / "b"), count_mtx(ONE, tmp_path / "c")])


@pytest.mark.parametrize("has_reference", [True, False])
def test_guides_in_a_features_file_with_no_types_are_no_genes(tmp_path, has_reference):
    outs = count_mtx(ONE, tmp_path / "lane")
    features = outs / "filtered_feature_bc_matrix/features.tsv.gz"
    table = pd.read_csv(features, sep="\t", header=None)
    table[[0, 1]].to_csv(features, sep="\t", header=False, index=False)
    guides = None
    if not has_reference:
        (outs / REFERENCE).unlink()
        guides = tmp_path / "guides.csv"
        columns = {"sgRNA": GUIDES, "target": TARGETS, "gene_id": ["E1", "E2", "", ""]}
        pd.DataFrame(columns).to_csv(guides, index=False)
    adata = read_screen(outs, guides=guides)
    assert adata.var_names.tolist() == ["A", "B", "C"] + ["CD3", "CD4"] * (not has_reference)
    assert adata.uns["guide_targets"].tolist() == TARGETS
    assert (adata.obsm["guide_counts"] != ONE.obsm["guide_counts"]).nnz == 0
