"""A simulated screen of any size, written block by block, sorted by target with the controls last."""

import anndata
import h5py
import numpy as np
import pandas as pd
from scipy import sparse

CONTROL_SHARE, RESPONDING_SHARE, N_PROGRAMMES, N_LANES = 0.1, 0.2, 8, 4


def write(path, n_cells, n_genes, n_targets, seed=0):
    """Poisson counts of four cell types in four lanes, with about 8% of the entries not zero.

    A fifth of the targets move one of eight programmes of 40 genes, by up to 1 in log2. ``obs["responds"]``
    marks them.
    """
    rng = np.random.default_rng(seed)
    base = rng.normal(-3.3, 1.3, n_genes)
    types, lanes = rng.normal(0, 0.5, (4, n_genes)), rng.normal(0, 0.1, (N_LANES, n_genes))
    programmes = np.zeros((N_PROGRAMMES, n_genes))
    for row in programmes:
        row[rng.choice(np.argsort(base)[-500:], 40, replace=False)] = rng.choice([-1, 1], 40) * np.log(2)
    strength = np.append(rng.random(n_targets) * (rng.random(n_targets) < RESPONDING_SHARE), 0)
    n_perturbed = round(n_cells * (1 - CONTROL_SHARE))
    target = np.minimum(np.arange(n_cells) * n_targets // n_perturbed, n_targets)
    kind, lane = rng.integers(4, size=n_cells), rng.integers(N_LANES, size=n_cells)
    obs = {
        "perturbation": pd.Categorical.from_codes(
            target, [*(f"t{k:05}" for k in range(n_targets)), "control"]
        ),
        "lane": pd.Categorical(lane),
        "responds": strength[target] > 0,
    }
    var = pd.DataFrame(index=[f"g{j}" for j in range(n_genes)])
    anndata.AnnData(obs=pd.DataFrame(obs).rename(index=str), var=var).write_h5ad(path)

    def blocks():
        # Each cell's total is Poisson, and its counts fall on genes at random, which needs no dense matrix.
        for rows in np.array_split(np.arange(n_cells), -(-n_cells // 20_000)):
            cells, genes = [], []
            for (t, k, batch), group in pd.Series(rows).groupby([target[rows], kind[rows], lane[rows]]):
                ends = np.exp(
                    base + types[k] + lanes[batch] + strength[t] * programmes[t % N_PROGRAMMES]
                ).cumsum()
                cells.append(np.repeat(group.index, rng.poisson(ends[-1], len(group))))
                genes.append(ends.searchsorted(rng.random(len(cells[-1])) * ends[-1]))
            entries = np.concatenate(cells), np.concatenate(genes)
            yield sparse.csr_matrix((np.ones(len(entries[0]), np.float32), entries), (len(rows), n_genes))

    with h5py.File(path, "r+") as file:
        parts = blocks()
        anndata.io.write_elem(file, "X", next(parts), dataset_kwargs={"indptr_dtype": "int64"})
        for part in parts:
            anndata.io.sparse_dataset(file["X"]).append(part)
