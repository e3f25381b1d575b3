"""The figures of results that hold several tables, on what the analyses return."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import DESIGN, poisson_screen

from scident import pl, pp, tl
from scident.datasets import demo_screen


@pytest.fixture(scope="module")
def programmes():
    return tl.programmes(demo_screen(n_cells=1500), DESIGN())


@pytest.fixture(scope="module")
def guided():
    """Two knock-downs with two guides each, of which gene1_2 does nothing."""
    guides = np.repeat(["NT_1", "NT_2", "gene0_1", "gene0_2", "gene1_1", "gene1_2"], 80)
    labels = [name.split("_")[0].replace("NT", "control") for name in guides]
    change = np.zeros((len(guides), 40))
    change[np.isin(guides, ["gene0_1", "gene0_2"]), 0:20:2] = -1.5
    change[guides == "gene1_1", 1:20:2] = -1.5
    return poisson_screen(labels, change, guide=guides, lane=["x", "y", "y"] * 160)


def test_programmes_and_clusters_have_the_names_of_the_tables(programmes, read):
    ax = pl.programmes(programmes)
    drawn = read.colours(ax)
    assert_allclose(drawn, programmes.targets.loc[programmes.clusters.index])
    assert [name.split(":")[0] for name in drawn] == programmes.targets.columns.tolist()
    for text in ax.texts:
        target = drawn.index[int(text.get_position()[1])]
        assert text.get_text() == programmes.cluster_names[target]
    assert len(ax.texts) == programmes.cluster_names.nunique() > 0
    n_clusters = programmes.clusters.nunique()
    assert n_clusters > 1
    assert programmes.clusters[read.rows(pl.programmes(programmes, max_rows=n_clusters))].is_unique


def test_one_programme_has_its_activities_with_intervals_and_its_genes(programmes, read):
    drawn = read.points(pl.programmes(programmes, programme="salient_2"))
    table = programmes.activities.query("programme == 'salient_2'").set_index("perturbation")
    expected = table.loc[drawn.index, ["activity", "activity_low", "activity_high"]]
    assert_allclose(drawn[["value", "low", "high"]], expected)
    scores = programmes.genes.query("programme == 'salient_2'").set_index("gene")["weight"]
    assert read.bars(pl.programme_genes(programmes, "salient_2", max_genes=5)) == scores.head(5).to_dict()
    named = scores.iloc[[-1, 0]]
    assert read.bars(pl.programme_genes(programmes, "salient_2", genes=named.index)) == named.to_dict()


def test_compared_programmes_and_gene_sets(programmes, read):
    comparison = tl.compare_programmes(programmes, programmes)
    ax = pl.compare_programmes(comparison)
    assert_allclose(read.colours(ax), comparison.correlations)
    assert read.dots(ax) == {(name, name) for name in programmes.targets}
    table = tl.enrichment(programmes, programmes.gene_sets())
    ax = pl.enrichment(table, "salient_2")
    expected = table.query("programme == 'salient_2' and qvalue <= 0.05").set_index("pathway")["qvalue"]
    drawn = {read.notes(ax)[round(bar.get_center()[1])]: 10 ** -bar.get_width() for bar in ax.patches}
    assert drawn == pytest.approx(expected.to_dict(), rel=1e-9, abs=0)


def test_guides_have_their_names_verdicts_and_shares_of_responders(guided, read):
    design = DESIGN(guide_key="guide", size_factor_key="size")
    result = tl.guides(guided, design, modality="interference")
    table = result.guides.set_index("guide")
    drawn = read.points(pl.guides(result, "gene1"))
    assert drawn["label"].to_dict() == {"gene1_1": "has a phenotype", "gene1_2": "failed"}
    expected = table.loc[drawn.index, ["own_log2_fold_change", "own_low", "own_high"]]
    assert_allclose(drawn[["value", "low", "high"]], expected)
    assert_allclose(read.points(pl.guides(result)).loc["gene1", "value"], drawn["value"])
    responders = tl.responders(guided, design, key_added=None)
    ax = pl.responders(responders)
    assert read.bars(ax) == pytest.approx((100 * responders.targets["efficiency"]).to_dict())
    drawn = {(read.rows(ax)[round(y)], x) for x, y in ax.lines[0].get_xydata()}
    assert drawn == {(row.perturbation, 100 * row.efficiency) for row in responders.guides.itertuples()}


def test_the_audit_and_the_guide_calls_count_cells(guided, read):
    audit = tl.audit(guided, DESIGN(batch_key="lane"))
    assert read.bars(pl.audit(audit)) == {"gene0": 160, "gene1": 160}
    assert read.bars(pl.audit(audit, panel="lanes")) == {"x": 54, "y": 106}
    adata = guided.copy()
    adata.obs.loc[adata.obs_names[:7], "guide"] = None
    assignment = pp.assign_guides(adata, calls="guide", qc=False)
    assert pl.guide_assignment(assignment).patches[0].get_data().values.tolist() == [80] * 5 + [73]
    assert read.bars(pl.guide_assignment(assignment, panel="excluded")) == {"no guide": 7}
    with pytest.raises(ValueError, match="without UMI counts"):
        pl.guide_assignment(assignment, panel="umis")
