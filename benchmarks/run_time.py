"""The whole command on Papalexi, beside a program that only trains. Run it on a quiet machine.

Each is timed as a process, from its start, and the call of train() is timed too. The two take turns.
"""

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


def clock(code, *arguments):
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-c", code, *arguments], check=True, capture_output=True, text=True
    )
    return time.perf_counter() - start, done.stdout


if __name__ == "__main__":
    options, runs = [f"--{name.replace('_', '-')}={value}" for name, value in SETUP.items()], []
    for _ in range(3):
        alone, call = clock(TRAIN)
        with tempfile.TemporaryDirectory() as out:
            whole = clock("from scident.cli import main; main()", "run", FILE, "--out", out, *options)[0]
        runs.append({"scident run": whole, "a program that trains": alone, "its train() call": float(call)})
    seconds = pd.DataFrame(runs)
    columns = {"seconds": seconds, "scident run over it": seconds.rdiv(seconds["scident run"], axis=0)}
    store.report(
        "run-time", pd.DataFrame({k: v.apply(store.mean_and_spread, digits=1) for k, v in columns.items()})
    )
