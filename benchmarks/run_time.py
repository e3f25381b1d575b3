"""The whole command on Papalexi, with and without a model, beside a program that only trains.

Each is timed as a process, from its start, and the call of train() is timed too. A first run is one after
installing, in which numba compiles its loops. All take turns. Use a quiet machine.
"""

import os
import subprocess
import sys
import tempfile
import time

import pandas as pd
import store
from screens import DATA

FILE = str(DATA / "papalexi2021_sceptre.h5ad")
SETUP = {
    "perturbation_key": "perturbation",
    "control": "control",
    "batch_key": "replicate",
    "guide_key": "guide",
    "size_factor_key": "total_counts",
}
TRAIN = f"""
import time, anndata
from scident.model import MOCOcVAE
adata = anndata.read_h5ad({FILE!r})
MOCOcVAE.setup_anndata(adata, **{SETUP!r})
model, start = MOCOcVAE(adata, seed=0), time.perf_counter()
model.train()
print(time.perf_counter() - start)
"""


def clock(cache, code, *arguments):
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-c", code, *arguments],
        check=True,
        capture_output=True,
        text=True,
        env=os.environ | {"NUMBA_CACHE_DIR": cache},
    )
    return time.perf_counter() - start, done.stdout


def command(cache, *flags):
    options = [f"--{name.replace('_', '-')}={value}" for name, value in SETUP.items()]
    with tempfile.TemporaryDirectory() as out:
        return clock(
            cache, "from scident.cli import main; main()", "run", FILE, "--out", out, *options, *flags
        )[0]


def one_turn():
    seconds = {}
    for name, flags in ("--no-model", ["--no-model"]), ("scident run", []):
        with tempfile.TemporaryDirectory() as cache:
            seconds[f"{name}, first run"] = command(cache, *flags)
            seconds[name] = command(cache, *flags)
            if not flags:
                seconds["a program that trains"], call = clock(cache, TRAIN)
    return seconds | {"its train() call": float(call)}


if __name__ == "__main__":
    seconds = pd.DataFrame([one_turn() for _ in range(3)])
    first = seconds.columns.str.endswith("first run")
    shares = seconds.div(seconds["scident run"], axis=0)
    shares.loc[:, first] = seconds.loc[:, first].div(seconds["scident run, first run"], axis=0)
    columns = {"seconds": seconds, "share of the like full run": shares}
    store.report(
        "run-time", pd.DataFrame({k: v.apply(store.mean_and_spread, digits=2) for k, v in columns.items()})
    )
