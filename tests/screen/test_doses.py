"""Doses as people type them."""

import json

import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from hypothesis import given, settings
from hypothesis import strategies as st

from scident import Design


def labels(drugs, doses, **keywords):
    obs = pd.DataFrame({"drug": drugs, "dose": doses}).rename(index=str)
    design = Design(perturbation_key="drug", dose_key="dose", **keywords)
    return list(design.read_labels(AnnData(obs=obs)))


@pytest.mark.parametrize(
    ("spellings", "label"),
    [
        (
            ["0.1 uM", "100nM", "0,1 \u00b5M", ".1\u03bcM", "1e-7 M", "1E-4 mmol/L", " 100 NM", "0.1_uM"],
            "100nM",
        ),
        (["10 ng/ml", "10ng/mL", "0.01 ug/ml", "10 mcg/L", "1e+4 pg / ml", "0.01 ng/ul"], "10ng/ml"),
        (["1e-3", 0.001, "0,001", "0.0010", np.float32(0.001)], "0.001"),
        (["1 micromolar", "1000 nanomolar", "1uM"], "1uM"),
        (["1,000,000", 1e6, "1,000,000.0"], "1000000"),
        (["500 U/ml", "500 IU/mL", "0.5 kU/ml"], "500U/ml"),
        (["2.5%", "2,5 %"], "2.5%"),
        (["5 mg/kg", "5000 ug/kg"], "5mg/kg"),
    ],
)
def test_spellings_of_one_dose_are_one_label(spellings, label):
    doses = pd.Series([*spellings, 0], dtype=object)
    assert labels("A", doses) == [f"A@{label}"] * len(spellings) + ["vehicle"]


def test_the_vehicle_is_a_control_however_it_is_written():
    doses = [0, "0 uM", "DMSO", "Vehicle", "0,0", None, "", "0.1%", "-", "1 uM"]
    assert labels(["A"] * 5 + ["DMSO"] * 4 + ["A"], doses, control="DMSO") == ["DMSO"] * 9 + ["A@1uM"]


def test_drugs_have_units_of_their_own_or_no_dose():
    drugs = ["A", "B", "C", "KO", "unassigned", "DMSO", "B+A", "A+B", "A+B", "A+DMSO"]
    doses = ["1uM", "5 ng/ml", 3, None, "?", None, "5 ng/ml + 1 uM", "1uM+5ng/ml", "0+5ng/ml", "1 uM"]
    pair = "A@1uM+B@5ng/ml"
    expected = ["A@1uM", "B@5ng/ml", "C@3", "KO", np.nan, "DMSO", pair, pair, "B@5ng/ml", "A@1uM"]
    assert pd.Series(labels(drugs, doses, control="DMSO")).equals(pd.Series(expected))


@pytest.mark.parametrize(
    ("doses", "cause"),
    [
        (["10", "1 uM"], "mixes bare numbers with units for 'A'"),
        (["1 ng/ml", "1 uM"], "units that cannot be converted"),
        ([None, "1 uM"], "blank for some cells of 'A'"),
        (["1 MU/ml", "1 U/ml"], "milli or mega"),
        (["1,000 nM", "1 uM"], "may mean 1000 or 1.000"),
        (["-6", "-5"], "negative.*logarithms"),
        (["high", "low"], "'high' for 'A', and it is not a number"),
        (["1-10 uM", "1 uM"], "not a number"),
        (["1.2.3", "1"], "several points"),
        (["1e999", "1"], "not finite"),
    ],
)
def test_an_ambiguous_dose_is_refused_with_its_cause(doses, cause):
    with pytest.raises(ValueError, match=f"dose_key='dose'.*{cause}"):
        labels(["A", "A", "DMSO"], [*doses, None], control="DMSO")


def test_cells_at_dose_zero_do_not_hide_a_misspelled_control():
    with pytest.raises(ValueError, match=r"'DMOS' is not a label.*DMSO"):
        labels(["A", "A", "DMSO"], [0, 1, None], control="DMOS")


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.floats(1e-4, 1e5), st.sampled_from(["", "nM", "uM", "M", "ng/ml", "Gy", "U/ml", "h"]))
def test_a_label_gives_back_its_dose_and_reads_as_itself(amount, unit):
    label = labels("A", [f"{amount!r} {unit}", 0])[0]
    row = Design(perturbation_key="drug", dose_key="dose").doses([label]).loc[label]
    assert row["drug"] == "A"
    sizes = {"f": 1e-15, "p": 1e-12, "n": 1e-9, "u": 1e-6, "m": 1e-3}
    found = row["dose"] * sizes.get(row["dose_unit"][:1], 1)
    assert found == pytest.approx(amount * sizes.get(unit[:1], 1), rel=1e-5, abs=0)
    assert labels([label, "vehicle"], [7, 7]) == [label, "vehicle"]


def test_only_a_design_with_doses_needs_the_new_format():
    plain = Design(perturbation_key="drug", control="DMSO").to_dict()
    assert plain["format_version"] == 2
    assert "dose_key" not in plain
    assert Design.from_dict(plain).dose_key is None
    design = Design(perturbation_key="drug", dose_key="dose")
    assert design.to_dict()["format_version"] == 3
    assert Design.from_dict(json.loads(json.dumps(design.to_dict()))) == design
