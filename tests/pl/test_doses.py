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
    points, curve, halfway, ec50, vehicle = ax.lines[2:]
    own = result.points.query("perturbation == @DRUG and feature == 'gene2'")
    fit = result.genes.query("perturbation == @DRUG and gene == 'gene2'").iloc[0]
    assert_allclose(points.get_xydata(), np.c_[own["dose"], 2 ** own["effect"]].astype(float))
    ends = np.log2(np.array(ax.collections[0].get_segments())[..., 1])
    assert_allclose(np.diff(ends)[:, 0], 2 * 1.96 * own["standard_error"], rtol=1e-4)
    assert_allclose(ec50.get_xdata(), fit[["ec50_low", "ec50", "ec50_high"]].astype(float))
    dose, effect = curve.get_xydata().T
    assert_allclose(effect, 1 + 2 * dose / (dose + 100), rtol=0.15)
    assert_allclose(effect, 2 ** result.curve(DRUG, dose, gene="gene2"))
    assert_allclose(halfway.get_xydata(), [[fit["ec50"], np.interp(fit["ec50"], dose, effect)]], rtol=0.01)
    assert halfway.get_ydata()[0] == pytest.approx((1 + 3) / 2, rel=0.1)
    assert (ax.get_xscale(), ax.get_xlabel()) == ("log", "dose (nM)")
    assert ax.get_xticklabels()[0].get_text() == "vehicle"
    assert vehicle.get_xydata().tolist() == [[ax.get_xticks()[0], 1]]
    assert float(read.key(ax)[0].split()[2]) == pytest.approx(fit["ec50"], rel=0.05)


def test_no_ec50_is_drawn_where_none_was_found(result, read):
    ax = pl.dose_response(result, "weak", genes=["gene0", "gene30"])
    assert read.key(ax) == ["gene0: EC50 not bracketed", "gene30: no trend found"]
    assert [line.get_linestyle() for line in ax.lines[2:]] == ["None", "--", "None", "None"]


def test_a_drug_is_drawn_as_a_share_of_its_own_plateau(result):
    points, _, halfway = pl.dose_response(result, DRUG).lines[2:5]
    dose, percent = points.get_xydata().T
    assert_allclose(percent, 100 * dose / (dose + 100), atol=8)
    assert halfway.get_ydata() == pytest.approx([50])
    with pytest.raises(ValueError, match=r"Pass one of these as drug.*'weak'"):
        pl.dose_response(result, genes="gene2")


def test_drugs_are_compared_on_the_same_genes(read):
    """One drug doubles twenty genes, and the other triples one. On its own gene, that one is the stronger."""
    dose = np.repeat([0, 0, 0, *[1, 10, 100] * 2], 300)
    labels = np.repeat(["control", "broad", "narrow"], 900)
    genes = np.arange(100)
    rise = np.outer(labels == "broad", genes < 20) + 2 * np.outer(labels == "narrow", genes == 20)
    change = np.log1p(rise * (dose / 100)[:, None])
    adata = poisson_screen(labels, change, 100, dose=dose, well=np.arange(len(dose)) // 100)
    design = DESIGN(dose_key="dose", replicate_key="well", size_factor_key="size")
    found = tl.dose_response(adata, design, programmes=False, fdr=0.001)
    drugs = found.drugs.set_index("perturbation").loc[["broad", "narrow"]]
    assert drugs["highest_dose_effect"].is_monotonic_increasing
    assert_allclose(drugs["strength"], [np.sqrt(20 / 21), np.log2(3) / np.sqrt(21)], rtol=0.1)
    ax = pl.dose_response(found)
    assert read.rows(ax) == ["broad", "narrow"]
    assert_allclose(ax.containers[0].datavalues, drugs["strength"])
