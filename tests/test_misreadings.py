"""Files that could be read wrongly with no error: each is put right, or refused with its cause."""

import gzip
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from lanes import GENES, GUIDE, GUIDES, OF_GUIDES, TARGETS, features, lane, write_h5, write_library, write_mtx
from scipy import io, sparse
from support import DESIGN, poisson_screen

from scident import Design, analyse, pp, tl
from scident._guide_names import named_targets
from scident.datasets._cell_ranger import random_barcodes
from scident.io import read_gene_sets, read_screen
from scident.io._label_table import read_pairs

LABELLED = Design(perturbation_key="target", control="Non-Targeting")


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(adata, design=LABELLED):
    return analyse(adata, design, train=False, progress=False)


def as_genes(guides, names=GUIDES):
    return features(guides.X, names, "Gene Expression", guides.obs_names)


@pytest.mark.parametrize("kind", ["Gene Expression", "CRISPR Direct Capture", "Custom"])
@pytest.mark.parametrize("named_by", ["guides", "calls"])
def test_what_the_library_or_the_calls_name_is_no_gene(kind, named_by):
    genes, guides = lane()
    folder = write_mtx("in", genes, features(guides.X, GUIDES, kind, genes.obs_names))
    genes.obs["guide"].rename_axis("barcode").to_csv("calls.csv")
    adata = read_screen(folder, **{named_by: write_library() if named_by == "guides" else "calls.csv"})
    assert adata.var_names.tolist() == GENES
    assert (adata.obsm["guide_counts"] != guides.X).nnz == 0


def test_calls_that_name_targets_take_no_gene_away():
    genes, _ = lane()
    genes.obs["target"].rename("guide").rename_axis("barcode").to_csv("calls.csv")
    assert read_screen(write_mtx("in", genes), calls="calls.csv").var_names.tolist() == GENES


def test_the_cells_own_guides_are_no_genes_in_python_either():
    genes, guides = lane(knock_down=1)
    adata = anndata.concat([genes, as_genes(guides)], axis=1, merge="first")
    design = Design(perturbation_key="target", control="Non-Targeting", guide_key="guide")
    pd.testing.assert_frame_equal(tl.genes(adata, design), tl.genes(genes, design))
    assert set(run(adata, design).genes["gene"]) == set(GENES)


@pytest.mark.parametrize("names", [GUIDES, [f"X{k}" for k in range(12)]])
def test_genes_that_behave_like_guides_stop_the_run(names):
    genes, guides = lane(knock_down=1)
    with pytest.raises(ValueError, match="each occurs only in the cells of one target"):
        run(anndata.concat([genes, as_genes(guides, names)], axis=1, merge="first"))


def test_a_guide_that_has_just_a_genes_name_leaves_the_gene():
    genes, guides = lane()
    genes.obs["guide"] = genes.obs["guide"].replace("NT_g0", "G7")
    design = Design(perturbation_key="target", control="Non-Targeting", guide_key="guide")
    assert set(tl.genes(genes, design)["gene"]) == set(GENES)
    genes.var["id"] = [f"ENSG{j:011}" for j in range(50)]
    names = [name.replace("NT_g0", "G7") for name in GUIDES]
    paths = write_h5("a.h5", genes), write_mtx("apart", as_genes(guides, names))
    assert read_screen(paths, guides=write_library(guide=names)).var_names.tolist() == GENES


@pytest.mark.parametrize("header", ["A,B", ",A,B", "cell,A,B"])
def test_a_table_of_counts_keeps_its_names_as_typed(header):
    Path("t.csv").write_text(f"{header}\n007,1,2\n7,3,4\n")
    assert read_screen("t.csv").to_df().to_dict("index") == {"007": {"A": 1, "B": 2}, "7": {"A": 3, "B": 4}}


def test_genes_that_drugs_switch_on_do_not():
    drug = np.resize(np.arange(5), 500)
    effect = np.where(np.arange(40) < 4, np.where(drug[:, None] == np.arange(40), 0, -6), 0)
    labels = np.array(["IFN", "LPS", "Dex", "TNF", "control"])[drug]
    assert (run(poisson_screen(labels, effect), DESIGN()).hits["status"] == "hit").sum() == 4


def test_a_shifted_table_of_targets_stops_the_run():
    genes, _ = lane()
    genes.obs["target"] = genes.obs["target"].replace(dict(zip(TARGETS, np.roll(TARGETS, 1), strict=True)))
    with pytest.raises(ValueError, match="4 targets leave their own gene as it is"):
        run(genes)


@pytest.mark.parametrize("n_wrong", [4, 8])
def test_listed_controls_that_knock_down_their_gene_are_targets(n_wrong):
    genes, guides = lane()
    library = write_library(target=["Non-Targeting"] * n_wrong + OF_GUIDES[n_wrong:])
    adata = read_screen(write_h5("a.h5", genes, guides), guides=library)
    assert pp.assign_guides(adata).guides["target"].tolist() == OF_GUIDES[:8] + ["control"] * 4
    assert pp.assign_guides(adata, control="STAT1*").guides["target"].iloc[0] == "control"


def test_controls_that_leave_their_gene_stay_and_labelled_ones_that_do_not_are_named():
    library = write_library(target=["Non-Targeting"] * 2 + OF_GUIDES[2:])
    adata = read_screen(write_h5("a.h5", *lane(knock_down=1)), guides=library)
    assert pp.assign_guides(adata).guides["target"].iloc[0] == "control"
    genes, _ = lane()
    genes.obs["target"] = genes.obs["target"].replace("STAT1", "Non-Targeting")
    cautions = run(
        genes, Design(perturbation_key="target", control="Non-Targeting", guide_key="guide")
    ).cautions()
    assert "change the gene in their name: 'STAT1_g1', 'STAT1_g2'" in " ".join(cautions)


@pytest.mark.parametrize(
    ("names", "targets"),
    [
        ("Tcrlibrary_JUND_2 Essential_library_MVD_1 CTRL00320", "JUND MVD CTRL00320"),
        ("p_sgEGR1_3 m_Stat1_1 m_Rel_3 p_INTERGENIC1", "EGR1 Stat1 Rel INTERGENIC1"),
        ("sgHLA-A sgHLA-B sgNKX2-1 sgNKX2-5 sgH1-2 sgJAK2", "HLA-A HLA-B NKX2-1 NKX2-5 H1-2 JAK2"),
        ("NKX2-1-1 NKX2-5-1 HLA-A-2 JAK2-1", "NKX2-1 NKX2-5 HLA-A JAK2"),
        ("sgAtg5 sgAtg7 sgRag1 sgStat1", "Atg5 Atg7 Rag1 Stat1"),
        ("OCT4_NT_1 BCR_ABL1_1 JAK2_1 NT_1", "OCT4_NT BCR_ABL1 JAK2 NT"),
        ("Mycg1 Mycg2 Stat1g1 Stat1g2", "Myc Myc Stat1 Stat1"),
        ("CRISPRi_MYC_1 CRISPRa_MYC_1 MYC_enh1_1 MYC_E2_1", "CRISPRi_MYC CRISPRa_MYC MYC_enh1 MYC_E2"),
    ],
)
@pytest.mark.parametrize("is_measured", [False, True])
def test_names_give_the_same_targets_whether_or_not_the_genes_are_measured(names, targets, is_measured):
    genes = {name for name in targets.split() if "_" not in name} | {"MYC"} if is_measured else set()
    assert named_targets(names.split(), genes) == targets.split()


@pytest.mark.parametrize(
    "columns",
    [
        {"Target Gene ID": [*range(8), *[""] * 4], "Target Gene Symbol": OF_GUIDES},
        {"target_gene_name": [*OF_GUIDES[:8], "AAVS1", "olfr", "", "x"], "target_gene_id": OF_GUIDES},
        {"intended_target_name": OF_GUIDES[:8] + list("abcd"), "targeting": ["TRUE"] * 8 + ["FALSE"] * 4},
        {"target": OF_GUIDES[:8] + list("abcd"), "type": ["targeting"] * 8 + ["safe-targeting"] * 4},
    ],
)
@pytest.mark.parametrize("place", ["guides.csv", "guides.xlsx", "the counts"])
def test_targets_and_controls_come_from_whichever_column_says_so(columns, place):
    genes, guides = lane(n_cells=40)
    table = pd.DataFrame(columns, pd.Index(GUIDES, name="id"))
    if "Target Gene ID" in table:
        table["Target Gene ID"] = [*np.repeat(range(4), 2), *[""] * 4]
    table.to_csv("guides.csv")
    table.to_excel("guides.xlsx")
    if place == "the counts":
        guides.var = guides.var.join(table.astype(str))
    adata = read_screen(write_h5("a.h5", genes, guides), guides=None if place == "the counts" else place)
    assert adata.uns["guide_targets"].tolist() == OF_GUIDES


def test_entrez_numbers_alone_are_refused():
    pd.DataFrame({"id": GUIDES[:8], "Target Gene ID": np.repeat(range(6772, 6776), 2)}).to_csv(
        "g.csv", index=False
    )
    with pytest.raises(ValueError, match="are Entrez numbers"):
        read_screen(write_h5("a.h5", *lane(n_cells=40)), guides="g.csv")


def test_two_elements_with_one_name_stay_apart_and_keep_their_gene():
    places = {
        "intended_target_chr": "chr2",
        "intended_target_start": [10, 90, *[5] * 10],
        "intended_target_end": 99,
    }
    adata = read_screen(write_h5("a.h5", *lane()), guides=write_library(**places))
    assert adata.uns["guide_targets"].tolist() == ["STAT1_chr2:10-99", "STAT1_chr2:90-99", *OF_GUIDES[2:]]
    pp.assign_guides(adata)
    assert tl.guides(adata, DESIGN(guide_key="guide")).targets["own_log2_fold_change"].lt(-2).sum() == 5


def complemented(name):
    return name[:7] + name[7:9].translate(str.maketrans("ACGT", "TGCA")) + name[9:16]


@pytest.mark.parametrize("spell", [str, lambda name: name[:-2], complemented])
def test_guides_that_were_counted_apart_find_their_lane_by_their_counts(spell):
    lanes = [lane(seed, 200) for seed in (1, 2)]
    whitelist = pd.Index(random_barcodes(5000, np.random.default_rng(3))).union(lanes[0][0].obs_names)
    whitelist = whitelist.union(lanes[1][0].obs_names)
    for name, (genes, guides) in zip("ab", lanes, strict=True):
        write_h5(f"{name}.h5", genes)
        umis = np.random.default_rng(0).poisson(0.02, (len(whitelist), 13))
        umis[whitelist.get_indexer(genes.obs_names), :12] = guides.X.toarray()
        names = [f"{guide}-ACGTACGTACGT" for guide in GUIDES] + ["unmapped"]
        write_mtx({"a": "y", "b": "x"}[name], features(umis, names, "", whitelist.map(spell)), columns=["id"])
    adata = read_screen(["a.h5", "b.h5", "x", "y"], guides=write_library())
    assert (adata.obsm["guide_counts"] != sparse.vstack([guides.X for _, guides in lanes])).nnz == 0
    assert "The guides of 'x' belong to the cells of 'b'." in adata.uns["scident_notes"]


def test_each_lanes_guides_find_their_ending_after_an_aggregation():
    lanes = [lane(seed, 200) for seed in (1, 2)]
    genes = anndata.concat([genes for genes, _ in lanes], merge="same", index_unique="")
    genes.obs_names = [f"{name[:16]}-{1 + k // 200}" for k, name in enumerate(genes.obs_names)]
    paths = [write_h5("all.h5", genes), write_h5("x.h5", lanes[1][1]), write_h5("y.h5", lanes[0][1])]
    assert (read_screen(paths).obsm["guide_counts"] != sparse.vstack([x.X for _, x in lanes])).nnz == 0


def test_another_lanes_guides_are_refused():
    with pytest.raises(ValueError, match="its counts are not in the cells of any input"):
        read_screen([write_h5("a.h5", lane(1)[0]), write_h5("b.h5", lane(2)[1])])


def lines(path, values):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("\n".join(values))


def kallisto(genes, folder="kb/counts_filtered"):
    lines(f"{folder}/cells_x_genes.barcodes.txt", genes.obs_names)
    lines(f"{folder}/cells_x_genes.genes.txt", "ENSG0" + genes.var_names)
    lines(f"{folder}/cells_x_genes.genes.names.txt", genes.var_names)
    io.mmwrite(f"{folder}/cells_x_genes.mtx", genes.X)
    return "kb"


def alevin(genes):
    lines("af/alevin/quants_mat_rows.txt", genes.obs_names)
    lines("af/alevin/quants_mat_cols.txt", [name + end for end in ("", "-U", "-A") for name in GENES])
    spliced = genes.X.minimum(2)
    io.mmwrite("af/alevin/quants_mat.mtx", sparse.hstack([spliced, genes.X - spliced, 0 * spliced]))
    return "af"


def starsolo(genes):
    write_mtx("star/Solo.out/Gene/raw", lane(5)[0])
    return write_mtx("star/Solo.out/Gene/filtered", genes).parents[2]


def dragen(genes):
    write_mtx("dragen", lane(5)[0], prefix="s1.scRNA.")
    return write_mtx("dragen", genes, prefix="s1.scRNA.filtered.")


def table_with_ids(genes):
    table = genes.to_df().astype(int).T.rename_axis("gene").reset_index()
    Path("geo").mkdir()
    with gzip.open("geo/GSM1.cts.txt.gz", "wt") as file:
        table.set_axis([f"ENSG{j:011}.1" for j in range(50)]).rename_axis("gid").to_csv(file, sep="\t")
    write_library("geo/notes.csv")
    return "geo"


@pytest.mark.parametrize("write", [kallisto, alevin, starsolo, dragen, table_with_ids])
def test_the_folders_of_other_pipelines(write):
    genes, _ = lane(n_cells=40)
    pd.testing.assert_frame_equal(read_screen(write(genes)).to_df(), genes.to_df())


def test_unfiltered_droplets_serve_for_guides_alone():
    genes, guides = lane(n_cells=40)
    kallisto(guides, "kite/counts_unfiltered")
    assert read_screen([kallisto(genes), "kite"]).obsm["guide_counts"].sum() == guides.X.sum()
    kallisto(genes, "raw only/counts_unfiltered")
    with pytest.raises(ValueError, match="lists every droplet"):
        read_screen("raw only")


def test_parse_as_geo_lists_it():
    Path("geo").mkdir()
    lanes = [lane(seed, 40) for seed in (1, 2)]
    for k, parts in enumerate(lanes):
        for part, folder, name in zip(parts, ["DGE", "guide_RNAs"], ["genes", "guides"], strict=True):
            prefix = f"geo/GSE1_rep{k}_{folder}_filtered_"
            io.mmwrite(f"{prefix}count_matrix.mtx", part.X)
            pd.DataFrame({"gene_id": part.var_names, "gene_name": part.var_names}).to_csv(
                f"{prefix}all_{name}.csv"
            )
            pd.DataFrame({"bc_wells": [f"01_{j:02}_01" for j in range(40)]}).to_csv(
                f"{prefix}cell_metadata.csv"
            )
    assert (read_screen("geo").obsm["guide_counts"] != sparse.vstack([x.X for _, x in lanes])).nnz == 0


def scaled(counts):
    return counts / counts.sum(axis=1, keepdims=True) * 1e4


@pytest.mark.parametrize("mean", [0.3, 5])
@pytest.mark.parametrize("log", [np.log1p, lambda x: np.log1p(scaled(x)), lambda x: np.log2(1 + scaled(x))])
def test_logarithms_are_no_fractional_counts(log, mean):
    adata = poisson_screen(np.resize(["A", "control"], 200), np.log(mean / 5), 100)
    design = DESIGN(allow_fractional_counts=True)
    counts = adata.X.copy()
    for corrected in counts * 0.3, np.maximum(counts - np.random.default_rng(0).random(counts.shape) / 3, 0):
        adata.X = corrected
        assert tl.hits(adata, design)["n_cells"].item() == 100
    adata.X = log(counts)
    with pytest.raises(ValueError, match="holds logarithms"):
        tl.hits(adata, design)


def test_cells_that_are_there_twice_are_refused_unless_chance_explains_it():
    genes, _ = lane()
    with pytest.raises(ValueError, match="100 cells have exactly the counts of another"):
        tl.hits(anndata.concat([genes, genes[:100]], index_unique="_"), LABELLED)
    assert len(tl.hits(genes[:, :2].copy(), LABELLED)) == 4


def doses(typed, **columns):
    obs = pd.DataFrame({"drug": ["DMSO"] + ["Dex"] * len(typed), "dose": ["0", *typed]} | columns)
    design = Design(perturbation_key="drug", control="DMSO", dose_key="dose")
    return [
        str(label).removeprefix("Dex@") for label in design.read_labels(AnnData(obs=obs.rename(index=str)))
    ]


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        (["0,5", "10", "1.000", "10.000"], ["0.5", "10", "1000", "10000"]),
        (["0.100", "1.000", "10"], ["0.1", "1", "10"]),
        (["0p5 uM", "1p5uM", "5pM"], ["500nM", "1.5uM", "5pM"]),
        (["1 000 nM", "2'500 nM"], ["1uM", "2.5uM"]),
    ],
)
def test_doses_as_they_are_typed(typed, expected):
    assert doses(typed)[1:] == expected


@pytest.mark.parametrize("typed", [["1", "100", "1.000"], ["2x10"], ["1 to 10"]])
def test_unclear_doses_are_refused(typed):
    with pytest.raises(ValueError, match=r"thousands or decimals|not a number"):
        doses(typed)


def test_units_in_a_column_of_their_own():
    assert doses(["10", "10", "doublet"], dose_unit=["nM", "nM", "µM", "nM"])[1:] == ["10nM", "10uM", "nan"]
    assert doses(["10", "0.5"], dose_unit=["µM"] * 3)[1:] == ["10uM", "500nM"]


def test_wells_with_no_drug_at_dose_0_are_controls_only_if_there_are_no_others():
    assert doses(["0", "5"], drug=[None, None, "Dex"]) == ["DMSO", "DMSO", "5"]
    assert doses(["0", "5"], drug=["DMSO", None, "Dex"]) == ["DMSO", "nan", "5"]


@pytest.mark.parametrize(
    "text",
    [
        "S1\tna\tSTAT1, JAK2, IRF1\nS2\t\tA1,B1\n",
        "S1\tSTAT1\tJAK2\tIRF1\nS2\tA1\tB1\n",
        'S1\t"Up in IFN\tSTAT1\tJAK2\tIRF1\nS2\tna\tA1\tB1\n',
        '"S1"\t"Up, in IFN"\t"STAT1"\t"JAK2"\t"IRF1"\nS2\tR-HSA-1\tA1,1.0\tB1,-2\n',
        'S1,"Up, in IFN",STAT1,JAK2,IRF1\nS2,http://x,A1,B1,\n',
        "S1\tSTAT1,JAK2,IRF1\nS2\tA1,B1\n",
    ],
)
def test_gene_sets_are_whole(text):
    Path("s.gmt").write_text(text)
    assert read_gene_sets("s.gmt") == {"S1": ["STAT1", "JAK2", "IRF1"], "S2": ["A1", "B1"]}


@pytest.mark.parametrize("header", ["Gene,Perturbation", "response_id,grna_target"])
def test_the_headers_of_a_table_of_pairs(header):
    Path("p.csv").write_text(f"{header}\nG1,STAT1\n")
    table = tl.genes(lane()[0], LABELLED, pairs=read_pairs(Path("p.csv")))
    assert table[["perturbation", "gene"]].to_numpy().tolist() == [["STAT1", "G1"]]


def test_an_error_does_not_quote_a_whole_row():
    genes, _ = lane()
    genes.obs.groupby("guide").apply(lambda cells: ", ".join(cells.index), include_groups=False).to_csv(
        "d.csv", header=False
    )
    with pytest.raises(ValueError, match=r"d\.csv") as error:
        read_screen(
            write_h5("a.h5", genes, features(genes.X[:, :1], ["x"], GUIDE, genes.obs_names)), calls="d.csv"
        )
    assert len(str(error.value)) < 500
