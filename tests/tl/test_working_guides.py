"""Effects among the guides that worked."""

import numpy as np
import pytest
from support import DESIGN, poisson_screen

from scident import pl, tl

GUIDED = DESIGN(guide_key="guide", size_factor_key="size")


def screen(efficacies, knock_down, response, n_targets=4, n_cells=100, together=0.0):
    """Target k aims at gene k, and moves genes 60 to 79. All genes below 60 may vary ``together``."""
    target, guide = np.repeat(np.indices((n_targets + 4, len(efficacies))).reshape(2, -1), n_cells, axis=1)
    labels = np.where(target < n_targets, np.char.add("gene", target.astype(str)), "control")
    strength = (np.array(efficacies)[guide] * (target < n_targets))[:, None]
    genes = np.arange(120)
    change = np.log1p(-knock_down * strength * (target[:, None] == genes)) + response * strength * (
        genes // 20 == 3
    )
    change += np.random.default_rng(1).normal(0, together, (len(labels), 1)) * (genes < 60)
    return poisson_screen(labels, change, 120, guide=[f"{a}_{b}" for a, b in zip(target, guide, strict=True)])


@pytest.mark.parametrize(("knock_down", "modality"), [(0.8, "interference"), (0, "knockout")])
def test_a_dead_guide_is_left_out_and_more_genes_are_found(knock_down, modality):
    adata = screen([1, 0.7, 0], knock_down, 0.16)
    found = tl.working_guides(adata, GUIDED, modality=modality)
    assert found.targets["left_out"].tolist() == [f"{k}_2" for k in range(4)]
    true = found.genes[found.genes["gene"].isin(adata.var_names[60:80])]
    assert (true["qvalue_working"] <= 0.05).sum() >= 1.15 * (true["qvalue"] <= 0.05).sum()
    assert true["log2_fold_change_working"].mean() == pytest.approx(0.85 * 0.16 / np.log(2), rel=0.1)
    plain = tl.genes(adata, GUIDED).merge(found.genes, on=["perturbation", "gene"])
    assert plain["qvalue_x"].tolist() == pytest.approx(plain["qvalue_y"].tolist())
    newly = (found.genes["qvalue_working"] <= 0.05) & (found.genes["qvalue"] > 0.05)
    assert len(pl.working_guides(found).lines[1].get_xdata()) == newly.sum()
    if knock_down:
        assert found.targets["knock_down"].tolist() == pytest.approx([0.68] * 4, abs=0.04)
        assert true["log2_fold_change_per_knock_down"].mean() == pytest.approx(0.2 / np.log(2), rel=0.1)


def test_where_all_guides_work_nothing_changes():
    found = tl.working_guides(screen([1, 1, 1], 0.8, 0.16), GUIDED)
    assert found.targets["left_out"].isna().all()
    assert found.genes["pvalue_working"].min() < 1e-9
    assert found.genes["qvalue_working"].tolist() == pytest.approx(found.genes["qvalue"].tolist())


def test_one_guides_response_does_not_oust_its_siblings():
    targets = tl.working_guides(screen([1, 0, 0], 0, 0.5), GUIDED, modality="knockout").targets
    assert targets["n_cells_working"].tolist() == [300] * 4


def test_the_choice_lends_no_luck_to_genes_that_vary_with_the_own_gene():
    adata = screen([1, 0.6, 0.4, 0.3], 0.6, 0, n_targets=50, n_cells=40, together=0.5)
    found = tl.working_guides(
        adata, DESIGN(guide_key="guide", size_factor_key="size"), modality="interference"
    )
    dropped = found.targets.index[found.targets["n_cells_working"] < found.targets["n_cells"]]
    rows = found.genes[
        found.genes["perturbation"].isin(dropped) & found.genes["gene"].isin(adata.var_names[50:60])
    ]
    luck = (rows["log2_fold_change_working"] - rows["log2_fold_change"]) / rows["standard_error_working"]
    assert len(dropped) >= 25
    assert abs(luck.mean()) < 0.15
    assert (rows["pvalue_working"] < 0.05).mean() < 0.09
