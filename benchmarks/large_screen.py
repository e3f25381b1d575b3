"""A simulated screen of any size, written block by block, with its cells in random order."""

import os
from concurrent.futures import ThreadPoolExecutor

import anndata
import h5py
import numba
import numpy as np
import pandas as pd
from scipy import optimize, sparse

DESIGN = {
    "perturbation_key": "perturbation",
    "control": "control",
    "batch_key": "lane",
    "guide_key": "guide",
    "continuous_covariate_keys": ["stress"],
}
NOT_ZERO = 0.1
CONTROL_SHARE = 8 / 108
RESPONDING_SHARE = 0.2
N_PROGRAMMES = 8
N_KINDS = 4
GUIDES_PER_TARGET = 2
N_CONTROL_GUIDES = 50
SHAPE = 4
BLOCK_CELLS = 1000


def write(path, n_cells, n_genes, n_targets, n_lanes=4, seed=0):
    """Negative binomial counts, a tenth of them not zero, that vary with kind, lane, depth and ``stress``.

    A fifth of the targets move one of eight programmes of 40 genes, by up to 1 in log2. ``obs["responds"]``
    marks their cells.
    """
    rng = np.random.default_rng(seed)
    base = rng.normal(0, 1.3, n_genes)
    rates = np.exp(base + rng.normal(0, 0.3, (N_KINDS, 1, n_genes)) + rng.normal(0, 0.1, (n_lanes, n_genes)))
    rates *= optimize.brentq(lambda x: 1 - np.mean((1 + x * rates / SHAPE) ** -SHAPE) - NOT_ZERO, 0, 1)
    slopes = rng.normal(0, 0.1, n_genes).astype(np.float32)
    programmes = np.zeros((N_PROGRAMMES, n_genes), np.float32)
    for row in programmes:
        row[rng.choice(np.argsort(base)[-500:], 40, replace=False)] = rng.choice([-1, 1], 40) * np.log(2)
    strength = np.append(rng.random(n_targets) * (rng.random(n_targets) < RESPONDING_SHARE), 0)

    n_perturbed = round(n_cells * (1 - CONTROL_SHARE))
    target = rng.permutation(np.minimum(np.arange(n_cells) * n_targets // n_perturbed, n_targets))
    n_guides = np.where(target < n_targets, GUIDES_PER_TARGET, N_CONTROL_GUIDES)
    labels = [*(f"t{k:05}" for k in range(n_targets)), "control"]
    guides = [f"{label}_{k}" for label in labels[:-1] for k in range(GUIDES_PER_TARGET)]
    guides += [f"control_{k}" for k in range(N_CONTROL_GUIDES)]
    kind = rng.integers(N_KINDS, size=n_cells)
    lane = rng.integers(n_lanes, size=n_cells)
    depth = rng.lognormal(0, 0.3, n_cells)
    stress = rng.normal(size=n_cells)
    obs = {
        "perturbation": pd.Categorical.from_codes(target, labels),
        "guide": pd.Categorical.from_codes(GUIDES_PER_TARGET * target + rng.integers(n_guides), guides),
        "lane": pd.Categorical.from_codes(lane, [f"lane{k}" for k in range(n_lanes)]),
        "stress": stress,
        "responds": strength[target] > 0,
    }
    var = pd.DataFrame(index=[f"g{j}" for j in range(n_genes)])
    anndata.AnnData(obs=pd.DataFrame(obs).rename(index=str), var=var).write_h5ad(path)
    rates = rates.astype(np.float32)

    def block(start):
        rows = slice(start, start + BLOCK_CELLS)
        means = np.outer(stress[rows].astype(np.float32), slopes)
        moved = np.flatnonzero(strength[target[rows]])
        means[moved] += strength[target[rows][moved], None] * programmes[target[rows][moved] % N_PROGRAMMES]
        np.exp(means, out=means)
        means *= rates[kind[rows], lane[rows]]
        means *= depth[rows, None].astype(np.float32)
        uniform = np.random.default_rng([seed, start]).random(means.shape, np.float32)
        return sparse.csr_matrix(draw(means, uniform), means.shape)

    with h5py.File(path, "r+") as file, ThreadPoolExecutor(os.cpu_count()) as pool:
        options = {"indptr_dtype": "int64", "chunks": (2**18,)}
        anndata.io.write_elem(file, "X", block(0), dataset_kwargs=options)
        for start in range(BLOCK_CELLS, n_cells, 10 * BLOCK_CELLS):
            starts = range(start, min(start + 10 * BLOCK_CELLS, n_cells), BLOCK_CELLS)
            anndata.io.sparse_dataset(file["X"]).append(sparse.vstack(list(pool.map(block, starts)), "csr"))


@numba.njit(nogil=True, error_model="numpy")
def draw(means, uniform):
    """Invert the distribution function, and return the three arrays of CSR."""
    found = np.empty(means.shape[1], np.int32)
    counts = np.empty(means.size, np.float32)
    genes = np.empty(means.size, np.int32)
    offsets = np.zeros(len(means) + 1, np.int32)
    n = 0
    for cell in range(len(means)):
        n_found = 0
        for gene in range(means.shape[1]):
            found[n_found] = gene
            n_found += uniform[cell, gene] * (1 + means[cell, gene] / SHAPE) ** SHAPE > 1
        for gene in found[:n_found]:
            mean = means[cell, gene]
            chance = (1 + mean / SHAPE) ** -SHAPE
            left = uniform[cell, gene] - chance
            count = 0
            while left > 0 and (count < mean or chance > 1e-9):
                chance *= (count + SHAPE) / (count + 1) * mean / (mean + SHAPE)
                left -= chance
                count += 1
            counts[n] = count
            genes[n] = gene
            n += count > 0
        offsets[cell + 1] = n
    return counts[:n].copy(), genes[:n].copy(), offsets
