"""Does scident find what is there, and nothing else?

Usage: python benchmarks/nulls.py [SECTION ...]
"""

import sys
from collections import Counter

import held_out
import numpy as np
import pandas as pd
import store
from screens import SCREENS, spike_in

from scident import metrics
from scident.model import Frame


def n_axes(adata, **arguments):
    return Frame.fit(adata, perturbation_key="perturbation", control="control", **arguments).n_axes


def axes():
    """The number of axes in screens of 24 targets, and with real labels shuffled."""
    found = {
        f"spike-in, {n} programmes": [
            n_axes(spike_in(seed, n_programmes=n, n_null_targets=24 - 4 * n)) for seed in range(10)
        ]
        for n in (0, 3, 6)
    }
    for key in "spike-in", "papalexi", "kang":
        adata, rng, counts = SCREENS[key].load().copy(), np.random.default_rng(0), []
        for _ in range(20):
            adata.obs["perturbation"] = rng.permutation(adata.obs["perturbation"])
            counts.append(n_axes(adata, size_factor_key=SCREENS[key].size_factor_key))
        found[f"{key}, labels shuffled"] = counts
    adata = SCREENS["spike-in"].load()
    found["spike-in, no labels read, control and perturbed shuffled"] = []
    for seed in range(5):
        adata.obs["perturbation"] = np.random.default_rng(seed).permutation(adata.obs["perturbation"])
        found[list(found)[-1]].append(n_axes(adata, use_labels=False))
    text = {
        name: ", ".join(f"{k} in {n} runs" for k, n in Counter(runs).most_common())
        for name, runs in found.items()
    }
    store.report("axes", pd.Series(text, name="axes found").rename_axis("data").to_frame())


def memorising():
    """Accuracy above chance in telling apart training cells that do not differ, in the salient block."""
    adata, rows = SCREENS["null-targets"].load(), {}
    labels, programme = (adata.obs[key].to_numpy() for key in ("perturbation", "programme"))
    for name, n_seeds in ("fixed", 3), ("mixture", 1), ("learned", 1), ("standard", 1):
        runs = held_out.runs("null-targets", adata, name, n_seeds)
        cells = runs[0]["training"]
        null = cells[programme[cells] == "none"]
        mixed = np.r_[
            null, np.random.default_rng(0).permutation(cells[labels[cells] == "control"])[: len(null)]
        ]
        blocks = {name: "salient"} | ({"the frame's linear map": "linear"} if name == "fixed" else {})
        for row, block in blocks.items():
            values = [run[block] for run in (runs if block == "salient" else runs[:1])]
            apart = [
                metrics.label_leakage(x[null], labels[null]) - 1 / len(set(labels[null])) for x in values
            ]
            from_controls = [metrics.label_leakage(x[mixed], programme[mixed]) - 0.5 for x in values]
            rows[row] = [len(values), *map(store.mean_and_spread, (apart, from_controls))]
    columns = ["seeds", "null targets from each other", "null targets from controls"]
    store.report("memorising", pd.DataFrame(rows, columns).T.rename_axis("prior"))


def shifted_background():
    """A perturbation that moves the first background factor by 2, as well as the first salient one by 3."""
    adata, rows = SCREENS["shifted-background"].load(), {}
    _, test, perturbed = held_out.split(adata)
    factor, treated = adata.obsm["true_background"][:, 0], np.isin(test, perturbed)
    for run in held_out.runs("shifted-background", adata, "fixed", 3):
        control = np.setdiff1d(test, perturbed)
        slope = np.linalg.lstsq(np.c_[run["background"], np.ones(len(factor))][control], factor[control])[0][
            :-1
        ]
        read = run["background"] @ slope
        rows[len(rows)] = {
            "treatment in background": metrics.label_leakage(run["background"][test], treated),
            "treatment in salient": metrics.label_leakage(run["salient"][test], treated),
            "shift of the factor, read from the background": read[perturbed].mean() - read[control].mean(),
        }
    store.report("shifted-background", pd.DataFrame(rows).T.apply(store.mean_and_spread).to_frame("3 seeds"))


def sizes():
    """Suggested latent sizes, from a fit with ten axes in each block."""
    rows = {}
    for key, truth in ("simulator-2x", "5 and 5"), ("spike-in", "unknown and 6"):
        model = SCREENS[key].model(SCREENS[key].load(), seed=0)
        model.train(accelerator="cpu", enable_progress_bar=False)
        found = model.suggest_latent_sizes()
        rows[key] = {"true": truth, "suggested": f"{found.n_background_latent} and {found.n_salient_latent}"}
    store.report("sizes", pd.DataFrame(rows).T.rename_axis("background and salient"))


SECTIONS = {section.__name__: section for section in (axes, memorising, shifted_background, sizes)}

if __name__ == "__main__":
    for section in sys.argv[1:] or SECTIONS:
        SECTIONS[section]()
