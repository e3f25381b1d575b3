"""Whether a target's cells became rarer."""

import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from scipy import stats
from support import DESIGN

from scident import io, pl, tl

GUIDED = DESIGN(guide_key="guide")


def library(seed=0, n_controls=20, survival=None, drift=0.25):
    """Return 40 targets of three guides, with the cells that each guide should leave."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        {"perturbation": [*np.repeat([f"T{k}" for k in range(40)], 3), *["control"] * n_controls]}
    )
    table["guide"] = [f"g{k}" for k in table.index]
    table["library_reads"] = rng.integers(200, 800, len(table))
    rate = table["library_reads"] / 10 * rng.lognormal(0, drift, len(table))
    return table, rng.poisson(rate * table["perturbation"].map(survival or {}).fillna(1))


def cells(table, n_cells, **columns):
    obs = table.loc[table.index.repeat(n_cells), ["perturbation", "guide"]].assign(**columns)
    return AnnData(obs=obs.reset_index(drop=True).rename(index=str))


def against_library(table, n_cells, design=GUIDED):
    io.add_library(adata := cells(table, n_cells), table)
    return tl.fitness(adata, design).set_index("perturbation")


@pytest.mark.parametrize("n_controls", [1, 4, 20])
def test_essential_targets_are_found_even_with_no_cell(n_controls):
    table = against_library(*library(0, n_controls, {"T0": 0, "T1": 0.2, "T2": 4}))
    found = table.query("status != 'no change found'")
    assert found["status"].to_dict() == {"T0": "depleted", "T1": "depleted", "T2": "enriched"}
    assert found.loc["T0", "n_cells"] == 0
    assert found["log2_fold_change"][["T1", "T2"]].tolist() == pytest.approx([-2.3, 2], abs=0.7)
    assert [x.get_text() for x in pl.fitness(table).get_yticklabels()[:3]] == ["T0", "T1", "T2"]


@pytest.mark.parametrize("n_controls", [1, 4, 20])
def test_drift_is_no_effect(n_controls):
    pvalues = pd.concat([against_library(*library(seed, n_controls))["pvalue"] for seed in range(60)])
    assert 0.01 < (pvalues < 0.05).mean() < 0.08


def test_shares_and_a_table_of_targets_say_what_reads_do():
    table, n_cells = library(survival={"T0": 0, "T1": 0.2})
    reads = against_library(table, n_cells)
    shares = table.assign(library_share=table["library_reads"] / 1e5 + 1e-9).drop(columns="library_reads")
    for other in against_library(shares, n_cells), against_library(table, n_cells, DESIGN()):
        assert other["n_expected"].to_dict() == pytest.approx(reads["n_expected"].to_dict(), rel=1e-3)
        assert other.index[other["status"] == "depleted"].sort_values().tolist() == ["T0", "T1"]


def test_equal_amounts_and_misspelt_guides_change_nothing():
    table, n_cells = library()
    table["library_reads"] = 500
    expected = against_library(table, n_cells)["log2_fold_change"].to_dict()
    assert against_library(table, n_cells, DESIGN())["log2_fold_change"].to_dict() == pytest.approx(expected)
    for typed in table.drop(columns="guide"), table.replace({"g0": "g-0", "g1": "g-1", "g2": "g-2"}):
        io.add_library(adata := cells(table, n_cells), typed)
        found = tl.fitness(adata, GUIDED).set_index("perturbation")["log2_fold_change"]
        assert found.to_dict() == pytest.approx(expected)
    io.add_library(adata, table.replace({"T0": "1-Mar"}).drop(columns="guide"))
    with pytest.raises(ValueError, match="'T0', which the table of guides lacks, and it has '1-Mar'"):
        tl.fitness(adata, GUIDED)


def test_cells_with_two_control_guides_do_not_make_the_targets_rare():
    table, n_cells = library(drift=0)
    pairs = pd.DataFrame({"perturbation": "control", "guide": [f"g{k}|g{k + 1}" for k in range(120, 139)]})
    adata = cells(pd.concat([table, pairs], ignore_index=True), np.r_[n_cells, [8] * len(pairs)])
    io.add_library(adata, table)
    found = tl.fitness(adata, GUIDED).set_index("perturbation")
    pd.testing.assert_frame_equal(found, against_library(table, n_cells))


def test_a_sub_pool_that_was_sampled_more_deeply_on_one_day_is_not_enriched():
    rows = [(x, pool, day) for pool in "ab" for x in (f"{pool}1", f"{pool}2", "control") for day in (1, 2)]
    obs = pd.DataFrame(rows, columns=["perturbation", "pool", "day"])
    obs = obs.loc[obs.index.repeat(np.where((obs["pool"] == "a") & (obs["day"] == 2), 900, 300))]
    adata = AnnData(obs=obs.reset_index(drop=True).rename(index=str))
    table = tl.fitness(adata, DESIGN(time_key="day", batch_key="pool"))
    assert table["log2_fold_change"].abs().max() < 0.01
    assert table["n_expected"].tolist() == pytest.approx(table["n_cells"].tolist())


def test_two_days_of_cells_agree_with_the_g_test():
    table = pd.DataFrame({"perturbation": ["A", "control"] * 2, "guide": ""})
    adata = cells(table, [60, 500, 35, 600], day=np.repeat(["day 3", "day 10"], [560, 635]))
    row = tl.fitness(adata, DESIGN(time_key="day")).iloc[0]
    expected = stats.chi2_contingency([[60, 500], [35, 600]], False, "log-likelihood").pvalue
    assert (row["against"], row["unit"], row["n_expected"]) == ("day 3", "cell", 72)
    assert row["pvalue"] == pytest.approx(expected, rel=1e-3)


def test_a_library_that_is_not_this_screens_is_refused():
    with pytest.raises(ValueError, match="Much of the library is in no cell"):
        against_library(*library(survival={f"T{k}": 0 for k in range(20)}))
    table, n_cells = library()
    io.add_library(adata := cells(table, n_cells), table.query("perturbation != 'control'"))
    with pytest.raises(ValueError, match="no control"):
        tl.fitness(adata, GUIDED)
    with pytest.raises(ValueError, match="library_reads"):
        tl.fitness(cells(table, n_cells), GUIDED)


def test_pou5f1_is_depleted_over_the_days(shared):
    adata = shared("ishikawa2023_ipsc_timecourse.h5ad")
    best = tl.fitness(adata, DESIGN(time_key="timepoint")).iloc[0]
    assert (best["perturbation"], best["status"]) == ("POU5F1", "depleted")
    n_called = 0
    for seed in range(20):
        adata.obs["timepoint"] = np.random.default_rng(seed).permutation(adata.obs["timepoint"])
        n_called += tl.fitness(adata, DESIGN(time_key="timepoint"))["qvalue"].min() <= 0.05
    assert n_called <= 3
