"""Time, peak memory and hits as a screen grows, from disk and in memory. Run it on a quiet Linux machine.

Usage: python benchmarks/scale.py [CASE ...]
"""

import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import anndata
import large_screen
import pandas as pd
import store
from lightning.pytorch.callbacks import Timer
from screens import Screen

from scident import datasets, io, tl

# Cells, genes, targets, and whether the counts stay on disk.
CASES = {
    "base": (100_000, 2000, 200, True),
    "targets": (100_000, 2000, 2000, True),
    "genes": (100_000, 20_000, 200, True),
    "cells": (1_000_000, 2000, 2000, True),
    "loaded": (1_000_000, 2000, 2000, False),
    "training": (200_000, 5000, 200, False),
}


def gigabytes(field):
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) * 1024 / 1e9


def measure(path, backed):
    Screen(None).model(datasets.demo_screen(n_cells=400)).train(max_steps=2)  # compiles the loops
    adata = io.read_backed(path) if backed else anndata.read_h5ad(path)
    result, timer, marks = {"at the start": gigabytes("VmRSS")}, Timer(), [time.perf_counter()]

    def lap(name):
        marks.append(time.perf_counter())
        result[name] = marks[-1] - marks[-2]

    model = Screen(None).model(adata, {"batch_key": "lane"}, seed=0)
    model.train(accelerator="cpu", enable_progress_bar=False, callbacks=[timer])
    lap("setup and frame")
    result |= {"training": timer.time_elapsed(), "after training": gigabytes("VmHWM")}
    result["setup and frame"] -= result["training"]
    tl.embed(adata, model)
    lap("embedding")
    called = tl.hits(adata, model)["status"] == "hit"
    lap("hits")
    result["after hits"] = gigabytes("VmHWM")
    tl.genes(adata, model)
    lap("genes")
    truth = adata.obs.groupby("perturbation", observed=True)["responds"].first()[called.index]
    steps, n_perturbed = model.report().n_steps, (adata.obs["perturbation"] != "control").sum()
    return result | {
        "after genes": gigabytes("VmHWM"),
        "an epoch": result["training"] / steps * 0.9 * n_perturbed / 128,
        "steps": steps,
        "thousand cells a second": 256 * steps / result["training"] / 1000,
        "axes": model.frame.n_axes,
        "true hits": f"{(called & truth).sum()} of {truth.sum()}",
        "false hits": (called & ~truth).sum(),
    }


def run(folder, case):
    *size, backed = CASES[case]
    path = Path(folder) / f"{size}.h5ad"
    # Each task gets a new process, so that nothing else counts toward its peak.
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        if not path.exists():
            pool.submit(large_screen.write, path, *size).result()
        return pool.submit(measure, path, backed).result()


if __name__ == "__main__":
    rows = {}
    with tempfile.TemporaryDirectory() as folder:
        for case in sys.argv[1:] or CASES:
            result = store.cached("scale", case, partial(run, folder, case))
            name = "{:,} x {:,}, {:,} targets, ".format(*CASES[case]) + (
                "disk" if CASES[case][3] else "memory"
            )
            rows[name] = {key: value.item() for key, value in result.items()}
    table = pd.DataFrame.from_dict(rows, "index")
    seconds = ["setup and frame", "training", "an epoch", "embedding", "hits", "genes"]
    store.report("scale-time", table[seconds].round(1).rename_axis("seconds"))
    store.report("scale-memory", table.filter(regex="^a[tf]").round(2).rename_axis("peak GB"))
    store.report("scale-results", table.loc[:, "steps":].round(1))
