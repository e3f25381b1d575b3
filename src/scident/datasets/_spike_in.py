"""A screen with a known answer, made from any real counts by binomial thinning."""

from __future__ import annotations

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from scident._arguments import require_at_least, require_fraction
from scident._counts import checked_counts

_TARGET_STRENGTH = (0.7, 1.3)
_CELL_STRENGTH_SD = 0.2
_CANDIDATE_GENES = 500
_LANE_LOG2_SD = 0.3


def spike_in_screen(
    adata: AnnData,
    *,
    layer: str | None = None,
    n_programmes: int = 6,
    targets_per_programme: int = 4,
    genes_per_programme: int = 40,
    log2_fold_change: float = 1.5,
    control_fraction: float = 0.27,
    n_null_targets: int = 0,
    n_pairs: int = 0,
    escape_fraction: float = 0.0,
    n_lanes: int = 1,
    seed: int = 0,
) -> AnnData:
    """Plant known effects in real cells, to see whether an analysis finds them.

    Cells are assigned to targets at random. Each target switches a programme, which moves some of the 500
    most often detected genes up or down. A target's strength is drawn uniformly from 0.7 to 1.3, and each
    cell's from a normal distribution with mean 1 and standard deviation 0.2.

    Effects are planted by binomial thinning, which drops molecules at random and so keeps the noise of real
    counts. It can only lower a count. So a gene that may rise is first thinned in every cell, by the factor
    ``2 ** (-1.3 * log2_fold_change)``.

    Parameters
    ----------
    adata
        Raw counts. They are not changed.
    layer
        The layer that holds the counts; ``X`` if ``None``.
    n_programmes, targets_per_programme, genes_per_programme, log2_fold_change
        The true effects.
    control_fraction
        Share of cells that are controls. The rest are split evenly between the labels.
    n_null_targets
        Further targets that do nothing.
    n_pairs
        Further labels ``A+B`` that add the effects of two targets from different programmes.
    escape_fraction
        Share of each label's cells that do not respond.
    n_lanes
        Lanes, assigned at random. With more than one, each lane captures each gene at its own rate.
    seed
        Seeds every draw.

    Returns
    -------
    A new AnnData with the thinned counts in ``X``; ``obs["perturbation"]``, ``obs["programme"]``,
    ``obs["responder"]`` and ``obs["lane"]`` beside the other columns of ``adata.obs``; each cell's
    programme activities in ``obsm["true_salient"]``; and each programme's log2 fold changes in
    ``varm["true_log2_fold_change"]``.
    """
    require_at_least(
        0,
        n_programmes=n_programmes,
        n_null_targets=n_null_targets,
        n_pairs=n_pairs,
        log2_fold_change=log2_fold_change,
    )
    require_at_least(
        1,
        targets_per_programme=targets_per_programme,
        genes_per_programme=genes_per_programme,
        n_lanes=n_lanes,
    )
    require_fraction(control_fraction=control_fraction, escape_fraction=escape_fraction)
    if genes_per_programme > min(adata.n_vars, _CANDIDATE_GENES):
        raise ValueError(
            f"genes_per_programme={genes_per_programme} is more than the "
            f"{min(adata.n_vars, _CANDIDATE_GENES)} genes it is drawn from. Lower it."
        )
    rng = np.random.default_rng(seed)
    counts = sparse.csr_matrix(checked_counts(adata, layer)[:], dtype=np.float32, copy=True)
    counts.sum_duplicates()
    counts.eliminate_zeros()

    common = np.argsort(-counts.getnnz(axis=0), kind="stable")[:_CANDIDATE_GENES]
    effects = np.zeros((adata.n_vars, n_programmes))
    for effect in effects.T:
        genes = rng.choice(common, genes_per_programme, replace=False)
        effect[genes] = rng.choice([-1, 1], genes_per_programme) * log2_fold_change

    design = _design(rng, n_programmes, targets_per_programme, n_null_targets, n_pairs)
    n_controls = round(control_fraction * adata.n_obs)
    rows = np.r_[np.zeros(n_controls, int), 1 + np.arange(adata.n_obs - n_controls) % (len(design) - 1)]
    assigned = design.iloc[rng.permutation(rows)]
    activity = assigned.drop(columns="programme").to_numpy()
    responder = activity.any(axis=1) & (rng.random(adata.n_obs) >= escape_fraction)
    activity = activity * (responder * rng.normal(1, _CELL_STRENGTH_SD, adata.n_obs))[:, None]
    lane = rng.integers(n_lanes, size=adata.n_obs)

    cell, gene = np.repeat(np.arange(adata.n_obs), np.diff(counts.indptr)), counts.indices
    log2_kept = -_TARGET_STRENGTH[1] * log2_fold_change * (effects.max(axis=1, initial=0) > 0)[gene]
    for programme in range(n_programmes):
        log2_kept += activity[cell, programme] * effects[gene, programme]
    if n_lanes > 1:
        capture = rng.normal(0, _LANE_LOG2_SD, (n_lanes, adata.n_vars))
        log2_kept += (capture - capture.max(axis=0))[lane[cell], gene]
    counts.data[:] = rng.binomial(counts.data.astype(np.int64), np.exp2(np.minimum(log2_kept, 0)))
    counts.eliminate_zeros()

    screen = AnnData(counts, obs=adata.obs.copy(), var=adata.var.copy())
    screen.obs = screen.obs.drop(columns=["is_control", "total_counts"], errors="ignore")
    screen.obs["perturbation"] = pd.Categorical(assigned.index, categories=design.index)
    screen.obs["programme"] = pd.Categorical(assigned["programme"])
    screen.obs["responder"] = responder
    screen.obs["lane"] = pd.Categorical([f"lane{i + 1}" for i in lane])
    screen.obsm["true_salient"] = activity
    screen.varm["true_log2_fold_change"] = effects
    return screen


def _design(
    rng: np.random.Generator, n_programmes: int, per_programme: int, n_null: int, n_pairs: int
) -> pd.DataFrame:
    """One row per label, controls first: its strength in each programme, and the programme's name."""
    rows = {"control": [*np.zeros(n_programmes), "control"]}
    owner = np.repeat(np.arange(n_programmes), per_programme)
    strength = np.eye(n_programmes)[owner] * rng.uniform(*_TARGET_STRENGTH, (len(owner), 1))
    names = [f"P{p + 1}T{i % per_programme + 1}" for i, p in enumerate(owner)]
    rows |= {name: [*s, f"P{p + 1}"] for name, s, p in zip(names, strength, owner, strict=True)}
    rows |= {f"null{i + 1}": [*np.zeros(n_programmes), "none"] for i in range(n_null)}
    pairs = np.argwhere(owner[:, None] < owner)
    if n_pairs > len(pairs):
        raise ValueError(f"n_pairs={n_pairs}, but only {len(pairs)} pairs join two programmes. Lower it.")
    for a, b in rng.permutation(pairs)[:n_pairs] if n_pairs else []:
        rows[f"{names[a]}+{names[b]}"] = [*(strength[a] + strength[b]), f"P{owner[a] + 1}+P{owner[b] + 1}"]
    if len(rows) == 1:
        raise ValueError("n_programmes=0 and n_null_targets=0 leave no target. Raise one of them.")
    return pd.DataFrame.from_dict(rows, orient="index", columns=[*range(n_programmes), "programme"])
