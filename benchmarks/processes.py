"""Two DDP processes against one, on the held-out cells of the spike-in screen.

Lightning runs this script once more for the second process.
"""

import os

import held_out
import numpy as np
import pandas as pd
import repeatability
import store
import torch
from screens import SCREENS

N_SEEDS = 3

if __name__ == "__main__":
    screen, fits, equal = SCREENS["spike-in"], [], []
    adata = screen.load()
    rows, test, perturbed = held_out.split(adata)
    for seed in range(N_SEEDS):
        model = screen.model(adata, seed=seed)
        model.train(indices=rows, accelerator="cpu", devices=2, batch_size=64, enable_progress_bar=False)
        fits.append(store.latents(model) | {"elbo": model.get_elbo(indices=test, seed=0)})
        states = [None, None]
        torch.distributed.all_gather_object(states, model.module.state_dict())
        equal += [torch.equal(value, states[1][name]) for name, value in states[0].items()]
    if os.environ.get("LOCAL_RANK", "0") == "0":
        runs, table = {"one": held_out.runs("spike-in", adata, "fixed", 5), "two": fits}, {}
        first, n_axes = runs["one"][-1]["salient"][perturbed], runs["one"][0]["linear"].shape[1]
        for name, each in runs.items():
            both = [np.corrcoef(first.T, run["salient"][perturbed].T) for run in each[:N_SEEDS]]
            worst = min(np.diag(r, first.shape[1])[:n_axes].min() for r in both)
            table[name] = repeatability.quality(screen, adata, each, "salient", test, perturbed) | {
                "worst axis, against another run of one": f"{worst:.3f}",
                "equal weights": all(equal) if name == "two" else "",
            }
        store.report("processes", pd.DataFrame(table).T.rename_axis("processes"))
