import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot as plt
from support import DESIGN, poisson_screen, quick_model

from scident import pl, tl
from scident.model import Frame

WEIGHTS = np.zeros((2, 80))
WEIGHTS[0, :12] = np.resize([1.0, -1.0], 12)
WEIGHTS[1, 20:30] = -1.0
TARGETS = pd.DataFrame(
    [[0, 0], [1, 0], [0.5, 0], [0, 1], [0, -0.5], [0, 0]], ["control", "A1", "A2", "B1", "B2", "null"]
)


def planted(targets=TARGETS, seed=0):
    labels = np.repeat(targets.index, 150)
    return poisson_screen(labels, np.log(2) * targets.loc[labels].to_numpy() @ WEIGHTS, 80, seed)


def implied(result):
    """Targets by genes: the log2 fold changes that the activities and the weights give."""
    weights = result.genes.pivot(index="programme", columns="gene", values="weight")
    activities = result.activities.pivot(index="perturbation", columns="programme", values="activity")
    return (activities @ weights)[[f"gene{j}" for j in range(80)]]


def test_a_design_gives_the_planted_genes_weights_and_targets():
    adata = planted()
    result = tl.programmes(adata, DESIGN(size_factor_key="size"))
    assert {name: sorted(genes) for name, genes in result.gene_sets().items()} == {
        "salient_1_up": sorted(f"gene{j}" for j in range(0, 12, 2)),
        "salient_1_down": sorted(f"gene{j}" for j in range(1, 12, 2)),
        "salient_2_down": [f"gene{j}" for j in range(20, 30)],
    }
    truth = TARGETS[1:] @ WEIGHTS
    np.testing.assert_allclose(implied(result), truth, atol=0.25)
    per_step = result.genes.pivot(index="programme", columns="gene", values="log2_fold_change")
    np.testing.assert_allclose((result.targets @ per_step)[implied(result).columns], truth, atol=0.3)

    rows = result.activities
    excludes_zero = (rows["activity_low"] > 0) | (rows["activity_high"] < 0)
    assert excludes_zero[TARGETS[1:].to_numpy().ravel() != 0].all()
    assert not excludes_zero[rows["perturbation"] == "null"].any()
    np.testing.assert_allclose(rows["activity_high"] - rows["activity"], 1.96 * rows["standard_error"], 1e-3)
    overview = result.overview()
    assert overview["targets"].tolist() == ["A1, A2", "B1, B2 (reversed)"]
    assert overview["name"]["salient_2"] == "↓ ".join(result.gene_sets()["salient_2_down"][:3]) + "↓"

    # A step is a unit of the targets' shifts, and a score is what it does to log1p expression.
    expression = np.log1p(adata.to_df()["gene0"])
    change = expression.groupby(adata.obs["perturbation"]).mean()
    score = adata.varm["scident_programmes"].loc["gene0", "salient_1"]
    expected = (change["A1"] - change["control"]) / expression.std()
    assert score * result.targets.loc["A1", "salient_1"] == pytest.approx(expected, rel=0.2)
    assert max(map(len, tl.programmes(adata, DESIGN(), n_genes=3).gene_sets().values())) == 3


def test_a_screen_with_no_effect_has_empty_tables():
    result = tl.programmes(planted(0 * TARGETS), DESIGN())
    assert result.gene_sets() == {}
    assert result.targets.shape == (5, 0)
    assert result.overview(tl.enrichment(result, {"set": ["gene1"]})).empty
    assert result.activities.empty


def test_a_supplied_frame_gives_the_genes_and_this_screen_the_activities():
    frame = Frame.fit(planted(), DESIGN(size_factor_key="size"))
    swapped = TARGETS.rename({"A1": "B1", "B1": "A1"}).sort_index()
    adata = planted(swapped, seed=1)
    model = quick_model(adata, max_steps=2, salient_prior=frame, setup={"size_factor_key": "size"})
    found = implied(tl.programmes(adata, model))
    np.testing.assert_allclose(found, swapped.loc[found.index] @ WEIGHTS, atol=0.3)


def test_at_high_moi_the_activities_are_the_targets_and_not_the_labels():
    pairs = pd.DataFrame([[1, 1], [0.5, -0.5]], ["A1+B1", "A2+B2"])
    result = tl.programmes(planted(pd.concat([TARGETS, pairs])), DESIGN(moi="high", size_factor_key="size"))
    np.testing.assert_allclose(implied(result), TARGETS[1:] @ WEIGHTS, atol=0.35)


def test_a_model_with_no_frame_is_decoded(screen):
    result = tl.programmes(screen, quick_model(screen, max_steps=30, salient_prior="learned"))
    assert result.genes.columns.tolist() == [
        "programme",
        "gene",
        "log2_fold_change",
        "score",
        "list",
        "caution",
    ]
    assert result.activities is None
    assert result.overview().index.equals(result.targets.columns)
    with pytest.raises(ValueError, match="no sparse programmes"):
        tl.compare_programmes(result, result)


def test_programmes_have_one_scale_and_one_that_half_of_the_cells_lack_is_marked(monkeypatch):
    labels = np.repeat(["A", "B", "weak", "control"], [200, 200, 200, 400])
    effect = np.zeros((1000, 80))
    effect[:200, :10], effect[200:400, :10], effect[400:600, 20:30] = -1, -0.5, -1
    adata = poisson_screen(labels, effect, 80)
    found = tl.programmes(adata, DESIGN())
    assert found.cautions.empty
    activities = found.activities.pivot(index="perturbation", columns="programme", values="activity")
    np.testing.assert_array_equal(found.targets, activities)
    np.testing.assert_array_equal(found.genes["log2_fold_change"], found.genes["weight"])
    np.testing.assert_allclose(
        found.cells.groupby(labels).mean().loc[activities.index], activities, atol=0.15
    )

    # The second half is fitted to cells in which the last target did nothing.
    sources = iter([adata, poisson_screen(labels, effect * (labels != "weak")[:, None], 80)])
    fit = tl._halves.fit_frame
    monkeypatch.setattr(tl._halves, "fit_frame", lambda _, *rest, **more: fit(next(sources), *rest, **more))
    found = tl.programmes(adata, DESIGN())
    weak = found.targets.loc["weak"].idxmax()
    assert found.cautions.to_dict() == {weak: "does not repeat"}
    for table in found.genes, found.activities, found.overview().reset_index():
        assert (table["caution"].notna() == (table["programme"] == weak)).all()
    ax = pl.programme_genes(found, weak)
    assert "does not repeat" in ax.get_title()
    plt.close(ax.figure)
