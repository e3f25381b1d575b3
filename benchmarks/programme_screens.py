"""Screens whose programmes are known, planted in Kang's cells. All but the first break an assumption."""

from functools import partial

import numpy as np
import pandas as pd
import planted
from screens import kang, spike_in

N_TARGETS = 24
CONTROL_SHARE = 0.27


def planted_screen(weights, seed, *, mixed=False, curved=False):
    """Give each target one of the programmes that ``weights`` returns, as genes by programmes."""
    rng = np.random.default_rng(seed)
    adata = kang().copy()
    adata.obs = adata.obs[["cell_type"]]
    truth = weights(rng, np.argsort(-adata.X.getnnz(axis=0), kind="stable")[:500], adata.n_vars)
    n_programmes = truth.shape[1]
    owner = np.arange(N_TARGETS) % n_programmes
    activities = np.eye(n_programmes)[owner] * rng.uniform(0.3 if curved else 0.7, 1.3, (N_TARGETS, 1))
    if mixed:
        second = (owner + rng.integers(1, n_programmes, N_TARGETS)) % n_programmes
        activities += (
            np.eye(n_programmes)[second]
            * rng.uniform(0.3, 0.6, (N_TARGETS, 1))
            * (rng.random((N_TARGETS, 1)) < 0.5)
        )
    effects = activities @ truth.T
    if curved:
        # Some genes respond to a weak perturbation and then saturate, and others only to a strong one.
        effects = (activities[:, :, None] ** rng.uniform(0.3, 2, adata.n_vars) * truth.T).sum(axis=1)
    _, code = planted.deal(adata, rng, N_TARGETS, round(adata.n_obs * (1 - CONTROL_SHARE) / N_TARGETS))
    planted.plant(adata, rng, effects, code)
    adata.obs["programme"] = pd.Categorical(np.append(owner.astype(str), "control")[code])
    adata.obsm["true_salient"] = np.pad(activities, ((0, 1), (0, 0)))[code]
    adata.varm["true_log2_fold_change"] = truth
    return adata


def sparse(rng, candidates, n_genes, shared=0):
    """Six programmes of 40 genes. Each has ``shared`` of its genes in common with the one before."""
    weights = np.zeros((n_genes, 6))
    genes = rng.permutation(candidates)
    signs = rng.choice([-1.5, 1.5], len(genes))
    for k in range(6):
        own = slice(k * (40 - shared), k * (40 - shared) + 40)
        weights[genes[own], k] = signs[own]
    return weights


def dense(rng, candidates, n_genes):
    """Six programmes that each move every candidate gene a little."""
    weights = np.zeros((n_genes, 6))
    weights[candidates] = rng.normal(0, 0.4, (len(candidates), 6))
    return weights


SCREENS = {
    "spike-in": spike_in,
    "5 programmes": partial(spike_in, n_programmes=5, log2_fold_change=2),
    "16 programmes": partial(spike_in, n_programmes=16, log2_fold_change=2),
    "overlapping": partial(planted_screen, partial(sparse, shared=20), mixed=True),
    "dense": partial(planted_screen, dense),
    "curved": partial(planted_screen, sparse, curved=True),
}
