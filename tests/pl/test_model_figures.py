"""The figures of a trained model."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import quick_model

from scident import pl, tl
from scident.model import VARIANTS


def test_training_curves_show_the_constraint_against_its_bound(model):
    lines = {line.get_label(): line.get_ydata() for line in pl.training_curves(model, panel="cka").lines}
    np.testing.assert_array_equal(lines["held out"], model.history["cka_validation"].squeeze())
    assert lines["bound"][0] == model.objective.cka_bound
    with pytest.raises(ValueError, match=r"panel='loss' is not known.*'elbo'"):
        pl.training_curves(model, panel="loss")


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_variant_has_curves_for_controls_and_perturbed_cells(screen, variant):
    assert len(pl.training_curves(quick_model(screen, variant=variant)).lines) == 4


def test_agreement_bars_are_the_table(screen):
    a, b = np.random.default_rng(0).normal(size=(2, 400, 3))
    axes = tl.stability(screen, [a, a + b], perturbation_key="perturbation", control="control").axes
    lengths = [bar.get_width() for bar in pl.axis_agreement(axes).patches]
    assert_allclose(lengths, axes[["raw", "matched", "linear"]].T.to_numpy().ravel())


def test_the_heat_map_rows_belong_to_their_labels(model, screen, read):
    labels = screen.obs["perturbation"]
    units = model.frame.units.to_numpy()
    salient = model.get_latent_representation() / units
    for target, row in read.colours(pl.perturbation_axes(screen, model)).iterrows():
        used = labels.isin([target, "control"])
        columns = np.c_[labels != "control", screen.obs["lane"] == "a", np.ones(screen.n_obs)]
        assert_allclose(row, np.linalg.lstsq(columns[used], salient[used], rcond=None)[0][0], atol=1e-5)
    assert "3 of 8 targets" in pl.perturbation_axes(screen, model, max_perturbations=3).get_title()
    assert read.rows(pl.perturbation_axes(screen, model, ["P2T1", "P1T1"])) == ["P2T1", "P1T1"]


def test_a_prediction_and_the_leaks_are_their_tables(model, screen, read):
    prediction = tl.counterfactual(screen, model, to="P1T1", indices=np.arange(20), n_samples=5)
    ax = pl.counterfactual(prediction, genes=["gene7", "gene2"])
    named = prediction[:, ["gene7", "gene2"]]
    assert_allclose(ax.lines[0].get_xdata(), named.layers["factual"].mean(axis=0), rtol=1e-5)
    assert_allclose(ax.lines[1].get_xdata(), named.X.mean(axis=0), rtol=1e-5)
    assert_allclose(read.points(ax)["high"].iloc[::2], named.layers["high"].mean(axis=0), rtol=1e-5)
    moved = np.abs(np.log1p(prediction.X.mean(axis=0)) - np.log1p(prediction.layers["factual"].mean(axis=0)))
    assert read.rows(pl.counterfactual(prediction))[0] == prediction.var_names[moved.argmax()]
    table = tl.trust(screen, model)
    for bars in pl.trust(table).containers:
        assert_allclose(
            bars.datavalues, 100 * table["variance"][table["block"] == bars.get_label()].fillna(0)
        )
