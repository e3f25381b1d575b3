"""Verdicts on guides that share their cells with siblings and with other targets."""

import numpy as np
import pandas as pd
import pytest
from support import DESIGN, poisson_screen

from scident import tl

N_CELLS = 4000
GENES = np.arange(80)


def high_moi_screen(carried, effects, seed=0, **obs):
    """Cells carry the marked guides, and ten inert ones by chance. Two working siblings do as much as one."""
    rng = np.random.default_rng(seed)
    inert = {f"{name}_{k}": rng.random(N_CELLS) < 0.1 for name in ("control", "idle") for k in range(5)}
    carried = pd.DataFrame(carried | inert)
    log_fold = np.zeros((N_CELLS, len(GENES)))
    for guides, effect in effects.items():
        log_fold += np.outer(carried[guides.split()].any(axis=1), effect)
    names = [carried.columns[row].tolist() or ["control_0"] for row in carried.to_numpy()]
    labels = ["+".join(sorted({name.partition("_")[0] for name in cell})) for cell in names]
    guides = ["+".join(cell) for cell in names]
    return poisson_screen(labels, log_fold, len(GENES), seed, guide=guides, **obs)


def judged(adata, **keywords):
    return tl.guides(adata, DESIGN(guide_key="guide", moi="high", **keywords), modality="interference")


def working(own, programme):
    return -2.0 * (own == GENES) + 0.7 * (programme == GENES // 10)


@pytest.mark.parametrize("exclusive", [True, False])
def test_a_guide_is_compared_with_the_cells_that_lack_its_target(exclusive):
    draws = np.random.default_rng(1).random((3, N_CELLS))
    carried = draws[0] // 0.15 == np.arange(3)[:, None] if exclusive else draws < 0.15
    guides = dict(zip(["gene0_a", "gene0_b", "gene0_dead"], carried, strict=True))
    table = judged(high_moi_screen(guides, {"gene0_a gene0_b": working(0, 1)})).guides.set_index("guide")
    assert table["verdict"][list(guides)].tolist() == ["has a phenotype", "has a phenotype", "failed"]
    change = table["own_log2_fold_change"][list(guides)] * np.log(2)
    np.testing.assert_allclose(change, [-2, -2, 0], atol=0.15)
    assert table["n_cells"][list(guides)].tolist() == carried.sum(axis=1).tolist()


@pytest.mark.parametrize("replicate_key", [None, "donor"])
def test_a_guide_does_not_inherit_the_effect_of_a_guide_that_often_occurs_with_it(replicate_key):
    draws = np.random.default_rng(1).random((5, N_CELLS))
    guides = dict(zip(["gene0_a", "gene0_dead", "gene1_a", "gene1_dead"], draws[:4] < 0.08, strict=True))
    guides["gene1_a"] |= guides["gene0_dead"] & (draws[4] < 0.6)
    effects = {"gene0_a": working(0, 1), "gene1_a": working(1, 2)}
    adata = high_moi_screen(guides, effects, donor=np.arange(N_CELLS) % 4)
    verdicts = judged(adata, replicate_key=replicate_key).guides.set_index("guide")["verdict"]
    assert verdicts[list(guides)].tolist() == ["has a phenotype", "failed"] * 2


def test_the_guides_of_one_vector_are_judged_together():
    cells = np.random.default_rng(1).random(N_CELLS) < 0.1
    result = judged(high_moi_screen({"gene0_a": cells, "gene0_b": cells}, {"gene0_a": working(0, 1)}))
    table = result.guides.query("perturbation == 'gene0'")
    assert table["verdict"].tolist() == ["has a phenotype"] * 2
    np.testing.assert_allclose(table["own_log2_fold_change"] * np.log(2), -2, atol=0.15)


def test_an_off_target_guide_does_not_give_its_target_a_phenotype():
    draws = np.random.default_rng(1).random((3, N_CELLS))
    guides = dict(zip(["gene0_a", "gene0_b", "gene0_off"], draws < 0.08, strict=True))
    effects = {"gene0_a gene0_b": working(0, -1), "gene0_off": working(-1, 1)}
    results = [judged(high_moi_screen(guides, effects, seed)) for seed in range(20)]
    flags = [result.guides.set_index("guide").loc["gene0_off", "flag"] for result in results]
    # Each test errs in one of twenty by chance.
    assert flags.count("phenotype, but own gene unchanged") >= 17
    assert sum(x.targets.loc["gene0", "verdict"] == "knocked down, no other effect" for x in results) >= 17


def test_a_large_library_of_inert_guides_has_no_phenotype():
    """Rare guides share cells by chance, and single cells hold two guides of each of two targets."""
    drawn = np.random.default_rng(0).integers(0, 300, (N_CELLS, 8))
    names = [[f"t{k // 3}_{k}" if k < 285 else f"control_{k}" for k in cell] for cell in drawn]
    names[0] = ["x_1", "x_2", "y_1", "y_2"]
    for cell in range(1, 201):
        names[cell].append(names[0][cell % 4])
    labels = ["+".join(sorted({name.partition("_")[0] for name in cell})) for cell in names]
    table = judged(poisson_screen(labels, guide=["+".join(cell) for cell in names])).guides
    assert set(table["verdict"]) == {"own gene not measured", "control guide"}


def test_targets_that_always_occur_together_spoil_no_other_guide():
    draws = np.random.default_rng(1).random((3, N_CELLS)) < 0.1
    guides = {"gene0_a": draws[0], "gene1_a": draws[0], "gene0_dead": draws[1], "gene2_a": draws[2]}
    table = judged(high_moi_screen(guides, {"gene0_a": working(0, 1), "gene2_a": working(2, -1)})).guides
    verdicts = table.set_index("guide")["verdict"]
    assert verdicts[["gene0_dead", "gene2_a"]].tolist() == ["failed", "knocked down, no other effect"]
    assert "has a phenotype" not in set(verdicts.filter(like="idle"))


def test_a_limit_on_the_guides_in_a_cell_links_no_guides():
    rng = np.random.default_rng(0)
    names = [f"gene{j}_{k}" for j in range(9) for k in "ab"]
    guides = pd.Series(["+".join(rng.choice(names, rng.integers(1, 4), replace=False)) for _ in range(30000)])
    carried = np.column_stack([guides.str.contains(f"gene{j}_") for j in range(9)])
    labels = ["+".join(f"gene{j}" for j in np.flatnonzero(row)) for row in carried]
    effects = -1.0 * np.eye(9, 40) + np.outer(np.arange(9) < 3, np.arange(40) // 4 == 5)
    adata = poisson_screen(labels, carried @ effects - 1, guide=guides)
    change = judged(adata, size_factor_key="size").guides["own_log2_fold_change"] * np.log(2)
    np.testing.assert_allclose(change, -1, atol=0.1)
