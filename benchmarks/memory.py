"""Peak memory of setup and a default train() on 200,000 x 5,000 sparse counts, above the data. Linux only."""

import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import store
from scipy import sparse
from screens import Screen

N_CELLS, N_GENES, BLOCK = 200_000, 5000, 5000


def write_screen(path):
    """Four cell types and one perturbation, with about 8% of the entries not zero."""
    rng = np.random.default_rng(0)
    log_rates = rng.normal(-3.3, 1.3, N_GENES) + rng.normal(0, 0.5, (4, N_GENES))
    rates = np.exp(np.r_[log_rates, log_rates + rng.normal(0, 1, N_GENES) * (rng.random(N_GENES) < 0.05)])
    kind = rng.integers(8, size=N_CELLS)
    blocks = [
        sparse.csr_matrix(rng.poisson(rates[part]), dtype=np.float32) for part in kind.reshape(-1, BLOCK)
    ]
    adata = anndata.AnnData(sparse.vstack(blocks, format="csr"))
    adata.obs["perturbation"] = np.where(kind < 4, "control", "treated")
    adata.write_h5ad(path)


def gigabytes(field):
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) * 1024 / 1e9


def measure(path):
    adata = anndata.read_h5ad(path)
    before, start = gigabytes("VmRSS"), time.perf_counter()
    model = Screen(None).model(adata, seed=0)
    model.train(accelerator="cpu", enable_progress_bar=False)
    return {
        "entries, millions": f"{adata.X.nnz / 1e6:.0f}",
        "data and imports, GB": f"{before:.2f}",
        "peak above them, GB": f"{gigabytes('VmHWM') - before:.2f}",
        "steps": model.report().n_steps,
        "converged": model.report().converged,
        "seconds": f"{time.perf_counter() - start:.0f}",
    }


if __name__ == "__main__":
    # Each task gets a new process, so that making the data does not count toward the peak.
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool,
    ):
        pool.submit(write_screen, f"{folder}/screen.h5ad").result()
        result = pool.submit(measure, f"{folder}/screen.h5ad").result()
    store.report("memory", pd.DataFrame([result], [f"{N_CELLS:,} x {N_GENES:,}"]).rename_axis("size"))
