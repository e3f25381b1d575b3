"""The memory that a run says it needs, against what it then takes. It needs Linux.

Both count from when the counts have been read.
"""

import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import large_screen
import pandas as pd
import store

from scident import Design, analyse, io
from scident._screen import Need

# Cells, genes and targets, and the options of the run.
RUNS = [
    ((30_000, 3000, 100), {"train": False}),
    ((30_000, 3000, 100), {"max_steps": 100}),
    ((60_000, 2000, 300), {"train": False, "groupby": "lane"}),
    ((25_000, 9000, 10), {"max_steps": 100, "groupby": "lane"}),
    ((300_000, 500, 1500), {"train": False}),
    ((40_000, 4000, 200), {"train": False, "groupby": "lane"}),
    ((80_000, 6000, 900), {"train": False, "groupby": "lane"}),
]


def status(name):
    lines = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(lines[name].split()[0]) * 1024 / 1e9


def measured(path, options):
    found = {}

    def note(need, task, _):
        if task == "The run":
            found.update(estimate=need.memory / 1e9, before=status("VmRSS"))

    Need.require = note
    adata = io.read_backed(path)
    analyse(adata, Design(**large_screen.DESIGN), progress=False, **options).write(path.parent / "results")
    return {"estimate, GB": found["estimate"], "peak, GB": status("VmHWM") - found["before"]}


if __name__ == "__main__":
    rows = {}
    for size, options in RUNS:
        with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, get_context("spawn")) as pool:
            large_screen.write(path := Path(folder) / "screen.h5ad", *size)
            rows[f"{size}, {options}"] = pool.submit(measured, path, options).result()
    table = pd.DataFrame(rows).T
    store.report(
        "memory", table.assign(ratio=table.iloc[:, 0] / table.iloc[:, 1]).round(2).rename_axis("run")
    )
