"""How the time of the hit test grows with the wells of a drug screen. Run it on a quiet machine.

Each drug has five doses in two wells of 12 cells, and there is a control well for every two drugs.
"""

import time

import numpy as np
import pandas as pd
import store
from anndata import AnnData
from scipy import sparse

from scident import Design, tl

N_GENES = 400
# About a plate of 384 wells.
DRUGS_ON_A_PLATE = 36


def screen(n_drugs):
    drug = np.r_[np.repeat(np.arange(n_drugs), 10), np.arange(0, n_drugs, 2)]
    is_control = np.arange(len(drug)) >= 10 * n_drugs
    wells = pd.DataFrame(
        {
            "drug": np.where(is_control, "DMSO", np.char.add("D", drug.astype(str))),
            "dose": np.where(is_control, 0, 10.0 ** (np.arange(len(drug)) // 2 % 5)),
            "plate": drug // DRUGS_ON_A_PLATE,
        }
    )
    obs = wells.loc[wells.index.repeat(12)].reset_index(names="well").rename(index=str)
    rng = np.random.default_rng(0)
    counts = rng.poisson(rng.gamma(1, 0.8, N_GENES), (len(obs), N_GENES))
    return AnnData(sparse.csr_matrix(counts, dtype=np.float32), obs)


def seconds(n_drugs, batch_key):
    adata = screen(n_drugs)
    design = Design(
        perturbation_key="drug", control="DMSO", dose_key="dose", replicate_key="well", batch_key=batch_key
    )
    start = time.perf_counter()
    tl.hits(adata, design)
    return time.perf_counter() - start


if __name__ == "__main__":
    seconds(4, None)  # compiles the loops
    sizes = DRUGS_ON_A_PLATE * np.array([2, 8])
    layouts = {"within plates": "plate", "against all control wells": None}
    table = pd.DataFrame(
        {f"{n} drugs": {name: seconds(n, key) for name, key in layouts.items()} for n in sizes}
    )
    store.report(
        "wells", table.assign(ratio=table.iloc[:, 1] / table.iloc[:, 0]).round(1).rename_axis("seconds")
    )
