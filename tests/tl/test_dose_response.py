"""Trends and EC50s, with wells as the unit."""

from functools import partial

import anndata
import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from support import quick_model

from scident import Design, analyse, cli, tl
from scident._frame import Frame, means_on_curves
from scident._keys import UNREPEATED
from scident.model import MOCOcVAE

DOSES = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30)
N_GENES = 120
N_MOVED = 24
FOLD = np.r_[np.tile([4, 0.25], N_MOVED // 2), np.ones(N_GENES - N_MOVED)]
DESIGN = partial(Design, perturbation_key="drug", control="DMSO", dose_key="dose", replicate_key="well")


def plate(drugs, n_wells=1, n_controls=2, doses=DOSES):
    rows = [("DMSO", 0.0)] * n_controls + [(drug, dose) for drug in drugs for dose in doses] * n_wells
    return pd.DataFrame(rows, columns=["drug", "dose"])


def study(wells, ec50=(), n_cells=30, well_noise=0.1, log_fold=0.0, seed=0):
    """Counts whose means follow a Hill curve in the first genes. ``log_fold`` is wells by genes."""
    rng = np.random.default_rng(seed)
    dose = wells["dose"].to_numpy()
    share = dose / (dose + wells["drug"].map(dict(ec50)).astype(float).fillna(np.inf).to_numpy())
    noise = rng.normal(0, well_noise, (len(wells), N_GENES))
    means = np.exp(rng.normal(0.5, 0.7, N_GENES) + noise + log_fold) * (1 + np.outer(share, FOLD - 1))
    cells = wells.assign(well=np.arange(len(wells))).loc[wells.index.repeat(n_cells)]
    counts = rng.poisson(means[cells["well"]] * rng.gamma(4, 1 / 4, (len(cells), N_GENES)))
    genes = pd.DataFrame(index=[f"gene{j}" for j in range(N_GENES)])
    return AnnData(counts.astype(np.float32), cells.reset_index(drop=True).rename(index=str), genes)


def moved(genes):
    return genes["gene"].isin([f"gene{j}" for j in range(N_MOVED)])


def trends(adata, **keywords):
    return tl.dose_response(adata, DESIGN(**keywords), programmes=False)


@pytest.fixture(scope="module")
def four_drugs():
    adata = study(plate(["mid", "flat", "weak", "potent"], 2, 6), {"mid": 0.5, "weak": 80, "potent": 0.002})
    adata.obs["dose"] = [f"{x * 1000:g} nM" if x < 1 else f"{x:g}\u00b5M" for x in adata.obs["dose"]]
    return adata, tl.dose_response(adata, DESIGN())


def test_an_ec50_is_found_only_where_the_doses_bracket_it(four_drugs):
    drugs = four_drugs[1].drugs.set_index("perturbation")
    assert drugs["status"].to_dict() == {
        "mid": "EC50 found",
        "flat": "no trend found",
        "weak": "EC50 not bracketed",
        "potent": "EC50 not bracketed",
    }
    mid = drugs.loc["mid"]
    assert (mid["dose_unit"], mid["n_doses"], mid["n_wells"]) == ("uM", 8, 16)
    assert 0.33 < mid["ec50_low"] < 0.5 < mid["ec50_high"] < 0.75
    assert (mid["hill"], mid["max_effect"]) == pytest.approx((1, 2), rel=0.2)
    assert drugs["ec50"].notna().sum() == 1
    assert 3 < drugs.loc["weak", "ec50_low"] < 80 < drugs.loc["weak", "ec50_high"]
    assert drugs.loc["potent", "ec50_low"] < 0.002 < drugs.loc["potent", "ec50_high"] < 0.02


def test_genes_and_programmes_have_the_curves_that_were_planted(four_drugs):
    result = four_drugs[1]
    genes = result.genes[result.genes["perturbation"] == "mid"]
    assert (genes["qvalue"][moved(genes)] < 0.01).all()
    assert (genes["qvalue"][~moved(genes)] < 0.05).sum() <= 3
    assert genes["max_effect"][moved(genes)].abs().median() == pytest.approx(2, rel=0.1)
    programmes = result.programmes[result.programmes["programme"] == "salient_1"].set_index("perturbation")
    assert programmes.loc["mid", "ec50"] == pytest.approx(0.5, rel=0.3)
    assert programmes.loc["flat", "status"] == "no trend found"


def test_intervals_cover_and_donors_are_blocks():
    wells = pd.concat([plate("ABCDEFGH", 1, 1)] * 3, keys=range(3), names=["donor"]).reset_index(0)
    shifts = np.random.default_rng(1).normal(0, 0.7, (3, N_GENES))[wells["donor"]]
    adata = study(wells.reset_index(drop=True), dict.fromkeys("ABCDEFGH", 0.5), 15, log_fold=shifts)
    genes = trends(adata, replicate_key="donor").genes
    genes = genes[moved(genes)]
    assert 0.88 < ((genes["ec50_low"] < 0.5) & (genes["ec50_high"] > 0.5)).mean() < 0.995
    assert (genes["ec50_high"] / genes["ec50_low"]).median() < 20  # the doses span 3,000-fold


def test_a_change_of_mix_is_no_trend_within_declared_types():
    adata = study(plate("Ab", 2, 4), {"A": 0.5}, 40, log_fold=0.7)
    rng = np.random.default_rng(0)
    adata.obs["type"] = rng.random(adata.n_obs) < 0.2 + 0.6 * adata.obs["dose"] / (adata.obs["dose"] + 1)
    kept = np.where(np.outer(adata.obs["type"], np.arange(N_GENES) >= 100), 0.1, 1)
    adata.X = rng.binomial(adata.X.astype(int), kept) * 1.0
    assert (trends(adata).drugs["qvalue"] < 0.05).all()
    drugs = trends(adata, categorical_covariate_keys="type").drugs
    assert drugs["status"].tolist() == ["EC50 found", "no trend found"]


def test_the_points_lie_about_the_curve(four_drugs):
    result = four_drugs[1]
    for feature, choice in (
        ("mid", {}),
        ("gene0", {"gene": "gene0"}),
        ("salient_1", {"programme": "salient_1"}),
    ):
        points = result.points.query(f"perturbation == 'mid' and feature == '{feature}'")
        assert points["dose"].tolist() == list(DOSES)
        np.testing.assert_allclose(result.curve("mid", DOSES, **choice), points["fitted"], atol=0.01)
        assert (
            0.2
            < np.sqrt(np.mean(((points["effect"] - points["fitted"]) / points["standard_error"]) ** 2))
            < 2
        )


def test_the_other_tests_see_each_dose(four_drugs):
    hits = tl.hits(four_drugs[0], DESIGN())
    assert hits.loc[["mid@30uM", "mid@10nM"], "status"].tolist() == ["hit", "no effect found"]


@pytest.mark.parametrize("replicate_key", ["well", None])
def test_one_well_a_dose_shows_a_trend_and_noisy_wells_show_none(replicate_key):
    wells = plate(["A", *"bcdefghijkl"])
    adata = study(wells, {"A": 0.5}, n_cells=60, well_noise=0.2)
    result = tl.dose_response(adata, DESIGN(replicate_key=replicate_key))
    assert result.drugs.query("qvalue < 0.05")["perturbation"].tolist() == ["A"]
    assert result.drugs["ec50_low"][0] < 0.5 < result.drugs["ec50_high"][0] < 3
    assert 0.02 < (result.genes.query("perturbation != 'A'")["pvalue"] < 0.05).mean() < 0.075
    assert set(result.programmes.query("qvalue < 0.05")["perturbation"]) == {"A"}
    assert result.programmes.query("qvalue < 0.05")["caution"].isna().any()


def test_a_programme_that_does_not_repeat_is_marked_at_every_dose(four_drugs, monkeypatch):
    monkeypatch.setattr(
        "scident.tl._programmes.repeating", lambda *given, **_: pd.Series(False, given[2].means.columns)
    )
    assert set(tl.dose_response(four_drugs[0], DESIGN()).programmes["caution"]) == {UNREPEATED}


def test_a_plate_is_not_a_dose():
    wells = pd.concat(
        [plate("Ab", 2, 3, DOSES[:4]), plate("Ab", 2, 3, DOSES[4:])], keys="xy", names=["plate"]
    )
    wells = wells.reset_index(0).reset_index(drop=True)
    shift = np.outer(wells["plate"] == "y", np.random.default_rng(1).normal(0, 0.7, N_GENES))
    adata = study(wells, {"A": 0.5}, log_fold=shift)
    assert (trends(adata).drugs["qvalue"] < 0.05).all()
    drugs = trends(adata, batch_key="plate").drugs
    assert drugs["status"].tolist() == ["EC50 found", "no trend found"]
    assert drugs["ec50"][0] == pytest.approx(0.5, rel=0.3)


@pytest.mark.parametrize("of_wells", [True, False])
def test_a_covariate_that_follows_the_dose_is_not_a_trend(of_wells):
    rng = np.random.default_rng(0)
    wells = plate("Ab", 3, 6)
    wells["density"] = np.log1p(wells["dose"]) / 2 + rng.normal(0, 0.5, len(wells))
    slopes = rng.normal(0, 0.25, N_GENES)
    adata = study(wells, {"A": 0.5}, log_fold=np.outer(wells["density"], slopes) - 1 + 1.5 * (not of_wells))
    if not of_wells:
        own = rng.normal(0, 0.7, adata.n_obs).clip(-1.5, 1.5)
        adata.obs["density"] += own
        adata.X = rng.binomial(adata.X.astype(int), np.minimum(np.exp(np.outer(own, slopes) - 1), 1)) * 1.0
    assert (trends(adata).drugs["qvalue"] < 0.05).all()
    drugs = trends(adata, continuous_covariate_keys="density").drugs
    assert drugs["status"].tolist() == ["EC50 found", "no trend found"]


def test_a_dose_that_kills_cells_and_an_outlying_cell_are_no_trends():
    wells = plate("abcdef")
    adata = study(wells, n_cells=np.where(wells["dose"] >= 10, 4, 60), log_fold=-2.0)
    adata.X[-1, 0] = 60
    result = trends(adata)
    assert (result.genes["pvalue"] < 0.05).mean() < 0.07
    assert (result.drugs["status"] == "no trend found").all()


def test_a_drug_that_cannot_be_tested_says_why():
    wells = pd.concat(
        [plate("A"), plate("B", 3, 0, [1]), plate("C", 1, 0), plate("D", 1, 0, [1, 2, 3])], ignore_index=True
    )
    wells["plate"] = wells["drug"] == "C"
    adata = study(wells, n_cells=np.where(wells["drug"] == "D", 2, 20))
    statuses = trends(adata, batch_key="plate").drugs.set_index("perturbation")["status"]
    assert statuses.tolist() == ["no trend found", "few doses", "not estimable", "few cells"]
    result = tl.dose_response(adata[adata.obs["drug"].isin(["DMSO", "B"])], DESIGN())
    assert (result.drugs["status"].tolist(), len(result.genes), len(result.points)) == (["few doses"], 0, 0)
    with pytest.raises(ValueError, match="no dose_key"):
        trends(adata, dose_key=None)


def test_the_prior_of_a_model_follows_the_dose(tmp_path):
    adata = study(plate("A", 2, 6), {"A": 0.5})
    adata = adata[(adata.obs["dose"] != 3) | (np.arange(adata.n_obs) % 20 == 0)].copy()
    model = quick_model(adata, max_steps=2, setup=DESIGN().keywords)
    labels = model.design.doses(model.design.labels).index
    prior = pd.Series(model.module.prior.fixed_mean[:-1, 0].numpy(), list(model.design.labels))
    assert prior["DMSO"] == 0
    assert (np.diff(model.frame.means["salient_1"].reindex(labels, fill_value=0)) <= 0).any()
    shares = prior[labels] / prior["A@30"]
    assert (np.diff(np.r_[0, shares]) > 0).all()
    np.testing.assert_allclose(
        np.log1p(3 * np.divide(DOSES, np.add(DOSES, 0.5))) / np.log(4), shares, atol=0.2
    )
    model.save(tmp_path / "model")
    loaded = MOCOcVAE.load(tmp_path / "model", adata, accelerator="cpu")
    assert loaded.module.prior.fixed_mean.equal(model.module.prior.fixed_mean)
    assert tl.dose_response(adata, loaded).programmes["status"][0] == "EC50 found"


def test_a_rise_and_a_fall_keep_their_own_prior_means():
    labels = [f"A@{dose}" for dose in DOSES]
    means = pd.DataFrame({"salient_1": [0, 0, 2, 4, 4, 2, 0, 0]}, labels, dtype=float)
    frame = Frame(means, pd.Series(100, labels), pd.DataFrame(), pd.Series(), 1.0, False)
    pd.testing.assert_frame_equal(means_on_curves(frame, DESIGN().doses(labels)), means)


def test_the_command_takes_the_cells_at_dose_zero_as_controls(tmp_path):
    adata = study(plate("A", 2, 4, [1, 10]), {"A": 1})
    adata.obs["drug"] = "A"
    adata.write_h5ad(tmp_path / "cells.h5ad")
    keys = {"perturbation_key": "drug", "dose_key": "dose", "replicate_key": "well"}
    cli.run([tmp_path / "cells.h5ad"], out=tmp_path / "out", no_model=True, **keys)
    hits = pd.read_csv(tmp_path / "out" / "hits.csv").set_index("perturbation")
    assert hits.loc[["A@1", "A@10"], "status"].tolist() == ["hit", "hit"]


def test_lines_that_differ_in_potency_each_get_their_ec50():
    lines = {"a": 0.1, "b": 3}
    parts = {
        name: study(plate(["drug"], 2, 4), {"drug": ec50}, seed=int(ec50)) for name, ec50 in lines.items()
    }
    adata = anndata.concat(parts, label="line", index_unique="-")
    results = analyse(adata, DESIGN(), groupby="line", train=False, progress=False)
    found = results.drugs_by_group.set_index("group")["ec50"]
    assert found.to_dict() == pytest.approx(lines, rel=0.4)
    assert "drug in b (EC50" in results.summary()


def test_a_line_that_got_no_dose_has_no_curve():
    adata = anndata.concat(
        {name: study(plate(["drug"], 2, 4), {"drug": 1}, seed=k) for k, name in enumerate("ab")},
        label="line",
        index_unique="-",
    )
    other = (adata.obs["line"] == "b") & (adata.obs["drug"] != "DMSO")
    adata.obs["drug"] = adata.obs["drug"].astype(str).mask(other, "knock-out")
    adata.obs["dose"] = adata.obs["dose"].mask(other)
    drugs = tl.dose_response(adata, DESIGN(), groupby="line", programmes=False).drugs
    assert drugs[["perturbation", "group"]].to_numpy().tolist() == [["drug", "a"]]
    assert drugs["ec50"].item() == pytest.approx(1, rel=0.4)
