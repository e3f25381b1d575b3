"""scvi-tools' Bayesian differential expression."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd
from anndata import AnnData
from scvi.model.base import DifferentialComputation

from scident._arguments import require_choice, require_fraction, require_positive, require_whole
from scident._labels import Labels, clean_labels, match_labels, obs_column
from scident._screen import Design
from scident._selection import Cells, cell_positions

from ._outputs import gene_columns

if TYPE_CHECKING:
    from ._mococvae import MOCOcVAE

# Added to both sides of a fold change, as counts in a cell of median depth.
_PSEUDOCOUNT = 0.01


def differential_expression(
    model: MOCOcVAE,
    adata: AnnData | None,
    groupby: str | None,
    group1: Labels | None,
    group2: Labels | None,
    idx1: Cells,
    idx2: Cells,
    *,
    mode: Literal["change", "vanilla"],
    delta: float,
    fdr_target: float,
    gene_list: str | Sequence[str] | None,
    n_samples_overall: int,
    seed: int | None,
) -> pd.DataFrame:
    """Compare what the decoder expects of two groups of cells."""
    model.design.require_counts("differential_expression")
    require_choice("mode", mode, ("change", "vanilla"))
    require_positive(delta=delta)
    require_fraction(fdr_target=fdr_target)
    require_whole(2, n_samples_overall=n_samples_overall)
    adata = model._data(adata)
    control = np.asarray(model.design.read_labels(adata).isin(model.design.control))
    comparisons = _comparisons(model.design, adata, control, groupby, (group1, group2), (idx1, idx2))
    decode = model.get_decoder(adata, gene_list=gene_list)
    rng = np.random.default_rng(seed)
    posteriors = [
        model.get_latent_representation(adata, representation_kind=block, return_dist=True)
        for block in ("background", "salient")
    ]

    def sample(_: AnnData, indices: np.ndarray, **__: Any) -> np.ndarray:
        cells = rng.choice(indices, n_samples_overall)
        background, salient = (
            rng.normal(mean[cells], variance[cells] ** 0.5) for mean, variance in posteriors
        )
        return decode(background, salient * ~control[cells, None], settings)

    manager = model.get_anndata_manager(model._validate_anndata(adata), required=True)
    computation = DifferentialComputation(sample, None, manager)
    tables = []
    for (name1, name2), (first, second) in comparisons.items():
        settings = rng.choice(np.flatnonzero(first), n_samples_overall)
        result = computation.get_bayes_factors(
            first, second, mode, use_observed_batches=True, delta=delta, pseudocounts=_PSEUDOCOUNT
        )
        table = pd.DataFrame(result, model.get_var_names()[gene_columns(model.design, gene_list)])
        table = table.sort_values("proba_de" if mode == "change" else "bayes_factor", ascending=False)
        if mode == "change":
            table[f"is_de_fdr_{fdr_target}"] = table["proba_not_de"].expanding().mean() <= fdr_target
        tables.append(table.assign(comparison=f"{name1} vs {name2}", group1=name1, group2=name2))
    return pd.concat(tables)


def _comparisons(
    design: Design,
    adata: AnnData,
    control: np.ndarray,
    groupby: str | None,
    groups: tuple[Labels | None, Labels | None],
    cells: tuple[Cells, Cells],
) -> dict[tuple[str, str], tuple[np.ndarray, np.ndarray]]:
    """Return the two masks of each comparison."""
    key = groupby or design.perturbation_key
    labels = clean_labels(obs_column(adata, "groupby", key)) if groupby else design.typed_labels(adata)
    sides = []
    for number, names, indices in zip((1, 2), groups, cells, strict=True):
        if names is not None and indices is not None:
            raise ValueError(f"group{number} and idx{number} both choose cells. Pass one of them.")
        if indices is not None:
            mask = np.isin(np.arange(adata.n_obs), cell_positions(adata.obs_names, indices))
            sides.append({f"idx{number}": mask})
        else:
            known = labels.categories
            chosen = [] if names is None else match_labels(f"group{number}", names, known, repr(key))
            sides.append({name: np.asarray(labels == name) for name in chosen})
    name = "control"
    reference = control
    if sides[1]:
        name = " + ".join(sides[1])
        reference = np.any(list(sides[1].values()), axis=0)
    firsts = sides[0] or {
        label: np.asarray(labels == label) for label in labels[~reference].dropna().unique()
    }
    comparisons = {(label, name): (mask, reference & ~mask) for label, mask in firsts.items()}
    if not comparisons or not all(second.any() for _, second in comparisons.values()):
        raise ValueError(f"The reference ({name}) needs cells outside the group that it is compared with.")
    return comparisons
