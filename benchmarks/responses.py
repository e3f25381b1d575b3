"""Responders beside Mixscape, counterfactuals beside a mean shift, and the genes of an axis.

Usage: python benchmarks/responses.py [SECTION ...]. The responders need the package's `benchmarks` extra.
"""

import sys
from functools import partial

import numpy as np
import pandas as pd
import scanpy as sc
import screens
import store
from screens import SCREENS
from sklearn.metrics import roc_auc_score

from scident import tl

INTERFERON = ["ISG15", "IFIT1", "IFIT3", "IFI6", "ISG20"]


def mixscape(adata):
    import pertpy

    adata = sc.pp.log1p(sc.pp.normalize_total(adata, copy=True), copy=True)
    sc.pp.pca(adata)
    tool = pertpy.tl.Mixscape()
    tool.perturbation_signature(adata, "perturbation", "control")
    tool.mixscape(adata, "perturbation", "control", layer="X_pert")
    return {
        "probability": adata.obs["mixscape_class_p_ko"].fillna(0).to_numpy(float),
        "responder": (adata.obs["mixscape_class_global"] == "KO").to_numpy(),
    }


def responders():
    """Spike-in screens in which 30% of each target's cells escape."""
    rows = {"scident": [], "Mixscape": []}
    for seed in range(3):
        adata = screens.spike_in(seed, escape_fraction=0.3)
        truth, perturbed = (
            adata.obs["responder"].to_numpy(),
            adata.obs["perturbation"].to_numpy() != "control",
        )
        ours = tl.responders(adata, SCREENS["spike-in"].model(adata), key_added=None)
        peer = store.cached("escape", f"Mixscape-{seed}", partial(mixscape, adata))
        for name, cells in ("scident", ours.cells.fillna(0)), ("Mixscape", pd.DataFrame(peer)):
            row = {
                "AUC": roc_auc_score(truth[perturbed], cells["probability"][perturbed]),
                "responders called": cells["responder"][truth].mean(),
                "escapers called": cells["responder"][perturbed & ~truth].mean(),
            }
            if name == "scident":
                row["held-out controls called"] = ours.targets["false_call_rate"].mean()
                row["mean efficiency"] = ours.targets["efficiency"].mean()
            rows[name].append(row)
    table = {name: pd.DataFrame(runs).apply(store.mean_and_spread) for name, runs in rows.items()}
    store.report(
        "responders", pd.DataFrame(table).T[list(rows["scident"][0])].fillna("").rename_axis("method")
    )


def counterfactuals():
    """Hide one cell type's stimulated cells, and predict its change in log1p of mean counts per 10,000."""
    adata, rows = screens.kang(), {}
    types, treated = adata.obs["cell_type"].to_numpy(), adata.obs["perturbation"].to_numpy() != "control"
    counts = sc.pp.normalize_total(adata, target_sum=1e4, inplace=False)["X"]

    def profile(values):
        return np.log1p(np.ravel(values.mean(axis=0)))

    def predict(own):
        seen = adata[~(own & treated)].copy()
        model = SCREENS["kang"].model(seen, seed=0)
        model.train(accelerator="cpu", enable_progress_bar=False)
        result = tl.counterfactual(seen, model, to="IFNB", indices=own[~(own & treated)], n_samples=20)
        after, before = (1e4 * x / x.sum(axis=1, keepdims=True) for x in (result.X, result.layers["factual"]))
        return {"change": profile(after) - profile(before)}

    for name in sorted(set(types)):
        own = types == name
        truth, shift = (
            profile(counts[cells & treated]) - profile(counts[cells & ~treated]) for cells in (own, ~own)
        )
        ours = store.cached("counterfactual", name, partial(predict, own))["change"]
        rows[name] = {}
        for method, change in ("scident", ours), ("mean shift", shift):
            rows[name][f"RMSE, {method}"] = f"{np.sqrt(np.mean((change - truth) ** 2)):.3f}"
            rows[name][f"r, {method}"] = f"{np.corrcoef(change, truth)[0, 1]:.2f}"
    store.report("counterfactuals", pd.DataFrame(rows).T.sort_index(axis=1).rename_axis("held-out cell type"))


def genes():
    """The rank of five interferon genes on Kang's first axis."""
    adata, rows = screens.kang().copy(), {}
    for seed in range(3):
        model = SCREENS["kang"].model(adata, seed=seed)
        model.train(accelerator="cpu", enable_progress_bar=False)
        ranked = pd.Index(tl.programmes(adata, model).genes.query("programme == 'salient_1'")["gene"])
        rows[seed] = dict(zip(INTERFERON, ranked.get_indexer(INTERFERON) + 1, strict=True))
    store.report("kang-genes", pd.DataFrame(rows).T.rename_axis("seed"))


SECTIONS = {section.__name__: section for section in (responders, counterfactuals, genes)}

if __name__ == "__main__":
    for section in sys.argv[1:] or SECTIONS:
        SECTIONS[section]()
