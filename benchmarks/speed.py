"""Training speed beside ContrastiveVI, and beside the least that a step could cost. Use a quiet machine.

Both models take steps of 128 controls and 128 perturbed cells, with hidden layers 128 wide. The clock runs
from the first step to the end of training, so it includes scident's validation. All take turns.

Usage: python benchmarks/speed.py [SECTION ...]. The section ``gpu`` needs one, and runs only if it is named.
"""

import sys
import time
from functools import partial

import compare
import pandas as pd
import peer
import store
import torch
from lightning.pytorch.callbacks import Timer
from screens import SCREENS

from scident import metrics
from scident.model._setup import training_cells
from scident.train import make_batch

CELLS_PER_STEP = 256
BUDGETS = (200, 300, 400, 600, 800, 1200, 1600)


def time_scident(adata, seed, steps, accelerator="cpu", **options):
    timer = Timer()
    model = SCREENS["kang"].model(adata, seed=seed)
    options |= {"accelerator": accelerator, "enable_progress_bar": False, "callbacks": [timer]}
    model.train(max_steps=steps, early_stopping=False, **options)
    return timer.time_elapsed()


def time_peer(adata, seed, steps, accelerator="cpu"):
    timer = Timer()
    peer.contrastive_vi(
        adata, n_latent=10, seed=seed, steps=steps, callbacks=[timer], accelerator=accelerator
    )
    return timer.time_elapsed()


def time_floor(adata, seed, steps, sparse):
    """Time each layer's product and its gradients, and Adam, on the model's own weights."""
    model = SCREENS["kang"].model(adata, seed=seed)
    module = model.module
    cells, rows = training_cells(adata, model.design, None)
    expression = make_batch(cells, rows[:CELLS_PER_STEP]).expression
    encoders = module.children()
    encoders = [next(encoders), next(encoders)]
    dense = expression.to_dense()
    inner = [module.head.weight, *(m.weight.T for m in module.modules() if isinstance(m, torch.nn.Linear))]
    layers = [(w.detach(), *(torch.randn(CELLS_PER_STEP, n) for n in w.shape)) for w in inner]
    upstream = torch.randn(CELLS_PER_STEP, sum(encoders[0].sizes))
    weights = list(module.parameters())
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    adam = torch.optim.AdamW(weights, fused=True)
    start = time.perf_counter()
    for _ in range(steps):
        for e in encoders:
            if sparse:
                torch.autograd.grad(
                    expression.product(e.gene_scale, e.gene_centre, e.gene_weight), e.gene_weight, upstream
                )
            else:
                _ = dense @ e.gene_weight.detach(), dense.T @ upstream
        for weight, inputs, slopes in layers:
            _ = inputs @ weight, inputs.T @ slopes, slopes @ weight.T
        adam.step()
    return time.perf_counter() - start


def steps():
    runs = {
        "ContrastiveVI": (time_peer, 200),
        "scident": (time_scident, 800),
        "its products and Adam alone": (partial(time_floor, sparse=True), 400),
        "the same, with dense first layers": (partial(time_floor, sparse=False), 400),
    }
    report_steps("speed", runs, 5)


def gpu():
    runs = {
        "ContrastiveVI on the GPU": (partial(time_peer, accelerator="cuda"), 150),
        "scident on the GPU": (partial(time_scident, accelerator="cuda"), 300),
        "the same in mixed precision": (partial(time_scident, accelerator="cuda", mixed_precision=True), 300),
        "ContrastiveVI": (time_peer, 150),
        "scident": (time_scident, 300),
    }
    print(torch.cuda.get_device_name(), "with torch", torch.__version__)
    report_steps("speed-gpu", runs, 3)


def report_steps(title, runs, n_turns):
    """Seconds a step on Kang."""
    adata = SCREENS["kang"].load()
    for clock, _ in runs.values():
        clock(adata, 0, 5)  # compiles the loops and warms the caches
    seconds = pd.DataFrame(
        [{name: clock(adata, seed, n) / n for name, (clock, n) in runs.items()} for seed in range(n_turns)]
    )
    columns = {
        "ms a step": 1000 * seconds,
        "thousand cells a second": CELLS_PER_STEP / seconds / 1000,
        "time over scident's": seconds.div(seconds["scident"], axis=0),
    }
    table = pd.DataFrame({name: x.apply(store.mean_and_spread, digits=2) for name, x in columns.items()})
    store.report(title, table.rename_axis(f"{torch.get_num_threads()} threads"))


def time_to_quality():
    """Seconds of the shortest run that reaches the NMI of the peer's long run, from setup on."""
    screen = SCREENS["spike-in"]
    rows = {}
    adata = screen.load()
    perturbed = (adata.obs["perturbation"] != "control").to_numpy()

    def nmi(latents):
        return metrics.nmi(latents["salient"][perturbed], adata.obs["programme"][perturbed])

    def add(name, n_steps, seconds, latents):
        rows[name] = {"steps": n_steps, "seconds": round(seconds), "NMI": round(nmi(latents), 3)}

    # The peer's long fits are cached, so their time is that of 200 steps now, scaled up.
    per_step = time_peer(adata, 0, 200) / 200
    for name, n_steps in ("ContrastiveVI", 3000), ("ContrastiveVI-long", 10_000):
        latents = store.cached("spike-in", f"{name}-0", partial(compare.fit, screen, adata, name, 0))
        add(name, n_steps, per_step * n_steps, latents)
    goal = max(row["NMI"] for row in rows.values())
    for seed in range(3):
        for budget in BUDGETS:
            start = time.perf_counter()
            model = screen.model(adata, salient_prior="standard", seed=seed)
            model.train(max_steps=budget, accelerator="cpu", enable_progress_bar=False)
            seconds = time.perf_counter() - start
            latents = store.latents(model)
            if nmi(latents) >= goal:
                break
        add(f"scident, seed {seed}", budget, seconds, latents)
    store.report("time-to-quality", pd.DataFrame.from_dict(rows, "index"))


SECTIONS = {section.__name__: section for section in (steps, time_to_quality, gpu)}

if __name__ == "__main__":
    for section in sys.argv[1:] or ["steps", "time_to_quality"]:
        SECTIONS[section]()
