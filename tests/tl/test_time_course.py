"""Responses over time."""

import numpy as np
import pandas as pd
import pytest
from support import DESIGN, poisson_screen

from scident import Design, pl, tl
from scident._screen._times import read_times

GENES = np.arange(40)
TIMED = DESIGN(time_key="day", size_factor_key="size")


@pytest.mark.parametrize(
    ("typed", "values", "unit"),
    [
        ([10, 2.0, -1], [10, 2, -1], ""),
        (["Day 10", "day2", "D3", "4 days", "d_5"], [10, 2, 3, 4, 5], "day"),
        (["0", "30min", "1,5 h", "1d", "24 hr"], [0, 30, 90, 1440, 1440], "min"),
        (["D-1", "D0", "D1"], [-1, 0, 1], "day"),
        (["day-1", "day-3"], [1, 3], "day"),
        (["T0", "1,000 min", "0,125 min"], [0, 1000, 0.125], "min"),
        (pd.Categorical(["P0", "E18"], ["E18", "P0"], ordered=True), [1, 0], "step"),
        (["E10.5", "E9"], [10.5, 9], ""),
        (["day -1", "3 dpi", "untreated", None], [-1, 3, np.nan, np.nan], "day"),
        (pd.Categorical(["late", "early"], ["early", "middle", "late"], ordered=True), [1, 0], "step"),
    ],
)
def test_times_are_read_as_people_type_them(typed, values, unit):
    times = read_times(pd.Series(typed), [])
    np.testing.assert_array_equal(np.r_[times.values, np.nan][times.labels.codes], values)
    assert times.unit == unit


@pytest.mark.parametrize("typed", [["early", "late"], ["2", "6 h"], ["E18", "P2"], ["E18", "P0"]])
def test_times_that_have_no_one_order_are_refused(typed):
    with pytest.raises(ValueError, match="time_key"):
        read_times(pd.Series(typed, name="day"), [])


@pytest.fixture(scope="module")
def course():
    """Time alone moves many genes, and one target is mostly seen late. gene0 only loses its own gene."""
    label, time = np.repeat(
        np.indices((5, 4)).reshape(2, -1), np.r_[np.full(16, 150), 15, 15, 15, 500], axis=1
    )
    day = np.array([1, 2, 4, 10])[time]
    size = np.select([label == 1, label == 2], [0.1 * day * (day > 2), 0.8 - 0.08 * day])
    effect = (
        np.outer(size, GENES // 5 == 2)
        - 4 * np.outer(label == 3, GENES == 0)
        + np.outer(time, GENES % 3 - 1) / 2
    )
    labels = np.array(["control", "late", "early", "gene0", "idle"])[label]
    adata = poisson_screen(labels, np.log(2) * effect, day=[f"day {x}" for x in day])
    return adata, tl.time_course(adata, TIMED, fdr=0.01)


def test_a_response_has_a_first_time_and_a_trend(course):
    adata, found = course
    targets = found.targets.set_index("perturbation")
    assert targets.index.tolist() == ["late", "early", "gene0", "idle"]
    assert targets["status"].tolist() == ["grows", "fades", "no trend found", "no trend found"]
    np.testing.assert_array_equal(targets["first_time"], [4, 1, np.nan, np.nan])
    assert targets["peak_time"][:2].tolist() == [10, 1]
    assert found.points.query("perturbation == 'gene0'")["response"].max() < 0.8
    assert found.genes.query("perturbation == 'gene0' and gene == 'gene0'")["first_time"].item() == 1
    genes = found.genes[found.genes["qvalue"] < 0.01].groupby("perturbation", observed=True)
    assert genes["slope"].mean().to_dict() == pytest.approx({"early": -0.08, "late": 0.117}, abs=0.015)
    assert genes.size().tolist() == [5, 5]
    assert tl.hits(adata, TIMED).loc["idle", "status"] == "no effect found"
    assert tl.hits(adata, DESIGN(size_factor_key="size")).loc["idle", "status"] == "hit"


def test_times_are_drawn_as_lines(course):
    found = course[1]
    ax = pl.time_course(found, "late", genes="gene10")
    rows = found.gene_points.query("perturbation == 'late' and gene == 'gene10'")
    np.testing.assert_array_equal(ax.lines[0].get_xydata(), np.c_[[1, 2, 4, 10], rows["log2_fold_change"]])
    assert ax.get_xlabel() == "time (day)"
    with pytest.raises(ValueError, match="too many"):
        pl.time_course(found, ["late", "early"], genes=["gene1", "gene2", "gene3"])


@pytest.mark.parametrize("baseline", ["0 h", "untreated", None])
@pytest.mark.parametrize("replicate_key", [None, "donor"])
def test_one_baseline_serves_all_times_and_cancels_in_the_trend(baseline, replicate_key):
    time, donor = np.repeat(np.indices((4, 4)).reshape(2, -1), np.repeat([10, 100, 100, 100], 4), axis=1)
    effect = np.outer(0.1 * time, GENES < 4) + np.outer(time > 0, GENES // 4 == 5)
    hours = np.array([baseline, "1 h", "2 h", "3 h"])[time]
    adata = poisson_screen(np.where(time, "LPS", "control"), effect + 1, day=hours, donor=donor)
    design = DESIGN(time_key="day", size_factor_key="size", replicate_key=replicate_key)
    assert "time alone" in str(tl.plan(adata, design))
    found = tl.time_course(adata, design, fdr=0.01)
    assert found.points["time"].tolist() == [1, 2, 3]
    assert set(found.genes["gene"][found.genes["qvalue"] <= 0.01]) == {f"gene{j}" for j in range(4)}
    # The first and the last time have 5,400 counts each. The controls' 540 must play no part.
    assert found.genes["standard_error"].median() == pytest.approx(np.sqrt(2 / 5400) / 2 / np.log(2), rel=0.4)
    sets = tl.time_course(adata, design, gene_sets={"rising": ["gene0", "gene1", "gene2"]})
    assert len(pl.time_course(sets).lines[0].get_xdata()) == 3
    assert sets.genes["slope"].tolist() == pytest.approx([0.1 / np.log(2)], abs=0.03)


def test_a_time_without_its_controls_is_not_compared_with_a_later_one(course):
    adata = course[0]
    adata = adata[(adata.obs["perturbation"] != "control") | (adata.obs["day"] == "day 10")].copy()
    found = tl.time_course(adata, TIMED)
    assert set(found.points["status"][found.points["time"] < 10]) == {"not estimable"}
    assert set(found.targets["status"]) == {"few times"}
    adata.obs.loc[adata.obs_names[-1], "day"] = None
    with pytest.raises(ValueError, match="needs a time"):
        tl.hits(adata, TIMED)


def test_a_design_with_times_is_saved():
    assert Design.from_dict(TIMED.to_dict()) == TIMED


def test_the_loss_of_pou5f1_grows_by_the_day(shared):
    found = tl.time_course(shared("ishikawa2023_ipsc_timecourse.h5ad"), DESIGN(time_key="timepoint"))
    assert found.targets.loc[0, ["perturbation", "first_time", "peak_time", "status"]].tolist() == [
        "POU5F1",
        2,
        5,
        "grows",
    ]
