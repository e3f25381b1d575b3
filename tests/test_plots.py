import numpy as np
import pytest
from matplotlib import pyplot as plt
from support import quick_model

from scident import pl, tl
from scident.model import VARIANTS


@pytest.fixture(autouse=True)
def _headless():
    plt.switch_backend("agg")
    yield
    plt.close("all")


def test_training_curves_show_the_constraint_against_its_bound(model):
    panel = {ax.get_title(): ax for ax in pl.training_curves(model).axes}["CKA between the blocks"]
    lines = {line.get_label(): line.get_ydata() for line in panel.lines}
    np.testing.assert_array_equal(lines["held out"], model.history["cka_validation"].squeeze())
    assert lines["bound"][0] == model.objective.cka_bound


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_variant_has_curves_in_every_panel(screen, variant):
    assert all(ax.lines for ax in pl.training_curves(quick_model(screen, variant=variant)).axes)


def test_agreement_bars_are_the_table(screen):
    a, b = np.random.default_rng(0).normal(size=(2, 400, 3))
    axes = tl.stability(screen, [a, a + b], perturbation_key="perturbation", control="control").axes
    heights = [bar.get_height() for bar in pl.axis_agreement(axes).axes[0].patches]
    np.testing.assert_allclose(heights, axes[["raw", "matched", "linear"]].T.to_numpy().ravel())


def test_the_heat_map_rows_belong_to_their_labels_which_stay_text(model, screen):
    labels = screen.obs["perturbation"] = screen.obs["perturbation"].cat.rename_categories(
        {"P1T1": r"$\oops$"}
    )
    figure, salient = pl.perturbation_axes(screen, model), model.get_latent_representation()
    figure.canvas.draw()
    ax = figure.axes[0]
    for tick, row in zip(ax.get_yticklabels(), ax.images[0].get_array(), strict=True):
        used = labels.isin([tick.get_text(), "control"])
        columns = np.c_[labels != "control", screen.obs["lane"] == "a", np.ones(screen.n_obs)]
        expected = np.linalg.lstsq(columns[used], salient[used], rcond=None)[0][0]
        np.testing.assert_allclose(row, expected, atol=1e-5)
    assert (
        pl.perturbation_axes(screen, model, max_perturbations=3).axes[0].get_title() == "3 of 8 perturbations"
    )


def test_result_figures_draw_the_tables_values(fitted):
    adata, model = fitted[0].copy(), fitted[1]
    hits, genes = tl.hits(adata, model), tl.genes(adata, model)
    ax = pl.hits(hits, max_rows=3).axes[0]
    top = hits["effect"].nlargest(3)
    assert [label.get_text() for label in ax.get_yticklabels()] == top.index.tolist()
    np.testing.assert_allclose(ax.lines[0].get_xdata(), top)

    ax = pl.genes(genes, ["P2T1", "P1T1"], max_genes=4).axes[0]
    shown = [label.get_text() for label in ax.get_xticklabels()]
    expected = genes.query("perturbation == 'P1T1'").set_index("gene").loc[shown, "log2_fold_change"]
    np.testing.assert_allclose(ax.collections[0].get_array()[1], expected)
    best = genes.query("perturbation == 'P1T1'")["gene"].iloc[0]
    assert pl.volcano(genes, "P1T1").axes[0].texts[0].get_text() == best

    found = tl.programmes(adata, model, hits=hits)
    np.testing.assert_allclose(
        pl.programmes(found).axes[0].collections[0].get_array(), found.targets.loc[found.clusters.index]
    )
    assert pl.programmes(found, max_rows=4).get_suptitle() == "Top 4 of 8 clustered hits"
    prediction = tl.counterfactual(
        adata, model, to="P1T1", indices=adata.obs["perturbation"] == "control", n_samples=5
    )
    gene = pl.counterfactual(prediction).axes[0].get_yticklabels()[0].get_text()
    assert adata.varm["true_log2_fold_change"][adata.var_names.get_loc(gene), 0] != 0
