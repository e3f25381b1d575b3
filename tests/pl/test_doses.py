"""The figure of a dose response, on a study whose curves are known."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import DESIGN, poisson_screen

from scident import pl, tl

DRUG = r"$\oops$"
DOSES = [1, 10, 100, 1000, 10_000]


@pytest.fixture(scope="module")
def result():
    """One drug triples five genes, with an EC50 of 100 nM. The other has not levelled off at its top dose."""
    dose = np.repeat([0, *DOSES, *DOSES], 150)
    labels = np.repeat(["control", DRUG, "weak"], [150, 750, 750])
    fold = 1 + np.where(labels == DRUG, 2 * dose / (dose + 100), dose / 10_000)
    wells = np.arange(len(dose)) // 50
    change = np.outer(np.log(fold), np.arange(40) < 5)
    adata = poisson_screen(labels, change, dose=[f"{value} nM" for value in dose], well=wells)
    design = DESIGN(dose_key="dose", replicate_key="well", size_factor_key="size")
    return tl.dose_response(adata, design, programmes=False)


def test_the_points_the_curve_and_the_ec50_are_those_of_the_result(result, read):
    ax = pl.dose_response(result, DRUG, genes="gene2")
    ax.figure.draw_without_rendering()
    points, curve, ec50, vehicle = ax.lines[2:]
    own = result.points.query("perturbation == @DRUG and feature == 'gene2'")
    fit = result.genes.query("perturbation == @DRUG and gene == 'gene2'").iloc[0]
    assert_allclose(points.get_xydata(), own[["dose", "effect"]].astype(float))
    ends = np.array(ax.collections[0].get_segments())[..., 1]
    assert_allclose(np.diff(ends)[:, 0], 2 * 1.96 * own["standard_error"], rtol=1e-4)
    assert_allclose(ec50.get_xdata(), fit[["ec50_low", "ec50", "ec50_high"]].astype(float))
    dose, effect = curve.get_xydata().T
    assert_allclose(effect, np.log2(1 + 2 * dose / (dose + 100)), atol=0.2)
    assert (ax.get_xscale(), ax.get_xlabel()) == ("log", "dose (nM)")
    assert ax.get_xticklabels()[0].get_text() == "vehicle"
    assert vehicle.get_xydata().tolist() == [[ax.get_xticks()[0], 0]]
    assert float(read.key(ax)[0].split()[2]) == pytest.approx(fit["ec50"], rel=0.05)


def test_no_ec50_is_drawn_where_none_was_found(result, read):
    ax = pl.dose_response(result, "weak", genes=["gene0", "gene30"])
    assert read.key(ax) == ["gene0: EC50 not bracketed", "gene30: no trend found"]
    assert [line.get_linestyle() for line in ax.lines[2:]] == ["None", "--", "None", "None"]


def test_by_default_the_whole_drug_is_drawn_and_one_of_several_must_be_named(result):
    own = result.points.query("perturbation == @DRUG and kind == 'drug'")
    assert_allclose(pl.dose_response(result, DRUG).lines[2].get_ydata(), own["effect"])
    with pytest.raises(ValueError, match=r"Pass one of these as drug.*'weak'"):
        pl.dose_response(result)
