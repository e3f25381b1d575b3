"""What a target does where it lies, and to other targets' genes."""

import networkx
import numpy as np
import pandas as pd
import pytest
from support import DESIGN, SHARED, poisson_screen

from scident import io, pl, tl

N_GENES = 600
GUIDED = DESIGN(guide_key="guide")


def screen(effects, n_cells=240, seed=0, share=1.0):
    """Genes lie 200 kb apart, 100 on a chromosome. A target moves its genes in a ``share`` of its cells."""
    labels = np.repeat([*effects, "control"], [n_cells] * len(effects) + [1200])
    change = np.zeros((len(labels), N_GENES))
    responds = np.random.default_rng(seed).random(len(labels)) < share
    for target, genes in effects.items():
        change[np.ix_((labels == target) & responds, [*genes])] = [*genes.values()]
    guides = [
        f"{label.replace('+', '_')}_{k % (6 if label == 'control' else 3)}" for k, label in enumerate(labels)
    ]
    adata = poisson_screen(labels, change - 1.5, N_GENES, seed, guide=guides)
    number = np.arange(N_GENES)
    places = {"symbol": adata.var_names, "chromosome": number // 100 + 1, "tss": 200_000 * (number % 100 + 1)}
    io.add_genome(adata, pd.DataFrame(places))
    return adata


def test_an_enhancer_is_tested_on_its_genes_in_the_direction_of_the_controls():
    effects = {
        "gene10": {10: -2},
        "chr2:1000000-1000100": {105: -0.4, 103: 0.6},
        "chr3:1000000": {},
        "nowhere": {},
    }
    found = tl.cis(screen(effects), GUIDED)
    assert (found.alternative, found.unplaced) == ("less", ["nowhere"])
    called = found.pairs.query("qvalue <= 0.05")
    assert called[["gene", "kind", "distance"]].to_numpy().tolist() == [
        ["gene10", "own gene", 0],
        ["gene105", "element", 199_950],
    ]
    elements = found.pairs.query("kind == 'element'")
    assert elements["qvalue"].iloc[0] == pytest.approx(10 * elements["pvalue"].iloc[0])
    assert set(found.self_check["n_genes_tested"]) == {15}
    assert len(found.self_check) == 10
    assert found.self_check["share_under_0.05"].mean() < 0.1
    ax = pl.locus(found, "chr2:1000000-1000100")
    (fell,) = (line for line in ax.lines if line.get_color() == "#0072b2" and len(line.get_xdata()))
    assert fell.get_xydata().tolist() == [[199.95, called["log2_fold_change"].iloc[1]]]


def test_without_a_positive_control_both_directions_are_tested():
    adata = screen({"chr2:1000000": {105: 0.6}})
    assert tl.cis(adata, GUIDED).pairs.query("qvalue <= 0.001")["gene"].tolist() == ["gene105"]
    assert tl.cis(adata, GUIDED, modality="interference").pairs["qvalue"].min() > 0.05


@pytest.mark.parametrize("sign", [-1, 1])
def test_a_neighbour_is_flagged_and_is_no_phenotype(sign):
    broad = dict.fromkeys(range(1, N_GENES, 4), sign)
    effects = {
        "gene10": {10: 2 * sign, 11: sign},
        "gene210": {210: 2 * sign},
        "gene300": broad | {300: 2 * sign},
    }
    adata = screen(effects)
    found = tl.guides(adata, GUIDED)
    assert found.targets["neighbour"].dropna().to_dict() == {"gene10": "gene11"}
    assert (found.targets["verdict"] == "has a phenotype").tolist() == [False, False, True]
    assert found.guides.dropna(subset="flag").groupby("flag")["perturbation"].agg(list).to_dict() == {
        "moves a neighbouring gene": ["gene10"] * 3
    }
    del adata.uns["scident_genome"]
    assert tl.guides(adata, GUIDED).targets.loc["gene10", "verdict"] == "has a phenotype"


def test_a_lost_arm_is_flagged_and_is_neither_phenotype_nor_programme():
    arm = dict.fromkeys(range(140, 200), -np.log(2))
    adata = screen({"gene140": arm, "gene145": arm, "gene350": {}, "gene450": {}}, 600, share=0.5)
    table = tl.chromosome_loss(adata, GUIDED).set_index("perturbation")
    lost = table.query("status == 'part of chromosome lost'")
    assert sorted(lost.index) == ["gene140", "gene145"]
    assert lost["share_lost"].tolist() == pytest.approx([0.5, 0.5], abs=0.07)
    assert (lost["end"] == 20_000_000).all()
    assert "has a phenotype" not in set(tl.guides(adata, GUIDED).targets["verdict"])
    assert tl.programmes(adata, GUIDED).targets.empty
    assert sorted(pl.chromosome_loss(table).lines[0].get_xdata()) == pytest.approx(
        sorted(100 * lost["share_lost"])
    )
    del adata.uns["scident_genome"]
    assert tl.programmes(adata, GUIDED).targets.shape[1] == 1


def test_a_broad_response_is_no_lost_arm():
    rng = np.random.default_rng(0)
    effects = {
        f"gene{j}": dict(enumerate(rng.normal(0, 0.4, N_GENES) * (rng.random(N_GENES) < 0.3)))
        for j in range(5, 600, 10)
    }
    pvalues = tl.chromosome_loss(screen(effects, 60), DESIGN())["pvalue"]
    assert pvalues.count() == 60
    assert (pvalues < 0.05).sum() <= 6
    assert pvalues.median() < 0.75


def test_a_prepared_screen_knows_that_the_genome_changed():
    adata = screen({"gene10": {}})
    prepared = tl.prepare(adata, DESIGN())
    del adata.uns["scident_genome"]
    with pytest.raises(ValueError, match=r"scident_genome.* has changed"):
        tl.guides(adata, prepared)


def test_the_network_has_the_effects_on_other_targets_genes(tmp_path):
    effects = {
        "gene10": {10: -2, 11: -1, 210: -1, 310: 1, 400: 1},
        "gene11": {11: -2},
        "gene210": {210: -2, 310: 1},
        "gene310": {310: -2},
        "gene10+gene210": {310: 2},
        "<enh>\x07s": {10: -1},
    }
    edges = tl.network(screen(effects), GUIDED)
    expected = {
        ("gene10", "gene210"): "activates",
        ("gene10", "gene310"): "represses",
        ("gene210", "gene310"): "represses",
    }
    assert edges.set_index(["regulator", "gene"])["regulation"].to_dict() == expected | {
        ("<enh>\x07s", "gene10"): "activates"
    }
    io.write_graph(edges, tmp_path / "graph.graphml")
    graph = networkx.read_graphml(tmp_path / "graph.graphml")
    assert networkx.get_edge_attributes(graph, "regulation") == expected | {("<enh>s", "gene10"): "activates"}
    assert graph.edges["gene10", "gene210"]["log2_fold_change"] == pytest.approx(-1 / np.log(2), abs=0.3)
    assert len(pl.network(edges).patches) == 4


def test_a_real_interferon_response_is_no_lost_chromosome(shared):
    adata = shared("kang2018_ifnb.h5ad")
    adata = adata[adata.obs["cell_type_coarse"] == "CD4+ T cells"].copy()
    names = np.resize(["TYK2", "IRF3", "IFNGR1", "STAT1"], adata.n_obs)
    adata.obs["perturbation"] = np.where(adata.obs["is_control"], "control", names)
    io.add_genome(adata, SHARED / "genome/tss_grch37.csv.gz")
    assert set(tl.chromosome_loss(adata, DESIGN())["status"]) == {"no loss found"}


def test_lrrcc1s_guides_lower_e2f5(shared):
    adata = shared("schraivogel2020_tapseq.h5ad")
    io.add_genome(adata, SHARED / "genome/tss_grch38.csv.gz")
    targets = tl.guides(adata, DESIGN(guide_key="guide", batch_key="lane")).targets
    assert targets["neighbour"].dropna().to_dict() == {"LRRCC1": "E2F5"}
    assert targets.loc["LRRCC1", "verdict"] == "knocked down, no other effect"
