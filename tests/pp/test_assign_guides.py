import numpy as np
import pandas as pd
import pytest
from anndata import AnnData, read_h5ad
from matplotlib import pyplot as plt
from scipy import sparse

import scident
from scident.pp import assign_guides

NAMES = [f"{gene}g{number}" for gene in ("STAT1", "JAK2", "IRF1", "MYC", "NT") for number in range(1, 5)]


def screen(guides, names=NAMES, n_genes=10, seed=0):
    """Make cells that carry the listed guides, with a few stray UMIs."""
    rng = np.random.default_rng(seed)
    umis = rng.poisson(0.05, (len(guides), len(names)))
    for cell, carried in enumerate(guides):
        umis[cell, carried] += rng.poisson(60 * rng.lognormal(0, 0.3, len(carried)))
    adata = AnnData(rng.poisson(20 if n_genes < 100 else 0.5, (len(guides), n_genes)).astype(np.float32))
    adata.obs["lane"] = np.where(np.arange(len(guides)) < len(guides) / 2, "a", "b")
    adata.obsm["guide_counts"] = sparse.csr_matrix(umis)
    adata.uns["guide_names"] = list(names)
    return adata


def singles(n_cells=400):
    return [[cell % len(NAMES)] for cell in range(n_cells)]


def notes(adata):
    return " ".join(adata.uns["scident_notes"])


def test_low_moi_labels_single_guides_and_counts_the_rest(tmp_path):
    adata = screen([*singles(), [], [], [0, 5]])
    found = assign_guides(adata, batch_key="lane")
    assert found.moi == "low"
    assert adata.obs["guide"][:400].tolist() == NAMES * 20
    assert adata.obs["perturbation"][:20:4].tolist() == ["STAT1", "JAK2", "IRF1", "MYC", "control"]
    assert adata.obs[["guide", "perturbation"]][400:].isna().all(axis=None)
    assert adata.obs["scident_excluded"][400:].tolist() == ["no guide", "no guide", "multiplet"]
    assert found.excluded.to_dict() == {
        "a": {"no guide": 0, "multiplet": 0},
        "b": {"no guide": 2, "multiplet": 1},
    }
    assert found.guides.loc["STAT1g1", ["target", "n_called", "n_cells"]].tolist() == ["STAT1", 21, 20]
    assert adata.obsm["guide_probabilities"][402, 5] > 0.99
    assert found.umis.to_numpy().sum() == adata.obsm["guide_counts"].nnz
    assert "taken to be low" in notes(adata)
    assert "3 cells left out" in repr(found)
    plt.close(scident.pl.guide_assignment(found).figure)


def test_high_moi_joins_targets_and_keeps_cells_with_no_guide():
    rng = np.random.default_rng(0)
    mixes = [rng.choice(20, 3, replace=False) for _ in range(300)]
    adata = screen([[0, 4], [0, 1], [0, 16], [16, 17], [], *mixes])
    assert assign_guides(adata).moi == "high"
    assert adata.obs["perturbation"][:5].tolist() == ["JAK2+STAT1", "STAT1", "STAT1", "control", "control"]
    assert adata.obs["guide"].iloc[0] == "JAK2g1|STAT1g1"
    assert adata.obs["scident_excluded"].isna().all()

    adata.obs["lane"] = np.where(np.arange(adata.n_obs) == 4, "failed", "good")
    assert assign_guides(adata, batch_key="lane").excluded.loc["failed lane"].tolist() == [1, 0]


def infected(sizes):
    rng = np.random.default_rng(1)
    return screen([rng.choice(20, size, replace=False) for size in sizes])


@pytest.mark.parametrize("captured", [0.15, 0.3])
def test_poor_capture_is_no_high_moi(captured):
    rng = np.random.default_rng(0)
    sizes = (rng.random(2000) < captured) * (1 + (rng.random(2000) < 0.2))
    adata = infected(sizes)
    assert assign_guides(adata).moi == "low"
    assert (adata.obs["scident_excluded"][sizes == 0] == "no guide").all()
    assert "--moi high" in notes(adata)


def test_part_of_a_high_moi_library_keeps_every_cell_once_it_is_named():
    adata = infected(np.random.default_rng(0).poisson(0.3, 2000))
    assert assign_guides(adata, batch_key="lane", moi="high").excluded.empty


@pytest.mark.parametrize(
    ("captured", "left_out"), [(0.05, "failed lane"), (0.3, "failed lane"), (0.7, "no guide"), (1, None)]
)
def test_at_high_moi_cells_whose_guides_were_missed_are_no_controls(captured, left_out):
    rng = np.random.default_rng(0)
    in_b = np.arange(2000) >= 1000
    is_missed = in_b & (rng.random(2000) > captured)
    adata = infected(rng.poisson(4, 2000) * ~is_missed)
    found = assign_guides(adata, batch_key="lane")
    assert found.moi == "high"
    assert found.excluded.index.tolist() == [left_out] * bool(left_out)
    assert adata.obs["perturbation"][in_b if left_out == "failed lane" else is_missed].isna().all()
    assert adata.obs["perturbation"][~in_b].notna().all()


def test_at_high_moi_a_lane_that_shows_few_of_each_cells_guides_has_failed():
    adata = infected(np.random.default_rng(0).poisson(np.repeat([6, 1.2], 500)))
    assert assign_guides(adata, batch_key="lane").excluded.loc["failed lane"].tolist() == [0, 500]


LIBRARIES = {
    "pairs of targets": [[0, 4], [1, 8], [2, 16], [5, 16], [9, 16], [12, 16], [6, 13], [17, 18]],
    "one control in every vector": [[guide, 16] for guide in (0, 1, 4, 5, 8, 9, 12, 13, 17)],
    "one target twice": [[guide, guide + 1] for guide in range(0, 20, 2)],
}


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("dropout", [(0, 0), (0, 0.3), (0.5, 0), (0.5, 0.5), (0.85, 0)])
def test_half_a_construct_never_gets_a_wrong_label(library, dropout):
    vectors = np.resize(LIBRARIES[library], (1500, 2))
    seen = np.random.default_rng(0).random(vectors.shape) >= dropout
    adata = screen([vector[found] for vector, found in zip(vectors, seen, strict=True)])
    found = assign_guides(adata, batch_key="lane")
    assert (found.moi, len(found.constructs)) == ("low", len(LIBRARIES[library]))
    kept = adata.obs["guide"].notna().to_numpy()
    truth = np.array(["|".join(sorted(NAMES[guide] for guide in vector)) for vector in vectors])
    assert (adata.obs["guide"][kept].astype(str) == truth[kept]).all()
    assert kept[seen.any(axis=1) if library == "one target twice" else seen.all(axis=1)].mean() > 0.99


def test_among_constructs_a_rare_lone_guide_is_a_half_and_a_common_one_has_its_own_vector():
    adata = screen([[17], [17], *[[0, 4], [1, 8], [5, 9], [12, 13], [16]] * 60])
    assign_guides(adata)
    assert adata.obs["scident_excluded"].dropna().to_dict() == dict.fromkeys("01", "half a construct")


@pytest.mark.parametrize(
    ("name", "lane"), [("papalexi2021_guides", "replicate"), ("schraivogel2020_tapseq", "lane")]
)
def test_real_single_guide_libraries_have_no_constructs(shared, name, lane):
    found = assign_guides(shared(f"{name}.h5ad").copy(), batch_key=lane)
    assert (found.moi, len(found.constructs)) == ("low", 0)


def test_dual_guide_constructs_are_kept_and_chance_pairs_are_not():
    pairs = [[0, 1], [4, 5], [2, 6], [8, 16], [12, 16], [17, 18]]
    adata = screen([*pairs * 40, [2], [0, 4], [0, 1, 4, 5]])
    found = assign_guides(adata)
    assert found.moi == "low"
    assert len(found.constructs) == len(pairs)
    assert adata.obs["perturbation"][:6].tolist() == ["STAT1", "JAK2", "JAK2+STAT1", "IRF1", "MYC", "control"]
    assert adata.obs["scident_excluded"][-3:].tolist() == ["half a construct", "multiplet", "multiplet"]


def test_a_doubly_infected_clone_is_no_construct():
    assert assign_guides(screen([*singles(1000), *[[0, 5]] * 10])).constructs.empty


def test_doublets_within_sublibraries_are_no_constructs():
    rng = np.random.default_rng(0)
    sizes = 1 + (rng.random(4000) < 0.25)
    adata = screen([cell // 1000 * 5 + rng.choice(5, size, replace=False) for cell, size in enumerate(sizes)])
    adata.obs["lane"] = np.arange(4000) // 1000
    assert assign_guides(adata, batch_key="lane").constructs.empty


def test_cell_rangers_targets_and_guides_among_the_genes():
    adata = screen(singles())
    umis = adata.obsm["guide_counts"].toarray()
    var = pd.DataFrame(index=[*adata.var_names, *NAMES])
    var["feature_types"] = ["Gene Expression"] * 10 + ["CRISPR Guide Capture"] * 20
    mixed = AnnData(np.hstack([adata.X, umis]), var=var)
    mixed.uns["guide_targets"] = ["Ignore"] * 4 + ["A"] * 12 + ["Non-Targeting"] * 4
    assign_guides(mixed)
    assert mixed.obs["scident_excluded"].iloc[0] == "ignored guide"
    assert mixed.obs["perturbation"].value_counts().to_dict() == {"A": 240, "control": 80}


@pytest.mark.parametrize(
    ("names", "targets"),
    [
        ("sgSTAT1_1 sgSTAT1_2 sgAtg5_1 sgAtg5_2 sgNT_1", "STAT1 STAT1 Atg5 Atg5 control"),
        ("STAT1-1 STAT1-2 NKX2-1-1 NKX2-1-2 non-targeting_00012", "STAT1 STAT1 NKX2-1 NKX2-1 control"),
        ("L_MYC-A L_MYC-B L_CPQ_+_97.23-P1P2 L_CPQ_-_98.23-P1P2 L_NTC_1", "MYC MYC CPQ CPQ control"),
        ("HLA-A sgTP53 SGK1_sg1 SGK1_sg2 NTC", "HLA-A TP53 SGK1 SGK1 control"),
    ],
)
def test_targets_are_read_from_names(names, targets):
    adata = screen([[cell % 5] for cell in range(100)], names.split())
    adata.var["symbol"] = ["HLA-A", "TP53", *"abcdefgh"]
    assert assign_guides(adata).guides["target"].tolist() == targets.split()
    assert "read from their names" in notes(adata)


@pytest.mark.parametrize(
    "names", ["guide_1 guide_2 guide_3", "ACGTT GGTAC TTAGC", "x_1 x_2 NT_1", "11 12 13"]
)
def test_names_with_no_target_are_refused(names):
    adata = screen([[0], [1], [2]], names.split())
    with pytest.raises(ValueError, match="--guides TABLE"):
        assign_guides(adata)
    assert list(adata.obs) == ["lane"]


@pytest.mark.parametrize("control", ["AAVS1_1", "AAVS1", "AAV*"])
def test_naming_a_control_guide_brings_in_its_siblings(control):
    adata = screen(
        [[cell % 7] for cell in range(140)], ["A_1", "A_2", "B_1", "B_2", "AAVS1_1", "AAVS1_2", "lacZ"]
    )
    found = assign_guides(adata, control=[control, "lacZ"])
    assert found.guides["target"].tolist() == [*"AABB", *["control"] * 3]


@pytest.mark.parametrize(
    ("last", "control", "target"), [("NT", None, "CTRL"), ("B", None, "control"), ("NT", "CTRL", "control")]
)
def test_the_gene_ctrl_is_a_target_beside_other_controls(last, control, target):
    adata = screen([[cell % 3] for cell in range(60)], ["g1", "g2", "g3"])
    adata.var_names = ["CTRL", *adata.var_names[1:]]
    adata.uns["guide_targets"] = ["CTRL", "A", last]
    assert assign_guides(adata, control=control).guides.loc["g1", "target"] == target


def test_words_for_no_call_are_no_guides():
    words = ["no_sgRNA", "No gRNA", "Undetected", "not detected", "Multiplets", "doublets"]
    adata = AnnData(obs=pd.DataFrame({"call": [*words, "A_1", "A_2", "B_1", "B_2"]}).rename(index=str))
    assign_guides(adata, calls="call")
    assert adata.obs["scident_excluded"].dropna().tolist() == ["no guide"] * 4 + ["multiplet"] * 2


def test_calls_of_other_tools():
    adata = screen(singles(40))
    adata.obsm["guide_calls"] = adata.obsm["guide_counts"] > 10
    assign_guides(adata, calls="guide_calls")
    assert adata.obs["guide"].tolist() == NAMES * 2
    assert "guide_probabilities" not in adata.obsm

    bare = AnnData(obs=pd.DataFrame(index=list("abcdef")))
    bare.obs["guide"] = ["A_+_1", "A_-_2+B_+_3", "B_+_4", "negative", "multiple", None]
    plt.close(scident.pl.guide_assignment(assign_guides(bare, calls="guide", moi="high")).figure)
    assert bare.obs["perturbation"].dropna().tolist() == ["A", "A+B", "B", "control", "control"]
    assert bare.obs["scident_excluded"]["e"] == "multiplet"


def test_earlier_columns_are_kept_once():
    adata = screen(singles())
    adata.obs["perturbation"] = "mine"
    assign_guides(adata)
    assign_guides(adata)
    assert (adata.obs["perturbation_original"] == "mine").all()
    assert adata.obs.shape[1] == 5
    assert len(set(adata.uns["scident_notes"])) == len(adata.uns["scident_notes"])


def test_poor_cells_are_flagged_and_phenotypes_and_cell_types_are_not(tmp_path):
    adata = screen(singles(800), n_genes=2000)
    adata.var_names = ["MT-CO1", *adata.var_names[1:]]
    adata.X[0, 100:] = 0
    adata.X[1, 0] = 900
    adata.X[2, 200:] = 0
    adata.X[2] *= 10
    adata.X[:400][np.arange(400) % 20 == 12, 0] = 900  # the phenotype of MYC
    adata.X[400:520, 150:] = 0  # a cell type in lane b
    adata.X = sparse.csr_matrix(adata.X)
    assign_guides(adata, batch_key="lane")
    expected = {"0": "low depth", "1": "high mitochondrial share", "2": "few genes"}
    assert adata.obs["scident_excluded"].dropna().to_dict() == expected
    assert "kept for 'MYC'" in notes(adata)
    assert "kept in the lanes 'b'" in notes(adata)
    assert assign_guides(adata, qc=False).excluded.empty


def test_counts_on_disk_give_the_same_labels(tmp_path):
    adata = screen(singles())
    adata.X = sparse.csr_matrix(adata.X)
    assign_guides(adata)
    adata.write_h5ad(tmp_path / "screen.h5ad")
    backed = read_h5ad(tmp_path / "screen.h5ad", backed="r")
    assign_guides(backed)
    backed.file.close()
    assert backed.obs["guide"].tolist() == adata.obs["guide"].tolist()
    assert backed.uns["scident_notes"] == adata.uns["scident_notes"]


@pytest.mark.parametrize(
    ("change", "keywords", "message"),
    [
        (lambda a: a.obsm.pop("guide_counts"), {}, "no guide UMIs"),
        (lambda a: a.uns.pop("guide_names"), {}, "one name for each column"),
        (lambda a: a.uns.update(guide_names=["A"] * 20), {}, "names repeat"),
        (lambda a: a.uns.update(guide_targets=["A"]), {}, "1 guide targets for 20"),
        (lambda a: a.obsm.update(guide_counts=a.obsm["guide_counts"] / 7), {}, "raw UMIs"),
        (lambda a: a.obsm.update(guide_counts=a.obsm["guide_counts"] * 0), {}, "No cell has a guide call"),
        (lambda a: None, {"calls": "guide_counts"}, "True and False"),
        (lambda a: None, {"calls": "lanes"}, "closest are: 'lane'"),
        (lambda a: None, {"calls": "lane"}, "library lacks"),
        (lambda a: None, {"moi": "medium"}, "not known"),
    ],
)
def test_bad_input_names_the_fix(change, keywords, message):
    adata = screen(singles(40))
    change(adata)
    with pytest.raises(ValueError, match=message):
        assign_guides(adata, **keywords)
