"""Training cells a second through train(), beside ContrastiveVI. Run it on a quiet machine.

Both take steps of 128 controls and 128 perturbed cells of Kang, with hidden layers 128 wide. The clock runs
from the first step to the end of training, so it includes scident's validation. The two take turns.
"""

import pandas as pd
import peer
import store
import torch
from lightning.pytorch.callbacks import Timer
from screens import SCREENS

CELLS_PER_STEP = 256


def time_scident(adata, seed, steps):
    timer = Timer()
    model = SCREENS["kang"].model(adata, seed=seed)
    model.train(
        max_steps=steps, early_stopping=False, accelerator="cpu", enable_progress_bar=False, callbacks=[timer]
    )
    return timer.time_elapsed()


def time_peer(adata, seed, steps):
    timer = Timer()
    peer.contrastive_vi(adata, n_latent=10, seed=seed, steps=steps, callbacks=[timer])
    return timer.time_elapsed()


if __name__ == "__main__":
    adata = SCREENS["kang"].load()
    runs = {"ContrastiveVI": (time_peer, 200), "scident": (time_scident, 800)}
    for clock, _ in runs.values():
        clock(adata, 0, 5)  # compiles the kernels and warms the caches
    seconds = pd.DataFrame(
        [{name: clock(adata, seed, n) / n for name, (clock, n) in runs.items()} for seed in range(3)]
    )
    columns = {
        "ms a step": 1000 * seconds,
        "thousand cells a second": CELLS_PER_STEP / seconds / 1000,
        "ratio": seconds.rdiv(seconds["ContrastiveVI"], axis=0),
    }
    table = pd.DataFrame(
        {name: values.apply(store.mean_and_spread, digits=1) for name, values in columns.items()}
    )
    store.report("speed", table.rename_axis(f"{torch.get_num_threads()} threads"))
