"""The self-check's shuffles leave nothing of the true labels."""

import numpy as np
import pandas as pd
from anndata import AnnData

from scident import Design, tl


def test_the_shuffles_of_a_screen_with_a_strong_effect_have_none():
    labels = np.repeat(["control", "drug"], 300)
    rates = np.where((labels == "drug")[:, None] & (np.arange(60) < 10), 20, 5)
    obs = pd.DataFrame({"target": labels}, [f"cell{k}" for k in range(600)])
    adata = AnnData(np.random.default_rng(0).poisson(rates).astype(np.float32), obs)
    design = Design(perturbation_key="target", control="control")
    effect = tl.hits(adata, design).loc["drug", "effect"]
    check = tl.self_check(adata, design)
    assert check["pvalue"].nunique() == 4
    assert check["pvalue"].min() > 1e-3
    assert check["effect"].max() < effect / 5
